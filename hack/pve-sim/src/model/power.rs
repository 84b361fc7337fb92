//! Starting and stopping a VM.

use tokio::time::Instant;

use super::{PRELAUNCH, Property, State, Vm, drives, smbios_uuid};
use crate::error::ApiResult;
use crate::guest::{Media, Signal};
use crate::{Actor, Boot};

impl State {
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
                cloned_from: vm.cloned_from,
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
        self.edit(vmid, by, |vm| (vm.running_since, vm.halted) = (None, None))
    }

    /// Lets a halted guest go on. One whose QEMU was started for a backup boots now.
    pub fn resume(&mut self, vmid: u32, by: &Actor) -> ApiResult<()> {
        if self.vm(vmid)?.run_state() == PRELAUNCH {
            self.power_on(vmid, by)?;
        }
        self.edit(vmid, by, |vm| vm.halted = None)
    }

    pub fn media(&self, vm: &Vm) -> Media {
        // Proxmox's drive bears the same label as a user's seed. Which of the two a real guest reads
        // is chance; here it is always the one that the user did not mean.
        if drives(&vm.config).any(|(_, drive)| drive.is_cloud_init()) {
            return Media::CloudInitDrive { name: vm.get("name").unwrap_or("localhost").into() };
        }
        let image = |(_, drive): (_, Property)| {
            Some((self.volume(&vm.host, &drive.head).ok()?.bytes.clone()?, !drive.is_cdrom()))
        };
        Media::Images(drives(&vm.config).filter_map(image).collect())
    }
}
