//! Starting, stopping and restarting a VM.

use std::time::Duration;

use serde_json::Value;

use super::agent;
use super::request::Request;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{State, Vm};
use crate::tasks::Worker;

/// The keys that hold a hibernated VM's memory and what it ran with.
const HIBERNATION: [&str; 5] = ["lock", "vmstate", "runningcpu", "runningmachine", "running-nets-host-mtu"];

#[derive(Clone, Copy)]
pub(super) enum Manner {
    PowerOff,
    Shutdown { timeout: Duration, force: bool },
}

impl Manner {
    fn shutdown(request: &Request) -> Self {
        let timeout = Duration::from_secs(request.number::<u32>("timeout").unwrap_or(60).into());
        Self::Shutdown { timeout, force: request.flag("forceStop") }
    }
}

fn is(request: &Request, test: impl FnOnce(&Vm) -> bool) -> bool {
    request.sim.state().vm(request.vmid()).is_ok_and(test)
}

/// The task ends when the HA manager has the request, which is before it acts.
fn ask_ha_manager(request: Request, start: bool) -> Value {
    let (kind, verb, wanted) =
        if start { ("hastart", "start", "started") } else { ("hastop", "stop", "stopped") };
    let upid = request.fork(kind, move |request, worker| async move {
        let (sim, vmid) = (&worker.sim, request.vmid());
        worker.log(format!("Requesting HA {verb} for VM {vmid}"));
        worker.work(Duration::ZERO).await?;
        sim.state().check_quorum(request.host())?;
        sim.state().vm(vmid)?.check_not_in_ha_error()?;
        sim.state().edit(vmid, &worker.actor, |vm| vm.ha = Some(wanted.into()))?;
        sim.ask_ha_manager(vmid);
        Ok(())
    });
    upid.into()
}

pub(super) async fn start(request: Request) -> ApiResult<Value> {
    request.sim.state().check_quorum(request.host())?;
    if is(&request, Vm::is_ha_managed) {
        return Ok(ask_ha_manager(request, true));
    }
    let upid = request.fork("qmstart", |request, worker| async move {
        boot(&worker, request.host(), request.vmid()).await
    });
    Ok(upid.into())
}

pub(super) async fn boot(worker: &Worker, host: &str, vmid: u32) -> ApiResult<()> {
    let sim = &worker.sim;
    let check = |state: &State| state.check_start(state.load(host, vmid)?);
    let _lock = worker.lock_config(host, vmid).await?;
    if sim.state().load(host, vmid).is_ok_and(|vm| vm.is_running() && vm.get("lock") == Some("backup")) {
        return sim.change(|state| state.resume(vmid, &worker.actor));
    }
    check(&sim.state())?;
    let vm = sim.state().vm(vmid)?.clone();
    let warnings = sim.state().start_warnings(&vm);
    warnings.iter().for_each(|warning| worker.log(format!("WARN: {warning}")));
    if let Some(saved) = vm.get("vmstate") {
        worker.log("Resuming suspended VM");
        for (nic, mtu) in vm
            .get("running-nets-host-mtu")
            .into_iter()
            .flat_map(|all| all.split(','))
            .filter_map(|nic| nic.split_once('='))
        {
            worker.log(format!("netdev {nic}: using 'host_mtu={mtu}' for migration compat"));
        }
        worker.log(format!("activating and using '{saved}' as vmstate"));
    }
    worker.work(sim.timings().start).await?;
    sim.change(|state| check(state).and_then(|()| state.power_on(vmid, &worker.actor)))?;
    if vm.is_hibernated() {
        worker.log("Resumed VM, removing state");
        let mut state = sim.state();
        state.free_volume(host, vm.get("vmstate").unwrap_or_default());
        state.edit(vmid, &worker.actor, |vm| {
            vm.config.retain(|key, _| !HIBERNATION.contains(&key.as_str()))
        })?;
    }
    Ok(())
}

pub(super) async fn stop(request: Request) -> ApiResult<Value> {
    match (is(&request, Vm::is_ha_managed), request.flag("overrule-shutdown")) {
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
    Ok(fork_halt(request, "qmstop", Manner::PowerOff))
}

pub(super) async fn shutdown(request: Request) -> ApiResult<Value> {
    let is_paused = is(&request, |vm| matches!(vm.run_state(), "paused" | "prelaunch" | "suspended"));
    if is_paused && !request.flag("forceStop") {
        fail!("VM is paused - cannot shutdown");
    }
    if is(&request, Vm::is_ha_managed) {
        return Ok(ask_ha_manager(request, false));
    }
    let manner = if is_paused { Manner::PowerOff } else { Manner::shutdown(&request) };
    Ok(fork_halt(request, "qmshutdown", manner))
}

fn fork_halt(request: Request, kind: &'static str, manner: Manner) -> Value {
    request
        .fork(kind, move |request, worker| async move {
            halt(&worker, request.host(), request.vmid(), manner).await
        })
        .into()
}

pub(super) async fn halt(worker: &Worker, host: &str, vmid: u32, manner: Manner) -> ApiResult<()> {
    let (sim, timings) = (&worker.sim, worker.sim.timings());
    let _lock = worker.lock_config(host, vmid).await?;
    let vm = sim.state().locate(host, vmid)?.clone();
    if !vm.is_running() {
        return Ok(());
    }
    vm.check_unlocked()?;
    if let Manner::Shutdown { timeout, force } = manner {
        if vm.agent_enabled() && !agent::answers(sim, &vm).await {
            let why = agent::timeout_text(sim.version(), vmid, "guest-ping");
            worker.log(format!("QEMU Guest Agent is not running - {why}"));
        }
        let obeys = vm.halted.is_none() && vm.guest.get().is_none_or(|guest| guest.obeys_shutdown());
        if obeys && timings.shutdown <= timeout {
            worker.work(timings.shutdown).await?;
        } else {
            worker.work(timeout).await?;
            if !force {
                fail!("VM quit/powerdown failed - got timeout");
            }
            worker.log("VM still running - terminating now with SIGTERM");
        }
    } else {
        worker.work(timings.stop).await?;
    }
    sim.change(|state| {
        state.locate(host, vmid)?;
        state.power_off(vmid, &worker.actor)
    })
}

pub(super) fn check_running(request: &Request) -> ApiResult<()> {
    if !request.sim.state().locate(request.host(), request.vmid())?.is_running() {
        fail!("VM {} not running", request.vmid());
    }
    Ok(())
}

/// The task ends when the guest is down. Proxmox then starts the VM in a task of its own.
pub(super) async fn reboot(request: Request) -> ApiResult<Value> {
    if is(&request, |vm| matches!(vm.run_state(), "paused" | "prelaunch" | "suspended")) {
        fail!("VM is paused - cannot shutdown");
    }
    check_running(&request)?;
    let upid = request.fork("qmreboot", |request, worker| async move {
        let (host, vmid) = (request.host().to_owned(), request.vmid());
        halt(&worker, &host, vmid, Manner::shutdown(&request)).await?;
        let launch = crate::tasks::Launch::as_root(&host, "qmstart", vmid);
        worker.sim.fork(launch, |worker| async move { boot(&worker, &host, vmid).await });
        Ok(())
    });
    Ok(upid.into())
}
