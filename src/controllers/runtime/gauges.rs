//! The gauges that count machines and clusters by reason. They follow the caches, change by change.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use crate::{
    api::{ConditionType, PveCluster, PveMachine, Reason, conditions::find},
    controllers::shared::wake::Change,
    metrics::METRICS,
};

pub fn machine(change: &Change<'_, PveMachine>) {
    let reason = |machine: &PveMachine| reason(&machine.status.as_ref()?.conditions, ConditionType::Ready);
    change.old.and_then(reason).map(|old| METRICS.machines(old).dec());
    change.new.and_then(reason).map(|new| METRICS.machines(new).inc());
}

pub fn cluster(change: &Change<'_, PveCluster>) {
    let reason =
        |cluster: &PveCluster| reason(&cluster.status.as_ref()?.conditions, ConditionType::ProxmoxAvailable);
    change.old.and_then(reason).map(|old| METRICS.clusters(old).dec());
    change.new.and_then(reason).map(|new| METRICS.clusters(new).inc());
}

fn reason(conditions: &[Condition], kind: ConditionType) -> Option<Reason> {
    find(conditions, kind)?.reason.parse().ok()
}
