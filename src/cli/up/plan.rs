//! All that `capve up` is about to do, in words for a person to agree to. No I/O.

use std::fmt;

use super::{changes::Recipe, provider::Missing};
use crate::{
    addons::Addon,
    api::units::{MIB, show_size},
    blueprint::{Blueprint, Group, Source},
    cli::access,
};

pub(super) struct Plan {
    /// The management cluster, in words.
    pub management: String,
    pub missing: Missing,
    /// What is to be made in Proxmox for the cluster's token.
    pub token: Option<access::Plan>,
    /// The same for the CSI plugin's, and the storage for its volumes.
    pub csi: Option<(access::Plan, String)>,
    /// `None` for a new cluster.
    pub old: Option<Recipe>,
    pub new: Recipe,
    pub addons: Vec<Addon>,
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cluster = &self.new.blueprint;
        let tokens = self.token.iter().chain(self.csi.as_ref().map(|(plan, _)| plan));
        let addons = self.addons.iter().map(|addon| match addon.name.as_str() {
            "cni" => format!(
                "the CNI {}",
                self.new.cni.split('?').next().unwrap_or_default().rsplit('/').next().unwrap_or_default()
            ),
            "services" => "addresses for LoadBalancer Services".into(),
            name => name.into(),
        });
        let csi =
            self.csi.iter().map(|(_, storage)| format!("the Proxmox CSI plugin, with volumes on {storage}"));
        let (verb, settings) = match &self.old {
            None => ("Make", describe(cluster)),
            Some(old) => ("Change", old.differences(&self.new)),
        };
        let sections = [
            ("Install with clusterctl".to_owned(), self.missing.names()),
            ("Make in Proxmox".into(), tokens.flat_map(access::Plan::describe).collect()),
            (format!("{verb} the cluster {}/{}", cluster.namespace, cluster.name), settings),
            ("Put into it".into(), addons.chain(csi).collect()),
        ];
        writeln!(f, "The management cluster is {}.", self.management)?;
        for (title, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
            writeln!(f, "{title}:")?;
            lines.iter().try_for_each(|line| writeln!(f, "  - {line}"))?;
        }
        if self.old.as_ref().is_some_and(|old| replaces_machines(&old.blueprint, cluster)) {
            writeln!(f, "Machines that this changes are replaced, one at a time.")?;
        }
        Ok(())
    }
}

fn replaces_machines(old: &Blueprint, new: &Blueprint) -> bool {
    let mut scaled = old.clone();
    scaled.control_plane.count = new.control_plane.count;
    // The control plane's taint depends on whether there are workers.
    if (old.workers.count == 0) == (new.workers.count == 0) {
        scaled.workers.count = new.workers.count;
    }
    scaled != *new
}

fn describe(cluster: &Blueprint) -> Vec<String> {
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
        Source::Image { url, .. } => format!("installed on {}", url.rsplit('/').next().unwrap_or(url)),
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
        format!("disks: {}", proxmox.storage.as_deref().unwrap_or("on a storage that capve chooses")),
        match cluster.ssh_keys.len() {
            0 => "no SSH key, so no one can log in; --ssh-key adds one".into(),
            count => format!("SSH keys for root: {count}"),
        },
    ]
}
