//! What placement must know and the inventory does not say: which storages serve this token now, and what each host has.
//! These are read only while a VM is being placed or given a seed, so they cost an idle fleet nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::{join_all, try_join_all};

use super::Datacenter;
use crate::{
    proxmox::{Client, ErrorKind, Host, Inventory, Memo, Permissions, Result, StorageRow},
    time::is_within,
};

const FACTS_TTL: Duration = Duration::from_secs(60);
/// The inventory lists a storage that has failed as available for this long.
const FAILED_FOR: Duration = Duration::from_secs(5 * 60);

#[derive(Default)]
pub(super) struct FactCaches {
    permissions: Memo<(), Result<Arc<Permissions>>>,
    bridges: Memo<Host, Option<Vec<String>>>,
    cpu_models: Memo<Host, Result<Option<String>>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct StorageFacts {
    /// The token's privileges. Without them, every storage is taken to be open to it.
    pub permissions: Option<Arc<Permissions>>,
    /// The storages that have just failed a call, by host.
    pub failed: BTreeSet<(Host, String)>,
}

impl StorageFacts {
    /// The facts for a dry run, in which no storage has failed.
    pub async fn read(client: &Client) -> Result<Self> {
        Ok(Self { permissions: Some(Arc::new(client.permissions(None).await?)), ..Self::default() })
    }

    pub fn grants(&self, storage: &StorageRow, privileges: &[&str]) -> bool {
        let has_all = |granted: &Arc<Permissions>| {
            privileges.iter().all(|privilege| granted.grants_on_storage(&storage.name, privilege))
        };
        self.permissions.as_ref().is_none_or(has_all)
    }

    pub fn has_failed(&self, storage: &StorageRow) -> bool {
        self.failed.iter().any(|(host, name)| *host == storage.host && *name == storage.name)
    }
}

/// The bridges and VNets of each host. A host that is not listed did not say.
#[derive(Clone, Debug, Default)]
pub(crate) struct Bridges(pub BTreeMap<Host, Vec<String>>);

impl Datacenter {
    pub(crate) async fn storage_facts(&self) -> Result<StorageFacts> {
        let read = async { self.client.permissions(None).await.map(Arc::new) };
        let permissions = self.facts.permissions.get((), unless_failed, read).await?;
        let (now, failed_at) = (self.environment.now(), &mut self.reservations().failed_storages);
        failed_at.retain(|_, at| is_within(*at, now, FAILED_FOR));
        Ok(StorageFacts { permissions: Some(permissions), failed: failed_at.keys().cloned().collect() })
    }

    /// Has placement pass over `storage` on `host` for a while.
    pub(crate) fn note_failed_storage(&self, host: &Host, storage: &str) {
        self.reservations()
            .failed_storages
            .insert((host.clone(), storage.to_owned()), self.environment.now());
    }

    /// A host that lists none is left out: the token may use none there, and Proxmox's refusal will name the privilege.
    pub(crate) async fn bridges(&self, inventory: &Inventory) -> Bridges {
        let of_host = async |host: &Host| {
            let read = async {
                let names: Vec<_> =
                    self.client.bridges(host).await.ok()?.into_iter().map(|it| it.name).collect();
                (!names.is_empty()).then_some(names)
            };
            Some((host.clone(), self.facts.bridges.get(host.clone(), |_| FACTS_TTL, read).await?))
        };
        Bridges(join_all(online(inventory).map(of_host)).await.into_iter().flatten().collect())
    }

    /// The model of each host's processors, where the host says it. A failed read is an error: taken for an unknown
    /// model, it would have a machine replaced that could migrate.
    pub(crate) async fn cpu_models(&self, inventory: &Inventory) -> Result<BTreeMap<Host, String>> {
        let of_host = async |host: &Host| {
            let read = async {
                match self.client.cpu_model(host).await {
                    Err(error) if error.kind == ErrorKind::Forbidden => Ok(None),
                    model => model,
                }
            };
            let model = self.facts.cpu_models.get(host.clone(), unless_failed, read).await?;
            Result::Ok(model.map(|model| (host.clone(), model)))
        };
        Ok(try_join_all(online(inventory).map(of_host)).await?.into_iter().flatten().collect())
    }
}

/// How long a read is cached.
fn unless_failed<T>(read: &Result<T>) -> Duration {
    if read.is_ok() { FACTS_TTL } else { Duration::ZERO }
}

fn online(inventory: &Inventory) -> impl Iterator<Item = &Host> {
    inventory.hosts.keys().filter(|host| inventory.is_online(host))
}
