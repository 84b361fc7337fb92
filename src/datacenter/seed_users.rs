//! Finding another VM that has a seed attached. A restored backup or a clone of one of our VMs does, and no longer
//! starts once the seed is deleted. Proxmox keeps no list of a volume's users, so configs have to be read.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use jiff::Timestamp;
use tokio::sync::Mutex;
use uuid::Uuid;

use super::{Datacenter, Vm};
use crate::{
    proxmox::{Drive, ErrorKind, Host, Result, VmRef, VmRow, Vmid, Volid},
    time::is_within,
};

/// How old the inventory may be. A VM that is restored later than that is missed.
const INVENTORY_AGE: Duration = Duration::from_secs(3);
/// How many VMs are read beside those that look like copies. It bounds the cost in a large cluster.
const MOST_UNLIKELY: usize = 50;
/// How long what such a VM has in its CD drives is remembered.
const DISCS_TTL: Duration = Duration::from_secs(10 * 60);

/// A seed that is about to be deleted.
#[derive(Clone, Debug, PartialEq)]
pub struct SeedSearch {
    pub host: Host,
    pub volume: Volid,
    /// The VMID that the seed was made for, unless a live read has just shown that our VM has that VMID.
    pub made_for: Option<Vmid>,
    /// The UUID in the seed's name. A VM that has both that and the VMID is the one that the seed is for.
    pub uuid: Uuid,
    /// The name and the memory of the machine's VM, which a copy starts out with.
    pub name: String,
    pub memory: u64,
}

#[derive(Default)]
pub(super) struct DiscCache(Mutex<HashMap<VmRef, Discs>>);

struct Discs {
    read_at: Timestamp,
    /// The VM's name in the inventory. Another name may mean another VM.
    name: Option<String>,
    volumes: Vec<Volid>,
}

fn discs(vm: &Vm) -> Vec<Volid> {
    vm.config.drives().iter().filter(|drive| drive.is_cdrom()).filter_map(Drive::volume).collect()
}

impl Datacenter {
    /// A VM that has the seed attached. VMs on dead hosts cannot be asked, and are passed over.
    pub(crate) async fn seed_user(&self, seed: &SeedSearch) -> Result<Option<VmRef>> {
        let inventory = &self.inventory_within(INVENTORY_AGE).await?.inventory;
        // This VM is looked for wherever it is, and must be readable: it is the original's if the record is a copy.
        // The inventory only says where to begin, since it may be older than the VM.
        let original = seed.made_for.map(|vmid| match inventory.vms.get(&vmid) {
            Some(row) => row.at.clone(),
            None => VmRef { host: seed.host.clone(), vmid },
        });
        let found = self.live_configs(original.as_slice()).await?;
        let has_uuid = |vm: &Vm| vm.config.properties("smbios1").get("uuid") == Some(&seed.uuid.to_string());
        if let Some(vm) = found.iter().find(|vm| has_uuid(vm) || discs(vm).contains(&seed.volume)) {
            return Ok(Some(vm.at.clone()));
        }

        let is_shared = inventory.storage(&seed.host, seed.volume.storage()).is_some_and(|row| row.shared);
        // A VM that is a few seconds old is listed without its name.
        let (likely, mut unlikely): (Vec<_>, Vec<_>) = {
            let ours = self.reservations();
            let others = inventory.vms.values().filter(|row| {
                !row.is_container
                    && !ours.holds(row.at.vmid)
                    && inventory.is_online(&row.at.host)
                    && (is_shared || row.at.host == seed.host)
            });
            others.partition(|row| row.name.as_ref().is_none_or(|name| name.contains(&seed.name)))
        };
        for row in likely {
            if Vm::read(&self.client, &row.at).await?.is_some_and(|vm| discs(&vm).contains(&seed.volume)) {
                return Ok(Some(row.at.clone()));
            }
        }
        unlikely.sort_by_key(|row| row.memory != seed.memory);
        let mut silent = BTreeSet::new();
        for row in unlikely.into_iter().take(MOST_UNLIKELY) {
            if silent.contains(&row.at.host) {
                continue;
            }
            match self.has_disc(row, &seed.volume).await {
                Ok(true) => return Ok(Some(row.at.clone())),
                // A host that hangs must not keep secrets on storage, or machines from going, everywhere else.
                Err(error) if error.kind == ErrorKind::Lost && !error.is_foreign() => {
                    silent.insert(&row.at.host);
                }
                Err(error) if error.is_outage() => return Err(error),
                Ok(false) | Err(_) => {}
            }
        }
        Ok(None)
    }

    /// Whether the VM has `volume` in a CD drive. A cached "no" is trusted, and a "yes" is always read again.
    async fn has_disc(&self, row: &VmRow, volume: &Volid) -> Result<bool> {
        let (mut cache, now) = (self.discs.0.lock().await, self.environment.now());
        cache.retain(|_, discs| is_within(discs.read_at, now, DISCS_TTL));
        if cache.get(&row.at).is_some_and(|discs| discs.name == row.name && !discs.volumes.contains(volume)) {
            return Ok(false);
        }
        let volumes = Vm::read(&self.client, &row.at).await?.as_ref().map(discs).unwrap_or_default();
        let has_it = volumes.contains(volume);
        cache.insert(row.at.clone(), Discs { read_at: now, name: row.name.clone(), volumes });
        Ok(has_it)
    }
}
