//! Why a VM does not start, and what Proxmox warns of when it does.

use super::{Property, State, Vm, drives, family};
use crate::Version;
use crate::error::{ApiError, ApiResult, fail};

const BRIDGE_MTU: u32 = 1500;

fn qemu_exits(output: impl IntoIterator<Item = String>) -> ApiError {
    ApiError::failed("start failed: QEMU exited with code 1").after(output)
}

impl State {
    pub fn check_start(&self, vm: &Vm) -> ApiResult<()> {
        let host = self.host(&vm.host)?;
        if !host.is_on() {
            fail!("node '{}' is offline", vm.host);
        }
        if vm.is_template() {
            fail!("you can't start a vm if it's a template");
        }
        if !vm.is_hibernated() {
            vm.check_unlocked()?;
        }
        if vm.is_running() {
            fail!("VM {} already running", vm.vmid);
        }
        let vm = &Vm { config: vm.effective_config(), ..vm.clone() };
        for (_, drive) in drives(&vm.config) {
            if let Some(storage) = drive.storage() {
                self.active_storage(&vm.host, storage)?;
                self.volume(&vm.host, &drive.head)?;
            }
        }
        self.check_hardware(vm)
    }

    /// Whether the VM's host can give it the machine type, bridges, devices, processors and memory.
    pub fn check_hardware(&self, vm: &Vm) -> ApiResult<()> {
        let host = self.host(&vm.host)?;
        self.check_machine_type(vm)?;
        for (key, nic) in vm.config.iter().filter(|(key, _)| family(key) == "net") {
            self.check_nic(vm, key, &Property::nic(nic))?;
        }
        self.check_pci_devices(vm)?;
        if vm.cpus() > host.spec.cpus.into() {
            fail!("MAX {} vcpus allowed per VM on this node", host.spec.cpus);
        }
        if vm.memory_mib() > host.spec.memory_mib {
            return Err(qemu_exits([
                "kvm: cannot set up guest memory 'pc.ram': Cannot allocate memory".into()
            ]));
        }
        Ok(())
    }

    fn check_machine_type(&self, vm: &Vm) -> ApiResult<()> {
        let machine = vm.main_value("machine", "type").unwrap_or_default();
        let plain = machine.split('+').next().unwrap_or_default();
        let mut numbers =
            plain.rsplit('-').next().unwrap_or_default().split('.').map_while(|n| n.parse().ok());
        let Some(wanted) = numbers.next().zip(numbers.next()) else { return Ok(()) };
        let (major, minor, patch) = self.version.qemu();
        if wanted > (major, minor) {
            let revision = if machine.contains('+') { "" } else { "+pve0" };
            fail!(
                "Installed QEMU version '{major}.{minor}.{patch}' is too old to run machine type \
                 '{machine}{revision}', please upgrade node '{}'",
                vm.host
            );
        }
        Ok(())
    }

    fn check_nic(&self, vm: &Vm, key: &str, nic: &Property) -> ApiResult<()> {
        let Some(bridge) = nic.get("bridge") else { return Ok(()) };
        let is_vnet = self.vnets.get(bridge).is_some_and(|vnet| vnet.hosts.contains(&vm.host));
        let script_fails = |why: String| {
            let directory =
                if self.version.major() == 8 { "/var/lib/qemu-server" } else { "/usr/libexec/qemu-server" };
            let (script, tap) = (format!("{directory}/pve-bridge"), format!("tap{}i{}", vm.vmid, &key[3..]));
            let netdev = format!("type=tap,id={key},ifname={tap},script={script},downscript={script}down");
            qemu_exits([
                why,
                format!("kvm: -netdev {netdev}: network script {script} failed with status 512"),
            ])
        };
        let mtu = nic.get("mtu").and_then(|mtu| mtu.parse::<u32>().ok()).filter(|_| nic.head == "virtio");
        if !is_vnet && !self.host(&vm.host)?.spec.bridges.iter().any(|name| name == bridge) {
            // Proxmox notices by itself only if it looks up the bridge's MTU.
            let missing = format!("bridge '{bridge}' does not exist");
            let looks = mtu.is_some() || self.version.major() == 9 && nic.head == "virtio";
            return Err(if looks { ApiError::failed(missing) } else { script_fails(missing) });
        }
        match mtu {
            Some(mtu @ 2..576) => fail!("netdev {key}: MTU '{mtu}' is smaller than the IP minimum MTU '576'"),
            Some(mtu) if mtu > BRIDGE_MTU => fail!(
                "netdev {key}: MTU '{mtu}' is bigger than the bridge MTU '{BRIDGE_MTU}' - adjust the MTU for the \
                 network device in the VM configuration, while ensuring that the bridge is configured as desired."
            ),
            _ if is_vnet && nic.get("tag").is_some() => Err(script_fails(format!(
                "vm vlans are not allowed on vnet {bridge} at /usr/share/perl5/PVE/Network/SDN/Zones/Plugin.pm line 246."
            ))),
            _ => Ok(()),
        }
    }

