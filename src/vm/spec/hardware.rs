//! The hardware that a spec asks for, and the config changes that give it to a VM.

use std::collections::BTreeSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use uuid::Uuid;

use super::{desired::Desired, seed_drive::needs_virtio_scsi};
use crate::{
    api::{
        hardware::{Firmware, PciDevice},
        machine::Settings,
        names::Name,
        source::DiskFormat,
        units::{GIB, MIB, Size, show_size},
    },
    datacenter::Vm,
    proxmox::{Drive, Params, Properties, VmConfig, Volid},
};

pub(crate) const EMPTY_CD: &str = "none,media=cdrom";

/// A VM's hardware. A field that is `None` stays as the template has it.
#[derive(Clone, Debug, Default)]
pub struct Hardware {
    pub cores: Option<u32>,
    pub sockets: Option<u32>,
    pub cpu_model: Option<String>,
    pub memory: Option<u64>,
    pub balloon: Option<u64>,
    pub firmware: Option<Firmware>,
    pub machine_type: Option<String>,
    pub storage: Option<String>,
    pub root_device: Option<String>,
    pub root_size: Option<u64>,
    pub root_format: Option<DiskFormat>,
    pub data_disks: Vec<DataDisk>,
    pub devices: Vec<PciDevice>,
    /// Whether Proxmox's backups take the disks.
    pub backup: Option<bool>,
}

#[derive(Clone, Debug)]
pub struct DataDisk {
    pub serial: String,
    pub size: u64,
    pub storage: Option<String>,
}

impl Hardware {
    pub fn new(settings: &Settings, from_image: bool) -> Result<Self, String> {
        let bytes = |field: &str, size: &Size| size.bytes().map_err(|mend| format!("{field} {mend}"));
        let optional = |field, size: Option<Size>| size.map(|size| bytes(field, &size)).transpose();
        let cpu = settings.cpu.clone().unwrap_or_default();
        let memory = settings.memory.clone().unwrap_or_default();
        let root = settings.root_disk.clone().unwrap_or_default();
        let root_device = root.device.as_ref().map(|device| device.as_str().to_ascii_lowercase());
        if from_image && root_device.as_ref().is_some_and(|device| device != "scsi0") {
            return Err("rootDisk.device: an image has only the disk scsi0, so leave this out".into());
        }
        let data_disks = settings.data_disks.iter().map(|disk| {
            let storage = disk.storage.as_ref().map(Name::to_string);
            Ok(DataDisk { serial: disk.name.clone(), size: bytes("dataDisks.size", &disk.size)?, storage })
        });
        let hardware = Self {
            cores: cpu.cores.or(from_image.then_some(2)),
            // Without this, `cores: 2` on a template with two sockets would make four.
            sockets: cpu.sockets.or(cpu.cores.map(|_| 1)),
            cpu_model: cpu
                .model
                .map(|model| cpu_model(model.as_str()))
                .or(from_image.then(|| "x86-64-v2-AES".into())),
            memory: optional("memory.size", memory.size)?.or(from_image.then_some(4 * GIB)),
            balloon: optional("memory.minimum", memory.minimum)?,
            firmware: settings.firmware,
            machine_type: settings
                .machine_type
                .as_ref()
                .map(|name| machine_type(name.as_str()))
                .transpose()?,
            storage: settings.storage.as_ref().map(Name::to_string),
            root_device,
            root_size: optional("rootDisk.size", root.size)?.or(from_image.then_some(20 * GIB)),
            root_format: root.format,
            data_disks: data_disks.collect::<Result<_, String>>()?,
            devices: settings.pci_devices.clone(),
            backup: settings.backup,
        };
        Ok(hardware)
    }

    // Each `_with` function takes the template's config, which is empty for an image.

    pub fn memory_with(&self, template: &VmConfig) -> u64 {
        self.memory.unwrap_or_else(|| template.memory_bytes())
    }

    pub fn cpus_with(&self, template: &VmConfig) -> u64 {
        let count = |given: Option<u32>, key| u64::from(given.unwrap_or_else(|| template.count(key)));
        count(self.cores, "cores") * count(self.sockets, "sockets")
    }

