//! Growing and moving disks, and turning them into a template's.

use serde_json::Value;

use super::request::Request;
use super::storage::base_of;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{NewDisk, Property, State, Volume, format_size, parse_size, storage_of};
use crate::tasks::Worker;

fn load_drive(request: &Request, state: &State) -> ApiResult<Property> {
    let (vm, key) = (state.load(request.host(), request.vmid())?, request.text("disk"));
    vm.check_digest(request.get("digest"), state.version)?;
    vm.check_unlocked()?;
    vm.get(key).map(Property::drive).ok_or_else(|| ApiError::failed(format!("disk '{key}' does not exist")))
}

/// The drive and its volume as they are to be. All of this is checked in the task only.
fn plan_resize(request: &Request, state: &State) -> ApiResult<(Property, Volume)> {
    let mut drive = load_drive(request, state)?;
    if drive.is_cdrom() {
        fail!("you can't resize a cdrom");
    }
    state.caller(&request.token).need_space(storage_of(&drive.head))?;
    let volume = state.volume(request.host(), &drive.head)?;
    let size = match request.text("size").strip_prefix('+') {
        Some(more) => volume.size.saturating_add(parse_size(more).unwrap_or(0)),
        None => parse_size(request.text("size")).unwrap_or(0),
    };
    if size < volume.size {
        fail!("shrinking disks is not supported");
    }
    drive.set("size", &format_size(size));
    Ok((drive, Volume { size, ..volume.clone() }))
}

pub(super) async fn resize(request: Request) -> ApiResult<Value> {
    let upid = request.fork("resize", |request, worker| async move {
        let (sim, host, vmid) = (&worker.sim, request.host(), request.vmid());
        let _lock = worker.lock_config(host, vmid).await?;
        plan_resize(&request, &sim.state())?;
        worker.work(sim.timings().resize).await?;
        let (drive, volume) = plan_resize(&request, &sim.state())?;
        if sim.state().volume(host, &drive.head)?.size == volume.size {
            return Ok(());
        }
        sim.state().put_volume(host, &drive.head, volume)?;
        if sim.state().vm(vmid).is_ok_and(|vm| !vm.is_running()) && drive.head.contains('/') {
            worker.log("Image resized.");
        }
        let mut state = sim.state();
        state.check_writable(host, vmid)?;
        state.edit(vmid, &worker.actor, |vm| {
            _ = vm.config.insert(request.text("disk").into(), drive.to_string())
        })
    });
    Ok(upid.into())
}

fn plan_move(request: &Request, state: &State) -> ApiResult<Property> {
    let vm = state.load(request.host(), request.vmid())?;
    vm.check_unlocked()?;
    if request.get("digest").is_some_and(|digest| digest != vm.digest()) {
        fail!("detected modified configuration - file changed by other user? Try again.");
    }
    let (drive, storage) = (load_drive(request, state)?, request.text("storage"));
    if drive.is_cdrom() && !drive.is_cloud_init() {
        fail!("you can't move a cdrom");
    }
    let format = drive.head.rsplit_once('.').map_or("raw", |(_, format)| format);
    if storage_of(&drive.head) == storage && request.get("format").is_none_or(|wanted| wanted == format) {
        fail!("you can't move to the same storage with same format");
    }
    if !state.storage(request.host(), storage)?.takes("images") {
        fail!("storage '{storage}' does not support vm images");
    }
    Ok(drive)
}

