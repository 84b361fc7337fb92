//! Letting go of a VM whose host is dead, so that the machine can go and its replacement can come. The PveCluster takes
//! the VM over, with its addresses.

use kube::ResourceExt;
use serde_json::json;

use super::inputs;
use crate::{
    api::{FINALIZER, PveCluster, PveMachine, Reason, State, units::show_duration},
    controllers::shared::{
        Context, Result,
        addresses::{self, Holder},
        objects::{self, has_finalizer, is_externally_managed},
    },
    datacenter::Datacenter,
    load_balancer::machine::is_load_balancer,
    time::between,
    vm::{Record, Rest, spec::desired::host_down_timeout, stranded::Stranded},
};

/// Gives `None` once the PveCluster has the VM, and otherwise `rest`, with what the wait is for.
pub async fn let_go_if_due(
    context: &Context,
    machine: &PveMachine,
    datacenter: &Datacenter,
    record: &Record,
    rest: Rest,
) -> Result<Option<Rest>> {
    let (Some(attempt), Some(cluster)) = (&record.vm, context.caches.pve_cluster_of(machine)) else {
        return Ok(Some(rest));
    };
    let (Some(since), Ok(snapshot)) = (attempt.host_dead_since, datacenter.inventory().await) else {
        return Ok(Some(rest));
    };
    let Some(host) = attempt.dead_host(&snapshot.inventory) else { return Ok(Some(rest)) };
    let waiting = |why: &str| {
        let detail = format!("VM {} is on host {host}, which does not answer; {why}", attempt.at.vmid);
        Ok(Some(Rest { state: Some(State::new(Reason::HostUnreachable, detail)), ..rest.clone() }))
    };
    if is_load_balancer(machine) {
        return waiting("it is not let go, since it may still run with the endpoint's address");
    }
    let timeout = match host_down_timeout(&machine.spec.settings) {
        Ok(timeout) => timeout,
        Err(state) => return waiting(&state.detail),
    };
    if between(since, context.now()) < timeout {
        return waiting(&format!(
            "it is let go once the host has been dead for {} (timeouts.hostDown)",
            show_duration(timeout)
        ));
    }
    match datacenter.confirm_dead(host).await {
        Ok(true) => {}
        Ok(false) => {
            return waiting(
                "it is not let go, since the host still answers at its own URL, and so is only cut off",
            );
        }
        Err(error) => return Ok(Some(Rest { state: Some(error.into()), ..rest })),
    }
    let api = context.api::<PveCluster>(machine);
    let keeper = api.get_opt(&cluster.name_any()).await?;
    let Some(mut keeper) = keeper.filter(|it| has_finalizer(it, FINALIZER) && !is_externally_managed(it))
    else {
        return waiting("no PveCluster of ours can take it over");
    };

    let claims = inputs::claims(machine).into_iter().map(|(name, ..)| name).collect();
    let stranded = Stranded::new(record, claims, context.now());
    objects::patch(
        &api,
        &mut keeper,
        json!({"metadata": {"annotations": {stranded.key(): stranded.encode()}}}),
    )
    .await?;
    for name in &stranded.claims {
        addresses::hand_over(context, machine, name, &Holder::stranded(record.uuid)).await?;
    }
    let note = format!(
        "{} has let go of VM {}, since {host} is dead. Its addresses stay claimed, and it is destroyed when the host is back",
        machine.name_any(),
        attempt.at.vmid
    );
    context.events.warning(&keeper, "VMStranded", &note).await;
    Ok(None)
}
