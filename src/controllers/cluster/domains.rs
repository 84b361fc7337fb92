//! The failure domains, as Cluster API is told of them. No I/O.

use crate::{
    api::{
        PveClusterSpec,
        cluster::{FailureDomain, PublishedDomain},
        names::Name,
    },
    proxmox::Inventory,
};

/// A control plane puts each new machine in its emptiest domain, which is just the one that was drained or has died. So
/// a domain without a host that takes VMs is closed to it, for as long as another is open.
pub fn published(spec: &PveClusterSpec, inventory: Option<&Inventory>) -> Vec<PublishedDomain> {
    let hosts =
        || inventory.filter(|inventory| inventory.has_majority()).into_iter().flat_map(|it| &it.hosts);
    let is_closed = |name: &Name| {
        spec.maintenance.iter().any(|entry| entry.host.is(name.as_str()))
            || hosts().any(|(host, row)| name.is(host.as_str()) && (row.is_lost || row.in_maintenance))
    };
    let is_wanted = |domain: &FailureDomain| domain.control_plane.unwrap_or(true);
    let is_open = |domain: &FailureDomain| is_wanted(domain) && !domain.hosts.iter().all(is_closed);
    let is_any_open = spec.failure_domains.iter().any(is_open);
    let publish = |domain: &FailureDomain| PublishedDomain {
        name: domain.name.clone(),
        control_plane: if is_any_open { is_open(domain) } else { is_wanted(domain) },
    };
    spec.failure_domains.iter().map(publish).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::proxmox::{HostRow, Quorum};

    fn open(cordoned: &[&str], lost: &str, quorum: Quorum) -> Vec<String> {
        let spec = json!({
            "failureDomains": [{"name": "a", "hosts": ["pve1"]}, {"name": "b", "hosts": ["pve2", "pve3"]}],
            "maintenance": cordoned.iter().map(|host| json!({"host": host})).collect::<Vec<_>>(),
        });
        let hosts = [(lost.into(), HostRow { is_lost: true, ..HostRow::default() })].into();
        let domains =
            published(&from_value(spec).unwrap(), Some(&Inventory { hosts, quorum, ..Inventory::default() }));
        domains.into_iter().filter(|domain| domain.control_plane).map(|domain| domain.name).collect()
    }

    #[test]
    fn a_domain_is_closed_while_none_of_its_hosts_takes_a_vm_and_another_is_open() {
        assert_eq!(open(&["PVE1"], "pve2", Quorum::Held), ["b"]);
        assert_eq!(open(&["pve2"], "pve3", Quorum::Held), ["a"]);
        assert_eq!(open(&["pve2"], "pve3", Quorum::Lost), ["a", "b"]);
        assert_eq!(open(&["pve1", "pve2"], "pve3", Quorum::Held), ["a", "b"]);
    }
}
