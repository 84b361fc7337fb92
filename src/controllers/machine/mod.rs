//! The PveMachine controller. It gathers what Kubernetes knows of a machine (`owners`, `inputs`), has [`crate::vm`]
//! make a pass, writes `status`, and then asks Cluster API for a `replacement` if the machine has failed, or
//! for a `surge` if it must leave its host and cannot migrate.

mod deletion;
mod group;
mod inputs;
mod owners;
mod provider_id;
mod record_store;
mod replacement;
mod role;
mod status;
mod stranding;
mod surge;
mod zone;

use std::{sync::Arc, time::Duration};

use kube::ResourceExt;
use uuid::Builder;

use self::{
    owners::Owners,
    record_store::AnnotationStore,
    role::Role,
    status::{Ending, situation},
};
pub use super::shared::objects::record_of;
use super::shared::{
    Context, Next, Result,
    caches::beside,
    credentials, in_time,
    objects::{self, is_deleting, key},
};
use crate::{
    api::{FINALIZER, PveMachine, Reason},
    capi,
    datacenter::Datacenter,
    remediation::Fate,
    vm::{
        Desired, Goal, Record, Rest,
        pass::{Pass, telemetry},
        record::{Attempt, Progress},
    },
};

/// How soon to look again at what no watch tells of, such as a Secret.
const UNWATCHED: Duration = Duration::from_secs(10);

/// What a pass has found so far. Status shows it even if the pass then fails.
#[derive(Default)]
struct Findings {
    desired: Option<Desired>,
    /// For a machine that is to be a Node: its owners, and what becomes of it.
    node: Option<(Owners, Fate)>,
}

pub async fn reconcile(cached: &PveMachine, context: &Context) -> Result<Next> {
    let next = look_after(cached, context).await;
    // If the object has gone meanwhile, this pass has left state in memory that no one else drops.
    if beside(&context.caches.pve_machines, cached, &cached.name_any()).is_none() {
        context.forget_machine(&key(cached));
    }
    next
}

async fn look_after(cached: &PveMachine, context: &Context) -> Result<Next> {
    let Some(mut machine) = context.api::<PveMachine>(cached).get_opt(&cached.name_any()).await? else {
        return Ok(None);
    };
    let mut findings = Findings::default();
    let ending = in_time(work(context, &mut machine, &mut findings)).await;
    if is_held_up(&ending) {
        context.datacenters().stand_aside(&key(&machine));
    }
    let written = status::write(context, &mut machine, &ending, &findings).await;
    // The search for Nodes comes before any way out, since other machines may rely on this one for it.
    let node = findings.node.zip(record_of(&machine).ok().flatten());
    let node_search = match &node {
        Some(((owners, _), record)) => provider_id::set_on_node(context, &machine, owners, record).await,
        None => provider_id::stop_looking(context, &machine),
    };
    let next = ending?.wake_in();
    written?;

    // Cluster API is told only now: a health check may delete the machine, and the evidence, the moment it is asked.
    let Some(((owners, fate), record)) = node else { return Ok(next) };
    context.events.on_error(&machine, replacement::tell_cluster_api(context, &owners, fate).await).await?;
    let surge =
        surge::follow(context, &mut machine, &owners, is_to_be_replaced(&record, findings.desired)).await;
    let surge = context.events.on_error(&machine, surge).await?;
    let zone_check = zone::follow(context, &machine, &owners, &record).await;
    Ok([next, fate.recheck_in(), node_search, surge, zone_check].into_iter().flatten().min())
}

/// Whether a drain wants the machine replaced. The record lags behind an uncordon while Proxmox cannot be reached.
fn is_to_be_replaced(record: &Record, desired: Option<Desired>) -> bool {
    let departure = record.vm.as_ref().and_then(Attempt::departure);
    departure.zip(desired).is_some_and(|(departure, desired)| {
        matches!(departure.progress, Progress::Replacing { .. }) && desired.hosts.is_drained(&departure.from)
    })
}

