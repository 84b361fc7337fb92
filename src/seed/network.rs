//! The guest's network, as a version 2 `network-config` or as systemd-networkd units.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::routing::{Route, Rule, Vrf, netplan_lines};
use super::yaml::{list, quote};
use super::{Error, require};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    pub interfaces: Vec<Interface>,
    pub vrfs: Vec<Vrf>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interface {
    pub name: String,
    /// In either case.
    pub mac: String,
    pub mtu: Option<u32>,
    pub dhcp4: bool,
    pub dhcp6: bool,
    pub addresses: Vec<IpNet>,
    pub routes: Vec<Route>,
    pub rules: Vec<Rule>,
    pub nameservers: Vec<IpAddr>,
}

impl Network {
    pub(super) fn validate(&self) -> Result<(), Error> {
        Self::validate_names(self.interfaces.iter().map(|interface| interface.name.clone()), &self.vrfs)?;
        let mut macs = BTreeSet::new();
        for Interface { mac, routes, .. } in &self.interfaces {
            require(
                mac.len() == 17 && mac.split(':').all(|byte| byte.len() == 2 && hex::decode(byte).is_ok()),
                "MAC address",
                mac,
                "write six pairs of hex digits with colons between",
            )?;
            require(
                macs.insert(mac.to_ascii_lowercase()),
                "MAC address",
                mac,
                "give each of the VM's NICs its own",
            )?;
            routes.iter().try_for_each(|route| route.validate("interfaces[].routes[].to"))?;
        }
        Ok(())
    }

    /// Checks the names of a machine's interfaces and VRFs, which are known before it has a VM.
    pub(crate) fn validate_names(
        interfaces: impl IntoIterator<Item = String>,
        vrfs: &[Vrf],
    ) -> Result<(), Error> {
        let mut taken = BTreeSet::new();
        let interfaces = interfaces.into_iter().map(|name| ("interfaces[].name", name));
        for (field, name) in interfaces.chain(vrfs.iter().map(|vrf| ("vrfs[].name", vrf.name.clone()))) {
            require(
                name.len() <= 15
                    && name.starts_with(|c: char| c.is_ascii_alphabetic())
                    && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
                field,
                &name,
                "use a letter and then up to 14 letters, digits, hyphens, underscores or dots",
            )?;
            require(taken.insert(name.clone()), field, &name, "give each interface its own name")?;
        }
        Ok(())
    }

    /// What cloud-init, cloudbase-init and Talos all read. Talos rules out a `network:` wrapper and
    /// `to: default`; cloud-init warns of `gateway4`.
    pub(super) fn config(&self) -> String {
        if self.interfaces.is_empty() {
            return "version: 2\nethernets: {}\n".into();
        }
        let mut config = String::from("version: 2\nethernets:\n");
        let Self { interfaces, vrfs } = self.with_vrf_routes_on_members();
        for interface in &interfaces {
            config += &format!("  {}:\n", quote(&interface.name));
            config.extend(interface.ethernet().iter().map(|line| format!("    {line}\n")));
        }
        if !vrfs.is_empty() {
            config += "vrfs:\n";
        }
        for vrf in &vrfs {
            config += &format!("  {}:\n", quote(&vrf.name));
            config.extend(vrf.netplan().iter().map(|line| format!("    {line}\n")));
        }
        config
    }

    /// The same as systemd-networkd's units, for guests without cloud-init: each one's file name and text.
    pub(super) fn networkd_units(&self) -> Vec<(String, String)> {
        let Self { interfaces, vrfs } = self.with_vrf_routes_on_members();
        let interfaces = interfaces.iter().map(|interface| {
            let vrf = vrfs.iter().find(|vrf| vrf.interfaces.contains(&interface.name));
            (format!("10-{}.network", interface.name), interface.networkd_unit(vrf))
        });
        interfaces.chain(vrfs.iter().flat_map(Vrf::networkd_units)).collect()
    }

