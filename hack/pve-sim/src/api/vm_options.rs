//! The keys of a VM's config.

use std::sync::LazyLock;

use super::formats::{self, drive};
use super::params::{Param, boolean, choice, integer, number, string};
use crate::Version::{V8, V9, V9Early};

const FLAGS: &str = "acpi autostart ciupgrade freeze keephugepages kvm localtime numa onboot protection reboot \
    tablet tdf template";
const FREE_TEXTS: &str = "affinity amd-sev args audio0 bootdisk cdrom cicustom cipassword ciuser hookscript \
    hotplug ivshmem nameserver rng0 searchdomain spice_enhancements sshkeys startdate startup vga vmgenid \
    vmstatestorage watchdog";
const KEYBOARDS: &str =
    "da de de-ch en-gb en-us es fi fr fr-be fr-ca fr-ch hu is it ja lt mk nl no pl pt pt-br sl sv tr";

static OPTIONS: LazyLock<Vec<Param>> = LazyLock::new(|| {
    let mut options = vec![
        string("name").format(formats::dns_name),
        string("description").length(8192),
        string("tags").format(formats::tags),
        string("agent").format(formats::agent),
        string("boot").format(formats::boot),
        string("smbios1").length(512).format(formats::smbios),
        string("machine").format(formats::machine),
        choice("arch", "x86_64 aarch64"),
        choice("bios", "seabios ovmf"),
        choice("citype", "configdrive2 nocloud opennebula"),
        choice("keyboard", KEYBOARDS),
        choice("lock", "backup clone create migrate rollback snapshot snapshot-delete suspending suspended"),
        choice("ostype", "other wxp w2k w2k3 w2k8 wvista win7 win8 win10 win11 l24 l26 solaris"),
        number("migrate_downtime").min(0),
        integer("migrate_speed").min(0),
        // Processor and memory.
        string("cpu").format(formats::cpu),
        integer("cores").min(1),
        integer("sockets").min(1),
        integer("smp").min(1),
        integer("vcpus").min(1),
        number("cpulimit").min(0).max(128),
        integer("cpuunits").min(1).max(262_144),
        string("numa").indexed(8),
        string("intel-tdx").since(V9),
        string("memory").format(formats::memory),
        integer("balloon").min(0),
        integer("shares").min(0).max(50_000),
        choice("hugepages", "any 2 1024"),
        boolean("allow-ksm").since(V9Early),
        // Drives.
        choice("scsihw", "lsi lsi53c810 virtio-scsi-pci virtio-scsi-single megasas pvscsi"),
        string("ide").indexed(4).format(|text| drive(text, "model ssd wwn")),
        string("sata").indexed(6).format(|text| drive(text, "ssd wwn")),
        string("scsi")
            .indexed(31)
            .format(|text| drive(text, "iothread product queues ro scsiblock ssd vendor wwn")),
        string("virtio").indexed(16).format(|text| drive(text, "iothread ro")),
        string("efidisk0").format(|text| drive(text, "efitype ms-cert pre-enrolled-keys")),
        string("tpmstate0").format(|text| drive(text, "version")),
        string("unused").indexed(256),
        string("virtiofs").indexed(10).since(V8),
        // Other devices.
        string("net").indexed(32).format(formats::net),
        string("ipconfig").indexed(32),
        string("hostpci").indexed(16).format(formats::hostpci),
        string("usb").indexed(14),
        string("serial").indexed(4),
        string("parallel").indexed(3),
    ];
    options.extend(FLAGS.split(' ').map(boolean));
    options.extend(FREE_TEXTS.split(' ').map(string));
    options
});

pub(super) fn all() -> impl Iterator<Item = Param> {
    OPTIONS.iter().cloned()
}

pub(super) fn find(key: &str) -> Option<&'static Param> {
    OPTIONS.iter().find(|option| option.is_called(key))
}
