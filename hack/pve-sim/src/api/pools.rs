//! Resource pools.

use serde_json::{Value, json};

use super::cluster::sampled_row;
use super::request::Request;
use crate::Pool;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::State;

pub(super) fn list(request: &Request, state: &mut State) -> ApiResult<Value> {
    // Proxmox asks for no privilege here, unlike on the route with the pool in its path.
    if request.get("poolid").is_some() {
        return Ok(json!([read(request, state)?]));
    }
    let caller = state.caller(&request.token);
    let visible = state.pools.keys().filter(|pool| caller.has(&format!("/pool/{pool}"), &["Pool.Audit"]));
    Ok(visible.map(|pool| json!({"poolid": pool})).collect())
}

pub(super) fn read(request: &Request, state: &mut State) -> ApiResult<Value> {
    let (name, node) = (request.text("poolid"), &request.receiver);
    state.sample_all();
    let Some(pool) = state.pools.get(name) else { fail!("pool '{name}' does not exist") };
    let storage_row = |name| json!({"id": format!("storage/{node}/{name}"), "type": "storage", "node": node, "storage": name});
    let mut members: Vec<_> = pool.storages.iter().map(storage_row).collect();
    members.extend(
        state.vms().filter(|vm| vm.pool.as_deref() == Some(name)).map(|vm| sampled_row(state, node, vm)),
    );
    members.retain(|member| request.get("type").is_none_or(|kind| member["type"] == kind));
    Ok(json!({"poolid": name, "members": members}))
}

pub(super) fn create(request: &Request, state: &mut State) -> ApiResult<Value> {
    let name = request.text("poolid");
    if !state.has_quorum(&request.receiver) {
        fail!("create pool failed: cfs-lock 'file-user_cfg' error: no quorum!");
    }
    if state.pools.contains_key(name) {
        fail!("create pool failed: pool '{name}' already exists");
    }
    state.pools.insert(name.into(), Pool::new(name));
    Ok(Value::Null)
}

pub(super) fn update(request: &Request, state: &mut State) -> ApiResult<Value> {
    let (name, leaving) = (request.text("poolid"), request.flag("delete"));
    let prefixed =
        |error: ApiError| ApiError { message: format!("update pools failed: {}", error.message), ..error };
    for vmid in check_update(request, state).map_err(prefixed)? {
        state.edit(vmid, &request.actor(), |vm| vm.pool = (!leaving).then(|| name.into()))?;
    }
    if let Some(pool) = state.pools.get_mut(name) {
        pool.storages.retain(|member| request.list("storage").all(|storage| storage != member));
        pool.storages.extend(request.list("storage").filter(|_| !leaving).map(Into::into));
    }
    Ok(Value::Null)
}

fn check_update(request: &Request, state: &State) -> ApiResult<Vec<u32>> {
    let (name, caller) = (request.text("poolid"), state.caller(&request.token));
    if !state.has_quorum(&request.receiver) {
        fail!("cfs-lock 'file-user_cfg' error: no quorum!");
    }
    if !state.pools.contains_key(name) {
        fail!("pool '{name}' does not exist");
    }
    for storage in request.list("storage") {
        caller.need(&format!("/storage/{storage}"), &["Permissions.Modify", "Datastore.Allocate"])?;
    }
    let check = |vmid: &str| {
        let vm = state.vm(vmid.parse().unwrap_or_default())?;
        caller.need_on_vm(vm.vmid, None, &["Permissions.Modify", "VM.Allocate"])?;
        match (vm.pool.as_deref(), request.flag("delete")) {
            (pool, true) if pool != Some(name) => fail!("VM {vmid} is not a pool member"),
            (Some(pool), false) if pool == name => fail!("VM {vmid} is already a pool member"),
            (Some(pool), false) if !request.flag("allow-move") => {
                fail!("VM {vmid} belongs already to pool '{pool}' and 'allow-move' is not set")
            }
            _ => Ok(vm.vmid),
        }
    };
    request.list("vms").map(check).collect()
}
