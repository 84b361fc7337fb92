//! The CD drive for the seed. The guest must see it early in its first boot, or cloud-init finds no data source.
//!
//! IDE does for that only on an i440fx machine with SeaBIOS. On q35 it is AHCI, for which cloud kernels have no driver,
//! an OVMF boot misses it, and Arm machines have none. There the seed goes on the bus that the guest boots from. That
//! cannot be virtio-blk, which takes no CDs, so a guest that boots from it gets a VirtIO SCSI controller.

use super::hardware::{free_keys, has_virtio_scsi};
use crate::proxmox::{Drive, VmConfig};

/// The Proxmox CSI plugin attaches its volumes below this.
const LAST_SCSI: &str = "scsi30";

/// The drive for the seed: a CD drive that the VM has on the right bus, or else a new one.
pub fn seed_drive(config: &VmConfig) -> String {
    let bus = bus(config);
    let has_ide = has_plain_ide(config);
    let is_seen = |key: &String| key.starts_with(bus) || (has_ide && key.starts_with("ide"));
    let existing = config.drives().into_iter().filter(Drive::is_cdrom).map(|drive| drive.key).filter(is_seen);
    let preferred = [
        (has_ide || bus == "ide").then_some("ide2"),
        (has_ide || bus == "ide").then_some("ide0"),
        // The other controllers take 7 drives each, so a high number would add a second one.
        (bus == "scsi" && has_virtio_scsi(config)).then_some(LAST_SCSI),
    ];
    let preferred =
        preferred.into_iter().flatten().filter(|key| config.get(key).is_none()).map(str::to_owned);
    existing.chain(preferred).chain(free_keys(config, bus)).next().unwrap_or_default()
}

/// The serial number by which a seed that is a disk is known.
pub(crate) const SEED_DISK_SERIAL: &str = "capve-seed";

pub(crate) fn has_seed_disk(config: &VmConfig) -> bool {
    config.drives().iter().any(|drive| drive.properties.get("serial") == Some(SEED_DISK_SERIAL))
}

/// The drive for a seed that is a disk, if the running VM can be given one that its guest has a driver for.
pub(crate) fn seed_disk_drive(config: &VmConfig) -> Option<String> {
    let hotplug = config.get("hotplug").unwrap_or("1");
    let root = config.root_disk()?.key;
    let (bus, last) = match root.trim_end_matches(|c: char| c.is_ascii_digit()) {
        _ if hotplug != "1" && !hotplug.contains("disk") => return None,
        "virtio" => ("virtio", 15),
        "scsi" if has_virtio_scsi(config) => ("scsi", 30),
        _ => return None,
    };
    // The Proxmox CSI plugin counts up from the bottom.
    (1..=last).rev().map(|n| format!("{bus}{n}")).find(|key| config.get(key).is_none())
}

/// Whether the VM must be given a VirtIO SCSI controller for its seed. One that has disks on another keeps that.
pub(super) fn needs_virtio_scsi(config: &VmConfig) -> bool {
    let has_scsi_disk =
        config.drives().iter().any(|drive| drive.key.starts_with("scsi") && !drive.is_cdrom());
    !has_plain_ide(config) && bus(config) == "scsi" && !has_virtio_scsi(config) && !has_scsi_disk
}

fn has_plain_ide(config: &VmConfig) -> bool {
    let machine = config.properties("machine");
    let machine = machine.main("type").unwrap_or("pc");
    let is_arm = machine.starts_with("virt") || config.get("arch") == Some("aarch64");
    !machine.contains("q35") && !is_arm && config.get("bios") != Some("ovmf")
}

/// The bus that the guest is known to have a driver for.
fn bus(config: &VmConfig) -> &'static str {
    let root = config.root_disk().map(|disk| disk.key).unwrap_or_default();
    ["sata", "ide"].into_iter().find(|bus| root.starts_with(bus)).unwrap_or("scsi")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seed_goes_where_the_guest_can_read_it() {
        const DISK: &str = "tank:vm-1-disk-0";
        const CD: &str = "none,media=cdrom";
        let (q35, ovmf, virtio) =
            (("machine", "q35,viommu=intel"), ("bios", "ovmf"), ("scsihw", "virtio-scsi-pci"));
        type Settings<'a> = &'a [(&'a str, &'a str)];
        let cases: [(Settings, &str, bool); 12] = [
            (&[virtio, ("scsi0", DISK)], "ide2", false),
            (&[virtio, ("scsi0", DISK), ("scsi1", CD)], "scsi1", false),
            (&[virtio, ("scsi0", DISK), ("sata0", CD)], "ide2", false),
            (&[virtio, ("scsi0", DISK), ("ide0", DISK), ("ide2", DISK)], "scsi30", false),
            (&[("virtio0", DISK)], "ide2", false),
            (&[q35, virtio, ("scsi0", DISK), ("ide2", CD)], "scsi30", false),
            (&[q35, ("scsi0", DISK), ("ide2", CD)], "scsi1", false),
            (&[ovmf, ("scsihw", "pvscsi"), ("scsi0", DISK)], "scsi1", false),
            (&[ovmf, ("virtio0", DISK), ("ide2", CD)], "scsi0", true),
            (&[("arch", "aarch64"), virtio, ("virtio0", DISK)], "scsi30", false),
            (&[ovmf, ("sata0", DISK), ("ide2", CD)], "sata1", false),
            (&[q35, ("ide0", DISK)], "ide2", false),
        ];
        for (entries, drive, needs_controller) in cases {
            let config = entries.iter().copied().collect();
            assert_eq!(
                (&*seed_drive(&config), needs_virtio_scsi(&config)),
                (drive, needs_controller),
                "{entries:?}"
            );
        }
    }
}
