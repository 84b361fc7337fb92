//! Finding VMs by live reads, wherever they have moved to. These reads are what counts as proof; the inventory
//! only says where to look.

use std::time::Duration;

use super::{Datacenter, INVENTORY_PERIOD};
use crate::proxmox::{Error, ErrorKind, Host, PciMapping, Result, VmConfig, VmRef};

/// What a live look at a VMID showed.
#[derive(Clone, Debug, PartialEq)]
pub enum Sighting {
    Vm(Vm),
    Container,
    Free,
    /// The VMID is taken, but its config cannot be read.
    Hidden(Error),
    HostDown(Host),
}

/// A VM with its config.
#[derive(Clone, Debug, PartialEq)]
pub struct Vm {
    pub at: VmRef,
    pub config: VmConfig,
}

/// The PCI mappings, and the running VMs on the hosts that have the wanted ones.
#[derive(Clone, Debug, Default)]
pub struct Devices {
    pub mappings: Vec<PciMapping>,
    pub holders: Vec<Vm>,
}

impl Datacenter {
    /// What has the VMID now, on whichever host. Proxmox's "no such VM" means only "not on this host".
    pub(crate) async fn find(&self, at: &VmRef) -> Result<Sighting> {
        let miss = match self.config_at(at).await? {
            Ok(vm) => return Ok(Sighting::Vm(vm)),
            Err(miss) => miss,
        };
        let unread = |at: &VmRef, miss: Error| match miss.kind {
            ErrorKind::HostUnreachable => Sighting::HostDown(at.host.clone()),
            _ => Sighting::Hidden(miss),
        };
        let mut is_free = self.client.is_free(at.vmid).await?;
        // The host that answered may be the one that is cut off, and know nothing of the VMs made since.
        if is_free && miss.kind == ErrorKind::HostUnreachable {
            self.client.confirm_quorum().await?;
            is_free = self.client.is_free(at.vmid).await?;
        }
        if is_free {
            return Ok(Sighting::Free);
        }
        // A VM that has left its host is looked for at once. One on a dead host is in no hurry, and may be one of many.
        let age = if miss.kind == ErrorKind::HostUnreachable { INVENTORY_PERIOD } else { Duration::ZERO };
        let snapshot = self.inventory_within(age).await?;
        Ok(match snapshot.inventory.vms.get(&at.vmid) {
            Some(row) if row.is_container => Sighting::Container,
            Some(row) if row.at != *at => {
                self.config_at(&row.at).await?.map_or_else(|miss| unread(&row.at, miss), Sighting::Vm)
            }
            _ => unread(at, miss),
        })
    }

    /// The VM at `at`. The inner error is one that a VM which is elsewhere, or nowhere, would give.
    async fn config_at(&self, at: &VmRef) -> Result<Result<Vm>> {
        match self.client.config(at).await {
            Err(error)
                if !matches!(
                    error.kind,
                    ErrorKind::NotOnHost | ErrorKind::Forbidden | ErrorKind::HostUnreachable
                ) =>
            {
                Err(error)
            }
            reply => Ok(reply.map(|config| Vm { at: at.clone(), config })),
        }
    }

    /// Whether a host with quorum shows `host` as lost just now, and `host` does not answer at a URL of its own.
    pub(crate) async fn confirm_dead(&self, host: &Host) -> Result<bool> {
        self.client.require_quorum().await?;
        let inventory = &self.inventory().await?.inventory;
        Ok(inventory.is_dead(host) && !self.client.answers_by_itself(host, inventory).await)
    }

    /// The configs of those of `vms` that still exist.
    pub async fn live_configs(&self, vms: &[VmRef]) -> Result<Vec<Vm>> {
        let mut found = Vec::new();
        for at in vms {
            match self.find(at).await? {
                Sighting::Vm(vm) => found.push(vm),
                Sighting::Free | Sighting::Container => {}
                Sighting::Hidden(error) => return Err(error),
                Sighting::HostDown(host) => {
                    return Err(Error::new(
                        ErrorKind::HostUnreachable,
                        format!("host {host} does not answer"),
                    ));
                }
            }
        }
        Ok(found)
    }

    /// The PCI mappings, and the VMs that may hold a device of the `wanted` ones.
    pub async fn devices(&self, wanted: &[String]) -> Result<Devices> {
        let (mappings, snapshot) = (self.client.pci_mappings().await?, self.inventory().await?);
        let has_device = |at: &VmRef| {
            mappings
                .iter()
                .any(|mapping| wanted.contains(&mapping.id) && mapping.devices.contains_key(&at.host))
        };
        let running =
            snapshot.inventory.vms.values().filter(|row| !row.is_container && row.running == Some(true));
        let holders: Vec<_> = running.map(|row| row.at.clone()).filter(has_device).collect();
        Ok(Devices { holders: self.configs(&holders).await?, mappings })
    }
}
