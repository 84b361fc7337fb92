//! When `capve up` is done, or gives up. No I/O.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use crate::{
    api::Reason,
    overview::{ClusterView, NodeState, Role},
    time::between,
};

/// How many machines may fail in one run.
const MAX_FAILURES: u32 = 3;
/// How long something that needs a person may last. One who is watching can often mend it at once.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a Node may take to turn Ready after its machine, for the CNI's images to be pulled.
const CNI_PATIENCE: Duration = Duration::from_secs(10 * 60);

/// The KubeadmControlPlanes, MachineDeployments and MachineSets of one cluster.
pub(super) struct Groups {
    pub owners: Vec<Value>,
    pub sets: Vec<Value>,
}

impl Groups {
    /// The number of machines, once each group has all of its own and they are up to date.
    fn settled_size(&self) -> Option<u64> {
        let count = |object: &Value, pointer| object.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
        let is_settled = |owner: &Value| {
            owner["status"]["observedGeneration"] == owner["metadata"]["generation"]
                && ["/status/replicas", "/status/upToDateReplicas"]
                    .iter()
                    .all(|at| count(owner, at) == count(owner, "/spec/replicas"))
        };
        // A MachineDeployment's status sums its sets', and for a moment after an edit they still call themselves up to date.
        let identity = |object: &Value| {
            ["version", "infrastructureRef", "bootstrap"]
                .map(|key| object["spec"]["template"]["spec"][key].clone())
        };
        let is_current = |set: &Value| {
            count(set, "/status/replicas") == 0
                || self.owners.iter().any(|owner| identity(owner) == identity(set))
        };
        let is_whole =
            !self.owners.is_empty() && self.owners.iter().all(is_settled) && self.sets.iter().all(is_current);
        is_whole.then(|| self.owners.iter().map(|owner| count(owner, "/spec/replicas")).sum())
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum End {
    Ready,
    /// Why it does not get there by itself.
    Stuck(String),
}

pub(super) struct Rollout {
    has_cni: bool,
    /// When the latest failure happened that this run has seen or found, by the manager's clock.
    last_failure: Option<Option<Timestamp>>,
    failures: u32,
    needs_person_since: Option<Timestamp>,
    awaits_nodes_since: Option<Timestamp>,
}

impl Rollout {
    pub fn new(has_cni: bool) -> Self {
        Self { has_cni, last_failure: None, failures: 0, needs_person_since: None, awaits_nodes_since: None }
    }

    /// `None` while it is worth waiting.
    pub fn judge(&mut self, cluster: &ClusterView, groups: &Groups, now: Timestamp) -> Option<End> {
        let nodes = || cluster.machines.iter().filter(|machine| machine.role != Role::LoadBalancer);
        let has_joined = groups.settled_size() == Some(nodes().count() as u64)
            && cluster.machines.iter().all(|machine| machine.step == Reason::Ready.to_string())
            && nodes().all(|machine| machine.node.is_some());
        if has_joined && (!self.has_cni || nodes().all(|machine| machine.node == Some(NodeState::Ready))) {
            return Some(End::Ready);
        }
        if lasts(&mut self.awaits_nodes_since, has_joined, now) >= CNI_PATIENCE {
            let look = "`kubectl get pods --all-namespaces` and `kubectl logs -n kube-system -l app=capve-install --all-containers`";
            return Some(End::Stuck(format!(
                "the Nodes have joined, and do not turn Ready. Look at the CNI, with {look}"
            )));
        }
        self.repeated_failure(cluster).or_else(|| self.obstacle(cluster, now)).map(End::Stuck)
    }

    fn repeated_failure(&mut self, cluster: &ClusterView) -> Option<String> {
        let latest = cluster.recent_failures.iter().max_by_key(|failure| failure.time.0);
        let time = latest.map(|failure| failure.time.0);
        // Those of an earlier run do not count: this one may have mended their cause.
        if self.last_failure.replace(time).is_some_and(|known| time > known) {
            self.failures += 1;
        }
        let latest = latest.filter(|_| self.failures >= MAX_FAILURES)?;
        let (what, hint) =
            (latest.cause.as_ref().unwrap_or(&latest.reason), latest.hint.as_deref().unwrap_or_default());
        Some(format!(
            "machines keep failing. The last was {}, with {what}: {}\n{hint}",
            latest.machine, latest.message
        ))
    }

    fn obstacle(&mut self, cluster: &ClusterView, now: Timestamp) -> Option<String> {
        // A failed machine is replaced, and counted above.
        let is_counted =
            |reason: &str| ["BootstrapFailed", "BootstrapTimedOut", "KeepsFailing"].contains(&reason);
        let notice = cluster.notices.iter().find(|notice| notice.needs_person && !is_counted(&notice.reason));
        let has_lasted = lasts(&mut self.needs_person_since, notice.is_some(), now) >= PATIENCE;
        notice
            .filter(|_| has_lasted)
            .map(|notice| format!("{} is {}: {}", notice.objects.join(", "), notice.reason, notice.message))
    }
}

/// How long something has held without a break.
fn lasts(since: &mut Option<Timestamp>, holds: bool, now: Timestamp) -> Duration {
    *since = holds.then(|| since.unwrap_or(now));
    between(since.unwrap_or(now), now)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        overview::{MachineView, Notice},
        time::after,
    };

    fn time(seconds: u64) -> Timestamp {
        after(Timestamp::UNIX_EPOCH, Duration::from_secs(seconds))
    }

    fn cluster(node: Option<NodeState>) -> ClusterView {
        let worker = MachineView {
            name: "w".into(),
            role: Role::Worker,
            group: None,
            created: time(0),
            host: None,
            vmid: None,
            addresses: Vec::new(),
            node,
            step: "Ready".into(),
            since: time(0),
            message: String::new(),
            cause: None,
            hint: None,
            draining: None,
            remark: None,
            paused: false,
            has_come_up: true,
            needs_person: false,
        };
        ClusterView {
            namespace: "ns".into(),
            name: "c".into(),
            endpoint: None,
            paused: false,
            deleting: false,
            needs_person: false,
            machines: vec![worker],
            notices: Vec::new(),
            maintenance: Vec::new(),
            stranded_vms: Vec::new(),
            recent_failures: Vec::new(),
        }
    }

    fn groups(template_of_set: &str) -> Groups {
        let group = |template: &str| {
            json!({
                "metadata": { "generation": 2 },
                "spec": { "replicas": 1, "template": { "spec": { "infrastructureRef": { "name": template } } } },
                "status": { "observedGeneration": 2, "replicas": 1, "upToDateReplicas": 1 },
            })
        };
        Groups { owners: vec![group("new")], sets: vec![group(template_of_set)] }
    }

    #[test]
    fn it_is_done_when_every_machine_is_current_and_its_node_is_as_ready_as_it_can_be() {
        use NodeState::*;
        for (has_cni, node, template, is_done) in [
            (true, Some(Ready), "new", true),
            (true, Some(Ready), "old", false),
            (true, Some(NotReady), "new", false),
            (false, Some(NotReady), "new", true),
            (false, None, "new", false),
        ] {
            let end = Rollout::new(has_cni).judge(&cluster(node), &groups(template), time(0));
            assert_eq!(end, is_done.then_some(End::Ready), "{has_cni} {node:?} {template}");
        }
    }

    #[test]
    fn the_third_failure_of_this_run_ends_it() {
        let (mut rollout, mut cluster) = (Rollout::new(true), cluster(None));
        let mut ends = [0, 0, 1, 2, 3].into_iter().map(|at| {
            let failure = json!({ "machine": "w", "host": "", "time": time(at), "count": 9, "reason": "R", "message": "words", "hint": "mend" });
            cluster.recent_failures = vec![serde_json::from_value(failure).unwrap()];
            rollout.judge(&cluster, &groups("new"), time(at))
        });
        assert!(ends.by_ref().take(4).all(|end| end.is_none()));
        assert!(matches!(ends.next(), Some(Some(End::Stuck(why))) if why.ends_with("R: words\nmend")));
    }

    #[test]
    fn so_does_what_needs_a_person_or_a_cni_once_it_has_lasted() {
        let mut full = cluster(None);
        let (reason, message) = ("WaitingForCapacity".into(), "no memory".into());
        full.notices =
            vec![Notice { objects: vec!["w".into()], reason, message, hint: None, needs_person: true }];
        for (cluster, seconds, words) in
            [(full, 60, "no memory"), (cluster(Some(NodeState::NotReady)), 600, "CNI")]
        {
            let mut rollout = Rollout::new(true);
            let ends = [0, seconds - 1, seconds].map(|at| rollout.judge(&cluster, &groups("new"), time(at)));
            assert!(matches!(&ends, [None, None, Some(End::Stuck(why))] if why.contains(words)), "{ends:?}");
        }
    }
}
