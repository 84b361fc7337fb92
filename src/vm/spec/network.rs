//! A VM's NICs: in Proxmox, in the guest, and the addresses that they end up with.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::routing;
use crate::{
    api::{PveClusterSpec, machine::Settings, names::Ip, network::Interface},
    proxmox::{GuestInterface, Params, Properties, VmConfig},
    seed,
};

/// Proxmox's word for the bridge's MTU, which a VirtIO NIC passes on to the guest.
const BRIDGE_MTU: u32 = 1;
const DEFAULT_BRIDGE: &str = "vmbr0";
/// How many of a guest's addresses are kept. What a guest reports is untrusted, and a Machine holds at most 256.
const MAX_REPORTED_ADDRESSES: usize = 32;

/// A static address, from an IPAM pool or the cluster's endpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StaticAddress {
    /// The index of its NIC in `interfaces`.
    pub interface: usize,
    pub address: IpNet,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway: Option<IpAddr>,
    /// Whether the gateway gets a default route. By default the machine's first of each IP family does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default_route: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metric: Option<u32>,
}

#[derive(Clone, Debug, Default)]
pub struct Network {
    /// If this is empty, the VM keeps the template's NICs, on DHCP.
    nics: Vec<Nic>,
    vrfs: Vec<seed::Vrf>,
    nameservers: Vec<IpAddr>,
    /// The cluster's endpoint, which a guest may hold for a while without it being its own.
    pub(super) endpoint: Option<IpAddr>,
    pub(super) api_port: u16,
    /// Every NIC goes through the VM's firewall.
    is_filtered: bool,
}

#[derive(Clone, Debug, Default)]
struct Nic {
    spec: Interface,
    nameservers: Vec<IpAddr>,
    routes: Vec<seed::Route>,
    rules: Vec<seed::Rule>,
}

impl Network {
    pub fn new(settings: &Settings, cluster: &PveClusterSpec, from_image: bool) -> Result<Self, String> {
        let mut nics = settings.interfaces.iter().map(Nic::new).collect::<Result<Vec<_>, _>>()?;
        if from_image && nics.is_empty() {
            nics.push(Nic::default());
        }
        let names: Vec<_> = nics.iter().enumerate().map(|(index, nic)| nic.name(index)).collect();
        let vrfs = routing::vrfs(&settings.vrfs, &names)?;
        seed::Network::validate_names(names, &vrfs).map_err(|error| error.to_string())?;
        let endpoint =
            cluster.control_plane_endpoint.as_ref().and_then(|endpoint| endpoint.host()?.parse().ok());
        Ok(Self {
            nics,
            vrfs,
            nameservers: addresses("nameservers", &cluster.nameservers)?,
            endpoint,
            api_port: cluster.control_plane_endpoint.clone().unwrap_or_default().port(),
            is_filtered: settings
                .firewall
                .as_ref()
                .is_some_and(|firewall| !firewall.security_groups.is_empty()),
        })
    }

    /// The NICs of a VM that is made from `template`, by their numbers.
    pub(crate) fn devices(&self, template: &VmConfig) -> BTreeMap<u32, Properties> {
        let existing = template.indexed("net");
        let listed = (0..).zip(&self.nics).map(|(n, nic)| (n, nic.device(existing.get(&n)))).collect();
        let devices = if self.nics.is_empty() { existing } else { listed };
        let filtered =
            |(n, device): (u32, Properties)| (n, device.with_if("firewall", self.is_filtered.then_some(1)));
        devices.into_iter().map(filtered).collect()
    }

    /// Whether the NIC at `index` gets an address from DHCP.
    pub(super) fn uses_dhcp(&self, index: usize) -> bool {
        self.nics
            .get(index)
            .is_none_or(|nic| nic.spec.dhcp4.unwrap_or(nic.spec.addresses_from_pools.is_empty()))
    }

    /// Whether a VM made from `template` would have a NIC.
    pub fn has_nic(&self, template: &VmConfig) -> bool {
        !self.nics.is_empty() || !template.indexed("net").is_empty()
    }

