//! Calls about the whole cluster.

use serde_json::{Value, json};

use super::nodes;
use super::request::{Request, without_nulls};
use crate::PciMapping;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{Sample, State, Vm};

pub(super) fn version(_: &Request, state: &mut State) -> ApiResult<Value> {
    let (version, repoid) = state.version.package();
    Ok(json!({"version": version, "release": state.version.release(), "repoid": repoid}))
}

pub(super) fn permissions(request: &Request, state: &mut State) -> ApiResult<Value> {
    let subject = request.get("userid").unwrap_or(&request.token);
    if subject != request.token {
        state.caller(&request.token).need("/access", &["Sys.Audit"])?;
    }
    let caller = state.caller(subject);
    if let Some(path) = request.get("path") {
        return Ok(json!({path: caller.privileges_on(path)}));
    }
    let usual = ["/", "/access", "/access/groups", "/nodes", "/pool", "/sdn", "/storage", "/vms"];
    let pooled_vms = state.vms().filter(|vm| vm.pool.is_some()).map(|vm| format!("/vms/{}", vm.vmid));
    let pooled_storages = state.pools.values().flat_map(|pool| &pool.storages);
    let paths = (usual.into_iter().map(String::from))
        .chain(caller.acl_paths().cloned())
        .chain(pooled_vms)
        .chain(pooled_storages.map(|storage| format!("/storage/{storage}")));
    let rights = paths.map(|path| (caller.privileges_on(&path), path)).filter(|(held, _)| !held.is_empty());
    Ok(rights.map(|(held, path)| (path, json!(held))).collect())
}

pub(super) fn resources(request: &Request, state: &mut State) -> ApiResult<Value> {
    let wanted = |kind| request.get("type").is_none_or(|wanted| wanted == kind);
    let mut rows = Vec::new();
    if wanted("vm") {
        state.sample_all();
        let caller = state.caller(&request.token);
        for vm in state.vms_seen_from(&request.receiver) {
            if !caller.has(&format!("/vms/{}", vm.vmid), &["VM.Audit"]) {
                continue;
            }
            let mut row = sampled_row(state, &request.receiver, vm);
            let pool = vm.pool.as_ref().filter(|pool| caller.has(&format!("/pool/{pool}"), &["Pool.Audit"]));
            row["pool"] = json!(pool);
            row["tags"] = vm.get("tags").into();
            row["lock"] = vm.get("lock").into();
            row["hastate"] = vm.ha.as_deref().map(|wanted| vm.ha_service.state.unwrap_or(wanted)).into();
            rows.push(without_nulls(row));
        }
    }
    if wanted("node") {
        rows.extend(nodes::rows(request, state).map(|(name, mut row)| {
            row["cgroup-mode"] = 2.into();
            row["hastate"] = state.ha_has_run().then(|| state.ha_state_of_host(name)).into();
            without_nulls(row)
        }));
    }
    if wanted("storage") {
        rows.extend(storage_rows(request, state));
    }
    if request.get("type").is_none() {
        let caller = state.caller(&request.token);
        let pools = state.pools.keys().filter(|pool| caller.has(&format!("/pool/{pool}"), &["Pool.Audit"]));
        rows.extend(pools.map(|pool| json!({"id": format!("/pool/{pool}"), "type": "pool", "pool": pool})));
    }
    Ok(rows.into())
}

/// What the inventory and a pool's list both show of a VM.
pub(super) fn sampled_row(state: &State, viewer: &str, vm: &Vm) -> Value {
    let kind = if vm.container { "lxc" } else { "qemu" };
    let mut row = match state.last_sample(viewer, vm) {
        None => json!({"status": "unknown"}),
        Some(Sample { name, template, status, uptime, cpus, memory, disk }) => without_nulls(json!({
            "name": name,
            "status": status,
            "template": u8::from(template),
            "uptime": uptime.unwrap_or(0),
            "maxcpu": cpus,
            "cpu": uptime.map_or(0.0, |_| 0.05),
            "maxmem": memory,
            "mem": uptime.map_or(0, |_| memory / 2),
            "memhost": (state.version.major() == 9).then(|| uptime.map_or(0, |_| memory / 2)),
            "maxdisk": disk,
            "disk": 0,
            "diskread": 0,
            "diskwrite": 0,
            "netin": 0,
            "netout": 0,
        })),
    };
    row["id"] = format!("{kind}/{}", vm.vmid).into();
    row["type"] = kind.into();
    row["vmid"] = vm.vmid.into();
    row["node"] = json!(vm.host);
    row
}

