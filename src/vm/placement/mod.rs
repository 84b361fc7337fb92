//! Choosing a host and a VMID for a new VM, or saying why there is none. No I/O.
//!
//! Each allowed host is checked for the template, storage, memory and devices. Among those that fit, the one with the
//! fewest machines of the same group wins, so that a group is spread over failure domains and hosts.

pub(crate) mod storage;
#[cfg(test)]
mod tests;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use self::storage::Purpose;
#[doc(hidden)]
#[deprecated]
pub use super::released::placement::{Survey, pick_vmid, place};
use super::{
    Desired,
    record::Origin,
    spec::{
        hardware::mapped_devices,
        source::{self, Source},
    },
};
pub use crate::datacenter::Devices;
use crate::{
    api::{
        Reason, State,
        source::CloneMode,
        units::{GIB, show_size},
    },
    datacenter::{Reservations, Share, Vm},
    proxmox::{Host, Inventory, StorageRow, VmConfig, Vmid, Volid},
};

/// The Proxmox CSI plugin keeps its volumes under this VMID, and destroying a VM may free them.
const CSI_VMID: u32 = 9999;
/// A guess at what an image takes once imported; its size is not known before.
const IMAGE_BYTES: u64 = 4 * GIB;

/// What the Proxmox cluster has, and how much of it is taken.
#[derive(Clone, Copy)]
pub(crate) struct Resources<'a> {
    pub inventory: &'a Inventory,
    /// The [candidates](source::Selector::candidates) for the template.
    pub templates: &'a [Vm],
    pub devices: &'a Devices,
    pub reservations: &'a Reservations,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub host: Host,
    pub origin: Origin,
    pub share: Share,
}

/// What a host carries: its running VMs, and our machines that are about to run.
#[derive(Clone, Default)]
struct Load {
    memory: u64,
    incoming_disk: u64,
    siblings: usize,
}

struct Fit {
    placement: Placement,
    /// The disks would fit at their full size, and not only because they are thin.
    roomy: bool,
}

/// The best host. Those in `failed` come last, the latest of them last of all.
pub(crate) fn choose_host(
    desired: &Desired,
    resources: Resources<'_>,
    failed: &[Host],
) -> Result<Placement, State> {
    let inventory = resources.inventory;
    let copies = template_copies(desired, resources)?;
    let loads = loads(desired, resources);
    let load = |host: &Host| loads.get(host).cloned().unwrap_or_default();
    let siblings_in_domain = |host: &Host| -> usize {
        // A host that is in no failure domain counts as a domain of its own.
        let domain = desired.hosts.domain_of(host);
        let is_near =
            |other: &Host| other == host || (domain.is_some() && desired.hosts.domain_of(other) == domain);
        let others = loads.iter().filter(|(other, _)| is_near(other));
        others.map(|(_, load)| load.siblings).sum()
    };
    let (mut fits, mut refusals) = (Vec::new(), Vec::new());
    for host in inventory.hosts.keys().filter(|host| desired.hosts.allow(host)) {
        match fit(desired, resources, &copies, host, &load(host)) {
            Ok(fit) => fits.push(fit),
            Err(why) => refusals.push((host, why)),
        }
    }
    let best = fits.into_iter().min_by_key(|Fit { placement: Placement { host, .. }, roomy }| {
        let load = load(host);
        let free = i128::from(inventory.hosts[host].memory.unwrap_or(0)) - i128::from(load.memory);
        (
            failed.iter().rposition(|other| other == host),
            !roomy,
            siblings_in_domain(host),
            load.siblings,
            Reverse(free),
        )
    });
    best.map(|fit| fit.placement).ok_or_else(|| explain(desired, inventory, refusals))
}

/// How the VM would be made on `host`, or why that host cannot take it.
pub(crate) fn try_host(desired: &Desired, resources: Resources<'_>, host: &Host) -> Result<Placement, State> {
    let load = loads(desired, resources).remove(host).unwrap_or_default();
    Ok(fit(desired, resources, &template_copies(desired, resources)?, host, &load)?.placement)
}

fn template_copies<'a>(desired: &Desired, resources: Resources<'a>) -> Result<Vec<&'a Vm>, State> {
    match &desired.source {
        Source::Template(selector, _) => selector.copies(resources.templates, resources.inventory),
        Source::Image(_) => Ok(Vec::new()),
    }
}

