//! Roles, and the access list that grants them.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Value, json};

use super::formats;
use super::request::Request;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{ADMINISTRATOR, Grant, State, privileges};

/// The paths that can have entries, but for those of the SDN's own settings.
static ACL_PATH: LazyLock<Regex> = LazyLock::new(|| {
    let paths = [
        "",
        "access(/(groups|realm)(/NAME)?)?",
        "(nodes|storage)(/NAME)?",
        "pool(/NAME){0,3}",
        "sdn(/zones(/NAME(/NAME(/[1-9][0-9]{0,3})?)?)?)?",
        "vms(/[1-9][0-9]{2,})?",
        "mapping(/NAME){0,2}",
    ];
    Regex::new(&format!("^/({})$", paths.join("|").replace("NAME", "[A-Za-z0-9._-]+"))).expect("it is valid")
});

/// The privileges in the request, which this version must all know.
fn given_privileges(request: &Request, state: &State) -> ApiResult<BTreeSet<String>> {
    for name in request.list("privs") {
        let is_known = privileges(state.version).any(|known| known == name);
        let checked = formats::ensure(is_known, &format!("invalid privilege '{name}'"));
        checked.map_err(|text| ApiError::parameter("privs", text))?;
    }
    Ok(request.list("privs").map(Into::into).collect())
}

fn role<'a>(state: &'a mut State, name: &str) -> ApiResult<&'a mut BTreeSet<String>> {
    state
        .accounts
        .roles
        .get_mut(name)
        .ok_or_else(|| ApiError::failed(format!("role '{name}' does not exist")))
}

pub(super) fn create_role(request: &Request, state: &mut State) -> ApiResult<Value> {
    let (name, given) = (request.text("roleid"), given_privileges(request, state)?);
    if name.to_ascii_uppercase().starts_with("PVE") {
        let text = "cannot use role ID starting with the (case-insensitive) 'PVE' namespace";
        return Err(ApiError::parameter("roleid", text));
    }
    state.edit_accounts(&request.receiver, "create role", |state| {
        if state.accounts.roles.contains_key(name) {
            fail!("role '{name}' already exists");
        }
        state.accounts.roles.insert(name.into(), given);
        Ok(Value::Null)
    })
}

pub(super) fn read_role(request: &Request, state: &mut State) -> ApiResult<Value> {
    Ok(role(state, request.text("roleid"))?.iter().map(|privilege| (privilege.clone(), 1)).collect())
}

pub(super) fn update_role(request: &Request, state: &mut State) -> ApiResult<Value> {
    let (name, given) = (request.text("roleid"), given_privileges(request, state)?);
    if name == ADMINISTRATOR {
        fail!("auto-generated role '{name}' cannot be modified");
    }
    state.edit_accounts(&request.receiver, "update role", |state| {
        let held = role(state, name)?;
        *held = if request.flag("append") { &*held | &given } else { given };
        Ok(Value::Null)
    })
}

pub(super) fn delete_role(request: &Request, state: &mut State) -> ApiResult<Value> {
    let name = request.text("roleid");
    if name == ADMINISTRATOR {
        fail!("auto-generated role '{name}' cannot be deleted");
    }
    state.edit_accounts(&request.receiver, "delete role", |state| {
        role(state, name)?;
        state.accounts.roles.remove(name);
        state.accounts.acl.retain(|grant, _| grant.role != name);
        Ok(Value::Null)
    })
}

pub(super) fn list(request: &Request, state: &mut State) -> ApiResult<Value> {
    let caller = state.caller(&request.token);
    let may_see = |path| caller.has("/access", &["Sys.Audit"]) || caller.has(path, &["Permissions.Modify"]);
    let visible = state.accounts.acl.iter().filter(|(grant, _)| may_see(&grant.path));
    let rows = visible.map(|(Grant { path, holder, role }, propagates)| {
        let kind = if holder.contains('!') { "token" } else { "user" };
        json!({"path": path, "type": kind, "ugid": holder, "roleid": role, "propagate": u8::from(*propagates)})
    });
    Ok(rows.collect())
}

/// The path in the request, with one slash in front and none behind.
fn path(request: &Request) -> String {
    format!("/{}", Vec::from_iter(request.text("path").split('/').filter(|part| !part.is_empty())).join("/"))
}

pub(super) fn may_update(request: &Request, state: &State) -> ApiResult<()> {
    state.caller(&request.token).need(&path(request), &["Permissions.Modify"])
}

pub(super) fn update(request: &Request, state: &mut State) -> ApiResult<Value> {
    const HOLDERS: [&str; 3] = ["users", "groups", "tokens"];
    if HOLDERS.iter().all(|name| request.get(name).is_none()) {
        let text = "either 'users', 'groups' or 'tokens' is required.";
        return Err(ApiError::parameters(HOLDERS.map(|name| (name.into(), text.into())).into()));
    }
    let (path, is_removal) = (path(request), request.flag("delete"));
    if !is_removal && !ACL_PATH.is_match(&path) {
        return Err(ApiError::parameter("path", format!("invalid ACL path '{}'", request.text("path"))));
    }
    state.edit_accounts(&request.receiver, "ACL update", |state| {
        check_names(request, state)?;
        for holder in request.list("users").chain(request.list("tokens")) {
            for role in request.list("roles") {
                let grant = Grant { path: path.clone(), holder: holder.into(), role: role.into() };
                if is_removal {
                    state.accounts.acl.remove(&grant);
                } else {
                    state.accounts.acl.insert(grant, request.get("propagate") != Some("0"));
                }
            }
        }
        Ok(Value::Null)
    })
}

fn check_names(request: &Request, state: &mut State) -> ApiResult<()> {
    request.list("roles").try_for_each(|name| role(state, name).map(drop))?;
    if let Some(group) = request.list("groups").next() {
        fail!("group '{group}' does not exist");
    }
    if let Some(user) = request.list("users").find(|user| !state.accounts.users.contains_key(*user)) {
        fail!("user '{user}' does not exist");
    }
    if let Some(id) = request.list("tokens").find(|id| !state.tokens.contains_key(*id)) {
        let (user, name) = id.split_once('!').unwrap_or((id, ""));
        fail!("no such token '{name}' for user '{user}'");
    }
    Ok(())
}
