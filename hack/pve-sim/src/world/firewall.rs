//! The firewall's config. It is kept and served, and filters nothing.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Settings;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
pub struct Firewall {
    /// The cluster's. `enable` is the main switch.
    pub options: Settings,
    pub groups: BTreeMap<String, SecurityGroup>,
    /// By VMID. As on Proxmox, no VM need have that id.
    pub vms: BTreeMap<u32, VmFirewall>,
}

impl Firewall {
    pub fn enabled(mut self) -> Self {
        self.options.set("enable", "1");
        self
    }

    pub fn group(mut self, name: &str, rules: impl IntoIterator<Item = Settings>) -> Self {
        self.groups.insert(name.into(), SecurityGroup { comment: None, rules: rules.into_iter().collect() });
        self
    }

    pub fn vm(mut self, vmid: u32, firewall: VmFirewall) -> Self {
        self.vms.insert(vmid, firewall);
        self
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
pub struct SecurityGroup {
    pub comment: Option<String>,
    pub rules: Vec<Settings>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
pub struct VmFirewall {
    pub options: Settings,
    /// From the top down. A rule is off without `enable`.
    pub rules: Vec<Settings>,
    pub ipsets: BTreeMap<String, IpSet>,
}

impl VmFirewall {
    pub fn option(mut self, key: &str, value: &str) -> Self {
        self.options.set(key, value);
        self
    }

    /// Adds a rule at the bottom.
    pub fn rule(mut self, rule: impl Into<Settings>) -> Self {
        self.rules.push(rule.into());
        self
    }

    pub fn ipset(mut self, name: &str, cidrs: &[&str]) -> Self {
        let entries = cidrs.iter().map(|cidr| ((*cidr).into(), IpSetEntry::default())).collect();
        self.ipsets.insert(name.into(), IpSet { comment: None, entries });
        self
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
pub struct IpSet {
    pub comment: Option<String>,
    /// By address or network.
    pub entries: BTreeMap<String, IpSetEntry>,
}

#[derive(Clone, Debug, Default, Deserialize, Hash, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
pub struct IpSetEntry {
    pub nomatch: bool,
    pub comment: Option<String>,
}
