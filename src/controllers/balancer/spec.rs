//! What the load balancer should be: its PveMachine, its address and its HAProxy config.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use kube::{Resource, ResourceExt};

use crate::{
    api::{
        LOAD_BALANCER_LABEL, PveCluster, PveMachine, Reason, State,
        cluster::{DEFAULT_API_PORT, LoadBalancer},
    },
    capi::{self, Machine},
    controllers::{
        Context, Result, addresses,
        cluster::endpoint,
        context::{beside, in_cluster},
        machine::record_of,
        objects::is_deleting,
    },
    load_balancer::{Config, machine_spec},
    vm::network::{self, Lease},
};

pub fn name(cluster: &PveCluster) -> String {
    addresses::claim_name(cluster, "lb")
}

pub fn is_balancer(machine: &PveMachine) -> bool {
    machine.labels().contains_key(LOAD_BALANCER_LABEL)
}

pub fn machine(cluster: &PveCluster, balancer: &LoadBalancer) -> PveMachine {
    let mut machine = PveMachine::new(&name(cluster), machine_spec(balancer));
    machine.metadata.labels = Some(capi::inherited_labels(cluster));
    machine.labels_mut().insert(LOAD_BALANCER_LABEL.into(), String::new());
    machine.metadata.owner_references = Some(cluster.controller_owner_ref(&()).into_iter().collect());
    machine
}

pub fn fits(machine: &PveMachine, wanted: &PveMachine) -> bool {
    (&machine.spec.source, &machine.spec.settings) == (&wanted.spec.source, &wanted.spec.settings)
}

fn address(cluster: &PveCluster) -> Result<SocketAddr, State> {
    let endpoint = cluster.spec.control_plane_endpoint.clone().unwrap_or_default();
    match endpoint.host().map(str::parse) {
        Some(Ok(ip)) => Ok(SocketAddr::new(ip, endpoint.port())),
        None if cluster.spec.control_plane_endpoint_from_pool.is_some() => {
            Err(State::new(Reason::WaitingForAddress, "for the endpoint, from its pool"))
        }
        _ => Err(State::invalid(
            "loadBalancer needs an IP address to hold: set controlPlaneEndpoint.host to one, or controlPlaneEndpointFromPool",
        )),
    }
}

/// The endpoint's address, on the first NIC. It is the cluster's, and so outlives each load balancer.
pub async fn lease(context: &Context, cluster: &PveCluster) -> Result<Result<Lease, State>> {
    let settings = cluster.spec.load_balancer.clone().unwrap_or_default();
    let pooled = match &cluster.spec.control_plane_endpoint_from_pool {
        Some(pool) if settings.prefix.is_none() => {
            Some(addresses::claim(context, cluster, &endpoint::claim_name(cluster), pool).await?)
        }
        _ => None,
    };
    Ok(lease_from(cluster, &settings, pooled))
}

fn lease_from(
    cluster: &PveCluster,
    settings: &LoadBalancer,
    pooled: Option<Result<addresses::Allocation, State>>,
) -> Result<Lease, State> {
    let pooled = pooled.transpose()?;
    let ip = address(cluster)?.ip();
    let pooled = pooled.filter(|pooled| pooled.address.addr() == ip);
    let prefix = settings.prefix.or(pooled.map(|pooled| pooled.address.prefix_len()));
    let address = prefix.and_then(|prefix| IpNet::new(ip, prefix).ok()).ok_or_else(|| {
        State::invalid(format!(
            "loadBalancer.prefix: set it to the prefix length of the network of {ip}, such as 24"
        ))
    })?;
    let given = settings.gateway.as_ref().map(|gateway| network::address("loadBalancer.gateway", gateway));
    let gateway = given.transpose().map_err(State::invalid)?.or(pooled.and_then(|pooled| pooled.gateway));
    Ok(Lease { interface: 0, address, gateway, default_route: Some(true), metric: None })
}

pub fn config(context: &Context, cluster: &PveCluster, backends: &[IpAddr]) -> Result<Config, State> {
    let api_port =
        context.caches.cluster_of(cluster).and_then(|owner| owner.spec.cluster_network.api_server_port);
    let ports = cluster.spec.load_balancer.as_ref().map_or(&[][..], |settings| &settings.additional_ports);
    Config::new(address(cluster)?, api_port.unwrap_or(DEFAULT_API_PORT), ports, backends)
        .map_err(|error| State::invalid(error.to_string()))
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

/// One address of each control-plane machine, of the endpoint's IP family where it has one.
pub fn backends(context: &Context, cluster: &PveCluster) -> Vec<IpAddr> {
    let is_ipv4 = address(cluster).is_ok_and(|endpoint| endpoint.is_ipv4());
    let machines = in_cluster(
        &context.caches.pve_machines,
        cluster.namespace(),
        capi::cluster_name(cluster).unwrap_or_default(),
    );
    // From the record, since a move drops the status.
    let address = |machine: &PveMachine| {
        let ips = record_of(machine).ok()??.vm?.addresses().into_iter();
        ips.min_by_key(|ip: &IpAddr| ip.is_ipv4() != is_ipv4)
    };
    machines
        .iter()
        .filter(|machine| !is_deleting(&***machine) && is_backend(context, machine))
        .filter_map(|machine| address(machine))
        .collect()
}
