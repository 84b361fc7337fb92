//! Reading and changing a VM's config.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{Value, json};

use super::request::{Request, await_briefly, without_nulls};
use super::{disks, vm_options};
use crate::Version;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{Config, Property, State, drives, family, is_drive, normalize_tags};
use crate::sim::pass;
use crate::tasks::Worker;

/// Integers and booleans are numbers; all else, `memory` included, is text.
fn typed(key: &str, value: &str) -> Value {
    let is_numeric =
        || vm_options::find(key).is_some_and(|option| matches!(option.kind, "integer" | "boolean"));
    match value.parse::<i64>() {
        Ok(number) if is_numeric() => number.into(),
        _ if key == "cipassword" => "**********".into(),
        _ => value.into(),
    }
}

pub(super) fn read(request: &Request, state: &mut State) -> ApiResult<Value> {
    let vm = state.load(request.host(), request.vmid())?;
    let config = match request.get("snapshot") {
        Some(name) => vm.snapshot(name)?.clone(),
        None if request.flag("current") => vm.config.clone(),
        None => vm.effective_config(),
    };
    let fields = config.iter().map(|(key, value)| (key.as_str(), typed(key, value)));
    Ok(fields.chain([("digest", vm.digest().into())]).collect())
}

pub(super) fn pending(request: &Request, state: &mut State) -> ApiResult<Value> {
    let vm = state.load(request.host(), request.vmid())?;
    let keys: BTreeSet<_> = vm.config.keys().chain(vm.pending.keys()).collect();
    let rows = keys.into_iter().map(|key| {
        let change = vm.pending.get(key);
        without_nulls(json!({
            "key": key,
            "value": vm.get(key).map(|value| typed(key, value)),
            "pending": change.and_then(Option::as_deref).map(|value| typed(key, value)),
            "delete": change.is_some_and(Option::is_none).then_some(1),
        }))
    });
    Ok(rows.chain([json!({"key": "digest", "value": vm.digest()})]).collect())
}

pub(super) async fn put(request: Request) -> ApiResult<Value> {
    let (sim, options) = (&request.sim, options_of(&request));
    check_request(&request, &sim.state(), &options)?;
    let _lock = sim.lock_config(request.host(), request.vmid()).await?;
    check_vm(&request, &sim.state(), &options)?;
    check_change(&request, &sim.state(), &options)?;
    pass(time_to_apply(&request, &options)).await;
    apply(&request, &options).await?;
    Ok(Value::Null)
}

pub(super) async fn post(request: Request) -> ApiResult<Value> {
    let (sim, options) = (request.sim.clone(), options_of(&request));
    let (vmid, patience) = (request.vmid(), request.number("background_delay"));
    check_request(&request, &sim.state(), &options)?;
    // Newer versions wait for the lock in the task, older ones in the request.
    let lock = match sim.version() {
        Version::V9 => None,
        _ => Some(sim.lock_config(request.host(), vmid).await?),
    };
    check_vm(&request, &sim.state(), &options)?;
    let upid = request.fork("qmconfig", move |request, worker| async move {
        let _lock = match lock {
            Some(lock) => lock,
            None => worker.lock_config(request.host(), vmid).await?,
        };
        check_vm(&request, &worker.sim.state(), &options)?;
        worker.log(log_line(&request));
        check_change(&request, &worker.sim.state(), &options)?;
        worker.work(time_to_apply(&request, &options)).await?;
        apply(&request, &options).await?;
        let config = worker.sim.state().vm(vmid)?.effective_config();
        log_new_disks(&worker, request.host(), &options, &config);
        Ok(())
    });
    let outcome = await_briefly(&sim, upid, patience).await;
    outcome.map_err(|status| ApiError::failed(format!("failed to update VM {vmid}: {status}")))
}

fn log_line(request: &Request) -> String {
    let shown = request
        .params
        .keys()
        .filter(|key| !["node", "vmid", "digest", "background_delay"].contains(&key.as_str()));
    shown.fold(format!("update VM {}:", request.vmid()), |line, key| {
        format!("{line} -{key} {}", if key == "cipassword" { "<hidden>" } else { request.text(key) })
    })
}

