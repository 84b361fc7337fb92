//! Destroying a VM. The disks go first, so a failure after that leaves a config without them.

use serde_json::Value;

use super::request::Request;
use crate::error::{ApiResult, fail};
use crate::model::{State, Vm, drives, storage_of};
use crate::tasks::Worker;

/// What Proxmox checks in the request, and again in the task.
fn check<'a>(request: &Request, state: &'a State) -> ApiResult<&'a Vm> {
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

/// The VM's own disks.
fn check_in_task(request: &Request, state: &State) -> ApiResult<Vec<String>> {
    let vm = check(request, state)?;
    if !vm.is_hibernated() {
        vm.check_unlocked()?;
    }
    let mut disks = Vec::new();
    for (_, disk) in drives(&vm.config).filter(|(_, drive)| !drive.is_cdrom() && drive.storage().is_some()) {
        if state.has_linked_clones(&vm.host, &disk.head) {
            fail!("base volume '{}' is still in use by linked cloned", disk.head);
        }
        if disk.head.rsplit([':', '/']).next().is_some_and(|name| name.contains(&format!("-{}-", vm.vmid))) {
            disks.push(disk.head);
        }
    }
    Ok(disks)
}

pub(super) async fn destroy(request: Request) -> ApiResult<Value> {
    check(&request, &request.sim.state())?;
    Ok(request.fork("qmdestroy", run).into())
}

async fn run(request: Request, worker: Worker) -> ApiResult<()> {
    let (sim, host, vmid) = (&worker.sim, request.host(), request.vmid());
    let _lock = worker.lock_config(host, vmid).await?;
    let disks = check_in_task(&request, &sim.state())?;
    worker.work(sim.timings().destroy).await?;
    let mut stuck = Vec::new();
    for volid in disks {
        let turn = sim.take_turn_on_storage(host, storage_of(&volid)).await;
        check_in_task(&request, &sim.state())?;
        let volume = sim.state().volume(host, &volid).cloned();
        match (turn, volume) {
            (Err(error), volume) => {
                error.output.iter().for_each(|line| worker.log(line));
                worker
                    .log(format!("WARN: Could not remove disk '{volid}', check manually: {}", error.text()));
                stuck.extend(volume.map(|_| volid));
            }
            (Ok(()), Ok(_)) => sim.state().free_volume(host, &volid),
            (Ok(()), Err(_)) => {
                let path = sim.state().path_of(&volid);
                worker.log(format!("disk image '{path}' does not exist"));
            }
        }
    }

    let unreferenced = request.flag("destroy-unreferenced-disks");
    let was_under_ha = sim.change(|state| {
        let was_under_ha = check(&request, state)?.ha.is_some();
        // To find unreferenced disks Proxmox opens every disk storage of the host.
        for storage in
            state.storages.values().filter(|it| unreferenced && it.is_on(host) && it.takes("images"))
        {
            state.active_storage(host, &storage.name)?;
        }
        state.check_writable(host, vmid)?;
        if request.flag("purge") {
            state.purge_from_backup_jobs(vmid);
            if was_under_ha {
                state.purge_from_ha_rules(vmid);
            }
        }
        state.destroy_but(vmid, &worker.actor, unreferenced, &stuck).map(|()| was_under_ha)
    })?;
    if request.flag("purge") {
        worker.log(format!("purging VM {vmid} from related configurations.."));
        if was_under_ha {
            sim.alert_ha_manager();
            worker.log(format!("NOTE: removed VM {vmid} from HA resource configuration."));
        }
    }
    Ok(())
}
