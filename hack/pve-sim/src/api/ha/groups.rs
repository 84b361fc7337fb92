//! HA groups, which hold VMs to hosts on Proxmox VE 8. Their hosts need not exist.

use serde_json::{Value, json};

use super::{change, check_deletions, comment_after, flag_after, hosts_of, print_hosts};
use crate::HaGroup;
use crate::api::request::{Request, without_nulls};
use crate::api::sections;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{State, digest_of};

fn check_served(state: &State, action: &str) -> ApiResult<()> {
    if state.has_ha_rules() {
        fail!("cannot {action}: ha groups have been migrated to rules");
    }
    Ok(())
}

fn row(state: &State, group: &HaGroup) -> Value {
    without_nulls(json!({
        "group": group.name,
        "type": "group",
        "nodes": print_hosts(&group.hosts),
        "restricted": group.restricted.then_some(1),
        "nofailback": group.nofailback.then_some(1),
        "comment": group.comment,
        "digest": digest_of(&state.ha_groups),
    }))
}

fn named<'a>(request: &Request, state: &'a State) -> ApiResult<&'a HaGroup> {
    let name = request.text("group");
    state.ha_groups.get(name).ok_or_else(|| ApiError::failed(format!("no such ha group '{name}'")))
}

/// Stores `old` with what the request changes.
fn store(request: &Request, state: &mut State, old: HaGroup) {
    let group = HaGroup {
        name: request.text("group").into(),
        hosts: hosts_of(request).unwrap_or(old.hosts),
        restricted: flag_after(request, "restricted", old.restricted),
        nofailback: flag_after(request, "nofailback", old.nofailback),
        comment: comment_after(request, old.comment),
    };
    state.ha_groups.insert(group.name.clone(), group);
}

pub(super) fn list(_: &Request, state: &mut State) -> ApiResult<Value> {
    check_served(state, "index groups")?;
    Ok(state.ha_groups.values().map(|group| row(state, group)).collect())
}

pub(super) fn read(request: &Request, state: &mut State) -> ApiResult<Value> {
    check_served(state, "read group")?;
    Ok(row(state, named(request, state)?))
}

pub(super) async fn create(request: Request) -> ApiResult<Value> {
    check_served(&request.sim.state(), "create group")?;
    request.sim.state().check_quorum(&request.receiver)?;
    change(&request, "create ha group", |state| {
        if let Ok(group) = named(&request, state) {
            fail!("ha group ID '{}' already defined", group.name);
        }
        store(&request, state, HaGroup::default());
        Ok(())
    })
}

pub(super) async fn update(request: Request) -> ApiResult<Value> {
    check_served(&request.sim.state(), "update group")?;
    change(&request, "update ha group", |state| {
        sections::check_digest(&request, &state.ha_groups)?;
        let old = named(&request, state)?.clone();
        check_deletions(&request, &["nodes"], &["comment", "nofailback", "restricted"])?;
        store(&request, state, old);
        Ok(())
    })
}

pub(super) async fn delete(request: Request) -> ApiResult<Value> {
    check_served(&request.sim.state(), "delete group")?;
    change(&request, "delete ha group", |state| {
        let name = request.text("group");
        if let Some(user) =
            state.vms().find(|vm| vm.ha.is_some() && vm.ha_service.options.get("group") == Some(name))
        {
            fail!("ha group is used by service '{}'", state.sid(user.vmid));
        }
        state.ha_groups.remove(name);
        Ok(())
    })
}