/// Logs the making of each disk that `options` asked for, and `config` now has.
pub(super) fn log_new_disks(worker: &Worker, host: &str, options: &Config, config: &Config) {
    for (key, asked) in drives(options).filter(|(_, drive)| storage_to_allocate_on(drive).is_some()) {
        let Some(made) = config.get(key) else { continue };
        let volid = Property::drive(made).head;
        if let Some(source) = asked.get("import-from") {
            worker.log_if_recent(format!("create full clone of drive ({source})"));
            disks::log_copy(worker, host, &volid);
        } else {
            disks::log_formatting(worker, host, &volid);
        }
        worker.log(format!("{key}: successfully created disk '{made}'"));
    }
}

/// The config keys among a request's parameters.
pub(super) fn options_of(request: &Request) -> Config {
    let keys = request.params.keys().filter(|key| vm_options::find(key).is_some());
    let options = keys.map(|key| match (key.as_str(), request.text(key)) {
        ("cdrom", volume) => ("ide2".into(), format!("{volume},media=cdrom")),
        (key, value) => (key.into(), value.into()),
    });
    options.collect()
}

pub(super) fn time_to_apply(request: &Request, options: &Config) -> Duration {
    let imports = drives(options).any(|(_, drive)| drive.get("import-from").is_some());
    if imports { request.sim.timings().create } else { request.sim.timings().config }
}

fn check_request(request: &Request, state: &State, options: &Config) -> ApiResult<()> {
    options.get("cpu").map_or(Ok(()), |cpu| state.check_cpu(cpu))?;
    if options.is_empty() && request.list("delete").chain(request.list("revert")).next().is_none() {
        fail!("no options specified");
    }
    for key in request.list("delete") {
        if options.contains_key(key) {
            let text = format!("you can't use '-{key}' and -delete '{key}' at the same time");
            return Err(ApiError::parameter("delete", text));
        }
        if vm_options::find(key).is_none() {
            return Err(ApiError::parameter("delete", format!("unknown option '{key}'")));
        }
    }
    let deleted = request.list("delete").map(|key| (key, ""));
    for (key, value) in deleted.chain(options.iter().map(|(key, value)| (&**key, &**value))) {
        if !is_checked_late(key) {
            state.caller(&request.token).need_for_option(request.vmid(), None, key, value)?;
        }
    }
    options.iter().try_for_each(|(key, value)| check_volumes(request, state, key, value))
}

/// The privileges for drives and devices are checked in the task, so a POST reports them as its failure.
fn is_checked_late(key: &str) -> bool {
    is_drive(key) || matches!(family(key), "unused" | "hostpci" | "usb" | "serial" | "rng")
}

/// Whether the caller may use the volumes that an option names.
pub(super) fn check_volumes(request: &Request, state: &State, key: &str, value: &str) -> ApiResult<()> {
    let (caller, host) = (state.caller(&request.token), request.host());
    let drive = Property::drive(value);
    if !is_drive(key) || matches!(&*drive.head, "none" | "cdrom") {
        return Ok(());
    }
    if drive.head.contains(":iso/") && !drive.is_cdrom() {
        return Err(ApiError::parameter(key, "explicit 'media=cdrom' is required for iso images"));
    }
    let source = drive.get("import-from");
    if source.is_some() && drive.size_to_allocate() != Some(0) {
        let text = "'import-from' requires special syntax - use <storage ID>:0,import-from=<source>";
        return Err(ApiError::parameter(key, text));
    }
    let Some(storage) = storage_to_allocate_on(&drive) else { return caller.need_volume(host, &drive.head) };
    caller.need_space(storage)?;
    if !state.storage(host, storage)?.takes("images") {
        return Err(ApiError::parameter(
            "storage",
            format!("storage '{storage}' does not support vm images"),
        ));
    }
    let Some(source) = source else { return Ok(()) };
    if source.contains(":iso/") {
        let text = format!("{source} has wrong type 'iso' - needs to be 'images' or 'import'");
        return Err(ApiError::parameter(key, text));
    }
    match state.volume(host, source).ok().and_then(|volume| volume.owner) {
        Some(owner) if state.vm(owner).is_ok_and(|vm| vm.host != host) => {
            fail!("owner VM {owner} not on local node")
        }
        Some(owner) => caller.need_on_vm(owner, None, &["VM.Clone"]),
        None => caller.need_volume(host, source),
    }
}

