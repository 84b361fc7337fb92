//! High availability. Every read takes `Sys.Audit` on `/`, and every write `Sys.Console` there.

mod groups;
mod manager;
mod motion;
mod plan;
mod resources;
mod rules;
mod status;

use std::collections::BTreeMap;

use serde_json::Value;

pub(super) use self::motion::{blocker_rows, migrate_by_command};
use super::formats::{self, ensure};
use super::params::{Param, boolean, choice, integer, string};
use super::request::Request;
use super::route::Handler::{self, Now};
use super::route::Needs::{Nothing, OnRoot};
use super::route::{Route, route, slow};
use super::sections;
use crate::Version::{V9, V9Early};
use crate::error::{ApiError, ApiResult};
use crate::model::State;

fn reading(call: &'static str, handler: fn(&Request, &mut State) -> ApiResult<Value>) -> Route {
    route(call, OnRoot("Sys.Audit"), Now(handler)).unprotected()
}

fn writing(call: &'static str, handler: Handler) -> Route {
    route(call, OnRoot("Sys.Console"), handler)
}

fn comment() -> Param {
    string("comment").length(4096)
}

fn edits() -> [Param; 2] {
    [string("delete").length(4096), string("digest").length(64)]
}

pub(super) fn routes() -> Vec<Route> {
    let status = [
        route("GET /cluster/ha/status", Nothing, Now(status::index)).unprotected(),
        reading("GET /cluster/ha/status/current", status::current),
        reading("GET /cluster/ha/status/manager_status", status::of_manager),
    ];
    let rules = rule_routes().into_iter().map(|route| route.since(V9Early));
    resource_routes().into_iter().chain(group_routes()).chain(rules).chain(status).collect()
}

fn resource_routes() -> Vec<Route> {
    let options = || {
        [
            choice("state", "started stopped enabled disabled ignored"),
            comment(),
            string("group").format(formats::config_id),
            integer("max_relocate").min(0),
            integer("max_restart").min(0),
            boolean("failback").since(V9Early),
        ]
    };
    vec![
        reading("GET /cluster/ha/resources", resources::list).taking([choice("type", "ct vm")]),
        reading("GET /cluster/ha/resources/{sid}", resources::read),
        writing("POST /cluster/ha/resources", slow!(resources::add))
            .taking([string("sid").required(), choice("type", "ct vm")])
            .taking(options()),
        writing("PUT /cluster/ha/resources/{sid}", slow!(resources::update))
            .taking(options())
            .taking(edits()),
        writing("DELETE /cluster/ha/resources/{sid}", slow!(resources::remove))
            .taking([boolean("purge").since(V9)]),
        writing("POST /cluster/ha/resources/{sid}/migrate", slow!(motion::migrate))
            .taking([string("node").required()]),
    ]
}

fn group_routes() -> Vec<Route> {
    let options = || [comment(), boolean("restricted"), boolean("nofailback")];
    let hosts = || string("nodes").format(host_list);
    vec![
        reading("GET /cluster/ha/groups", groups::list),
        reading("GET /cluster/ha/groups/{group}", groups::read),
        writing("POST /cluster/ha/groups", slow!(groups::create))
            .taking([
                string("group").format(formats::config_id).required(),
                hosts().required(),
                choice("type", "group"),
            ])
            .taking(options()),
        writing("PUT /cluster/ha/groups/{group}", slow!(groups::update))
            .taking([hosts()])
            .taking(options())
            .taking(edits()),
        writing("DELETE /cluster/ha/groups/{group}", slow!(groups::delete)),
    ]
}

fn rule_routes() -> Vec<Route> {
    use rules::{OF_HOSTS, OF_RESOURCES};
    let kind = || choice("type", "node-affinity resource-affinity");
    let options = || {
        [
            kind().required(),
            comment(),
            boolean("disable"),
            string("nodes").format(host_list).for_types(&[OF_HOSTS]),
            boolean("strict").for_types(&[OF_HOSTS]),
            choice("affinity", "positive negative").for_types(&[OF_RESOURCES]),
        ]
    };
    let resources = || string("resources").format(rules::resource_list).for_types(&[OF_HOSTS, OF_RESOURCES]);
    vec![
        reading("GET /cluster/ha/rules", rules::list).taking([kind(), string("resource")]),
        reading("GET /cluster/ha/rules/{rule}", rules::read),
        writing("POST /cluster/ha/rules", slow!(rules::create))
            .taking([string("rule").format(formats::config_id).required(), resources().required()])
            .taking(options()),
        writing("PUT /cluster/ha/rules/{rule}", slow!(rules::update))
            .taking([resources()])
            .taking(options())
            .taking(edits()),
        writing("DELETE /cluster/ha/rules/{rule}", slow!(rules::delete)),
    ]
}

/// Makes a change under HA's lock, and tells the manager. Its errors begin with `{action} failed: `.
fn change(
    request: &Request,
    action: &str,
    edit: impl FnOnce(&mut State) -> ApiResult<()>,
) -> ApiResult<Value> {
    let result = request.sim.change(|state| {
        sections::check_lock(state, &request.receiver, "domain-ha")?;
        edit(state)
    });
    result.map_err(|error| ApiError::failed(format!("{action} failed: {}", error.message)))?;
    request.sim.alert_ha_manager();
    Ok(Value::Null)
}

fn host_and_priority(entry: &str) -> Option<(String, u32)> {
    let (host, priority) = entry.split_once(':').unwrap_or((entry, "0"));
    formats::dns_name(host).ok()?;
    Some((host.into(), priority.parse().ok()?))
}

fn host_list(text: &str) -> Result<(), String> {
    let mut entries = text.split([',', ';', ' ']).filter(|entry| !entry.is_empty());
    entries.try_for_each(|entry| {
        ensure(host_and_priority(entry).is_some(), &format!("unable to parse HA node entry '{entry}'"))
    })
}

/// The hosts in the request's `nodes`, if it has that.
fn hosts_of(request: &Request) -> Option<BTreeMap<String, u32>> {
    request.get("nodes").map(|_| request.list("nodes").filter_map(host_and_priority).collect())
}

fn print_hosts(hosts: &BTreeMap<String, u32>) -> String {
    let entries = hosts
        .iter()
        .map(|(host, priority)| if *priority == 0 { host.clone() } else { format!("{host}:{priority}") });
    Vec::from_iter(entries).join(",")
}

/// The value of a flag after a request that may set it or delete it.
fn flag_after(request: &Request, name: &str, old: bool) -> bool {
    request.get(name).map_or(old, |value| value == "1") && request.list("delete").all(|key| key != name)
}

fn comment_after(request: &Request, old: Option<String>) -> Option<String> {
    request
        .get("comment")
        .map(Into::into)
        .or(old)
        .filter(|_| request.list("delete").all(|key| key != "comment"))
}

/// That the request deletes nothing but what is `optional`.
fn check_deletions(request: &Request, required: &[&str], optional: &[&str]) -> ApiResult<()> {
    match request.list("delete").find(|key| !optional.contains(key)) {
        None => Ok(()),
        Some(key) if required.contains(&key) => {
            Err(ApiError::failed(format!("unable to delete required option '{key}'")))
        }
        Some(key) => Err(ApiError::failed(format!("no such option '{key}'"))),
    }
}
