//! What Proxmox tells before a migration. It checks no bridge, memory or ISO, nor that a host is up.

use serde_json::{Value, json};

use crate::api::ha;
use crate::api::request::{Request, without_nulls};
use crate::error::ApiResult;
use crate::model::{LocalVolume, Reference, State, Vm};

fn disk_row(state: &State, vm: &Vm, LocalVolume { key, drive, reference }: &LocalVolume) -> Value {
    let (is_attached, is_unused) = (*reference == Reference::Attached, *reference == Reference::Unused);
    without_nulls(json!({
        "volid": drive.head,
        "drivename": (!is_unused).then_some(key),
        "size": state.volume(&vm.host, &drive.head).ok().filter(|_| !is_unused).map(|volume| volume.size),
        "cdrom": u8::from(drive.is_cdrom()),
        "is_cloudinit": u8::from(drive.is_cloud_init()),
        "is_tpmstate": u8::from(key == "tpmstate0"),
        "is_vmstate": u8::from(key == "vmstate"),
        "is_attached": u8::from(is_attached),
        "is_unused": u8::from(is_unused),
        "referenced_in_pending": (*reference == Reference::Pending).then_some(1),
        "replicate": 1,
        "shared": 0,
    }))
}

/// It is empty if the host is allowed.
fn obstacles(state: &State, vm: &Vm, host: &str) -> Value {
    let storages = vm.storages().into_iter().filter(|name| state.storage(host, name).is_err());
    let lists = [
        ("unavailable_storages", Value::from_iter(storages)),
        ("unavailable-resources", state.unmapped_on(vm, host).into()),
        ("blocking-ha-resources", ha::blocker_rows(state, vm.vmid, host).into()),
    ];
    lists.into_iter().filter(|(_, list)| list.get(0).is_some()).collect()
}

pub(in crate::api) fn precondition(request: &Request, state: &mut State) -> ApiResult<Value> {
    state.check_quorum(request.host())?;
    let vm = state.load(request.host(), request.vmid())?;
    vm.check_unlocked()?;
    let (devices, is_9) = (state.devices(vm), state.version.major() == 9);
    // A mapped PCI device holds only a VM that runs.
    let holding = devices.iter().filter(|device| {
        let is_mapped_pci = device.mapping.is_some() && device.key.starts_with("hostpci");
        !is_mapped_pci || vm.is_running() && !device.migrates_live
    });
    let mapped = || devices.iter().filter(|device| device.mapping.is_some());
    let mapping_info = mapped().map(|device| {
        let live = device.migrates_live.then_some(1);
        (device.key, without_nulls(json!({"name": device.mapping, "live-migration": live})))
    });
    let dependents = (is_9 && vm.is_ha_managed())
        .then(|| Vec::from_iter(state.ha_peers(vm.vmid).together.iter().map(|peer| state.sid(peer.vmid))));
    let others = || state.hosts.keys().filter(|host| **host != vm.host);
    Ok(without_nulls(json!({
        "running": u8::from(vm.is_running()),
        "allowed_nodes": Vec::from_iter(others().filter(|host| obstacles(state, vm, host) == json!({}))),
        "not_allowed_nodes": Value::from_iter(others().map(|host| (host, obstacles(state, vm, host)))),
        "local_disks": Vec::from_iter(state.local_volumes(vm).iter().map(|volume| disk_row(state, vm, volume))),
        "local_resources": Vec::from_iter(holding.map(|device| device.key)),
        "mapped-resources": Vec::from_iter(mapped().map(|device| device.key)),
        "mapped-resource-info": Value::from_iter(mapping_info),
        "dependent-ha-resources": dependents,
        "has-dbus-vmstate": is_9.then_some(1),
    })))
}
