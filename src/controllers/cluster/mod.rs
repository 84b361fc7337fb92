//! The PveCluster controller: it watches over Proxmox, holds the credentials, and provides the control-plane endpoint,
//! with a load balancer if one is asked for. It also removes the VMs that machines left on dead hosts.

mod domains;
mod endpoint;
mod load_balancer;
mod proxmox;
mod status;
mod stranded;

use std::{sync::Arc, time::Duration};

use kube::{ResourceExt, api::ListParams};

use self::status::{Ending, Findings};
pub use super::shared::objects::is_externally_managed;
use super::shared::{
    Context, Next, Result,
    addresses::{self, Holder},
    credentials, in_time,
    objects::{self, has_finalizer, is_deleting},
};
use crate::{
    api::{FINALIZER, PveCluster, PveMachine, Reason, State},
    capi::{self, Cluster},
    load_balancer::machine::is_load_balancer,
    vm::stranded::Stranded,
};

const WHILE_NOT_READY: Duration = Duration::from_secs(3);

pub async fn reconcile(cached: &PveCluster, context: &Context) -> Result<Next> {
    let Some(mut cluster) = context.api::<PveCluster>(cached).get_opt(&cached.name_any()).await? else {
        return Ok(None);
    };
    let mut findings = Findings::default();
    let ending = in_time(work(context, &mut cluster, &mut findings)).await;
    let written = status::write(context, &mut cluster, &ending, &findings).await;
    let ending = ending?;
    written?;

    // A failed load balancer is removed only now that its failure is listed.
    let report = findings.load_balancer.flatten();
    if report.as_ref().is_some_and(|report| report.failure.as_ref().is_some_and(|failure| failure.replace)) {
        context.events.on_error(&cluster, load_balancer::remove(context, &cluster).await).await?;
    }
    let unready =
        matches!(ending, Ending::Reached(ready) if !ready.reason.is_true()).then_some(WHILE_NOT_READY);
    let (next_check, next_removal) =
        (report.and_then(|it| it.next), findings.stranded.and_then(|it| it.next));
    Ok([findings.next_probe, unready, next_check, next_removal].into_iter().flatten().min())
}

/// Everything but the status. What it has put in `findings` is shown even if it then fails.
async fn work(context: &Context, cluster: &mut PveCluster, findings: &mut Findings) -> Result<Ending> {
    let owner = context.caches.cluster_of(cluster);
    if capi::is_paused(cluster, owner.as_deref()) {
        return Ok(Ending::Paused);
    }
    if is_deleting(cluster) && clean_up(context, cluster).await? {
        return Ok(Ending::NothingToShow);
    }
    let datacenter = credentials::datacenter(context, cluster, credentials::name_in(cluster)).await?;
    datacenter.iter().for_each(|datacenter| context.load_reservations(cluster, datacenter));
    let (proxmox, next_probe) = proxmox::probe(context, &datacenter).await;
    (findings.proxmox, findings.next_probe) = (Some(proxmox.clone()), Some(next_probe));
    if is_externally_managed(cluster) {
        return Ok(Ending::NothingToShow);
    }
    if let Ok(datacenter) = &datacenter {
        findings.snapshot = datacenter.inventory().await.ok();
    }
    let stranded = findings.stranded.insert(stranded::reconcile(context, cluster, &datacenter).await?);
    let idle = if is_deleting(cluster) {
        let what = if stranded.waiting.is_empty() {
            "PveMachines"
        } else {
            "PveMachines, and the VMs in status.strandedVMs,"
        };
        Some(State::new(Reason::Deleting, format!("waiting for the cluster's {what} to go")))
    } else if capi::owner_name::<Cluster>(cluster).is_none() || owner.is_none() {
        Some(State::new(Reason::WaitingForOwner, "no Cluster has this as its infrastructureRef yet"))
    } else {
        None
    };
    if let Some(state) = idle {
        findings.load_balancer = Some(None);
        return Ok(Ending::Reached(state));
    }

    objects::set_finalizer(&context.api(cluster), cluster, FINALIZER, true).await?;
    credentials::hold(context, cluster).await?;
    let endpoint = endpoint::ensure(context, cluster).await?;
    let report = load_balancer::reconcile(context, cluster, datacenter.as_deref()).await?;
    let parts = [Some(&proxmox), endpoint.as_ref().err(), report.as_ref().map(|report| &report.state)];
    let obstacle = parts.into_iter().flatten().find(|state| !state.reason.is_true()).cloned();
    findings.load_balancer = Some(report);
    Ok(Ending::Reached(
        obstacle.filter(|_| !was_provisioned(context, cluster)).unwrap_or(Reason::Ready.into()),
    ))
}

/// Cleans up after a deleted cluster, and says whether that is done. The cluster waits for its machines, which need
/// its credentials. The load balancer is the last of them to go, since draining a Node needs the API.
async fn clean_up(context: &Context, cluster: &mut PveCluster) -> Result<bool> {
    if !has_finalizer(cluster, FINALIZER) {
        return Ok(true);
    }
    let selector =
        format!("{}={}", capi::CLUSTER_NAME_LABEL, capi::cluster_name(cluster).unwrap_or_default());
    let params = ListParams::default().labels(&selector).limit(2);
    let machines = context.api::<PveMachine>(cluster).list(&params).await?.items;
    if !machines.is_empty() {
        if machines.iter().all(is_load_balancer) {
            load_balancer::remove(context, cluster).await?;
        }
        return Ok(false);
    }
    if Stranded::all_of(cluster).any(|stranded| stranded.is_ok()) {
        return Ok(false);
    }
    addresses::release(context, cluster, &Holder::of(cluster), &addresses::endpoint_claim(cluster)).await?;
    credentials::release(context, cluster).await?;
    objects::set_finalizer(&context.api(cluster), cluster, FINALIZER, false).await?;
    Ok(true)
}

/// Whether the cluster has ever been Ready. It then stays so through any outage, since Cluster API runs no health
/// check while it is not. A move drops status, but a machine that has a VM shows how far the cluster had come.
fn was_provisioned(context: &Context, cluster: &PveCluster) -> bool {
    let has_vm = |machine: &Arc<PveMachine>| machine.spec.provider_id.is_some() && !is_load_balancer(machine);
    let initialization = cluster.status.as_ref().and_then(|status| status.initialization.as_ref());
    initialization.is_some_and(|state| state.provisioned)
        || context.caches.pve_machines_of(cluster).iter().any(has_vm)
}
