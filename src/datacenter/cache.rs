//! Reads that many machines want at about the same time: the inventory, templates' configs and running tasks.
//! Each cache's lock is held across the read that fills it, so that many askers make one call.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::sync::Mutex;

use super::{Datacenter, Snapshot, Vm};
use crate::{
    proxmox::{Client, Error, ErrorKind, Host, Result, Upid, VmRef},
    time::is_within,
};

/// How often the inventory is read. With the inventory's own lag, that shows drift within 30 s.
pub const INVENTORY_PERIOD: Duration = Duration::from_secs(12);
/// How long a failed inventory read is cached, so that an outage costs one call, not one per machine.
const FAILURE_TTL: Duration = Duration::from_secs(3);
const TASKS_TTL: Duration = Duration::from_millis(600);
const CONFIG_TTL: Duration = Duration::from_secs(60);
/// How old the read of a template may be when it is cloned. Destroying it and giving its VMID to a VM takes longer.
const SOURCE_TTL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Caches {
    inventory: Mutex<InventoryCache>,
    configs: Mutex<HashMap<VmRef, (Timestamp, Vm)>>,
    running_tasks: parking_lot::Mutex<HashMap<Host, Arc<Mutex<RunningTasks>>>>,
}

#[derive(Default)]
struct InventoryCache {
    last: Option<Arc<Snapshot>>,
    failure: Option<(Timestamp, Error)>,
}

#[derive(Default)]
struct RunningTasks {
    read_at: Timestamp,
    tasks: Vec<Upid>,
}

impl Datacenter {
    /// Whether the task's host lists it as running. One such list serves all who ask at about the same time.
    pub(crate) async fn lists_as_running(&self, task: &Upid) -> bool {
        let cache = self.caches.running_tasks.lock().entry(task.host()).or_default().clone();
        let (mut cache, now) = (cache.lock().await, self.environment.now());
        if !is_within(cache.read_at, now, TASKS_TTL) {
            // Without the list each task is asked for by itself, and any error is met there.
            let tasks = self.client.running_tasks(&task.host()).await.unwrap_or_default();
            *cache = RunningTasks { read_at: self.environment.now(), tasks };
        }
        cache.tasks.contains(task)
    }

    /// The inventory, read at most once in each [`INVENTORY_PERIOD`].
    pub async fn inventory(&self) -> Result<Arc<Snapshot>> {
        self.inventory_within(INVENTORY_PERIOD).await
    }

    /// An inventory younger than `age`. Reading a new one wakes the machines that it disagrees with.
    pub(crate) async fn inventory_within(&self, age: Duration) -> Result<Arc<Snapshot>> {
        let asked_at = self.environment.now();
        let mut cache = self.caches.inventory.lock().await;
        let now = self.environment.now();
        // Age counts from the asking. Otherwise all who wait for a slow read would each make their own after it.
        let is_young =
            |taken_at| (asked_at < taken_at && taken_at <= now) || is_within(taken_at, asked_at, age);
        if let Some(snapshot) = cache.last.as_ref().filter(|snapshot| is_young(snapshot.taken_at)) {
            return Ok(snapshot.clone());
        }
        if let Some((_, error)) = cache.failure.as_ref().filter(|(at, _)| is_within(*at, now, FAILURE_TTL)) {
            return Err(error.clone());
        }
        let read = self.client.inventory().await;
        cache.failure = read.as_ref().err().map(|error| (self.environment.now(), error.clone()));
        let snapshot = Arc::new(Snapshot::new(read?, now));
        cache.last = Some(snapshot.clone());
        self.wake_drifted(&snapshot);
        Ok(snapshot)
    }

    /// The configs of `vms`, up to a minute old, without those that are gone or out of reach.
    pub async fn configs(&self, vms: &[VmRef]) -> Result<Vec<Vm>> {
        let mut cache = self.caches.configs.lock().await;
        let now = self.environment.now();
        cache.retain(|_, (at, _)| is_within(*at, now, CONFIG_TTL));
        for at in vms {
            if !cache.contains_key(at)
                && let Some(vm) = Vm::read(&self.client, at).await?
            {
                cache.insert(at.clone(), (now, vm));
            }
        }
        Ok(vms.iter().filter_map(|at| Some(cache.get(at)?.1.clone())).collect())
    }

    /// The live config of a template, which also corrects the cache. A read serves for [`SOURCE_TTL`].
    pub(crate) async fn reread(&self, at: &VmRef) -> Result<Option<Vm>> {
        let now = self.environment.now();
        let cached = self.caches.configs.lock().await.get(at).cloned();
        if let Some((_, vm)) = cached.filter(|(read_at, _)| is_within(*read_at, now, SOURCE_TTL)) {
            return Ok(Some(vm));
        }
        let vm = Vm::read(&self.client, at).await?;
        let mut cache = self.caches.configs.lock().await;
        match &vm {
            Some(vm) => cache.insert(at.clone(), (now, vm.clone())),
            None => cache.remove(at),
        };
        Ok(vm)
    }
}

impl Vm {
    /// The VM at `at`, or `None` if it is not there or its host is out of reach.
    pub(crate) async fn read(client: &Client, at: &VmRef) -> Result<Option<Self>> {
        match client.config(at).await {
            Ok(config) => Ok(Some(Self { at: at.clone(), config })),
            Err(error) if matches!(error.kind, ErrorKind::NotOnHost | ErrorKind::HostUnreachable) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
