//! Whether a new VM can be made on one host: its template, storages, network, size and devices.

use std::collections::BTreeMap;

use super::{
    Fit, Load, Placement, Resources, check_bridges, check_size, full,
    storage::{Purpose, Storages, explain_choice},
};
use crate::{
    api::{
        State,
        source::CloneMode,
        units::{GIB, show_size},
    },
    datacenter::{Share, Vm},
    proxmox::{Host, Inventory, StorageRow, VmConfig, Volid},
    vm::{
        Desired,
        record::Origin,
        spec::{
            hardware::mapped_devices,
            source::{self, Source},
        },
    },
};

/// A guess at what an image takes once imported; its size is not known before.
const IMAGE_BYTES: u64 = 4 * GIB;

pub(super) fn template_copies<'a>(desired: &Desired, resources: Resources<'a>) -> Result<Vec<&'a Vm>, State> {
    match &desired.source {
        Source::Template(selector, _) => selector.copies(resources.templates, resources.inventory),
        Source::Image(_) => Ok(Vec::new()),
    }
}

pub(super) fn fit(
    desired: &Desired,
    resources: Resources<'_>,
    copies: &[&Vm],
    host: &Host,
    load: &Load,
) -> Result<Fit<Placement>, State> {
    let (inventory, hardware, storages) = (resources.inventory, &desired.hardware, resources.storages(host));
    let seed = storages.choose(Purpose::Seed, desired.seed_storage.as_deref())?;
    let (nothing, mut storage_choices) = (VmConfig::default(), Vec::new());
    let (origin, template, disks, copied) = match &desired.source {
        Source::Template(_, mode) => {
            let template = template_for(desired, copies, host, inventory)?;
            let root = template.config.root_disk();
            let (own, size) =
                (root.as_ref().and_then(|disk| disk.volume()), root.map_or(0, |disk| disk.size_bytes()));
            let named = hardware.storage.as_deref().filter(|_| *mode == CloneMode::Full);
            let disks = storages.choose(Purpose::Disk, named.or(own.as_ref().map(Volid::storage)))?;
            storage_choices
                .extend(named.is_none().then(|| format!("disks on {}, as the template's are", disks.name)));
            (
                Origin::Template(template.at.clone()),
                &template.config,
                disks,
                if *mode == CloneMode::Full { size } else { 0 },
            )
        }
        Source::Image(image) => {
            let files = storages.choose(Purpose::Image, image.storage.as_deref())?;
            let disks = storages.choose(Purpose::Disk, hardware.storage.as_deref())?;
            storage_choices.extend(hardware.storage.is_none().then(|| explain_choice(disks, Purpose::Disk)));
            let volume = Volid::new(&files.name, "import", &image.file_name);
            (Origin::Image { volume, storage: disks.name.clone() }, &nothing, disks, IMAGE_BYTES)
        }
    };
    storage_choices.extend(desired.seed_storage.is_none().then(|| explain_choice(seed, Purpose::Seed)));
    hardware.check(template).map_err(State::invalid)?;
    let whole_devices = hardware.devices.iter().filter(|device| device.mdev.is_none());
    let share = Share {
        group: desired.identity.group.clone(),
        memory: hardware.memory_with(template),
        disk: hardware.root_size_with(template),
        devices: whole_devices.map(|device| device.mapping.to_string()).collect(),
    };
    let (mut all_disks, mut roomy) =
        (vec![disks], check_room(disks, share.disk + load.incoming_disk).is_ok());
    for disk in &hardware.data_disks {
        let named = disk.storage.as_ref().or(hardware.storage.as_ref()).unwrap_or(&disks.name);
        let storage = storages.choose(Purpose::Disk, Some(named))?;
        roomy &= check_room(storage, disk.size).is_ok();
        all_disks.push(storage);
    }
    if desired.high_availability {
        check_recovery(desired, storages, &all_disks, seed).map_err(|why| {
            State::invalid(format!("highAvailability: no other host could recover the VM, since {why}"))
        })?;
    }
    check_bridges(&desired.network.devices(template), resources.bridges, host)?;
    check_size(desired, &inventory.hosts[host], template, load)?;
    check_devices(desired, resources, host, &share)?;
    check_room(disks, copied)?;
    let is_doubtful =
        all_disks.iter().chain([&seed]).any(|storage| resources.storage_facts.has_failed(storage));
    Ok(Fit { how: Placement { host: host.clone(), origin, share, storage_choices }, is_doubtful, roomy })
}

/// HA looks at no storage: it moves the config, and the start then fails on a host that lacks the VM's data.
fn check_recovery(
    desired: &Desired,
    storages: Storages<'_, '_>,
    disks: &[&StorageRow],
    seed: &StorageRow,
) -> Result<(), String> {
    let inventory = storages.inventory;
    let could_recover = |other: &Host| {
        other != storages.host
            && desired.hosts.allow(other)
            && disks.iter().all(|storage| inventory.is_shared(other, &storage.name))
    };
    if !desired.hardware.devices.is_empty() {
        Err("it has pciDevices".into())
    } else if let Some(local) = disks.iter().find(|storage| !storage.shared) {
        Err(format!("its disks would be on the local storage {}; set storage to a shared one", local.name))
    } else if !seed.shared && storages.choose(Purpose::Image, None).is_err() {
        Err(format!(
            "its seed would stay on the local storage {}; set seedStorage to a shared one",
            seed.name
        ))
    } else if !inventory.hosts.keys().any(could_recover) {
        Err("its hosts and failure domain allow no other that has its storage".into())
    } else {
        Ok(())
    }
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
