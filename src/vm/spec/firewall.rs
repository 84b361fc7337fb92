//! What a VM's firewall needs so that it has its security groups, and cuts off neither the Node nor the endpoint.
//!
//! Nothing is ever taken out of a firewall. The machine's own addresses are added to a filter, and the rest is named.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{
    desired::{Desired, Node},
    network::StaticAddress,
};
use crate::{
    api::State,
    proxmox::{Firewall, FirewallChange, FirewallRule, VmConfig},
};

const KUBELET_PORT: u16 = 10250;
const ETCD_PEER_PORT: u16 = 2380;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Review {
    pub changes: Vec<FirewallChange>,
    /// What is cut off even after the changes.
    pub warnings: Vec<String>,
}

/// The NICs that go through the firewall, in a VM made from `template`: each one's place in order, and its number.
pub(crate) fn filtered_nics(desired: &Desired, template: &VmConfig) -> Vec<(usize, u32)> {
    let nics = desired.network.devices(template).into_iter().enumerate();
    nics.filter(|(_, (_, nic))| nic.get("firewall") == Some("1")).map(|(index, (n, _))| (index, n)).collect()
}

/// Proxmox takes a rule for a group that does not exist, and that rule then admits nothing.
pub(crate) fn check_groups(desired: &Desired, existing: &[String]) -> Result<(), State> {
    match desired.security_groups.iter().find(|group| !existing.contains(group)) {
        None => Ok(()),
        Some(group) => Err(State::invalid(format!(
            "firewall.securityGroups: there is no security group {group}; make it under Datacenter > Firewall, or name \
             one of [{}]",
            existing.join(", ")
        ))),
    }
}

pub(crate) fn review(
    desired: &Desired,
    config: &VmConfig,
    statics: &[StaticAddress],
    firewall: &Firewall,
) -> Review {
    let (mut review, groups) = (Review::default(), &desired.security_groups);
    let nics = filtered_nics(desired, config);
    if nics.is_empty() || (!firewall.is_enabled && groups.is_empty()) {
        return review;
    }
    let used: Vec<_> = firewall.rules.iter().filter_map(FirewallRule::group).collect();
    // A new rule goes on top, so the first group is added last.
    let missing = groups.iter().rev().filter(|group| !used.contains(group));
    review.changes.extend(missing.cloned().map(FirewallChange::AddGroup));
    for (index, nic) in nics {
        review.filter_addresses(desired, statics, firewall, index, nic);
    }
    review.changes.extend((!firewall.is_enabled).then_some(FirewallChange::Enable));
    review.check_policies(desired, firewall, groups.iter().chain(&used));
    if firewall.is_datacenter_on == Some(false) {
        let unused = "the datacenter's firewall is off, so firewall.securityGroups has no effect: turn it on under \
                      Datacenter > Firewall > Options";
        review.warnings = Vec::from_iter((!groups.is_empty()).then(|| unused.to_owned()));
    }
    review
}

impl Review {
    fn filter_addresses(
        &mut self,
        desired: &Desired,
        statics: &[StaticAddress],
        firewall: &Firewall,
        index: usize,
        nic: u32,
    ) {
        let own: Vec<_> = statics
            .iter()
            .filter(|given| given.interface == index)
            .map(|given| given.address.addr())
            .collect();
        let uses_dhcp = own.is_empty() && desired.network.uses_dhcp(index);
        if uses_dhcp && firewall.blocks_dhcp {
            self.warnings.push(format!(
                "the firewall blocks DHCP on net{nic}: turn its option dhcp on in the template"
            ));
        }
        let set = firewall.address_sets.get(&nic);
        if set.is_none() && !firewall.filters_addresses {
            return;
        }
        let entries = set.map_or(&[][..], Vec::as_slice);
        let endpoint = desired.network.endpoint.filter(|_| desired.identity.is_control_plane && index == 0);
        let is_allowed = |address: &IpAddr| {
            entries.iter().filter_map(|entry| network(entry)).any(|net| net.contains(address))
        };
        let lacking: Vec<_> =
            own.into_iter().chain(endpoint).filter(|address| !is_allowed(address)).collect();
        self.changes
            .extend((set.is_none() && !lacking.is_empty()).then_some(FirewallChange::AddAddressSet(nic)));
        self.changes.extend(lacking.into_iter().map(|address| FirewallChange::AllowAddress(nic, address)));
        // An entry that is no address is an alias, which may stand for a network.
        let is_one_address =
            |entry: &String| network(entry).is_some_and(|net| net.prefix_len() == net.max_prefix_len());
        if uses_dhcp && entries.iter().all(is_one_address) {
            self.warnings.push(format!(
                "the firewall's ipfilter drops what net{nic} sends from its DHCP address: add the subnet to the template's IP \
                 set ipfilter-net{nic}, remove that set and the option ipfilter, or use addressesFromPools"
            ));
        }
    }

