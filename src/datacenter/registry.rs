//! The datacenters that are open, one for each set of credentials in use.
//!
//! Credentials that lead to the same Proxmox cluster share its reservations. One cluster goes by many URLs, so it is
//! recognised by its certificate authority, which Proxmox makes once for each cluster. Limits on calls are shared
//! only by credentials with a URL in common, so that a URL that hangs holds up no other.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;

use super::{Datacenter, Environment, Reservations};
use crate::{
    proxmox::{Credentials, Limits, Result},
    time::between,
};

/// How long a datacenter that nobody opens is kept. Its credentials have then been rotated away.
const UNUSED_TTL: Duration = Duration::from_secs(10 * 60);

pub struct Datacenters {
    pub environment: Arc<Environment>,
    registry: Mutex<Registry>,
}

#[derive(Default)]
struct Registry {
    /// By the digest of their credentials.
    open: HashMap<[u8; 32], Opened>,
    clusters: Vec<ProxmoxCluster>,
}

struct Opened {
    datacenter: Arc<Datacenter>,
    used_at: Timestamp,
}

/// A Proxmox cluster as one group of URLs leads to it, whichever token is used.
struct ProxmoxCluster {
    urls: BTreeSet<String>,
    /// The fingerprint of its certificate authority, once that is known.
    authority: Option<String>,
    limits: Arc<Limits>,
    reservations: Arc<Mutex<Reservations>>,
}

impl Datacenters {
    pub fn new(environment: Environment) -> Self {
        Self { environment: Arc::new(environment), registry: Mutex::default() }
    }

    /// The datacenter for `credentials`. The first time, this asks Proxmox which cluster they lead to.
    pub(crate) async fn connect(&self, credentials: Credentials) -> Result<Arc<Datacenter>> {
        let datacenter = self.open(credentials.clone())?;
        let Some(authority) = datacenter.authority().await else { return Ok(datacenter) };
        self.registry.lock().identify(&datacenter, authority);
        self.open(credentials)
    }

    /// The datacenter for `credentials`, without any call: Proxmox clusters are told apart by what is known so far.
    pub fn open(&self, credentials: Credentials) -> Result<Arc<Datacenter>> {
        let (now, digest) = (self.environment.now(), credentials.digest());
        let mut registry = self.registry.lock();
        if let Some(Opened { datacenter, used_at }) = registry.open.get_mut(&digest) {
            *used_at = now;
            return Ok(datacenter.clone());
        }
        registry.open.retain(|_, opened| between(opened.used_at, now) < UNUSED_TTL);
        let cluster = registry.cluster_at(&credentials.url_list(), self.environment.calls_per_host);
        let client = (self.environment.connect)(credentials)?.with_limits(cluster.limits.clone());
        let datacenter =
            Arc::new(Datacenter::new(client, cluster.reservations.clone(), self.environment.clone()));
        registry.open.insert(digest, Opened { datacenter: datacenter.clone(), used_at: now });
        Ok(datacenter)
    }

    /// Gives a machine's turn at copying disks to others, while it is paused or in trouble.
    pub fn stand_aside(&self, owner: &str) {
        self.make_room(|reservations| reservations.stand_aside(owner));
    }

    /// Drops the reservation of a machine whose object is gone.
    pub fn forget(&self, owner: &str) {
        self.make_room(|reservations| {
            let had_turn = reservations.stand_aside(owner);
            reservations.forget(owner);
            had_turn
        });
    }

    /// Wakes the machines that are next in the queue, wherever `change` says that it has made room.
    fn make_room(&self, change: impl Fn(&mut Reservations) -> bool) {
        for cluster in &self.registry.lock().clusters {
            let mut reservations = cluster.reservations.lock();
            if change(&mut reservations) {
                reservations.call_next().iter().for_each(|next| (self.environment.wake)(next));
            }
        }
    }
}

impl Registry {
    /// The cluster that is known by any of `urls`, or else a new one.
    fn cluster_at(&mut self, urls: &[&str], calls_per_host: usize) -> &ProxmoxCluster {
        let known =
            self.clusters.iter().position(|cluster| urls.iter().any(|url| cluster.urls.contains(*url)));
        let index = known.unwrap_or_else(|| {
            self.clusters.push(ProxmoxCluster {
                urls: BTreeSet::new(),
                authority: None,
                limits: Arc::new(Limits::new(calls_per_host)),
                reservations: Arc::default(),
            });
            self.clusters.len() - 1
        });
        self.clusters[index].urls.extend(urls.iter().map(|url| (*url).to_owned()));
        &self.clusters[index]
    }

    /// Notes the `authority` of the cluster behind `datacenter`. If other URLs lead to the same one, their reservations
    /// are merged, and the datacenters that had the newer ones are closed, to be opened again with the older.
    fn identify(&mut self, datacenter: &Datacenter, authority: &str) {
        let twin = self.clusters.iter().find(|cluster| cluster.authority.as_deref() == Some(authority));
        let shared = twin.map(|twin| twin.reservations.clone());
        if shared.as_ref().is_some_and(|shared| datacenter.reserves_in(shared)) {
            return;
        }
        let mut clusters = self.clusters.iter_mut();
        let Some(own) = clusters.find(|cluster| datacenter.reserves_in(&cluster.reservations)) else {
            return;
        };
        own.authority = Some(authority.to_owned());
        if let Some(shared) = shared {
            shared.lock().absorb(&own.reservations.lock());
            self.open.retain(|_, opened| !opened.datacenter.reserves_in(&own.reservations));
            own.reservations = shared;
        }
    }
}
