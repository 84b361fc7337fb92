//! The PveCluster controller. Its regular read of the inventory is also what notices drift in VMs.

mod endpoint;

use std::{sync::Arc, time::Duration};

use kube::{ResourceExt, api::ListParams};

use super::{
    Context, Next, Result, credentials,
    objects::{self, is_deleting},
};
use crate::{
    api::{
        ConditionType, FINALIZER, Initialization, PveCluster, PveClusterStatus, PveMachine, Reason, State,
        cluster::PublishedDomain, conditions::Conditions,
    },
    capi::{self, Cluster},
    vm::{INVENTORY_PERIOD, Site, time::between},
};

const WHILE_NOT_READY: Duration = Duration::from_secs(3);

pub async fn reconcile(cached: &PveCluster, context: &Context) -> Result<Next> {
    let api = context.api::<PveCluster>(cached);
    let Some(mut cluster) = api.get_opt(&cached.name_any()).await? else { return Ok(None) };
    let (generation, owner) = (cluster.metadata.generation, context.caches.cluster_of(&cluster));
    let is_external = is_externally_managed(&cluster);
    if capi::is_paused(&cluster, owner.as_deref()) {
        if !is_external {
            let pause = |status: &mut PveClusterStatus| {
                Conditions { list: &mut status.conditions, generation, now: context.now() }.set_paused(true)
            };
            objects::update_status(&api, &mut cluster, pause).await?;
        }
        return Ok(None);
    }
    let has_finalizer = cluster.finalizers().iter().any(|name| name == FINALIZER);
    if is_deleting(&cluster) && has_finalizer && !has_machines(context, &cluster).await? {
        endpoint::release(context, &cluster).await?;
        credentials::release(context, &cluster).await?;
        objects::set_finalizer(&api, &mut cluster, FINALIZER, false).await?;
        return Ok(None);
    }
    let site = credentials::site(context, &cluster, credentials::name_in(&cluster)).await?;
    let (proxmox, next) = probe(context, &site).await;
    if is_external {
        return Ok(Some(next));
    }

    let ready = if is_deleting(&cluster) {
        State::new(Reason::Deleting, "waiting for the cluster's PveMachines to go")
    } else if capi::owner_name::<Cluster>(&cluster).is_none() || owner.is_none() {
        State::new(Reason::WaitingForOwner, "no Cluster has this as its infrastructureRef yet")
    } else {
        objects::set_finalizer(&api, &mut cluster, FINALIZER, true).await?;
        credentials::hold(context, &mut cluster).await?;
        let endpoint = endpoint::ensure(context, &mut cluster).await?;
        // A move drops our status, and the Cluster's too; a machine that exists shows how far it had come.
        let was_provisioned =
            is_provisioned(&cluster) || (!proxmox.reason.is_true() && has_vms(context, &cluster));
        match endpoint {
            // While `Ready` is false no health check runs, so an outage must not turn it.
            _ if was_provisioned => Reason::Ready.into(),
            _ if !proxmox.reason.is_true() => proxmox.clone(),
            Err(state) => state,
            Ok(()) => Reason::Ready.into(),
        }
    };

    let domains = cluster.spec.failure_domains.iter();
    let domains = domains
        .map(|domain| PublishedDomain {
            name: domain.name.clone(),
            control_plane: domain.control_plane.unwrap_or(true),
        })
        .collect();
    let old = objects::update_status(&api, &mut cluster, |status| {
        status.failure_domains = domains;
        if ready.reason.is_true() {
            status.initialization = Some(Initialization { provisioned: true });
        }
        let mut conditions = Conditions { list: &mut status.conditions, generation, now: context.now() };
        conditions.set(ConditionType::Ready, &ready);
        conditions.set(ConditionType::ProxmoxAvailable, &proxmox);
        conditions.set_paused(false);
    })
    .await?;
    let new = cluster.status.as_ref().map_or(&[][..], |status| &status.conditions);
    context.events.condition(&cluster, ConditionType::ProxmoxAvailable, &old.conditions, new).await;
    if ready != proxmox {
        context.events.condition(&cluster, ConditionType::Ready, &old.conditions, new).await;
    }
    Ok(Some(if ready.reason.is_true() { next } else { next.min(WHILE_NOT_READY) }))
}

pub fn is_externally_managed(cluster: &PveCluster) -> bool {
    [cluster.annotations(), cluster.labels()]
        .iter()
        .any(|keys| keys.contains_key(capi::MANAGED_BY_ANNOTATION))
}

fn is_provisioned(cluster: &PveCluster) -> bool {
    cluster
        .status
        .as_ref()
        .and_then(|status| status.initialization.as_ref())
        .is_some_and(|state| state.provisioned)
}

/// How Proxmox is, and how long its inventory stays current.
async fn probe(context: &Context, site: &Result<Arc<Site>, State>) -> (State, Duration) {
    let snapshot = match site {
        Ok(site) => site.inventory().await.map_err(State::from),
        Err(state) => Err(state.clone()),
    };
    let snapshot = match snapshot {
        Ok(snapshot) => snapshot,
        Err(state) => return (state, INVENTORY_PERIOD / 2),
    };
    let inventory = &snapshot.inventory;
    let offline: Vec<_> =
        inventory.hosts.iter().filter(|(_, row)| !row.online).map(|(host, _)| host.as_str()).collect();
    let state = if !inventory.has_majority() {
        State::new(Reason::ProxmoxError, format!("no quorum: {} offline", offline.join(", ")))
    } else if inventory.storages.is_empty() {
        let detail = "the token sees no storage, as one without an ACL of its own does not: `capve setup` prints \
                      the commands that grant what it needs, and `capve doctor` checks them";
        State::new(Reason::PermissionDenied, detail)
    } else if offline.is_empty() {
        Reason::Available.into()
    } else {
        State::new(Reason::Available, format!("offline: {}", offline.join(", ")))
    };
    (state, INVENTORY_PERIOD.saturating_sub(between(snapshot.taken_at, context.now())))
}

fn has_vms(context: &Context, cluster: &PveCluster) -> bool {
    let name = capi::cluster_name(cluster).unwrap_or_default();
    let machines = super::context::in_cluster(&context.caches.pve_machines, cluster.namespace(), name);
    machines.iter().any(|machine| machine.spec.provider_id.is_some())
}

/// Read live: the credentials go with the PveCluster, and a machine left behind could not be cleaned up.
async fn has_machines(context: &Context, cluster: &PveCluster) -> Result<bool> {
    let Some(name) = capi::cluster_name(cluster) else { return Ok(false) };
    let params = ListParams::default().labels(&format!("{}={name}", capi::CLUSTER_NAME_LABEL)).limit(1);
    Ok(!context.api::<PveMachine>(cluster).list_metadata(&params).await?.items.is_empty())
}
