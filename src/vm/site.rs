//! A Proxmox cluster as its machines share it: one client, one inventory, one ledger.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;

use super::{Record, Snapshot, ledger::Ledger, ownership::Vm, time::between};
use crate::proxmox::{Client, Credentials, ErrorKind, Host, Limits, Result, Upid, VmRef};

/// How often the inventory is read. With its own lag, that shows drift within 30 s.
pub const INVENTORY_PERIOD: Duration = Duration::from_secs(12);
/// How long a failed read of it is believed, so that a thousand machines do not each find out.
const FAILURE_TTL: Duration = Duration::from_secs(3);
const WAKE_GAP: Duration = Duration::from_secs(3);
const TASKS_TTL: Duration = Duration::from_millis(600);
const CONFIG_TTL: Duration = Duration::from_secs(60);
/// Credentials that nobody has used for this long were rotated away.
const SITE_TTL: Duration = Duration::from_secs(10 * 60);

pub type Connector = Box<dyn Fn(Credentials) -> Result<Client> + Send + Sync>;
/// Asks for a pass over the machine `namespace/name`.
pub type Waker = Box<dyn Fn(&str) + Send + Sync>;

/// The outside world, which tests replace.
pub struct Environment {
    pub clock: Box<dyn Fn() -> Timestamp + Send + Sync>,
    pub entropy: Box<dyn Fn() -> u64 + Send + Sync>,
    pub connect: Connector,
    pub wake: Waker,
    pub calls_per_host: usize,
    pub creates_per_host: usize,
}

impl Environment {
    pub fn now(&self) -> Timestamp {
        (self.clock)()
    }
}

pub struct Sites {
    pub environment: Arc<Environment>,
    by_credentials: Mutex<HashMap<[u8; 32], Opened>>,
    by_urls: Mutex<HashMap<String, Shared>>,
}

struct Opened {
    site: Arc<Site>,
    used_at: Timestamp,
}

/// What belongs to the Proxmox cluster, whichever token is used.
#[derive(Clone)]
struct Shared {
    limits: Arc<Limits>,
    ledger: Arc<Mutex<Ledger>>,
}

impl Sites {
    pub fn new(environment: Environment) -> Self {
        Self {
            environment: Arc::new(environment),
            by_credentials: Mutex::default(),
            by_urls: Mutex::default(),
        }
    }

    pub fn open(&self, credentials: Credentials) -> Result<Arc<Site>> {
        let (now, digest) = (self.environment.now(), credentials.digest());
        let mut sites = self.by_credentials.lock();
        if let Some(Opened { site, used_at }) = sites.get_mut(&digest) {
            *used_at = now;
            return Ok(site.clone());
        }
        sites.retain(|_, opened| between(opened.used_at, now) < SITE_TTL);
        let new = || Shared {
            limits: Arc::new(Limits::new(self.environment.calls_per_host)),
            ledger: Arc::default(),
        };
        let Shared { limits, ledger } =
            self.by_urls.lock().entry(credentials.url_list().join(",")).or_insert_with(new).clone();
        let site = Arc::new(Site {
            client: (self.environment.connect)(credentials)?.with_limits(limits),
            environment: self.environment.clone(),
            ledger,
            inventory: Default::default(),
            configs: Default::default(),
            running_tasks: Mutex::default(),
            users: Mutex::default(),
        });
        sites.insert(digest, Opened { site: site.clone(), used_at: now });
        Ok(site)
    }

    /// Lets others have the turn of a machine that is paused or in trouble.
    pub fn stand_aside(&self, owner: &str) {
        for shared in self.by_urls.lock().values() {
            let mut ledger = shared.ledger.lock();
            if ledger.stand_aside(owner) {
                ledger.call_next().iter().for_each(|next| (self.environment.wake)(next));
            }
        }
    }

    /// Drops the claim of a machine whose object is gone.
    pub fn forget(&self, owner: &str) {
        self.by_urls.lock().values().for_each(|shared| shared.ledger.lock().forget(owner));
    }
}

pub struct Site {
    pub client: Client,
    pub ledger: Arc<Mutex<Ledger>>,
    pub(super) environment: Arc<Environment>,
    users: Mutex<Users>,
    // These are held across the read that fills them, so that many askers make one call.
    inventory: tokio::sync::Mutex<InventoryCache>,
    configs: tokio::sync::Mutex<HashMap<VmRef, (Timestamp, Vm)>>,
    running_tasks: Mutex<HashMap<Host, Arc<tokio::sync::Mutex<RunningTasks>>>>,
}

/// Who uses these credentials. Another token may not see their VMs, so it is this inventory that they go by.
#[derive(Default)]
struct Users {
    /// The Clusters whose machines have been entered from a cache.
    clusters: BTreeSet<String>,
    machines: BTreeSet<String>,
}

