//! Users and their API tokens. There are no groups, and nothing expires.

use serde_json::{Value, json};

use super::formats;
use super::request::{Request, without_nulls};
use crate::error::{ApiError, ApiResult, Layer, fail};
use crate::model::{Account, State};
use crate::{Token, User};

/// A rule with alternatives is refused without details.
fn unless(is_allowed: bool) -> ApiResult<()> {
    if is_allowed { Ok(()) } else { Err(ApiError::new(Layer::Handler, 403, "Permission check failed")) }
}

pub(super) fn may_manage(request: &Request, state: &State) -> ApiResult<()> {
    let (caller, realm) = (state.caller(&request.token), request.text("userid").rsplit('@').next());
    caller.need(&format!("/access/realm/{}", realm.unwrap_or_default()), &["Realm.AllocateUser"])?;
    caller.need("/access/groups", &["User.Modify"])
}

pub(super) fn may_read(request: &Request, state: &State) -> ApiResult<()> {
    unless(state.caller(&request.token).has("/access/groups", &["User.Modify", "Sys.Audit"]))
}

/// A token is not its user, so it may not make another.
pub(super) fn may_manage_tokens(request: &Request, state: &State) -> ApiResult<()> {
    let is_own = request.token == request.text("userid");
    unless(is_own || state.caller(&request.token).has("/access/groups", &["User.Modify"]))
}

pub(super) fn create(request: &Request, state: &mut State) -> ApiResult<Value> {
    let id = request.text("userid");
    state.edit_accounts(&request.receiver, "create user", |state| {
        if state.accounts.users.contains_key(id) {
            fail!("user '{id}' already exists");
        }
        if let Some(group) = request.list("groups").next() {
            fail!("no such group '{group}'");
        }
        let account: &mut Account = state.accounts.users.entry(id.into()).or_default();
        account.login = request.get("password").map(|password| User::new(id, password));
        account.disabled = request.get("enable") == Some("0");
        account.comment = request.get("comment").map(Into::into);
        Ok(Value::Null)
    })
}

pub(super) fn read(request: &Request, state: &mut State) -> ApiResult<Value> {
    let account = state.accounts.user(request.text("userid"))?;
    let enable = u8::from(!account.disabled);
    Ok(without_nulls(json!({"enable": enable, "expire": 0, "groups": [], "comment": account.comment})))
}

pub(super) fn delete(request: &Request, state: &mut State) -> ApiResult<Value> {
    state.edit_accounts(&request.receiver, "delete user", |state| {
        state.remove_holder(request.text("userid"));
        Ok(Value::Null)
    })
}

pub(super) fn tokens(request: &Request, state: &mut State) -> ApiResult<Value> {
    let user = request.text("userid");
    state.accounts.user(user)?;
    let row = |id: &String| {
        let is_separated = state.accounts.made_tokens.get(id) == Some(&true);
        let name = id.strip_prefix(user)?.strip_prefix('!')?;
        Some(json!({"tokenid": name, "privsep": u8::from(is_separated), "expire": 0}))
    };
    Ok(state.tokens.keys().filter_map(row).collect())
}

/// The id of the token in the path, whose user must exist.
fn token_id(request: &Request, state: &State) -> ApiResult<String> {
    let (user, name) = (request.text("userid"), request.text("tokenid"));
    formats::token_name(name).map_err(|text| ApiError::parameter("tokenid", text))?;
    state.accounts.user(user)?;
    Ok(format!("{user}!{name}"))
}

pub(super) fn create_token(request: &Request, state: &mut State) -> ApiResult<Value> {
    let id = token_id(request, state)?;
    if state.tokens.contains_key(&id) {
        return Err(ApiError::parameter("tokenid", "Token already exists."));
    }
    state.edit_accounts(&request.receiver, "generating token", |state| {
        let secret = state.new_uuid();
        state.tokens.insert(id.clone(), Token::new(&id, &secret));
        state.accounts.made_tokens.insert(id.clone(), request.get("privsep") != Some("0"));
        // The parameters come back as the text that they were sent as.
        let privsep = request.get("privsep").map_or(json!(1), Value::from);
        let info =
            json!({"privsep": privsep, "comment": request.get("comment"), "expire": request.get("expire")});
        Ok(json!({"full-tokenid": id, "value": secret, "info": without_nulls(info)}))
    })
}

pub(super) fn delete_token(request: &Request, state: &mut State) -> ApiResult<Value> {
    let id = token_id(request, state)?;
    if !state.tokens.contains_key(&id) {
        fail!("no such token '{}' for user '{}'", request.text("tokenid"), request.text("userid"));
    }
    state.edit_accounts(&request.receiver, "deleting token", |state| {
        state.remove_holder(&id);
        Ok(Value::Null)
    })
}
