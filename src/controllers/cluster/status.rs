//! The one place where the cluster controller writes status, and the Events for what changed in it.

use std::sync::Arc;

use super::{domains, load_balancer::Report, stranded, was_provisioned};
use crate::{
    api::{ConditionType, Initialization, PveCluster, Reason, State, conditions::Conditions},
    controllers::shared::{
        Context, Next, Result,
        objects::{self, is_deleting, is_externally_managed},
    },
    datacenter::Snapshot,
    remediation,
};

/// How the work of a pass ended.
pub enum Ending {
    Paused,
    /// The cluster is gone, or its status is not ours.
    NothingToShow,
    /// The state for `Ready`.
    Reached(State),
}

/// What a pass has found so far. A part that it did not get to is `None`, and its condition stays as it was.
#[derive(Default)]
pub struct Findings {
    pub proxmox: Option<State>,
    pub next_probe: Next,
    pub snapshot: Option<Arc<Snapshot>>,
    pub stranded: Option<stranded::Report>,
    /// The inner `None` means that there is no load balancer to report on.
    pub load_balancer: Option<Option<Report>>,
}

pub async fn write(
    context: &Context,
    cluster: &mut PveCluster,
    ending: &Result<Ending>,
    findings: &Findings,
) -> Result<()> {
    let error = ending.as_ref().err().and_then(|error| error.state());
    let ready = match (ending, &error) {
        _ if is_externally_managed(cluster) => return Ok(()),
        (Ok(Ending::Paused), _) => {
            return objects::show_paused(context, cluster, |it| &mut it.conditions).await;
        }
        (Ok(Ending::Reached(state)), _) => state.clone(),
        (_, Some(error)) if !is_deleting(cluster) && was_provisioned(context, cluster) => {
            context.events.warning(cluster, error.reason.into(), &error.message()).await;
            State::new(Reason::Ready, error.to_string())
        }
        (_, Some(error)) => error.clone(),
        (Ok(Ending::NothingToShow) | Err(_), None) => return Ok(()),
    };
    let inventory = findings.snapshot.as_ref().map(|snapshot| &snapshot.inventory);
    let (generation, domains) = (cluster.metadata.generation, domains::published(&cluster.spec, inventory));
    let report = findings.load_balancer.as_ref().and_then(Option::as_ref);
    let old = objects::update_status(&context.api(cluster), cluster, |status| {
        status.failure_domains = domains;
        if let Some(stranded) = &findings.stranded {
            status.stranded_vms.clone_from(&stranded.waiting);
        }
        if ready.reason.is_true() {
            status.initialization = Some(Initialization { provisioned: true });
        }
        if let Some(failure) = report.and_then(|report| report.failure.as_ref()) {
            remediation::list(&mut status.recent_failures, failure.entry.clone(), failure.since);
        }
        let mut conditions = Conditions { list: &mut status.conditions, generation, now: context.now() };
        conditions.set(ConditionType::Ready, &ready);
        if let Some(proxmox) = &findings.proxmox {
            conditions.set(ConditionType::ProxmoxAvailable, proxmox);
        }
        match &findings.load_balancer {
            Some(Some(report)) => conditions.set(ConditionType::LoadBalancerReady, &report.state),
            Some(None) => conditions.remove(ConditionType::LoadBalancerReady),
            None => {}
        }
        conditions.set_paused(false);
    })
    .await?;

    // `Ready` gets no Event of its own when it only repeats another condition's trouble.
    let others = [findings.proxmox.as_ref(), report.map(|report| &report.state)];
    let is_repeat = !ready.reason.is_true() && others.contains(&Some(&ready));
    let new = cluster.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let kinds = [ConditionType::ProxmoxAvailable, ConditionType::LoadBalancerReady];
    for kind in kinds.into_iter().chain((!is_repeat).then_some(ConditionType::Ready)) {
        context.events.condition(cluster, kind, &old.conditions, new).await;
    }
    Ok(())
}
