//! Reaching the workload clusters' Nodes, and those that lack a providerID. One list of them serves a cluster's machines.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::{
    Api, Client, Config, ResourceExt,
    api::ListParams,
    config::{AuthInfo, Kubeconfig},
};
use parking_lot::Mutex;
use tokio::time::timeout;
use uuid::Uuid;

use super::objects::key;
use crate::{
    capi::Cluster,
    time::{after, between},
};

const CLOUD_PROVIDER_TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";
/// This is short, since a control plane that is still booting does not answer at all.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
pub const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a list of Nodes serves: longer for a large one, and for one that could not be had.
pub const LIST_TTL: Duration = Duration::from_secs(5);
const TTL_PER_NODE: Duration = Duration::from_millis(10);
const FAILURE_TTL: Duration = Duration::from_secs(15);
const LONGEST_TTL: Duration = Duration::from_secs(60);

/// The last list of each workload cluster's Nodes.
#[derive(Default)]
pub struct NodeLists(Mutex<HashMap<String, NodeList>>);

struct NodeList {
    expires: Timestamp,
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

impl NodeLists {
    /// Lists the Nodes of `cluster` again, unless the last list still serves.
    pub async fn refresh(
        &self,
        secrets: &Api<Secret>,
        cluster: &Cluster,
        now: Timestamp,
    ) -> Result<(), ListError> {
        if self.take_turn(&key(cluster), now) {
            let (unidentified, count) =
                timeout(TIMEOUT, list(secrets, cluster)).await.map_err(ListError::failed)??;
            let expires = after(now, LIST_TTL + TTL_PER_NODE * count);
            self.0.lock().insert(key(cluster), NodeList { expires, unidentified: Some(unidentified) });
        }
        Ok(())
    }

    /// Whether the caller should list the Nodes now. While it lists, and after it fails, other callers see an empty list.
    fn take_turn(&self, cluster: &str, now: Timestamp) -> bool {
        let mut lists = self.0.lock();
        // The second test is for a clock that was set back.
        lists.retain(|_, list| now < list.expires && between(now, list.expires) <= LONGEST_TTL);
        let is_due = !lists.contains_key(cluster);
        if is_due {
            lists.insert(
                cluster.to_owned(),
                NodeList { expires: after(now, FAILURE_TTL), unidentified: None },
            );
        }
        is_due
    }

