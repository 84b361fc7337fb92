//! The PveCluster controller. Its regular read of the inventory is also what notices drift in VMs.

pub(super) mod endpoint;

use std::{sync::Arc, time::Duration};

use kube::{ResourceExt, api::ListParams};

use super::{
    Context, Next, Result, balancer,
    context::in_cluster,
    credentials, machine,
    objects::{self, is_deleting},
};
use crate::{
    api::{
        ConditionType, FINALIZER, Initialization, PveCluster, PveClusterStatus, PveMachine, Reason, State,
        cluster::{FailureDomain, PublishedDomain},
        conditions::Conditions,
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
    if is_deleting(&cluster) && let_go(context, &mut cluster).await? {
        return Ok(None);
    }
    let site = credentials::site(context, &cluster, credentials::name_in(&cluster)).await?;
    site.iter().for_each(|site| machine::survey(context, &cluster, site));
    let (proxmox, next) = probe(context, &site).await;
    if is_external {
        return Ok(Some(next));
    }

    let (ready, balancer) = if is_deleting(&cluster) {
        (State::new(Reason::Deleting, "waiting for the cluster's PveMachines to go"), None)
    } else if capi::owner_name::<Cluster>(&cluster).is_none() || owner.is_none() {
        (State::new(Reason::WaitingForOwner, "no Cluster has this as its infrastructureRef yet"), None)
    } else {
        objects::set_finalizer(&api, &mut cluster, FINALIZER, true).await?;
        credentials::hold(context, &mut cluster).await?;
        let endpoint = endpoint::ensure(context, &mut cluster).await?;
        let balancer = balancer::tend(context, &mut cluster, site.as_deref()).await?;
        let parts = [Some(&proxmox), endpoint.as_ref().err(), balancer.as_ref().map(|(state, _)| state)];
        let obstacle = parts.into_iter().flatten().find(|state| !state.reason.is_true());
        // While `Ready` is false no health check runs, so once true it stays so through any outage.
        let obstacle = obstacle.filter(|_| !was_provisioned(context, &cluster));
        (obstacle.cloned().unwrap_or(Reason::Ready.into()), balancer)
    };
    let (balancer, balancer_next) = balancer.unzip();
    report(context, &mut cluster, &ready, &proxmox, balancer.as_ref()).await?;
    let unready = (!ready.reason.is_true()).then_some(WHILE_NOT_READY);
    Ok([Some(next), unready, balancer_next.flatten()].into_iter().flatten().min())
}

async fn report(
    context: &Context,
    cluster: &mut PveCluster,
    ready: &State,
    proxmox: &State,
    balancer: Option<&State>,
) -> Result<()> {
    let publish = |domain: &FailureDomain| PublishedDomain {
        name: domain.name.clone(),
        control_plane: domain.control_plane.unwrap_or(true),
    };
    let (generation, domains) =
        (cluster.metadata.generation, cluster.spec.failure_domains.iter().map(publish).collect());
    let old = objects::update_status(&context.api(cluster), cluster, |status| {
        status.failure_domains = domains;
        if ready.reason.is_true() {
            status.initialization = Some(Initialization { provisioned: true });
        }
        let mut conditions = Conditions { list: &mut status.conditions, generation, now: context.now() };
        conditions.set(ConditionType::Ready, ready);
        conditions.set(ConditionType::ProxmoxAvailable, proxmox);
        match balancer {
            Some(state) => conditions.set(ConditionType::LoadBalancerReady, state),
            None => conditions.remove(ConditionType::LoadBalancerReady),
        }
        conditions.set_paused(false);
    })
    .await?;
    let new = cluster.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let is_echo = ready == proxmox || (!ready.reason.is_true() && Some(ready) == balancer);
    let kinds = [ConditionType::ProxmoxAvailable, ConditionType::LoadBalancerReady];
    for kind in kinds.into_iter().chain((!is_echo).then_some(ConditionType::Ready)) {
        context.events.condition(cluster, kind, &old.conditions, new).await;
    }
    Ok(())
}

/// Cleans up after a deleted cluster, and says whether that is done. The credentials go with it, so it
/// outwaits its machines; the load balancer goes last of those, since draining a Node needs the API.
async fn let_go(context: &Context, cluster: &mut PveCluster) -> Result<bool> {
    if !cluster.finalizers().iter().any(|name| name == FINALIZER) {
        return Ok(true);
    }
    let selector =
        format!("{}={}", capi::CLUSTER_NAME_LABEL, capi::cluster_name(cluster).unwrap_or_default());
    let machines = context
        .api::<PveMachine>(cluster)
        .list(&ListParams::default().labels(&selector).limit(2))
        .await?
        .items;
    if !machines.is_empty() {
        if machines.iter().all(balancer::spec::is_balancer) {
            balancer::remove(context, cluster).await?;
        }
        return Ok(false);
    }
    endpoint::release(context, cluster).await?;
    credentials::release(context, cluster).await?;
    objects::set_finalizer(&context.api(cluster), cluster, FINALIZER, false).await?;
    Ok(true)
}

pub fn is_externally_managed(cluster: &PveCluster) -> bool {
    [cluster.annotations(), cluster.labels()]
        .iter()
        .any(|keys| keys.contains_key(capi::MANAGED_BY_ANNOTATION))
}

/// A move drops status, but a machine that has a VM shows how far the cluster had come.
fn was_provisioned(context: &Context, cluster: &PveCluster) -> bool {
    let has_vm = |machine: &Arc<PveMachine>| {
        machine.spec.provider_id.is_some() && !balancer::spec::is_balancer(machine)
    };
    let machines = || {
        in_cluster(
            &context.caches.pve_machines,
            cluster.namespace(),
            capi::cluster_name(cluster).unwrap_or_default(),
        )
    };
    let initialization = cluster.status.as_ref().and_then(|status| status.initialization.as_ref());
    initialization.is_some_and(|state| state.provisioned) || machines().iter().any(has_vm)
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
