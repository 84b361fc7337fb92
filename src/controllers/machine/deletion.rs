//! Cleaning up after a deleted machine: its VM and seeds, then its addresses, and only then its finalizer.

use std::time::Duration;

use super::{UNWATCHED, inputs, pass, status::Ending, stranding};
use crate::{
    api::{ABANDON_ANNOTATION, CREDENTIALS_ANNOTATION, FINALIZER, PveMachine, Reason, conditions::is_ready},
    controllers::shared::{
        Context, Result,
        addresses::{self, Holder},
        credentials,
        objects::{self, annotation, has_finalizer, key, record_of},
    },
    load_balancer::machine::is_load_balancer,
    vm::{Goal, Record, RecordError, Rest},
};

pub async fn clean_up(
    context: &Context,
    machine: &mut PveMachine,
    record: Result<Option<Record>, RecordError>,
) -> Result<Ending> {
    if !has_finalizer(machine, FINALIZER) {
        return Ok(Ending::Gone);
    }
    // On a slow host the first step may take minutes, and the machine must not look Ready meanwhile.
    if machine.status.as_ref().is_some_and(|status| is_ready(&status.conditions)) {
        return Ok(Ending::Resting(Rest::new(Reason::Deleting.into(), Duration::ZERO)));
    }
    let may_abandon = annotation(machine, ABANDON_ANNOTATION)
        .is_some_and(|value| !value.trim().eq_ignore_ascii_case("false"));
    match record {
        // A copy of a machine has no VM: the one in its record is the original's.
        Ok(None) | Err(RecordError::Copied(_) | RecordError::ForeignProviderId) => {}
        Err(error) if may_abandon => abandon(context, machine, &error.to_string()).await?,
        Err(error) => return Ok(Ending::RecordInvalid(error)),
        Ok(Some(mut record)) => match remove_vm(context, machine, &mut record).await? {
            None => {}
            Some(Rest { state: Some(state), .. }) if may_abandon && state.reason.is_trouble() => {
                abandon(context, machine, &state.detail).await?;
            }
            Some(rest) => return Ok(Ending::Resting(rest)),
        },
    }
    for (name, ..) in inputs::claims(machine) {
        addresses::release(context, machine, &Holder::of(machine), &name).await?;
    }
    objects::set_finalizer(&context.api(machine), machine, FINALIZER, false).await?;
    context.forget_machine(&key(machine));
    Ok(Ending::Gone)
}

/// Gives `None` once nothing is left in Proxmox, or the PveCluster has taken the VM over. It needs none of the machine's owners.
async fn remove_vm(context: &Context, machine: &mut PveMachine, record: &mut Record) -> Result<Option<Rest>> {
    if record.vm.is_none() && !record.lost {
        return Ok(None);
    }
    let cluster = context.caches.pve_cluster_of(machine);
    let secret = cluster.as_deref().map(credentials::name_in).or(annotation(machine, CREDENTIALS_ANNOTATION));
    let secret = secret.unwrap_or_default().to_owned();
    match credentials::datacenter(context, machine, &secret).await? {
        Ok(datacenter) => match pass(context, machine, &datacenter, &secret, Goal::Gone, record).await? {
            Some(rest) => stranding::let_go_if_due(context, machine, &datacenter, record, rest).await,
            None => Ok(None),
        },
        Err(state) => Ok(Some(Rest::new(state, UNWATCHED))),
    }
}

/// Says that the VM is left behind because of `obstacle`, and keeps its addresses from being given to another.
async fn abandon(context: &Context, machine: &PveMachine, obstacle: &str) -> Result<()> {
    let attempt = record_of(machine).ok().flatten().and_then(|record| record.vm);
    let vm = attempt
        .as_ref()
        .map_or_else(|| format!("the VM of {}", key(machine)), |attempt| attempt.at.to_string());
    for (name, ..) in inputs::claims(machine) {
        addresses::mark_abandoned(context, machine, &Holder::of(machine), &name, &vm).await?;
    }
    if let Some(cluster) = context.caches.pve_cluster_of(machine).filter(|_| is_load_balancer(machine)) {
        let (holder, name) = (Holder::of(&*cluster), addresses::endpoint_claim(&cluster));
        addresses::mark_abandoned(context, &*cluster, &holder, &name, &vm).await?;
        let note = format!(
            "the load balancer, {vm}, is left behind with the endpoint's address: remove it before it runs again"
        );
        context.events.warning(&*cluster, "Abandoned", &note).await;
    }
    let seed = attempt.as_ref().and_then(|attempt| attempt.seeds.with_secrets());
    let seed =
        seed.map(|seed| format!(" So is the seed {}, which holds secrets.", seed.volume)).unwrap_or_default();
    let note = format!(
        "the VM is left behind, and its addresses stay claimed.{seed} `capve orphans` lists it: {obstacle}"
    );
    context.events.warning(machine, "Abandoned", &note).await;
    Ok(())
}
