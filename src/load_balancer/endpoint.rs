//! The control-plane endpoint as the load balancer holds it. The address is the cluster's, and so outlives each VM.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::Config;
use crate::{
    api::{PveClusterSpec, Reason, State, cluster::DEFAULT_API_PORT},
    capi::Allocation,
    vm::spec::network::{self, StaticAddress},
};

pub(crate) fn socket_address(cluster: &PveClusterSpec) -> Result<SocketAddr, State> {
    let endpoint = cluster.control_plane_endpoint.clone().unwrap_or_default();
    match endpoint.host().map(str::parse) {
        Some(Ok(ip)) => Ok(SocketAddr::new(ip, endpoint.port())),
        None if cluster.control_plane_endpoint_from_pool.is_some() => {
            Err(State::new(Reason::WaitingForAddress, "for the endpoint, from its pool"))
        }
        _ => Err(State::invalid(
            "loadBalancer needs an IP address to hold: set controlPlaneEndpoint.host to one, or controlPlaneEndpointFromPool",
        )),
    }
}

/// The endpoint's address, for the first NIC. What the spec leaves out is taken from `pooled`.
pub(crate) fn static_address(
    cluster: &PveClusterSpec,
    pooled: Option<Allocation>,
) -> Result<StaticAddress, State> {
    let (ip, settings) = (socket_address(cluster)?.ip(), cluster.load_balancer.clone().unwrap_or_default());
    let pooled = pooled.filter(|pooled| pooled.address.addr() == ip);
    let prefix = settings.prefix.or(pooled.map(|pooled| pooled.address.prefix_len()));
    let address = prefix.and_then(|prefix| IpNet::new(ip, prefix).ok()).ok_or_else(|| {
        State::invalid(format!(
            "loadBalancer.prefix: set it to the prefix length of the network of {ip}, such as 24"
        ))
    })?;
    let given = settings.gateway.as_ref().map(|gateway| network::address("loadBalancer.gateway", gateway));
    let gateway = given.transpose().map_err(State::invalid)?.or(pooled.and_then(|pooled| pooled.gateway));
    Ok(StaticAddress { interface: 0, address, gateway, default_route: Some(true), metric: None })
}

/// HAProxy's config for control-plane machines with these addresses. Each is reached at one address, of the
/// endpoint's IP family if it has one.
pub(crate) fn config(
    cluster: &PveClusterSpec,
    api_port: Option<u16>,
    machines: &[Vec<IpAddr>],
) -> Result<Config, State> {
    let endpoint = socket_address(cluster)?;
    let best = |ips: &Vec<IpAddr>| ips.iter().copied().min_by_key(|ip| ip.is_ipv4() != endpoint.is_ipv4());
    let backends: Vec<_> = machines.iter().filter_map(best).collect();
    let ports = cluster.load_balancer.as_ref().map_or(&[][..], |settings| &settings.additional_ports);
    Config::new(endpoint, api_port.unwrap_or(DEFAULT_API_PORT), ports, &backends)
        .map_err(|error| State::invalid(error.to_string()))
}
