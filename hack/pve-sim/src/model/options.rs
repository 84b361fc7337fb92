//! What becomes of a config value between the request and the file.

use std::collections::BTreeSet;

use super::{Config, NewDisk, Property, State, Vm, Volume, drives, family, format_size, is_drive};
use crate::Actor;
use crate::error::{ApiResult, fail};
use crate::guest::Signal;

/// The size of a cloud-init drive, an EFI disk or a TPM's state.
const SMALL_DISK: u64 = 4 << 20;

/// The options of a disk that QEMU takes only as it attaches the disk. Others, such as `backup`, change at once.
const FIXED_WHILE_RUNNING: [&str; 7] = ["aio", "cache", "discard", "iothread", "queues", "ro", "ssd"];

pub(crate) fn normalize_tags(tags: &str) -> String {
    let tags = tags.split([';', ',', ' ']).filter(|tag| !tag.is_empty()).map(str::to_lowercase);
    Vec::from_iter(tags.collect::<BTreeSet<_>>()).join(";")
}

impl State {
    /// The config of a new VM, with its disks allocated and what was left out filled in.
    pub fn build_config(&mut self, host: &str, vmid: u32, options: Config) -> ApiResult<Config> {
        let before = self.volumes_owned_by(host, vmid);
        let built: ApiResult<Config> = (options.into_iter())
            .map(|(key, value)| self.realize(host, vmid, &key, &value).map(|value| (key, value)))
            .collect();
        let mut config = built.inspect_err(|_| {
            let made = self.volumes_owned_by(host, vmid).into_iter().filter(|volid| !before.contains(volid));
            made.for_each(|volid| self.free_volume(host, &volid));
        })?;
        let boot = default_boot_order(&config);
        config.entry("boot".into()).or_insert(boot);
        config.entry("smbios1".into()).or_insert_with(|| format!("uuid={}", self.new_uuid()));
        let ((major, minor, patch), now) = (self.version.qemu(), self.unix_time());
        config
            .entry("meta".into())
            .or_insert_with(|| format!("creation-qemu={major}.{minor}.{patch},ctime={now}"));
        config.entry("vmgenid".into()).or_insert_with(|| self.new_uuid());
        Ok(config)
    }

    /// A source's config with a new identity. The disks are still the source's.
    pub fn config_for_clone(&mut self, source: u32, config: &Config) -> Config {
        let mut clone = config.clone();
        clone.retain(|key, _| key != "template" && family(key) != "unused");
        for (_, value) in clone.iter_mut().filter(|(key, _)| family(key) == "net") {
            let mut nic = Property::nic(value);
            nic.pairs.remove("macaddr");
            *value = self.print_nic(nic);
        }
        let mut smbios = Property::parse(config.get("smbios1").map_or("", String::as_str));
        smbios.set("uuid", &self.new_uuid());
        clone.insert("smbios1".into(), smbios.to_string());
        if let Some(generation) = clone.get_mut("vmgenid") {
            *generation = self.new_uuid();
        }
        let name = config.get("name").cloned().unwrap_or_else(|| source.to_string());
        clone.insert("name".into(), format!("Copy-of-VM-{name}"));
        clone
    }

    pub fn set_option(&mut self, vmid: u32, by: &Actor, key: &str, value: &str) -> ApiResult<()> {
        let host = self.vm(vmid)?.host.clone();
        let value = self.realize(&host, vmid, key, value)?;
        let is_cdrom = is_drive(key) && Property::drive(&value).is_cdrom();
        self.apply(vmid, by, key, Some(value))?;
        // Proxmox looks for the drive in the active order, even if a pending one has dropped it.
        let is_listed =
            self.vm(vmid)?.get("boot").is_some_and(|boot| boot.split(['=', ';']).any(|device| device == key));
        match boot_order(self.vm(vmid)?) {
            Some(mut order) if is_cdrom && !is_listed && !order.iter().any(|device| device == key) => {
                order.push(key.into());
                self.apply(vmid, by, "boot", Some(print_boot_order(&order)))
            }
            _ => Ok(()),
        }
    }

