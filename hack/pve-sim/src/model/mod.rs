//! The cluster's state. Nothing here waits, and nothing knows of HTTP.

mod access;
mod inventory;
mod options;
mod power;
mod property;
mod storage;
mod vm;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rand::{RngExt as _, SeedableRng as _, rngs::SmallRng};
use tokio::sync::Semaphore;
use tokio::time::Instant;

pub(crate) use inventory::Sample;
pub(crate) use options::normalize_tags;
pub(crate) use property::{NIC_MODELS, Property, drives, family, format_size, is_drive, parse_size};
pub(crate) use storage::{NewDisk, Volume, storage_of};
pub(crate) use vm::{Config, Vm, smbios_uuid};

use crate::error::{ApiError, ApiResult, fail};
use crate::guest::Signal;
use crate::tasks::Tasks;
use crate::{Actor, Change, Error, Host, PciMapping, Pool, Storage, Timings, Token, Version, World};

const WORKERS_PER_HOST: usize = 3;

pub(crate) struct HostState {
    pub spec: Host,
    pub off_since: Option<Instant>,
    /// pvedaemon's.
    pub workers: Arc<Semaphore>,
}

impl HostState {
    pub fn is_on(&self) -> bool {
        self.off_since.is_none()
    }
}

pub(crate) struct State {
    pub version: Version,
    pub timings: Timings,
    pub quorate: bool,
    pub hosts: BTreeMap<String, HostState>,
    pub storages: BTreeMap<String, Storage>,
    pub pci_mappings: BTreeMap<String, PciMapping>,
    pub pools: BTreeMap<String, Pool>,
    pub tokens: BTreeMap<String, Token>,
    pub downloads: BTreeMap<String, String>,
    pub tasks: Tasks,
    pub history: Vec<Change>,
    /// For the guests, once the state is unlocked.
    pub signals: Vec<Signal>,
    vms: BTreeMap<u32, Vm>,
    stores: BTreeMap<storage::Place, storage::Store>,
    samples: BTreeMap<u32, inventory::Sampled>,
    incarnations: u64,
    began: Instant,
    epoch: Duration,
    random: SmallRng,
}

impl State {
    pub fn new(world: World) -> Result<Self, Error> {
        if world.hosts.is_empty() {
            return Err(Error::Invalid("hosts: a cluster needs at least one".into()));
        }
        let hosts = world.hosts.into_iter().map(|spec| HostState {
            spec,
            off_since: None,
            workers: Arc::new(Semaphore::new(WORKERS_PER_HOST)),
        });
        let mut state = Self {
            version: world.version,
            timings: world.timings,
            quorate: true,
            hosts: by_name("hosts", hosts, |host| &host.spec.name)?,
            storages: by_name("storages", world.storages, |storage| &storage.name)?,
            pci_mappings: by_name("pci_mappings", world.pci_mappings, |mapping| &mapping.id)?,
            pools: by_name("pools", world.pools, |pool| &pool.name)?,
            tokens: BTreeMap::new(),
            downloads: world.downloads,
            tasks: Tasks::default(),
            history: Vec::new(),
            signals: Vec::new(),
            vms: BTreeMap::new(),
            stores: BTreeMap::new(),
            samples: BTreeMap::new(),
            incarnations: 0,
            began: Instant::now(),
            epoch: Duration::from_secs(world.epoch.into()),
            random: SmallRng::seed_from_u64(world.seed),
        };
        world.tokens.into_iter().try_for_each(|token| state.add_token(token))?;
        for spec in world.vms {
            let vmid = spec.vmid;
            let added = state.add(spec, &Actor::World);
            added.map_err(|error| Error::Invalid(format!("vms: {vmid}: {}", error.text())))?;
        }
        // The world was there before the simulation, so the inventory knows it from the start.
        state.samples.clear();
        Ok(state)
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn unix_time(&self) -> i64 {
        (self.epoch + self.elapsed()).as_secs().cast_signed()
    }

    pub fn follow_wall_clock(&mut self) {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.epoch = now.saturating_sub(self.elapsed());
    }

    pub fn host(&self, name: &str) -> ApiResult<&HostState> {
        self.hosts.get(name).ok_or_else(|| no_such_host(name))
    }

    pub fn host_mut(&mut self, name: &str) -> ApiResult<&mut HostState> {
        self.hosts.get_mut(name).ok_or_else(|| no_such_host(name))
    }

    pub fn check_quorum(&self) -> ApiResult<()> {
        if !self.quorate {
            fail!("cluster not ready - no quorum?");
        }
        Ok(())
    }

    fn new_uuid(&mut self) -> String {
        uuid::Builder::from_random_bytes(self.random.random()).into_uuid().to_string()
    }

    fn new_mac(&mut self) -> String {
        let [a, b, c]: [u8; 3] = self.random.random();
        format!("BC:24:11:{a:02X}:{b:02X}:{c:02X}")
    }
}

fn no_such_host(name: &str) -> ApiError {
    ApiError::failed(format!("no such cluster node '{name}'"))
}

fn by_name<T>(
    field: &str,
    items: impl IntoIterator<Item = T>,
    name: impl Fn(&T) -> &String,
) -> Result<BTreeMap<String, T>, Error> {
    let mut map = BTreeMap::new();
    for item in items {
        let name = name(&item).clone();
        if name.is_empty() || name.contains([':', ' ', ',', '=']) {
            return Err(Error::Invalid(format!(
                "{field}: '{name}' is not a name; use letters, digits and '-'"
            )));
        }
        if map.insert(name.clone(), item).is_some() {
            return Err(Error::Invalid(format!("{field}: '{name}' is there twice")));
        }
    }
    Ok(map)
}