    /// The disk that `rootDisk` describes.
    pub(crate) fn root_disk(&self, config: &VmConfig) -> Option<Drive> {
        match &self.root_device {
            Some(key) => config.drives().into_iter().find(|drive| drive.key == *key && !drive.is_cdrom()),
            None => config.root_disk(),
        }
    }

    pub fn root_size_with(&self, template: &VmConfig) -> u64 {
        self.root_disk(template).map_or(0, |disk| disk.size_bytes()).max(self.root_size.unwrap_or(0))
    }

    fn is_q35_with(&self, template: &VmConfig) -> bool {
        self.machine_type
            .as_deref()
            .or(template.get("machine"))
            .is_some_and(|machine| machine.contains("q35"))
    }

    /// Refuses what Proxmox would refuse only after the disks are copied.
    pub fn check(&self, template: &VmConfig) -> Result<(), String> {
        let memory = self.memory_with(template);
        if self.balloon.is_some_and(|minimum| minimum > memory) {
            return Err(format!("memory.minimum must not be above the VM's memory of {}", show_size(memory)));
        }
        if let (Some(key), Some(boot), None) =
            (&self.root_device, template.root_disk(), self.root_disk(template))
        {
            return Err(format!(
                "rootDisk.device: the template has no disk {key}; it boots from {}",
                boot.key
            ));
        }
        if self.devices.iter().any(|device| device.pcie == Some(true)) && !self.is_q35_with(template) {
            return Err("pciDevices.pcie needs machineType: q35".into());
        }
        Ok(())
    }
}

/// A CPU model in the letter case that Proxmox insists on, for the models that people type from memory.
fn cpu_model(given: &str) -> String {
    let usual = ["host", "max", "kvm64", "qemu64", "x86-64-v2", "x86-64-v2-AES", "x86-64-v3", "x86-64-v4"];
    usual.into_iter().find(|model| model.eq_ignore_ascii_case(given)).unwrap_or(given).to_owned()
}

/// A machine type as Proxmox's API takes it, also from the names that its web interface shows.
fn machine_type(given: &str) -> Result<String, String> {
    match given.to_ascii_lowercase() {
        name if name == "i440fx" => Ok("pc".into()),
        name if ["pc", "q35", "virt"].iter().any(|family| name.starts_with(family)) => Ok(name),
        _ => Err(format!("machineType: {given} is none; use q35, pc, or a version such as pc-q35-9.0")),
    }
}

/// The disk and controller of a VM made from an image. The rest is set as on a clone.
pub fn for_import(hardware: &Hardware, image: &Volid, storage: &str) -> Params {
    let disk = new_disk(storage, 0)
        .with("import-from", image)
        .with("iothread", 1)
        .with_if("format", hardware.root_format);
    let fixed =
        [("scsihw", "virtio-scsi-single"), ("boot", "order=scsi0"), ("ostype", "l26"), ("serial0", "socket")];
    fixed
        .into_iter()
        .map(|(key, value)| (key.into(), value.into()))
        .chain([("scsi0".into(), disk.to_string())])
        .collect()
}

