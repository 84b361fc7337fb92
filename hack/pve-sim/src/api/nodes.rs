//! Calls about hosts.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::request::{Request, merged, without_nulls};
use super::status;
use crate::error::{ApiError, ApiResult};
use crate::model::{HostState, State};
use crate::tls::Authority;

/// Bytes in use on each host: half of what its running guests may have.
fn memory_in_use(state: &State) -> BTreeMap<&str, u64> {
    let mut used = BTreeMap::new();
    for vm in state.vms().filter(|vm| vm.is_running()) {
        *used.entry(vm.host.as_str()).or_default() += vm.memory_mib() << 19;
    }
    used
}

/// Each host's name and row. A lost host keeps its capacity for as long as its last sample is kept.
pub(super) fn rows<'a>(request: &'a Request, state: &'a State) -> impl Iterator<Item = (&'a String, Value)> {
    let (caller, used) = (state.caller(&request.token), memory_in_use(state));
    state.hosts.iter().map(move |(name, host)| {
        let is_online = state.reaches(&request.receiver, name);
        let status = if is_online { "online" } else { "offline" };
        let mut row = json!({"id": format!("node/{name}"), "type": "node", "node": name, "status": status});
        if !state.has_samples(&request.receiver, name) {
            return (name, row);
        }
        row["level"] = "".into();
        if caller.has(&format!("/nodes/{name}"), &["Sys.Audit"]) {
            let total = host.spec.memory_mib << 20;
            row["maxmem"] = total.into();
            row["maxcpu"] = host.spec.cpus.into();
            row["maxdisk"] = (100_u64 << 30).into();
            if is_online {
                row["mem"] = used.get(name.as_str()).map_or(0, |used| total.min(*used)).into();
                row["cpu"] = 0.05.into();
                row["disk"] = (5_u64 << 30).into();
                row["uptime"] = state.elapsed().as_secs().into();
            }
        }
        (name, row)
    })
}

fn authority<'a>(request: &'a Request, state: &State) -> ApiResult<&'a Authority> {
    request.sim.authority(state).map_err(|error| ApiError::failed(error.to_string()))
}

pub(super) fn list(request: &Request, state: &mut State) -> ApiResult<Value> {
    let authority = authority(request, state)?;
    let rows = rows(request, state).map(|(name, mut row)| {
        row["ssl_fingerprint"] = json!(authority.hosts.get(name).map(|(leaf, _)| &leaf.fingerprint));
        row
    });
    Ok(rows.collect())
}

pub(super) fn status(request: &Request, state: &mut State) -> ApiResult<Value> {
    let host = &state.host(request.host())?.spec;
    let (total, (version, repoid)) = (host.memory_mib << 20, state.version.package());
    let used = memory_in_use(state).get(request.host()).map_or(0, |used| total.min(*used));
    Ok(json!({
        "uptime": state.elapsed().as_secs(),
        "cpu": 0.05,
        "cpuinfo": {"cpus": host.cpus, "cores": host.cpus, "sockets": 1, "model": "Simulated CPU"},
        "memory": {"total": total, "used": used, "free": total - used},
        "pveversion": format!("pve-manager/{version}/{repoid}"),
        "current-kernel": {"sysname": "Linux", "machine": "x86_64"},
    }))
}

/// The fields that tell a bridge's address. Proxmox gives the prefix as `netmask`.
fn address(host: &HostState, bridge: &str, is_first: bool) -> Value {
    let (cidr, gateway) = match host.spec.addresses.get(bridge) {
        Some(given) => (given.cidr.clone(), given.gateway.as_deref()),
        None if is_first && host.spec.addresses.is_empty() => (format!("{}/24", host.address), None),
        None => return Value::Null,
    };
    let (address, prefix) = cidr.split_once('/').unwrap_or((&cidr, "32"));
    without_nulls(
        json!({"method": "static", "address": address, "cidr": cidr, "netmask": prefix, "gateway": gateway}),
    )
}

