//! HA resources.

use serde_json::{Value, json};

use super::request::Request;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{HaService, State, Vm};

const OPTIONS: [&str; 5] = ["comment", "group", "max_relocate", "max_restart", "failback"];

fn row(vm: &Vm) -> Option<Value> {
    let kind = if vm.container { "ct" } else { "vm" };
    let mut row = json!({"sid": format!("{kind}:{}", vm.vmid), "type": kind, "state": vm.ha.as_ref()?, "digest": vm.digest()});
    for (key, value) in &vm.ha_service.options {
        let number = value.parse::<u64>().ok().filter(|_| !matches!(&**key, "comment" | "group"));
        row[key] = number.map_or_else(|| value.as_str().into(), Value::from);
    }
    Some(row)
}

fn check_quorum(request: &Request, state: &State, action: &str) -> ApiResult<()> {
    if !state.has_quorum(&request.receiver) {
        fail!("{action} resource failed: cfs-lock 'domain-ha' error: no quorum!");
    }
    Ok(())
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

pub(super) async fn add(request: Request) -> ApiResult<Value> {
    let vmid = vmid(&request)?;
    request.sim.change(|state| {
        let Ok(vm) = state.vm(vmid) else { fail!("resource 'vm:{vmid}' does not exist in cluster") };
        check_quorum(&request, state, "create")?;
        if vm.ha.is_some() {
            fail!("create resource failed: resource ID 'vm:{vmid}' already defined");
        }
        let was_active = state.host(&vm.host)?.lost_for().is_none();
        let options =
            OPTIONS.iter().filter_map(|key| Some(((*key).into(), request.get(key)?.into()))).collect();
        state.edit(vmid, &request.actor(), |vm| {
            vm.ha = Some(request.get("state").unwrap_or("started").into());
            vm.ha_service =
                HaService { options, was_active, is_tended: vm.ha_service.is_tended, ..HaService::default() };
        })
    })?;
    request.sim.ask_ha_manager(vmid);
    Ok(Value::Null)
}

pub(super) fn remove(request: &Request, state: &mut State) -> ApiResult<Value> {
    let vmid = vmid(request)?;
    check_quorum(request, state, "delete")?;
    if !state.vm(vmid).is_ok_and(|vm| vm.ha.is_some()) {
        fail!("cannot delete service 'vm:{vmid}', not HA managed!");
    }
    state.edit(vmid, &request.actor(), |vm| vm.ha = None)?;
    Ok(Value::Null)
}
