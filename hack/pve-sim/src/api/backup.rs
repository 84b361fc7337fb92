//! Backup jobs. They can be read and changed, and come from the world.

use serde_json::{Value, json};

use super::params::{boolean, choice, string};
use super::request::{Request, merged};
use super::route::Handler::Now;
use super::route::Needs::OnRoot;
use super::route::{Route, route};
use super::sections;
use crate::Settings;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{State, Vm, drives};

const TEXTS: [&str; 7] = ["comment", "exclude", "node", "pool", "schedule", "storage", "vmid"];
const FLAGS: [&str; 2] = ["all", "enabled"];
const DAY: i64 = 86_400;

pub(super) fn routes() -> Vec<Route> {
    let reading = |call, handler| route(call, OnRoot("Sys.Audit"), Now(handler)).unprotected();
    vec![
        reading("GET /cluster/backup", list),
        reading("GET /cluster/backup/{id}", read),
        reading("GET /cluster/backup/{id}/included_volumes", included_volumes),
        reading("GET /cluster/backup-info/not-backed-up", not_backed_up),
        route("PUT /cluster/backup/{id}", OnRoot("Sys.Modify"), Now(update))
            .taking(TEXTS.map(string))
            .taking(FLAGS.map(boolean))
            .taking([string("delete"), choice("mode", "snapshot suspend stop")]),
    ]
}

fn row(id: &str, job: &Settings) -> Value {
    merged(json!({"id": id, "type": "vzdump", "enabled": 1}), sections::typed(job, &FLAGS))
}

/// Only a schedule that is a time of day is understood.
fn next_run(job: &Settings, now: i64) -> Option<i64> {
    let (hour, minute) = job.get("schedule")?.split_once(':')?;
    let time_of_day = i64::from(hour.parse::<u8>().ok()?) * 3600 + i64::from(minute.parse::<u8>().ok()?) * 60;
    Some(now + 1 + (time_of_day - now - 1).rem_euclid(DAY))
}

fn job<'a>(request: &Request, state: &'a State) -> ApiResult<&'a Settings> {
    let id = request.text("id");
    state.backup_jobs.get(id).ok_or_else(|| ApiError::parameter("id", format!("No such job '{id}'")))
}

fn list(_: &Request, state: &mut State) -> ApiResult<Value> {
    let rows = state.backup_jobs.iter().map(|(id, job)| {
        merged(row(id, job), next_run(job, state.unix_time()).map(|time| json!({"next-run": time})).into())
    });
    Ok(rows.collect())
}

fn read(request: &Request, state: &mut State) -> ApiResult<Value> {
    Ok(row(request.text("id"), job(request, state)?))
}

fn update(request: &Request, state: &mut State) -> ApiResult<Value> {
    let mut job = job(request, state)?.clone();
    let storage = request.get("storage").or(job.get("storage")).unwrap_or("local");
    state.caller(&request.token).need(&format!("/storage/{storage}"), &["Datastore.Allocate"])?;
    sections::check_lock(state, &request.receiver, "file-vzdump_cron")?;
    // A new way to select VMs takes the place of the old one.
    let replaced: &[&str] = if request.get("vmid").is_some() {
        &["all", "exclude", "pool"]
    } else if request.flag("all") {
        &["vmid", "pool"]
    } else if request.get("pool").is_some() {
        &["vmid", "all", "exclude"]
    } else {
        &[]
    };
    job.0.retain(|key, _| !replaced.contains(&key.as_str()));
    sections::update(&mut job, request, &[&TEXTS[..], &FLAGS, &["mode"]].concat())?;
    if job.get("vmid").is_some() && job.get("exclude").is_some() {
        fail!("option exclude conflicts with option vmid");
    }
    state.backup_jobs.insert(request.text("id").into(), job);
    Ok(Value::Null)
}

fn visible_vms<'a>(request: &Request, state: &'a State) -> impl Iterator<Item = &'a Vm> {
    let caller = state.caller(&request.token);
    state.vms().filter(move |vm| caller.has(&format!("/vms/{}", vm.vmid), &["VM.Audit"]))
}

fn name_and_type(vm: &Vm) -> Value {
    json!({"name": vm.get("name").unwrap_or_default(), "type": if vm.container { "lxc" } else { "qemu" }})
}

fn included_volumes(request: &Request, state: &mut State) -> ApiResult<Value> {
    let job = job(request, state)?;
    let vms = visible_vms(request, state).filter(|vm| vm.is_selected_by(job)).map(|vm| {
        let disks = drives(&vm.config).filter(|(_, drive)| !drive.is_cdrom()).map(|(key, drive)| {
            let is_included = !matches!(drive.get("backup"), Some("0" | "no" | "off" | "false"));
            json!({
                "id": format!("{}:{key}", vm.vmid), "name": drive.head, "leaf": 1,
                "included": u8::from(is_included), "reason": if is_included { "backup=yes" } else { "backup=no" },
            })
        });
        let disks = Vec::from_iter(disks);
        merged(name_and_type(vm), json!({"id": vm.vmid, "leaf": u8::from(disks.is_empty()), "children": disks}))
    });
    Ok(json!({"children": Vec::from_iter(vms)}))
}

fn not_backed_up(request: &Request, state: &mut State) -> ApiResult<Value> {
    let left_out = visible_vms(request, state)
        .filter(|vm| !state.backup_jobs.values().any(|job| vm.is_selected_by(job)));
    Ok(left_out.map(|vm| merged(name_and_type(vm), json!({"vmid": vm.vmid}))).collect())
}
