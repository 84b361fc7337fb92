//! The PveMachine controller: it gathers what Kubernetes knows, has [`crate::vm`] make a pass, and reports.

mod keeper;
mod lineage;
pub(super) mod node;
mod replacement;
mod report;
mod role;
mod supplies;

use std::{sync::Arc, time::Duration};

use kube::ResourceExt;
use uuid::Builder;

use self::{keeper::RecordKeeper, role::Role};
use super::{
    Context, Next, Result, addresses,
    balancer::spec::is_balancer,
    cluster::endpoint,
    context::{beside, in_cluster},
    credentials,
    objects::{self, annotation, is_deleting, key},
};
use crate::{
    api::{
        ABANDON_ANNOTATION, CREDENTIALS_ANNOTATION, FINALIZER, PveMachine, PveMachineStatus,
        RECORD_ANNOTATION, Reason, conditions::Conditions,
    },
    capi,
    vm::{Desired, Goal, Pass, Record, RecordError, Rest, Site, journal, status::Situation},
};

/// How soon to look again at what no watch tells of, such as a Secret.
const UNWATCHED: Duration = Duration::from_secs(10);

pub async fn reconcile(cached: &PveMachine, context: &Context) -> Result<Next> {
    let api = context.api::<PveMachine>(cached);
    let Some(mut machine) = api.get_opt(&cached.name_any()).await? else { return Ok(None) };
    if capi::is_paused(&machine, context.caches.cluster_of(&machine).as_deref()) {
        let (generation, now) = (machine.metadata.generation, context.now());
        let pause = |status: &mut PveMachineStatus| {
            Conditions { list: &mut status.conditions, generation, now }.set_paused(true)
        };
        objects::update_status(&api, &mut machine, pause).await?;
        context.sites.stand_aside(&key(&machine));
        return Ok(None);
    }
    if let Ok(Some(record)) = record_of(&machine) {
        journal::name_vm(&record);
    }
    let result = if is_deleting(&machine) {
        remove(context, &mut machine).await
    } else {
        provide(context, &mut machine).await
    };
    // A deletion can overtake our finalizer, and this pass has then renewed what the watch had forgotten.
    if beside(&context.caches.pve_machines, cached, &cached.name_any()).is_none() {
        context.forget_machine(&key(cached));
    }
    result
}

/// The machine's stored record, or `None` if it has never been given a VM.
pub fn record_of(machine: &PveMachine) -> Result<Option<Record>, RecordError> {
    Record::load(&key(machine), annotation(machine, RECORD_ANNOTATION), machine.spec.provider_id.as_deref())
}

async fn provide(context: &Context, machine: &mut PveMachine) -> Result<Next> {
    let mut record = match record_of(machine) {
        Ok(record) => record.unwrap_or_else(|| new_record(context, machine)),
        Err(error) => return report::unreadable(context, machine, &error).await,
    };
    let found = Role::of(&context.caches, machine, &record)
        .and_then(|role| Ok((role.desired(machine, &record)?, role)));
    let (desired, role) = match found {
        Ok(found) => found,
        Err(state) => {
            let rest = Rest { state: Some(state), wake_in: None, beyond_repair: false };
            return report::write(context, machine, &situation(context, machine, &record, None, &rest), None)
                .await;
        }
    };
    objects::set_finalizer(&context.api(machine), machine, FINALIZER, true).await?;

    let secret = credentials::name_in(role.pve_cluster());
    let rest = match credentials::site(context, machine, secret).await? {
        Err(state) => Rest::new(state, UNWATCHED),
        Ok(site) => {
            let (supplies, warnings) = role.supplies(context, machine, &desired, &record).await?;
            let was_new = record.vm.is_none() && record.failures.is_none();
            if record.vm.is_none() {
                survey(context, machine, &site);
            }
            let rest =
                pass(context, machine, &site, secret, Goal::Exist(&desired, &supplies), &mut record).await?;
            for warning in warnings.iter().filter(|_| was_new && record.vm.is_some()) {
                context.events.warning(machine, "BootstrapDataSuspect", warning).await;
            }
            rest.unwrap_or_else(|| Rest::new(Reason::VMCreating.into(), UNWATCHED))
        }
    };

    let situation = situation(context, machine, &record, Some(&desired), &rest);
    match &role {
        Role::Node(lineage) => {
            let next = replacement::report(context, machine, lineage, situation).await?;
            Ok(next.into_iter().chain(node::introduce(context, machine, lineage, &record).await).min())
        }
        // Its PveCluster replaces it.
        Role::LoadBalancer(_) => report::write(context, machine, &situation, None).await,
    }
}