fn storage_rows(request: &Request, state: &State) -> Vec<Value> {
    let caller = state.caller(&request.token);
    let mut rows = Vec::new();
    for (name, storage) in &state.storages {
        if !caller.has(&format!("/storage/{name}"), &["Datastore.Audit"]) {
            continue;
        }
        for node in state.hosts.keys().filter(|node| storage.is_on(node)) {
            let is_sampled = state.has_storage_sample(&request.receiver, node, name);
            let (used, total) = is_sampled.then(|| state.usage(node, storage)).unzip();
            rows.push(without_nulls(json!({
                "id": format!("storage/{node}/{name}"),
                "type": "storage",
                "node": node,
                "storage": name,
                "plugintype": storage.kind.name(),
                "content": storage.content.join(","),
                "shared": u8::from(storage.shared),
                "status": if is_sampled { "available" } else { "unknown" },
                "disk": used,
                "maxdisk": total,
            })));
        }
    }
    rows
}

pub(super) fn next_id(request: &Request, state: &mut State) -> ApiResult<Value> {
    let mut taken = state.vms_seen_from(&request.receiver).into_iter().map(|vm| vm.vmid);
    let vmid = match request.number("vmid") {
        Some(vmid) if taken.any(|taken| taken == vmid) => {
            return Err(ApiError::parameter("vmid", format!("VM {vmid} already exists")));
        }
        Some(vmid) => vmid,
        None => taken.fold(100, |free, vmid| free + u32::from(vmid == free)),
    };
    Ok(vmid.to_string().into())
}

pub(super) fn status(request: &Request, state: &mut State) -> ApiResult<Value> {
    let cluster = json!({
        "type": "cluster",
        "id": "cluster",
        "name": "pve-sim",
        "nodes": state.hosts.len(),
        "quorate": u8::from(state.has_quorum(&request.receiver)),
        "version": state.hosts.len(),
    });
    let hosts = state.hosts.iter().enumerate().map(|(index, (name, host))| {
        json!({
            "type": "node",
            "id": format!("node/{name}"),
            "name": name,
            "nodeid": index + 1,
            "ip": host.address,
            "level": "",
            "online": u8::from(state.reaches(&request.receiver, name)),
            "local": u8::from(*name == request.receiver),
        })
    });
    Ok((state.hosts.len() > 1).then_some(cluster).into_iter().chain(hosts).collect())
}

const SEE_MAPPING: &[&str] = &["Mapping.Modify", "Mapping.Use", "Mapping.Audit"];

pub(super) fn may_see_mapping(request: &Request, state: &State) -> ApiResult<()> {
    state.caller(&request.token).need(&format!("/mapping/pci/{}", request.text("id")), SEE_MAPPING)
}

pub(super) fn pci_mappings(request: &Request, state: &mut State) -> ApiResult<Value> {
    let caller = state.caller(&request.token);
    let visible = |mapping: &&PciMapping| caller.has(&format!("/mapping/pci/{}", mapping.id), SEE_MAPPING);
    let rows = state.pci_mappings.values().filter(visible).map(|mapping| {
        let mut row = mapping_row(state, mapping);
        if let Some(host) = request.get("check-node") {
            let missing = json!({"severity": "warning", "message": format!("No mapping for node {host}.")});
            row["checks"] = if mapping.devices.contains_key(host) { json!([]) } else { json!([missing]) };
        }
        row
    });
    Ok(rows.collect())
}

pub(super) fn pci_mapping(request: &Request, state: &mut State) -> ApiResult<Value> {
    match state.pci_mappings.get(request.text("id")) {
        Some(mapping) => Ok(mapping_row(state, mapping)),
        None => fail!("mapping '{}' not found", request.text("id")),
    }
}

fn mapping_row(state: &State, mapping: &PciMapping) -> Value {
    let bus = state.pci_mappings.keys().filter(|id| **id <= mapping.id).count();
    let map = mapping.devices.iter().flat_map(|(host, count)| {
        (0..*count).map(move |slot| format!("id=10de:2231,node={host},path=0000:{bus:02x}:{slot:02x}.0"))
    });
    let mdev = mapping.mdev.then_some(1);
    let live = state.live_migration_mappings.contains(&mapping.id).then_some(1);
    without_nulls(json!({
        "id": mapping.id, "type": "pci", "map": Vec::from_iter(map), "mdev": mdev,
        "live-migration-capable": live,
    }))
}
