//! Looking for Nodes that lack a providerID, at a cost that does not grow with the machines that wait for one.
//!
//! Of a cluster's waiting machines one is the lookout. It lists the Nodes now and then, and wakes the others whose
//! Node it has seen.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use futures::TryStreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use tokio::time::timeout;
use uuid::Uuid;

use super::{
    nodes::{self, ListError},
    objects::key,
};
use crate::{capi::Cluster, time::is_within};

const CLOUD_PROVIDER_TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";
/// How long a list of Nodes serves: longer for a large one, and for one that could not be had.
pub const LIST_TTL: Duration = Duration::from_secs(5);
const TTL_PER_NODE: Duration = Duration::from_millis(10);
const FAILURE_TTL: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct NodeSearch {
    /// The last list of each workload cluster's Nodes.
    lists: Mutex<HashMap<String, NodeList>>,
    waiters: Mutex<Waiters>,
}

#[derive(Default)]
struct Waiters {
    by_machine: HashMap<String, Waiter>,
    /// Each cluster's, by their boot. The last is the lookout, since it looks most often.
    by_cluster: HashMap<String, BTreeSet<(Timestamp, String)>>,
}

impl Waiters {
    fn lookout(&self, cluster: &str) -> Option<&str> {
        Some(&self.by_cluster.get(cluster)?.last()?.1)
    }

    /// Gives the machine's cluster, if the machine was its lookout.
    fn remove(&mut self, machine: &str) -> Option<String> {
        let Waiter { cluster, booted_at, .. } = self.by_machine.remove(machine)?;
        let was_lookout = self.lookout(&cluster) == Some(machine);
        let line = self.by_cluster.get_mut(&cluster)?;
        line.remove(&(booted_at, machine.to_owned()));
        if line.is_empty() {
            self.by_cluster.remove(&cluster);
        }
        was_lookout.then_some(cluster)
    }
}

/// A machine whose VM runs, and has no Node.
pub struct Waiter {
    pub cluster: String,
    pub uuid: Uuid,
    pub booted_at: Timestamp,
}

struct NodeList {
    read_at: Timestamp,
    ttl: Duration,
    unidentified: Option<Unidentified>,
}

/// The Nodes that wait for a providerID from us, by system UUID.
struct Unidentified {
    api: Api<Node>,
    nodes: HashMap<Uuid, Candidate>,
}

#[derive(Debug, PartialEq)]
pub struct Candidate {
    pub name: String,
    pub uid: Option<String>,
}

impl NodeSearch {
    /// Notes that `machine` waits, and says whether it is its cluster's lookout.
    pub fn wait(&self, machine: &str, waiter: Waiter) -> bool {
        let (mut waiters, cluster) = (self.waiters.lock(), waiter.cluster.clone());
        waiters.remove(machine);
        waiters.by_cluster.entry(cluster.clone()).or_default().insert((waiter.booted_at, machine.to_owned()));
        waiters.by_machine.insert(machine.to_owned(), waiter);
        waiters.lookout(&cluster) == Some(machine)
    }

    /// If `machine` was the lookout, this gives the next one, which must be woken.
    pub fn stop_waiting(&self, machine: &str) -> Option<String> {
        let mut waiters = self.waiters.lock();
        let cluster = waiters.remove(machine)?;
        waiters.lookout(&cluster).map(str::to_owned)
    }

    /// Lists the Nodes of `cluster` again, unless the last list still serves. Gives the waiting machines whose Node
    /// a new list has.
    pub async fn refresh(
        &self,
        secrets: &Api<Secret>,
        cluster: &Cluster,
        now: Timestamp,
    ) -> Result<Vec<String>, ListError> {
        let name = key(cluster);
        if !self.take_turn(&name, now) {
            return Ok(Vec::new());
        }
        let api =
            timeout(nodes::TIMEOUT, nodes::connect(secrets, cluster)).await.map_err(ListError::failed)??;
        let listed: Vec<_> = nodes::list(&api).map_ok(|node| ListedNode::of(&node)).try_collect().await?;
        let (ttl, nodes) = (LIST_TTL + TTL_PER_NODE * listed.len() as u32, candidates(listed));
        let is_found = |waiter: &Waiter| waiter.cluster == name && nodes.contains_key(&waiter.uuid);
        let found = self
            .waiters
            .lock()
            .by_machine
            .iter()
            .filter(|(_, it)| is_found(it))
            .map(|(key, _)| key.clone())
            .collect();
        self.lists
            .lock()
            .insert(name, NodeList { read_at: now, ttl, unidentified: Some(Unidentified { api, nodes }) });
        Ok(found)
    }

