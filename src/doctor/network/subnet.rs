//! The subnets that machines get static addresses in: those of in-cluster IPAM pools, and the load balancer's.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use super::{Span, failed};
use crate::{
    api::{PveClusterSpec, State},
    doctor::{Check, Finding, manifest::escape},
    load_balancer::endpoint,
};

/// How many entries of a pool's lists are read. Each exclusion is taken from each range.
const MAX_ENTRIES: usize = 2000;

/// An `InClusterIPPool` or a `GlobalInClusterIPPool`.
pub struct Pool {
    pub title: String,
    pub spec: Value,
    /// How many addresses the cluster takes from it.
    pub claims: u64,
}

pub struct Subnet {
    /// The pool or field that describes it.
    pub title: String,
    pub network: IpNet,
    pub gateway: Option<IpAddr>,
    /// The addresses that machines may be given.
    pub addresses: Vec<Span>,
}

impl Subnet {
    pub fn of_pool(Pool { title, spec, .. }: &Pool) -> Result<Self, String> {
        let mut addresses = spans(spec, "addresses")?;
        addresses.sort();
        let lowest = addresses.first().ok_or("spec.addresses is empty: list the machines' addresses")?.first;
        let prefix = spec["prefix"].as_u64().and_then(|prefix| u8::try_from(prefix).ok());
        let network = prefix.and_then(|prefix| IpNet::new(lowest, prefix).ok());
        let network = network.ok_or("spec.prefix must be the subnet's prefix length, such as 24")?.trunc();
        if let Some(outside) = addresses.iter().find(|span| !Span::from(network).covers(**span)) {
            return Err(format!(
                "spec.addresses: {outside} is not all in {network}: correct it, or spec.prefix"
            ));
        }
        let gateway =
            match &spec["gateway"] {
                Value::Null => None,
                given if given == "" => None,
                given => Some(given.as_str().and_then(|text| text.parse().ok()).ok_or(
                    "spec.gateway must be an IP address without a prefix length, such as 192.0.2.1",
                )?),
            };
        let mut holes = spans(spec, "excludedAddresses")?;
        holes.extend(gateway.map(|gateway: IpAddr| Span::from(gateway)));
        if spec["allocateReservedIPAddresses"] != true {
            holes.extend(reserved(network).map(Span::from));
        }
        // Taking each range out of those before it counts an address once, however often it is listed.
        let mut usable = Vec::<Span>::new();
        for (span, is_usable) in
            addresses.into_iter().map(|span| (span, true)).chain(holes.into_iter().map(|hole| (hole, false)))
        {
            usable = usable.into_iter().flat_map(|earlier| earlier.without(span)).collect();
            usable.extend(is_usable.then_some(span));
        }
        Ok(Self { title: title.clone(), network, gateway, addresses: usable })
    }

    /// `None` without a load balancer, or while its address is still to come from a pool.
    pub fn of_load_balancer(cluster: &PveClusterSpec) -> Result<Option<Self>, State> {
        if cluster.load_balancer.is_none() || cluster.control_plane_endpoint_from_pool.is_some() {
            return Ok(None);
        }
        endpoint::config(cluster, None, &[])?;
        let held = endpoint::static_address(cluster, None)?;
        let (network, addresses) = (held.address.trunc(), Vec::new());
        Ok(Some(Self { title: "loadBalancer".into(), network, gateway: held.gateway, addresses }))
    }

    pub fn check_gateway(&self) -> Option<Finding> {
        let (gateway, network) = (self.gateway?, self.network);
        let is_link_local = matches!(gateway, IpAddr::V6(gateway) if gateway.is_unicast_link_local());
        if gateway.is_ipv4() == network.addr().is_ipv4() && (network.contains(&gateway) || is_link_local) {
            return None;
        }
        let message =
            format!("the gateway {gateway} is outside {network}: correct the gateway or the prefix");
        // Hosting companies route public addresses in this way, and the seed makes such a gateway reachable.
        let may_be_meant = gateway.is_ipv4() == network.addr().is_ipv4()
            && (network.prefix_len() == network.max_prefix_len() || is_public(network.addr()));
        Some(match may_be_meant {
            true => {
                Finding::warning(Check::Network, format!("{message}, unless it is on the link all the same"))
            }
            false => failed(message),
        })
    }

    pub fn check_room(&self, claims: u64) -> Option<Finding> {
        let size = self.addresses.iter().map(|span| span.size()).fold(0, u128::saturating_add);
        let problem = format!("it has {size} addresses to give, and the cluster takes {claims}");
        match size.checked_sub(claims.into()) {
            None => Some(failed(format!("{problem}: widen spec.addresses"))),
            Some(0) => {
                let message = format!("{problem}: widen spec.addresses, since a rollout needs one more");
                Some(Finding::warning(Check::Network, message))
            }
            Some(_) => None,
        }
    }
}

/// The addresses of a subnet that no machine can have.
pub fn reserved(network: IpNet) -> impl Iterator<Item = IpAddr> {
    let broadcast = network.addr().is_ipv4().then(|| network.broadcast());
    let has_reserved = network.prefix_len() + 1 < network.max_prefix_len();
    [network.network()].into_iter().chain(broadcast).filter(move |_| has_reserved)
}

fn spans(spec: &Value, field: &str) -> Result<Vec<Span>, String> {
    const FORMS: &str = "a list of addresses, CIDRs or ranges, such as [192.0.2.20-192.0.2.39]";
    let span = |entry: &Value| {
        let found = entry.as_str().and_then(Span::parse);
        found.ok_or_else(|| format!("spec.{field} has {}, and must be {FORMS}", escape(&entry.to_string())))
    };
    match &spec[field] {
        Value::Null => Ok(Vec::new()),
        Value::Array(entries) => entries.iter().take(MAX_ENTRIES).map(span).collect(),
        _ => Err(format!("spec.{field} must be {FORMS}")),
    }
}

fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => !address.is_private() && !address.is_documentation(),
        IpAddr::V6(address) => !address.is_unique_local() && address.segments()[..2] != [0x2001, 0xdb8],
    }
}
