//! The firewall of the cluster and of each VM. No call here checks that the VM exists, or where it is.

mod groups;
mod ipsets;
mod options;
mod rules;

use serde_json::Value;

use super::params::{Param, boolean, choice, integer, string};
use super::request::Request;
use super::route::Handler::Now;
use super::route::Needs::{Nothing, OnRoot, OnVm};
use super::route::{Route, route};
use super::{formats, sections};
use crate::error::ApiResult;
use crate::model::State;
use crate::{Firewall, VmFirewall};

type Handler = fn(&Request, &mut State) -> ApiResult<Value>;

const LOG_LEVELS: &str = "emerg alert crit err warning notice info debug nolog";
const POLICIES: &str = "ACCEPT REJECT DROP";

fn is_of_vm(call: &str) -> bool {
    call.contains("{vmid}")
}

/// The host that takes the call answers it, so it works while the VM's host is dead.
fn reading(call: &'static str, handler: Handler) -> Route {
    let needs = if is_of_vm(call) { OnVm(&["VM.Audit"]) } else { OnRoot("Sys.Audit") };
    route(call, needs, Now(handler)).unprotected().unforwarded()
}

fn writing(call: &'static str, handler: Handler) -> Route {
    let needs = if is_of_vm(call) { OnVm(&["VM.Config.Network"]) } else { OnRoot("Sys.Modify") };
    route(call, needs, Now(handler)).unforwarded()
}

fn digest() -> Param {
    string("digest").length(64)
}

pub(super) fn routes() -> Vec<Route> {
    let of_groups = rule_routes([
        "GET /cluster/firewall/groups/{group}",
        "POST /cluster/firewall/groups/{group}",
        "GET /cluster/firewall/groups/{group}/{pos}",
        "PUT /cluster/firewall/groups/{group}/{pos}",
        "DELETE /cluster/firewall/groups/{group}/{pos}",
    ]);
    let of_vms = rule_routes([
        "GET /nodes/{node}/qemu/{vmid}/firewall/rules",
        "POST /nodes/{node}/qemu/{vmid}/firewall/rules",
        "GET /nodes/{node}/qemu/{vmid}/firewall/rules/{pos}",
        "PUT /nodes/{node}/qemu/{vmid}/firewall/rules/{pos}",
        "DELETE /nodes/{node}/qemu/{vmid}/firewall/rules/{pos}",
    ]);
    [option_routes(), group_routes(), ipset_routes(), of_groups, of_vms].into_iter().flatten().collect()
}

fn option_routes() -> Vec<Route> {
    let common =
        || [string("delete"), digest(), choice("policy_in", POLICIES), choice("policy_out", POLICIES)];
    vec![
        reading("GET /cluster/firewall/options", options::of_cluster),
        writing("PUT /cluster/firewall/options", options::set_of_cluster)
            .taking(common())
            .taking([integer("enable").min(0), boolean("ebtables"), string("log_ratelimit")])
            .taking([choice("policy_forward", "ACCEPT DROP")]),
        // Unlike its rules and IP sets, a VM's options go to the host in the path.
        route("GET /nodes/{node}/qemu/{vmid}/firewall/options", OnVm(&["VM.Audit"]), Now(options::of_vm))
            .unprotected(),
        route(
            "PUT /nodes/{node}/qemu/{vmid}/firewall/options",
            OnVm(&["VM.Config.Network"]),
            Now(options::set_of_vm),
        )
        .taking(common())
        .taking(options::VM_FLAGS.map(boolean))
        .taking([choice("log_level_in", LOG_LEVELS), choice("log_level_out", LOG_LEVELS)]),
    ]
}

fn group_routes() -> Vec<Route> {
    let name = |name| string(name).length(18).format(formats::firewall_name);
    vec![
        route("GET /cluster/firewall/groups", Nothing, Now(groups::list)).unprotected(),
        writing("POST /cluster/firewall/groups", groups::create).taking([
            name("group").required(),
            name("rename"),
            string("comment"),
            digest(),
        ]),
        writing("DELETE /cluster/firewall/groups/{group}", groups::delete),
    ]
}