    fn check_pci_devices(&self, vm: &Vm) -> ApiResult<()> {
        for (key, device) in vm.config.iter().filter(|(key, _)| family(key) == "hostpci") {
            let device = Property::parse(device);
            let Some(id) = device.get("mapping") else { continue };
            let mapping = self.pci_mappings.get(id);
            let Some(present) = mapping.and_then(|mapping| mapping.devices.get(&vm.host)) else {
                fail!("PCI device mapping not found for '{id}'");
            };
            if device.get("pcie") == Some("1") && !vm.get("machine").is_some_and(|name| name.contains("q35"))
            {
                fail!("q35 machine model is not enabled");
            }
            let users = self.vms().filter(|other| other.host == vm.host && other.is_running()).chain([vm]);
            let wanted = users.flat_map(pci_devices).filter(|other| other.get("mapping") == Some(id)).count();
            // Mediated devices are slices of one card, and are not counted.
            if device.get("mdev").is_none() && wanted > *present as usize {
                fail!("could not find a free device for '{key}'");
            }
        }
        Ok(())
    }

    /// Each may have several lines.
    pub fn start_warnings(&self, vm: &Vm) -> Vec<String> {
        let mut warnings = Vec::new();
        let efi_disk = vm.get("efidisk0").map(Property::drive);
        let has_old_keys = |disk: &Property| {
            disk.get("pre-enrolled-keys") == Some("1") && disk.get("ms-cert") != Some("2023k")
        };
        if self.version == Version::V9 && efi_disk.as_ref().is_some_and(has_old_keys) {
            warnings.push(old_certificates(vm.vmid));
        }
        if efi_disk.is_none() && vm.get("bios") == Some("ovmf") {
            warnings.push("no efidisk configured! Using temporary efivars disk.".into());
        }
        for (key, drive) in drives(&vm.config) {
            if family(key) == "scsi"
                && drive.get("iothread") == Some("1")
                && vm.get("scsihw") != Some("virtio-scsi-single")
            {
                warnings.push(
                    "iothread is only valid with virtio disk or virtio-scsi-single controller, ignoring"
                        .into(),
                );
            }
        }
        warnings
    }
}

fn old_certificates(vmid: u32) -> String {
    format!(
        "EFI disk without 'ms-cert=2023k' option, suggesting that not all UEFI 2023\n\
         certificates from Microsoft are enrolled yet.\n\
         The UEFI 2011 certificates expire in June 2026! The new certificates are required\n\
         for secure boot update for Windows and common Linux distributions.\n\
         Use 'Disk Action > Enroll Updated Certificates' in the UI or, while the VM is\n\
         shut down, run 'qm enroll-efi-keys {vmid}' to enroll the new certificates.\n\n\
         For Windows with BitLocker, run the following command inside Powershell:\n  \
         manage-bde -protectors -disable <drive>\n\
         for each drive with BitLocker (for example, <drive> could be 'C:').\n\
         This is required for each drive with BitLocker before proceeding with enrollment.\n\
         Otherwise, you will be prompted for the BitLocker recovery key on the next boot."
    )
}

fn pci_devices(vm: &Vm) -> impl Iterator<Item = Property> {
    vm.config.iter().filter(|(key, _)| family(key) == "hostpci").map(|(_, value)| Property::parse(value))
}
