//! What Proxmox has to offer a new cluster: bridges, their subnets, and storages.

use std::{collections::BTreeMap, net::Ipv4Addr};

use futures::{StreamExt, future::try_join_all, stream};
use ipnet::Ipv4Net;

use super::{
    ask::{Ask, Stop},
    values::Addresses,
};
use crate::{
    blueprint::Blueprint,
    datacenter::StorageFacts,
    doctor,
    proxmox::{self, Bridge, Client, Host, Inventory, StorageRow},
    vm::placement::storage::{Purpose, Storages, explain_choice},
};

/// How many addresses are tried for the endpoint. They are tried at once, since a free one takes seconds to stay silent.
const CANDIDATES: usize = 16;
/// Routers like the last addresses of a subnet, and DHCP servers the middle ones.
const LEFT_AT_THE_TOP: usize = 4;

/// Empty where Proxmox is not asked, as in a dry run.
#[derive(Default)]
pub(super) struct Survey {
    inventory: Inventory,
    storage_facts: StorageFacts,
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
        let bridges = try_join_all(bridges).await?.into_iter().collect();
        Ok(Self { bridges, storage_facts: StorageFacts::read(client).await?, inventory, taken })
    }

    pub fn is_empty(&self) -> bool {
        self.bridges.is_empty()
    }

    pub fn choose_bridge_and_storage(&self, cluster: &mut Blueprint, ask: Ask) -> Result<(), Stop> {
        if cluster.network.bridge.is_none() {
            let (bridges, usual) = self.bridge_names();
            cluster.network.bridge = Some(ask.choose("Bridge:", "--bridge", bridges, usual)?);
        }
        // Left unnamed, the controller chooses one for each host.
        let storages: Vec<_> = self.disk_storages().into_iter().map(|storage| storage.name).collect();
        if cluster.proxmox.storage.is_none() && !storages.is_empty() {
            cluster.proxmox.storage =
                Some(ask.choose("Storage for disks:", "--storage", storages, Some(0))?);
        }
        Ok(())
    }

    /// The bridges that every host has, and the index of the one that leads to the hosts' gateway.
    fn bridge_names(&self) -> (Vec<String>, Option<usize>) {
        let is_everywhere =
            |name: &str| self.bridges.values().all(|all| all.iter().any(|bridge| bridge.name == name));
        let first = self.bridges.values().next().into_iter().flatten();
        let common: Vec<_> = first.filter(|bridge| is_everywhere(&bridge.name)).collect();
        let usual = common.iter().position(|bridge| bridge.gateway.is_some());
        let usual = usual.or_else(|| common.iter().position(|bridge| bridge.name == "vmbr0"));
        (common.iter().map(|bridge| bridge.name.clone()).collect(), usual)
    }

    /// The storages for disks that every host has, in the order in which the controller would choose them.
    fn disk_storages(&self) -> Vec<StorageRow> {
        let Some(host) = self.bridges.keys().next() else { return Vec::new() };
        let serves = |host, name| {
            self.inventory.storage(host, name).is_some_and(|it| it.available && it.takes("images"))
        };
        let common = self.inventory.storages.iter();
        let common = common.filter(|storage| self.bridges.keys().all(|host| serves(host, &storage.name)));
        let mut rest = Inventory { storages: common.cloned().collect(), ..Inventory::default() };
        let next_best = || {
            let storages = Storages { inventory: &rest, facts: &self.storage_facts, host };
            let best = storages.choose(Purpose::Disk, None).ok()?.clone();
            rest.storages.retain(|storage| storage.name != best.name);
            Some(best)
        };
        std::iter::from_fn(next_best).collect()
    }

    /// Why the disks go on the storage `name`, if that is the one that was proposed.
    pub fn explain_disks(&self, name: &str) -> Option<String> {
        let proposed = self.disk_storages().into_iter().next().filter(|storage| storage.name == name)?;
        Some(explain_choice(&proposed, Purpose::Disk))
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

    #[test]
    fn disks_are_proposed_as_the_controller_would_choose_among_what_all_hosts_have() {
        let rows = [
            ("local-lvm", false, "images", 900, &["a", "b"][..]),
            ("nas", true, "images,backup", 9000, &["a", "b"]),
            ("ceph", true, "images", 100, &["a", "b"]),
            ("half", true, "images", 9000, &["a"]),
        ];
        let storages = rows.into_iter().flat_map(|(name, shared, content, gib, hosts)| {
            hosts.iter().map(move |host| StorageRow {
                name: name.into(),
                kind: String::new(),
                host: Host::from(*host),
                shared,
                available: true,
                content: content.split(',').map(Into::into).collect(),
                free: Some(gib << 30),
            })
        });
        let survey = Survey {
            inventory: Inventory { storages: storages.collect(), ..Inventory::default() },
            bridges: ["a", "b"].into_iter().map(|host| (Host::from(host), Vec::new())).collect(),
            ..Survey::default()
        };
        assert_eq!(
            Vec::from_iter(survey.disk_storages().into_iter().map(|it| it.name)),
            ["ceph", "nas", "local-lvm"]
        );
        assert_eq!(
            survey.explain_disks("ceph").unwrap(),
            "disks on ceph, which is shared and meant for disks"
        );
        assert_eq!(survey.explain_disks("nas"), None);
    }
}
