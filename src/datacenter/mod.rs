//! One Proxmox cluster as its machines share it; Proxmox's own word for that is a datacenter.
//!
//! A [`Datacenter`] holds the client, one cached inventory, and the [`Reservations`] of machines that the inventory
//! does not show yet. So the cost of an idle fleet does not grow with its size, and two machines are never placed in
//! the same room. It knows VMs and hosts, and nothing of a machine's life.

mod cache;
mod drift;
mod environment;
mod facts;
mod lookup;
mod queue;
mod reason;
mod registry;
mod reservations;
mod seed_users;
mod snapshot;
mod tally;

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::OnceCell;

use self::{cache::Caches, drift::Watchers, facts::FactCaches, seed_users::DiscCache};
pub use self::{
    cache::INVENTORY_PERIOD,
    environment::{Connector, Environment, Waker},
    lookup::{Devices, Sighting, Vm},
    registry::Datacenters,
    reservations::{Reservation, Reservations, Share},
    snapshot::{Presence, Seen, Snapshot},
};
pub(crate) use self::{
    facts::{Bridges, StorageFacts},
    seed_users::SeedSearch,
    tally::Tally,
};
use crate::proxmox::Client;

/// A Proxmox cluster, as one set of credentials sees it.
pub struct Datacenter {
    pub client: Client,
    /// The reservations, which all credentials for this Proxmox cluster share.
    pub ledger: Arc<Mutex<Reservations>>,
    pub(crate) environment: Arc<Environment>,
    caches: Caches,
    facts: FactCaches,
    discs: DiscCache,
    watchers: Mutex<Watchers>,
    authority: OnceCell<Option<String>>,
}

impl Datacenter {
    fn new(client: Client, reservations: Arc<Mutex<Reservations>>, environment: Arc<Environment>) -> Self {
        Self {
            client,
            ledger: reservations,
            environment,
            caches: Caches::default(),
            facts: FactCaches::default(),
            discs: DiscCache::default(),
            watchers: Mutex::default(),
            authority: OnceCell::new(),
        }
    }

    pub(crate) fn reservations(&self) -> MutexGuard<'_, Reservations> {
        self.ledger.lock()
    }

    fn reserves_in(&self, reservations: &Arc<Mutex<Reservations>>) -> bool {
        Arc::ptr_eq(&self.ledger, reservations)
    }

    /// The fingerprint of the cluster's certificate authority, if Proxmox has told it.
    async fn authority(&self) -> Option<&str> {
        let read = async {
            // The inventory comes first, since its cache keeps an outage from costing a call for each machine.
            self.inventory().await?;
            self.client.authority().await
        };
        self.authority.get_or_try_init(|| read).await.ok()?.as_deref()
    }
}