    /// The Node whose system UUID is `uuid`, if it waits for a providerID.
    pub fn take(&self, cluster: &str, uuid: Uuid) -> Option<(Api<Node>, Candidate)> {
        let mut lists = self.0.lock();
        let unidentified = lists.get_mut(cluster)?.unidentified.as_mut()?;
        Some((unidentified.api.clone(), unidentified.nodes.remove(&uuid)?))
    }
}

pub enum ListError {
    NoSecret,
    /// The kubeconfig is not used, for this reason.
    Refused(&'static str),
    Failed(String),
}

impl ListError {
    pub fn failed(error: impl ToString) -> Self {
        Self::Failed(error.to_string())
    }
}

pub fn secret_name(cluster: &Cluster) -> String {
    format!("{}-kubeconfig", cluster.name_any())
}

/// The Nodes of the workload cluster, through its kubeconfig Secret.
pub async fn connect(secrets: &Api<Secret>, cluster: &Cluster) -> Result<Api<Node>, ListError> {
    let secret = secrets.get_opt(&secret_name(cluster)).await.map_err(ListError::failed)?;
    let text = secret.and_then(|secret| secret.data?.remove("value")).ok_or(ListError::NoSecret)?;
    let kubeconfig = self_contained(&String::from_utf8_lossy(&text.0)).map_err(ListError::Refused)?;
    // These errors may quote the Secret.
    let unusable = || ListError::Refused("holds a kubeconfig that cannot be used");
    let mut config =
        Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.map_err(|_| unusable())?;
    (config.connect_timeout, config.default_retry) = (Some(CONNECT_TIMEOUT), false);
    Ok(Api::all(Client::try_from(config).map_err(|_| unusable())?))
}

/// Deletes the Node of a VM that is gone, if the cluster can be reached.
pub async fn delete_by_provider_id(secrets: &Api<Secret>, cluster: &Cluster, provider_id: &str) {
    let delete = async {
        let api = connect(secrets, cluster).await.ok()?;
        let is_ours = |node: &Node| {
            node.spec.as_ref().and_then(|spec| spec.provider_id.as_deref()) == Some(provider_id)
        };
        let node = api.list(&ListParams::default()).await.ok()?.into_iter().find(is_ours)?;
        api.delete(&node.name_any(), &Default::default()).await.ok()
    };
    _ = timeout(TIMEOUT, delete).await;
}

/// The Nodes that wait for a providerID, and how many Nodes there are.
async fn list(secrets: &Api<Secret>, cluster: &Cluster) -> Result<(Unidentified, u32), ListError> {
    let api = connect(secrets, cluster).await?;
    let nodes = api.list(&ListParams::default().match_any()).await.map_err(ListError::failed)?.items;
    Ok((Unidentified { api, nodes: candidates(&nodes) }, nodes.len() as u32))
}

/// Parses a kubeconfig that needs nothing outside itself. Whoever can write the Secret must not get to run
/// programs or read files in the controller's Pod.
fn self_contained(text: &str) -> Result<Kubeconfig, &'static str> {
    let kubeconfig = Kubeconfig::from_yaml(text).map_err(|_| "holds no valid kubeconfig")?;
    let users = || kubeconfig.auth_infos.iter().filter_map(|user| user.auth_info.as_ref());
    let mut clusters = kubeconfig.clusters.iter().filter_map(|cluster| cluster.cluster.as_ref());
    let names_file = |user: &AuthInfo| {
        user.token_file.is_some() || user.client_certificate.is_some() || user.client_key.is_some()
    };
    if users().any(|user| user.exec.is_some() || user.auth_provider.is_some()) {
        Err("asks for an exec or auth-provider plugin, and none is run")
    } else if users().any(names_file) || clusters.any(|cluster| cluster.certificate_authority.is_some()) {
        Err("refers to a file, and none is read")
    } else {
        Ok(kubeconfig)
    }
}

/// Two Nodes with one UUID are both left alone: Cluster API takes neither if they share a providerID.
fn candidates(nodes: &[Node]) -> HashMap<Uuid, Candidate> {
    let mut by_uuid = HashMap::<Uuid, Vec<&Node>>::new();
    for node in nodes {
        let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
        if let Some(uuid) = info.and_then(|info| info.system_uuid.trim().parse().ok()) {
            by_uuid.entry(uuid).or_default().push(node);
        }
    }
    let is_provided = |node: &Node| {
        node.spec.as_ref().is_some_and(|spec| {
            spec.provider_id.as_ref().is_some_and(|id| !id.is_empty())
                || spec.taints.iter().flatten().any(|taint| taint.key == CLOUD_PROVIDER_TAINT)
        })
    };
    let candidate = |(uuid, nodes): (Uuid, Vec<&Node>)| match nodes[..] {
        [node] if !is_provided(node) => Some((uuid, Candidate { name: node.name_any(), uid: node.uid() })),
        _ => None,
    };
    by_uuid.into_iter().filter_map(candidate).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value};

    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_node_that_no_one_else_provides_for_is_a_candidate() {
        let uuid = |number: u128| Uuid::from_u128(0xabc0 + number);
        let node = |name: &str, number, spec: Value| {
            let info = json!({"systemUUID": uuid(number).to_string().to_uppercase()});
            from_value(json!({"metadata": {"name": name}, "spec": spec, "status": {"nodeInfo": info}}))
                .unwrap()
        };
        let nodes = [
            node("bare", 1, json!({})),
            node("named", 2, json!({"providerID": "k3s://named"})),
            node("tainted", 3, json!({"taints": [{"key": CLOUD_PROVIDER_TAINT, "effect": "NoSchedule"}]})),
            node("twin-a", 4, json!({})),
            node("twin-b", 4, json!({})),
        ];
        assert_eq!(
            candidates(&nodes),
            HashMap::from([(uuid(1), Candidate { name: "bare".into(), uid: None })])
        );
    }

    #[test]
    fn a_kubeconfig_may_neither_run_a_program_nor_name_a_file() {
        let refusal = |cluster: Value, user: Value| {
            let text = json!({"clusters": [{"name": "c", "cluster": cluster}], "users": [{"name": "u", "user": user}]});
            self_contained(&text.to_string()).err().unwrap_or_default()
        };
        assert_eq!(refusal(json!({"certificate-authority-data": "eA=="}), json!({"token": "t"})), "");
        assert!(refusal(json!({"certificate-authority": "ca.crt"}), json!({})).contains("file"));
        for key in ["tokenFile", "client-certificate", "client-key"] {
            assert!(refusal(json!({}), json!({key: "some-file"})).contains("file"), "{key}");
        }
        for user in [json!({"exec": {"command": "login"}}), json!({"auth-provider": {"name": "oidc"}})] {
            assert!(refusal(json!({}), user).contains("plugin"));
        }
    }

    #[test]
    fn one_machine_looks_for_its_whole_cluster() {
        let (lists, at) = (NodeLists::default(), |second| Timestamp::from_second(second).unwrap());
        let turns = [("a", 100), ("a", 101), ("b", 101), ("a", 115), ("a", 0)];
        assert_eq!(
            turns.map(|(cluster, second)| lists.take_turn(cluster, at(second))),
            [true, false, true, true, true]
        );
    }
}
