//! Migration between hosts: the request. Its task tells why it failed only in its log.

mod precondition;
mod task;
mod volumes;

use std::collections::BTreeMap;

use serde_json::Value;

pub(super) use self::precondition::precondition;
pub(super) use self::task::run;
use super::ha;
use super::request::Request;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{State, Vm};
use crate::tasks::{Launch, Worker};
use crate::{Error, Sim};

#[derive(Default)]
pub(super) struct Migration {
    target: String,
    with_local_disks: bool,
    with_conntrack_state: bool,
    kib_per_second: Option<u64>,
    /// The storage on the target for each on the source. The empty name stands for all that are not named.
    storages: BTreeMap<String, String>,
}

impl Migration {
    /// A migration that takes the local disks along, as HA makes them.
    pub fn with_disks_to(target: &str) -> Self {
        Self { target: target.into(), with_local_disks: true, ..Self::default() }
    }

    fn asked_for(request: &Request) -> Self {
        let pairs = request.list("targetstorage").filter(|entry| *entry != "1");
        let pairs = pairs.map(|entry| entry.split_once(':').unwrap_or(("", entry)));
        Self {
            target: request.text("target").into(),
            with_local_disks: request.flag("with-local-disks"),
            with_conntrack_state: request.flag("with-conntrack-state"),
            kib_per_second: request.number("bwlimit").filter(|limit| *limit > 0),
            storages: pairs.map(|(from, to)| (from.into(), to.into())).collect(),
        }
    }

    fn storage_for<'a>(&'a self, storage: &'a str) -> &'a str {
        self.storages.get(storage).or(self.storages.get("")).map_or(storage, String::as_str)
    }
}

fn check_storages(state: &State, vm: &Vm, target: &str) -> ApiResult<()> {
    vm.storages().iter().try_for_each(|name| state.storage(target, name).map(|_| ()))
}

/// Whether the VM is under HA.
fn check(request: &Request, state: &State, migration: &Migration) -> ApiResult<bool> {
    let target = &migration.target;
    if target == request.host() {
        return Err(ApiError::parameter("target", "target is local node."));
    }
    state.check_quorum(request.host())?;
    state.host(target)?;
    if let Some(name) =
        ["force", "migration_type", "migration_network"].iter().find(|name| request.get(name).is_some())
    {
        return Err(ApiError::parameter(name, "Only root may use this option."));
    }
    let vm = state.load(request.host(), request.vmid())?;
    vm.check_unlocked()?;
    if vm.is_running() && !request.flag("online") {
        fail!("can't migrate running VM without --online");
    }
    if migration.storages.is_empty() {
        check_storages(state, vm, target)?;
    }
    let caller = state.caller(&request.token);
    for storage in migration.storages.values() {
        caller.need_on_vm(vm.vmid, None, &["VM.Config.Disk"])?;
        let takes_disks = state.storage(target, storage)?.takes("images");
        caller.need_space(storage)?;
        if !takes_disks {
            fail!("storage '{storage}' does not support vm images");
        }
    }
    Ok(vm.is_ha_managed())
}

fn task_kind(is_ha_managed: bool) -> &'static str {
    if is_ha_managed { "hamigrate" } else { "qmigrate" }
}

/// Under HA the task only queues a request, and all options are dropped.
async fn run_or_queue(
    worker: Worker,
    vm: (String, u32),
    migration: Migration,
    is_ha_managed: bool,
) -> ApiResult<()> {
    let (host, vmid) = vm;
    if is_ha_managed {
        ha::migrate_by_command(&worker, vmid, &migration.target).await
    } else {
        run(&worker, &host, vmid, &migration).await
    }
}

pub(super) async fn migrate(request: Request) -> ApiResult<Value> {
    let migration = Migration::asked_for(&request);
    let is_ha_managed = check(&request, &request.sim.state(), &migration)?;
    let upid = request.fork(task_kind(is_ha_managed), |request, worker| {
        run_or_queue(worker, (request.host().into(), request.vmid()), migration, is_ha_managed)
    });
    Ok(upid.into())
}

impl Sim {
    /// A person migrates a VM with its local disks, live if it runs. Returns the UPID of the task, which takes
    /// time and the lock, goes through HA if that manages the VM, and can fail like any migration.
    pub fn start_migration(&self, vmid: u32, target: &str) -> Result<String, Error> {
        let state = self.state();
        let vm = state.vm(vmid)?.clone();
        if vm.host == target || !state.host(&vm.host)?.is_on() {
            return Err(Error::Invalid(format!("cannot migrate VM {vmid} from '{}' to '{target}'", vm.host)));
        }
        state.check_quorum(&vm.host)?;
        state.host(target)?;
        vm.check_unlocked()?;
        check_storages(&state, &vm, target)?;
        drop(state);
        let (is_ha_managed, migration) = (vm.is_ha_managed(), Migration::with_disks_to(target));
        let launch = Launch::as_root(&vm.host, task_kind(is_ha_managed), vmid);
        Ok(self.fork(launch, |worker| run_or_queue(worker, (vm.host, vmid), migration, is_ha_managed)))
    }
}
