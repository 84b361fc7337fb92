//! Security groups. Anyone may list their names.

use serde_json::{Value, json};

use super::change_cluster;
use crate::api::request::{Request, without_nulls};
use crate::api::sections;
use crate::error::{ApiError, ApiResult, fail};
use crate::model::{State, digest_of};
use crate::{Firewall, SecurityGroup};

/// What the list's digest covers.
fn headings(firewall: &Firewall) -> Vec<(&String, &Option<String>)> {
    firewall.groups.iter().map(|(name, group)| (name, &group.comment)).collect()
}

pub(super) fn list(_: &Request, state: &mut State) -> ApiResult<Value> {
    let headings = headings(&state.firewall);
    let digest = digest_of(&headings);
    let rows =
        headings.iter().map(|(name, comment)| json!({"group": name, "comment": comment, "digest": digest}));
    Ok(rows.map(without_nulls).collect())
}

/// With `rename` it changes the name or the comment of that group.
pub(super) fn create(request: &Request, state: &mut State) -> ApiResult<Value> {
    change_cluster(request, state, |firewall| {
        let name = request.text("group");
        let mut group = match request.get("rename") {
            None => SecurityGroup::default(),
            Some(old) => {
                sections::check_digest(request, &headings(firewall))?;
                let missing =
                    || ApiError::parameter("group", format!("Security group '{old}' does not exist"));
                firewall.groups.remove(old).ok_or_else(missing)?
            }
        };
        if firewall.groups.contains_key(name) {
            return Err(ApiError::parameter("group", format!("Security group '{name}' already exists")));
        }
        group.comment = request.get("comment").map(Into::into).or(group.comment);
        firewall.groups.insert(name.into(), group);
        Ok(())
    })
}

pub(super) fn delete(request: &Request, state: &mut State) -> ApiResult<Value> {
    change_cluster(request, state, |firewall| {
        let name = request.text("group");
        match firewall.groups.remove(name) {
            None => fail!("no such security group '{name}'"),
            Some(group) if !group.rules.is_empty() => fail!("Security group '{name}' is not empty"),
            Some(_) => Ok(()),
        }
    })
}
