//! Cloning. The new VM is at first an anonymous, locked stub on the source's host.

use std::time::Duration;

use serde_json::Value;

use super::disks;
use super::request::Request;
use crate::StorageKind;
use crate::error::{ApiError, ApiResult, Layer, fail};
use crate::locks::Mode;
use crate::model::{Config, NewDisk, Property, State, Vm, drives, family};
use crate::sim::pass;
use crate::tasks::Worker;

const LOCK_WAIT: Duration = Duration::from_secs(1);

pub(super) fn may_clone(request: &Request, state: &State) -> ApiResult<()> {
    state.caller(&request.token).need(&format!("/vms/{}", request.text("vmid")), &["VM.Clone"])?;
    may_allocate(request, state, request.text("newid"))
}

/// On the new id, or on the pool that it is to join.
pub(super) fn may_allocate(request: &Request, state: &State, vmid: &str) -> ApiResult<()> {
    let paths = [Some(format!("/vms/{vmid}")), request.get("pool").map(|pool| format!("/pool/{pool}"))];
    if !paths.iter().flatten().any(|path| state.caller(&request.token).has(path, &["VM.Allocate"])) {
        return Err(ApiError::new(Layer::Handler, 403, "Permission check failed"));
    }
    match request.get("pool").filter(|pool| !state.pools.contains_key(*pool)) {
        Some(pool) => Err(ApiError::denied(&format!("pool '{pool}' does not exist"))),
        None => Ok(()),
    }
}

struct Plan {
    source: Vm,
    newid: u32,
    full: bool,
    disks: Vec<DiskCopy>,
}

struct DiskCopy {
    key: String,
    drive: Property,
    storage: String,
    linked: bool,
}

pub(super) async fn clone(request: Request) -> ApiResult<Value> {
    let running = plan(&request, &request.sim.state())?.source.is_running();
    Ok(request.fork("qmclone", move |request, worker| run(request, worker, running)).into())
}

/// The checks, which Proxmox runs in the request and again in the task.
fn plan(request: &Request, state: &State) -> ApiResult<Plan> {
    let (host, caller) = (request.host(), state.caller(&request.token));
    let target = request.get("target").filter(|target| *target != host);
    target.map(|target| state.host(target)).transpose()?;
    if let Some(storage) = request.get("storage") {
        if !state.storage(host, storage)?.takes("images") {
            return Err(ApiError::parameter(
                "storage",
                format!("storage '{storage}' does not support vm images"),
            ));
        }
        if target.map(|target| state.storage(target, storage)).transpose()?.is_some_and(|s| !s.shared) {
            fail!("can't clone to non-shared storage '{storage}'");
        }
    }
    state.check_quorum(host)?;
    let source = state.locate(host, request.vmid())?;
    source.check_unlocked()?;
    let config = request.get("snapname").map_or(Ok(&source.config), |name| source.snapshot(name))?;
    let source = &Vm { config: config.clone(), ..source.clone() };
    let full = request.get("full").map_or(!source.is_template(), |full| full == "1");
    if let Some(name) = ["storage", "format"].iter().find(|name| !full && request.get(name).is_some()) {
        fail!("parameter '{name}' not allowed for linked clones");
    }

    caller.need_cpu(source.get("cpu"), None)?;

    let mut disks = Vec::new();
    for (key, drive) in drives(&source.config) {
        let Some(origin) = drive.storage().map(|name| state.storage(host, name)).transpose()? else {
            continue;
        };
        if let Some(target) = target {
            if !origin.shared {
                fail!("can't clone VM to node '{target}' (VM uses local storage)");
            }
            state.storage(target, &origin.name)?;
        }
        if drive.is_cdrom() && !drive.is_cloud_init() {
            continue;
        }
        let linked = !full && !drive.is_cloud_init() && key != "tpmstate0";
        if linked && (!source.is_template() || origin.kind == StorageKind::Lvm) {
            fail!("Linked clone feature is not supported for '{}' ({key})", drive.head);
        }
        let storage = request.get("storage").unwrap_or(&origin.name).to_owned();
        caller.need_space(&storage)?;
        disks.push(DiskCopy { key: key.into(), drive, storage, linked });
    }
    source.nics().iter().try_for_each(|nic| caller.need_bridge(nic))?;
    for (key, value) in source.config.iter().filter(|(key, _)| matches!(family(key), "hostpci" | "usb")) {
        caller.need_device(key, value)?;
    }
    // It looks at this host only. An id that is taken elsewhere fails later, in the task.
    let newid = request.number("newid").unwrap_or_default();
    if state.load(host, newid).is_ok() {
        fail!("unable to create VM {newid}: config file already exists");
    }
    Ok(Plan { source: source.clone(), newid, full, disks })
}

