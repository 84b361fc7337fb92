//! Listing, adding and removing storages. Only directories can be added.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::request::{Request, merged, without_nulls};
use super::storage::SEE;
use crate::error::{ApiResult, fail};
use crate::model::{State, digest_of};
use crate::{Storage, StorageKind};

fn need_quorum(request: &Request, state: &State, verb: &str) -> ApiResult<()> {
    if !state.has_quorum(&request.receiver) {
        fail!("{verb} storage failed: cfs-lock 'file-storage_cfg' error: no quorum!");
    }
    Ok(())
}

/// A world does not say where a storage's server is, so that is an address reserved for documentation.
fn row(state: &State, storage: &Storage) -> Value {
    let (name, server) = (&storage.name, "192.0.2.200");
    let own = match storage.kind {
        StorageKind::Dir | StorageKind::Cephfs => json!({}),
        StorageKind::Nfs => json!({"server": server, "export": format!("/export/{name}")}),
        StorageKind::Cifs => json!({"server": server, "share": name}),
        StorageKind::Pbs => json!({"server": server, "datastore": name, "username": "backup@pbs"}),
        StorageKind::Lvm => json!({"vgname": name}),
        StorageKind::Lvmthin => json!({"vgname": "pve", "thinpool": "data"}),
        StorageKind::Zfspool | StorageKind::Rbd => json!({"pool": name}),
    };
    let common = without_nulls(json!({
        "storage": name,
        "type": storage.kind.name(),
        "content": storage.content.join(","),
        "path": storage.kind.holds_files().then(|| storage.directory()),
        "shared": storage.shared.then_some(1),
        "nodes": (!storage.hosts.is_empty()).then(|| storage.hosts.join(",")),
        "digest": digest_of(&Vec::from_iter(state.storages.keys())),
    }));
    merged(common, own)
}

pub(super) fn list(request: &Request, state: &mut State) -> ApiResult<Value> {
    let caller = state.caller(&request.token);
    let wanted = |storage: &&Storage| {
        caller.has(&format!("/storage/{}", storage.name), SEE)
            && request.get("type").is_none_or(|kind| kind == storage.kind.name())
    };
    Ok(state.storages.values().filter(wanted).map(|storage| row(state, storage)).collect())
}

pub(super) fn read(request: &Request, state: &mut State) -> ApiResult<Value> {
    match state.storages.get(request.text("storage")) {
        Some(storage) => Ok(row(state, storage)),
        None => fail!("storage '{}' does not exist", request.text("storage")),
    }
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
