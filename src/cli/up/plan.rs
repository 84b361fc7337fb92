//! All that `capve up` is about to do, in words for a person to agree to. No I/O.

use std::fmt;

use super::{changes::Recipe, extras::Cni, provider::Missing};
use crate::{
    addons::Addon,
    api::{
        source::CloneMode,
        units::{MIB, show_size},
    },
    bake,
    blueprint::{Blueprint, Group, Source},
    cli::{
        access::{self, Session},
        bake::follow::hosts,
        values::file_name,
    },
};

pub(super) struct Plan {
    /// The management cluster and Proxmox, in words.
    pub places: String,
    pub missing: Missing,
    /// What is to be made in Proxmox for the cluster's token.
    pub token: Option<access::Plan>,
    pub csi: Option<CsiPlan>,
    pub bake: Option<bake::Plan>,
    /// `None` for a new cluster.
    pub old: Option<Recipe>,
    pub new: Recipe,
    /// For a cluster that exists, each setting that changes.
    pub differences: Vec<String>,
    pub addons: Vec<Addon>,
    /// Where the disks go and why, unless a person has chosen that.
    pub disk_choice: Option<String>,
}

pub(super) struct CsiPlan {
    pub session: Session,
    pub token: access::Plan,
    pub storage: String,
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cluster = &self.new.blueprint;
        let tokens = self.token.iter().chain(self.csi.as_ref().map(|csi| &csi.token));
        let addons = self.addons.iter().filter_map(|addon| match (addon.name.as_str(), &self.new.cni) {
            ("cni", Cni::Manifest(source)) => Some(format!("the CNI in {}", file_name(source))),
            ("cni-installer", named) => Some(format!("the CNI {named:?}")),
            ("services", _) => Some("addresses for LoadBalancer Services".into()),
            ("services-installer", _) => None,
            (name, _) => Some(name.into()),
        });
        let csi =
            self.csi.iter().map(|csi| format!("the Proxmox CSI plugin, with volumes on {}", csi.storage));
        let bake = self.bake.iter().filter(|bake| !bake.hosts.is_empty());
        let bake = bake.map(|bake| format!("the VM template {}, baked on {}", bake.name, hosts(&bake.hosts)));
        let (verb, settings) = if self.old.is_some() {
            ("Change", self.differences.clone())
        } else {
            ("Make", describe(cluster, self.disk_choice.clone()))
        };
        let sections = [
            ("Install with clusterctl".to_owned(), self.missing.names()),
            ("Make in Proxmox".into(), tokens.flat_map(access::Plan::describe).chain(bake).collect()),
            (format!("{verb} the cluster {}/{}", cluster.namespace, cluster.name), settings),
            ("Put into it".into(), addons.chain(csi).collect()),
        ];
        writeln!(f, "{}", self.places)?;
        for (title, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
            writeln!(f, "{title}:")?;
            lines.iter().try_for_each(|line| writeln!(f, "  - {line}"))?;
        }
        match &self.old {
            Some(old) if old.replaces_machines(&self.new) => {
                writeln!(f, "Machines that this changes are replaced, one at a time.")
            }
            Some(_) if self.differences.is_empty() => writeln!(f, "The cluster's settings stay as they are."),
            Some(_) => writeln!(
                f,
                "No machine is replaced: those that exist keep the settings that they were made with."
            ),
            None => Ok(()),
        }
    }
}

fn describe(cluster: &Blueprint, disk_choice: Option<String>) -> Vec<String> {
    let Blueprint { network, proxmox, .. } = cluster;
    let size = |group: &Group| {
        format!(
            "{} x {} cores, {} memory, {}Gi disk",
            group.count,
            group.cores,
            show_size(group.memory_mib * MIB),
            group.disk_gib
        )
    };
    let source = match &cluster.source {
        Source::Image { url, .. } if let Some(baked) = &cluster.baked => {
            let kind = if baked.clone == CloneMode::Linked { "linked" } else { "full" };
            format!("in {kind} clones of a template that is baked from {}", file_name(url))
        }
        Source::Image { url, .. } => format!("installed on {}", file_name(url)),
        Source::Template(template) => {
            let name = template
                .name
                .as_ref()
                .map(ToString::to_string)
                .or(template.vmid.map(|vmid| vmid.to_string()));
            format!("from the VM template {}", name.unwrap_or_default())
        }
    };
    let addresses = network.addresses.as_ref().map_or("DHCP, whose leases must not change".into(), |pool| {
        format!("{}/{}, gateway {}", pool.ranges.join(", "), pool.subnet.prefix, pool.subnet.gateway)
    });
    let dns: String = network.dns_servers.iter().map(|server| format!(", DNS {server}")).collect();
    let vlan = network.vlan.map(|tag| format!(", VLAN {tag}")).unwrap_or_default();
    let holder = if cluster.endpoint.load_balancer.is_some() { "an HAProxy VM" } else { "kube-vip" };
    vec![
        format!("Kubernetes {}, {source}", cluster.kubernetes_version),
        format!("control plane: {}", size(&cluster.control_plane)),
        match cluster.workers.count {
            0 => "no workers: the control plane takes the workloads".into(),
            _ => format!("workers: {}", size(&cluster.workers)),
        },
        format!("endpoint: {}, held by {holder}", cluster.endpoint.host),
        format!(
            "network: {}{vlan}; {addresses}{dns}",
            network.bridge.as_deref().unwrap_or("the VM template's bridge")
        ),
        disk_choice.unwrap_or_else(|| {
            format!("disks: {}", proxmox.storage.as_deref().unwrap_or("on a storage that capve chooses"))
        }),
        match cluster.ssh_keys.len() {
            0 => "no SSH key, so no one can log in; --ssh-key adds one".into(),
            count => format!("SSH keys for root: {count}"),
        },
    ]
}
