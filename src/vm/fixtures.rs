//! A small Proxmox cluster and a machine's spec, for the tests of placement and of the planner.

use serde_json::{Value, json};

use super::{Desired, spec::desired::Identity};
use crate::{
    api::units::GIB,
    datacenter::Vm,
    proxmox::{HostRow, Inventory, StorageRow, VmRef, VmRow, Vmid},
};

/// Three idle hosts with 8 CPUs and 64 GiB. Each has `local` for files, `local-lvm` for disks and `shared` for both.
pub fn inventory() -> Inventory {
    let mut inventory = Inventory::default();
    for host in ["pve1", "pve2", "pve3"] {
        inventory.hosts.insert(
            host.into(),
            HostRow { online: true, memory: Some(64 * GIB), cpus: Some(8), ..HostRow::default() },
        );
        for (name, content) in [("local", "iso"), ("local-lvm", "images"), ("shared", "images,iso,import")] {
            inventory.storages.push(StorageRow {
                name: name.into(),
                kind: String::new(),
                host: host.into(),
                shared: name == "shared",
                available: true,
                content: content.split(',').map(str::to_owned).collect(),
                free: Some(1000 * GIB),
            });
        }
    }
    inventory
        .vms
        .insert(Vmid(9000), VmRow { is_template: true, running: Some(false), ..running("pve1", 9000, 4) });
    inventory
}

pub fn at(host: &str, vmid: u32) -> VmRef {
    VmRef { host: host.into(), vmid: Vmid(vmid) }
}

/// The inventory's row for a running VM with `gib` of memory.
pub fn running(host: &str, vmid: u32, gib: u64) -> VmRow {
    VmRow {
        halted: None,
        at: at(host, vmid),
        is_container: false,
        is_template: false,
        name: None,
        running: Some(true),
        uptime: None,
        memory: gib * GIB,
        tags: Vec::new(),
        lock: None,
        ha: None,
    }
}

/// A VM with 4 GiB, a NIC and a disk of 10 GiB on `shared`, and whatever `settings` add or replace.
pub fn vm(at: VmRef, settings: &[(&str, &str)]) -> Vm {
    let usual = [("memory", "4096"), ("net0", "virtio,bridge=vmbr0"), ("scsi0", "shared:disk-0,size=10G")];
    Vm { at, config: usual.iter().chain(settings).copied().collect() }
}

pub fn template() -> Vm {
    vm(at("pve1", 9000), &[("template", "1")])
}

/// A worker named `m`. It is a clone of the template unless `machine` has a source.
pub fn desired(mut machine: Value, cluster: Value) -> Desired {
    if machine["source"].is_null() {
        machine["source"] = json!({ "template": { "vmid": 9000 } });
    }
    let identity = Identity { name: "m".into(), group: "workers".into(), ..Identity::default() };
    Desired::new(
        identity,
        &serde_json::from_value(machine).unwrap(),
        &serde_json::from_value(cluster).unwrap(),
    )
    .unwrap()
}