    /// With `force`, a disk is freed rather than kept as unused.
    pub fn delete_option(&mut self, vmid: u32, by: &Actor, key: &str, force: bool) -> ApiResult<()> {
        let vm = self.vm(vmid)?;
        let volid = vm.get(key).filter(|_| is_drive(key)).map(|value| Property::drive(value).head);
        if let Some(mut order) = boot_order(vm).filter(|order| order.iter().any(|device| device == key)) {
            order.retain(|device| device != key);
            self.apply(vmid, by, "boot", Some(print_boot_order(&order)))?;
        }
        self.apply(vmid, by, key, None)?;
        let unused = self.vm(vmid)?.config.iter().find(|(_, value)| Some(*value) == volid.as_ref());
        match unused.map(|(key, _)| key.clone()) {
            Some(unused) if force => self.apply(vmid, by, &unused, None),
            _ => Ok(()),
        }
    }

    /// At once where the VM allows it, else as a pending change.
    fn apply(&mut self, vmid: u32, by: &Actor, key: &str, value: Option<String>) -> ApiResult<()> {
        let vm = self.vm(vmid)?;
        if vm.get(key) == value.as_deref() {
            self.edit(vmid, by, |vm| _ = vm.pending.remove(key))
        } else if vm.is_running() && !applies_live(key, vm.get(key), value.as_deref()) {
            self.edit(vmid, by, |vm| _ = vm.pending.insert(key.into(), value))
        } else {
            self.activate(vmid, by, key, value)
        }
    }

    pub(super) fn activate(
        &mut self,
        vmid: u32,
        by: &Actor,
        key: &str,
        value: Option<String>,
    ) -> ApiResult<()> {
        let vm = self.vm(vmid)?;
        let host = vm.host.clone();
        let old = vm.get(key).filter(|_| is_drive(key) || family(key) == "unused").map(Property::drive);
        let new_volid = value.as_deref().filter(|_| is_drive(key)).map(|value| Property::drive(value).head);
        let medium_changes = vm.is_running() && old.as_ref().is_some_and(Property::is_cdrom);
        let mut detached = old.filter(|old| {
            Some(&old.head) != new_volid.as_ref()
                && self.volume(&host, &old.head).is_ok_and(|volume| volume.owner == Some(vmid))
        });
        if let Some(freed) = detached.take_if(|old| old.is_cloud_init() || !is_drive(key)) {
            self.free_volume(&host, &freed.head);
        }
        self.edit(vmid, by, |vm| {
            vm.pending.remove(key);
            vm.config.retain(|key, value| family(key) != "unused" || Some(&*value) != new_volid.as_ref());
            match value {
                Some(value) => vm.config.insert(key.into(), value),
                None => vm.config.remove(key),
            };
            if let Some(disk) = detached {
                keep_as_unused(vm, disk.head);
            }
        })?;
        if medium_changes {
            let vm = self.vm(vmid)?;
            self.signals.push(Signal::Media(vm.guest.clone(), self.media(vm)));
        }
        Ok(())
    }

    fn realize(&mut self, host: &str, vmid: u32, key: &str, value: &str) -> ApiResult<String> {
        match family(key) {
            "net" => Ok(self.print_nic(Property::nic(value))),
            "description" => Ok(value.trim_end().into()),
            _ if is_drive(key) => {
                Ok(self.realize_drive(host, vmid, key, Property::drive(value))?.to_string())
            }
            _ => Ok(value.into()),
        }
    }

    fn print_nic(&mut self, mut nic: Property) -> String {
        let mac = nic.pairs.remove("macaddr").unwrap_or_else(|| self.new_mac());
        nic.head = format!("{}={mac}", nic.head);
        nic.to_string()
    }

