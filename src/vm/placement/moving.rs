//! Where a VM that exists can run: the host that it migrates to, and those that HA may recover it on.

use std::collections::{BTreeMap, BTreeSet};

use super::{Fit, Resources, best, check_bridges, check_open, check_size, full, loads};
use crate::{
    api::State,
    datacenter::{Bridges, Vm},
    proxmox::{Host, Inventory, StorageRow, Vmid},
    vm::{Desired, spec::desired::HostRules},
};

/// Whether the guest sees its host's own processors, and so may crash on any others.
pub(crate) fn has_host_cpu(vm: &Vm) -> bool {
    matches!(vm.config.properties("cpu").main("cputype"), Some("host" | "max"))
}

/// The best host for `vm`, which nothing pins. Proxmox itself checks neither bridges, memory nor processors.
/// `cpu_models` are needed only for a VM that [has its host's](has_host_cpu).
pub(crate) fn choose_target(
    desired: &Desired,
    resources: Resources<'_>,
    vm: &Vm,
    cpu_models: &BTreeMap<Host, String>,
    failed: &[Host],
) -> Result<Host, State> {
    let inventory = resources.inventory;
    best(desired, inventory, &loads(desired, resources, Some(vm.at.vmid)), failed, |host, load| {
        let storages = storages_on(vm, inventory, host)?;
        if let Some(inactive) = storages.iter().find(|storage| !storage.available) {
            return Err(full(format!("storage {} is not active", inactive.name)));
        }
        check_bridges(&vm.config.indexed("net"), resources.bridges, host)?;
        let model = cpu_models.get(host);
        if has_host_cpu(vm) && (model.is_none() || model != cpu_models.get(&vm.at.host)) {
            return Err(State::invalid(
                "the VM has the CPU type host, and these processors are not known to be the same",
            ));
        }
        check_size(desired, &inventory.hosts[host], &vm.config, load)?;
        let is_doubtful = storages.iter().any(|storage| resources.storage_facts.has_failed(storage));
        Ok(Fit { how: host.clone(), is_doubtful, roomy: true })
    })
}

/// What a machine that takes the place of `leaving` may be. A control plane puts it in any of its emptiest open domains.
pub(crate) fn replacements(desired: &Desired, resources: Resources<'_>, leaving: Vmid) -> Vec<Desired> {
    let (inventory, loads) = (resources.inventory, loads(desired, resources, Some(leaving)));
    let is_open = |rules: &HostRules| {
        inventory.hosts.keys().any(|host| rules.allow(host) && check_open(desired, inventory, host).is_ok())
    };
    let siblings = |rules: &HostRules| {
        loads.iter().filter(|(host, _)| rules.allow(host)).map(|(_, load)| load.siblings).sum::<usize>()
    };
    let open: Vec<_> = desired
        .hosts
        .in_each_domain()
        .filter(|rules| desired.identity.is_control_plane && is_open(rules))
        .collect();
    let Some(fewest) = open.iter().map(siblings).min() else { return vec![desired.clone()] };
    open.into_iter()
        .filter(|rules| siblings(rules) == fewest)
        .map(|hosts| Desired { hosts, ..desired.clone() })
        .collect()
}

/// The hosts that the spec allows, and that have the VM's storages and bridges. The VM's own is always among them, or
/// HA would move it at once. So is a cordoned one, or HA would empty that in no order.
pub(crate) fn recovery_hosts(
    desired: &Desired,
    inventory: &Inventory,
    bridges: &Bridges,
    vm: &Vm,
) -> BTreeSet<Host> {
    let can_run = |host: &&Host| {
        desired.hosts.allow(host)
            && storages_on(vm, inventory, host).is_ok()
            && check_bridges(&vm.config.indexed("net"), bridges, host).is_ok()
    };
    inventory.hosts.keys().filter(can_run).chain([&vm.at.host]).cloned().collect()
}

/// The storages of the VM's drives, as `host` has them.
fn storages_on<'a>(vm: &Vm, inventory: &'a Inventory, host: &Host) -> Result<Vec<&'a StorageRow>, State> {
    let volumes = vm.config.drives().into_iter().filter_map(|drive| drive.volume());
    let find = |name: &str| {
        inventory.storage(host, name).ok_or_else(|| State::invalid(format!("it has no storage {name}")))
    };
    volumes.map(|volume| find(volume.storage())).collect()
}
