//! What is amiss or under way in a cluster, with alike notices folded.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;
use serde::Serialize;

use super::{
    machine::{MachineView, NOT_REPORTED, NOT_REPORTED_MESSAGE, detail},
    need::{Need, REPEATS},
    objects::ClusterObjects,
};
use crate::{
    api::{
        ABANDON_ANNOTATION, ConditionType,
        cluster::RecentFailure,
        conditions::{find, one_line},
    },
    capi,
    remediation::{RUN, gist},
    time::between,
};

/// The reason of a notice on a VM that runs all the same.
pub(super) const REMARK: &str = "Remark";

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Notice {
    /// Machines by their names, and anything else as `kind/name`. The words are those of the first.
    pub objects: Vec<String>,
    pub reason: String,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    pub needs_person: bool,
}

/// The cluster's own notices, and then those of its machines.
pub(super) fn all(
    cluster: &str,
    objects: &ClusterObjects<'_>,
    machines: &[MachineView],
    failures: &[RecentFailure],
    now: Timestamp,
) -> Vec<Notice> {
    let pools = objects.pools.iter().filter_map(|pool| {
        let ready = find(&pool.status.as_ref()?.conditions, ConditionType::Ready)?;
        let object = format!("pvemachinepool/{}", pool.name_any());
        Notice::of_condition(&object, ready, Need::of_pool(&ready.reason)?, now)
    });
    let unreadable = objects.unreadable.iter().map(|it| {
        let message = format!("this release of capve cannot read it, so upgrade: {}", it.error);
        Notice::new(
            &format!("{}/{}", it.kind.to_lowercase(), it.object.name_any()),
            "Unreadable",
            &message,
            true,
        )
    });
    let of_machines = machines.iter().filter(|it| it.needs_person || !it.message.is_empty()).map(|it| {
        Notice { hint: it.hint.clone(), ..Notice::new(&it.name, &it.step, &it.message, it.needs_person) }
    });
    let drains = machines.iter().filter_map(|it| {
        let drain = it.draining.as_ref()?;
        Some(Notice::new(&it.name, &drain.step, &drain.message, drain.needs_person))
    });
    let remarks =
        machines.iter().filter_map(|it| Some(Notice::new(&it.name, REMARK, it.remark.as_ref()?, false)));
    let own = of_cluster(cluster, objects, now).into_iter().chain(held_up_deletion(objects, now));
    let others = pools.chain(unreadable).chain(repeats(machines, failures, now)).chain(of_machines);
    fold(own.chain(others).chain(drains).chain(remarks))
}

impl Notice {
    pub fn is_remark(&self) -> bool {
        self.reason == REMARK
    }

    fn new(object: &str, reason: &str, message: &str, needs_person: bool) -> Self {
        Self {
            objects: vec![one_line(object)],
            reason: one_line(reason),
            message: one_line(message),
            hint: None,
            needs_person,
        }
    }

    fn of_condition(object: &str, condition: &Condition, need: Need, now: Timestamp) -> Option<Self> {
        let needs_person = need.is_due(between(condition.last_transition_time.0, now), 0);
        (condition.status != "True")
            .then(|| Self::new(object, &condition.reason, &detail(condition), needs_person))
    }
}

