//! Adding and removing storages. Only directories can be added.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::request::Request;
use crate::error::{ApiResult, fail};
use crate::model::State;
use crate::{Storage, StorageKind};

fn need_quorum(request: &Request, state: &State, verb: &str) -> ApiResult<()> {
    if !state.has_quorum(&request.receiver) {
        fail!("{verb} storage failed: cfs-lock 'file-storage_cfg' error: no quorum!");
    }
    Ok(())
}

pub(super) fn create(request: &Request, state: &mut State) -> ApiResult<Value> {
    let name = request.text("storage");
    if request.text("type") != "dir" {
        fail!("pve-sim adds only storages of the type dir");
    }
    let Some(path) = request.get("path") else { fail!("missing value for required option 'path'") };
    need_quorum(request, state, "create")?;
    if state.storages.contains_key(name) {
        fail!("create storage failed: storage ID '{name}' already defined");
    }
    let content = Vec::from_iter(request.get("content").unwrap_or("images,rootdir").split(','));
    let storage = Storage {
        shared: request.flag("shared"),
        hosts: request.list("nodes").map(Into::into).collect(),
        path: Some(path.into()),
        ..Storage::local(name, StorageKind::Dir, &content)
    };
    state.storages.insert(name.into(), storage);
    state.storages_added.insert(name.into(), Instant::now());
    Ok(json!({"storage": name, "type": "dir"}))
}

pub(super) fn delete(request: &Request, state: &mut State) -> ApiResult<Value> {
    let name = request.text("storage");
    need_quorum(request, state, "delete")?;
    if state.storages.remove(name).is_none() {
        fail!("delete storage failed: storage '{name}' does not exist");
    }
    Ok(Value::Null)
}