fn rule_routes([list, create, read, update, delete]: [&'static str; 5]) -> Vec<Route> {
    let position = || integer("pos").min(0);
    let (kind, action) = (|| choice("type", "in out forward group"), || string("action").length(20));
    let fields = || {
        let limited = [("source", 512), ("dest", 512), ("iface", 20), ("macro", 128)];
        (["comment", "dport", "sport", "proto", "icmp-type"].map(string).into_iter())
            .chain(limited.map(|(name, length)| string(name).length(length)))
            .chain([integer("enable").min(0), choice("log", LOG_LEVELS), digest()])
    };
    vec![
        reading(list, rules::list),
        writing(create, rules::create).taking(fields()).taking([
            kind().required(),
            action().required(),
            position(),
        ]),
        reading(read, rules::read).with(position()),
        writing(update, rules::update).with(position()).taking(fields()).taking([
            kind(),
            action(),
            string("delete"),
            integer("moveto").min(0),
        ]),
        writing(delete, rules::delete).with(position()).taking([digest()]),
    ]
}

fn ipset_routes() -> Vec<Route> {
    let name = |name| string(name).length(64).format(formats::firewall_name);
    let entry = || [string("comment"), boolean("nomatch")];
    let of_one_set = [
        reading("GET /nodes/{node}/qemu/{vmid}/firewall/ipset/{name}", ipsets::entries),
        writing("POST /nodes/{node}/qemu/{vmid}/firewall/ipset/{name}", ipsets::add_entry)
            .taking([string("cidr").format(ipsets::address_or_alias).required()])
            .taking(entry()),
        writing("DELETE /nodes/{node}/qemu/{vmid}/firewall/ipset/{name}", ipsets::delete)
            .taking([boolean("force")]),
        route(
            "GET /nodes/{node}/qemu/{vmid}/firewall/ipset/{name}/{cidr}",
            OnVm(&["VM.Audit"]),
            Now(ipsets::entry),
        )
        .unforwarded(),
        writing("PUT /nodes/{node}/qemu/{vmid}/firewall/ipset/{name}/{cidr}", ipsets::update_entry)
            .taking(entry())
            .taking([digest()]),
        writing("DELETE /nodes/{node}/qemu/{vmid}/firewall/ipset/{name}/{cidr}", ipsets::remove_entry)
            .taking([digest()]),
    ];
    let of_all = [
        reading("GET /nodes/{node}/qemu/{vmid}/firewall/ipset", ipsets::list),
        writing("POST /nodes/{node}/qemu/{vmid}/firewall/ipset", ipsets::create).taking([
            name("name").required(),
            name("rename"),
            string("comment"),
            digest(),
        ]),
    ];
    of_one_set.into_iter().map(|route| route.with(name("name"))).chain(of_all).collect()
}

fn vm_firewall(request: &Request, state: &State) -> VmFirewall {
    state.firewall.vms.get(&request.vmid()).cloned().unwrap_or_default()
}

/// Changes the firewall of the VM in the path, on `host`. An error leaves it as it was.
fn change_vm(
    request: &Request,
    state: &mut State,
    host: &str,
    edit: impl FnOnce(&mut VmFirewall) -> ApiResult<()>,
) -> ApiResult<Value> {
    let (vmid, mut firewall) = (request.vmid(), vm_firewall(request, state));
    sections::check_lock(state, host, &format!("firewall-vm-{vmid}"))?;
    edit(&mut firewall)?;
    state.firewall.vms.insert(vmid, firewall);
    state.record_change(vmid, &request.actor(), "firewall");
    Ok(Value::Null)
}

/// Changes the cluster's options or security groups. An error leaves them as they were.
fn change_cluster(
    request: &Request,
    state: &mut State,
    edit: impl FnOnce(&mut Firewall) -> ApiResult<()>,
) -> ApiResult<Value> {
    sections::check_lock(state, &request.receiver, "firewall-cluster")?;
    let mut firewall = state.firewall.clone();
    edit(&mut firewall)?;
    state.firewall = firewall;
    Ok(Value::Null)
}
