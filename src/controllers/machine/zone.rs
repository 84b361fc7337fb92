//! Keeping a Node's zone labels on the host that its VM has moved to, since the Proxmox CSI plugin goes by them.

use std::{collections::BTreeMap, time::Duration};

use kube::{ResourceExt, api::Patch};
use serde_json::json;
use tokio::time::timeout;

use super::owners::Owners;
use crate::{
    api::PveMachine,
    controllers::shared::{
        Context, Next,
        nodes::{self, ListError, TIMEOUT},
    },
    proxmox::Host,
    vm::Record,
};

const LABELS: [&str; 2] = ["topology.kubernetes.io/zone", "topology.proxmox.sinextra.dev/node"];
/// A kubelet that restarts puts back the label that it was first given.
const CHECK_EVERY: Duration = Duration::from_secs(5 * 60);
const AFTER_FAILURE: Duration = Duration::from_secs(30);

/// Nothing here fails a pass. A label that names anything but a former host is someone else's, and stays.
pub async fn follow(context: &Context, machine: &PveMachine, owners: &Owners, record: &Record) -> Next {
    let (host, former) = (&record.vm.as_ref()?.at.host, &record.boot()?.former_hosts);
    let name = owners.machine.node_name().filter(|_| !former.is_empty())?;
    let relabel = async {
        let api = nodes::connect(&context.api(machine), &owners.cluster).await?;
        let Some(node) = api.get_metadata_opt(name).await.map_err(ListError::failed)? else {
            return Ok(false);
        };
        let is_stale = |key: &&str| {
            node.labels().get(*key).is_some_and(|value| former.contains(&Host::from(value.as_str())))
        };
        let labels: BTreeMap<_, _> = LABELS.into_iter().filter(is_stale).map(|key| (key, host)).collect();
        if !labels.is_empty() {
            let change = Patch::Merge(json!({"metadata": {"uid": node.uid(), "labels": labels}}));
            api.patch_metadata(name, &Default::default(), &change).await.map_err(ListError::failed)?;
        }
        Ok(!labels.is_empty())
    };
    let why = match timeout(TIMEOUT, relabel).await.map_err(ListError::failed).flatten() {
        Ok(false) | Err(ListError::NoSecret) => return Some(CHECK_EVERY),
        Ok(true) => {
            context
                .events
                .normal(machine, "ZoneSet", &format!("the Node {name} is now in the zone {host}"))
                .await;
            return Some(CHECK_EVERY);
        }
        Err(ListError::Refused(why)) => format!("the Secret {} {why}", nodes::secret_name(&owners.cluster)),
        Err(ListError::Failed(why)) => why,
    };
    context
        .events
        .warning(machine, "ZoneNotSet", &format!("cannot label the Node {name} with the zone {host}: {why}"))
        .await;
    Some(AFTER_FAILURE)
}