/// Removes the VM and its seeds, then the addresses, and only then the finalizer.
async fn remove(context: &Context, machine: &mut PveMachine) -> Result<Next> {
    if !machine.finalizers().iter().any(|name| name == FINALIZER) {
        return Ok(None);
    }
    let may_abandon = annotation(machine, ABANDON_ANNOTATION)
        .is_some_and(|value| !value.trim().eq_ignore_ascii_case("false"));
    let obstacle = match record_of(machine) {
        // The VM of a copy is the original's.
        Ok(None) | Err(RecordError::Copied(_) | RecordError::ForeignProviderId) => None,
        Err(error) if may_abandon => Some(error.to_string()),
        Err(error) => return report::unreadable(context, machine, &error).await,
        Ok(Some(mut record)) => match remove_vm(context, machine, &mut record).await? {
            None => None,
            Some(Rest { state: Some(state), .. }) if may_abandon && state.reason.is_trouble() => {
                Some(state.detail)
            }
            Some(rest) => {
                let situation = situation(context, machine, &record, None, &rest);
                return report::write(context, machine, &situation, None).await;
            }
        },
    };
    for (name, ..) in supplies::claims(machine) {
        match obstacle {
            None => addresses::release(context, machine, &name).await?,
            Some(_) => addresses::orphan(context, machine, &name).await?,
        }
    }
    if let Some(obstacle) = obstacle {
        if let Some(cluster) = context.caches.pve_cluster_of(machine).filter(|_| is_balancer(machine)) {
            addresses::orphan(context, &*cluster, &endpoint::claim_name(&cluster)).await?;
        }
        let note = format!(
            "the VM is left behind, and its addresses stay claimed; `capve orphans` lists it: {obstacle}"
        );
        context.events.warning(machine, "Abandoned", &note).await;
    }
    objects::set_finalizer(&context.api(machine), machine, FINALIZER, false).await?;
    context.forget_machine(&key(machine));
    Ok(None)
}

/// `None` once nothing is left. It needs none of the machine's owners.
async fn remove_vm(context: &Context, machine: &mut PveMachine, record: &mut Record) -> Result<Option<Rest>> {
    if record.vm.is_none() && !record.lost {
        return Ok(None);
    }
    let cluster = context.caches.pve_cluster_of(machine);
    let secret = cluster.as_deref().map(credentials::name_in).or(annotation(machine, CREDENTIALS_ANNOTATION));
    let secret = secret.unwrap_or_default().to_owned();
    match credentials::site(context, machine, &secret).await? {
        Ok(site) => pass(context, machine, &site, &secret, Goal::Gone, record).await,
        Err(state) => Ok(Some(Rest::new(state, UNWATCHED))),
    }
}

async fn pass(
    context: &Context,
    machine: &mut PveMachine,
    site: &Arc<Site>,
    secret: &str,
    goal: Goal<'_>,
    record: &mut Record,
) -> Result<Option<Rest>> {
    let key = key(machine);
    let mut memory = context.memories.lock().remove(&key).unwrap_or_default();
    let outcome = Pass { site, goal, record, memory: &mut memory }
        .run(&mut RecordKeeper::new(context, machine, secret))
        .await;
    context.memories.lock().insert(key, memory);
    let outcome = outcome?;
    for warning in &outcome.warnings {
        context.events.warning(machine, "ProxmoxWarning", warning).await;
    }
    Ok(outcome.rest)
}

fn situation<'a>(
    context: &Context,
    machine: &PveMachine,
    record: &'a Record,
    desired: Option<&'a Desired>,
    rest: &'a Rest,
) -> Situation<'a> {
    let check = machine.spec.settings.bootstrap_check.unwrap_or_default();
    Situation { record, desired, check, rest, deleting: is_deleting(machine), now: context.now() }
}

fn new_record(context: &Context, machine: &PveMachine) -> Record {
    let entropy = &context.sites.environment.entropy;
    let bytes = (u128::from(entropy()) << 64 | u128::from(entropy())).to_be_bytes();
    Record::new(key(machine), Builder::from_random_bytes(bytes).into_uuid())
}

/// Makes the machines of `object`'s Cluster known to `site`.
pub(super) fn survey(context: &Context, object: &impl ResourceExt, site: &Site) {
    let (namespace, cluster) = (object.namespace(), capi::cluster_name(object).unwrap_or_default());
    site.survey(format!("{}/{cluster}", namespace.as_deref().unwrap_or_default()), || {
        let machines = in_cluster(&context.caches.pve_machines, namespace, cluster);
        machines.iter().filter_map(|machine| record_of(machine).ok()?).collect()
    });
}