#[derive(Default)]
struct InventoryCache {
    last: Option<Arc<Snapshot>>,
    woke_at: Timestamp,
    failure: Option<(Timestamp, crate::proxmox::Error)>,
}

#[derive(Default)]
struct RunningTasks {
    read_at: Timestamp,
    tasks: Vec<Upid>,
}

impl Site {
    /// Enters a Cluster's machines, once: after a restart or new credentials, they may not have had a pass yet.
    pub fn survey(&self, cluster: String, records: impl FnOnce() -> Vec<Record>) {
        let mut users = self.users.lock();
        if users.clusters.insert(cluster) {
            for record in records() {
                self.ledger.lock().enter_if_unknown(&record);
                users.machines.insert(record.owner);
            }
        }
    }

    /// Has the machine woken whenever the inventory disagrees with its claim.
    pub(super) fn watch(&self, owner: &str) {
        self.users.lock().machines.insert(owner.to_owned());
    }

    /// Whether the task's host lists it as running. One such list serves all who ask at about the same time.
    pub(super) async fn lists_as_running(&self, task: &Upid) -> bool {
        let cache = self.running_tasks.lock().entry(task.host()).or_default().clone();
        let (mut cache, now) = (cache.lock().await, self.environment.now());
        if !is_within(cache.read_at, now, TASKS_TTL) {
            // Without the list each task is asked for by itself, and any error is met there.
            let tasks = self.client.running_tasks(&task.host()).await.unwrap_or_default();
            *cache = RunningTasks { read_at: self.environment.now(), tasks };
        }
        cache.tasks.contains(task)
    }

    pub async fn inventory(&self) -> Result<Arc<Snapshot>> {
        self.inventory_within(INVENTORY_PERIOD).await
    }

    /// An inventory younger than `age`. Reading a new one wakes the machines that it disagrees with.
    pub(super) async fn inventory_within(&self, age: Duration) -> Result<Arc<Snapshot>> {
        let mut cache = self.inventory.lock().await;
        let now = self.environment.now();
        if let Some(snapshot) = cache.last.as_ref().filter(|snapshot| is_within(snapshot.taken_at, now, age))
        {
            return Ok(snapshot.clone());
        }
        if let Some((_, error)) = cache.failure.as_ref().filter(|(at, _)| is_within(*at, now, FAILURE_TTL)) {
            return Err(error.clone());
        }
        let read = self.client.inventory().await;
        cache.failure = read.as_ref().err().map(|error| (self.environment.now(), error.clone()));
        let snapshot = Arc::new(Snapshot { inventory: read?, taken_at: now });
        cache.last = Some(snapshot.clone());
        // A machine that is woken may read the inventory again, and must not wake itself by that.
        if !is_within(cache.woke_at, now, WAKE_GAP) {
            cache.woke_at = now;
            self.wake_drifted(&snapshot);
        }
        Ok(snapshot)
    }

    fn wake_drifted(&self, snapshot: &Snapshot) {
        let (mut users, ledger) = (self.users.lock(), self.ledger.lock());
        users.machines.retain(|owner| {
            let Some(claim) = ledger.claim_of(owner) else { return false };
            if claim
                .seen
                .as_ref()
                .is_some_and(|(seen, proved_at)| !snapshot.agrees(&claim.at, seen, *proved_at))
            {
                (self.environment.wake)(owner);
            }
            true
        });
    }

    /// The configs of `vms`, up to a minute old, without those that are gone or out of reach.
    pub async fn configs(&self, vms: &[VmRef]) -> Result<Vec<Vm>> {
        let mut cache = self.configs.lock().await;
        let now = self.environment.now();
        cache.retain(|_, (at, _)| is_within(*at, now, CONFIG_TTL));
        for at in vms {
            if !cache.contains_key(at)
                && let Some(vm) = self.read(at).await?
            {
                cache.insert(at.clone(), (now, vm));
            }
        }
        Ok(vms.iter().filter_map(|at| Some(cache.get(at)?.1.clone())).collect())
    }

    /// The live config of a template, which also corrects the cache.
    pub(super) async fn reread(&self, at: &VmRef) -> Result<Option<Vm>> {
        let vm = self.read(at).await?;
        let mut cache = self.configs.lock().await;
        match &vm {
            Some(vm) => cache.insert(at.clone(), (self.environment.now(), vm.clone())),
            None => cache.remove(at),
        };
        Ok(vm)
    }

    async fn read(&self, at: &VmRef) -> Result<Option<Vm>> {
        match self.client.config(at).await {
            Ok(config) => Ok(Some(Vm { at: at.clone(), config })),
            Err(error) if matches!(error.kind, ErrorKind::NotOnHost | ErrorKind::HostUnreachable) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// A clock that was set back must not make a cache immortal.
fn is_within(at: Timestamp, now: Timestamp, age: Duration) -> bool {
    at <= now && between(at, now) < age
}
