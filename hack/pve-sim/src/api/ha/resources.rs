//! HA resources: the VMs that the manager looks after, and the state that each is to be in.

use serde_json::{Value, json};

use super::change;
use crate::Settings;
use crate::api::request::{Request, merged};
use crate::api::sections;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{State, Vm, digest_of};

const OPTIONS: [&str; 6] = ["state", "comment", "group", "max_relocate", "max_restart", "failback"];
pub(super) const NUMERIC: [&str; 3] = ["max_relocate", "max_restart", "failback"];

/// What the digest covers: every resource.
fn config(state: &State) -> Vec<(u32, &String, &Settings)> {
    state.vms().filter_map(|vm| Some((vm.vmid, vm.ha.as_ref()?, &vm.ha_service.options))).collect()
}

fn row(state: &State, vm: &Vm) -> Option<Value> {
    let (wanted, kind) = (vm.ha.as_ref()?, if vm.container { "ct" } else { "vm" });
    let row = json!({"sid": state.sid(vm.vmid), "type": kind, "state": wanted, "digest": digest_of(&config(state))});
    Some(merged(row, sections::typed(&vm.ha_service.options, &NUMERIC)))
}

pub(super) fn vmid(request: &Request) -> ApiResult<u32> {
    let sid = request.text("sid");
    let id = sid.strip_prefix("vm:").or(sid.strip_prefix("ct:")).unwrap_or(sid);
    id.parse()
        .map_err(|_| ApiError::parameter("sid", "invalid format - value does not look like a resource ID"))
}

fn resource(state: &State, vmid: u32) -> ApiResult<&Vm> {
    let vm = state.vm(vmid).ok().filter(|vm| vm.ha.is_some());
    vm.ok_or_else(|| ApiError::failed(format!("no such resource 'vm:{vmid}'")))
}

fn check_groups_exist(request: &Request, state: &State) -> ApiResult<()> {
    if request.get("group").is_some() && state.has_ha_rules() {
        fail!("invalid parameter 'group': ha groups have been migrated to rules");
    }
    Ok(())
}

/// A resource's wanted state and its options, after the request.
fn configure(request: &Request, vm: &Vm) -> ApiResult<(String, Settings)> {
    let mut options = vm.ha.as_ref().map(|_| vm.ha_service.options.clone()).unwrap_or_default();
    options.0.extend(vm.ha.clone().map(|wanted| ("state".into(), wanted)));
    sections::update(&mut options, request, &OPTIONS)?;
    Ok((options.0.remove("state").unwrap_or_else(|| "started".into()), options))
}

pub(super) fn list(request: &Request, state: &mut State) -> ApiResult<Value> {
    let rows = state.vms().filter_map(|vm| {
        let mut row = row(state, vm)?;
        if let Some(group) =
            vm.ha_service.options.get("group").filter(|name| !state.ha_groups.contains_key(*name))
        {
            row["errors"] = json!({"group": format!("group '{group}' does not exist")});
        }
        Some(row)
    });
    Ok(rows.filter(|row| request.get("type").is_none_or(|kind| row["type"] == kind)).collect())
}

pub(super) fn read(request: &Request, state: &mut State) -> ApiResult<Value> {
    Ok(row(state, resource(state, vmid(request)?)?).into())
}

/// Unlike an update, this takes a group that does not exist.
pub(super) async fn add(request: Request) -> ApiResult<Value> {
    let vmid = vmid(&request)?;
    request.sim.change(|state| {
        state.check_quorum(&request.receiver)?;
        check_groups_exist(&request, state)?;
        let Ok(vm) = state.vm(vmid) else { fail!("resource 'vm:{vmid}' does not exist in cluster") };
        if vm.ha.is_some() {
            fail!("create resource failed: resource ID 'vm:{vmid}' already defined");
        }
        let (wanted, options) = configure(&request, vm)?;
        state.add_ha_resource(vmid, &request.actor(), &wanted, options)
    })?;
    request.sim.ask_ha_manager(vmid);
    Ok(Value::Null)
}

pub(super) async fn update(request: Request) -> ApiResult<Value> {
    let vmid = vmid(&request)?;
    request.sim.change(|state| {
        check_groups_exist(&request, state)?;
        if let Some(group) = request.get("group").filter(|name| !state.ha_groups.contains_key(*name)) {
            fail!("HA group '{group}' does not exist");
        }
        match resource(state, vmid) {
            Ok(vm) if request.get("state") != Some("disabled") => vm.check_not_in_ha_error(),
            _ => Ok(()),
        }
    })?;
    change(&request, "update resources config", |state| {
        sections::check_digest(&request, &config(state))?;
        let (wanted, options) = configure(&request, resource(state, vmid)?)?;
        state.edit(vmid, &request.actor(), |vm| (vm.ha, vm.ha_service.options) = (Some(wanted), options))
    })?;
    request.sim.ask_ha_manager(vmid);
    Ok(Value::Null)
}

pub(super) async fn remove(request: Request) -> ApiResult<Value> {
    let vmid = vmid(&request)?;
    if resource(&request.sim.state(), vmid).is_err() {
        fail!("cannot delete service 'vm:{vmid}', not HA managed!");
    }
    change(&request, "delete resource", |state| {
        if request.get("purge") != Some("0") {
            state.purge_from_ha_rules(vmid);
        }
        state.edit(vmid, &request.actor(), |vm| vm.ha = None)
    })
}
