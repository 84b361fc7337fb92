//! `capve up --bake`: which baked template the cluster is to use, and making it.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use super::token::Access;
use crate::{
    api::units::Span,
    bake::{Baker, Plan},
    blueprint::{Baked, Blueprint, Source},
    cli::{ask::Stop, bake::follow, values},
    proxmox::Credentials,
    vm::spec::network::StaticAddress,
};

#[derive(clap::Args, Debug, Default)]
#[group(skip)]
pub(super) struct BakeFlags {
    /// Install Kubernetes once, in a VM template, and clone that; an upgrade then bakes again
    #[arg(long, help_heading = "Machines", conflicts_with = "template")]
    bake: bool,
    /// Go back to installing Kubernetes on each machine
    #[arg(long, help_heading = "Machines", conflicts_with = "bake")]
    no_bake: bool,
    /// With --addresses: a free address outside them, for the VM that is baked
    #[arg(long, help_heading = "Network", value_name = "ADDRESS", value_parser = values::address, conflicts_with = "no_bake")]
    bake_address: Option<Ipv4Addr>,
}

impl BakeFlags {
    /// Names the cluster's template. One that is in use keeps its name until something that goes into it changes, so
    /// that a newer capve, whose scripts give another name, does not replace machines unasked.
    pub fn apply_to(&self, cluster: &mut Blueprint, old: Option<&Blueprint>) -> Result<(), String> {
        let is_from_image = matches!(cluster.source, Source::Image { .. });
        if self.bake && !is_from_image {
            return Err(
                "--bake needs an image, and the cluster has a --template: give --image-url too".into()
            );
        }
        let before = cluster.baked.take();
        if self.no_bake || !is_from_image || (before.is_none() && !self.bake) {
            return self.bake_address.map_or(Ok(()), |_| Err("--bake-address is only for --bake".into()));
        }
        let (mut baked, name) = (before.unwrap_or_default(), cluster.baked_name());
        if self.bake || old.is_none_or(|old| old.baked_name() != name) {
            baked.name = name;
        }
        if old.is_some_and(|old| old.proxmox.storage != cluster.proxmox.storage) {
            baked.clone = Default::default();
        }
        baked.address = self.bake_address.map(IpAddr::from).or(baked.address);
        cluster.baked = Some(baked);
        builder_address(cluster).map(drop)
    }
}

/// What is to be baked, unless the cluster needs no template, or one that only an earlier capve could bake. For a
/// template or a storage that is new to the cluster, this also settles how machines clone it.
pub(super) async fn plan(
    cluster: &mut Blueprint,
    old: Option<&Blueprint>,
    flags: &BakeFlags,
    access: &Access,
) -> Result<Option<Plan>, Stop> {
    let name = cluster.baked_name();
    if cluster.baked.as_ref().is_none_or(|baked| baked.name != name) {
        return Ok(None);
    }
    let credentials =
        access.credentials().ok_or("--bake needs the cluster to have a token of its own".to_owned())?;
    let plan = Baker::new(credentials.clone())?.plan(cluster).await.map_err(|state| state.detail)?;
    let is_settled = old.is_some_and(|old| {
        old.proxmox.storage == cluster.proxmox.storage && old.baked.as_ref().is_some_and(|it| it.name == name)
    });
    if let Some(baked) = cluster.baked.as_mut().filter(|_| !is_settled) {
        baked.clone = plan.clone;
    }
    // Scaling in an outage must not wait for a copy to be baked in place of the lost host's.
    Ok((flags.bake || !is_settled || plan.existing.is_empty()).then_some(plan))
}

/// Bakes with the cluster's own token, and says whether machines can now be made.
pub(super) async fn carry_out(
    plan: &Plan,
    cluster: &Blueprint,
    credentials: Credentials,
) -> Result<bool, Stop> {
    let timeout = Span(follow::TIMEOUT.into()).duration()?;
    follow::bake(&Baker::new(credentials)?, cluster, plan, builder_address(cluster)?, timeout).await
}

fn builder_address(cluster: &Blueprint) -> Result<Option<StaticAddress>, String> {
    let (pool, address) = match (&cluster.network.addresses, &cluster.baked) {
        (Some(pool), Some(Baked { address: Some(address), .. })) => (pool, *address),
        (Some(_), _) => {
            return Err(
                "--bake with --addresses needs an address for the VM that is baked: give --bake-address"
                    .into(),
            );
        }
        (None, Some(Baked { address: Some(_), .. })) => {
            return Err("--bake-address is only for a cluster with --addresses: DHCP brings its own".into());
        }
        (None, _) => return Ok(None),
    };
    let mut ranges = pool.ranges.iter().filter_map(|range| values::first_and_last(range));
    if cluster.endpoint.host == address.to_string()
        || ranges.any(|(first, last)| (IpAddr::from(first)..=last.into()).contains(&address))
    {
        return Err(format!("--bake-address {address} must be outside --addresses, and not the endpoint"));
    }
    let address =
        IpNet::new(address, pool.subnet.prefix).map_err(|error| format!("--bake-address: {error}"))?;
    follow::builder_address(address, pool.subnet.gateway)
        .map(Some)
        .map_err(|why| format!("--bake-address {why}"))
}