async fn run(request: Request, worker: Worker, source_runs: bool) -> ApiResult<()> {
    let (sim, host) = (&worker.sim, request.host());
    worker.log_if_recent(format!(
        "creating a clone of VM {} with ID {}",
        request.vmid(),
        request.text("newid")
    ));
    // The worker needs a moment to start, in which the id is still free.
    pass(2 * sim.timings().request).await;
    let mode = if source_runs { Mode::Exclusive } else { Mode::Shared };
    let _source = sim.lock_config_as(host, request.vmid(), mode, LOCK_WAIT).await?;
    let newid = request.number("newid").unwrap_or_default();
    let _new = sim.lock_config_as(host, newid, Mode::Exclusive, LOCK_WAIT).await?;

    let plan = plan(&request, &sim.state())?;
    let stub = [("lock", "clone"), ("description", " qmclone temporary file")];
    let stub = stub.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
    let Ok(incarnation) = sim.state().claim(newid, host, stub, &worker.actor) else {
        fail!(
            "close (rename) atomic file '/etc/pve/nodes/{host}/qemu-server/{newid}.conf' failed: File exists"
        );
    };

    sim.state().copy_firewall(request.vmid(), newid);

    let mut made = Vec::new();
    let Err(error) = fill(&request, &worker, plan, incarnation, &mut made).await else { return Ok(()) };
    sim.change(|state| {
        if state.check_still(newid, incarnation).is_ok() {
            made.iter().for_each(|volid| state.free_volume(host, volid));
            // Without quorum the config cannot be removed, and stays with its lock.
            if state.has_quorum(host) {
                state.destroy(newid, &worker.actor, false)?;
            }
        }
        Err(error.prefixed("clone failed: "))
    })
}

/// Turns the stub into the VM, noting in `made` each volume that it allocates.
async fn fill(
    request: &Request,
    worker: &Worker,
    plan: Plan,
    incarnation: u64,
    made: &mut Vec<String>,
) -> ApiResult<()> {
    let Plan { source, newid, full, disks } = plan;
    let (sim, host, timings) = (&worker.sim, request.host(), worker.sim.timings());
    let mut config: Config = sim.state().config_for_clone(source.vmid, &source.config);
    for key in ["name", "description"] {
        config.extend(request.get(key).map(|value| (key.into(), value.trim_end().into())));
    }
    for DiskCopy { key, mut drive, storage, linked } in disks {
        worker.log(format!(
            "create {} clone of drive {key} ({})",
            if linked { "linked" } else { "full" },
            drive.head
        ));
        sim.take_turn_on_storage(host, &storage).await?;
        let disk = NewDisk {
            owner: newid,
            format: request.get("format").map(Into::into),
            cloud_init: drive.is_cloud_init(),
            base: linked.then(|| drive.head.clone()),
            ..NewDisk::default()
        };
        sim.state().check_still(newid, incarnation)?;
        drive.head = sim.state().allocate_copy(host, &storage, &drive.head, disk)?;
        made.push(drive.head.clone());
        disks::log_copy(worker, host, &drive.head);
        config.insert(key, drive.to_string());
    }
    worker.work(if full { timings.clone } else { timings.linked_clone }).await?;

    // Each of the last steps can be seen apart from the others.
    config.insert("lock".into(), "clone".into());
    let step = |change: &dyn Fn(&mut Vm)| {
        sim.change(|state| {
            state.check_still(newid, incarnation)?;
            state.check_writable(host, newid)?;
            state.edit(newid, &worker.actor, change)
        })
    };
    step(&|vm| (vm.config, vm.cloned_from) = (config.clone(), Some(source.incarnation)))?;
    pass(timings.request).await;
    step(&|vm| _ = vm.config.remove("lock"))?;
    pass(timings.request).await;
    step(&|vm| vm.host = request.get("target").unwrap_or(host).into())?;
    pass(timings.request).await;
    step(&|vm| vm.pool = request.get("pool").map(Into::into))
}
