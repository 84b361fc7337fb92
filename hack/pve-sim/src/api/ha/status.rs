//! What the HA manager and the hosts' agents report of themselves.

use std::time::Duration;

use serde_json::{Value, json};

use super::resources::NUMERIC;
use crate::Version;
use crate::api::request::{Request, merged, without_nulls};
use crate::api::sections;
use crate::error::ApiResult;
use crate::model::{HostState, State, Vm, digest_of};

/// A report that is older than this is taken for that of a dead daemon.
const STALE_AFTER: Duration = Duration::from_secs(30);
const DEAD: &str = "old timestamp - dead?";

/// The last report from a host.
struct Report {
    timestamp: i64,
    date: String,
    is_stale: bool,
}

impl Report {
    fn of(state: &State, host: &HostState) -> Self {
        let age = host.lost_for().unwrap_or_default();
        let timestamp = state.unix_time() - age.as_secs().cast_signed();
        let date =
            jiff::Timestamp::from_second(timestamp).unwrap_or_default().strftime("%a %b %e %H:%M:%S %Y");
        Self { timestamp, date: date.to_string(), is_stale: age > STALE_AFTER }
    }
}

fn services(state: &State) -> impl Iterator<Item = &Vm> {
    state.vms().filter(|vm| vm.is_ha_managed() && vm.ha_service.state.is_some())
}

fn is_active(state: &State, host: &HostState) -> bool {
    services(state).any(|vm| vm.host == host.spec.name && vm.ha_service.state != Some("stopped"))
}

fn known_hosts(state: &State) -> impl Iterator<Item = (&String, &HostState)> {
    state.hosts.iter().filter(|_| state.ha_has_run())
}

pub(super) fn index(_: &Request, _: &mut State) -> ApiResult<Value> {
    Ok(json!([{"name": "current"}, {"name": "manager_status"}]))
}

fn agent_row(state: &State, name: &str, host: &HostState) -> Value {
    let Report { timestamp, date, is_stale } = Report::of(state, host);
    let is_active = is_active(state, host);
    let doing = match (host.in_maintenance, is_stale, is_active) {
        (true, ..) => "maintenance mode",
        (_, true, _) => DEAD,
        (.., true) => "active",
        _ => "idle",
    };
    let watchdog = match !is_stale && (is_active || host.in_maintenance) {
        _ if state.version < Version::V9 => "",
        true => ", watchdog active",
        false => ", watchdog standby",
    };
    let status = format!("{name} ({doing}{watchdog}, {date})");
    json!({"id": format!("lrm:{name}"), "type": "lrm", "node": name, "status": status, "timestamp": timestamp})
}

fn service_row(state: &State, vm: &Vm) -> Option<Value> {
    let (wanted, service) = (vm.ha.as_deref()?, &vm.ha_service);
    let shown = match (wanted, service.state) {
        ("ignored", _) => "ignored",
        (_, None) => "queued",
        ("disabled", Some("stopped")) => "disabled",
        ("disabled", Some("error")) => "clearing error flag",
        (_, Some("stopped" | "started"))
            if vm.is_wanted_by_ha() && !vm.is_running() && state.host(&vm.host).ok()?.is_on() =>
        {
            "starting"
        }
        (_, Some("started")) if !vm.is_wanted_by_ha() => "stopping",
        (_, Some(other)) => other,
    };
    let sid = state.sid(vm.vmid);
    let row = without_nulls(json!({
        "id": format!("service:{sid}"), "type": "service", "sid": sid, "node": vm.host,
        "state": shown, "crm_state": service.state, "request_state": wanted,
        "status": format!("{sid} ({}, {shown})", vm.host),
        "max_relocate": 1, "max_restart": 1, "failback": (state.version.major() == 9).then_some(1),
    }));
    Some(merged(row, sections::typed(&service.options, &NUMERIC)))
}

pub(super) fn current(request: &Request, state: &mut State) -> ApiResult<Value> {
    let (receiver, is_quorate) = (&request.receiver, state.has_quorum(&request.receiver));
    let status = if is_quorate { "OK".into() } else { format!("No quorum on node '{receiver}'!") };
    let mut rows = vec![
        json!({"id": "quorum", "type": "quorum", "node": receiver, "status": status, "quorate": u8::from(is_quorate)}),
    ];
    let master = state.ha_master().and_then(|name| Some((name, Report::of(state, state.hosts.get(name)?))));
    if let Some((name, Report { timestamp, date, is_stale })) = &master {
        let status = format!("{name} ({}, {date})", if *is_stale { DEAD } else { "active" });
        rows.push(
            json!({"id": "master", "type": "master", "node": name, "status": status, "timestamp": timestamp}),
        );
    }
    if state.version >= Version::V9 {
        let is_armed = master.as_ref().is_some_and(|(_, report)| !report.is_stale);
        let (armed, watchdog) = if is_armed { ("armed", "active") } else { ("standby", "standby") };
        rows.push(json!({
            "id": "fencing", "type": "fencing", "node": master.map_or(receiver, |(name, _)| name),
            "armed-state": armed, "status": format!("{armed} (CRM watchdog {watchdog})"),
        }));
    }
    rows.extend(known_hosts(state).map(|(name, host)| agent_row(state, name, host)));
    rows.extend(state.vms().filter_map(|vm| service_row(state, vm)));
    Ok(rows.into())
}

pub(super) fn of_manager(request: &Request, state: &mut State) -> ApiResult<Value> {
    let quorate = u8::from(state.has_quorum(&request.receiver)).to_string();
    let quorum = json!({"node": request.receiver, "quorate": quorate});
    let Some(master) = state.ha_master() else { return Ok(json!({"quorum": quorum, "manager_status": {}})) };
    let services = services(state).map(|vm| {
        let service = &vm.ha_service;
        let row = json!({
            "node": vm.host, "state": service.state, "target": service.target, "maintenance_node": service.home,
            "uid": digest_of(&(vm.incarnation, &vm.host, service.state))[..22],
        });
        (state.sid(vm.vmid), without_nulls(row))
    });
    let agents = known_hosts(state).map(|(name, host)| {
        let mode = if host.in_maintenance { "maintenance" } else { "active" };
        let doing = if host.in_maintenance || is_active(state, host) { mode } else { "wait_for_agent_lock" };
        (name, json!({"mode": mode, "state": doing, "results": {}, "timestamp": Report::of(state, host).timestamp}))
    });
    let manager = json!({
        "master_node": master,
        "timestamp": Report::of(state, state.host(master)?).timestamp,
        "node_status": Value::from_iter(known_hosts(state).map(|(name, _)| (name, state.ha_state_of_host(name)))),
        "service_status": Value::from_iter(services),
    });
    Ok(json!({"quorum": quorum, "manager_status": manager, "lrm_status": Value::from_iter(agents)}))
}
