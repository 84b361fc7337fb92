//! Calls about storages and their files.

use serde_json::{Value, json};
use sha2::{Digest as _, Sha224, Sha256, Sha384, Sha512};

use super::params::MISSING;
use super::request::{Request, await_briefly, without_nulls};
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{State, Volume, storage_of};
use crate::{Storage, Version};

pub(super) const SEE: &[&str] = &["Datastore.Audit", "Datastore.AllocateSpace"];

fn status_row(state: &State, host: &str, storage: &Storage) -> Value {
    let present = storage.is_on(host);
    let is_active = present && state.outage(host, &storage.name).is_none();
    let (used, total) = if is_active { state.usage(host, storage) } else { (0, 0) };
    json!({
        "type": storage.kind.name(),
        "content": storage.content.join(","),
        "shared": u8::from(storage.shared),
        "enabled": u8::from(present),
        "active": u8::from(is_active),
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
        let (used, total) = state.usage(host, storage);
        row["used_fraction"] = (row["active"] == 1).then(|| used as f64 / total as f64).into();
        without_nulls(row)
    });
    Ok(rows.collect())
}

pub(super) fn status(request: &Request, state: &mut State) -> ApiResult<Value> {
    Ok(status_row(state, request.host(), state.storage(request.host(), request.text("storage"))?))
}

fn format_of<'a>(volid: &'a str, volume: &Volume) -> &'a str {
    if volume.content == "iso" { "iso" } else { volid.rsplit_once('.').map_or("raw", |(_, format)| format) }
}

/// The name of the template's disk that a linked clone on a file storage rests on.
pub(super) fn base_of(volid: &str) -> Option<&str> {
    volid.split_once(':')?.1.rsplitn(3, '/').nth(2)
}

pub(super) fn content(request: &Request, state: &mut State) -> ApiResult<Value> {
    let (caller, host, storage) = (state.caller(&request.token), request.host(), request.text("storage"));
    let holds_files = state.active_storage(host, storage)?.kind.holds_files();
    let wanted = |(volid, volume): &(&String, &Volume)| {
        request.get("content").is_none_or(|content| content == volume.content)
            && request.number("vmid").is_none_or(|vmid| volume.owner == Some(vmid))
            && caller.need_volume(host, volid).is_ok()
    };
    let rows = state.volumes(host, storage).filter(wanted).map(|(volid, volume)| {
        let mut row = without_nulls(json!({
            "volid": volid,
            "content": volume.content,
            "format": format_of(volid, volume),
            "size": volume.size,
            "ctime": volume.created,
            "vmid": volume.owner,
        }));
        if holds_files && volume.owner.is_some() {
            row["used"] = volume.size.into();
            row["parent"] = base_of(volid).map(|base| format!("../{base}")).into();
        }
        row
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

pub(super) fn volume(request: &Request, state: &mut State) -> ApiResult<Value> {
    let volid = volid_of(request)?;
    state.caller(&request.token).need_volume(request.host(), &volid)?;
    state.storage(request.host(), storage_of(&volid))?;
    let Ok(volume) = state.volume(request.host(), &volid) else {
        fail!("volume_size_info on '{volid}' failed")
    };
    Ok(
        json!({"path": state.path_of(&volid), "size": volume.size, "used": volume.size, "format": format_of(&volid, volume)}),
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
        worker.log(format!("Removed volume '{volid}'"));
        Ok(())
    });
    await_briefly(&sim, upid, patience).await.map_err(ApiError::failed)
}

/// The id of the file that an upload or a download is to make.
pub(super) fn destination(request: &Request, state: &State, verb: &str) -> ApiResult<String> {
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

pub(super) fn checksum(algorithm: &str, bytes: &[u8]) -> ApiResult<String> {
    Ok(match algorithm {
        "sha224" => hex::encode(Sha224::digest(bytes)),
        "sha256" => hex::encode(Sha256::digest(bytes)),
        "sha384" => hex::encode(Sha384::digest(bytes)),
        "sha512" => hex::encode(Sha512::digest(bytes)),
        _ => fail!("pve-sim cannot compute {algorithm}; use one of SHA-2"),
    })
}

pub(super) fn compare_checksums(got: &str, expected: &str, suffix: &str) -> ApiResult<()> {
    if !got.eq_ignore_ascii_case(expected) {
        fail!("checksum mismatch: got '{got}' != expect '{expected}'{suffix}");
    }
    Ok(())
}
