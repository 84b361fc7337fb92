//! High availability: the manager, Proxmox VE 8's groups and 9's rules.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ha {
    /// The host of the HA manager. Recovery takes two minutes longer if this is the host that is lost.
    pub master: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Hash, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
pub struct HaGroup {
    pub name: String,
    /// Each with its priority. The highest wins.
    pub hosts: BTreeMap<String, u32>,
    /// Its VMs run on no other host, even if none of these is left.
    pub restricted: bool,
    /// Its VMs stay where they are when a better host returns.
    pub nofailback: bool,
    pub comment: Option<String>,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
pub struct HaRule {
    pub name: String,
    pub vmids: BTreeSet<u32>,
    pub affinity: Affinity,
    pub disabled: bool,
    pub comment: Option<String>,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
pub enum Affinity {
    /// A `node-affinity` rule. Each host has a priority, and the highest wins.
    Hosts { hosts: BTreeMap<String, u32>, strict: bool },
    /// A positive `resource-affinity` rule.
    Together,
    /// A negative `resource-affinity` rule.
    Apart,
}

impl HaRule {
    pub fn new(name: &str, vmids: &[u32], affinity: Affinity) -> Self {
        Self {
            name: name.into(),
            vmids: vmids.iter().copied().collect(),
            affinity,
            disabled: false,
            comment: None,
        }
    }

    /// The hosts of a `node-affinity` rule.
    pub fn hosts(&self) -> Option<&BTreeMap<String, u32>> {
        match &self.affinity {
            Affinity::Hosts { hosts, .. } => Some(hosts),
            Affinity::Together | Affinity::Apart => None,
        }
    }
}