fn loads<'a>(desired: &Desired, resources: Resources<'a>) -> BTreeMap<&'a Host, Load> {
    let mut loads = BTreeMap::<_, Load>::new();
    for vm in resources.inventory.vms.values().filter(|vm| vm.running == Some(true)) {
        loads.entry(&vm.at.host).or_default().memory += vm.memory;
    }
    for reservation in resources.reservations.iter().filter(|reservation| reservation.active) {
        let load = loads.entry(&reservation.at.host).or_default();
        load.siblings += usize::from(reservation.share.group == desired.identity.group);
        if resources.inventory.vms.get(&reservation.at.vmid).is_none_or(|vm| vm.running != Some(true)) {
            load.memory += reservation.share.memory;
            load.incoming_disk += reservation.share.disk;
        }
    }
    loads
}

fn fit(
    desired: &Desired,
    resources: Resources<'_>,
    copies: &[&Vm],
    host: &Host,
    load: &Load,
) -> Result<Fit, State> {
    let (inventory, hardware) = (resources.inventory, &desired.hardware);
    if !inventory.is_online(host) {
        return Err(State::new(Reason::HostUnreachable, "offline"));
    }
    storage::choose(inventory, host, Purpose::Seed, desired.seed_storage.as_deref())?;
    let nothing = VmConfig::default();
    let (origin, template, disks, copied) = match &desired.source {
        Source::Template(_, mode) => {
            let template = template_for(desired, copies, host, inventory)?;
            let root = template.config.root_disk();
            let (own, size) =
                (root.as_ref().and_then(|disk| disk.volume()), root.map_or(0, |disk| disk.size_bytes()));
            let named = hardware.storage.as_deref().filter(|_| *mode == CloneMode::Full);
            let disks =
                storage::choose(inventory, host, Purpose::Disk, named.or(own.as_ref().map(Volid::storage)))?;
            (
                Origin::Template(template.at.clone()),
                &template.config,
                disks,
                if *mode == CloneMode::Full { size } else { 0 },
            )
        }
        Source::Image(image) => {
            let files = storage::choose(inventory, host, Purpose::Image, image.storage.as_deref())?;
            let disks = storage::choose(inventory, host, Purpose::Disk, hardware.storage.as_deref())?;
            let volume = Volid::new(&files.name, "import", &image.file_name);
            (Origin::Image { volume, storage: disks.name.clone() }, &nothing, disks, IMAGE_BYTES)
        }
    };
    hardware.check(template).map_err(State::invalid)?;
    let share = Share {
        group: desired.identity.group.clone(),
        memory: hardware.memory_with(template),
        disk: hardware.root_size_with(template),
        devices: hardware
            .devices
            .iter()
            .filter(|device| device.mdev.is_none())
            .map(|device| device.mapping.to_string())
            .collect(),
    };
    check_size(desired, inventory, host, template, load)?;
    check_devices(desired, resources, host, &share)?;
    check_room(disks, copied)?;
    let mut roomy = check_room(disks, share.disk + load.incoming_disk).is_ok();
    for disk in &hardware.data_disks {
        let named = disk.storage.as_ref().or(hardware.storage.as_ref()).unwrap_or(&disks.name);
        roomy &= check_room(storage::choose(inventory, host, Purpose::Disk, Some(named))?, disk.size).is_ok();
    }
    Ok(Fit { placement: Placement { host: host.clone(), origin, share }, roomy })
}

fn template_for<'a>(
    desired: &Desired,
    copies: &[&'a Vm],
    host: &Host,
    inventory: &Inventory,
) -> Result<&'a Vm, State> {
    let template = source::copy_for(host, copies, inventory).ok_or_else(|| {
        State::invalid(
            "no copy of the template, whose volumes (ISOs included) are on storage that is not shared, or that the token cannot see",
        )
    })?;
    if template.config.root_disk().is_none() {
        return Err(State::invalid(format!("source.template: {} has no disk", template.at)));
    }
    if !desired.network.has_nic(&template.config) {
        return Err(State::invalid(format!("interfaces: {} has no NIC, so list one here", template.at)));
    }
    Ok(template)
}

fn check_size(
    desired: &Desired,
    inventory: &Inventory,
    host: &Host,
    template: &VmConfig,
    load: &Load,
) -> Result<(), State> {
    let (row, percent) = (&inventory.hosts[host], desired.max_memory_percent);
    let (cpus, memory) = (desired.hardware.cpus_with(template), desired.hardware.memory_with(template));
    if let Some(has) = row.cpus.filter(|has| *has < cpus) {
        return Err(State::invalid(format!("cpu: {cpus} are wanted, and it has {has}")));
    }
    match row.memory {
        Some(total)
            if percent > 0 && load.memory.saturating_add(memory) > total.saturating_mul(percent) / 100 =>
        {
            let [used, memory, total] = [load.memory, memory, total].map(show_size);
            Err(full(format!(
                "{used} of memory in use + {memory} wanted is above {percent}% of {total} (placement.maxMemoryPercent)"
            )))
        }
        _ => Ok(()),
    }
}

