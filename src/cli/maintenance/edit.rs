//! Which clusters a command edits, and what their `spec.maintenance` becomes. No I/O.

use std::collections::BTreeSet;

use crate::{api::cluster::Maintenance, overview::Tenant};

const MAX_NAME_BYTES: usize = 128;

/// What a host is to a cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mode {
    Open,
    Cordoned,
    Drained,
}

impl Mode {
    pub fn of(list: &[Maintenance], host: &str) -> Self {
        let drains = list.iter().filter(|entry| entry.host.is(host)).map(|entry| entry.drain == Some(true));
        match drains.max() {
            None => Self::Open,
            Some(false) => Self::Cordoned,
            Some(true) => Self::Drained,
        }
    }

    /// `list` with `host` in this mode. The other entries stay, and so do the host's place and spelling.
    pub fn applied_to(self, list: &[Maintenance], host: &str) -> Vec<Maintenance> {
        let place = list.iter().position(|entry| entry.host.is(host));
        let mut new: Vec<_> = list.iter().filter(|entry| !entry.host.is(host)).cloned().collect();
        if self != Self::Open {
            let host = place.map_or_else(|| host.into(), |place| list[place].host.clone());
            let entry = Maintenance { host, drain: (self == Self::Drained).then_some(true) };
            new.insert(place.unwrap_or(new.len()), entry);
        }
        new
    }

    /// Completes "HOST ..." for a host that was in the mode `before`.
    pub fn news(self, before: Self) -> &'static str {
        match (before, self) {
            (Self::Open, Self::Open) => "was not cordoned",
            (_, Self::Open) => "is uncordoned",
            (Self::Open, Self::Cordoned) => "is cordoned",
            (Self::Cordoned, Self::Cordoned) => "was cordoned already",
            (Self::Drained, Self::Cordoned) => "stays cordoned, and its drain is stopped",
            (Self::Drained, Self::Drained) => "was being drained already",
            (_, Self::Drained) => "is being drained",
        }
    }

    /// Whether putting `host` in this mode concerns `tenant`.
    pub fn concerns(self, tenant: &Tenant, host: &str) -> bool {
        tenant.has_cordoned(host) || (self != Self::Open && tenant.uses(host))
    }
}

/// A host's name in lower case, if the PveCluster's schema would take it.
pub(super) fn host_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().to_ascii_lowercase();
    let is_name = name.len() <= MAX_NAME_BYTES
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.+-".contains(c));
    is_name.then_some(name).ok_or("must be one host's name as Proxmox shows it, such as pve2")
}

/// Keeps the clusters that `names` name, or all if there are none. The error is a name that no cluster has.
pub(super) fn narrow(mut tenants: Vec<Tenant>, names: &[String]) -> Result<Vec<Tenant>, &str> {
    if let Some(name) = names.iter().find(|name| !tenants.iter().any(|tenant| tenant.is_called(name))) {
        return Err(name);
    }
    tenants.retain(|tenant| names.is_empty() || names.iter().any(|name| tenant.is_called(name)));
    Ok(tenants)
}

/// Only Proxmox knows all its hosts, so an unknown one may be empty, or a typing mistake.
pub(super) fn warn_if_unknown(tenants: &[Tenant], host: &str) -> Option<String> {
    let known: BTreeSet<_> = tenants.iter().flat_map(Tenant::known_hosts).collect();
    (!known.contains(host)).then(|| {
        let list = if known.is_empty() { "none".into() } else { Vec::from_iter(known).join(", ") };
        format!(
            "no machine is on {host}, and no cluster names it, so check its spelling. Known hosts: {list}"
        )
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::{Mode::*, *};

    #[test]
    fn only_the_entry_of_the_host_changes() {
        let other = json!({"host": "pve3", "drain": false});
        let twice = json!([{"host": " PVE2"}, other, {"host": "pve2", "drain": true}]);
        for (list, before, mode, after) in [
            (json!([]), Open, Cordoned, json!([{"host": "pve2"}])),
            (json!([other]), Open, Drained, json!([other, {"host": "pve2", "drain": true}])),
            (json!([other]), Open, Open, json!([other])),
            (
                json!([{"host": "Pve2", "drain": false}]),
                Cordoned,
                Drained,
                json!([{"host": "Pve2", "drain": true}]),
            ),
            (twice.clone(), Drained, Cordoned, json!([{"host": " PVE2"}, other])),
            (twice, Drained, Open, json!([other])),
        ] {
            let list: Vec<Maintenance> = from_value(list).unwrap();
            assert_eq!((Mode::of(&list, "pve2"), json!(mode.applied_to(&list, "pve2"))), (before, after));
        }
    }

    #[test]
    fn a_host_is_one_name() {
        assert_eq!(host_name(" PVE-2\r\n").as_deref(), Ok("pve-2"));
        for text in ["", " ", "-a", "pve1,pve2", "pve 2", "node/pve2", "pvé", &"a".repeat(129)] {
            assert!(host_name(text).is_err(), "{text}");
        }
    }
}
