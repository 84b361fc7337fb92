//! Calls about tasks.

use serde_json::{Value, json};

use super::request::{Request, without_nulls};
use crate::error::{ApiError, ApiResult};
use crate::model::State;
use crate::tasks::{DIED, Task, is_success};

/// The task in the path. One that another token started needs `privilege` on the host.
fn find<'a>(request: &Request, state: &'a State, privilege: &str) -> ApiResult<&'a Task> {
    let upid = request.text("upid");
    let ["UPID", _, _, _, _, _, _, owner, ""] = Vec::from_iter(upid.split(':'))[..] else {
        return Err(ApiError::parameter("upid", "unable to parse worker upid"));
    };
    if owner != request.token {
        state.caller(&request.token).need(&format!("/nodes/{}", request.host()), &[privilege])?;
    }
    let task = state.tasks.find(upid).filter(|task| task.host == request.host());
    task.ok_or_else(|| ApiError::parameter("upid", "no such task"))
}

fn row(task: &Task) -> Value {
    let (user, token) = task.token.split_once('!').unzip();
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
    let task = find(request, state, "Sys.Audit")?;
    let mut row = row(task);
    row["status"] = if task.ended.is_some() { "stopped" } else { "running" }.into();
    row["exitstatus"] = json!(task.ended.as_ref().map(|(status, _)| status));
    Ok(without_nulls(row))
}

pub(super) fn log(request: &Request, state: &State) -> ApiResult<Vec<Value>> {
    let log = &find(request, state, "Sys.Audit")?.log;
    let lines = log.iter().map(String::as_str).chain(log.is_empty().then_some("no content"));
    Ok(lines.enumerate().map(|(index, line)| json!({"n": index + 1, "t": line})).collect())
}

pub(super) fn abort(request: &Request, state: &mut State) -> ApiResult<Value> {
    find(request, state, "Sys.Modify")?.interrupt.release();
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
    let rows = tasks.into_iter().rev().filter(visible).filter(|task| is_wanted(request, task)).map(|task| {
        let (status, ended) = task.ended.clone().unzip();
        let mut row = row(task);
        row["status"] = status.as_deref().unwrap_or("RUNNING").into();
        row["endtime"] = ended.into();
        without_nulls(row)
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