pub(super) async fn move_disk(request: Request) -> ApiResult<Value> {
    let Some(storage) = request.get("storage").filter(|_| request.get("target-vmid").is_none()) else {
        return Err(ApiError::parameter("storage", "pve-sim moves disks between storages only"));
    };
    request.sim.state().caller(&request.token).need_space(storage)?;
    plan_move(&request, &request.sim.state())?;
    let upid = request.fork("qmmove", |request, worker| async move {
        let (sim, host, vmid) = (&worker.sim, request.host(), request.vmid());
        let (key, storage) = (request.text("disk"), request.text("storage"));
        let _lock = worker.lock_config(host, vmid).await?;
        let old = plan_move(&request, &sim.state())?;
        let (from, source) = (storage_of(&old.head), &old.head);
        worker.log_if_recent(format!(
            "copying volume '{source}' from current storage '{from}' to target storage '{storage}'"
        ));
        worker.log(format!("create full clone of drive {key} ({source})"));
        sim.take_turn_on_storage(host, storage).await?;
        let format = request.get("format").map(Into::into);
        let disk = NewDisk { owner: vmid, format, cloud_init: old.is_cloud_init(), ..NewDisk::default() };
        let head = sim.state().allocate_copy(host, storage, &old.head, disk)?;
        let copied = worker.work(sim.timings().move_disk).await;
        let checked = copied
            .and_then(|()| plan_move(&request, &sim.state()))
            .and_then(|_| sim.state().check_writable(host, vmid));
        if let Err(error) = checked {
            sim.state().free_volume(host, &head);
            return Err(error.prefixed("storage migration failed: "));
        }
        log_copy(&worker, host, &head);
        if request.flag("delete") {
            worker.log_if_recent(format!("removing source volume '{source}' after successful copy"));
        }
        sim.change(|state| {
            // A volume that is gone by the time it is replaced does not become an unused disk.
            if request.flag("delete") {
                state.free_volume(host, &old.head);
            }
            state.set_option(vmid, &worker.actor, key, &Property { head, ..old }.to_string())
        })
    });
    Ok(upid.into())
}

fn check_template(request: &Request, state: &State) -> ApiResult<()> {
    let vm = state.load(request.host(), request.vmid())?;
    vm.check_unlocked()?;
    if vm.is_template() && request.get("disk").is_none() {
        fail!("you can't convert a template to a template");
    }
    if vm.is_running() {
        fail!("you can't convert a VM to template if VM is running");
    }
    Ok(())
}

pub(super) async fn template(request: Request) -> ApiResult<Value> {
    check_template(&request, &request.sim.state())?;
    let upid = request.fork("qmtemplate", |request, worker| async move {
        let sim = &worker.sim;
        let _lock = worker.lock_config(request.host(), request.vmid()).await?;
        worker.work(sim.timings().config).await?;
        sim.change(|state| {
            check_template(&request, state)?;
            state.check_writable(request.host(), request.vmid())?;
            state.make_template(request.vmid(), &worker.actor)
        })
    });
    Ok(upid.into())
}

/// Logs what `qemu-img` says when it makes a volume on a file storage.
pub(super) fn log_formatting(worker: &Worker, host: &str, volid: &str) {
    let (path, size) =
        worker.sim.change(|state| (state.path_of(volid), state.volume(host, volid).map_or(0, |it| it.size)));
    let (clusters, backing) = match base_of(volid) {
        Some(base) => ("131072 extended_l2=on", format!(" backing_file=../{base} backing_fmt=qcow2")),
        None => ("65536 extended_l2=off", String::new()),
    };
    match path.rsplit_once('.').map(|(_, format)| format) {
        Some("raw") => worker.log(format!("Formatting '{path}', fmt=raw size={size} preallocation=off")),
        Some("qcow2") => worker.log(format!(
            "Formatting '{path}', fmt=qcow2 cluster_size={clusters} preallocation=metadata compression_type=zlib \
             size={size}{backing} lazy_refcounts=off refcount_bits=16"
        )),
        _ => {}
    }
}

/// Logs the making of `volid` as a copy of another volume, or as a linked clone.
pub(super) fn log_copy(worker: &Worker, host: &str, volid: &str) {
    let Ok(Volume { size, owner, .. }) = worker.sim.state().volume(host, volid).cloned() else { return };
    if let (Some(base), Some(owner), Some((_, name))) = (base_of(volid), owner, volid.rsplit_once('/')) {
        worker.log(format!("clone {base}: images, {name}, {owner} to {name} (base=../{base})"));
        return log_formatting(worker, host, volid);
    }
    log_formatting(worker, host, volid);
    worker.log_if_recent(format!("allocated target volume '{volid}'"));
    let (unit, shift) = if size < 1 << 30 { ("MiB", 20) } else { ("GiB", 30) };
    let amount = format!("{:.1} {unit}", size as f64 / f64::from(1 << shift));
    worker.log(format!("transferred {amount} of {amount} (100.00%)"));
}
