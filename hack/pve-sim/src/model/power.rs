//! Starting and stopping a VM.

use tokio::time::Instant;

use super::{Property, State, Vm, drives, family, smbios_uuid};
use crate::error::{ApiResult, fail};
use crate::guest::{Media, Signal};
use crate::{Actor, Boot};

impl State {
    pub fn check_start(&self, vm: &Vm) -> ApiResult<()> {
        let host = self.host(&vm.host)?;
        if !host.is_on() {
            fail!("node '{}' is offline", vm.host);
        }
        if vm.is_template() {
            fail!("you can't start a vm if it's a template");
        }
        vm.check_unlocked()?;
        if vm.is_running() {
            fail!("VM {} already running", vm.vmid);
        }
        let vm = &Vm { config: vm.effective_config(), ..vm.clone() };
        for (_, drive) in drives(&vm.config).filter(|(_, drive)| drive.storage().is_some()) {
            self.volume(&vm.host, &drive.head)?;
        }
        for bridge in vm.nics().iter().filter_map(|nic| nic.get("bridge")) {
            if !host.spec.bridges.iter().any(|name| name == bridge) {
                fail!("bridge '{bridge}' does not exist");
            }
        }
        self.check_pci_devices(vm)?;
        if vm.cpus() > host.spec.cpus.into() {
            fail!("MAX {} vcpus allowed per VM on this node", host.spec.cpus);
        }
        if vm.memory_mib() > host.spec.memory_mib {
            fail!("start failed: QEMU exited with code 1");
        }
        Ok(())
    }

    fn check_pci_devices(&self, vm: &Vm) -> ApiResult<()> {
        for device in pci_devices(vm) {
            let Some(id) = device.get("mapping") else { continue };
            let mapping = self.pci_mappings.get(id);
            let Some(present) = mapping.and_then(|mapping| mapping.devices.get(&vm.host)) else {
                fail!("PCI device mapping not found for '{id}'");
            };
            let users = self.vms().filter(|other| other.host == vm.host && other.is_running()).chain([vm]);
            let wanted = users.flat_map(pci_devices).filter(|other| other.get("mapping") == Some(id)).count();
            // Mediated devices are slices of one card, and are not counted.
            if device.get("mdev").is_none() && wanted > *present as usize {
                fail!("could not find a free device for mapping '{id}'");
            }
        }
        Ok(())
    }

    pub fn power_on(&mut self, vmid: u32, by: &Actor) -> ApiResult<()> {
        for (key, value) in self.vm(vmid)?.pending.clone() {
            self.activate(vmid, by, &key, value)?;
        }
        self.edit(vmid, by, |vm| {
            vm.running_since = Some(Instant::now());
            vm.boots += 1;
        })?;
        let vm = self.vm(vmid)?;
        if !vm.container {
            let boot = Boot {
                vmid,
                incarnation: vm.incarnation,
                number: vm.boots,
                unix_time: self.unix_time(),
                name: vm.get("name").map_or_else(|| format!("VM{vmid}"), Into::into),
                host: vm.host.clone(),
                uuid: smbios_uuid(&vm.config)
                    .map_or_else(|| uuid::Uuid::nil().to_string(), str::to_lowercase),
                macs: vm.nics().iter().filter_map(|nic| nic.get("macaddr")).map(str::to_lowercase).collect(),
                config: vm.config.clone(),
                seed: None,
            };
            self.signals.push(Signal::On(vm.guest.clone(), Box::new(boot), self.media(vm)));
        }
        Ok(())
    }

    pub fn power_off(&mut self, vmid: u32, by: &Actor) -> ApiResult<()> {
        let vm = self.vm(vmid)?;
        if vm.is_running() {
            self.signals.push(Signal::Off(vm.guest.clone()));
        }
        self.edit(vmid, by, |vm| vm.running_since = None)
    }

    pub fn media(&self, vm: &Vm) -> Media {
        // Proxmox's drive bears the same label as a user's seed. Which of the two a real guest reads
        // is chance; here it is always the one that the user did not mean.
        if drives(&vm.config).any(|(_, drive)| drive.is_cloud_init()) {
            return Media::CloudInitDrive { name: vm.get("name").unwrap_or("localhost").into() };
        }
        let cdroms = drives(&vm.config).filter(|(_, drive)| drive.is_cdrom());
        Media::Isos(
            cdroms.filter_map(|(_, cd)| self.volume(&vm.host, &cd.head).ok()?.bytes.clone()).collect(),
        )
    }
}

fn pci_devices(vm: &Vm) -> impl Iterator<Item = Property> {
    vm.config.iter().filter(|(key, _)| family(key) == "hostpci").map(|(_, value)| Property::parse(value))
}