/// A host's one port, and its bridges. The first has the port, and the others take VLANs.
fn interfaces(host: &HostState) -> impl Iterator<Item = Value> {
    let row = |name: &str, kind: &str, index: usize| {
        json!({
            "iface": name, "type": kind, "active": 1, "priority": 3 + index,
            "families": ["inet"], "method": "manual", "method6": "manual",
        })
    };
    let bridges = host.spec.bridges.iter().enumerate().map(move |(index, name)| {
        let own = match index {
            0 => json!({"bridge_ports": "nic0"}),
            _ => json!({"bridge_ports": "", "bridge_vlan_aware": 1, "bridge_vids": "2-4094"}),
        };
        let common = json!({"autostart": 1, "bridge_fd": "0", "bridge_stp": "off"});
        [common, own, address(host, name, index == 0)]
            .into_iter()
            .fold(row(name, "bridge", index + 1), merged)
    });
    bridges.chain([row("nic0", "eth", 0)])
}

/// A bridge or VNet is listed only to those who may see it, or one of its VLANs.
pub(super) fn network(request: &Request, state: &mut State) -> ApiResult<Value> {
    let (caller, wanted) = (state.caller(&request.token), request.get("type"));
    let is_visible = |row: &Value| {
        let path = state.acl_path_of_bridge(row["iface"].as_str().unwrap_or_default());
        let may_see = |path: &str| caller.has(path, &["SDN.Audit", "SDN.Use"]);
        row["type"] == "eth"
            || may_see(&path)
            || caller.acl_paths().any(|vlan| vlan.starts_with(&format!("{path}/")) && may_see(vlan))
    };
    let is_wanted =
        |row: &Value| wanted.is_none_or(|wanted| wanted.ends_with(row["type"].as_str().unwrap_or_default()));
    let vnets = (state.vnets.values())
        .filter(|vnet| wanted == Some("any_bridge") && vnet.hosts.iter().any(|host| host == request.host()))
        .map(|vnet| json!({"iface": vnet.name, "type": "vnet", "active": "1", "comments": null, "ipam": 0, "vlanaware": 0}));
    Ok(interfaces(state.host(request.host())?).filter(is_wanted).chain(vnets).filter(is_visible).collect())
}

pub(super) fn interface(request: &Request, state: &mut State) -> ApiResult<Value> {
    let found = interfaces(state.host(request.host())?).find(|row| row["iface"] == request.text("iface"));
    let row = found.ok_or_else(|| ApiError::parameter("iface", "interface does not exist"))?;
    Ok(without_nulls(merged(row, json!({"iface": null}))))
}

/// Proxmox looks for the host's own certificate under the name in the path, so `localhost` has none.
pub(super) fn certificates(request: &Request, state: &mut State) -> ApiResult<Value> {
    let authority = authority(request, state)?;
    let leaf = authority.hosts.get(request.text("node")).map(|(leaf, _)| ("pve-ssl.pem", leaf));
    let rows = std::iter::once(("pve-root-ca.pem", &authority.root)).chain(leaf).map(|(name, file)| {
        json!({
            "filename": name,
            "fingerprint": file.fingerprint,
            "pem": file.pem,
            "subject": file.subject,
            "issuer": authority.root.subject,
            "san": file.names,
            "notbefore": file.validity.0,
            "notafter": file.validity.1,
            "public-key-type": "id-ecPublicKey",
            "public-key-bits": 256,
        })
    });
    Ok(rows.collect())
}

fn guests(request: &Request, state: &State, containers: bool) -> impl Iterator<Item = Value> {
    let caller = state.caller(&request.token);
    (state.vms().filter(move |vm| vm.host == request.host() && vm.container == containers))
        .filter(move |vm| caller.has(&format!("/vms/{}", vm.vmid), &["VM.Audit"]))
        .map(|vm| status::row(vm, state.version))
}

pub(super) fn vms(request: &Request, state: &mut State) -> ApiResult<Value> {
    Ok(guests(request, state, false).collect())
}

pub(super) fn containers(request: &Request, state: &mut State) -> ApiResult<Value> {
    let own = json!({"type": "lxc", "swap": 0, "maxswap": 512 << 20, "diskread": 0, "diskwrite": 0});
    Ok(guests(request, state, true).map(|row| merged(row, own.clone())).collect())
}