    /// The `net<n>` keys to set, and those to delete.
    pub fn changes(&self, config: &VmConfig) -> (Params, Vec<String>) {
        let existing = config.indexed("net");
        let is_changed = !self.nics.is_empty() || self.is_filtered;
        let devices = self.devices(config).into_iter().filter(|_| is_changed);
        let wanted = devices.map(|(n, device)| (format!("net{n}"), device.to_string()));
        let surplus = existing.keys().filter(|n| !self.nics.is_empty() && **n as usize >= self.nics.len());
        (wanted.collect(), surplus.map(|n| format!("net{n}")).collect())
    }

    /// What the guest is told, for the NICs that the VM has.
    pub fn for_guest(&self, config: &VmConfig, statics: &[StaticAddress]) -> seed::Network {
        let inherited = Nic::default();
        let interface = |(index, mac): (usize, String)| {
            let nic = self.nics.get(index).unwrap_or(&inherited);
            let own = || statics.iter().filter(move |given| given.interface == index);
            // Each VRF has default routes of its own.
            let is_beside = |other: &&StaticAddress| self.vrf_of(other.interface) == self.vrf_of(index);
            let neighbours: Vec<_> = statics.iter().filter(is_beside).cloned().collect();
            seed::Interface {
                name: nic.name(index),
                mac,
                mtu: nic.spec.guest_mtu.or(nic.spec.mtu.filter(|mtu| *mtu != BRIDGE_MTU)),
                dhcp4: nic.spec.dhcp4.unwrap_or(own().next().is_none()),
                dhcp6: nic.spec.dhcp6.unwrap_or(false),
                addresses: own().map(|given| given.address).collect(),
                routes: own()
                    .filter_map(|given| default_route(given, &neighbours))
                    .chain(nic.routes.clone())
                    .collect(),
                rules: nic.rules.clone(),
                nameservers: if nic.nameservers.is_empty() {
                    self.nameservers.clone()
                } else {
                    nic.nameservers.clone()
                },
            }
        };
        let interfaces = macs(config).into_iter().enumerate().map(interface).collect();
        seed::Network { interfaces, vrfs: self.vrfs.clone() }
    }

    /// The table of the VRF that the NIC at `index` is in.
    fn vrf_of(&self, index: usize) -> Option<u32> {
        let name = self.nics.get(index)?.name(index);
        self.vrfs.iter().find(|vrf| vrf.interfaces.contains(&name)).map(|vrf| vrf.table)
    }

    /// The machine's own addresses among those that its guest reports: no pod's, no VIP, none link-local.
    pub fn own_addresses(&self, macs: &[String], reported: &[GuestInterface]) -> Vec<IpAddr> {
        let mut own = Vec::new();
        for interface in
            macs.iter().flat_map(|mac| reported.iter().filter(move |found| found.mac.as_ref() == Some(mac)))
        {
            let routable =
                interface.addresses.iter().filter(|(ip, _)| is_routable(ip) && Some(*ip) != self.endpoint);
            // kube-vip adds each Service's address as a /32, beside the interface's own.
            let has_subnet = routable.clone().any(|(ip, prefix)| ip.is_ipv4() && *prefix != Some(32));
            let is_vip = |ip: &IpAddr, prefix: Option<u64>| has_subnet && ip.is_ipv4() && prefix == Some(32);
            for (ip, _) in routable.filter(|(ip, prefix)| !is_vip(ip, *prefix)).take(MAX_REPORTED_ADDRESSES) {
                if own.len() < MAX_REPORTED_ADDRESSES && !own.contains(ip) {
                    own.push(*ip);
                }
            }
        }
        own
    }
}

impl Nic {
    fn new(spec: &Interface) -> Result<Self, String> {
        Ok(Self {
            spec: spec.clone(),
            nameservers: addresses("interfaces.nameservers", &spec.nameservers)?,
            routes: routing::routes("interfaces", &spec.routes)?,
            rules: routing::rules("interfaces", &spec.routing_policy, None)?,
        })
    }

