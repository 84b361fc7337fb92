//! HA rules, which hold VMs to hosts, together or apart on Proxmox VE 9.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{change, check_deletions, comment_after, flag_after, hosts_of, print_hosts};
use crate::api::formats::ensure;
use crate::api::params::MISSING;
use crate::api::request::{Request, merged, without_nulls};
use crate::api::sections;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{State, digest_of};
use crate::{Affinity, HaRule};

pub(super) const OF_HOSTS: &str = "node-affinity";
pub(super) const OF_RESOURCES: &str = "resource-affinity";

fn vmid_of(sid: &str) -> Option<u32> {
    sid.strip_prefix("vm:").or(sid.strip_prefix("ct:"))?.parse().ok()
}

pub(super) fn resource_list(text: &str) -> Result<(), String> {
    let mut sids = text.split([',', ';', ' ']).filter(|sid| !sid.is_empty());
    ensure(sids.all(|sid| vmid_of(sid).is_some()), "value does not look like a valid ha resource id")
}

fn kind(rule: &HaRule) -> &'static str {
    if rule.hosts().is_some() { OF_HOSTS } else { OF_RESOURCES }
}

fn rows(state: &State) -> impl Iterator<Item = (&HaRule, Value)> {
    let (complaints, digest) = (state.complaints_about(&state.ha_rules), digest_of(&state.ha_rules));
    state.ha_rules.iter().zip(1..).map(move |(rule, order)| {
        let own = match &rule.affinity {
            Affinity::Hosts { hosts, strict } => {
                json!({"nodes": print_hosts(hosts), "strict": strict.then_some(1)})
            }
            Affinity::Together => json!({"affinity": "positive"}),
            Affinity::Apart => json!({"affinity": "negative"}),
        };
        let common = json!({
            "rule": rule.name,
            "type": kind(rule),
            "order": order,
            "resources": Vec::from_iter(rule.vmids.iter().map(|vmid| state.sid(*vmid))).join(","),
            "disable": rule.disabled.then_some(1),
            "comment": rule.comment,
            "errors": complaints.get(&*rule.name).map(|texts| json!({"resources": texts})),
            "digest": digest,
        });
        (rule, without_nulls(merged(common, own)))
    })
}

pub(super) fn list(request: &Request, state: &mut State) -> ApiResult<Value> {
    let is_wanted = |rule: &HaRule| {
        request.get("type").is_none_or(|wanted| wanted == kind(rule))
            && request
                .get("resource")
                .is_none_or(|sid| vmid_of(sid).is_some_and(|vmid| rule.vmids.contains(&vmid)))
    };
    Ok(rows(state).filter(|(rule, _)| is_wanted(rule)).map(|(_, row)| row).collect())
}

pub(super) fn read(request: &Request, state: &mut State) -> ApiResult<Value> {
    let name = request.text("rule");
    let row = rows(state).find(|(rule, _)| rule.name == name).map(|(_, row)| row);
    row.ok_or_else(|| ApiError::failed(format!("no such ha rule '{name}'")))
}

fn check_served(state: &State, verb: &str) -> ApiResult<()> {
    if !state.has_ha_rules() {
        fail!("cannot {verb} ha rule: ha groups have not been migrated yet");
    }
    Ok(())
}

/// The VMs in the request's `resources`, if it has that.
fn resources_of(request: &Request, state: &State) -> ApiResult<Option<BTreeSet<u32>>> {
    let vmids = BTreeSet::from_iter(request.list("resources").filter_map(vmid_of));
    if vmids.is_empty() && request.get("resources").is_some() {
        fail!("no resources were specified");
    }
    let unmanaged = vmids.iter().filter(|vmid| !state.vm(**vmid).is_ok_and(|vm| vm.ha.is_some()));
    let unmanaged = Vec::from_iter(unmanaged.map(|vmid| state.sid(*vmid)));
    if !unmanaged.is_empty() {
        fail!("cannot use unmanaged resource(s) {}.", unmanaged.join(", "));
    }
    Ok(request.get("resources").map(|_| vmids))
}

fn check_hosts(request: &Request, state: &State) -> ApiResult<()> {
    let Some(hosts) = hosts_of(request) else { return Ok(()) };
    if hosts.is_empty() {
        fail!("no nodes were specified");
    }
    let unknown = Vec::from_iter(hosts.into_keys().filter(|host| state.host(host).is_err()));
    if !unknown.is_empty() {
        fail!("cannot use non-existent node(s) {}.", unknown.join(", "));
    }
    Ok(())
}

/// Stores `old` with what the request changes, unless that rule would be invalid.
fn store(request: &Request, state: &mut State, old: HaRule) -> ApiResult<()> {
    let vmids = resources_of(request, state)?.unwrap_or(old.vmids);
    check_hosts(request, state)?;
    let affinity = match (old.affinity, request.get("affinity")) {
        (Affinity::Hosts { hosts, strict }, _) => Affinity::Hosts {
            hosts: hosts_of(request).unwrap_or(hosts),
            strict: flag_after(request, "strict", strict),
        },
        (affinity, None) => affinity,
        (_, Some("positive")) => Affinity::Together,
        (_, Some(_)) => Affinity::Apart,
    };
    // Proxmox drops `disable=0`, so only deleting the key enables a rule again.
    let disabled =
        request.flag("disable") || old.disabled && request.list("delete").all(|key| key != "disable");
    let rule =
        HaRule { name: old.name, vmids, affinity, disabled, comment: comment_after(request, old.comment) };
    let (name, mut rules) = (request.text("rule"), state.ha_rules.clone());
    match rules.iter_mut().find(|other| other.name == name) {
        Some(other) => *other = rule,
        None => rules.push(rule),
    }
    if let Some(texts) = state.complaints_about(&rules).get(name) {
        fail!("400 Rule '{name}' is invalid.\nresources: {}", texts.join(", "));
    }
    state.ha_rules = rules;
    Ok(())
}

pub(super) async fn create(request: Request) -> ApiResult<Value> {
    let (needed, blank) = match request.text("type") {
        OF_HOSTS => ("nodes", Affinity::Hosts { hosts: [].into(), strict: false }),
        _ => ("affinity", Affinity::Apart),
    };
    request.get(needed).ok_or_else(|| ApiError::parameter(needed, MISSING))?;
    request.sim.state().check_quorum(&request.receiver)?;
    check_served(&request.sim.state(), "create")?;
    change(&request, "create ha rule", |state| {
        let name = request.text("rule");
        if state.ha_rules.iter().any(|rule| rule.name == name) {
            fail!("HA rule '{name}' already defined");
        }
        store(&request, state, HaRule::new(name, &[], blank))
    })
}

pub(super) async fn update(request: Request) -> ApiResult<Value> {
    check_served(&request.sim.state(), "update")?;
    change(&request, "update HA rules", |state| {
        sections::check_digest(&request, &state.ha_rules)?;
        let name = request.text("rule");
        let Some(old) = state.ha_rules.iter().find(|rule| rule.name == name).cloned() else {
            fail!("HA rule '{name}' does not exist")
        };
        check_deletions(&request, &["affinity", "nodes", "resources"], &["comment", "disable", "strict"])?;
        store(&request, state, old)
    })
}

pub(super) async fn delete(request: Request) -> ApiResult<Value> {
    change(&request, "delete ha rule", |state| {
        state.ha_rules.retain(|rule| rule.name != request.text("rule"));
        Ok(())
    })
}
