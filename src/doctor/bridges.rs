//! Checks the bridges that a machine is attached to. Placement does not look at them, so one that is missing on any
//! host can fail a VM's start.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use ipnet::IpNet;

use super::{
    Check, Finding,
    access::Access,
    manifest::{Cluster, Group},
    network::Span,
};
use crate::{
    api::State,
    proxmox::{Bridge, Client, Host, Properties, Result, VmConfig},
    vm::Desired,
};

/// Each host's bridges, which Proxmox is asked for once.
#[derive(Default)]
pub struct Bridges(BTreeMap<Host, Vec<Bridge>>);

/// A machine's NICs on one host.
pub struct Attachment {
    host: Host,
    /// The template's. Cloning takes the right to their bridges too.
    inherited: Vec<Properties>,
    used: Vec<Properties>,
}

impl Attachment {
    pub fn new(desired: &Desired, template: &VmConfig, host: &Host) -> Self {
        let inherited: Vec<_> = template.indexed("net").into_values().collect();
        let listed: Vec<_> =
            desired.network.changes(template).0.values().map(|nic| Properties::parse(nic)).collect();
        let used = if listed.is_empty() { inherited.clone() } else { listed };
        Self { host: host.clone(), inherited, used }
    }
}

impl Bridges {
    /// Reads the bridges of the attachment's host, and notes the privileges that it takes.
    pub async fn look_up(&mut self, client: &Client, access: &mut Access<'_>, on: &Attachment) -> Result<()> {
        if let Entry::Vacant(entry) = self.0.entry(on.host.clone()) {
            entry.insert(client.bridges(&on.host).await?);
        }
        for nic in on.inherited.iter().chain(&on.used) {
            if let Some(name) = nic.get("bridge") {
                access.need_bridge(
                    name,
                    nic.get("tag"),
                    self.find(&on.host, nic).is_some_and(Bridge::is_vnet),
                );
            }
        }
        Ok(())
    }

    fn find(&self, host: &Host, nic: &Properties) -> Option<&Bridge> {
        self.0.get(host)?.iter().find(|bridge| nic.get("bridge") == Some(&bridge.name))
    }

    /// One finding for each bridge that some of the hosts lack.
    pub fn missing(&self, attachments: &[Attachment]) -> Vec<Finding> {
        let mut lacking = BTreeMap::<_, BTreeSet<_>>::new();
        for Attachment { host, used, .. } in attachments {
            let missing = used.iter().filter(|nic| self.find(host, nic).is_none());
            for name in missing.filter_map(|nic| nic.get("bridge")) {
                lacking.entry(name).or_default().insert(host);
            }
        }
        let finding = |(name, hosts): (&str, BTreeSet<&Host>)| {
            let others: BTreeSet<_> =
                hosts.iter().flat_map(|host| &self.0[*host]).map(|it| it.name.as_str()).collect();
            let verb = if hosts.len() == 1 { "has" } else { "have" };
            let or_leave_out =
                if hosts.len() < attachments.len() { ", or leave out hosts (ALLOWED_NODES)" } else { "" };
            let detail = format!(
                "interfaces: {} {verb} no bridge {name}; the token sees [{}]. Name another (BRIDGE){or_leave_out}",
                Vec::from_iter(hosts.iter().map(|host| host.as_str())).join(", "),
                Vec::from_iter(others).join(", ")
            );
            Finding::failed(Check::Machine, State::invalid(detail)).unless_lacking(&["SDN.Use"])
        };
        lacking.into_iter().map(finding).collect()
    }

    /// Fails if the range of pods or Services takes in the subnet that DHCP gives the machines their addresses in.
    /// That is taken to be the host's own, where the first NIC is untagged on a bridge that the host has an address on.
    pub fn hidden_subnet(
        &self,
        cluster: &Cluster,
        group: &Group,
        attachments: &[Attachment],
    ) -> Option<Finding> {
        let first = group.spec.settings.interfaces.first();
        if group.is_load_balancer
            || first.is_some_and(|nic| !nic.dhcp4.unwrap_or(nic.addresses_from_pools.is_empty()))
        {
            return None;
        }
        let endpoint =
            cluster.spec.control_plane_endpoint.as_ref().and_then(|endpoint| Span::parse(endpoint.host()?));
        attachments.iter().find_map(|Attachment { host, used, .. }| {
            let bridge = self.find(host, used.first().filter(|nic| nic.get("tag").is_none())?)?;
            let subnet = IpNet::from(bridge.address?).trunc();
            // A range that holds the endpoint too is reported by the endpoint's check.
            let hides =
                |range: Span| range.covers(subnet) && endpoint.is_none_or(|endpoint| !range.covers(endpoint));
            let mut ranges = cluster.ranges.iter().filter(|(field, _)| field.starts_with("clusterNetwork"));
            let (field, range) = ranges.find(|(_, range)| Span::parse(range).is_some_and(hides))?;
            let detail = format!(
                "{field}: {range} overlaps the subnet {subnet} of {}: choose another range",
                bridge.name
            );
            Some(Finding::failed(Check::Network, State::invalid(detail)))
        })
    }
}