    fn realize_drive(
        &mut self,
        host: &str,
        vmid: u32,
        key: &str,
        mut drive: Property,
    ) -> ApiResult<Property> {
        let Some(storage) = drive.storage().map(str::to_owned) else {
            return Ok(drive);
        };
        if drive.head.ends_with(":cloudinit") {
            let disk = NewDisk { cloud_init: true, ..NewDisk::new(vmid, SMALL_DISK) };
            drive.head = self.allocate(host, &storage, disk)?;
            drive.set("media", "cdrom");
            return Ok(drive);
        }
        if let Some(asked) = drive.size_to_allocate() {
            let source = drive.pairs.remove("import-from");
            let size = match &source {
                Some(source) => match self.volume(host, source) {
                    Ok(image) => image.disk_size.unwrap_or(image.size),
                    Err(_) => fail!("failed to stat '{}'", self.path_of(source)),
                },
                None if matches!(family(key), "efidisk" | "tpmstate") => SMALL_DISK,
                None => asked,
            };
            let format = drive.pairs.remove("format");
            drive.head = self.allocate(host, &storage, NewDisk { format, ..NewDisk::new(vmid, size) })?;
            if let Some(source) = source.filter(|source| source.ends_with(".raw")) {
                let bytes = self.volume(host, &source)?.bytes.clone();
                self.put_volume(
                    host,
                    &drive.head,
                    Volume { bytes, ..self.volume(host, &drive.head)?.clone() },
                )?;
            }
        }
        let volume = self.volume(host, &drive.head)?;
        if !matches!(&*volume.content, "iso" | "images") {
            fail!("{key}: cannot use volume '{}' - content type needs to be 'images' or 'iso'", drive.head);
        }
        drive.set("size", &format_size(volume.size));
        Ok(drive)
    }
}

fn keep_as_unused(vm: &mut Vm, volid: String) {
    if let Some(key) = (0..256).map(|n| format!("unused{n}")).find(|key| !vm.config.contains_key(key)) {
        vm.config.insert(key, volid);
    }
}

/// With the default `hotplug` setting: network, disk and USB.
fn applies_live(key: &str, old: Option<&str>, new: Option<&str>) -> bool {
    let is_cdrom = |value: Option<&str>| value.is_some_and(|value| Property::drive(value).is_cdrom());
    if is_drive(key)
        && let Some((old, new)) = old.map(Property::drive).zip(new.map(Property::drive))
        && old.head == new.head
        && !old.is_cdrom()
    {
        return FIXED_WHILE_RUNNING.iter().all(|option| old.get(option) == new.get(option));
    }
    match family(key) {
        "name" | "description" | "tags" | "onboot" | "protection" | "startup" | "lock" | "shares" => true,
        "ipconfig" | "ciuser" | "cipassword" | "sshkeys" | "nameserver" | "searchdomain" | "cicustom" => true,
        "net" | "scsi" | "virtio" | "usb" | "unused" | "tablet" | "cpulimit" | "cpuunits" => true,
        "ide" | "sata" => is_cdrom(old) && is_cdrom(new),
        _ => false,
    }
}

fn boot_order(vm: &Vm) -> Option<Vec<String>> {
    let boot = vm.pending.get("boot").map_or(vm.get("boot"), Option::as_deref)?;
    Some(Property::parse(boot).get("order")?.split(';').map(Into::into).collect())
}

fn print_boot_order(order: &[String]) -> String {
    if order.is_empty() { " ".into() } else { format!("order={}", order.join(";")) }
}

fn default_boot_order(config: &Config) -> String {
    let bootable = || drives(config).filter(|(key, _)| !matches!(family(key), "efidisk" | "tpmstate"));
    let first = |cdrom| bootable().find(|(_, drive)| drive.is_cdrom() == cdrom).map(|(key, _)| key);
    let nic = config.keys().map(String::as_str).find(|key| family(key) == "net");
    print_boot_order(&Vec::from_iter(
        [first(false), first(true), nic].into_iter().flatten().map(String::from),
    ))
}
