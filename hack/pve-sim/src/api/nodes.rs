//! Calls about hosts.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::power;
use super::request::{Request, without_nulls};
use crate::error::{ApiError, ApiResult};
use crate::model::State;

/// Bytes in use on each host: half of what its running guests may have.
fn memory_in_use(state: &State) -> BTreeMap<&str, u64> {
    let mut used = BTreeMap::new();
    for vm in state.vms().filter(|vm| vm.is_running()) {
        *used.entry(vm.host.as_str()).or_default() += vm.memory_mib() << 19;
    }
    used
}

pub(super) fn rows(request: &Request, state: &State) -> Vec<Value> {
    let (caller, used) = (state.caller(&request.token), memory_in_use(state));
    let rows = state.hosts.iter().map(|(name, host)| {
        let status = if host.is_on() { "online" } else { "offline" };
        let mut row = json!({"id": format!("node/{name}"), "type": "node", "node": name, "status": status});
        if host.is_on() && caller.has(&format!("/nodes/{name}"), &["Sys.Audit"]) {
            let total = host.spec.memory_mib << 20;
            row["maxmem"] = total.into();
            row["mem"] = used.get(name.as_str()).map_or(0, |used| total.min(*used)).into();
            row["maxcpu"] = host.spec.cpus.into();
            row["cpu"] = 0.05.into();
            row["uptime"] = state.elapsed().as_secs().into();
        }
        row
    });
    rows.collect()
}

pub(super) fn list(request: &Request, state: &mut State) -> ApiResult<Value> {
    Ok(rows(request, state).into())
}

pub(super) fn status(request: &Request, state: &mut State) -> ApiResult<Value> {
    let host = &state.host(request.host())?.spec;
    let total = host.memory_mib << 20;
    let used = memory_in_use(state).get(request.host()).map_or(0, |used| total.min(*used));
    Ok(json!({
        "uptime": state.elapsed().as_secs(),
        "cpu": 0.05,
        "cpuinfo": {"cpus": host.cpus, "cores": host.cpus, "sockets": 1, "model": "Simulated CPU"},
        "memory": {"total": total, "used": used, "free": total - used},
        "pveversion": format!("pve-manager/{}.1/0000000000000000", state.version.release()),
        "current-kernel": {"sysname": "Linux", "machine": "x86_64"},
    }))
}

/// A bridge is listed only to those who may see it, or one of its VLANs.
pub(super) fn network(request: &Request, state: &mut State) -> ApiResult<Value> {
    let caller = state.caller(&request.token);
    let visible = |bridge: &&String| {
        let path = format!("/sdn/zones/localnetwork/{bridge}");
        let may_see = |path: &str| caller.has(path, &["SDN.Audit", "SDN.Use"]);
        may_see(&path)
            || caller.acl_paths().any(|vlan| vlan.starts_with(&format!("{path}/")) && may_see(vlan))
    };
    let bridges = state.host(request.host())?.spec.bridges.iter().filter(visible);
    let rows = (bridges.map(|bridge| (bridge.as_str(), "bridge")))
        .chain([("eno1", "eth")])
        .filter(|(_, kind)| request.get("type").is_none_or(|wanted| wanted.ends_with(kind)))
        .map(|(name, kind)| json!({"iface": name, "type": kind, "active": 1, "autostart": 1, "method": "manual"}));
    Ok(rows.collect())
}

pub(super) fn certificates(request: &Request, state: &mut State) -> ApiResult<Value> {
    let authority = request.sim.authority(state).map_err(|error| ApiError::failed(error.to_string()))?;
    let leaf = authority.hosts.get(request.host()).map(|(leaf, _)| ("pve-ssl.pem", leaf));
    let files = std::iter::once(("pve-root-ca.pem", &authority.root)).chain(leaf);
    Ok(files
        .map(|(name, file)| json!({"filename": name, "fingerprint": file.fingerprint, "pem": file.pem}))
        .collect())
}

pub(super) fn vms(request: &Request, state: &mut State) -> ApiResult<Value> {
    let caller = state.caller(&request.token);
    let here = state.vms().filter(|vm| vm.host == request.host() && !vm.container);
    let visible = here.filter(|vm| caller.has(&format!("/vms/{}", vm.vmid), &["VM.Audit"]));
    Ok(visible.map(|vm| without_nulls(power::status_row(vm))).collect())
}
