//! Pausing, hibernating and resuming a VM.

use serde_json::Value;

use super::request::Request;
use super::{disks, power, status};
use crate::error::{ApiResult, fail};
use crate::model::{State, Vm, Volume, drives, family};
use crate::tasks::Worker;

/// A backup's lock does not keep a person from pausing or resuming.
fn check_unlocked(vm: &Vm) -> ApiResult<()> {
    if vm.get("lock") == Some("backup") { Ok(()) } else { vm.check_unlocked() }
}

/// The storage for a hibernated VM's memory: the one named, or that of a disk.
fn state_storage(request: &Request, state: &State) -> ApiResult<String> {
    let (vm, caller) = (state.load(request.host(), request.vmid())?, state.caller(&request.token));
    if vm.is_ha_managed() {
        fail!("Cannot suspend HA managed VM to disk");
    }
    caller.need_on_vm(vm.vmid, None, &["VM.Config.Disk"])?;
    let of_disk = drives(&vm.config)
        .filter(|(_, drive)| !drive.is_cdrom())
        .find_map(|(_, drive)| drive.storage().map(String::from));
    let named = request.get("statestorage").or(vm.get("vmstatestorage")).map(String::from);
    let storage = named.or(of_disk).unwrap_or_else(|| "local".into());
    caller.need_space(&storage)?;
    Ok(storage)
}

pub(super) async fn suspend(request: Request) -> ApiResult<Value> {
    power::check_running(&request)?;
    if request.flag("todisk") {
        let storage = state_storage(&request, &request.sim.state())?;
        return Ok(request.fork("qmsuspend", |request, worker| hibernate(request, worker, storage)).into());
    }
    let upid = request.fork("qmpause", |request, worker| async move {
        let _lock = worker.lock_config(request.host(), request.vmid()).await?;
        let mut state = worker.sim.state();
        check_unlocked(state.load(request.host(), request.vmid())?)?;
        state.edit(request.vmid(), &worker.actor, |vm| vm.halted = vm.is_running().then(|| "paused".into()))
    });
    Ok(upid.into())
}

async fn hibernate(request: Request, worker: Worker, storage: String) -> ApiResult<()> {
    let (sim, host, vmid) = (&worker.sim, request.host(), request.vmid());
    let _lock = worker.lock_config(host, vmid).await?;
    let vm = sim.state().load(host, vmid)?.clone();
    vm.check_unlocked()?;
    sim.state().check_writable(host, vmid)?;
    let name = format!("vm-{vmid}-state-suspend-{}", &sim.state().local_time()[.."2000-01-01".len()]);
    let holds_files = sim.state().storage(host, &storage)?.kind.holds_files();
    let volid =
        if holds_files { format!("{storage}:{vmid}/{name}.raw") } else { format!("{storage}:{name}") };
    let volume = Volume { owner: Some(vmid), ..Volume::blank("images", (2 * vm.memory_mib() + 500) << 20) };
    worker.work(sim.timings().stop).await?;
    sim.state().put_volume(host, &volid, volume)?;
    disks::log_formatting(&worker, host, &volid);
    worker.log("State saved, quitting");

    let mtus = vm.config.keys().filter(|key| family(key) == "net").map(|key| format!("{key}=1500"));
    let mtus = Some(Vec::from_iter(mtus).join(",")).filter(|_| sim.version().major() == 9);
    let saved = [
        ("lock", Some("suspended".into())),
        ("vmstate", Some(volid)),
        ("runningcpu", Some(vm.get("cpu").unwrap_or("kvm64").into())),
        ("runningmachine", Some(status::running_machine(&vm, sim.version()))),
        ("running-nets-host-mtu", mtus),
    ];
    sim.change(|state| {
        state.power_off(vmid, &worker.actor)?;
        let saved = saved.into_iter().filter_map(|(key, value)| Some((key.into(), value?)));
        state.edit(vmid, &worker.actor, |vm| vm.config.extend(saved))
    })
}

pub(super) async fn resume(request: Request) -> ApiResult<Value> {
    let is_hibernated = request.sim.state().load(request.host(), request.vmid()).is_ok_and(Vm::is_hibernated);
    if !is_hibernated {
        power::check_running(&request)?;
    }
    let upid = request.fork("qmresume", move |request, worker| async move {
        let (host, vmid) = (request.host(), request.vmid());
        if is_hibernated {
            return power::boot(&worker, host, vmid).await;
        }
        let _lock = worker.lock_config(host, vmid).await?;
        worker.sim.change(|state| {
            let vm = state.load(host, vmid)?;
            if vm.halted.is_some() {
                check_unlocked(vm)?;
            }
            state.resume(vmid, &worker.actor)
        })
    });
    Ok(upid.into())
}
