//! Calls about storages and their files.

use serde_json::{Value, json};
use sha2::{Digest as _, Sha224, Sha256, Sha384, Sha512};

use super::params::MISSING;
use super::request::{Request, await_briefly, without_nulls};
use crate::error::{ApiError, ApiResult, Layer, fail};
use crate::model::{State, Volume, storage_of};
use crate::{Storage, Version};

pub(super) const SEE: &[&str] = &["Datastore.Audit", "Datastore.AllocateSpace"];

/// That of a stock cloud image.
const DOWNLOAD_SIZE: u64 = 3584 << 20;

fn status_row(state: &State, host: &str, storage: &Storage) -> Value {
    let present = storage.is_on(host);
    let (used, total) = if present { state.usage(host, storage) } else { (0, 0) };
    json!({
        "type": storage.kind.name(),
        "content": storage.content.join(","),
        "shared": u8::from(storage.shared),
        "enabled": u8::from(present),
        "active": u8::from(present),
        "total": total,
        "used": used,
        "avail": total - used,
    })
}

pub(super) fn list(request: &Request, state: &mut State) -> ApiResult<Value> {
    let (caller, host) = (state.caller(&request.token), request.host());
    let wanted = |storage: &&Storage| {
        caller.has(&format!("/storage/{}", storage.name), SEE)
            && request.get("storage").is_none_or(|name| name == storage.name)
            && request.list("content").all(|content| storage.takes(content))
            && (storage.is_on(host) || !request.flag("enabled"))
            && request
                .get("target")
                .is_none_or(|other| other == host || storage.shared && storage.is_on(other))
    };
    let rows = state.storages.values().filter(wanted).map(|storage| {
        let mut row = status_row(state, host, storage);
        row["storage"] = json!(storage.name);
        row
    });
    Ok(rows.collect())
}

pub(super) fn status(request: &Request, state: &mut State) -> ApiResult<Value> {
    Ok(status_row(state, request.host(), state.storage(request.host(), request.text("storage"))?))
}

fn format_of<'a>(volid: &'a str, volume: &Volume) -> &'a str {
    if volume.content == "iso" { "iso" } else { volid.rsplit_once('.').map_or("raw", |(_, format)| format) }
}

pub(super) fn content(request: &Request, state: &mut State) -> ApiResult<Value> {
    let (caller, host, storage) = (state.caller(&request.token), request.host(), request.text("storage"));
    state.storage(host, storage)?;
    let wanted = |(volid, volume): &(&String, &Volume)| {
        request.get("content").is_none_or(|content| content == volume.content)
            && request.number("vmid").is_none_or(|vmid| volume.owner == Some(vmid))
            && caller.need_volume(host, volid).is_ok()
    };
    let rows = state.volumes(host, storage).filter(wanted).map(|(volid, volume)| {
        without_nulls(json!({
            "volid": volid,
            "content": volume.content,
            "format": format_of(volid, volume),
            "size": volume.size,
            "ctime": volume.created,
            "vmid": volume.owner,
        }))
    });
    Ok(rows.collect())
}

/// The volume in the path, which may be given with its storage or without.
fn volid_of(request: &Request) -> ApiResult<String> {
    let (storage, volume) = (request.text("storage"), request.text("volume"));
    match volume.split_once(':') {
        None => Ok(format!("{storage}:{volume}")),
        Some((other, _)) if other == storage => Ok(volume.into()),
        Some((other, _)) => {
            Err(ApiError::parameter("volume", format!("storage ID mismatch ({other} != {storage})")))
        }
    }
}

fn path_of(volid: &str) -> String {
    format!("/mnt/pve/{}", volid.replacen(':', "/", 1))
}

pub(super) fn volume(request: &Request, state: &mut State) -> ApiResult<Value> {
    let volid = volid_of(request)?;
    state.caller(&request.token).need_volume(request.host(), &volid)?;
    state.storage(request.host(), storage_of(&volid))?;
    let Ok(volume) = state.volume(request.host(), &volid) else {
        fail!("volume_size_info on '{volid}' failed")
    };
    Ok(
        json!({"path": path_of(&volid), "size": volume.size, "used": volume.size, "format": format_of(&volid, volume)}),
    )
}

pub(super) async fn delete(request: Request) -> ApiResult<Value> {
    let (sim, host, volid) = (request.sim.clone(), request.host().to_owned(), volid_of(&request)?);
    let storage = storage_of(&volid);
    sim.state().storage(&host, storage)?;
    sim.state().caller(&request.token).need(&format!("/storage/{storage}"), &["Datastore.Allocate"])?;
    let owner = sim.state().volume(&host, &volid).ok().and_then(|volume| volume.owner);
    let id = owner.map_or_else(|| storage.into(), |owner| format!("{owner}@{storage}"));
    let patience = request.number("delay");
    let upid = request.fork_on(host, "imgdel", id, |request, worker| async move {
        let sim = &worker.sim;
        sim.take_turn_on_storage(request.host(), storage_of(&volid)).await?;
        worker.work(sim.timings().delete_volume).await?;
        if sim.state().has_linked_clones(request.host(), &volid) {
            fail!("base volume '{volid}' is still in use by linked clones");
        }
        sim.state().free_volume(request.host(), &volid);
        Ok(())
    });
    await_briefly(&sim, upid, patience).await.map_err(ApiError::failed)
}

