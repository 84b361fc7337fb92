//! The rules of a VM or of a security group. They have no names, only positions.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::ipsets::parse_network;
use super::{change_cluster, change_vm, vm_firewall};
use crate::api::request::{Request, merged, without_nulls};
use crate::api::{formats, sections};
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{State, digest_of, family};
use crate::{Settings, VmFirewall};

const FIELDS: [&str; 13] = [
    "type",
    "action",
    "enable",
    "comment",
    "source",
    "dest",
    "proto",
    "sport",
    "dport",
    "icmp-type",
    "iface",
    "macro",
    "log",
];

fn no_such_group(name: &str) -> ApiError {
    ApiError::failed(format!("no such security group '{name}'"))
}

/// The rules that the path names.
fn rules_in_path(request: &Request, state: &State) -> ApiResult<Vec<Settings>> {
    match request.get("group") {
        Some(name) => Ok(state.firewall.groups.get(name).ok_or_else(|| no_such_group(name))?.rules.clone()),
        None => Ok(vm_firewall(request, state).rules),
    }
}

/// `edit` also gets the firewall that the rules are in, if they are a VM's.
fn change(
    request: &Request,
    state: &mut State,
    edit: impl FnOnce(&mut Vec<Settings>, Option<&VmFirewall>) -> ApiResult<()>,
) -> ApiResult<Value> {
    match request.get("group") {
        Some(name) => change_cluster(request, state, |firewall| {
            edit(&mut firewall.groups.get_mut(name).ok_or_else(|| no_such_group(name))?.rules, None)
        }),
        None => change_vm(request, state, &request.receiver, |firewall| {
            let before = firewall.clone();
            edit(&mut firewall.rules, Some(&before))
        }),
    }
}

fn position(request: &Request, rules: &[Settings]) -> ApiResult<usize> {
    let position = request.number("pos").filter(|position| *position < rules.len());
    position.ok_or_else(|| ApiError::failed(format!("no rule at position {}", request.text("pos"))))
}

/// The IP versions that a rule's addresses and protocol are of.
fn ip_versions(rule: &Settings) -> BTreeSet<u8> {
    let addresses = ["source", "dest"]
        .into_iter()
        .filter_map(|key| rule.get(key))
        .flat_map(|list| list.split([',', '-']));
    let of_protocol = match rule.get("proto") {
        Some("icmp") => Some(4),
        Some("icmpv6" | "ipv6-icmp") => Some(6),
        _ => None,
    };
    addresses
        .filter_map(parse_network)
        .map(|(address, _)| if address.is_ipv4() { 4 } else { 6 })
        .chain(of_protocol)
        .collect()
}

/// A world has no aliases, and no IP sets but those of VMs.
fn check_addresses(key: &str, value: &str, vm: Option<&VmFirewall>) -> ApiResult<()> {
    let complaint = match value.strip_prefix('+').map(|set| set.rsplit('/').next().unwrap_or(set)) {
        Some(set) if vm.is_some_and(|vm| vm.ipsets.contains_key(set)) => return Ok(()),
        Some(set) => format!("no such ipset '{set}'"),
        None if value.split([',', '-']).all(|part| parse_network(part).is_some()) => return Ok(()),
        None if formats::firewall_name(value).is_ok() => format!("no such alias '{value}'"),
        None => format!("invalid format - invalid IP address: {value}\n"),
    };
    Err(ApiError::parameter(key, complaint))
}

/// The security group that a rule names need not exist.
fn check(rule: &Settings, vm: Option<&VmFirewall>) -> ApiResult<()> {
    let refuse = |key, text: String| Err(ApiError::parameter(key, text));
    let Some((kind, action)) = rule.get("type").zip(rule.get("action")) else {
        return refuse("delete", "unable to delete a required property".into());
    };
    match kind {
        "group" if vm.is_none() => {
            return refuse("type", "invalid rule type 'group' for rule_env 'group'".into());
        }
        "forward" if vm.is_some() => {
            return refuse("type", "invalid rule type 'forward' for rule_env 'vm'".into());
        }
        "group" if formats::firewall_name(action).is_err() => {
            return refuse("action", "invalid characters in security group name".into());
        }
        "in" | "out" | "forward" if !matches!(action, "ACCEPT" | "DROP" | "REJECT") => {
            return refuse("action", format!("unknown action '{action}'"));
        }
        _ => {}
    }
    match rule.get("iface") {
        Some(_) if vm.is_none() => {
            return refuse("type", "parameter -i not allowed for this rule type".into());
        }
        Some(nic) if family(nic) != "net" || nic == "net" => {
            return refuse("iface", r"value does not match the regex pattern 'net\d+'".into());
        }
        _ => {}
    }
    if let Some(key) = ["dport", "icmp-type", "sport"].iter().find(|key| rule.get(key).is_some())
        && rule.get("proto").is_none()
    {
        return refuse("proto", format!("missing property - '{key}' requires this property"));
    }
    for key in ["source", "dest"] {
        rule.get(key).map_or(Ok(()), |value| check_addresses(key, value, vm))?;
    }
    if ip_versions(rule).len() > 1 {
        fail!("detected mixed ipv4/ipv6 addresses in rule");
    }
    Ok(())
}

/// Gives `rule` the request's fields. An empty one is removed.
fn fill(request: &Request, rule: &mut Settings, vm: Option<&VmFirewall>) -> ApiResult<()> {
    sections::update(rule, request, &FIELDS).map_err(|error| ApiError::parameter("delete", error.message))?;
    rule.0.retain(|_, value| !value.is_empty());
    let is_on = rule.number("enable").is_some_and(|enable| enable > 0);
    rule.set("enable", if is_on { "1" } else { "0" });
    check(rule, vm)
}

fn row(rules: &[Settings], position: usize) -> Value {
    let rule = &rules[position];
    let version = ip_versions(rule).pop_first();
    let row = json!({"pos": position, "enable": 0, "ipversion": version, "digest": digest_of(&rules)});
    merged(without_nulls(row), sections::typed(rule, &["enable"]))
}

pub(super) fn list(request: &Request, state: &mut State) -> ApiResult<Value> {
    let rules = rules_in_path(request, state)?;
    Ok((0..rules.len()).map(|position| row(&rules, position)).collect())
}

pub(super) fn read(request: &Request, state: &mut State) -> ApiResult<Value> {
    let rules = rules_in_path(request, state)?;
    Ok(row(&rules, position(request, &rules)?))
}

/// The rule goes on top, whatever `pos` and `digest` say.
pub(super) fn create(request: &Request, state: &mut State) -> ApiResult<Value> {
    change(request, state, |rules, vm| {
        rules.insert(0, Settings::default());
        fill(request, &mut rules[0], vm)
    })
}

/// With `moveto` the rule goes above the one that is now there, and nothing else of it changes.
pub(super) fn update(request: &Request, state: &mut State) -> ApiResult<Value> {
    change(request, state, |rules, vm| {
        sections::check_digest(request, rules)?;
        let from = position(request, rules)?;
        let Some(to) = request.number::<usize>("moveto").filter(|to| *to != from) else {
            return fill(request, &mut rules[from], vm);
        };
        let rule = rules.remove(from);
        rules.insert((to - usize::from(to > from)).min(rules.len()), rule);
        Ok(())
    })
}

pub(super) fn delete(request: &Request, state: &mut State) -> ApiResult<Value> {
    change(request, state, |rules, _| {
        sections::check_digest(request, rules)?;
        rules.remove(position(request, rules)?);
        Ok(())
    })
}
