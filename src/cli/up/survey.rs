//! What Proxmox has to offer a new cluster: bridges, their subnets, and storages.

use std::{cmp::Reverse, collections::BTreeMap, net::Ipv4Addr};

use futures::{StreamExt, future::try_join_all, stream};
use ipnet::Ipv4Net;

use super::values::Addresses;
use crate::{
    blueprint::Blueprint,
    doctor,
    proxmox::{self, Bridge, Client, Host, Inventory},
};

/// How many addresses are tried for the endpoint. They are tried at once, since a free one takes seconds to stay silent.
const CANDIDATES: usize = 16;
/// Routers like the last addresses of a subnet, and DHCP servers the middle ones.
const LEFT_AT_THE_TOP: usize = 4;

/// Empty where Proxmox is not asked, as in a dry run.
#[derive(Default)]
pub(super) struct Survey {
    inventory: Inventory,
    /// Of each host that is online.
    bridges: BTreeMap<Host, Vec<Bridge>>,
    /// The endpoints of other clusters, which may be down just now.
    taken: Vec<String>,
}

impl Survey {
    pub async fn read(client: &Client, hosts: &[String], taken: Vec<String>) -> proxmox::Result<Self> {
        let inventory = client.inventory().await?;
        let is_allowed = |host: &Host| {
            hosts.is_empty() || hosts.iter().any(|name| name.eq_ignore_ascii_case(host.as_str()))
        };
        let online = inventory.hosts.keys().filter(|host| inventory.is_online(host) && is_allowed(host));
        let bridges =
            online.map(async |host| proxmox::Result::Ok((host.clone(), client.bridges(host).await?)));
        Ok(Self { bridges: try_join_all(bridges).await?.into_iter().collect(), inventory, taken })
    }

    pub fn is_empty(&self) -> bool {
        self.bridges.is_empty()
    }

    /// The bridges that every host has, and the index of the one that leads to the hosts' gateway.
    pub fn bridge_names(&self) -> (Vec<String>, Option<usize>) {
        let is_everywhere =
            |name: &str| self.bridges.values().all(|all| all.iter().any(|bridge| bridge.name == name));
        let first = self.bridges.values().next().into_iter().flatten();
        let common: Vec<_> = first.filter(|bridge| is_everywhere(&bridge.name)).collect();
        let usual = common.iter().position(|bridge| bridge.gateway.is_some());
        let usual = usual.or_else(|| common.iter().position(|bridge| bridge.name == "vmbr0"));
        (common.iter().map(|bridge| bridge.name.clone()).collect(), usual)
    }

    /// The storages for disks that every host has. Those meant for disks come before those that also take backups,
    /// and then the roomiest.
    pub fn disk_storages(&self) -> Vec<String> {
        let serves = |host, name| {
            self.inventory.storage(host, name).is_some_and(|it| it.available && it.takes("images"))
        };
        let of_first = self
            .inventory
            .storages
            .iter()
            .filter(|storage| self.bridges.keys().next() == Some(&storage.host));
        let mut common: Vec<_> =
            of_first.filter(|storage| self.bridges.keys().all(|host| serves(host, &storage.name))).collect();
        common.sort_by_key(|storage| (storage.takes("backup"), Reverse(storage.free)));
        common.into_iter().map(|storage| storage.name.clone()).collect()
    }

    /// The hosts' own subnet and gateway on the cluster's bridge. A VLAN has others.
    pub fn subnet_of(&self, cluster: &Blueprint) -> Option<(Ipv4Net, Option<Ipv4Addr>)> {
        let is_ours = |bridge: &&Bridge| {
            cluster.network.bridge.as_ref().map_or(bridge.gateway.is_some(), |name| *name == bridge.name)
        };
        let mut bridges =
            self.bridges.values().flatten().filter(is_ours).filter(|_| cluster.network.vlan.is_none());
        bridges.find_map(|bridge| Some((bridge.address?.trunc(), bridge.gateway)))
    }

    /// An address on the cluster's subnet that nothing is known to have, and at which nothing answers.
    pub async fn free_address(&self, cluster: &Blueprint, machines: Option<Addresses>) -> Option<Ipv4Addr> {
        let probe = async |address: Ipv4Addr| {
            doctor::sign_of_life((address, 6443).into()).await.is_none().then_some(address)
        };
        let silent = stream::iter(self.candidates(cluster, machines)).map(probe).buffered(CANDIDATES);
        Box::pin(silent.filter_map(std::future::ready)).next().await
    }

    fn candidates(&self, cluster: &Blueprint, machines: Option<Addresses>) -> Vec<Ipv4Addr> {
        let subnet = machines.and_then(|range| Ipv4Net::new(range.first, range.prefix).ok());
        let subnet = subnet.or(self.subnet_of(cluster).map(|(subnet, _)| subnet));
        let is_hosts = |address| {
            self.bridges
                .values()
                .flatten()
                .any(|it| it.gateway == Some(address) || it.address.map(|net| net.addr()) == Some(address))
        };
        let is_unclaimed = |address: &Ipv4Addr| {
            !is_hosts(*address)
                && !self.taken.contains(&address.to_string())
                && machines.is_none_or(|range| !(range.first..=range.last).contains(address))
        };
        let from_the_top = subnet.iter().flat_map(|subnet| subnet.hosts().rev().skip(LEFT_AT_THE_TOP));
        from_the_top.filter(is_unclaimed).take(CANDIDATES).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_proposal_is_on_the_bridges_subnet_and_is_no_one_elses() {
        let bridges = json!([
            { "iface": "vmbr0", "type": "bridge", "cidr": "198.51.100.2/24" },
            { "iface": "vmbr1", "type": "bridge", "cidr": "192.0.2.250/24", "gateway": "192.0.2.249" },
        ]);
        let bridges = [(Host::from("pve1"), serde_json::from_value(bridges).unwrap())].into();
        let survey = Survey { bridges, taken: vec!["192.0.2.248".into()], ..Survey::default() };
        assert_eq!(survey.bridge_names(), (vec!["vmbr0".into(), "vmbr1".into()], Some(1)));

        let mut cluster = Blueprint::new("c", "");
        let first = |cluster: &Blueprint, machines| {
            survey.candidates(cluster, machines).first().map(ToString::to_string)
        };
        assert_eq!(first(&cluster, None).unwrap(), "192.0.2.247");
        let machines = super::super::values::addresses("192.0.2.240-192.0.2.247/24").ok();
        assert_eq!(first(&cluster, machines).unwrap(), "192.0.2.239");
        cluster.network.vlan = Some(20);
        assert_eq!(first(&cluster, None), None);
    }
}
