//! Checks a cluster's control-plane endpoint: it must be set, lie outside the ranges that are given to pods,
//! services and machines, and not be in use.

use std::{io::ErrorKind, net::IpAddr, time::Duration};

use ipnet::IpNet;
use tokio::{
    net::{TcpStream, lookup_host},
    time::timeout,
};

use super::{Check::Endpoint, Finding, manifest::Cluster};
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
    if let Some((what, range)) = cluster.ranges.iter().find(|(_, range)| contains(range, address.ip())) {
        let message =
            format!("{host} is inside {range} of {what}: choose another address, or change that range");
        return Finding::failed(Endpoint, State::invalid(message));
    }
    let taken = |sign: &str| {
        let mend = "unless that is this cluster or its load balancer, choose a free address";
        Finding::warning(Endpoint, format!("{address} {sign}: {mend}"))
    };
    match timeout(PATIENCE, TcpStream::connect(address)).await {
        Ok(Ok(_)) => taken("is already served"),
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => taken("is refused by some machine"),
        _ => Finding::ok(Endpoint, format!("nothing answers at {address} yet")),
    }
}

fn contains(range: &str, address: IpAddr) -> bool {
    let ip = |text: &str| text.trim().parse::<IpAddr>().ok();
    match (range.trim().parse::<IpNet>(), range.split_once('-')) {
        (Ok(network), _) => network.contains(&address),
        (_, Some((first, last))) => {
            ip(first).zip(ip(last)).is_some_and(|(first, last)| (first..=last).contains(&address))
        }
        _ => ip(range) == Some(address),
    }
}

#[cfg(test)]
mod tests {
    use super::contains;

    #[test]
    fn ranges_are_read_in_each_form_that_pools_take() {
        let address = "192.0.2.10".parse().unwrap();
        for range in ["192.0.2.0/24", "192.0.2.9 - 192.0.2.10", "192.0.2.10"] {
            assert!(contains(range, address), "{range}");
        }
        for range in ["192.0.2.0/29", "192.0.2.11-192.0.2.100", "::1-ffff::", "::/0", "a-b"] {
            assert!(!contains(range, address), "{range}");
        }
    }
}