/// Everything to set before first boot. Made again from a config that has some of it, it adds nothing twice.
pub fn first_changes(desired: &Desired, uuid: Uuid, vm: &Vm) -> Params {
    let (hardware, config) = (&desired.hardware, &vm.config);
    let (mut params, mut delete) = desired.network.changes(config);
    let mib = |bytes: u64| bytes / MIB;
    let memory = hardware.memory_with(config);
    let inherited_balloon = config.get("balloon").and_then(|balloon| balloon.parse::<u64>().ok());
    if hardware.balloon.is_none()
        && hardware.memory.is_some()
        && inherited_balloon.is_some_and(|minimum| minimum > 0)
    {
        delete.push("balloon".into());
    }
    if hardware.cores.is_some() && config.get("vcpus").is_some() {
        delete.push("vcpus".into());
    }
    // The Proxmox CSI plugin reads the VMID from the serial.
    let serial = BASE64_STANDARD.encode(format!("h={};i={}", desired.hostname, vm.at.vmid));
    let settings = [
        ("agent", Some(config.properties("agent").with_main("enabled", 1).to_string())),
        ("smbios1", Some(format!("uuid={uuid},serial={serial},base64=1"))),
        // A host's reboot must not start the VM before it has its seed.
        ("onboot", Some("0".into())),
        // Debian's cloud images panic at a first boot that grows the disk, unless they have a serial port.
        ("serial0", config.get("serial0").is_none().then(|| "socket".into())),
        ("cores", hardware.cores.map(|cores| cores.to_string())),
        ("sockets", hardware.sockets.map(|sockets| sockets.to_string())),
        (
            "cpu",
            hardware
                .cpu_model
                .as_ref()
                .map(|model| config.properties("cpu").with_main("cputype", model).to_string()),
        ),
        ("memory", hardware.memory.map(|_| mib(memory).to_string())),
        ("balloon", hardware.balloon.map(|minimum| mib(minimum).to_string())),
        ("machine", hardware.machine_type.clone()),
        (
            "bios",
            hardware
                .firmware
                .map(|firmware| if firmware == Firmware::Uefi { "ovmf" } else { "seabios" }.into()),
        ),
        ("delete", (!delete.is_empty()).then(|| delete.join(","))),
    ];
    params.extend(settings.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))));
    if needs_virtio_scsi(&config.with(&params)) {
        params.insert("scsihw".into(), "virtio-scsi-pci".into());
    }
    params.extend(tag_changes(config, &desired.tags));
    params.extend(drive_changes(hardware, config));
    params.extend(device_changes(hardware, config));
    params
}

/// The change that gives a new VM `tags`, beside those of its template.
pub(crate) fn tag_changes(config: &VmConfig, tags: &[String]) -> Option<(String, String)> {
    (!tags.is_empty()).then(|| ("tags".to_owned(), retagged(config, &[], tags)))
}

fn drive_changes(hardware: &Hardware, config: &VmConfig) -> Params {
    let drives = config.drives();
    // Proxmox's cloud-init drive has our seed's label, and so may an ISO that the template's builder left in.
    let loaded = drives.iter().filter(|drive| drive.is_cdrom() && drive.volume().is_some());
    let mut params: Params = loaded.map(|drive| (drive.key.clone(), EMPTY_CD.into())).collect();

    let backup = hardware.backup.map(u8::from);
    for disk in drives.iter().filter(|drive| backup.is_some() && !drive.is_cdrom() && drive.is_on_bus()) {
        params.insert(disk.key.clone(), disk.properties.clone().with_if("backup", backup).to_string());
    }

    let root = config.root_disk().and_then(|disk| disk.volume());
    let storage = hardware.storage.as_deref().or(root.as_ref().map(Volid::storage)).unwrap_or_default();
    if hardware.firmware == Some(Firmware::Uefi) && config.get("efidisk0").is_none() {
        params.insert("efidisk0".into(), format!("{storage}:1,efitype=4m,pre-enrolled-keys=0"));
    }
    let bus = if has_virtio_scsi(config) { "scsi" } else { "virtio" };
    let is_new =
        |disk: &&DataDisk| !drives.iter().any(|drive| drive.properties.get("serial") == Some(&disk.serial));
    for (key, disk) in free_keys(config, bus).zip(hardware.data_disks.iter().filter(is_new)) {
        let volume = new_disk(disk.storage.as_deref().unwrap_or(storage), disk.size.div_ceil(GIB));
        params.insert(key, volume.with("serial", &disk.serial).with_if("backup", backup).to_string());
    }
    params
}

