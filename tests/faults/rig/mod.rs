//! The real controllers between a Kubernetes in memory and pve-sim, on tokio's paused clock.
//!
//! A run depends on nothing but the world's seed. While it goes on, the [`referee`] checks what must
//! always hold; [`Rig::settle`] and [`Rig::finish`] check what must hold in the end.

mod api;
mod balancer;
mod capi;
mod clock;
mod dhcp;
mod innocence;
mod ipam;
mod json;
mod manager;
mod person;
mod pools;
mod referee;
mod rest;
mod store;
mod trial;
mod view;
mod wire;

use std::{
    collections::BTreeMap,
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize},
    },
    time::Duration,
};

use capve::{
    api::{PveCluster, PveMachine, RECORD_ANNOTATION},
    capi::{Cluster, Machine},
};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use parking_lot::{Mutex, MutexGuard};
use pve_sim::{Boot, Script, Sim, Storage, StorageKind, TOKEN_ID, TOKEN_SECRET, Timings, Version, World};
use rand::{SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout_at},
};

pub use self::{
    api::Event,
    capi::JOIN_TOKEN,
    clock::{mins, secs},
    ipam::from_pool,
    json::{Meta, merged},
    store::Key,
    trial::trial,
    wire::{Mishap, Sent, Side},
};
use self::{
    capi::{Core, Set},
    clock::Clock,
    manager::Manager,
    referee::Referee,
    store::{Kube, qualified},
    wire::{Interceptor, Staleness},
};

/// Three hosts, on which everything takes long enough to be interrupted and no longer.
pub fn world() -> World {
    let (short, long) = (Duration::from_millis(200), secs(2));
    let timings = Timings {
        clone: long,
        create: long,
        move_disk: long,
        download: long,
        start: short,
        stop: short,
        shutdown: short,
        destroy: short,
        resize: short,
        upload: short,
        linked_clone: short,
        storage_lock: short / 10,
        ..Timings::realistic()
    };
    World { timings, ..World::homelab(Version::V9) }
}

/// As [`world`], with Ceph and no CephFS: the shared storage takes disks alone.
pub fn ceph_world() -> World {
    let mut world = world();
    world.storages[2] =
        Storage { size_gib: 4096, ..Storage::shared("shared", StorageKind::Rbd, &["images"]) };
    world
}

/// The spec of a machine that is cloned.
pub fn template() -> Value {
    json!({"source": {"template": {"name": "k8s-template"}}})
}

/// The spec of a machine that is made from a download.
pub fn image() -> Value {
    json!({"source": {"image": {"url": "https://images.example.com/k8s.qcow2"}}})
}

#[derive(Clone)]
pub struct Rig(Arc<Parts>);

pub struct Parts {
    pub sim: Sim,
    pub kube: Kube,
    clock: Clock,
    entropy: Mutex<StdRng>,
    manager: Mutex<Option<Manager>>,
    core: Mutex<Core>,
    node_joined: Notify,
    /// By incarnation.
    balancers: Mutex<BTreeMap<u64, balancer::Loaded>>,
    leases: dhcp::Leases,
    interceptors: Mutex<Vec<Interceptor>>,
    staleness: Mutex<Staleness>,
    referee: Mutex<Referee>,
    /// Every pass and every request under way holds a clone.
    activity: Arc<()>,
    /// Every fault that is yet to end holds a clone.
    faults: Arc<()>,
    /// Told of whatever may make a test's condition come true.
    progress: Notify,
    /// A failure is for the caller to report.
    is_trial: AtomicBool,
    writes: AtomicUsize,
    events: Mutex<Vec<Event>>,
    timeline: Mutex<Vec<(Duration, String)>>,
}

impl Deref for Rig {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.0
    }
}

/// Setting the scene. A name is `name`, in the namespace `default`, or `namespace/name`.
impl Rig {
    pub fn new(world: World) -> Self {
        let clock = Clock::start();
        let rig = Self(Arc::new(Parts {
            entropy: Mutex::new(StdRng::seed_from_u64(world.seed)),
            sim: Sim::new(world).expect("the world is valid"),
            kube: Kube::new(clock),
            clock,
            manager: Mutex::default(),
            core: Mutex::default(),
            node_joined: Notify::new(),
            balancers: Mutex::default(),
            leases: Arc::default(),
            interceptors: Mutex::default(),
            staleness: Mutex::default(),
            referee: Mutex::default(),
            activity: Arc::default(),
            faults: Arc::default(),
            progress: Notify::new(),
            is_trial: AtomicBool::default(),
            writes: AtomicUsize::default(),
            events: Mutex::default(),
            timeline: Mutex::default(),
        }));
        rig.set_guests(|_| Script::default());
        let (watcher, mut revisions) = (rig.clone(), rig.kube.watch());
        tokio::spawn(async move {
            let mut records = std::env::var_os("SEED").map(|_| BTreeMap::new());
            while let Some(revision) = revisions.recv().await {
                records.iter_mut().for_each(|records| watcher.note_record(records, &revision));
                watcher.referee.lock().see_kubernetes(&watcher.sim, &watcher.kube, &revision);
                watcher.see_condemnation(&revision);
                watcher.progress.notify_waiters();
            }
        });
        tokio::spawn(capi::run(rig.clone()));
        rig.start();
        rig
    }