fn check_room(storage: &StorageRow, wanted: u64) -> Result<(), State> {
    match storage.free.filter(|free| *free < wanted) {
        Some(free) => Err(full(format!(
            "storage {} has {} free, and {} is wanted",
            storage.name,
            show_size(free),
            show_size(wanted)
        ))),
        None => Ok(()),
    }
}

fn check_devices(
    desired: &Desired,
    resources: Resources<'_>,
    host: &Host,
    share: &Share,
) -> Result<(), State> {
    for mapping in desired.hardware.devices.iter().map(|device| device.mapping.as_str()) {
        let known = resources.devices.mappings.iter().find(|known| known.id == mapping).ok_or_else(|| {
            State::invalid(format!(
                "pciDevices: there is no mapping {mapping}, or the token lacks Mapping.Use on it"
            ))
        })?;
        let has = *known
            .devices
            .get(host)
            .ok_or_else(|| State::invalid(format!("no device of the mapping {mapping}")))?;
        let count = |devices: &[String]| devices.iter().filter(|device| *device == mapping).count();
        let holders = resources.devices.holders.iter().filter(|vm| vm.at.host == *host);
        let mut held: BTreeMap<_, _> =
            holders.map(|vm| (vm.at.vmid, count(&mapped_devices(&vm.config).collect::<Vec<_>>()))).collect();
        let reservations = resources
            .reservations
            .iter()
            .filter(|reservation| reservation.active && reservation.at.host == *host);
        held.extend(reservations.map(|reservation| (reservation.at.vmid, count(&reservation.share.devices))));
        let (used, wanted) = (held.values().sum::<usize>(), count(&share.devices));
        if wanted > 0 && used + wanted > has {
            return Err(full(format!("{used} of {has} {mapping} devices in use, and {wanted} wanted")));
        }
    }
    Ok(())
}

fn full(detail: String) -> State {
    State::new(Reason::WaitingForCapacity, detail)
}

/// One state for all `refusals`. Its reason is that of the host most likely to take the VM in time.
fn explain(desired: &Desired, inventory: &Inventory, refusals: Vec<(&Host, State)>) -> State {
    let join = |names: Vec<&str>| names.join(", ");
    if refusals.is_empty() {
        let lists = desired.hosts.lists.iter();
        let lists = lists.map(|(field, hosts)| {
            format!("{field} [{}]", join(hosts.iter().map(|host| host.as_str()).collect()))
        });
        let known = join(inventory.hosts.keys().map(Host::as_str).collect());
        return State::invalid(format!(
            "none of Proxmox's hosts [{known}] is in {}",
            lists.collect::<Vec<_>>().join(" and in ")
        ));
    }
    let mut reasons = [Reason::WaitingForCapacity, Reason::HostUnreachable].into_iter();
    let reason = reasons.find(|reason| refusals.iter().any(|(_, why)| why.reason == *reason));
    let mut hosts_by_detail = BTreeMap::<_, Vec<_>>::new();
    for (host, why) in &refusals {
        hosts_by_detail.entry(&why.detail).or_default().push(host.as_str());
    }
    let lines: BTreeSet<_> =
        hosts_by_detail.into_iter().map(|(detail, hosts)| format!("{}: {detail}", join(hosts))).collect();
    let lines = lines.into_iter().collect::<Vec<_>>().join("; ");
    State::new(reason.unwrap_or(Reason::InvalidConfiguration), format!("no host can take the VM. {lines}"))
        .with_command(refusals.into_iter().find_map(|(_, why)| why.command))
}

/// The first free VMID from a random point of the range, so that other creators seldom pick the same.
pub(crate) fn choose_vmid(desired: &Desired, resources: Resources<'_>, entropy: u64) -> Result<Vmid, State> {
    let (start, end) = (*desired.vmids.start(), *desired.vmids.end());
    let from = start + (entropy % (u64::from(end.saturating_sub(start)) + 1)) as u32;
    let reserved: BTreeSet<_> =
        resources.reservations.iter().map(|reservation| reservation.at.vmid).collect();
    let is_taken = |vmid: &Vmid| {
        vmid.0 == CSI_VMID || resources.inventory.vms.contains_key(vmid) || reserved.contains(vmid)
    };
    let free = (from..=end).chain(start..from).map(Vmid).find(|vmid| !is_taken(vmid));
    free.ok_or_else(|| full(format!("every VMID from {start} to {end} is taken: widen vmidRange")))
}
