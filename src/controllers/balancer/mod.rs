//! The managed load balancer: a PveMachine without a Machine, which its PveCluster makes, tends and replaces.
//!
//! It always has the same name, so there cannot be two, and its finalizer keeps that name taken until
//! the VM that holds the address is gone.

mod service;
pub mod spec;

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Resource, ResourceExt};
use serde_json::json;

use self::service::Health;
pub(super) use self::service::Service;
use super::{
    Context, Next, Result, failures,
    machine::record_of,
    objects::{self, is_deleting, key},
};
use crate::{
    api::{
        ConditionType, PveCluster, PveMachine, Reason, State,
        cluster::{LoadBalancer, RecentFailure},
        conditions::{find, one_line},
        machine::OnFailure,
    },
    vm::{
        Record, Site,
        record::Stage,
        time::{after, between},
    },
};

/// What its failures are listed and paced under.
const TEMPLATE: &str = "load-balancer";

/// The state of the cluster's load balancer, if it wants one, and when to look again.
pub async fn tend(
    context: &Context,
    cluster: &mut PveCluster,
    site: Result<&Site, &State>,
) -> Result<Option<(State, Next)>> {
    let (api, name) = (context.api::<PveMachine>(cluster), spec::name(cluster));
    let Some(settings) = cluster.spec.load_balancer.clone() else {
        if super::context::beside(&context.caches.pve_machines, cluster, &name).is_some() {
            remove(context, cluster).await?;
        }
        return Ok(None);
    };
    let wanted = match (
        spec::lease(context, cluster).await?,
        spec::config(context, cluster, &spec::backends(context, cluster)),
    ) {
        (Ok(_), Ok(config)) => config,
        (Err(state), _) | (_, Err(state)) => return Ok(Some((state, None))),
    };
    let state = match api.get_opt(&name).await? {
        None => return make(context, cluster, &settings).await.map(Some),
        Some(machine) if !spec::is_balancer(&machine) => {
            State::invalid(format!("loadBalancer: another PveMachine has its name, {name}"))
        }
        Some(mut machine) => {
            // A restore from a backup may have dropped it.
            if machine.owner_references().is_empty() {
                let change = json!({"metadata": {"ownerReferences": [cluster.controller_owner_ref(&())]}});
                objects::patch(&api, &mut machine, change).await?;
            }
            return keep(context, cluster, &settings, &machine, site, &wanted).await.map(Some);
        }
    };
    Ok(Some((state, None)))
}

pub async fn remove(context: &Context, cluster: &PveCluster) -> Result<()> {
    context.balancers.lock().remove(&key(cluster));
    let api = context.api::<PveMachine>(cluster);
    match api.get_opt(&spec::name(cluster)).await? {
        Some(machine) if spec::is_balancer(&machine) && !is_deleting(&machine) => {
            objects::delete(&api, &machine.name_any()).await
        }
        _ => Ok(()),
    }
}

async fn make(context: &Context, cluster: &PveCluster, settings: &LoadBalancer) -> Result<(State, Next)> {
    let listed = cluster.status.as_ref().map_or(&[][..], |status| &status.recent_failures);
    if let Some(last) = listed.iter().find(|failure| failure.template.as_deref() == Some(TEMPLATE)) {
        let wait =
            between(context.now(), after(last.time.0, failures::pause(listed, Some(TEMPLATE), last.time.0)));
        if !wait.is_zero() {
            let detail = format!(
                "it is made again after a pause; the last one ended as {}: {}",
                last.reason, last.message
            );
            return Ok((State::new(Reason::LoadBalancerReplacing, detail), Some(wait)));
        }
    }
    context.api(cluster).create(&Default::default(), &spec::machine(cluster, settings)).await?;
    Ok((State::new(Reason::VMCreating, "the load balancer's VM"), None))
}