    /// What each VM does when it boots. One that joins gives its Machine a Node.
    pub fn set_guests(&self, script: impl Fn(&Boot) -> Script + Send + Sync + 'static) {
        let (parts, leases) = (Arc::downgrade(&self.0), self.leases.clone());
        self.sim.set_guests(move |boot| {
            let parts = parts.clone();
            if balancer::is_balancer(boot) {
                parts.upgrade().inspect(|parts| balancer::check_address(parts, boot));
                return balancer::equip(script(boot), boot, parts).guest();
            }
            let script = script(boot).on_joined(move |joined| {
                let Some(parts) = parts.upgrade() else { return };
                let provider_id = format!("proxmox://{}", joined.uuid);
                parts.core.lock().nodes.insert(provider_id, Instant::now());
                parts.node_joined.notify_one();
            });
            Arc::new(dhcp::Leased(script.guest(), leases.clone()))
        });
    }

    /// A PveCluster with its Cluster, a MachineHealthCheck and the credentials Secret `pve`.
    pub fn add_cluster(&self, name: &str, spec: Value) {
        let id = qualified(name);
        let secret = format!("{}/pve", id.split('/').next().unwrap_or_default());
        if !self.kube.exists::<Secret>(&secret) {
            let [url, token, key] =
                ["https://pve.test", TOKEN_ID, TOKEN_SECRET].map(|text| ByteString(text.into()));
            self.kube.create::<Secret>(&secret, json!({"data": {"url": url, "token": token, "secret": key}}));
        }
        let mut defaults = json!({"credentialsRef": {"name": "pve"}});
        if spec["controlPlaneEndpointFromPool"].is_null() {
            defaults["controlPlaneEndpoint"] = json!({"host": "192.0.2.10", "port": 6443});
        }
        capi::create_cluster(&self.kube, &id, merged(defaults, &spec));
    }

    /// Gives the Secret `pve` the URLs of these hosts.
    pub fn use_urls_of(&self, hosts: &[&str]) {
        let urls: Vec<_> = hosts.iter().map(|host| format!("https://{host}.hosts.test")).collect();
        self.kube.patch::<Secret>("pve", json!({"data": {"url": ByteString(urls.join(",").into())}}));
    }

    /// A copy of a PveMachine as search and replace makes it, with `edit` applied to its record.
    pub fn copy_machine(&self, name: &str, copy: &str, edit: impl FnOnce(&mut Value)) -> Option<()> {
        let original = self.kube.json::<PveMachine>(name)?;
        let mut record: Value = serde_json::from_str(original.annotation(RECORD_ANNOTATION)?).ok()?;
        record["owner"] = qualified(copy).into();
        edit(&mut record);
        let mut metadata =
            json!({"annotations": original["metadata"]["annotations"], "finalizers": original.finalizers()});
        metadata["annotations"][RECORD_ANNOTATION] = record.to_string().into();
        self.kube.create::<PveMachine>(copy, json!({"metadata": metadata, "spec": original["spec"]}));
        Some(())
    }

    /// A worker. When its Machine is deleted, `name-r1` takes its place, and so on.
    pub fn add_machine(&self, cluster: &str, name: &str, spec: Value) {
        self.add_set(cluster, name, spec, false);
    }

    pub fn add_control_plane(&self, cluster: &str, name: &str, spec: Value) {
        self.add_set(cluster, name, spec, true);
    }

    fn add_set(&self, cluster: &str, name: &str, spec: Value, is_control_plane: bool) {
        let spec = if spec["source"].is_null() { merged(template(), &spec) } else { spec };
        let mut core = self.core.lock();
        core.sets
            .insert(qualified(name), Set { cluster: qualified(cluster), spec, is_control_plane, made: 0 });
        core.fill_sets(&self.kube);
    }

