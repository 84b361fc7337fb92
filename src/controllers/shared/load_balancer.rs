//! The load balancer's address and config. Its PveCluster keeps them current, and its PveMachine boots with them.

use std::net::IpAddr;

use kube::ResourceExt;

use super::{
    Context, Result, addresses,
    caches::beside,
    objects::{is_deleting, record_of},
};
use crate::{
    api::{PveCluster, PveMachine, State},
    capi::{self, Machine},
    load_balancer::{Config, endpoint},
    vm::spec::network::StaticAddress,
};

/// The endpoint's address, with the prefix and gateway of its pool where the spec gives none.
pub async fn address(context: &Context, cluster: &PveCluster) -> Result<Result<StaticAddress, State>> {
    let has_prefix = cluster.spec.load_balancer.as_ref().is_some_and(|settings| settings.prefix.is_some());
    let pooled = match &cluster.spec.control_plane_endpoint_from_pool {
        Some(pool) if !has_prefix => {
            Some(addresses::claim(context, cluster, &addresses::endpoint_claim(cluster), pool).await?)
        }
        _ => None,
    };
    Ok(pooled.transpose().and_then(|pooled| endpoint::static_address(&cluster.spec, pooled)))
}

/// HAProxy's config for `backends`, each of which is one machine's addresses.
pub fn config(context: &Context, cluster: &PveCluster, backends: &[Vec<IpAddr>]) -> Result<Config, State> {
    let api_port =
        context.caches.cluster_of(cluster).and_then(|owner| owner.spec.cluster_network.api_server_port);
    endpoint::config(&cluster.spec, api_port, backends)
}

pub fn is_backend(context: &Context, machine: &PveMachine) -> bool {
    let owner =
        capi::owner_name::<Machine>(machine).and_then(|name| beside(&context.caches.machines, machine, name));
    let owner_labels = owner.as_ref().map(|owner| owner.labels());
    owner_labels
        .into_iter()
        .chain([machine.labels()])
        .any(|labels| labels.contains_key(capi::CONTROL_PLANE_LABEL))
}

/// The addresses of each control-plane machine. They come from the records, since a move drops status.
pub fn backends(context: &Context, cluster: &PveCluster) -> Vec<Vec<IpAddr>> {
    let machines = context.caches.pve_machines_of(cluster);
    let backends =
        machines.iter().filter(|machine| !is_deleting(&***machine) && is_backend(context, machine));
    backends.filter_map(|machine| Some(record_of(machine).ok()??.vm?.addresses())).collect()
}
