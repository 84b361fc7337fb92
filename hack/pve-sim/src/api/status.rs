//! A VM's live status.

use serde_json::{Value, json};

use super::request::{Request, merged, without_nulls};
use crate::Version;
use crate::error::ApiResult;
use crate::model::{Sample, State, Vm, drives};

/// `status` is `running` whenever QEMU has a process, whatever the guest does.
pub(super) fn row(vm: &Vm, version: Version) -> Value {
    let Sample { name, template, uptime, cpus, memory, disk, .. } = Sample::of(vm);
    let used = uptime.map_or(0, |_| memory / 2);
    let mut row = json!({
        "vmid": vm.vmid,
        "name": name,
        "status": if vm.is_running() { "running" } else { "stopped" },
        "uptime": uptime.unwrap_or(0),
        "cpus": cpus,
        "cpu": uptime.map_or(0.0, |_| 0.05),
        "maxmem": memory,
        "mem": used,
        "memhost": (version.major() == 9).then_some(used),
        "maxdisk": disk,
        "disk": 0,
        "netin": 0,
        "netout": 0,
        "pid": uptime.map(|_| 10_000 + vm.incarnation * 100 + u64::from(vm.boots)),
        "lock": vm.get("lock"),
        "tags": vm.get("tags"),
        "serial": vm.config.keys().any(|key| key.starts_with("serial")).then_some(1),
        "template": template.then_some(1),
    });
    for resource in ["cpu", "io", "memory"].iter().filter(|_| vm.is_running() && version.major() == 9) {
        row[format!("pressure{resource}some")] = 0.into();
        row[format!("pressure{resource}full")] = 0.into();
    }
    without_nulls(row)
}

/// QEMU's name for the machine type that the VM runs with.
pub(super) fn running_machine(vm: &Vm, version: Version) -> String {
    let (major, minor, _) = version.qemu();
    match vm.main_value("machine", "type").as_deref() {
        None | Some("" | "pc") => format!("pc-i440fx-{major}.{minor}"),
        Some("q35") => format!("pc-q35-{major}.{minor}"),
        Some(pinned) => pinned.into(),
    }
}

pub(super) fn current(request: &Request, state: &mut State) -> ApiResult<Value> {
    let (host, vmid) = (request.host(), request.vmid());
    let vm = state.stray(host, vmid).map_or_else(|| state.load(host, vmid), Ok)?;
    let mut row = row(vm, state.version);
    row["qmpstatus"] = vm.run_state().into();
    row["agent"] = vm.agent_enabled().then_some(1).into();
    row["ha"] = if vm.is_ha_managed() {
        json!({"managed": 1, "state": vm.ha_service.state})
    } else {
        json!({"managed": 0})
    };
    if vm.is_running() {
        let (major, minor, patch) = state.version.qemu();
        let taps =
            (0..vm.nics().len()).map(|n| (format!("tap{}i{n}", vm.vmid), json!({"netin": 0, "netout": 0})));
        let disks = drives(&vm.config).map(|(key, _)| (key, json!({"rd_bytes": 0, "wr_bytes": 0})));
        let of_qemu = json!({
            "running-qemu": format!("{major}.{minor}.{patch}"),
            "running-machine": running_machine(vm, state.version),
            "diskread": 0,
            "diskwrite": 0,
            "nics": Value::from_iter(taps),
            "blockstat": Value::from_iter(disks),
        });
        row = merged(row, of_qemu);
    }
    Ok(without_nulls(row))
}
