//! Calls about tasks.

use serde_json::{Value, json};

use super::request::{Request, merged, without_nulls};
use crate::error::{ApiError, ApiResult};
use crate::model::State;
use crate::tasks::{DIED, Task, is_success};

/// The task in the path, if its host has it.
fn find<'a>(request: &Request, state: &'a State) -> ApiResult<Option<&'a Task>> {
    let upid = request.text("upid");
    if !matches!(Vec::from_iter(upid.split(':'))[..], ["UPID", _, _, _, _, _, _, _, ""]) {
        return Err(ApiError::parameter("upid", "unable to parse worker upid"));
    }
    Ok(state.tasks.find(upid).filter(|task| task.host == request.host()))
}

/// A task that another started takes `privilege` on the host.
fn check_access(request: &Request, state: &State, privilege: &str) -> ApiResult<()> {
    if request.text("upid").ends_with(&format!(":{}:", request.token)) {
        return Ok(());
    }
    state.caller(&request.token).need(&format!("/nodes/{}", request.host()), &[privilege])
}

fn existing<'a>(request: &Request, state: &'a State, privilege: &str) -> ApiResult<&'a Task> {
    let task = find(request, state)?.ok_or_else(|| ApiError::parameter("upid", "no such task"))?;
    check_access(request, state, privilege).map(|()| task)
}

fn row(task: &Task) -> Value {
    let (user, token) =
        task.token.split_once('!').map_or((&*task.token, None), |(user, token)| (user, Some(token)));
    json!({
        "upid": task.upid,
        "node": task.host,
        "pid": task.pid,
        "pstart": task.pid,
        "starttime": task.started,
        "type": task.kind,
        "id": task.id,
        "user": user,
        "tokenid": token,
    })
}

pub(super) fn status(request: &Request, state: &mut State) -> ApiResult<Value> {
    let task = existing(request, state, "Sys.Audit")?;
    let mut row = row(task);
    row["status"] = if task.ended.is_some() { "stopped" } else { "running" }.into();
    row["exitstatus"] = json!(task.ended.as_ref().map(|(status, _)| status));
    Ok(without_nulls(row))
}

pub(super) fn log(request: &Request, state: &State) -> ApiResult<Vec<Value>> {
    let task = find(request, state)?;
    check_access(request, state, "Sys.Audit")?;
    let Some(Task { log, .. }) = task else {
        return Ok(vec![json!({"n": 1, "t": "unable to open file - No such file or directory"})]);
    };
    let lines = log.iter().map(String::as_str).chain(log.is_empty().then_some("no content"));
    Ok(lines.enumerate().map(|(index, line)| json!({"n": index + 1, "t": line})).collect())
}

pub(super) fn abort(request: &Request, state: &mut State) -> ApiResult<Value> {
    existing(request, state, "Sys.Modify")?.interrupt.release();
    Ok(Value::Null)
}

/// Newest first.
pub(super) fn list(request: &Request, state: &State) -> ApiResult<Vec<Value>> {
    let sees_all = state.caller(&request.token).has(&format!("/nodes/{}", request.host()), &["Sys.Audit"]);
    let tasks: Vec<&Task> = match request.get("source") {
        Some("active") => state.tasks.running().collect(),
        Some("all") => state.tasks.all().iter().collect(),
        _ => state.tasks.all().iter().filter(|task| task.ended.is_some()).collect(),
    };
    let visible = |task: &&Task| task.host == request.host() && (sees_all || task.token == request.token);
    let rows = tasks.into_iter().rev().filter(visible).filter(|task| is_wanted(request, task)).map(listed);
    let (running, ended): (Vec<_>, Vec<_>) = rows.partition(|row| row["status"] == "RUNNING");
    Ok([running, ended].concat())
}

/// Proxmox splits the token from its user only for tasks that have ended.
fn listed(task: &Task) -> Value {
    let more = match &task.ended {
        Some((status, ended)) => json!({"status": status, "endtime": ended}),
        None => json!({"status": "RUNNING", "saved": "0", "user": task.token, "tokenid": null}),
    };
    without_nulls(merged(row(task), more))
}

/// A token is not its user, so without `Sys.Audit` on `/` it sees not even its own tasks here.
pub(super) fn of_cluster(request: &Request, state: &mut State) -> ApiResult<Value> {
    const FINISHED_PER_HOST: usize = 25;
    let hosts = state.hosts.keys().filter(|_| state.caller(&request.token).has("/", &["Sys.Audit"]));
    let tasks = hosts.flat_map(|host| {
        let own = state.tasks.all().iter().rev().filter(move |task| task.host == *host).enumerate();
        own.filter(|(age, task)| *age < FINISHED_PER_HOST || task.ended.is_none()).map(|(_, task)| task)
    });
    let rows = tasks.map(|task| {
        let (status, ended) = task.ended.clone().unzip();
        without_nulls(json!({
            "upid": task.upid, "node": task.host, "type": task.kind, "id": task.id, "user": task.token,
            "starttime": task.started, "endtime": ended, "status": status, "saved": u8::from(ended.is_some()).to_string(),
        }))
    });
    Ok(rows.collect())
}

fn is_wanted(request: &Request, task: &Task) -> bool {
    let outcome = match task.ended.as_ref().map(|(status, _)| status.as_str()) {
        Some("OK") => "ok",
        Some(status) if is_success(status) => "warning",
        None | Some(DIED) => "unknown",
        Some(_) => "error",
    };
    request.get("typefilter").is_none_or(|kind| kind == task.kind)
        && request.get("vmid").is_none_or(|id| id == task.id)
        && request.get("userfilter").is_none_or(|user| task.token.contains(user))
        && request.number("since").is_none_or(|since: i64| task.started >= since)
        && request.number("until").is_none_or(|until: i64| task.started <= until)
        && (request.get("statusfilter").is_none()
            || request.list("statusfilter").any(|wanted| wanted == outcome))
        && !(request.flag("errors") && outcome == "ok")
}
