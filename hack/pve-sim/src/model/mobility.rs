//! What ties a VM to its host: local volumes and devices.

use std::collections::BTreeMap;

use super::{Property, State, Vm, family, is_drive};

/// How a config names a volume.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reference {
    Attached,
    Unused,
    Pending,
}

pub(crate) struct LocalVolume {
    pub key: String,
    pub drive: Property,
    pub reference: Reference,
}

/// A device of the host that a VM uses.
pub(crate) struct Device<'a> {
    pub key: &'a str,
    pub mapping: Option<String>,
    pub migrates_live: bool,
}

impl Vm {
    /// Every drive with a medium, by its volume. An attached one hides a pending change to the same volume.
    fn volumes(&self) -> BTreeMap<String, LocalVolume> {
        let pending =
            self.pending.iter().filter_map(|(key, value)| Some((key, value.as_ref()?, Reference::Pending)));
        let active = self.config.iter().map(|(key, value)| {
            (key, value, if family(key) == "unused" { Reference::Unused } else { Reference::Attached })
        });
        (pending.chain(active))
            .filter(|(key, ..)| is_drive(key) || family(key) == "unused" || *key == "vmstate")
            .map(|(key, value, reference)| LocalVolume {
                key: key.clone(),
                drive: Property::drive(value),
                reference,
            })
            .filter(|volume| volume.drive.head != "none")
            .map(|volume| (volume.drive.head.clone(), volume))
            .collect()
    }

    /// The names of the storages that its volumes are on.
    pub fn storages(&self) -> Vec<String> {
        let mut names =
            Vec::from_iter(self.volumes().values().filter_map(|it| it.drive.storage().map(String::from)));
        names.dedup();
        names
    }
}

impl State {
    /// The volumes that only the VM's host has, in the order of their ids.
    pub fn local_volumes(&self, vm: &Vm) -> Vec<LocalVolume> {
        let is_shared = |drive: &Property| match drive.storage() {
            Some(name) => self.storages.get(name).is_some_and(|storage| storage.shared),
            None => drive.get("shared") == Some("1"),
        };
        vm.volumes().into_values().filter(|volume| !is_shared(&volume.drive)).collect()
    }

    pub fn devices<'a>(&self, vm: &'a Vm) -> Vec<Device<'a>> {
        let of_host = vm.config.iter().filter(|(key, value)| match family(key) {
            "usb" => !value.contains("spice"),
            "serial" => *value != "socket",
            family => matches!(family, "hostpci" | "parallel" | "ivshmem"),
        });
        let devices = of_host.map(|(key, value)| {
            let mapping = Property::parse(value).pairs.remove("mapping");
            let migrates_live = family(key) == "hostpci"
                && mapping.as_ref().is_some_and(|id| self.live_migration_mappings.contains(id));
            Device { key, mapping, migrates_live }
        });
        devices.collect()
    }

    /// The keys of the VM's mapped devices that `host` has none of. A world has no USB mappings.
    pub fn unmapped_on<'a>(&self, vm: &'a Vm, host: &str) -> Vec<&'a str> {
        let is_there =
            |id: &String| self.pci_mappings.get(id).is_some_and(|it| it.devices.contains_key(host));
        let missing =
            self.devices(vm).into_iter().filter(|it| it.mapping.as_ref().is_some_and(|id| !is_there(id)));
        missing.map(|device| device.key).collect()
    }
}