    /// Whether the caller should list the Nodes now. While it lists, and after it fails, other callers see an empty list.
    fn take_turn(&self, cluster: &str, now: Timestamp) -> bool {
        let mut lists = self.lists.lock();
        lists.retain(|_, list| is_within(list.read_at, now, list.ttl));
        let is_due = !lists.contains_key(cluster);
        if is_due {
            lists.insert(cluster.to_owned(), NodeList { read_at: now, ttl: FAILURE_TTL, unidentified: None });
        }
        is_due
    }

    /// The Node whose system UUID is `uuid`, if it waits for a providerID.
    pub fn take(&self, cluster: &str, uuid: Uuid) -> Option<(Api<Node>, Candidate)> {
        let mut lists = self.lists.lock();
        let unidentified = lists.get_mut(cluster)?.unidentified.as_mut()?;
        Some((unidentified.api.clone(), unidentified.nodes.remove(&uuid)?))
    }
}

/// What is kept of a Node while the rest of the list is read.
struct ListedNode {
    uuid: Option<Uuid>,
    /// `None` if the kubelet or a cloud provider sees to its providerID.
    candidate: Option<Candidate>,
}

impl ListedNode {
    fn of(node: &Node) -> Self {
        let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
        let is_provided = node.spec.as_ref().is_some_and(|spec| {
            spec.provider_id.as_ref().is_some_and(|id| !id.is_empty())
                || spec.taints.iter().flatten().any(|taint| taint.key == CLOUD_PROVIDER_TAINT)
        });
        Self {
            uuid: info.and_then(|info| info.system_uuid.trim().parse().ok()),
            candidate: (!is_provided).then(|| Candidate { name: node.name_any(), uid: node.uid() }),
        }
    }
}

/// Two Nodes with one UUID are both left alone: Cluster API takes neither if they share a providerID.
fn candidates(nodes: Vec<ListedNode>) -> HashMap<Uuid, Candidate> {
    let mut by_uuid = HashMap::new();
    for ListedNode { uuid, candidate } in nodes {
        by_uuid.entry(uuid).and_modify(|twin| *twin = None).or_insert(candidate);
    }
    by_uuid.into_iter().filter_map(|(uuid, candidate)| uuid.zip(candidate)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn only_a_node_that_no_one_else_provides_for_is_a_candidate() {
        let uuid = |number: u128| Uuid::from_u128(0xabc0 + number);
        let node = |name: &str, number, spec: Value| {
            let info = json!({"systemUUID": uuid(number).to_string().to_uppercase()});
            ListedNode::of(
                &from_value(json!({"metadata": {"name": name}, "spec": spec, "status": {"nodeInfo": info}}))
                    .unwrap(),
            )
        };
        let nodes = vec![
            node("bare", 1, json!({})),
            node("named", 2, json!({"providerID": "k3s://named"})),
            node("tainted", 3, json!({"taints": [{"key": CLOUD_PROVIDER_TAINT, "effect": "NoSchedule"}]})),
            node("twin-a", 4, json!({})),
            node("twin-b", 4, json!({})),
        ];
        assert_eq!(
            candidates(nodes),
            HashMap::from([(uuid(1), Candidate { name: "bare".into(), uid: None })])
        );
    }

    #[test]
    fn one_list_serves_a_whole_cluster_however_large() {
        let search = NodeSearch::default();
        let turns = [("a", 100), ("a", 101), ("b", 101), ("a", 115), ("a", 0)];
        assert_eq!(
            turns.map(|(cluster, second)| search.take_turn(cluster, at(second))),
            [true, false, true, true, true]
        );
        search.lists.lock().get_mut("a").unwrap().ttl = LIST_TTL + TTL_PER_NODE * 10_000;
        assert_eq!([1, 104, 105].map(|second| search.take_turn("a", at(second))), [false, false, true]);
    }

    #[test]
    fn each_cluster_has_one_lookout_for_as_long_as_any_machine_waits() {
        let search = NodeSearch::default();
        let wait = |(machine, cluster, second): (&str, &str, i64)| {
            search.wait(machine, Waiter { cluster: cluster.into(), uuid: Uuid::nil(), booted_at: at(second) })
        };
        let machines =
            [("old", "a", 1), ("new", "a", 3), ("between", "a", 2), ("old", "a", 1), ("other", "b", 0)];
        assert_eq!(machines.map(wait), [true, true, false, false, true]);
        let next = ["between", "unknown", "new", "old"].map(|machine| search.stop_waiting(machine));
        assert_eq!(next, [None, None, Some("old".into()), None]);
    }
}
