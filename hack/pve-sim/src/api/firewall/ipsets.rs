//! A VM's IP sets and their entries.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::{change_vm, vm_firewall};
use crate::api::request::{Request, without_nulls};
use crate::api::{formats, sections};
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{State, digest_of};
use crate::{IpSet, IpSetEntry, VmFirewall};

/// The address of an address or a network, and its prefix unless that covers one address only.
pub(super) fn parse_network(text: &str) -> Option<(IpAddr, Option<u8>)> {
    let (address, prefix) =
        text.split_once('/').map_or((text, None), |(address, prefix)| (address, Some(prefix)));
    let address: IpAddr = address.parse().ok()?;
    let longest = if address.is_ipv4() { 32 } else { 128 };
    let prefix = prefix.map_or(Some(longest), |prefix| prefix.parse().ok())?;
    (prefix <= longest).then_some((address, Some(prefix).filter(|prefix| *prefix < longest)))
}

pub(super) fn address_or_alias(text: &str) -> Result<(), String> {
    let holds = parse_network(text).is_some() || formats::firewall_name(text).is_ok();
    formats::ensure(holds, "value does not look like a valid IP address or CIDR network")
}

/// What the digest of the list of sets covers.
fn headings(firewall: &VmFirewall) -> Vec<(&String, &Option<String>)> {
    firewall.ipsets.iter().map(|(name, set)| (name, &set.comment)).collect()
}

fn named<'a>(request: &Request, firewall: &'a mut VmFirewall) -> ApiResult<&'a mut IpSet> {
    let name = request.text("name");
    firewall.ipsets.get_mut(name).ok_or_else(|| ApiError::failed(format!("no such IPSet '{name}'")))
}

fn change_set(
    request: &Request,
    state: &mut State,
    edit: impl FnOnce(&mut IpSet) -> ApiResult<()>,
) -> ApiResult<Value> {
    change_vm(request, state, &request.receiver, |firewall| {
        let set = named(request, firewall)?;
        sections::check_digest(request, &set.entries)?;
        edit(set)
    })
}

fn entry_of(request: &Request) -> IpSetEntry {
    IpSetEntry { nomatch: request.flag("nomatch"), comment: request.get("comment").map(Into::into) }
}

fn no_such_entry() -> ApiError {
    ApiError::parameter("cidr", "no such IP/Network")
}

pub(super) fn list(request: &Request, state: &mut State) -> ApiResult<Value> {
    let firewall = vm_firewall(request, state);
    let headings = headings(&firewall);
    let digest = digest_of(&headings);
    let rows =
        headings.iter().map(|(name, comment)| json!({"name": name, "comment": comment, "digest": digest}));
    Ok(rows.map(without_nulls).collect())
}

/// With `rename` it changes the name or the comment of that set.
pub(super) fn create(request: &Request, state: &mut State) -> ApiResult<Value> {
    change_vm(request, state, &request.receiver, |firewall| {
        let name = request.text("name");
        let mut set = match request.get("rename") {
            None => IpSet::default(),
            Some(old) => {
                sections::check_digest(request, &headings(firewall))?;
                let missing = || ApiError::parameter("name", format!("IPSet '{old}' does not exist"));
                firewall.ipsets.remove(old).ok_or_else(missing)?
            }
        };
        if firewall.ipsets.contains_key(name) {
            return Err(ApiError::parameter("name", format!("IPSet '{name}' already exists")));
        }
        set.comment = request.get("comment").map(Into::into).or(set.comment);
        firewall.ipsets.insert(name.into(), set);
        Ok(())
    })
}

pub(super) fn delete(request: &Request, state: &mut State) -> ApiResult<Value> {
    change_vm(request, state, &request.receiver, |firewall| {
        if !named(request, firewall)?.entries.is_empty() && !request.flag("force") {
            fail!("IPSet '{}' is not empty", request.text("name"));
        }
        firewall.ipsets.remove(request.text("name"));
        Ok(())
    })
}

fn rows(request: &Request, state: &State) -> ApiResult<Vec<Value>> {
    let mut firewall = vm_firewall(request, state);
    let entries = &named(request, &mut firewall)?.entries;
    let digest = digest_of(entries);
    let rows = entries.iter().map(|(cidr, IpSetEntry { nomatch, comment })| {
        without_nulls(
            json!({"cidr": cidr, "nomatch": nomatch.then_some(1), "comment": comment, "digest": digest}),
        )
    });
    Ok(rows.collect())
}

pub(super) fn entries(request: &Request, state: &mut State) -> ApiResult<Value> {
    Ok(rows(request, state)?.into())
}

pub(super) fn entry(request: &Request, state: &mut State) -> ApiResult<Value> {
    rows(request, state)?
        .into_iter()
        .find(|row| row["cidr"] == request.text("cidr"))
        .ok_or_else(no_such_entry)
}

/// A single address is stored without its prefix, and must be named so from then on.
pub(super) fn add_entry(request: &Request, state: &mut State) -> ApiResult<Value> {
    change_set(request, state, |set| {
        let cidr = match parse_network(request.text("cidr")) {
            None => fail!("no such alias '{}'", request.text("cidr")),
            Some((_, Some(0))) => {
                return Err(ApiError::parameter("cidr", "a zero prefix is not allowed in ipset entries"));
            }
            Some((address, Some(prefix))) => format!("{address}/{prefix}"),
            Some((address, None)) => address.to_string(),
        };
        match set.entries.insert(cidr.clone(), entry_of(request)) {
            Some(_) => Err(ApiError::parameter("cidr", format!("address '{cidr}' already exists"))),
            None => Ok(()),
        }
    })
}

pub(super) fn update_entry(request: &Request, state: &mut State) -> ApiResult<Value> {
    change_set(request, state, |set| {
        *set.entries.get_mut(request.text("cidr")).ok_or_else(no_such_entry)? = entry_of(request);
        Ok(())
    })
}

/// An entry that is not there is no error.
pub(super) fn remove_entry(request: &Request, state: &mut State) -> ApiResult<Value> {
    change_set(request, state, |set| {
        set.entries.remove(request.text("cidr"));
        Ok(())
    })
}