fn of_cluster(name: &str, objects: &ClusterObjects<'_>, now: Timestamp) -> Vec<Notice> {
    let has_lasted =
        |created: Option<Timestamp>| Need::IfItLasts.is_due(between(created.unwrap_or(now), now), 0);
    let Some(ours) = objects.pve_cluster else {
        let is_unreadable = objects.unreadable.iter().any(|it| it.kind == "PveCluster");
        let cluster = objects.cluster.filter(|_| !objects.is_deleting() && !is_unreadable);
        return Vec::from_iter(cluster.map(|cluster| {
            let message =
                format!("make the PveCluster {} that it refers to", cluster.spec.infrastructure_ref.name);
            let needs_person = has_lasted(cluster.creation_timestamp().map(|time| time.0));
            Notice::new(&format!("cluster/{name}"), "PveClusterMissing", &message, needs_person)
        }));
    };
    let object = format!("pvecluster/{}", ours.name_any());
    let conditions = ours.status.as_ref().map_or(&[][..], |status| &status.conditions);
    if conditions.is_empty() && !capi::is_externally_managed(ours) && !capi::is_paused(ours, objects.cluster)
    {
        let needs_person = has_lasted(ours.creation_timestamp().map(|time| time.0));
        return vec![Notice::new(&object, NOT_REPORTED, NOT_REPORTED_MESSAGE, needs_person)];
    }
    [ConditionType::ProxmoxAvailable, ConditionType::LoadBalancerReady, ConditionType::Ready]
        .into_iter()
        .filter_map(|kind| find(conditions, kind))
        .filter_map(|condition| Notice::of_condition(&object, condition, Need::of(&condition.reason), now))
        .collect()
}

/// A cluster is not gone before its stranded VMs are.
fn held_up_deletion(objects: &ClusterObjects<'_>, now: Timestamp) -> Option<Notice> {
    let ours = objects.pve_cluster?;
    let (deleted, stranded) =
        (ours.metadata.deletion_timestamp.as_ref()?, &ours.status.as_ref()?.stranded_vms);
    let vms: Vec<_> = stranded.iter().map(|vm| format!("VM {} on {}", vm.id, vm.host)).collect();
    let (name, namespace) = (ours.name_any(), ours.namespace().unwrap_or_default());
    let message = format!(
        "the deletion waits for dead hosts to come back, to destroy {}. To leave that behind instead, run `kubectl \
         annotate pvecluster {name} -n {namespace} --overwrite {ABANDON_ANNOTATION}=true`",
        vms.join(", ")
    );
    let needs_person = Need::IfItLasts.is_due(between(deleted.0, now), 0);
    (!vms.is_empty())
        .then(|| Notice::new(&format!("pvecluster/{name}"), "WaitingForDeadHost", &message, needs_person))
}

/// The groups whose machines fail one after the other. Between two failures no machine shows that.
fn repeats(machines: &[MachineView], failures: &[RecentFailure], now: Timestamp) -> Vec<Notice> {
    let mut notices = Vec::new();
    for (index, latest) in failures.iter().enumerate() {
        let Some(template) = &latest.template else { continue };
        let is_of_group = |failure: &&RecentFailure| failure.template == latest.template;
        if failures[..index].iter().any(|failure| is_of_group(&failure)) {
            continue;
        }
        let run = failures.iter().filter(is_of_group).filter(|failure| between(failure.time.0, now) < RUN);
        let count = run.fold(0_u32, |sum, failure| sum.saturating_add(failure.count));
        let group = || machines.iter().filter(|machine| machine.group == latest.template);
        let has_recovered = group().all(|machine| machine.has_come_up)
            || group().any(|machine| machine.has_come_up && machine.created >= latest.time.0);
        if count >= REPEATS && !has_recovered {
            let message = format!(
                "{count} of its machines have failed, and none has come up since; see the recent failures"
            );
            notices.push(Notice::new(&format!("group/{template}"), "KeepsFailing", &message, true));
        }
    }
    notices
}

fn fold(notices: impl Iterator<Item = Notice>) -> Vec<Notice> {
    let mut folded: Vec<(_, Notice)> = Vec::new();
    for notice in notices {
        let kind = (notice.reason.clone(), gist(&notice.message, &notice.objects[0]), notice.hint.clone());
        match folded.iter_mut().find(|(other, _)| *other == kind) {
            Some((_, first)) => {
                first.needs_person |= notice.needs_person;
                first.objects.extend(notice.objects);
                first.objects.dedup();
            }
            None => folded.push((kind, notice)),
        }
    }
    folded.into_iter().map(|(_, notice)| notice).collect()
}