    /// Deletes the machine that was added as `name`, or the one that has taken its place, for good.
    pub fn delete_machine(&self, name: &str) {
        if let Some(set) = self.core.lock().sets.remove(&qualified(name)) {
            self.note(format!("{name} is deleted"));
            self.kube.delete::<Machine>(&Set::machine(name, set.made));
        }
    }

    /// As `kubectl delete --cascade=foreground`, which deletes what an object owns while that object is still there.
    pub fn delete_in_foreground(&self, machine: &str) {
        let Some(owner) = self.kube.json::<PveMachine>(machine) else { return };
        self.kube.delete::<PveMachine>(machine);
        for (key, object) in self.kube.everything() {
            if object.owners().iter().any(|it| it["uid"] == owner["metadata"]["uid"]) {
                self.kube.remove(&key, &Value::Null).expect("it exists");
            }
        }
    }

    /// Sets the maintenance list of the cluster `c` to one host, or with `None` clears it.
    pub fn set_maintenance(&self, host: Option<&str>, drain: bool) {
        let list = host.map(|host| [json!({"host": host, "drain": drain})]);
        if self.kube.exists::<PveCluster>("c") {
            self.kube.patch::<PveCluster>("c", json!({"spec": {"maintenance": list}}));
        }
    }

    pub fn delete_cluster(&self, name: &str) {
        self.note(format!("the cluster {name} is deleted"));
        self.kube.delete::<Cluster>(name);
    }
}

/// Faults of the manager and of Kubernetes. Proxmox's own are the simulator's.
impl Rig {
    pub fn crash(&self) {
        self.manager.lock().take();
    }

    /// Starts the manager, unless it is running.
    pub fn start(&self) {
        self.manager.lock().get_or_insert_with(|| Manager::start(self));
    }

    pub fn restart(&self) {
        self.crash();
        self.start();
    }

    pub fn crash_for(&self, time: Duration) {
        self.crash();
        self.mend_after(time, Rig::start);
    }

    /// Ends a fault after `time`. Until then the rig is not at rest.
    pub fn mend_after(&self, time: Duration, mend: impl FnOnce(&Rig) + Send + 'static) {
        let (rig, fault) = (self.clone(), self.faults.clone());
        tokio::spawn(async move {
            sleep(time).await;
            mend(&rig);
            drop(fault);
        });
    }

    /// Drops every status and all that the manager has in memory, as a move or a restore does.
    pub fn lose_status(&self) {
        self.crash();
        for (key, _) in self.kube.everything() {
            self.kube.update(&key, |object| drop(api::take_status(object))).expect("it exists");
        }
        self.start();
    }

    pub fn forget_nodes(&self) {
        self.core.lock().nodes.clear();
    }

    pub fn set_cache_lag(&self, lag: Duration) {
        self.staleness.lock().lag = lag;
    }

    /// `decide` sees each of the manager's requests that no earlier one has picked.
    pub fn intercept(&self, decide: impl FnMut(&Sent) -> Option<Mishap> + Send + 'static) {
        self.interceptors.lock().push(Box::new(decide));
    }

    pub fn stop_intercepting(&self) {
        self.interceptors.lock().clear();
    }
}

/// Letting time pass. Each of these panics as soon as an invariant is broken.
impl Rig {
    pub async fn run_until(&self, limit: Duration, condition: impl FnMut(&Rig) -> bool) {
        if !self.try_run_until(limit, condition).await {
            self.fail(&format!("the condition did not come true in {limit:?}"));
        }
    }

    pub async fn run_for(&self, time: Duration) {
        self.try_run_until(time, |_| false).await;
    }

    pub async fn try_run_until(&self, limit: Duration, mut condition: impl FnMut(&Rig) -> bool) -> bool {
        let deadline = Instant::now() + limit;
        loop {
            let violation = self.up_to_date_referee().violations.first().cloned();
            match violation {
                Some(violation) => self.fail(&violation),
                None if condition(self) => return true,
                None if Instant::now() >= deadline => return false,
                None => {
                    drop(timeout_at(deadline.min(Instant::now() + secs(1)), self.progress.notified()).await)
                }
            }
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.clock.elapsed()
    }

    /// No pass is under way, and no request of the manager's has yet to arrive.
    pub fn is_idle(&self) -> bool {
        Arc::strong_count(&self.activity) == 1
    }

    pub fn resync(&self) {
        self.manager.lock().iter().for_each(Manager::resync);
    }

    fn up_to_date_referee(&self) -> MutexGuard<'_, Referee> {
        let mut referee = self.referee.lock();
        referee.see_proxmox(&self.sim);
        referee
    }
}
