//! Migration between hosts. Its task tells why it failed only in its log.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::request::{Request, without_nulls};
use super::upload::ssh_options;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{Property, State, Vm, drives, storage_of};
use crate::tasks::Worker;

pub(super) struct Migration {
    pub target: String,
    pub with_local_disks: bool,
    pub kib_per_second: Option<u64>,
}

/// The drives whose volumes only the VM's host has.
fn local_drives<'a>(state: &'a State, vm: &'a Vm) -> impl Iterator<Item = (&'a str, Property)> {
    drives(&vm.config).filter(|(_, drive)| {
        drive.storage().and_then(|name| state.storages.get(name)).is_some_and(|it| !it.shared)
    })
}

pub(super) fn precondition(request: &Request, state: &mut State) -> ApiResult<Value> {
    state.check_quorum(request.host())?;
    let vm = state.load(request.host(), request.vmid())?;
    vm.check_unlocked()?;
    let disks = local_drives(state, vm).map(|(key, drive)| {
        json!({
            "volid": drive.head, "drivename": key, "size": state.volume(&vm.host, &drive.head).map_or(0, |it| it.size),
            "cdrom": u8::from(drive.is_cdrom()), "is_cloudinit": u8::from(drive.is_cloud_init()),
            "is_tpmstate": u8::from(key == "tpmstate0"), "is_attached": 1, "is_unused": 0, "is_vmstate": 0,
            "replicate": 1, "shared": 0,
        })
    });
    let obstacles = |host: &String| {
        let volids =
            drives(&vm.config).filter(|(_, drive)| drive.storage().is_some()).map(|(_, drive)| drive.head);
        let missing = Vec::from_iter(
            volids
                .map(|volid| storage_of(&volid).to_owned())
                .filter(|name| state.storage(host, name).is_err()),
        );
        if missing.is_empty() { json!({}) } else { json!({"unavailable_storages": missing}) }
    };
    let others = || state.hosts.keys().filter(|host| **host != vm.host);
    Ok(without_nulls(json!({
        "running": u8::from(vm.is_running()),
        "allowed_nodes": Vec::from_iter(others().filter(|host| obstacles(host) == json!({}))),
        "not_allowed_nodes": Value::from_iter(others().map(|host| (host, obstacles(host)))),
        "local_disks": Vec::from_iter(disks),
        "local_resources": [],
        "mapped-resources": [],
        "mapped-resource-info": {},
        "has-dbus-vmstate": (state.version.major() == 9).then_some(1),
    })))
}

/// Whether the VM is under HA.
fn check(request: &Request, state: &State) -> ApiResult<bool> {
    let target = request.text("target");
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
    for (_, drive) in drives(&vm.config) {
        drive.storage().map(|name| state.storage(target, name)).transpose()?;
    }
    Ok(vm.is_ha_managed())
}

pub(super) async fn migrate(request: Request) -> ApiResult<Value> {
    let is_ha_managed = check(&request, &request.sim.state())?;
    let migration = Migration {
        target: request.text("target").into(),
        with_local_disks: request.flag("with-local-disks"),
        kib_per_second: request.number("bwlimit").filter(|limit| *limit > 0),
    };
    let upid =
        request.fork(if is_ha_managed { "hamigrate" } else { "qmigrate" }, |request, worker| async move {
            let vmid = request.vmid();
            if !is_ha_managed {
                return run(&worker, request.host(), vmid, &migration).await;
            }
            worker.log(format!("Requesting HA migration for VM {vmid} to node {}", migration.target));
            if let Some(service) = worker.sim.state().ha_service(vmid) {
                service.target = Some(migration.target);
            }
            worker.sim.ask_ha_manager(vmid);
            Ok(())
        });
    Ok(upid.into())
}

fn say(worker: &Worker, text: impl AsRef<str>) {
    let now = worker.sim.state().local_time();
    worker.log(format!("{now} {}", text.as_ref()));
}

pub(super) async fn run(worker: &Worker, host: &str, vmid: u32, migration: &Migration) -> ApiResult<()> {
    let (sim, began) = (&worker.sim, Instant::now());
    let _lock = worker.lock_config(host, vmid).await?;
    let vm = sim.state().load(host, vmid)?.clone();
    vm.check_unlocked()?;
    sim.state().edit(vmid, &worker.actor, |vm| _ = vm.config.insert("lock".into(), "migrate".into()))?;
    let result = transfer(worker, &vm, migration).await;
    sim.state().check_still(vmid, vm.incarnation)?;
    sim.state().edit(vmid, &worker.actor, |vm| _ = vm.config.remove("lock"))?;
    let seconds = began.elapsed().as_secs();
    let duration = format!("(duration {:02}:{:02}:{:02})", seconds / 3600, seconds / 60 % 60, seconds % 60);
    if let Err(error) = result {
        say(worker, format!("ERROR: migration aborted {duration}: {}", error.text()));
        fail!("migration aborted");
    }
    say(worker, format!("migration finished successfully {duration}"));
    Ok(())
}

