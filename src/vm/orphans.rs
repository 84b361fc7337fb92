//! Finding what carries our marker in Proxmox. Nothing here removes it: after a move, a live cluster's
//! VMs look just like orphans from the management cluster that it left.

use std::collections::BTreeSet;

use serde::Serialize;
use uuid::Uuid;

use super::{ownership::Marker, record::SeedVolume};
use crate::{
    api::conditions::one_line,
    proxmox::{Client, ErrorKind, Host, Result, Vmid, Volid, privileges::quote},
};

#[derive(Debug, Default, Serialize)]
pub struct Marked {
    pub vms: Vec<MarkedVm>,
    pub seeds: Vec<MarkedSeed>,
    /// What could not be looked at, and why.
    pub unchecked: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct MarkedVm {
    pub vmid: Vmid,
    pub host: Host,
    /// `namespace/name`, as the marker has it.
    pub machine: String,
    pub uuid: Uuid,
    /// To run as root on `host`.
    pub command: String,
}

#[derive(Debug, Serialize)]
pub struct MarkedSeed {
    pub volume: Volid,
    pub host: Host,
    pub uuid: Uuid,
    /// To run as root on `host`.
    pub command: String,
}

impl Marked {
    pub async fn find(client: &Client) -> Result<Self> {
        let (inventory, mut marked) = (client.inventory().await?, Self::default());
        let offline = inventory.hosts.keys().filter(|host| !inventory.is_online(host));
        marked.unchecked.extend(offline.map(|host| format!("host {host} is offline")));

        for at in inventory
            .vms
            .values()
            .filter(|row| !row.is_container)
            .map(|row| &row.at)
            .filter(|at| inventory.is_online(&at.host))
        {
            match client.config(at).await {
                Ok(config) => marked.vms.extend(Marker::of(at.vmid, &config).map(
                    |Marker { uuid, vmid, machine, .. }| {
                        let command = format!("qm stop {vmid} && qm destroy {vmid} --purge");
                        MarkedVm { vmid, host: at.host.clone(), machine: one_line(&machine), uuid, command }
                    },
                )),
                Err(error) if error.kind == ErrorKind::NotOnHost => {}
                Err(error) => marked.unchecked.push(format!("{at}: {error}")),
            }
        }
        let mut shared = BTreeSet::new();
        let storages =
            inventory.storages.iter().filter(|row| row.available && inventory.is_online(&row.host));
        let storages = storages.filter(|row| !row.shared || shared.insert(&row.name));
        let folders = storages.flat_map(|row| ["iso", "import"].map(|content| (row, content)));
        for (storage, content) in folders.filter(|(row, content)| row.takes(content)) {
            match client.volumes(&storage.host, &storage.name, content).await {
                Ok(volumes) => marked.seeds.extend(volumes.into_iter().filter_map(|volume| {
                    let (uuid, command) =
                        (SeedVolume::owner_of(&volume)?, format!("pvesm free {}", quote(volume.as_str())));
                    Some(MarkedSeed { volume, host: storage.host.clone(), uuid, command })
                })),
                Err(error) => {
                    marked.unchecked.push(format!("storage {} on {}: {error}", storage.name, storage.host))
                }
            }
        }
        Ok(marked)
    }

    /// Leaves what belongs to none of the machines `known`.
    pub fn without(mut self, known: &BTreeSet<Uuid>) -> Self {
        self.vms.retain(|vm| !known.contains(&vm.uuid));
        self.seeds.retain(|seed| !known.contains(&seed.uuid));
        self
    }
}
