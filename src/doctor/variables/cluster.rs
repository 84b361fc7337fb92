//! The cluster that the variables describe, for a run without manifests.
//!
//! It is the default flavor's, but with a VM template or static addresses if their variables are set.

use std::str::FromStr;

use super::Variables;
use crate::{
    api::{State, source::TemplateSelector},
    blueprint::{
        Blueprint, Group, Source, StaticAddresses, Subnet,
        Variable::{self, *},
    },
    doctor::{Check, Finding, manifest::Manifest},
};

const NAME: &str = "cluster";

/// Reads values as YAML would. One that cannot be read is reported and then counts as unset.
struct Reader<'a> {
    variables: &'a Variables,
    findings: Vec<Finding>,
}

impl Variables {
    pub(in crate::doctor) fn manifest(&self) -> Manifest {
        let mut reader =
            Reader { variables: self, findings: self.problems().into_iter().map(failed).collect() };
        let blueprint = reader.blueprint();
        let Manifest { mut clusters, findings } =
            Manifest::read(&blueprint.objects()).expect("a blueprint has a PveCluster");
        // The objects were made up here, so their names would tell the user nothing.
        let anonymous =
            |finding: Finding| if finding.check == Check::Manifest { finding.about("") } else { finding };
        for cluster in &mut clusters {
            if blueprint.endpoint.host.is_empty() {
                cluster.name.clear();
            }
            for group in &mut cluster.groups {
                let is_control_plane = group.kubeadm.as_ref().is_some_and(|kubeadm| kubeadm.is_control_plane);
                group.name = if is_control_plane { "the control plane" } else { "a worker" }.into();
            }
        }
        reader.findings.extend(findings.into_iter().map(anonymous));
        Manifest { clusters, findings: reader.findings }
    }
}

impl<'a> Reader<'a> {
    fn blueprint(&mut self) -> Blueprint {
        let mut blueprint = Blueprint::new(NAME, self.text(ControlPlaneEndpointIp).unwrap_or_default());
        let Blueprint { control_plane, workers, source, proxmox, network, .. } = &mut blueprint;
        self.size(
            control_plane,
            [
                ControlPlaneMachineCount,
                ControlPlaneNumCores,
                ControlPlaneMemoryMib,
                ControlPlaneBootVolumeSize,
            ],
        );
        self.size(workers, [WorkerMachineCount, WorkerNumCores, WorkerMemoryMib, WorkerBootVolumeSize]);

        let text = |variable| self.text(variable).map(str::to_owned);
        if let Source::Image { url, checksum } = source {
            *url = text(ImageUrl).unwrap_or_else(|| url.clone());
            *checksum = text(ImageChecksum);
        }
        proxmox.region = text(ProxmoxRegion).unwrap_or_else(|| proxmox.region.clone());
        proxmox.hosts = self.list(AllowedNodes).map(Into::into).collect();
        proxmox.resource_pool = text(ProxmoxPool);
        proxmox.storage = text(ProxmoxStorage);
        proxmox.file_storage = text(ProxmoxFileStorage);
        network.bridge = text(Bridge);
        network.vlan = self.number(Vlan);
        network.pods = self.parsed(PodCidr, "a network, such as 10.244.0.0/16").unwrap_or(network.pods);
        network.services =
            self.parsed(ServiceCidr, "a network, such as 10.96.0.0/12").unwrap_or(network.services);
        network.addresses = self.static_addresses();
        if network.addresses.is_some() {
            let servers = self.list(DnsServers);
            network.dns_servers =
                servers.filter_map(|ip| self.parse(DnsServers, ip, "IP addresses")).collect();
        }
        if let Some(selector) = self.template() {
            *source = Source::Template(selector);
        }
        blueprint
    }

    fn size(&mut self, group: &mut Group, [count, cores, memory, disk]: [Variable; 4]) {
        group.count = self.number(count).unwrap_or(group.count);
        let cores: u32 = self.number(cores).or_else(|| self.number(NumCores)).unwrap_or(group.cores);
        group.cores = cores.saturating_mul(self.number(NumSockets).unwrap_or(1));
        group.memory_mib = self.number(memory).or_else(|| self.number(MemoryMib)).unwrap_or(group.memory_mib);
        group.disk_gib = self.number(disk).or_else(|| self.number(BootVolumeSize)).unwrap_or(group.disk_gib);
    }

    fn template(&mut self) -> Option<TemplateSelector> {
        let given =
            [TemplateVmid, TemplateName, TemplateTags].into_iter().find(|name| self.text(*name).is_some())?;
        self.assume("vm-template", given);
        Some(TemplateSelector {
            vmid: self.number(TemplateVmid),
            name: self.text(TemplateName).map(Into::into),
            tags: self.list(TemplateTags).map(Into::into).collect(),
            ..TemplateSelector::default()
        })
    }

    fn static_addresses(&mut self) -> Option<StaticAddresses> {
        self.text(NodeIpRanges)?;
        self.assume("static", NodeIpRanges);
        let unset =
            [IpPrefix, Gateway, DnsServers].into_iter().filter(|name| !self.variables.0.contains_key(name));
        self.findings
            .extend(unset.map(|name| failed(format!("{name} is not set, and {NodeIpRanges} needs it"))));
        let (prefix, gateway) =
            (self.number(IpPrefix), self.parsed(Gateway, "an IP address, such as 192.0.2.1"));
        let ranges = self.list(NodeIpRanges).map(Into::into).collect();
        Some(StaticAddresses { ranges, subnet: Subnet { prefix: prefix?, gateway: gateway? } })
    }

    fn assume(&mut self, flavor: &str, because: Variable) {
        let message = format!(
            "{because} is set and was checked, but the default flavor ignores it: use --flavor {flavor}"
        );
        self.findings.push(Finding::warning(Check::Variables, message));
    }

    fn text(&self, variable: Variable) -> Option<&'a str> {
        let value = self.variables.0.get(&variable).filter(|value| variable.check(value).is_ok())?;
        Some(unquote(value)).filter(|value| !value.is_empty())
    }

    fn list(&self, variable: Variable) -> impl Iterator<Item = &'a str> + use<'a> {
        let inside = self.text(variable).unwrap_or_default().trim_matches(['[', ']']);
        inside.split(',').map(unquote).filter(|item| !item.is_empty())
    }

    fn number<T: FromStr>(&mut self, variable: Variable) -> Option<T> {
        self.parsed(variable, "a smaller number")
    }

    fn parsed<T: FromStr>(&mut self, variable: Variable, wanted: &str) -> Option<T> {
        self.parse(variable, self.text(variable)?, wanted)
    }

    fn parse<T: FromStr>(&mut self, variable: Variable, text: &str, wanted: &str) -> Option<T> {
        text.parse().map_err(|_| self.findings.push(failed(format!("{variable} must be {wanted}")))).ok()
    }
}

fn unquote(text: &str) -> &str {
    text.trim().trim_matches(['"', '\''])
}

fn failed(problem: String) -> Finding {
    Finding::failed(Check::Variables, State::invalid(problem))
}
