//! A VM's status, power and end.

use std::time::Duration;

use serde_json::{Value, json};

use super::request::{Request, without_nulls};
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{Sample, State, Vm, drives};
use crate::sim::{detach, pass};
use crate::tasks::Worker;

pub(super) fn status_row(vm: &Vm) -> Value {
    let Sample { name, template, uptime, cpus, memory, disk } = Sample::of(vm);
    json!({
        "vmid": vm.vmid,
        "name": name,
        "status": if vm.is_running() { "running" } else { "stopped" },
        "uptime": uptime.unwrap_or(0),
        "cpus": cpus,
        "maxmem": memory,
        "maxdisk": disk,
        "pid": uptime.map(|_| 10_000 + vm.incarnation * 100 + u64::from(vm.boots)),
        "lock": vm.get("lock"),
        "tags": vm.get("tags"),
        "template": template.then_some(1),
    })
}

pub(super) fn current(request: &Request, state: &mut State) -> ApiResult<Value> {
    let vm = state.load(request.host(), request.vmid())?;
    let mut row = status_row(vm);
    row["qmpstatus"] = row["status"].clone();
    row["agent"] = vm.agent_enabled().then_some(1).into();
    row["ha"] = without_nulls(json!({"managed": u8::from(vm.ha.is_some()), "state": vm.ha}));
    Ok(without_nulls(row))
}

fn is_ha_managed(request: &Request) -> bool {
    request.sim.state().vm(request.vmid()).is_ok_and(|vm| vm.ha.as_ref().is_some_and(|ha| ha != "ignored"))
}

/// The task ends when the HA manager has the request, which is before it acts.
fn ask_ha_manager(request: Request, start: bool) -> Value {
    let upid = request.fork(if start { "hastart" } else { "hastop" }, move |request, worker| async move {
        let (vmid, wish) = (request.vmid(), if start { "started" } else { "stopped" });
        worker.work(Duration::ZERO).await?;
        let (sim, actor) = (request.sim.clone(), request.actor());
        sim.state().check_quorum()?;
        sim.state().edit(vmid, &actor, |vm| vm.ha = Some(wish.into()))?;
        drop(detach(async move {
            pass(sim.timings().ha).await;
            sim.change(|state| match state.vm(vmid)? {
                vm if vm.ha.as_deref() != Some(wish) => Ok(()),
                vm if start => state.check_start(vm).and_then(|()| state.power_on(vmid, &actor)),
                vm => vm.check_unlocked().and_then(|()| state.power_off(vmid, &actor)),
            })
        }));
        Ok(())
    });
    upid.into()
}

pub(super) async fn start(request: Request) -> ApiResult<Value> {
    request.sim.state().check_quorum()?;
    if is_ha_managed(&request) {
        return Ok(ask_ha_manager(request, true));
    }
    let upid = request.fork("qmstart", |request, worker| async move {
        let (sim, host, vmid) = (&worker.sim, request.host(), request.vmid());
        let check = |state: &State| state.check_start(state.load(host, vmid)?);
        let _lock = sim.lock_config(host, vmid).await?;
        check(&sim.state())?;
        worker.work(sim.timings().start).await?;
        sim.change(|state| check(state).and_then(|()| state.power_on(vmid, &worker.actor)))
    });
    Ok(upid.into())
}

pub(super) async fn stop(request: Request) -> ApiResult<Value> {
    match (is_ha_managed(&request), request.flag("overrule-shutdown")) {
        (true, true) => {
            return Err(ApiError::parameter("overrule-shutdown", "Not applicable for HA resources."));
        }
        (true, false) => return Ok(ask_ha_manager(request, false)),
        (false, true) => {
            let state = request.sim.state();
            let shutdowns = state.tasks.running().filter(|task| task.kind == "qmshutdown");
            shutdowns
                .filter(|task| task.id == request.text("vmid"))
                .for_each(|task| task.interrupt.release());
        }
        (false, false) => {}
    }
    Ok(request.fork("qmstop", |request, worker| halt(request, worker, false)).into())
}

pub(super) async fn shutdown(request: Request) -> ApiResult<Value> {
    if is_ha_managed(&request) {
        return Ok(ask_ha_manager(request, false));
    }
    Ok(request.fork("qmshutdown", |request, worker| halt(request, worker, true)).into())
}

async fn halt(request: Request, worker: Worker, gently: bool) -> ApiResult<()> {
    let (sim, host, vmid) = (&worker.sim, request.host(), request.vmid());
    let _lock = sim.lock_config(host, vmid).await?;
    let vm = sim.state().locate(host, vmid)?.clone();
    if !vm.is_running() {
        return Ok(());
    }
    vm.check_unlocked()?;
    let timings = sim.timings();
    let timeout = Duration::from_secs(request.number::<u32>("timeout").unwrap_or(60).into());
    if !gently {
        worker.work(timings.stop).await?;
    } else if timings.shutdown <= timeout && vm.guest.get().is_none_or(|guest| guest.obeys_shutdown()) {
        worker.work(timings.shutdown).await?;
    } else {
        worker.work(timeout).await?;
        if !request.flag("forceStop") {
            fail!("VM quit/powerdown failed - got timeout");
        }
        worker.log("VM quit/powerdown failed - terminating now with SIGTERM".into());
    }
    sim.change(|state| {
        state.locate(host, vmid)?;
        state.power_off(vmid, &worker.actor)
    })
}

/// What Proxmox checks in the request, and again in the task.
fn check_destroy<'a>(request: &Request, state: &'a State) -> ApiResult<&'a Vm> {
    let vmid = request.vmid();
    let vm = state.load(request.host(), vmid)?;
    if vm.flag("protection") {
        fail!("can't remove VM {vmid} - protection mode enabled");
    }
    if vm.ha.is_some() && !request.flag("purge") {
        fail!("unable to remove VM {vmid} - used in HA resources and purge parameter not set.");
    }
    if vm.is_running() {
        fail!("VM {vmid} is running - destroy failed");
    }
    Ok(vm)
}

/// Returns the storages that the VM has disks on.
fn check_destroy_in_task(request: &Request, state: &State) -> ApiResult<Vec<String>> {
    let vm = check_destroy(request, state)?;
    vm.check_unlocked()?;
    state.check_quorum()?;
    let mut storages = Vec::new();
    for (_, disk) in drives(&vm.config).filter(|(_, drive)| !drive.is_cdrom()) {
        if state.has_linked_clones(&vm.host, &disk.head) {
            fail!("base volume '{}' is still in use by linked cloned", disk.head);
        }
        storages.extend(disk.storage().map(Into::into));
    }
    Ok(storages)
}

pub(super) async fn destroy(request: Request) -> ApiResult<Value> {
    check_destroy(&request, &request.sim.state())?;
    let upid = request.fork("qmdestroy", |request, worker| async move {
        let (sim, host, vmid) = (&worker.sim, request.host(), request.vmid());
        let _lock = sim.lock_config(host, vmid).await?;
        let storages = check_destroy_in_task(&request, &sim.state())?;
        for storage in storages {
            sim.take_turn_on_storage(host, &storage).await?;
        }
        worker.work(sim.timings().destroy).await?;
        sim.change(|state| {
            check_destroy_in_task(&request, state)?;
            state.destroy(vmid, &worker.actor, request.flag("destroy-unreferenced-disks"))
        })
    });
    Ok(upid.into())
}
