//! What the cluster-wide config files have in common: typed values, digests and locks.

use std::hash::Hash;

use serde_json::Value;

use super::request::Request;
use crate::Settings;
use crate::error::{ApiResult, fail};
use crate::model::{State, digest_of};

/// The settings as an object, in which the values of `numeric` keys are numbers.
pub(super) fn typed(settings: &Settings, numeric: &[&str]) -> Value {
    let fields = settings.0.iter().map(|(key, value)| {
        let number = value.parse::<u64>().ok().filter(|_| numeric.contains(&key.as_str()));
        (key.as_str(), number.map_or_else(|| value.as_str().into(), Value::from))
    });
    fields.collect()
}

/// Removes the keys in the request's `delete`, and sets those of `keys` that the request has.
pub(super) fn update(settings: &mut Settings, request: &Request, keys: &[&str]) -> ApiResult<()> {
    for key in request.list("delete") {
        if !keys.contains(&key) {
            fail!("no such option '{key}'");
        }
        settings.0.remove(key);
    }
    settings.0.extend(keys.iter().filter_map(|key| Some(((*key).into(), request.get(key)?.into()))));
    Ok(())
}

/// That the request's digest, if it has one, is that of `content`.
pub(super) fn check_digest(request: &Request, content: &impl Hash) -> ApiResult<()> {
    if request.get("digest").is_some_and(|digest| digest != digest_of(content)) {
        fail!("detected modified configuration - file changed by other user? Try again.");
    }
    Ok(())
}

/// A lock in the cluster's file system can be had only with quorum.
pub(super) fn check_lock(state: &State, host: &str, lock: &str) -> ApiResult<()> {
    if !state.has_quorum(host) {
        fail!("cfs-lock '{lock}' error: no quorum!");
    }
    Ok(())
}
