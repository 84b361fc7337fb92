//! The guest's network, as a version 2 `network-config` or as systemd-networkd units.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::yaml::{list, quote};
use super::{Error, require};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    pub interfaces: Vec<Interface>,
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
    pub nameservers: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// `0.0.0.0/0` or `::/0` for a default route.
    pub to: IpNet,
    /// Without one, the destination is on the link.
    pub via: Option<IpAddr>,
    pub metric: Option<u32>,
}

impl Route {
    pub(crate) fn validate(&self) -> Result<(), Error> {
        require(
            self.via.is_none_or(|via| via.is_ipv4() == self.to.addr().is_ipv4()),
            "interfaces[].routes[].to",
            &self.to.to_string(),
            "its gateway is of the other IP family; make both IPv4 or both IPv6",
        )
    }
}

impl Network {
    pub(super) fn validate(&self) -> Result<(), Error> {
        Self::validate_names(self.interfaces.iter().map(|interface| interface.name.clone()))?;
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
            routes.iter().try_for_each(Route::validate)?;
        }
        Ok(())
    }

    /// Checks the names of a machine's interfaces, which are known before it has a VM.
    pub(crate) fn validate_names(names: impl IntoIterator<Item = String>) -> Result<(), Error> {
        let mut taken = BTreeSet::new();
        for name in names {
            require(
                name.len() <= 15
                    && name.starts_with(|c: char| c.is_ascii_alphabetic())
                    && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
                "interfaces[].name",
                &name,
                "use a letter and then up to 14 letters, digits, hyphens, underscores or dots",
            )?;
            require(
                taken.insert(name.clone()),
                "interfaces[].name",
                &name,
                "give each interface its own name",
            )?;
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
        for interface in &self.interfaces {
            config += &format!("  {}:\n", quote(&interface.name));
            config.extend(interface.ethernet().iter().map(|line| format!("    {line}\n")));
        }
        config
    }
}

impl Interface {
    fn ethernet(&self) -> Vec<String> {
        let Self { name, mac, mtu, dhcp4, dhcp6, addresses, routes, nameservers } = self;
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
        if !routes.is_empty() {
            lines.push("routes:".into());
        }
        for route in &self.routes_with_gateways() {
            // Talos refuses a route without `via`. The unspecified address means the same to every reader.
            let via = route.via.unwrap_or(match route.to {
                IpNet::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
                IpNet::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
            });
            lines.push(format!("  - to: \"{}\"", route.to.trunc()));
            lines.push(format!("    via: \"{via}\""));
            lines.extend(route.metric.map(|metric| format!("    metric: {metric}")));
            if self.gateway_is_off_subnet(route) {
                lines.push("    on-link: true".into());
            }
        }
        lines
    }

    /// The same as a `.network` unit, for guests without cloud-init.
    pub(super) fn networkd_unit(&self) -> String {
        let Self { name: _, mac, mtu, dhcp4, dhcp6, addresses, routes, nameservers } = self;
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
        unit.extend(addresses.iter().map(|address| format!("Address={address}\n")));
        unit.extend(nameservers.iter().map(|server| format!("DNS={server}\n")));
        if *dhcp4 {
            unit += "\n[DHCPv4]\nClientIdentifier=mac\n";
        }
        if *dhcp6 {
            unit += "\n[DHCPv6]\nDUIDType=link-layer\n";
        }
        for route in routes {
            unit += &format!("\n[Route]\nDestination={}\n", route.to.trunc());
            unit.extend(route.via.map(|via| format!("Gateway={via}\n")));
            unit.extend(route.metric.map(|metric| format!("Metric={metric}\n")));
            if self.gateway_is_off_subnet(route) {
                unit += "GatewayOnLink=yes\n";
            }
        }
        unit
    }

    /// The routes, after one on the link to each gateway that is off the subnet. Only netplan and Talos read
    /// `on-link`, and this says the same to the others.
    pub(super) fn routes_with_gateways(&self) -> Vec<Route> {
        let mut routes: Vec<Route> = Vec::new();
        let off_subnet = self.routes.iter().filter(|route| self.gateway_is_off_subnet(route));
        for to in off_subnet.filter_map(|route| route.via).map(IpNet::from) {
            if routes.iter().all(|route| route.to != to) {
                routes.push(Route { to, via: None, metric: None });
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