/// Whether the machine waits for something other than its own VM, and so must not keep others from copying disks.
fn is_held_up(ending: &Result<Ending>) -> bool {
    match ending {
        Ok(Ending::Resting(rest)) => {
            rest.state.as_ref().is_some_and(|state| state.reason != Reason::VMCreating)
        }
        Ok(Ending::Paused | Ending::RecordInvalid(_)) => true,
        Ok(Ending::Gone) => false,
        Err(error) => !error.is_race(),
    }
}

/// Everything but the status.
async fn work(context: &Context, machine: &mut PveMachine, findings: &mut Findings) -> Result<Ending> {
    if capi::is_paused(machine, context.caches.cluster_of(machine).as_deref()) {
        return Ok(Ending::Paused);
    }
    let record = record_of(machine);
    record.iter().flatten().for_each(telemetry::name_vm);
    match record {
        record if is_deleting(machine) => deletion::clean_up(context, machine, record).await,
        Ok(record) => {
            let record = record.unwrap_or_else(|| new_record(context, machine));
            provide(context, machine, record, findings).await.map(Ending::Resting)
        }
        Err(error) => Ok(Ending::RecordInvalid(error)),
    }
}

/// Brings the machine's VM as far as it can go now.
async fn provide(
    context: &Context,
    machine: &mut PveMachine,
    mut record: Record,
    findings: &mut Findings,
) -> Result<Rest> {
    group::follow(context, machine).await?;
    let found = Role::of(&context.caches, machine, &record)
        .and_then(|role| Ok((role.desired(machine, &record)?, role)));
    let (desired, role) = match found {
        Ok((desired, role)) => (&*findings.desired.insert(desired), role),
        Err(state) => return Ok(Rest { state: Some(state), wake_in: None, beyond_repair: false }),
    };
    objects::set_finalizer(&context.api(machine), machine, FINALIZER, true).await?;

    let secret = credentials::name_in(role.pve_cluster());
    let rest = match credentials::datacenter(context, machine, secret).await? {
        Err(state) => Rest::new(state, UNWATCHED),
        Ok(datacenter) => {
            let (inputs, warnings) = role.inputs(context, machine, desired, &record).await?;
            let was_new = record.vm.is_none() && record.failures.is_none();
            if record.vm.as_ref().is_none_or(|attempt| desired.hosts.is_drained(&attempt.at.host)) {
                context.load_reservations(machine, &datacenter);
            }
            let goal = Goal::Exist(desired, &inputs);
            let rest = pass(context, machine, &datacenter, secret, goal, &mut record).await?;
            for warning in warnings.iter().filter(|_| was_new && record.vm.is_some()) {
                context.events.warning(machine, "BootstrapDataSuspect", warning).await;
            }
            rest.unwrap_or_else(|| Rest::new(Reason::VMCreating.into(), UNWATCHED))
        }
    };
    // A load balancer is replaced by its PveCluster.
    if let Role::Node(owners) = role {
        let failure = situation(context, machine, &record, Some(desired), &rest).failure();
        let fate = replacement::decide(context, machine, &owners, failure.as_ref(), &mut record).await?;
        findings.node = Some((owners, fate));
    }
    Ok(rest)
}

/// One pass over the VM. It gives `None` once nothing of the machine is left in Proxmox.
async fn pass(
    context: &Context,
    machine: &mut PveMachine,
    datacenter: &Arc<Datacenter>,
    secret: &str,
    goal: Goal<'_>,
    record: &mut Record,
) -> Result<Option<Rest>> {
    let key = key(machine);
    let mut poll_state = context.poll_states.lock().remove(&key).unwrap_or_default();
    let outcome = Pass { datacenter, goal, record, poll_state: &mut poll_state }
        .run(&mut AnnotationStore::new(context, machine, secret))
        .await;
    context.poll_states.lock().insert(key, poll_state);
    Ok(outcome?.rest)
}

fn new_record(context: &Context, machine: &PveMachine) -> Record {
    let entropy = &context.datacenters().environment.entropy;
    let bytes = (u128::from(entropy()) << 64 | u128::from(entropy())).to_be_bytes();
    Record::new(key(machine), Builder::from_random_bytes(bytes).into_uuid())
}