    fn name(&self, index: usize) -> String {
        self.spec.name.clone().unwrap_or_else(|| format!("eth{index}"))
    }

    /// The NIC as Proxmox takes it. One that exists keeps its MAC address and its other options.
    fn device(&self, existing: Option<&Properties>) -> Properties {
        let Interface { bridge, vlan, mtu, queues, model, .. } = &self.spec;
        let existing = existing.cloned().unwrap_or_default();
        let (old_model, mac) = existing.model_and_mac().unzip();
        let model = model.as_ref().map(|model| model.as_str().to_ascii_lowercase());
        let model = model.as_deref().or(old_model).unwrap_or("virtio");
        let mut device = existing
            .clone()
            .without(old_model.unwrap_or_default())
            .with_main("model", model)
            .with_if("macaddr", mac);
        // The template's VLAN belongs to the template's bridge.
        if let Some(bridge) = bridge.as_ref().filter(|bridge| existing.get("bridge") != Some(bridge.as_str()))
        {
            device = device.without("tag").with("bridge", bridge);
        } else if existing.get("bridge").is_none() {
            device = device.with("bridge", DEFAULT_BRIDGE);
        }
        device
            .with_if("tag", *vlan)
            .with_if("mtu", mtu.filter(|_| model == "virtio"))
            .with_if("queues", *queues)
    }
}

/// The MAC addresses of a VM's NICs, in order and in lower case.
pub fn macs(config: &VmConfig) -> Vec<String> {
    config
        .indexed("net")
        .values()
        .filter_map(|nic| Some(nic.model_and_mac()?.1.to_ascii_lowercase()))
        .collect()
}

fn default_route(given: &StaticAddress, all: &[StaticAddress]) -> Option<seed::Route> {
    let via = given.gateway?;
    let rivals =
        || all.iter().filter(|other| other.gateway.is_some_and(|gateway| gateway.is_ipv4() == via.is_ipv4()));
    let first = rivals()
        .find(|other| other.default_route == Some(true))
        .or(rivals().find(|other| other.default_route.is_none()));
    let everything = IpNet::new(via, 0).ok()?.trunc();
    let route = seed::Route { to: everything, via: Some(via), metric: given.metric, table: None };
    given.default_route.unwrap_or(first == Some(given)).then_some(route)
}

fn is_routable(ip: &IpAddr) -> bool {
    let is_link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !is_link_local && !ip.is_loopback() && !ip.is_unspecified()
}

pub fn address(field: &str, ip: &Ip) -> Result<IpAddr, String> {
    ip.as_str()
        .parse()
        .map_err(|_| format!("{field}: {:?} is not an IP address, such as 192.0.2.1", ip.as_str()))
}

