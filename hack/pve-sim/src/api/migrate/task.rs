//! The `qmigrate` task: checks, local volumes, the guest's memory, and last the config.

use std::time::Duration;

use tokio::time::Instant;

use super::{Migration, volumes};
use crate::api::upload::ssh_options;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{State, Vm};
use crate::sim::pass;
use crate::tasks::Worker;

/// How far a migration got, which decides the words for its failure.
enum Failure {
    Checks(ApiError),
    Volumes(ApiError),
    Memory(ApiError),
}

fn say(worker: &Worker, text: impl AsRef<str>) {
    let now = worker.sim.state().local_time();
    text.as_ref().lines().for_each(|line| worker.log(format!("{now} {line}")));
}

pub(in crate::api) async fn run(
    worker: &Worker,
    host: &str,
    vmid: u32,
    migration: &Migration,
) -> ApiResult<()> {
    let (sim, began) = (&worker.sim, Instant::now());
    let _lock = worker.lock_config(host, vmid).await?;
    let vm = sim.state().load(host, vmid)?.clone();
    let result = match prepare(worker, &vm, migration) {
        Err(error) => Err(Failure::Checks(error)),
        Ok(()) => {
            sim.state()
                .edit(vmid, &worker.actor, |vm| _ = vm.config.insert("lock".into(), "migrate".into()))?;
            let result = transfer(worker, &vm, migration).await;
            sim.state().check_still(vmid, vm.incarnation)?;
            // Without quorum the config cannot be written, and keeps its lock.
            if result.is_ok() || sim.state().has_quorum(host) {
                sim.state().edit(vmid, &worker.actor, |vm| _ = vm.config.remove("lock"))?;
            }
            result
        }
    };
    let seconds = began.elapsed().as_secs();
    let duration = format!("(duration {:02}:{:02}:{:02})", seconds / 3600, seconds / 60 % 60, seconds % 60);
    let Err(failure) = result else {
        say(worker, format!("migration finished successfully {duration}"));
        return Ok(());
    };
    let (Failure::Checks(error) | Failure::Volumes(error) | Failure::Memory(error)) = &failure;
    error.output.iter().for_each(|line| say(worker, line));
    let why = error.text();
    match failure {
        Failure::Checks(_) => {}
        Failure::Volumes(_) => say(worker, format!("ERROR: {why}\naborting phase 1 - cleanup resources")),
        Failure::Memory(_) => {
            say(
                worker,
                format!("ERROR: online migrate failure - {why}\naborting phase 2 - cleanup resources"),
            );
            say(worker, format!("migrate_cancel\nERROR: migration finished with problems {duration}"));
            fail!("migration problems");
        }
    }
    say(worker, format!("ERROR: migration aborted {duration}: {why}"));
    fail!("migration aborted")
}

/// Whether the VM has mapped devices, all of which can go along.
fn check_devices(state: &State, vm: &Vm, target: &str) -> ApiResult<bool> {
    let devices = state.devices(vm);
    let unmapped = Vec::from_iter(devices.iter().filter(|it| it.mapping.is_none()).map(|it| it.key));
    if !unmapped.is_empty() {
        fail!("can't migrate VM which uses local devices: {}", unmapped.join(", "));
    }
    let missing = state.unmapped_on(vm, target);
    if !missing.is_empty() {
        fail!("can't migrate to '{target}': missing mapped devices {}", missing.join(", "));
    }
    let holding = devices.iter().filter(|it| vm.is_running() && !it.migrates_live);
    let holding =
        Vec::from_iter(holding.filter_map(|it| Some(format!("{}:{}", it.key, it.mapping.as_ref()?))));
    if !holding.is_empty() {
        fail!("can't live migrate running VM which uses following mapped devices: {}", holding.join(", "));
    }
    Ok(!devices.is_empty())
}

fn prepare(worker: &Worker, vm: &Vm, migration: &Migration) -> ApiResult<()> {
    let (sim, target) = (&worker.sim, &migration.target);
    vm.check_unlocked()?;
    if vm.is_running() && sim.version().major() == 9 && !migration.with_conntrack_state {
        say(
            worker,
            "conntrack state migration not supported or disabled, active connections might get dropped",
        );
    }
    let has_devices = check_devices(&sim.state(), vm, target)?;
    if has_devices {
        say(worker, "migrating VM which uses mapped local devices");
    }
    let state = sim.state();
    for name in vm.storages() {
        let is_shared = state.storage(&vm.host, &name)?.shared;
        state.storage(target, if is_shared { &name } else { migration.storage_for(&name) })?;
    }
    if let Some(refusal) = state.ssh_refusal(&vm.host, target) {
        let (options, address) = (ssh_options(target, "'"), &state.host(target)?.address);
        let command = format!("# /usr/bin/ssh -e none {options} root@{address} /bin/true");
        return Err(ApiError::failed("Can't connect to destination address using public key")
            .after([command, refusal]));
    }
    Ok(())
}

