//! Routes, routing rules and VRFs, in the words of netplan and of systemd-networkd.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::yaml::list;
use super::{Error, require};

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// `0.0.0.0/0` or `::/0` for a default route.
    pub to: IpNet,
    /// Without one, the destination is on the link.
    pub via: Option<IpAddr>,
    pub metric: Option<u32>,
    /// Without one, the table of the device's VRF, or else the main one.
    pub table: Option<u32>,
}

/// Leads the packets that fit `from` and `to` to a routing table.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub from: Option<IpNet>,
    pub to: Option<IpNet>,
    pub table: u32,
    pub priority: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Vrf {
    pub name: String,
    pub table: u32,
    /// The names of its members.
    pub interfaces: Vec<String>,
    pub routes: Vec<Route>,
    pub rules: Vec<Rule>,
}

impl Route {
    pub(crate) fn validate(&self, field: &'static str) -> Result<(), Error> {
        require(
            self.via.is_none_or(|via| via.is_ipv4() == self.to.addr().is_ipv4()),
            field,
            &self.to.to_string(),
            "its gateway is of the other IP family; make both IPv4 or both IPv6",
        )
    }

    pub(super) fn networkd_section(&self, is_on_link: bool) -> String {
        let mut section = format!("\n[Route]\nDestination={}\n", self.to.trunc());
        section.extend(self.via.map(|via| format!("Gateway={via}\n")));
        section.extend(self.metric.map(|metric| format!("Metric={metric}\n")));
        section.extend(self.table.map(|table| format!("Table={table}\n")));
        section.extend(is_on_link.then_some("GatewayOnLink=yes\n"));
        section
    }
}

impl Rule {
    pub(super) fn networkd_section(&self) -> String {
        let mut section = format!("\n[RoutingPolicyRule]\nTable={}\n", self.table);
        section.extend(self.from.map(|from| format!("From={from}\n")));
        section.extend(self.to.map(|to| format!("To={to}\n")));
        section.extend(self.priority.map(|priority| format!("Priority={priority}\n")));
        section
    }
}

impl Vrf {
    pub(super) fn netplan(&self) -> Vec<String> {
        let mut lines =
            vec![format!("table: {}", self.table), format!("interfaces: {}", list(&self.interfaces))];
        lines.extend(netplan_lines(&self.routes, &self.rules, |_| false));
        lines
    }

    /// The device's unit and its network's: each one's file name and text.
    pub(super) fn networkd_units(&self) -> [(String, String); 2] {
        let Self { name, table, interfaces: _, routes, rules } = self;
        let device = format!("[NetDev]\nName={name}\nKind=vrf\n\n[VRF]\nTable={table}\n");
        let mut network = format!("[Match]\nName={name}\n\n[Network]\nConfigureWithoutCarrier=yes\n");
        network.extend(routes.iter().map(|route| route.networkd_section(false)));
        network.extend(rules.iter().map(Rule::networkd_section));
        [(format!("10-{name}.netdev"), device), (format!("10-{name}.network"), network)]
    }
}

/// A device's `routes` and `routing-policy`.
pub(super) fn netplan_lines(
    routes: &[Route],
    rules: &[Rule],
    is_on_link: impl Fn(&Route) -> bool,
) -> Vec<String> {
    let mut lines = Vec::from_iter((!routes.is_empty()).then(|| "routes:".to_owned()));
    for route in routes {
        // Talos refuses a route without `via`. The unspecified address means the same to every reader.
        let via = route.via.unwrap_or(match route.to {
            IpNet::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpNet::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        });
        lines.push(format!("  - to: \"{}\"", route.to.trunc()));
        lines.push(format!("    via: \"{via}\""));
        lines.extend(route.metric.map(|metric| format!("    metric: {metric}")));
        lines.extend(route.table.map(|table| format!("    table: {table}")));
        lines.extend(is_on_link(route).then(|| "    on-link: true".to_owned()));
    }
    lines.extend((!rules.is_empty()).then(|| "routing-policy:".to_owned()));
    for rule in rules {
        lines.push(format!("  - table: {}", rule.table));
        lines.extend(rule.from.map(|from| format!("    from: \"{from}\"")));
        lines.extend(rule.to.map(|to| format!("    to: \"{to}\"")));
        lines.extend(rule.priority.map(|priority| format!("    priority: {priority}")));
    }
    lines
}
