//! What keeps a VM from migrating live, and from being recovered on another host.

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Attempt, SeedVolume};
use crate::{
    datacenter::Vm,
    proxmox::{Drive, Inventory, Volid},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Pin {
    /// The machine's own seed, on local storage.
    Seed(Volid),
    /// Any other disk or ISO that only this host has.
    Volume { drive: String, file: String },
    /// A device of the host, by its key in the config.
    Device(String),
}

impl Pin {
    /// The pins of the VM of the machine `uuid`. A storage that the token cannot see counts as local.
    pub(crate) fn all_of(vm: &Vm, uuid: Uuid, inventory: &Inventory) -> Vec<Self> {
        let of_drive = |drive: Drive| {
            let file = drive.properties.main("file").filter(|file| *file != "none")?.to_owned();
            match drive.volume() {
                Some(volume) if inventory.is_shared(&vm.at.host, volume.storage()) => None,
                Some(volume) if SeedVolume::owner_of(&volume) == Some(uuid) => Some(Self::Seed(volume)),
                _ => Some(Self::Volume { drive: drive.key, file }),
            }
        };
        let devices = ["hostpci", "usb", "parallel", "serial", "virtiofs"].into_iter().flat_map(|kind| {
            let all = vm.config.indexed(kind).into_iter();
            let of_host = all.filter(|(_, device)| !matches!(device.main("host"), Some("socket" | "spice")));
            of_host.map(move |(n, _)| Self::Device(format!("{kind}{n}")))
        });
        vm.config.drives().into_iter().filter_map(of_drive).chain(devices).collect()
    }
}

impl Attempt {
    /// What pins the VM, and why its seed could not be moved.
    pub(crate) fn pins_in_words(&self) -> Vec<String> {
        let words = |pin: &Pin| match (pin, &self.seeds.stays) {
            (Pin::Seed(_), Some(why)) => format!("{pin} ({why})"),
            _ => pin.to_string(),
        };
        self.boot.iter().flat_map(|boot| &boot.pins).map(words).collect()
    }
}

impl fmt::Display for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Seed(volume) => write!(f, "its seed is on the local storage {}", volume.storage()),
            Self::Volume { drive, file } => write!(f, "{drive} ({file}) is not on shared storage"),
            Self::Device(key) => write!(f, "{key} is a device of its host"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vm::fixtures::{at, inventory, vm};

    #[test]
    fn whatever_only_one_host_has_is_a_pin() {
        let seed = format!("local:iso/capve-{}-1001-2-clean.iso,media=cdrom", Uuid::nil());
        for (key, value, expected) in [
            ("ide2", "none,media=cdrom", ""),
            ("ide2", "shared:iso/tools.iso,media=cdrom", ""),
            ("scsi1", "shared:vm-9999-pvc-1,size=1G", ""),
            ("serial0", "socket", ""),
            ("usb0", "host=spice", ""),
            ("ide2", &seed, "its seed is on the local storage local"),
            ("ide2", "cdrom,media=cdrom", "ide2 (cdrom) is not on shared storage"),
            (
                "scsi1",
                "local-lvm:vm-9999-pvc-1,size=1G",
                "scsi1 (local-lvm:vm-9999-pvc-1) is not on shared storage",
            ),
            (
                "efidisk0",
                "hidden:vm-1001-disk-1",
                "efidisk0 (hidden:vm-1001-disk-1) is not on shared storage",
            ),
            ("virtio1", "/dev/sdb", "virtio1 (/dev/sdb) is not on shared storage"),
            ("hostpci0", "mapping=gpu", "hostpci0 is a device of its host"),
            ("serial1", "/dev/ttyS0", "serial1 is a device of its host"),
        ] {
            let pins = Pin::all_of(&vm(at("pve1", 1001), &[(key, value)]), Uuid::nil(), &inventory());
            assert_eq!(
                Vec::from_iter(pins.iter().map(Pin::to_string)).join(", and "),
                expected,
                "{key}: {value}"
            );
        }
    }
}