async fn transfer(worker: &Worker, vm: &Vm, migration: &Migration) -> ApiResult<()> {
    let (sim, Migration { target, .. }, Vm { vmid, host, .. }) = (&worker.sim, migration, vm);
    let address = sim.state().host(target)?.address.clone();
    let refusal = sim.state().ssh_refusal(host, target);
    if let Some(refusal) = refusal {
        say(worker, format!("# /usr/bin/ssh -e none {} root@{address} /bin/true", ssh_options(target, "'")));
        say(worker, refusal);
        fail!("Can't connect to destination address using public key");
    }
    if vm.is_running() && sim.version().major() == 9 {
        say(
            worker,
            "conntrack state migration not supported or disabled, active connections might get dropped",
        );
    }
    say(worker, format!("starting migration of VM {vmid} to node '{target}' ({address})"));
    check_local_drives(worker, vm, migration)?;
    if vm.is_running() {
        say(worker, format!("starting VM {vmid} on remote node '{target}'"));
        sim.add_task(target, "qmstart", *vmid);
        opening_of_live_migration(vm, migration).lines().for_each(|line| say(worker, line));
    }
    // A guest has written to about two fifths of its memory.
    let kib = if vm.is_running() { (vm.memory_mib() << 10) * 2 / 5 } else { 0 };
    let throttled = Duration::from_secs(migration.kib_per_second.map_or(0, |limit| kib / limit));
    worker.work(sim.timings().migrate.max(throttled)).await?;
    if vm.is_running() {
        say(worker, "average migration speed: 100.0 MiB/s - downtime 10 ms");
        say(worker, "migration status: completed");
    }
    sim.change(|state| {
        state.check_still(*vmid, vm.incarnation)?;
        state.check_writable(host, *vmid)?;
        state.move_local_volumes(*vmid, host, target)?;
        state.edit(*vmid, &worker.actor, |vm| vm.host = target.clone())
    })
}

fn opening_of_live_migration(vm: &Vm, migration: &Migration) -> String {
    let socket = format!("unix:/run/qemu-server/{}.migrate", vm.vmid);
    let limit = migration
        .kib_per_second
        .map(|kib| format!("migration speed limit: {:.1} MiB/s\n", kib as f64 / 1024.0));
    format!(
        "start remote tunnel\nssh tunnel ver 1\nstarting online/live migration on {socket}\n\
         set migration capabilities\n{}migration downtime limit: 100 ms\nmigration cachesize: {}.0 MiB\n\
         set migration parameters\nstart migrate command to {socket}",
        limit.unwrap_or_default(),
        (vm.memory_mib() / 10).next_power_of_two()
    )
}

fn check_local_drives(worker: &Worker, vm: &Vm, migration: &Migration) -> ApiResult<()> {
    let local = Vec::from_iter(local_drives(&worker.sim.state(), vm).map(|(_, drive)| drive));
    local.iter().for_each(|drive| say(worker, format!("found local disk '{}' (attached)", drive.head)));
    let mut is_blocked = false;
    for drive in local.iter().filter(|drive| !drive.is_cloud_init()) {
        let owner = worker.sim.state().volume(&vm.host, &drive.head).map(|volume| volume.owner);
        let why = match owner {
            _ if vm.is_running() && !migration.with_local_disks => {
                "can't live migrate attached local disks without with-local-disks option".into()
            }
            _ if drive.is_cdrom() => "local cdrom image".into(),
            Ok(Some(owner)) if owner != vm.vmid => format!("owned by other VM (owner = VM {owner})"),
            Ok(_) => continue,
            Err(error) => error.text(),
        };
        say(worker, format!("can't migrate local disk '{}': {why}", drive.head));
        is_blocked = true;
    }
    if is_blocked {
        let problem = "Problem found while scanning volumes - can't migrate VM - check log";
        say(worker, format!("ERROR: {problem}"));
        say(worker, "aborting phase 1 - cleanup resources");
        fail!("{problem}");
    }
    Ok(())
}
