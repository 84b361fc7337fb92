//! Giving a Node its providerID where neither its kubelet nor a cloud provider does. Without one, Cluster API
//! never finds it.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::{
    Api, Client, Config, ResourceExt,
    api::{ListParams, Patch},
    config::{AuthInfo, Kubeconfig},
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::timeout;
use tracing::debug;
use uuid::Uuid;

use super::lineage::Lineage;
use crate::{
    api::PveMachine,
    controllers::{Context, Next, key},
    vm::{
        Record,
        record::Presence,
        time::{after, between},
    },
};

const CLOUD_PROVIDER_TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";
/// A control plane that is still booting does not answer at all.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a list of Nodes serves: longer for a large one, and for one that could not be had.
const LIST_TTL: Duration = Duration::from_secs(5);
const TTL_PER_NODE: Duration = Duration::from_millis(10);
const FAILURE_TTL: Duration = Duration::from_secs(15);
const SLOWEST: Duration = Duration::from_secs(60);

/// The last look at each workload cluster, which its machines share.
#[derive(Default)]
pub struct Workloads(Mutex<HashMap<String, Look>>);

struct Look {
    expires: Timestamp,
    nameless: Option<Nameless>,
}

/// The Nodes that wait for us, by system UUID.
struct Nameless {
    api: Api<Node>,
    nodes: HashMap<Uuid, Candidate>,
}

#[derive(Debug, PartialEq)]
struct Candidate {
    name: String,
    uid: Option<String>,
}

/// Nothing here fails a pass: most Nodes need none of it, and one that never comes has a warning of its own.
pub async fn introduce(context: &Context, machine: &PveMachine, lineage: &Lineage, record: &Record) -> Next {
    let boot = record
        .boot()
        .filter(|boot| boot.seen.presence == Presence::Running && !lineage.machine.has_node())?;
    let (workloads, cluster) = (&context.workloads, key(&*lineage.cluster));
    if workloads.claim(&cluster, context.now()) {
        match timeout(TIMEOUT, look(context, lineage)).await.unwrap_or_else(|late| Err(Miss::failed(late))) {
            Ok((nameless, count)) => {
                let expires = after(context.now(), LIST_TTL + TTL_PER_NODE * count);
                workloads.0.lock().insert(cluster.clone(), Look { expires, nameless: Some(nameless) });
            }
            Err(Miss::NoSecret) => {}
            Err(Miss::Failed(error)) => debug!(error, "cannot list the workload cluster's Nodes"),
            Err(Miss::Refused(why)) => {
                let note = format!(
                    "the Secret {} {why}, so the kubelet or a cloud provider must set the Node's providerID",
                    secret_name(lineage)
                );
                // Most Nodes bring their own, so this is worth saying only of one that is missed.
                if boot.timed_out || boot.verdict().is_final() {
                    context.events.warning(machine, "KubeconfigRefused", &note).await;
                }
            }
        }
    }
    if let Some((api, Candidate { name, uid })) = workloads.take(&cluster, record.uuid) {
        // The API server refuses to change a UID, or a providerID that someone has set meanwhile.
        let change =
            Patch::Merge(json!({"metadata": {"uid": uid}, "spec": {"providerID": record.provider_id()}}));
        match timeout(TIMEOUT, api.patch_metadata(&name, &Default::default(), &change)).await {
            Ok(Ok(_)) => {
                context
                    .events
                    .normal(machine, "ProviderIDSet", &format!("gave the Node {name} its providerID"))
                    .await
            }
            Ok(Err(error)) => {
                let note = format!("cannot give the Node {name} its providerID: {error}");
                context.events.warning(machine, "ProviderIDNotSet", &note).await;
            }
            Err(_) => debug!(node = name, "no answer to the patch of the providerID"),
        }
    }
    // The longer a Node has stayed away, the less often it is looked for.
    Some((between(boot.at, context.now()) / 10).clamp(LIST_TTL, SLOWEST))
}

impl Workloads {
    /// Whether it is for the caller to look. Until it has, and if it fails, the others find nothing and do not wait.
    fn claim(&self, cluster: &str, now: Timestamp) -> bool {
        let mut workloads = self.0.lock();
        // The second test is for a clock that was set back.
        workloads.retain(|_, look| now < look.expires && between(now, look.expires) <= SLOWEST);
        let is_due = !workloads.contains_key(cluster);
        if is_due {
            workloads.insert(cluster.to_owned(), Look { expires: after(now, FAILURE_TTL), nameless: None });
        }
        is_due
    }

    fn take(&self, cluster: &str, uuid: Uuid) -> Option<(Api<Node>, Candidate)> {
        let mut workloads = self.0.lock();
        let nameless = workloads.get_mut(cluster)?.nameless.as_mut()?;
        Some((nameless.api.clone(), nameless.nodes.remove(&uuid)?))
    }
}

enum Miss {
    NoSecret,
    Refused(&'static str),
    Failed(String),
}

impl Miss {
    fn failed(error: impl ToString) -> Self {
        Self::Failed(error.to_string())
    }
}

fn secret_name(lineage: &Lineage) -> String {
    format!("{}-kubeconfig", lineage.cluster.name_any())
}

/// The Nodes that wait for us, and how many Nodes there are.
async fn look(context: &Context, lineage: &Lineage) -> Result<(Nameless, u32), Miss> {
    let secret = context
        .api::<Secret>(&*lineage.cluster)
        .get_opt(&secret_name(lineage))
        .await
        .map_err(Miss::failed)?;
    let text = secret.and_then(|secret| secret.data?.remove("value")).ok_or(Miss::NoSecret)?;
    let kubeconfig = self_contained(&String::from_utf8_lossy(&text.0)).map_err(Miss::Refused)?;
    // These errors may quote the Secret.
    let unusable = || Miss::Refused("holds a kubeconfig that cannot be used");
    let mut config =
        Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.map_err(|_| unusable())?;
    (config.connect_timeout, config.default_retry) = (Some(CONNECT_TIMEOUT), false);
    let api = Api::<Node>::all(Client::try_from(config).map_err(|_| unusable())?);
    let nodes = api.list(&ListParams::default().match_any()).await.map_err(Miss::failed)?.items;
    Ok((Nameless { api, nodes: candidates(&nodes) }, nodes.len() as u32))
}

/// Whoever can write the Secret must not get to run programs or read files in the controller's Pod.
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
        let (workloads, at) = (Workloads::default(), |second| Timestamp::from_second(second).unwrap());
        let claims = [("a", 100), ("a", 101), ("b", 101), ("a", 115), ("a", 0)];
        assert_eq!(
            claims.map(|(cluster, second)| workloads.claim(cluster, at(second))),
            [true, false, true, true, true]
        );
    }
}
