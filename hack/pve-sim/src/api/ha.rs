//! HA resources.

use serde_json::{Value, json};

use super::request::Request;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{State, Vm};

fn row(vm: &Vm) -> Option<Value> {
    let kind = if vm.container { "ct" } else { "vm" };
    Some(json!({"sid": format!("{kind}:{}", vm.vmid), "type": kind, "state": vm.ha.as_ref()?}))
}

fn vmid(request: &Request) -> ApiResult<u32> {
    let sid = request.text("sid");
    let id = sid.strip_prefix("vm:").or(sid.strip_prefix("ct:")).unwrap_or(sid);
    id.parse()
        .map_err(|_| ApiError::parameter("sid", "invalid format - value does not look like a resource ID"))
}

pub(super) fn list(request: &Request, state: &mut State) -> ApiResult<Value> {
    let wanted = |row: &Value| request.get("type").is_none_or(|kind| row["type"] == kind);
    Ok(state.vms().filter_map(row).filter(wanted).collect())
}

pub(super) fn read(request: &Request, state: &mut State) -> ApiResult<Value> {
    let vmid = vmid(request)?;
    state.vm(vmid).ok().and_then(row).ok_or_else(|| ApiError::failed(format!("no such resource 'vm:{vmid}'")))
}

pub(super) fn add(request: &Request, state: &mut State) -> ApiResult<Value> {
    let vmid = vmid(request)?;
    state.check_quorum()?;
    if state.vm(vmid)?.ha.is_some() {
        fail!("create resource failed: resource ID 'vm:{vmid}' already defined");
    }
    state
        .edit(vmid, &request.actor(), |vm| vm.ha = Some(request.get("state").unwrap_or("started").into()))?;
    Ok(Value::Null)
}

pub(super) fn remove(request: &Request, state: &mut State) -> ApiResult<Value> {
    let vmid = vmid(request)?;
    state.check_quorum()?;
    if !state.vm(vmid).is_ok_and(|vm| vm.ha.is_some()) {
        fail!("cannot delete service 'vm:{vmid}', not HA managed!");
    }
    state.edit(vmid, &request.actor(), |vm| vm.ha = None)?;
    Ok(Value::Null)
}
