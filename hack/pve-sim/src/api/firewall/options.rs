//! The firewall's switches and policies. A read gives only what was set, and no default.

use serde_json::{Value, json};

use super::{change_cluster, change_vm, vm_firewall};
use crate::Settings;
use crate::api::request::{Request, merged};
use crate::api::sections;
use crate::error::{ApiError, ApiResult};
use crate::model::{State, digest_of};

pub(super) const VM_FLAGS: [&str; 6] = ["enable", "dhcp", "ipfilter", "macfilter", "ndp", "radv"];
const VM_TEXTS: [&str; 4] = ["policy_in", "policy_out", "log_level_in", "log_level_out"];
const CLUSTER_FLAGS: [&str; 2] = ["enable", "ebtables"];
const CLUSTER_TEXTS: [&str; 4] = ["policy_in", "policy_out", "policy_forward", "log_ratelimit"];

fn show(options: &Settings, flags: &[&str]) -> Value {
    merged(sections::typed(options, flags), json!({"digest": digest_of(options)}))
}

fn set(request: &Request, options: &mut Settings, keys: &[&str]) -> ApiResult<()> {
    sections::check_digest(request, options)?;
    sections::update(options, request, keys).map_err(|error| ApiError::parameter("delete", error.message))
}

pub(super) fn of_cluster(_: &Request, state: &mut State) -> ApiResult<Value> {
    Ok(show(&state.firewall.options, &CLUSTER_FLAGS))
}

pub(super) fn set_of_cluster(request: &Request, state: &mut State) -> ApiResult<Value> {
    let keys = [&CLUSTER_FLAGS[..], &CLUSTER_TEXTS].concat();
    change_cluster(request, state, |firewall| set(request, &mut firewall.options, &keys))
}

pub(super) fn of_vm(request: &Request, state: &mut State) -> ApiResult<Value> {
    Ok(show(&vm_firewall(request, state).options, &VM_FLAGS))
}

pub(super) fn set_of_vm(request: &Request, state: &mut State) -> ApiResult<Value> {
    let keys = [&VM_FLAGS[..], &VM_TEXTS].concat();
    change_vm(request, state, request.host(), |firewall| set(request, &mut firewall.options, &keys))
}
