//! Checks Proxmox's hosts: their version, their quorum, and how a seed reaches each of them.

use std::collections::{BTreeMap, BTreeSet};

use super::{Check, Finding};
use crate::{
    api::{PveClusterSpec, State, cluster::FailureDomain, names::Name},
    proxmox::{Client, Host, Inventory, Version, privileges::quote},
};

pub fn check_version(version: Version) -> Finding {
    let name = format!("Proxmox VE {version}");
    match version.major {
        ..8 => {
            Finding::failed(Check::Version, State::invalid(format!("{name} is too old: upgrade to 8 or 9")))
        }
        10.. => Finding::warning(
            Check::Version,
            format!("{name} is newer than this release, and is taken to be like 9"),
        ),
        _ if version < Version::IMPORTS_SINCE => Finding::warning(
            Check::Version,
            format!(
                "{name} cannot import images: upgrade to {}, or use --flavor vm-template",
                Version::IMPORTS_SINCE
            ),
        ),
        _ => Finding::ok(Check::Version, name),
    }
}

pub fn check_online(inventory: &Inventory) -> Finding {
    let list = |hosts: Vec<&Host>| hosts.into_iter().map(Host::as_str).collect::<Vec<_>>().join(", ");
    let finding = match (inventory.check_quorum(), list(inventory.offline().collect())) {
        (Err(error), _) => Finding::failed(Check::Hosts, error),
        (Ok(()), offline) if !offline.is_empty() => {
            Finding::warning(Check::Hosts, format!("offline, and not checked: {offline}"))
        }
        _ => return Finding::ok(Check::Hosts, format!("online: {}", list(inventory.hosts.keys().collect()))),
    };
    finding.mended_by("pvecm status")
}

pub fn check_ha_maintenance(inventory: &Inventory) -> Option<Finding> {
    let hosts = inventory.hosts.iter().filter(|(_, row)| row.online && row.in_maintenance);
    remark_on_closed("in HA maintenance", hosts.map(|(host, _)| host.as_str()).collect())
}

/// Remarks on the hosts that the cluster has cordoned, and warns of an entry that is no host's.
pub fn check_cordons(inventory: &Inventory, cluster: &PveClusterSpec) -> impl Iterator<Item = Finding> {
    let names = cluster.maintenance.iter().map(|entry| &entry.host);
    let (known, unknown): (Vec<_>, Vec<_>) = names.partition(|name| exists(inventory, name));
    let typos = unknown.into_iter().map(|name| {
        let message = format!("maintenance names {name}, and Proxmox has no such host");
        Finding::warning(Check::Hosts, message).mended_by(format!("capve uncordon {}", quote(name.as_str())))
    });
    remark_on_closed("cordoned", known.into_iter().map(Name::as_str).collect()).into_iter().chain(typos)
}

/// Someone has meant it, so it is no warning.
fn remark_on_closed(why: &str, hosts: Vec<&str>) -> Option<Finding> {
    let message = format!("{why}, so left out for now: {}", hosts.join(", "));
    (!hosts.is_empty()).then(|| Finding::ok(Check::Hosts, message))
}

/// Fails for each failure domain that has no host: Cluster API would send machines there all the same.
pub fn check_failure_domains(inventory: &Inventory, cluster: &PveClusterSpec) -> Vec<Finding> {
    let known = Vec::from_iter(inventory.hosts.keys().map(Host::as_str));
    let is_empty = |domain: &&FailureDomain| !domain.hosts.iter().any(|name| exists(inventory, name));
    let empty = cluster.failure_domains.iter().filter(is_empty);
    let problems = empty.map(|domain| {
        format!(
            "failureDomains: {} has none of Proxmox's hosts [{}]: correct its hosts",
            domain.name,
            known.join(", ")
        )
    });
    problems.map(|problem| Finding::failed(Check::Hosts, State::invalid(problem))).collect()
}

/// Warns of each name in `lists`, each a field and its hosts, that is no host's.
pub fn check_names(inventory: &Inventory, lists: &[(String, Vec<Name>)]) -> impl Iterator<Item = Finding> {
    let typos = lists.iter().flat_map(|(field, names)| {
        let unknown = names.iter().filter(|name| !exists(inventory, name));
        unknown.map(move |name| format!("{field} include {name}, and Proxmox has no such host"))
    });
    typos.map(|message| Finding::warning(Check::Machine, message))
}

fn exists(inventory: &Inventory, name: &Name) -> bool {
    inventory.hosts.keys().any(|host| host.as_str().eq_ignore_ascii_case(name.as_str()))
}

/// One warning for each reason that some hosts have for refusing a machine.
pub fn check_refusals<'a>(
    refusals: impl Iterator<Item = (&'a Host, State)>,
) -> impl Iterator<Item = Finding> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for (host, State { detail, command, .. }) in refusals {
        by_reason.entry((detail, command)).or_default().push(host.as_str());
    }
    by_reason.into_iter().map(|((detail, command), hosts)| {
        let message = format!("it cannot be made on {}: {detail}", hosts.join(", "));
        command.into_iter().fold(Finding::warning(Check::Machine, message), Finding::mended_by)
    })
}

/// Warns if a seed would travel by root's SSH to any of the `targets`, each a host and its seed storage.
pub async fn check_seed_routes(
    client: &Client,
    inventory: &Inventory,
    targets: &BTreeSet<(Host, String)>,
) -> Option<Finding> {
    let mut by_ssh = BTreeSet::new();
    for (host, storage) in targets {
        if client.upload_route(inventory, host, storage).await.needs_ssh {
            by_ssh.insert(host.as_str());
        }
    }
    let message = format!(
        "seeds for {} travel by root's SSH between the hosts. To do without it, add each host's own URL to \
         PROXMOX_URL, or name a shared seedStorage",
        Vec::from_iter(by_ssh.iter().copied()).join(", ")
    );
    (!by_ssh.is_empty()).then(|| Finding::warning(Check::Hosts, message))
}
