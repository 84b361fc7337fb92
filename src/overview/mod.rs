//! How clusters and their machines are doing, as a pure function of their objects and the time. No I/O.
//!
//! `capve status -o json` prints an [`Overview`], so its names are public. Every text in it has been through
//! [`one_line`], so nothing that an object holds can reach a terminal as an escape sequence.

mod host;
mod machine;
mod need;
mod notice;
mod objects;
#[cfg(test)]
pub(crate) mod tests;
mod timeline;

use jiff::Timestamp;
use serde::Serialize;

use self::objects::ClusterObjects;
pub(crate) use self::{
    host::{Resident, Tenant},
    machine::{MachineView, NodeState, Role},
    notice::Notice,
    objects::Objects,
    timeline::{Entry, entries_between},
};
use crate::api::{
    cluster::{RecentFailure, StrandedVm},
    conditions::one_line,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Overview {
    pub needs_person: bool,
    pub clusters: Vec<ClusterView>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ClusterView {
    pub namespace: String,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    pub paused: bool,
    pub deleting: bool,
    pub needs_person: bool,
    pub machines: Vec<MachineView>,
    pub notices: Vec<Notice>,
    pub recent_failures: Vec<RecentFailure>,
    pub maintenance: Vec<CordonedHost>,
    #[serde(rename = "strandedVMs")]
    pub stranded_vms: Vec<StrandedVm>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct CordonedHost {
    pub host: String,
    pub drain: bool,
}

impl Overview {
    /// All the clusters among `objects`, or those called `only`.
    pub fn of(objects: &Objects, only: Option<&str>, now: Timestamp) -> Self {
        let chosen =
            objects.by_cluster().into_iter().filter(|((_, name), _)| only.is_none_or(|only| only == name));
        let clusters: Vec<_> = chosen
            .map(|((namespace, name), objects)| ClusterView::of(&namespace, &name, &objects, now))
            .collect();
        Self { needs_person: clusters.iter().any(|cluster| cluster.needs_person), clusters }
    }
}

impl ClusterView {
    /// Whether a recent failure gives this hint, so that it need not be shown again.
    pub fn lists_hint(&self, hint: &str) -> bool {
        self.recent_failures.iter().any(|failure| failure.hint.as_deref() == Some(hint))
    }

    fn of(namespace: &str, name: &str, objects: &ClusterObjects<'_>, now: Timestamp) -> Self {
        let mut machines: Vec<_> = objects
            .machines
            .iter()
            .map(|(ours, machine)| MachineView::of(ours, *machine, objects.cluster, now))
            .collect();
        machines.sort_by(|a, b| {
            (a.role, &a.group, a.created, &a.name).cmp(&(b.role, &b.group, b.created, &b.name))
        });
        let status = objects.pve_cluster.and_then(|cluster| cluster.status.as_ref());
        let recent_failures: Vec<_> =
            status.iter().flat_map(|status| &status.recent_failures).map(RecentFailure::bounded).collect();
        let notices = notice::all(name, objects, &machines, &recent_failures, now);
        let maintenance = objects.pve_cluster.iter().flat_map(|cluster| &cluster.spec.maintenance);
        let maintenance = maintenance.map(|entry| CordonedHost {
            host: one_line(entry.host.as_str()),
            drain: entry.drain == Some(true),
        });
        Self {
            namespace: one_line(namespace),
            name: one_line(name),
            endpoint: endpoint(objects),
            paused: objects.cluster.is_some_and(|cluster| cluster.spec.paused),
            deleting: objects.is_deleting(),
            needs_person: notices.iter().any(|notice| notice.needs_person),
            machines,
            notices,
            recent_failures,
            maintenance: maintenance.collect(),
            stranded_vms: status.iter().flat_map(|status| &status.stranded_vms).map(printable).collect(),
        }
    }
}

fn printable(vm: &StrandedVm) -> StrandedVm {
    StrandedVm {
        machine: one_line(&vm.machine),
        host: one_line(&vm.host),
        id: vm.id,
        since: vm.since.clone(),
        addresses: vm.addresses.iter().map(|address| one_line(address)).collect(),
        message: one_line(&vm.message),
    }
}

fn endpoint(objects: &ClusterObjects<'_>) -> Option<String> {
    let theirs = objects.cluster.map(|cluster| &cluster.spec.control_plane_endpoint);
    let ours = objects.pve_cluster.and_then(|cluster| cluster.spec.control_plane_endpoint.as_ref());
    theirs.into_iter().chain(ours).find_map(|endpoint| {
        let (host, port) = (one_line(endpoint.host()?), endpoint.port());
        Some(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    })
}