fn device_changes(hardware: &Hardware, config: &VmConfig) -> Params {
    let mut attached: Vec<_> = mapped_devices(config).collect();
    let is_new = |device: &&PciDevice| {
        let found = attached.iter().position(|mapping| mapping == device.mapping.as_str());
        found.map(|index| attached.swap_remove(index)).is_none()
    };
    let value = |device: &PciDevice| {
        let properties =
            Properties::default().with("mapping", &device.mapping).with_if("mdev", device.mdev.as_ref());
        properties.with_if("pcie", device.pcie.map(u8::from)).to_string()
    };
    free_keys(config, "hostpci").zip(hardware.devices.iter().filter(is_new).map(value)).collect()
}

/// The PCI mapping of each device that `config` has.
pub fn mapped_devices(config: &VmConfig) -> impl Iterator<Item = String> {
    config.indexed("hostpci").into_values().filter_map(|device| device.get("mapping").map(str::to_owned))
}

/// The VM's tags with `old` ones of ours taken off and `new` ones put on.
pub fn retagged(config: &VmConfig, old: &[String], new: &[String]) -> String {
    let kept = config.tags().into_iter().filter(|tag| !old.contains(&tag.to_ascii_lowercase()));
    kept.chain(new.iter().cloned()).collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>().join(";")
}

pub(super) fn has_virtio_scsi(config: &VmConfig) -> bool {
    config.get("scsihw").is_some_and(|controller| controller.starts_with("virtio"))
}

fn new_disk(storage: &str, gib: u64) -> Properties {
    Properties::default().with_main("file", format!("{storage}:{gib}")).with("discard", "on")
}

pub(super) fn free_keys<'a>(config: &'a VmConfig, prefix: &'a str) -> impl Iterator<Item = String> + 'a {
    (0..).map(move |n: u32| format!("{prefix}{n}")).filter(|key| config.get(key).is_none())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::proxmox::{VmRef, Vmid};

    fn changes(config: &[(&str, &str)]) -> Params {
        let spec = json!({
            "source": {"template": {"vmid": 9000}}, "cpu": {"cores": 4}, "memory": {"size": "8G"}, "firmware": "UEFI",
            "dataDisks": [{"name": "data", "size": "1500Mi"}], "pciDevices": [{"mapping": "gpu"}], "tags": ["Team-A"],
        });
        let desired =
            Desired::new(Default::default(), &from_value(spec).unwrap(), &Default::default()).unwrap();
        let at = VmRef { host: "pve1".into(), vmid: Vmid(1001) };
        first_changes(&desired, Uuid::nil(), &Vm { at, config: config.iter().copied().collect() })
    }

    const TEMPLATE: [(&str, &str); 7] = [
        ("scsihw", "virtio-scsi-pci"),
        ("scsi0", "tank:vm-1001-disk-0,size=4G"),
        ("scsi1", "tank:vm-1001-cloudinit,media=cdrom"),
        ("agent", "enabled=0,fstrim_cloned_disks=1"),
        ("balloon", "512"),
        ("sockets", "2"),
        ("tags", "k8s"),
    ];

    #[test]
    fn a_template_as_people_make_them_is_brought_to_the_spec() {
        let params = changes(&TEMPLATE);
        for (key, value) in [
            ("agent", "1,fstrim_cloned_disks=1"),
            ("sockets", "1"),
            ("serial0", "socket"),
            ("memory", "8192"),
            ("delete", "balloon"),
            ("scsi1", EMPTY_CD),
            ("scsi2", "tank:2,discard=on,serial=data"),
            ("efidisk0", "tank:1,efitype=4m,pre-enrolled-keys=0"),
            ("hostpci0", "mapping=gpu"),
            ("tags", "k8s;team-a"),
        ] {
            assert_eq!(params[key], value, "{key}");
        }
    }

    #[test]
    fn a_repeat_allocates_nothing_twice() {
        let done = [
            ("scsi2", "tank:vm-1001-disk-1,serial=data"),
            ("efidisk0", "tank:vm-1001-disk-2"),
            ("hostpci0", "mapping=gpu"),
        ];
        let params = changes(&[&TEMPLATE[..], &done].concat());
        assert!(
            !params.values().any(|value| value.starts_with("tank:") || value.contains("mapping")),
            "{params:?}"
        );
    }
}
