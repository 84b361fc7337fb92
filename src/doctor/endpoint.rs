//! Checks a cluster's control-plane endpoint: it must be set, lie outside the ranges that are given to pods,
//! services and machines, and not be in use.

use std::{
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use tokio::{
    net::{TcpStream, lookup_host},
    time::timeout,
};

use super::{Check::Endpoint, Finding, manifest::Cluster, network::Span};
use crate::api::State;

/// How long to wait for DNS or for a connection. A machine on the same network answers sooner.
const PATIENCE: Duration = Duration::from_secs(2);

pub async fn check(cluster: &Cluster) -> Finding {
    let endpoint = cluster.spec.control_plane_endpoint.clone().unwrap_or_default();
    let Some(host) = endpoint.host() else {
        return match &cluster.spec.control_plane_endpoint_from_pool {
            Some(pool) => Finding::ok(Endpoint, format!("it will come from {} {}", pool.kind, pool.name)),
            None => Finding::warning(
                Endpoint,
                "there is none: set controlPlaneEndpoint.host, unless the control plane brings its own",
            ),
        };
    };
    let resolved = timeout(PATIENCE, lookup_host((host, endpoint.port()))).await;
    let Some(address) = resolved.ok().and_then(|found| found.ok()?.next()) else {
        let message = format!("{host} is no IP address, nor a name that resolves from here");
        return Finding::warning(
            Endpoint,
            format!("{message}: correct controlPlaneEndpoint.host, or add it to DNS"),
        );
    };
    if let Some(failure) = conflict(cluster, host, address.ip()) {
        return failure;
    }
    match sign_of_life(address).await {
        Some(sign) => {
            let mend = "unless that is this cluster or its load balancer, choose a free address";
            Finding::warning(Endpoint, format!("{address} {sign}: {mend}"))
        }
        None => Finding::ok(Endpoint, format!("nothing answers at {address} yet")),
    }
}

/// The failure of an endpoint that is given as an address, as far as the objects show it. No I/O.
pub fn check_offline(cluster: &Cluster) -> Option<Finding> {
    let host = cluster.spec.control_plane_endpoint.as_ref()?.host()?;
    Some(conflict(cluster, host, host.parse().ok()?)?.about(&cluster.name))
}

/// Why `address`, which is that of `host`, cannot be the endpoint.
fn conflict(cluster: &Cluster, host: &str, address: IpAddr) -> Option<Finding> {
    let message = if address.is_unspecified() || address.is_multicast() {
        format!("no machine can have {host}: choose a free address on the machines' subnet")
    } else {
        let holds_it = |range: &str| Span::parse(range).is_some_and(|span| span.covers(address));
        let (what, range) = cluster.ranges.iter().find(|(_, range)| holds_it(range))?;
        match range.contains(['/', '-']) {
            true => {
                format!("{host} is inside {range} of {what}: choose another address, or change that range")
            }
            false => format!("{host} is taken by {what}: choose another address"),
        }
    };
    Some(Finding::failed(Endpoint, State::invalid(message)))
}

/// What shows that some machine has the address.
pub(crate) async fn sign_of_life(address: SocketAddr) -> Option<&'static str> {
    match timeout(PATIENCE, TcpStream::connect(address)).await {
        Ok(Ok(_)) => Some("is already served"),
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => Some("is refused by some machine"),
        _ => None,
    }
}