    fn check_policies<'a>(
        &mut self,
        desired: &Desired,
        firewall: &Firewall,
        groups: impl Iterator<Item = &'a String>,
    ) {
        // A group that the token may not read may admit anything.
        let Some(of_groups) = groups.map(|group| firewall.groups.get(group)).collect::<Option<Vec<_>>>()
        else {
            return;
        };
        let rules: Vec<_> = firewall.rules.iter().chain(of_groups.into_iter().flatten()).collect();
        let api = (desired.network.api_port, "the API server");
        let inbound = match (desired.identity.node, desired.identity.is_control_plane) {
            (Node::Never, _) => vec![api],
            (_, true) => vec![api, (ETCD_PEER_PORT, "etcd"), (KUBELET_PORT, "the kubelet")],
            (_, false) => vec![(KUBELET_PORT, "the kubelet")],
        };
        for (direction, drops, ports) in
            [("in", firewall.drops_inbound, inbound), ("out", firewall.drops_outbound, vec![api])]
        {
            let closed = ports
                .iter()
                .filter(|(port, _)| drops && !rules.iter().any(|rule| admits(rule, direction, *port)));
            let closed: Vec<_> = closed.map(|(port, what)| format!("{what} (tcp/{port})")).collect();
            if !closed.is_empty() {
                self.warnings.push(format!(
                    "the firewall's policy_{direction} drops traffic to {}: name a security group that admits it in \
                     firewall.securityGroups, or add rules to the template",
                    closed.join(", ")
                ));
            }
        }
    }
}

fn network(entry: &str) -> Option<IpNet> {
    entry.parse().ok().or_else(|| entry.parse::<IpAddr>().ok().map(IpNet::from))
}

/// Whether `rule` lets TCP through to `port` from anywhere at all. Proxmox has no macro for Kubernetes' ports.
fn admits(rule: &FirewallRule, direction: &str, port: u16) -> bool {
    let covers = |range: &str| {
        let (first, last) = range.split_once(':').unwrap_or((range, range));
        first.trim().parse().is_ok_and(|first: u16| first <= port)
            && last.trim().parse().is_ok_and(|last: u16| port <= last)
    };
    let is_https = port == 443 && matches!(rule.service.as_deref(), Some("HTTPS" | "Web"));
    rule.kind == direction
        && rule.action == "ACCEPT"
        && (rule.service.is_none() || is_https)
        && rule.proto.as_deref().is_none_or(|proto| matches!(proto, "tcp" | "6"))
        && rule.dport.as_deref().is_none_or(|ports| ports.split(',').any(covers))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{FirewallChange::*, *};
    use crate::vm::fixtures::{at, desired, vm};

    fn accept(ports: &str) -> FirewallRule {
        let (proto, dport) = (Some("tcp".into()), Some(ports.into()));
        FirewallRule { kind: "in".into(), action: "ACCEPT".into(), enable: true, proto, dport, service: None }
    }

    fn open() -> Firewall {
        Firewall { is_enabled: true, is_datacenter_on: Some(true), ..Firewall::default() }
    }

    /// For a control-plane machine whose NIC goes through the firewall.
    fn reviewed(groups: &[&str], address: Option<&str>, firewall: Firewall) -> Review {
        let machine = json!({"firewall": {"securityGroups": groups}});
        let mut desired = desired(machine, json!({"controlPlaneEndpoint": {"host": "192.0.2.10"}}));
        desired.identity.is_control_plane = true;
        let statics = address
            .map(|address| serde_json::from_value(json!({"interface": 0, "address": address})).unwrap());
        let config = vm(at("pve1", 1001), &[("net0", "virtio,bridge=vmbr0,firewall=1")]).config;
        review(&desired, &config, statics.as_slice(), &firewall)
    }

    #[test]
    fn groups_are_added_once_and_keep_their_order() {
        let changes = reviewed(&["A", "b"], None, Firewall::default()).changes;
        assert_eq!(changes, [AddGroup("b".into()), AddGroup("a".into()), Enable]);
        let rules =
            vec![FirewallRule { kind: "group".into(), action: "a".into(), ..FirewallRule::default() }];
        assert_eq!(reviewed(&["A"], None, Firewall { rules, ..open() }), Review::default());
    }

    #[test]
    fn a_filter_gets_the_addresses_that_are_known_and_is_named_for_the_others() {
        let allow = |address: &str| AllowAddress(0, address.parse().unwrap());
        let with_set = |entry: &str| Firewall { address_sets: [(0, vec![entry.into()])].into(), ..open() };
        let mended = reviewed(&[], Some("192.0.2.21/24"), with_set("192.0.2.50"));
        assert_eq!(
            mended,
            Review { changes: vec![allow("192.0.2.21"), allow("192.0.2.10")], warnings: vec![] }
        );
        let without_set =
            reviewed(&[], Some("192.0.2.21/24"), Firewall { filters_addresses: true, ..open() });
        assert_eq!(without_set.changes, [AddAddressSet(0), allow("192.0.2.21"), allow("192.0.2.10")]);
        assert!(reviewed(&[], None, with_set("192.0.2.50")).warnings[0].contains("ipfilter-net0"));
        assert_eq!(reviewed(&[], None, with_set("192.0.2.0/24")), Review::default());
    }

    #[test]
    fn a_policy_is_named_with_the_ports_that_no_rule_opens() {
        let dropping = Firewall { drops_inbound: true, rules: vec![accept("22,6443")], ..open() };
        let warning = &reviewed(&[], None, dropping.clone()).warnings[0];
        assert!(warning.contains("to etcd (tcp/2380), the kubelet (tcp/10250):"), "{warning}");
        let groups = [("k8s".to_owned(), vec![accept("2379:2380,10250")])].into();
        assert!(reviewed(&["k8s"], None, Firewall { groups, ..dropping.clone() }).warnings.is_empty());
        assert!(reviewed(&["unread"], None, dropping.clone()).warnings.is_empty());
        assert!(
            reviewed(&[], None, Firewall { is_datacenter_on: Some(false), ..dropping }).warnings.is_empty()
        );
    }
}