async fn transfer(worker: &Worker, vm: &Vm, migration: &Migration) -> Result<(), Failure> {
    let (sim, Migration { target, .. }, Vm { vmid, host, .. }) = (&worker.sim, migration, vm);
    let address = sim.state().host(target).map_err(Failure::Checks)?.address.clone();
    let mut log = vec![format!("starting migration of VM {vmid} to node '{target}' ({address})")];
    let scanned = volumes::scan(&sim.state(), vm, migration, &mut log);
    say(worker, log.join("\n"));
    scanned.map_err(|error| Failure::Volumes(error.prefixed("Problem found while scanning volumes - ")))?;

    let failure = if vm.is_running() { Failure::Memory } else { Failure::Volumes };
    let has_local_volumes = !sim.state().local_volumes(vm).is_empty();
    if vm.is_running() {
        start_on_target(worker, vm, migration).map_err(failure)?;
    } else if has_local_volumes {
        say(worker, "copying local disk images");
    }
    // A guest has written to about two fifths of its memory.
    let kib = if vm.is_running() { (vm.memory_mib() << 10) * 2 / 5 } else { 0 };
    let throttled = Duration::from_secs(migration.kib_per_second.map_or(0, |limit| kib / limit));
    let cleanup = sim.timings().migrate / 10;
    worker.work((sim.timings().migrate - cleanup).max(throttled)).await.map_err(failure)?;
    let moved = sim.change(|state| {
        state.check_still(*vmid, vm.incarnation)?;
        state.load(host, *vmid)?;
        if let Some(refusal) = state.ssh_refusal(host, target) {
            fail!("{refusal}");
        }
        state.check_writable(host, *vmid)?;
        volumes::hand_over(state, vm, migration, &worker.actor)
    });
    let moved = moved.map_err(failure)?;
    if vm.is_running() {
        say(worker, "average migration speed: 100.0 MiB/s - downtime 10 ms\nmigration status: completed");
    } else {
        moved.iter().for_each(|(old, new)| say(worker, format!("volume '{old}' is '{new}' on the target")));
    }
    // The VM shows on the target while it is still locked.
    pass(cleanup).await;
    Ok(())
}

/// Starts the QEMU that takes the guest's memory, which is where a missing bridge or storage shows.
fn start_on_target(worker: &Worker, vm: &Vm, migration: &Migration) -> ApiResult<()> {
    let (sim, target, vmid) = (&worker.sim, &migration.target, vm.vmid);
    say(worker, format!("starting VM {vmid} on remote node '{target}'"));
    let started = sim.change(|state| {
        let mut shared =
            vm.storages().into_iter().filter(|name| state.storage(target, name).is_ok_and(|it| it.shared));
        shared.try_for_each(|name| state.active_storage(target, &name).map(|_| ()))?;
        state.check_hardware(&Vm { host: target.clone(), ..vm.clone() })
    });
    if let Err(error) = started {
        let said =
            error.output.iter().cloned().chain([error.text()]).map(|line| format!("[{target}] {line}"));
        return Err(ApiError::failed("remote command failed with exit code 255").after(said));
    }
    sim.add_task(target, "qmstart", vmid);
    let socket = format!("unix:/run/qemu-server/{vmid}.migrate");
    let limit = migration
        .kib_per_second
        .map(|kib| format!("migration speed limit: {:.1} MiB/s\n", kib as f64 / 1024.0));
    let opening = format!(
        "start remote tunnel\nssh tunnel ver 1\nstarting online/live migration on {socket}\n\
         set migration capabilities\n{}migration downtime limit: 100 ms\nmigration cachesize: {}.0 MiB\n\
         set migration parameters\nstart migrate command to {socket}",
        limit.unwrap_or_default(),
        (vm.memory_mib() / 10).next_power_of_two()
    );
    say(worker, opening);
    Ok(())
}