fn addresses(field: &str, ips: &[Ip]) -> Result<Vec<IpAddr>, String> {
    ips.iter().map(|ip| address(field, ip)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn network(interfaces: Value) -> Network {
        let cluster = from_value(json!({"controlPlaneEndpoint": {"host": "192.0.2.100"}})).unwrap();
        Network::new(&from_value(json!({"interfaces": interfaces})).unwrap(), &cluster, false).unwrap()
    }

    fn two_nics() -> VmConfig {
        [
            ("net0", "virtio=BC:24:11:00:00:01,bridge=vmbr0,firewall=1,tag=5"),
            ("net1", "e1000=BC:24:11:00:00:02,bridge=vmbr1"),
        ]
        .into_iter()
        .collect()
    }

    #[test]
    fn what_the_seed_would_refuse_is_refused_before_there_is_a_vm() {
        for (interfaces, complaint) in [
            (json!([{}, {"name": "eth0"}]), r#"interfaces[].name "eth0""#),
            (json!([{"routes": [{"to": "10.0.0.0/8", "via": "2001:db8::1"}]}]), "other IP family"),
            (json!([{"routingPolicy": [{"from": "10.0.0.0/8"}]}]), "interfaces.routingPolicy.table"),
        ] {
            let settings = from_value(json!({"interfaces": interfaces})).unwrap();
            let error = Network::new(&settings, &from_value(json!({})).unwrap(), false).unwrap_err();
            assert!(error.contains(complaint), "{error}");
        }
    }

    #[test]
    fn a_changed_nic_keeps_its_mac_and_surplus_ones_go() {
        let (set, delete) = network(json!([{"bridge": "lan", "mtu": 9000}])).changes(&two_nics());
        assert_eq!(set["net0"], "virtio,firewall=1,macaddr=BC:24:11:00:00:01,bridge=lan,mtu=9000");
        assert_eq!(delete, ["net1"]);
        assert_eq!(network(json!([])).changes(&two_nics()), Default::default());
    }

    #[test]
    fn each_ip_family_gets_one_default_route_and_static_nics_no_dhcp() {
        let statics = json!([
            {"interface": 0, "address": "192.0.2.5/24", "gateway": "192.0.2.1"},
            {"interface": 0, "address": "2001:db8::5/64", "gateway": "2001:db8::1"},
            {"interface": 1, "address": "198.51.100.5/24", "gateway": "198.51.100.1"},
        ]);
        let guest = network(json!([{}, {}]))
            .for_guest(&two_nics(), &from_value::<Vec<StaticAddress>>(statics).unwrap());
        let routes = |index: usize| {
            guest.interfaces[index].routes.iter().map(|route| route.to.to_string()).collect::<Vec<_>>()
        };
        assert_eq!(routes(0), ["0.0.0.0/0", "::/0"]);
        assert!(routes(1).is_empty() && !guest.interfaces[0].dhcp4);
    }

    #[test]
    fn the_guests_mtu_may_differ_and_the_bridges_is_not_told_to_it() {
        let network =
            network(json!([{"mtu": 1, "queues": 4}, {"model": "virtio", "mtu": 9000, "guestMtu": 8950}]));
        let (set, _) = network.changes(&two_nics());
        assert!(set["net0"].ends_with(",mtu=1,queues=4") && set["net1"].ends_with(",mtu=9000"), "{set:?}");
        let guest = network.for_guest(&two_nics(), &[]);
        assert_eq!([guest.interfaces[0].mtu, guest.interfaces[1].mtu], [None, Some(8950)]);
    }

    #[test]
    fn a_vrf_neither_takes_the_machines_default_route_nor_goes_without_one() {
        let settings =
            json!({"interfaces": [{}, {}], "vrfs": [{"name": "blue", "table": 5, "interfaces": ["eth0"]}]});
        let network = Network::new(&from_value(settings).unwrap(), &Default::default(), false).unwrap();
        let statics = json!([
            {"interface": 0, "address": "192.0.2.5/24", "gateway": "192.0.2.1"},
            {"interface": 1, "address": "198.51.100.5/24", "gateway": "198.51.100.1"},
        ]);
        let guest = network.for_guest(&two_nics(), &from_value::<Vec<StaticAddress>>(statics).unwrap());
        assert!(guest.interfaces.iter().all(|interface| interface.routes.len() == 1), "{guest:?}");
    }

    #[test]
    fn vips_and_pod_addresses_are_not_the_machines() {
        let interface = |mac: &str, addresses: &[&str]| GuestInterface {
            name: String::new(),
            mac: Some(mac.into()),
            addresses: addresses
                .iter()
                .map(|net| net.parse::<IpNet>().unwrap())
                .map(|net| (net.addr(), Some(net.prefix_len().into())))
                .collect(),
        };
        let reported = [
            interface("aa:00:00:00:00:00", &["10.244.0.1/24"]),
            interface(
                "bc:24:11:00:00:01",
                &["192.0.2.100/24", "192.0.2.5/24", "192.0.2.200/32", "fe80::1/64", "2001:db8::5/128"],
            ),
        ];
        let own = network(json!([])).own_addresses(&macs(&two_nics()), &reported);
        assert_eq!(own.iter().map(IpAddr::to_string).collect::<Vec<_>>(), ["192.0.2.5", "2001:db8::5"]);
    }
}