fn storage_to_allocate_on(drive: &Property) -> Option<&str> {
    drive.storage().filter(|_| drive.size_to_allocate().is_some() || drive.head.ends_with(":cloudinit"))
}

/// The checks that need the VM's present config.
fn check_vm(request: &Request, state: &State, options: &Config) -> ApiResult<()> {
    let vm = state.load(request.host(), request.vmid())?;
    vm.check_digest(request.get("digest"), state.version)?;
    state.caller(&request.token).need_cpu(options.get("cpu").map(String::as_str), vm.get("cpu"))?;
    vm.check_unlocked()?;
    let mut config = vm.effective_config();
    config.extend(options.clone());
    let mib = |key: &str| config.get(key)?.trim_start_matches("current=").parse::<u64>().ok();
    if (options.contains_key("memory") || options.contains_key("balloon"))
        && mib("balloon").is_some_and(|balloon| balloon > mib("memory").unwrap_or(512))
    {
        fail!("balloon value too large (must be smaller than assigned memory)");
    }
    Ok(())
}

/// The checks that Proxmox makes as it writes the keys.
fn check_change(request: &Request, state: &State, options: &Config) -> ApiResult<()> {
    let vm = state.load(request.host(), request.vmid())?;
    for (key, value) in options.iter().filter(|(key, _)| is_checked_late(key)) {
        state.caller(&request.token).need_for_option(vm.vmid, None, key, value)?;
    }
    let mut config = vm.effective_config();
    for key in request.list("delete").chain(request.list("revert")).chain(options.keys().map(String::as_str))
    {
        if let Some(old) = config.get(key) {
            state.caller(&request.token).need_for_option(vm.vmid, None, key, old)?;
        }
    }
    for key in request.list("delete") {
        let is_disk = is_drive(key) || family(key) == "unused";
        if config.remove(key).is_some() && is_disk && vm.flag("protection") {
            fail!("can't remove drive '{key}' - protection mode enabled");
        }
    }
    config.extend(options.clone());
    check_whole(&config, options)
}

/// What must hold of `config`, which has `options` in it already.
pub(super) fn check_whole(config: &Config, options: &Config) -> ApiResult<()> {
    let boot = Property::parse(options.get("boot").map_or("", String::as_str));
    let mut devices = boot.get("order").into_iter().flat_map(|order| order.split(';'));
    if let Some(device) = devices.find(|device| !config.contains_key(*device)) {
        fail!("invalid bootorder: device '{device}' does not exist'");
    }
    let mut cloud_init = drives(config).filter(|(_, drive)| drive.is_cloud_init());
    if let (Some((first, _)), Some((second, _))) = (cloud_init.next(), cloud_init.next()) {
        fail!("{second} - cloud-init drive is already attached at '{first}'");
    }
    Ok(())
}

pub(super) async fn queue_for_storages(request: &Request, options: &Config) -> ApiResult<()> {
    let disks: Vec<Property> = drives(options).map(|(_, drive)| drive).collect();
    for disk in &disks {
        if let Some(storage) = storage_to_allocate_on(disk) {
            request.sim.take_turn_on_storage(request.host(), storage).await?;
        }
    }
    Ok(())
}

/// Key by key, so an error leaves the earlier ones changed.
async fn apply(request: &Request, options: &Config) -> ApiResult<()> {
    queue_for_storages(request, options).await?;
    let (vmid, actor) = (request.vmid(), request.actor());
    request.sim.change(|state| {
        state.load(request.host(), vmid)?;
        state.check_writable(request.host(), vmid)?;
        for key in request.list("revert") {
            state.edit(vmid, &actor, |vm| _ = vm.pending.remove(key))?;
        }
        for key in request.list("delete") {
            state.delete_option(vmid, &actor, key, request.flag("force"))?;
        }
        // A new CD-ROM drive joins the boot order, unless the request has an order of its own.
        let (boot, others): (Vec<_>, Vec<_>) = options.iter().partition(|(key, _)| *key == "boot");
        others.into_iter().chain(boot).try_for_each(|(key, value)| match key.as_str() {
            "tags" => state.set_option(vmid, &actor, key, &normalize_tags(value)),
            _ => state.set_option(vmid, &actor, key, value),
        })
    })
}