/// The id of the file that an upload or a download is to make.
fn destination(request: &Request, state: &State, verb: &str) -> ApiResult<String> {
    let (content, storage) =
        (request.text("content"), state.storage(request.host(), request.text("storage"))?);
    match (request.get("checksum"), request.get("checksum-algorithm")) {
        (Some(_), None) => return Err(ApiError::parameter("checksum-algorithm", MISSING)),
        (None, Some(_)) => return Err(ApiError::parameter("checksum", MISSING)),
        _ => {}
    }
    if !storage.kind.holds_files() {
        fail!("can't {verb} to storage type '{}'", storage.kind.name());
    }
    let name = request.text("filename").rsplit(['/', '\\']).next().unwrap_or_default();
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"_.-".contains(c), "_");
    let (extensions, complaint): (&[&str], _) = match content {
        "iso" => (&[".iso", ".img"], "wrong file extension"),
        "vztmpl" => (&[".tar.gz", ".tar.xz", ".tar.zst"], "wrong file extension"),
        _ if state.version == Version::V8Early => (&[], "invalid filename or wrong extension"),
        _ => (&[".ova", ".qcow2", ".raw", ".vmdk"], "invalid filename or wrong extension"),
    };
    if !extensions.iter().any(|extension| name.len() > extension.len() && name.ends_with(extension)) {
        return Err(ApiError::parameter("filename", complaint));
    }
    if !storage.takes(content) {
        fail!("storage '{}' does not support '{content}' content", storage.name);
    }
    Ok(format!("{}:{content}/{name}", storage.name))
}

fn checksum(algorithm: &str, bytes: &[u8]) -> ApiResult<String> {
    Ok(match algorithm {
        "sha224" => hex::encode(Sha224::digest(bytes)),
        "sha256" => hex::encode(Sha256::digest(bytes)),
        "sha384" => hex::encode(Sha384::digest(bytes)),
        "sha512" => hex::encode(Sha512::digest(bytes)),
        _ => fail!("pve-sim cannot compute {algorithm}; use one of SHA-2"),
    })
}

fn compare_checksums(got: &str, expected: &str, suffix: &str) -> ApiResult<()> {
    if !got.eq_ignore_ascii_case(expected) {
        fail!("checksum mismatch: got '{got}' != expect '{expected}'{suffix}");
    }
    Ok(())
}

pub(super) async fn upload(request: Request) -> ApiResult<Value> {
    let Some(bytes) = request.upload.clone() else { fail!("missing temporary file name") };
    let volid = destination(&request, &request.sim.state(), "upload")?;
    if !request.sim.state().host(request.host())?.is_on() {
        fail!(
            "can't activate storage '{}' on node '{}': No route to host",
            storage_of(&volid),
            request.host()
        );
    }
    let receiver = request.receiver.clone();
    let upid = request.fork_on(receiver, "imgcopy", String::new(), |request, worker| async move {
        let (sim, host, content) = (&worker.sim, request.host(), request.text("content"));
        if let Some(expected) = request.get("checksum") {
            compare_checksums(&checksum(request.text("checksum-algorithm"), &bytes)?, expected, "")?;
        }
        worker.log(format!("target file: {}", path_of(&volid)));
        // The copy goes straight to the final name, so a worker that dies leaves half a file.
        let begun =
            sim.state().put_volume(host, &volid, Volume::file(content, bytes.slice(..bytes.len() / 2)));
        let copied = worker.work(sim.timings().upload).await;
        let mut state = sim.state();
        if !state.host(host)?.is_on() {
            fail!("import failed: lost connection");
        }
        if let Err(error) =
            begun.and(copied).and_then(|()| state.put_volume(host, &volid, Volume::file(content, bytes)))
        {
            state.free_volume(host, &volid);
            fail!("import failed: {}", error.text());
        }
        Ok(())
    });
    Ok(upid.into())
}

pub(super) fn may_download(request: &Request, state: &State) -> ApiResult<()> {
    let caller = state.caller(&request.token);
    caller.need(&format!("/storage/{}", request.text("storage")), &["Datastore.AllocateTemplate"])?;
    if caller.has(&format!("/nodes/{}", request.host()), &["Sys.AccessNetwork"])
        || caller.has("/", &["Sys.Audit"]) && caller.has("/", &["Sys.Modify"])
    {
        return Ok(());
    }
    Err(ApiError::new(Layer::Handler, 403, "Permission check failed"))
}

/// Fetches nothing: the file has a size and a checksum, and no bytes.
pub(super) async fn download(request: Request) -> ApiResult<Value> {
    let volid = destination(&request, &request.sim.state(), "download")?;
    if request.get("compression").is_some() && request.text("content") != "iso" {
        fail!("decompression not supported for {}", request.text("content"));
    }
    let (host, name) = (request.host().to_owned(), volid.rsplit('/').next().unwrap_or_default().to_owned());
    let upid = request.fork_on(host, "download", name, |request, worker| async move {
        let (sim, host, expected) = (&worker.sim, request.host(), request.get("checksum"));
        let existing = sim.state().volume(host, &volid).ok().cloned();
        if let Some(file) = existing {
            let Some(expected) = expected else {
                fail!("refusing to override existing file '{}'", path_of(&volid))
            };
            let got = match file.bytes {
                Some(bytes) => checksum(request.text("checksum-algorithm"), &bytes)?,
                None => file.checksum.unwrap_or_else(|| expected.into()),
            };
            return compare_checksums(&got, expected, ", aborting");
        }
        worker.log(format!("downloading {} to {}", request.text("url"), path_of(&volid)));
        worker.work(sim.timings().download).await?;
        let mut state = sim.state();
        let checksum = state.downloads.get(request.text("url")).cloned().or(expected.map(Into::into));
        if let (Some(got), Some(expected)) = (&checksum, expected) {
            compare_checksums(got, expected, "")?;
        }
        state.put_volume(
            host,
            &volid,
            Volume { checksum, ..Volume::blank(request.text("content"), DOWNLOAD_SIZE) },
        )
    });
    Ok(upid.into())
}