    /// systemd-networkd sends a VRF's own route out through the VRF's device, where no gateway is. So each goes to the
    /// member on whose subnet its gateway lies, or else to the first.
    fn with_vrf_routes_on_members(&self) -> Self {
        let Self { mut interfaces, mut vrfs } = self.clone();
        for vrf in &mut vrfs {
            for route in std::mem::take(&mut vrf.routes) {
                let members = interfaces.iter_mut().filter(|it| vrf.interfaces.contains(&it.name));
                let reaches = |it: &Interface| {
                    route.via.is_some_and(|via| it.addresses.iter().any(|net| net.contains(&via)))
                };
                match members.min_by_key(|member| !reaches(member)) {
                    Some(member) => member.routes.push(route),
                    None => vrf.routes.push(route),
                }
            }
        }
        Self { interfaces, vrfs }
    }
}

impl Interface {
    fn ethernet(&self) -> Vec<String> {
        let Self { name, mac, mtu, dhcp4, dhcp6, addresses, routes: _, rules, nameservers } = self;
        let mut lines = vec![
            // cloud-init compares this with the kernel's lower-case text.
            format!("match: {{macaddress: {}}}", quote(&mac.to_ascii_lowercase())),
            format!("set-name: {}", quote(name)),
            format!("dhcp4: {dhcp4}"),
            format!("dhcp6: {dhcp6}"),
        ];
        if *dhcp4 {
            // The default comes from the machine-id, which clones often share: they would all get one lease.
            lines.push("dhcp-identifier: mac".into());
        }
        lines.extend(mtu.map(|mtu| format!("mtu: {mtu}")));
        if !addresses.is_empty() {
            lines.push(format!("addresses: {}", list(addresses)));
        }
        if !nameservers.is_empty() {
            lines.push(format!("nameservers: {{addresses: {}}}", list(nameservers)));
        }
        lines.extend(netplan_lines(&self.routes_with_gateways(), rules, |route| {
            self.gateway_is_off_subnet(route)
        }));
        lines
    }

    fn networkd_unit(&self, vrf: Option<&Vrf>) -> String {
        let Self { name: _, mac, mtu, dhcp4, dhcp6, addresses, routes, rules, nameservers } = self;
        let dhcp = match (dhcp4, dhcp6) {
            (true, true) => "yes",
            (true, false) => "ipv4",
            (false, true) => "ipv6",
            (false, false) => "no",
        };
        // `Type` leaves out bridges and VLANs that borrow the address.
        let mut unit = format!("[Match]\nMACAddress={}\nType=ether\n", mac.to_ascii_lowercase());
        unit.extend(mtu.map(|mtu| format!("\n[Link]\nMTUBytes={mtu}\n")));
        unit += &format!("\n[Network]\nDHCP={dhcp}\n");
        unit.extend(vrf.map(|vrf| format!("VRF={}\n", vrf.name)));
        unit.extend(addresses.iter().map(|address| format!("Address={address}\n")));
        unit.extend(nameservers.iter().map(|server| format!("DNS={server}\n")));
        if *dhcp4 {
            unit += "\n[DHCPv4]\nClientIdentifier=mac\n";
        }
        if *dhcp6 {
            unit += "\n[DHCPv6]\nDUIDType=link-layer\n";
        }
        unit.extend(routes.iter().map(|route| route.networkd_section(self.gateway_is_off_subnet(route))));
        unit.extend(rules.iter().map(Rule::networkd_section));
        unit
    }

    /// The routes, after one on the link to each gateway that is off the subnet. Only netplan and Talos read
    /// `on-link`, and this says the same to the others.
    pub(super) fn routes_with_gateways(&self) -> Vec<Route> {
        let mut routes: Vec<Route> = Vec::new();
        let off_subnet = self.routes.iter().filter(|route| self.gateway_is_off_subnet(route));
        for (via, table) in off_subnet.filter_map(|route| Some((route.via?, route.table))) {
            let to_gateway = Route { to: via.into(), via: None, metric: None, table };
            if !routes.contains(&to_gateway) {
                routes.push(to_gateway);
            }
        }
        routes.extend_from_slice(&self.routes);
        routes
    }

    /// The kernel refuses such a gateway, usual with a hosting company's /32 addresses, unless told that it
    /// is on the link.
    fn gateway_is_off_subnet(&self, route: &Route) -> bool {
        let Some(via) = route.via else { return false };
        let reached_otherwise = match via {
            IpAddr::V4(_) => self.dhcp4,
            IpAddr::V6(via) => self.dhcp6 || via.is_unicast_link_local(),
        };
        !reached_otherwise
            && !self.addresses.is_empty()
            && !self.addresses.iter().any(|subnet| subnet.contains(&via))
    }
}
