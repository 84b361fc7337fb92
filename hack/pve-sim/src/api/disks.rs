//! Growing and moving disks, and turning them into a template's.

use serde_json::Value;

use super::request::Request;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{NewDisk, Property, State, Volume, format_size, parse_size, storage_of};

fn load_drive(request: &Request, state: &State) -> ApiResult<Property> {
    let (vm, key) = (state.load(request.host(), request.vmid())?, request.text("disk"));
    vm.check_digest(request.get("digest"), state.version)?;
    vm.check_unlocked()?;
    state.check_quorum()?;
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
        let _lock = sim.lock_config(host, vmid).await?;
        plan_resize(&request, &sim.state())?;
        worker.work(sim.timings().resize).await?;
        sim.change(|state| {
            let (drive, volume) = plan_resize(&request, state)?;
            state.put_volume(host, &drive.head, volume)?;
            state.edit(vmid, &worker.actor, |vm| {
                _ = vm.config.insert(request.text("disk").into(), drive.to_string())
            })
        })
    });
    Ok(upid.into())
}

fn plan_move(request: &Request, state: &State) -> ApiResult<Property> {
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
        let _lock = sim.lock_config(host, vmid).await?;
        let old = plan_move(&request, &sim.state())?;
        sim.take_turn_on_storage(host, storage).await?;
        let format = request.get("format").map(Into::into);
        let disk = NewDisk { owner: vmid, format, cloud_init: old.is_cloud_init(), ..NewDisk::default() };
        let head = sim.state().allocate_copy(host, storage, &old.head, disk)?;
        let copied = worker.work(sim.timings().move_disk).await;
        sim.change(|state| {
            if let Err(error) = copied.and_then(|()| plan_move(&request, state)) {
                state.free_volume(host, &head);
                fail!("storage migration failed: {}", error.text());
            }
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
    state.check_quorum()
}

pub(super) async fn template(request: Request) -> ApiResult<Value> {
    check_template(&request, &request.sim.state())?;
    let upid = request.fork("qmtemplate", |request, worker| async move {
        let sim = &worker.sim;
        let _lock = sim.lock_config(request.host(), request.vmid()).await?;
        worker.work(sim.timings().config).await?;
        sim.change(|state| {
            check_template(&request, state)?;
            state.make_template(request.vmid(), &worker.actor)
        })
    });
    Ok(upid.into())
}
