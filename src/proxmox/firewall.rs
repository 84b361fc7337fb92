//! A VM's firewall, and the datacenter's security groups.

use std::{collections::BTreeMap, net::IpAddr};

use http::Method;
use serde::{Deserialize, de::IgnoredAny};

use super::{Client, ErrorKind, Request, Result, VmRef, scalar};

const IP_FILTER: &str = "ipfilter-net";

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Firewall {
    pub is_enabled: bool,
    /// The datacenter's switch, without which nothing is filtered. `None` if the token may not read it.
    pub is_datacenter_on: Option<bool>,
    pub drops_inbound: bool,
    pub drops_outbound: bool,
    /// The option that filters the source addresses of every NIC, even one that has no set.
    pub filters_addresses: bool,
    pub blocks_dhcp: bool,
    /// The rules that are enabled.
    pub rules: Vec<FirewallRule>,
    /// The enabled rules of the security groups that are in use or wanted, if the token may read them.
    pub groups: BTreeMap<String, Vec<FirewallRule>>,
    /// The source addresses that each NIC may use, by its number: addresses, networks and aliases.
    pub address_sets: BTreeMap<u32, Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct FirewallRule {
    /// `in`, `out` or `group`.
    #[serde(rename = "type")]
    pub kind: String,
    /// `ACCEPT`, `DROP`, `REJECT`, or the group's name.
    pub action: String,
    #[serde(deserialize_with = "scalar::flag")]
    pub enable: bool,
    #[serde(deserialize_with = "scalar::text")]
    pub proto: Option<String>,
    #[serde(deserialize_with = "scalar::text")]
    pub dport: Option<String>,
    #[serde(rename = "macro")]
    pub service: Option<String>,
}

impl FirewallRule {
    /// The security group that the rule stands for. Proxmox keeps their names in lower case.
    pub fn group(&self) -> Option<String> {
        (self.kind == "group").then(|| self.action.to_ascii_lowercase())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum FirewallChange {
    Enable,
    AddGroup(String),
    AddAddressSet(u32),
    AllowAddress(u32, IpAddr),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Options {
    #[serde(deserialize_with = "scalar::flag")]
    enable: bool,
    #[serde(deserialize_with = "scalar::flag")]
    ipfilter: bool,
    #[serde(deserialize_with = "scalar::text")]
    dhcp: Option<String>,
    policy_in: Option<String>,
    policy_out: Option<String>,
}

/// A security group, an IP set, or an entry of one.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Named {
    #[serde(alias = "group", alias = "cidr")]
    name: String,
    #[serde(deserialize_with = "scalar::flag")]
    nomatch: bool,
}

fn unless_forbidden<T>(reply: Result<T>) -> Result<Option<T>> {
    match reply {
        Err(error) if error.kind == ErrorKind::Forbidden => Ok(None),
        reply => reply.map(Some),
    }
}

fn enabled(rules: Vec<FirewallRule>) -> Vec<FirewallRule> {
    rules.into_iter().filter(|rule| rule.enable).collect()
}

impl Client {
    /// The names of the security groups, in lower case. Any token may list them.
    pub(crate) async fn security_groups(&self) -> Result<Vec<String>> {
        let groups: Vec<Named> = self.call(Request::get("/cluster/firewall/groups")).await?;
        Ok(groups.into_iter().map(|group| group.name.to_ascii_lowercase()).collect())
    }

    /// The firewall of `vm`, or that of a new VM, with the rules of the `wanted` security groups. One that is off and is
    /// to get no group costs one call.
    pub(crate) async fn firewall(&self, vm: Option<&VmRef>, wanted: &[String]) -> Result<Firewall> {
        let options: Options = match vm {
            Some(vm) => self.call(Request::get("/nodes/{node}/qemu/{vmid}/firewall/options").vm(vm)).await?,
            None => Options::default(),
        };
        let mut firewall = Firewall {
            is_enabled: options.enable,
            drops_inbound: options.policy_in.is_none_or(|policy| policy != "ACCEPT"),
            drops_outbound: options.policy_out.is_some_and(|policy| policy != "ACCEPT"),
            filters_addresses: options.ipfilter,
            blocks_dhcp: options.dhcp.is_some_and(|dhcp| !scalar::is_on(&dhcp)),
            ..Firewall::default()
        };
        if !firewall.is_enabled && wanted.is_empty() {
            return Ok(firewall);
        }
        if let Some(vm) = vm {
            firewall.rules =
                enabled(self.call(Request::get("/nodes/{node}/qemu/{vmid}/firewall/rules").vm(vm)).await?);
            firewall.address_sets = self.address_sets(vm).await?;
        }
        let datacenter =
            unless_forbidden(self.call::<Options>(Request::get("/cluster/firewall/options")).await)?;
        firewall.is_datacenter_on = datacenter.map(|options| options.enable);
        // Reading a group takes the same privilege as reading the switch.
        if firewall.is_datacenter_on == Some(true) {
            let existing = self.security_groups().await?;
            let used: Vec<_> = firewall.rules.iter().filter_map(FirewallRule::group).collect();
            for name in used.iter().chain(wanted) {
                let rules = match existing.contains(name) {
                    true => self.call(Request::get("/cluster/firewall/groups/{group}").arg(name)).await?,
                    false => Vec::new(),
                };
                firewall.groups.insert(name.clone(), enabled(rules));
            }
        }
        Ok(firewall)
    }

    async fn address_sets(&self, vm: &VmRef) -> Result<BTreeMap<u32, Vec<String>>> {
        let sets: Vec<Named> =
            self.call(Request::get("/nodes/{node}/qemu/{vmid}/firewall/ipset").vm(vm)).await?;
        let mut by_nic = BTreeMap::new();
        for nic in sets.iter().filter_map(|set| set.name.strip_prefix(IP_FILTER)?.parse::<u32>().ok()) {
            let request = Request::get("/nodes/{node}/qemu/{vmid}/firewall/ipset/{name}").vm(vm);
            let entries: Vec<Named> = self.call(request.arg(format!("{IP_FILTER}{nic}"))).await?;
            by_nic.insert(
                nic,
                entries.into_iter().filter(|entry| !entry.nomatch).map(|entry| entry.name).collect(),
            );
        }
        Ok(by_nic)
    }

    pub(crate) async fn change_firewall(&self, vm: &VmRef, change: &FirewallChange) -> Result<()> {
        let request = match change {
            FirewallChange::Enable => Request::new(Method::PUT, "/nodes/{node}/qemu/{vmid}/firewall/options")
                .vm(vm)
                .param("enable", 1),
            FirewallChange::AddGroup(name) => Request::post("/nodes/{node}/qemu/{vmid}/firewall/rules")
                .vm(vm)
                .param("type", "group")
                .param("action", name)
                .param("enable", 1),
            FirewallChange::AddAddressSet(nic) => Request::post("/nodes/{node}/qemu/{vmid}/firewall/ipset")
                .vm(vm)
                .param("name", format!("{IP_FILTER}{nic}")),
            FirewallChange::AllowAddress(nic, address) => {
                Request::post("/nodes/{node}/qemu/{vmid}/firewall/ipset/{name}")
                    .vm(vm)
                    .arg(format!("{IP_FILTER}{nic}"))
                    .param("cidr", address)
            }
        };
        match self.call::<IgnoredAny>(request).await {
            // An earlier request, whose answer was lost, has made the change.
            Err(error) if error.message.contains("already exists") => Ok(()),
            reply => reply.map(drop),
        }
    }
}
