//! Asking the HA manager to migrate a VM. It drops a request for a host that is lost or in maintenance.

use std::time::Duration;

use serde_json::{Value, json};

use super::resources;
use crate::Sim;
use crate::api::request::{Request, without_nulls};
use crate::error::{ApiError, ApiResult, fail};
use crate::model::State;
use crate::tasks::Worker;

/// The resources on `host` that a rule keeps the VM away from, as the API lists them.
pub(in crate::api) fn blocker_rows(state: &State, vmid: u32, host: &str) -> Vec<Value> {
    let blockers = state.ha_blockers(vmid, host).into_iter();
    blockers.map(|other| json!({"sid": state.sid(other), "cause": "resource-affinity"})).collect()
}

/// The resources that a request concerns besides its own, by their ids.
struct Queued {
    blockers: Vec<String>,
    followers: Vec<String>,
}

/// Queues the request, unless a rule is in its way.
fn queue(sim: &Sim, receiver: &str, vmid: u32, target: &str) -> ApiResult<Queued> {
    let mut state = sim.state();
    let Some(vm) = state.vm(vmid).ok().filter(|vm| vm.is_ha_managed()) else {
        fail!("resource 'vm:{vmid}' is not HA managed")
    };
    vm.check_not_in_ha_error()?;
    state.check_quorum(receiver)?;
    let blockers = state.ha_blockers(vmid, target);
    let followers = Vec::from_iter(state.ha_peers(vmid).together.iter().map(|peer| peer.vmid));
    let sids = |vmids: &[u32]| vmids.iter().map(|vmid| state.sid(*vmid)).collect();
    let queued = Queued { blockers: sids(&blockers), followers: sids(&followers) };
    let moving = if blockers.is_empty() { [vec![vmid], followers].concat() } else { Vec::new() };
    for vmid in &moving {
        if let Some(service) = state.ha_service(*vmid) {
            service.requested = Some(target.into());
        }
    }
    drop(state);
    moving.into_iter().for_each(|vmid| sim.ask_ha_manager(vmid));
    Ok(queued)
}

pub(super) async fn migrate(request: Request) -> ApiResult<Value> {
    let (vmid, target) = (resources::vmid(&request)?, request.text("node"));
    let Queued { followers, .. } = queue(&request.sim, &request.receiver, vmid, target)?;
    let state = request.sim.state();
    if state.version.major() == 8 {
        return Ok(Value::Null);
    }
    Ok(without_nulls(json!({
        "sid": state.sid(vmid),
        "requested-node": target,
        "blocking-resources": Some(blocker_rows(&state, vmid, target)).filter(|rows| !rows.is_empty()),
        "comigrated-resources": Some(followers).filter(|sids| !sids.is_empty()),
    })))
}

/// The `hamigrate` task, which runs `ha-manager migrate` and ends once the request is queued.
pub(in crate::api) async fn migrate_by_command(worker: &Worker, vmid: u32, target: &str) -> ApiResult<()> {
    worker.log(format!("Requesting HA migration for VM {vmid} to node {target}"));
    worker.work(Duration::ZERO).await?;
    let (sid, host) = (format!("vm:{vmid}"), worker.sim.state().vm(vmid)?.host.clone());
    let exits = |code: u8| {
        ApiError::failed(format!("command 'ha-manager migrate {sid} {target}' failed: exit code {code}"))
    };
    let Queued { blockers, followers } =
        queue(&worker.sim, &host, vmid, target).map_err(|error| exits(255).after([error.text()]))?;
    if !blockers.is_empty() {
        worker.log(format!("cannot migrate resource '{sid}' to node '{target}':\n"));
        return Err(exits(2).after(blockers.iter().map(|other| {
            format!(
                "- resource '{other}' on target node '{target}' in negative affinity with resource '{sid}'"
            )
        })));
    }
    for other in followers {
        worker.log(format!(
            "also migrate resource '{other}' in positive affinity with resource '{sid}' to target node '{target}'"
        ));
    }
    Ok(())
}
