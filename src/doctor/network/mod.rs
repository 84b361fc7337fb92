//! Checks that a cluster's addresses fit together: pods, Services, the machines' subnets and the endpoint. No I/O.

mod span;
mod subnet;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use ipnet::IpNet;

use self::subnet::Subnet;
pub use self::{span::Span, subnet::Pool};
use super::{
    Check, Finding,
    manifest::{Cluster, escape},
};
use crate::api::State;

/// The size of the share of an IPv4 pod range that Kubernetes gives each Node, unless it is told otherwise.
const NODE_PREFIX: u8 = 24;

/// The range of pods or of Services, with its field.
type Range = (String, IpNet);

/// Checks `cluster`, whose `ranges` are those of its pods and Services. Leaves in `ranges` what the endpoint must
/// avoid: the pools' addresses and gateways are added, and a range that has to change anyway is taken out.
pub fn check(cluster: &mut Cluster, pools: &[Pool]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let subnets = subnets(cluster, pools, &mut findings);
    let mut own = Vec::new();
    let mut sound = Vec::<Range>::new();
    for (field, text) in &cluster.ranges {
        let Ok(network) = text.parse::<IpNet>() else {
            let text = escape(text);
            own.push(failed(format!("{field}: {text} is no network; write it like 10.244.0.0/16")));
            continue;
        };
        let range = (field.clone(), network);
        match collision(&range, &sound, &subnets, cluster) {
            Some(problem) => own.push(failed(format!("{field}: {network} {problem}: choose another range"))),
            None => {
                own.extend(narrow_pod_range(&range, cluster).or_else(|| shared_subnet(&range, &subnets)));
                sound.push(range);
            }
        }
    }
    own.extend(endpoint_off_subnet(cluster, &subnets).into_iter().chain(no_nameservers(cluster)));
    findings.extend(own.into_iter().map(|finding| finding.about(&cluster.name)));

    cluster.ranges = sound.into_iter().map(|(field, network)| (field, network.to_string())).collect();
    if cluster.spec.control_plane_endpoint_from_pool.is_none() {
        cluster.ranges.extend(subnets.iter().flat_map(taken));
    }
    findings
}

/// The subnets that are described well enough to be compared with others.
fn subnets(cluster: &Cluster, pools: &[Pool], findings: &mut Vec<Finding>) -> Vec<Subnet> {
    let mut subnets = Vec::new();
    for pool in pools {
        match Subnet::of_pool(pool) {
            Ok(subnet) => {
                findings.extend(subnet.check_room(pool.claims).map(|finding| finding.about(&pool.title)));
                subnets.push(subnet);
            }
            Err(problem) => findings.push(failed(problem).about(&pool.title)),
        }
    }
    match Subnet::of_load_balancer(&cluster.spec) {
        Ok(subnet) => subnets.extend(subnet),
        Err(state) => findings.push(Finding::failed(Check::Network, state).about(&cluster.name)),
    }
    findings.extend(subnets.iter().filter_map(|subnet| Some(subnet.check_gateway()?.about(&subnet.title))));
    subnets
}

/// What `range` takes in that machines must reach outside the cluster's own network.
fn collision(
    (_, network): &Range,
    others: &[Range],
    subnets: &[Subnet],
    cluster: &Cluster,
) -> Option<String> {
    let span = Span::from(*network);
    if let Some((field, other)) = others.iter().find(|(_, other)| span.overlaps(*other)) {
        return Some(format!("overlaps {other} of {field}"));
    }
    let is_hit = |subnet: &&Subnet| {
        let gateway = subnet.gateway.map(Span::from);
        span.covers(subnet.network)
            || subnet.addresses.iter().chain(&gateway).any(|used| span.overlaps(*used))
    };
    if let Some(Subnet { network, title, .. }) = subnets.iter().find(is_hit) {
        return Some(format!("overlaps the machines' subnet {network} of {title}"));
    }
    let mut nameservers = cluster.spec.nameservers.iter().filter_map(|ip| ip.as_str().parse::<IpAddr>().ok());
    nameservers.find(|ip| span.covers(*ip)).map(|ip| format!("hides the nameserver {ip}"))
}

/// A range inside the machines' subnet works for as long as nothing that they need has an address in it.
fn shared_subnet((field, network): &Range, subnets: &[Subnet]) -> Option<Finding> {
    let subnet = subnets.iter().find(|subnet| Span::from(*network).overlaps(subnet.network))?.network;
    let message =
        format!("{field}: {network} hides a part of the machines' subnet {subnet}: choose another range");
    Some(Finding::warning(Check::Network, message))
}

fn narrow_pod_range((field, network): &Range, cluster: &Cluster) -> Option<Finding> {
    let machines = cluster.groups.iter().map(|group| group.replicas).fold(0, u64::saturating_add);
    let shares = NODE_PREFIX.checked_sub(network.prefix_len()).map_or(0, |bits| 1 << bits);
    (field.ends_with("pods") && network.addr().is_ipv4() && shares < machines).then(|| {
        let problem = format!("{field}: {network} has a /{NODE_PREFIX} for {shares} of {machines} Nodes");
        Finding::warning(Check::Network, format!("{problem}: widen it, unless Nodes get smaller shares"))
    })
}

/// kube-vip announces the endpoint by ARP, which reaches only the machines' own subnet.
fn endpoint_off_subnet(cluster: &Cluster, subnets: &[Subnet]) -> Option<Finding> {
    let endpoint: IpAddr = cluster.spec.control_plane_endpoint.as_ref()?.host()?.parse().ok()?;
    let of_family = || subnets.iter().filter(|subnet| subnet.network.addr().is_ipv4() == endpoint.is_ipv4());
    let subnet = of_family().next()?.network;
    of_family().all(|subnet| !subnet.network.contains(&endpoint)).then(|| {
        let problem = format!("the endpoint {endpoint} is outside the machines' subnet {subnet}");
        Finding::warning(
            Check::Network,
            format!("{problem}: choose one inside, unless something routes it there"),
        )
    })
}

fn no_nameservers(cluster: &Cluster) -> Option<Finding> {
    let lacks_dns = |nic: &crate::api::network::Interface| {
        let has_dhcp = nic.dhcp4.unwrap_or(nic.addresses_from_pools.is_empty()) || nic.dhcp6 == Some(true);
        !has_dhcp && nic.nameservers.is_empty()
    };
    let mut nics = cluster.groups.iter().map(|group| &group.spec.settings.interfaces);
    let is_blind = nics.any(|nics| !nics.is_empty() && nics.iter().all(lacks_dns));
    let message = "machines with static addresses get no DNS server: set the PveCluster's nameservers";
    (is_blind && cluster.spec.nameservers.is_empty()).then(|| Finding::warning(Check::Network, message))
}

/// The addresses of `subnet` that the endpoint cannot have, each with what has it.
fn taken(subnet: &Subnet) -> Vec<(String, String)> {
    let Subnet { title, network, gateway, addresses } = subnet;
    let given = addresses.iter().map(|span| (title.clone(), span.to_string()));
    let gateway = gateway.map(|gateway| (format!("the gateway of {title}"), gateway.to_string()));
    let reserved =
        subnet::reserved(*network).map(|ip| (format!("the subnet {network} itself"), ip.to_string()));
    given.chain(gateway).chain(reserved).collect()
}

fn failed(problem: String) -> Finding {
    Finding::failed(Check::Network, State::invalid(problem))
}
