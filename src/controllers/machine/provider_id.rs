//! Giving a Node its providerID where neither its kubelet nor a cloud provider does. Without one, Cluster API
//! never finds it.

use std::time::Duration;

use kube::api::Patch;
use serde_json::json;
use tokio::time::timeout;
use tracing::debug;

use super::owners::Owners;
use crate::{
    api::PveMachine,
    controllers::shared::{
        Context, Next,
        node_search::{Candidate, LIST_TTL, Waiter},
        nodes::{ListError, TIMEOUT, secret_name},
        objects::key,
    },
    time::between,
    vm::{
        Record,
        record::{Boot, Presence},
    },
};

/// The longest time between two looks for a Node that has not come.
const SLOWEST: Duration = Duration::from_secs(60);

/// Nothing here fails a pass: most Nodes need none of it, and a Node that never comes has a warning of its own.
pub async fn set_on_node(context: &Context, machine: &PveMachine, owners: &Owners, record: &Record) -> Next {
    let (search, cluster, events, own) =
        (&context.node_search, &*owners.cluster, &context.events, key(machine));
    let is_waiting = |boot: &&Boot| boot.seen.presence == Presence::Running && !owners.machine.has_node();
    let Some(boot) = record.boot().filter(is_waiting) else { return stop_looking(context, machine) };
    let is_lookout =
        search.wait(&own, Waiter { cluster: key(cluster), uuid: record.uuid, booted_at: boot.at });
    match search.refresh(&context.api(cluster), cluster, context.now()).await {
        Ok(found) => context.wake_machines(found.into_iter().filter(|other| *other != own)),
        Err(ListError::Failed(error)) => debug!(error, "cannot list the workload cluster's Nodes"),
        // Most Nodes bring their own providerID, so this is worth saying only once a Node is missed.
        Err(ListError::Refused(why)) if boot.timed_out || boot.verdict().is_final() => {
            let note = format!(
                "the Secret {} {why}, so the kubelet or a cloud provider must set the Node's providerID",
                secret_name(cluster)
            );
            events.warning(machine, "KubeconfigRefused", &note).await;
        }
        Err(ListError::NoSecret | ListError::Refused(_)) => {}
    }
    if let Some((api, Candidate { name, uid })) = search.take(&key(cluster), record.uuid) {
        // The API server refuses to change a UID, or a providerID that someone has set meanwhile.
        let change =
            Patch::Merge(json!({"metadata": {"uid": uid}, "spec": {"providerID": record.provider_id()}}));
        match timeout(TIMEOUT, api.patch_metadata(&name, &Default::default(), &change)).await {
            Ok(Ok(_)) => {
                events
                    .normal(machine, "ProviderIDSet", &format!("gave the Node {name} its providerID"))
                    .await;
            }
            Ok(Err(error)) => {
                let note = format!("cannot give the Node {name} its providerID: {error}");
                events.warning(machine, "ProviderIDNotSet", &note).await;
            }
            Err(_) => debug!(node = name, "no answer to the patch of the providerID"),
        }
    }
    // The longer a Node has stayed away, the less often it is looked for.
    is_lookout.then(|| (between(boot.at, context.now()) / 10).clamp(LIST_TTL, SLOWEST))
}

/// Takes the machine out of the search for Nodes. If it was its cluster's lookout, another takes over.
pub fn stop_looking(context: &Context, machine: &PveMachine) -> Next {
    context.wake_machines(context.node_search.stop_waiting(&key(machine)));
    None
}