async fn keep(
    context: &Context,
    cluster: &mut PveCluster,
    settings: &LoadBalancer,
    machine: &PveMachine,
    site: Result<&Site, &State>,
    wanted: &crate::load_balancer::Config,
) -> Result<(State, Next)> {
    let (ready, record) = (ready_of(machine), record_of(machine).ok().flatten());
    if is_deleting(machine) {
        let detail = format!("the last one is being removed; {}", ready.detail);
        return Ok((
            if ready.reason.is_trouble() { ready } else { State::new(Reason::LoadBalancerReplacing, detail) },
            None,
        ));
    }
    let has_booted = record.as_ref().is_some_and(|record| record.boot().is_some());
    let may_have_booted = record
        .as_ref()
        .and_then(|record| record.vm.as_ref())
        .is_some_and(|vm| vm.stage >= Stage::MayHaveBooted);
    // A mended spec must reach one that is stuck, but is no reason to cut off the API.
    if !has_booted && !spec::fits(machine, &spec::machine(cluster, settings)) {
        remove(context, cluster).await?;
        return Ok((State::new(Reason::LoadBalancerReplacing, "its spec has changed"), None));
    }
    let fault = match (ready.reason, &record) {
        (Reason::BootstrapFailed | Reason::BootstrapTimedOut | Reason::VMNotFound, _) => ready,
        (Reason::VMCreateFailed, _) if may_have_booted => ready,
        (Reason::Ready | Reason::VMStopped, Some(record)) => {
            match check(context, cluster, machine, site, record, wanted).await {
                (Health::Down(state), _) => state,
                (Health::Is(state), next) => return Ok((state, next)),
            }
        }
        _ => {
            context.balancers.lock().remove(&key(cluster));
            return Ok((ready, None));
        }
    };
    list(context, cluster, machine, &fault).await?;
    if settings.machine.as_ref().and_then(|machine| machine.settings.on_failure) != Some(OnFailure::Keep) {
        remove(context, cluster).await?;
    }
    Ok((fault, None))
}

async fn check(
    context: &Context,
    cluster: &PveCluster,
    machine: &PveMachine,
    site: Result<&Site, &State>,
    record: &Record,
    wanted: &crate::load_balancer::Config,
) -> (Health, Next) {
    let kept = context.balancers.lock().remove(&key(cluster)).filter(|service| service.uuid == record.uuid);
    let mut service = kept.unwrap_or_else(|| Service::new(record.uuid));
    let bootstrap = machine
        .spec
        .settings
        .timeouts
        .as_ref()
        .and_then(|timeouts| timeouts.bootstrap.as_ref()?.duration().ok());
    let checked = match site {
        Ok(site) => {
            service.check(site, record, wanted, bootstrap.unwrap_or(Duration::MAX), context.now()).await
        }
        Err(state) => (service.blind(state.clone()), None),
    };
    context.balancers.lock().insert(key(cluster), service);
    checked
}

async fn list(
    context: &Context,
    cluster: &mut PveCluster,
    machine: &PveMachine,
    fault: &State,
) -> Result<()> {
    let (now, status) = (context.now(), machine.status.clone().unwrap_or_default());
    let entry = RecentFailure {
        machine: machine.name_any(),
        template: Some(TEMPLATE.into()),
        host: status.vm.map(|vm| vm.host).unwrap_or_default(),
        time: Time(now),
        count: 1,
        reason: fault.reason.to_string(),
        cause: status.bootstrap.and_then(|report| report.cause).map(|cause| cause.to_string()),
        message: one_line(&fault.detail),
    };
    // Times are stored in whole seconds, and its forerunner may have been listed in the second of its making.
    let since: Timestamp =
        after(machine.creation_timestamp().map_or(now, |time| time.0), Duration::from_secs(1)).min(now);
    let api = context.api(cluster);
    objects::update_status(&api, cluster, |status| failures::list(&mut status.recent_failures, entry, since))
        .await
        .map(drop)
}

fn ready_of(machine: &PveMachine) -> State {
    let ready = machine.status.as_ref().and_then(|status| find(&status.conditions, ConditionType::Ready));
    ready.and_then(State::of).unwrap_or_else(|| State::new(Reason::VMCreating, "the load balancer's VM"))
}
