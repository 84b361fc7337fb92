//! One Proxmox host as the objects show it: which clusters use it, and which machines are on it.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use kube::ResourceExt;

use super::{
    Objects,
    machine::{Draining, record},
    objects::{ClusterObjects, Unreadable},
};
use crate::{
    api::{
        HOST_LABEL, PveCluster, PveMachine,
        conditions::{DrainReason, one_line},
    },
    capi::{self, Machine},
};

/// A cluster, in what concerns one host.
#[derive(Clone, Debug)]
pub(crate) struct Tenant {
    /// The Cluster's `namespace/name`.
    pub name: String,
    /// `None` if it is missing or cannot be read.
    pub pve_cluster: Option<PveCluster>,
    /// All its machines that have a host, this one or another.
    pub machines: Vec<Resident>,
}

/// A machine, and how far it has come in leaving its host.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Resident {
    /// The PveMachine's `namespace/name`.
    pub name: String,
    pub host: String,
    /// The host that it is migrating to.
    pub target: Option<String>,
    pub step: String,
    pub message: String,
    /// It stays where it is unless a person acts.
    pub is_stuck: bool,
}

impl Tenant {
    pub fn all(objects: &Objects) -> Vec<Self> {
        let tenant = |((namespace, name), objects): ((String, String), ClusterObjects<'_>)| {
            let readable =
                objects.machines.iter().filter_map(|(ours, machine)| Resident::of(ours, *machine, &objects));
            let unreadable = objects.unreadable.iter().copied().filter_map(Resident::of_unreadable);
            Self {
                name: one_line(&format!("{namespace}/{name}")),
                pve_cluster: objects.pve_cluster.cloned(),
                machines: readable.chain(unreadable).collect(),
            }
        };
        objects.by_cluster().into_iter().map(tenant).collect()
    }

    /// Whether `name` is the cluster's, with or without its namespace in front.
    pub fn is_called(&self, name: &str) -> bool {
        self.name == name || self.name.split_once('/').is_some_and(|(_, own)| own == name)
    }

    /// Whether it has a machine on `host`, or could place one there.
    pub fn uses(&self, host: &str) -> bool {
        let allows = |cluster: &PveCluster| {
            cluster.spec.hosts.is_empty() || cluster.spec.hosts.iter().any(|name| name.is(host))
        };
        self.machines.iter().any(|machine| machine.is_on(host))
            || self.pve_cluster.as_ref().is_some_and(allows)
    }

    pub fn has_cordoned(&self, host: &str) -> bool {
        self.pve_cluster.iter().flat_map(|cluster| &cluster.spec.maintenance).any(|entry| entry.host.is(host))
    }

    /// The hosts that its machines are on or that its spec allows by name, in lower case.
    pub fn known_hosts(&self) -> BTreeSet<String> {
        let named = self.pve_cluster.iter().flat_map(|cluster| {
            let domains = cluster.spec.failure_domains.iter().flat_map(|domain| &domain.hosts);
            cluster.spec.hosts.iter().chain(domains).map(|name| name.as_str())
        });
        let hosts = named.chain(self.machines.iter().map(|machine| machine.host.as_str()));
        hosts.map(|host| one_line(host).to_ascii_lowercase()).collect()
    }
}

impl Resident {
    /// A VM on its way to `host` counts, since a reboot there would hit it.
    pub fn is_on(&self, host: &str) -> bool {
        [&self.host].into_iter().chain(&self.target).any(|own| own.eq_ignore_ascii_case(host))
    }

    fn of(ours: &PveMachine, machine: Option<&Machine>, objects: &ClusterObjects<'_>) -> Option<Self> {
        let host = host_of(ours)?;
        let mut entries = objects.pve_cluster.iter().flat_map(|cluster| &cluster.spec.maintenance);
        let is_deleting = ours.metadata.deletion_timestamp.is_some()
            || machine.is_some_and(|machine| machine.metadata.deletion_timestamp.is_some());
        let own = |step: &str, message: &str, is_stuck| (step.to_owned(), message.to_owned(), is_stuck);
        let (step, message, is_stuck) = if capi::is_paused(ours, objects.cluster) {
            own("Paused", "nothing moves it while it or its cluster is paused", true)
        } else if is_deleting {
            own("Deleting", "", false)
        } else if !entries.any(|entry| entry.host.is(&host) && entry.drain == Some(true)) {
            own("NotDrained", "its PveCluster does not drain the host", true)
        } else if let Some(Draining { step, message, needs_person }) = Draining::of(ours) {
            (step, message, needs_person)
        } else {
            own(DrainReason::WaitingToLeave.into(), "waiting for capve's manager to take it up", false)
        };
        let target =
            record(ours).and_then(|record| Some(one_line(record.vm?.departure()?.target()?.as_str())));
        Some(Self { name: full_name(ours), host, target, step, message, is_stuck })
    }

    /// A machine that cannot be decoded still keeps its host from being empty.
    fn of_unreadable(Unreadable { kind, object, .. }: &Unreadable) -> Option<Self> {
        let label = object.labels().get(HOST_LABEL).map(String::as_str);
        let host = object.data["status"]["vm"]["host"].as_str().or(label).filter(|_| kind == "PveMachine")?;
        Some(Self {
            name: full_name(object),
            host: one_line(host),
            target: None,
            step: "Unreadable".into(),
            message: "this release of capve cannot read it, so upgrade".into(),
            is_stuck: true,
        })
    }
}

/// A machine that has just been placed, or whose objects were moved, has no status yet.
fn host_of(ours: &PveMachine) -> Option<String> {
    let reported = ours.status.as_ref().and_then(|status| Some(status.vm.as_ref()?.host.clone()));
    let recorded = || Some(record(ours)?.vm?.at.host.to_string());
    reported.or_else(recorded).or_else(|| ours.labels().get(HOST_LABEL).cloned()).as_deref().map(one_line)
}

fn full_name(object: &impl ResourceExt) -> String {
    one_line(&format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any()))
}
