//! The cluster's state. Nothing here waits, and nothing knows of HTTP.

mod access;
mod accounts;
mod backup;
mod cpu;
mod ha;
mod inventory;
mod mobility;
mod options;
mod power;
mod property;
mod quorum;
mod start;
mod storage;
mod vm;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher as _};
use std::sync::Arc;
use std::time::Duration;

use rand::{RngExt as _, SeedableRng as _, rngs::SmallRng};
use tokio::sync::Semaphore;
use tokio::time::Instant;

pub(crate) use access::privileges;
pub(crate) use accounts::{ADMINISTRATOR, Account, Accounts, Grant, Ticket};
pub(crate) use backup::PRELAUNCH;
pub(crate) use cpu::cpu_type;
pub(crate) use ha::{Choice, HaService, LOCK_LIFE};
pub(crate) use inventory::Sample;
pub(crate) use mobility::{LocalVolume, Reference};
pub(crate) use options::normalize_tags;
pub(crate) use property::{NIC_MODELS, Property, drives, family, format_size, is_drive, parse_size};
pub(crate) use storage::{NewDisk, Outage, Volume, storage_of};
pub(crate) use vm::{Config, Vm, smbios_uuid};

use crate::error::{ApiError, ApiResult};
use crate::guest::Signal;
use crate::tasks::Tasks;
use crate::{
    Actor, Change, Error, Firewall, Ha, HaGroup, HaRule, Host, PciMapping, Pool, Settings, Storage, Timings,
    Token, Version, Vnet, WebImage, World,
};

const WORKERS_PER_HOST: usize = 3;

pub(crate) struct HostState {
    pub spec: Host,
    /// From a range that is reserved for documentation. Nothing listens there.
    pub address: String,
    pub off_since: Option<Instant>,
    pub cut_off: Option<quorum::CutOff>,
    pub in_maintenance: bool,
    /// The VMIDs whose QEMU still runs here, although HA has given the VM to another host.
    pub strays: BTreeSet<u32>,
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
    /// No host has quorum, however many are on.
    pub quorum_withheld: bool,
    /// What `pvecm expected` has set, in place of the votes of the whole cluster.
    pub expected_votes: Option<usize>,
    pub qdevice: bool,
    pub ha: Option<Ha>,
    /// When the first HA resource was added, if the manager had never run before.
    pub ha_woken: Option<Instant>,
    pub ha_groups: BTreeMap<String, HaGroup>,
    pub ha_rules: Vec<HaRule>,
    pub firewall: Firewall,
    pub backup_jobs: BTreeMap<String, Settings>,
    pub live_migration_mappings: Vec<String>,
    /// Root can log in from each host to the others.
    pub ssh_works: bool,
    pub outages: Vec<Outage>,
    /// When each storage was added through the API. The inventory has no sample of it at first.
    pub storages_added: BTreeMap<String, Instant>,
    /// The hosts and contents of uploads that were refused, and stay in `/var/tmp`.
    pub spooled: Vec<(String, bytes::Bytes)>,
    pub vnets: BTreeMap<String, Vnet>,
    pub cpu_models: Vec<String>,
    pub web: BTreeMap<String, WebImage>,
    pub hosts: BTreeMap<String, HostState>,
    pub storages: BTreeMap<String, Storage>,
    pub pci_mappings: BTreeMap<String, PciMapping>,
    pub pools: BTreeMap<String, Pool>,
    pub tokens: BTreeMap<String, Token>,
    pub accounts: Accounts,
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
        let hosts = world.hosts.into_iter().enumerate().map(|(index, spec)| HostState {
            spec,
            address: format!("192.0.2.{}", 11 + index),
            off_since: None,
            cut_off: None,
            in_maintenance: false,
            strays: BTreeSet::new(),
            workers: Arc::new(Semaphore::new(WORKERS_PER_HOST)),
        });
        let storages = world.storages.into_iter().map(Storage::checked).collect::<Result<Vec<_>, _>>()?;
        let mut state = Self {
            version: world.version,
            timings: world.timings,
            quorum_withheld: false,
            expected_votes: None,
            qdevice: world.qdevice,
            ha: world.ha,
            ha_woken: None,
            ha_groups: by_name("ha_groups", world.ha_groups, |group| &group.name)?,
            ha_rules: Vec::new(),
            firewall: world.firewall,
            backup_jobs: world.backup_jobs,
            live_migration_mappings: world.live_migration_mappings,
            ssh_works: true,
            outages: Vec::new(),
            storages_added: BTreeMap::new(),
            spooled: Vec::new(),
            vnets: by_name("vnets", world.vnets, |vnet| &vnet.name)?,
            cpu_models: world.cpu_models,
            web: world.web,
            hosts: by_name("hosts", hosts, |host| &host.spec.name)?,
            storages: by_name("storages", storages, |storage| &storage.name)?,
            pci_mappings: by_name("pci_mappings", world.pci_mappings, |mapping| &mapping.id)?,
            pools: by_name("pools", world.pools, |pool| &pool.name)?,
            tokens: BTreeMap::new(),
            accounts: Accounts::new(world.version, world.users),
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
        state.derive_rights();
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

    /// As [`Self::host`], for a call that looks up the host's address.
    pub fn resolve(&self, name: &str) -> ApiResult<&HostState> {
        self.hosts.get(name).ok_or_else(|| {
            ApiError::failed(format!(
                "hostname lookup '{name}' failed - failed to get address info for: {name}: Name or service not known"
            ))
        })
    }

    pub fn host_mut(&mut self, name: &str) -> ApiResult<&mut HostState> {
        self.hosts.get_mut(name).ok_or_else(|| no_such_host(name))
    }

    /// The time as logs show it.
    pub fn local_time(&self) -> String {
        let now = jiff::Timestamp::from_second(self.unix_time()).unwrap_or_default();
        now.strftime("%Y-%m-%d %H:%M:%S").to_string()
    }

    pub fn new_uuid(&mut self) -> String {
        uuid::Builder::from_random_bytes(self.random.random()).into_uuid().to_string()
    }

    fn new_mac(&mut self) -> String {
        let [a, b, c]: [u8; 3] = self.random.random();
        format!("BC:24:11:{a:02X}:{b:02X}:{c:02X}")
    }
}

/// Has the form of Proxmox's digests, which are the SHA-1 of a config file.
pub(crate) fn digest_of(content: &impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    content.hash(&mut hasher);
    let hash = hasher.finish();
    format!("{hash:016x}{:016x}{:08x}", hash.reverse_bits(), (hash >> 16) as u32)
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
