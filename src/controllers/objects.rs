//! Writes to Kubernetes objects. Each holds only if the object is still as it was read.

use std::fmt::Debug;

use kube::{
    Api, Resource, ResourceExt,
    api::{Patch, PatchParams, PostParams},
    core::object::HasStatus,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::Result;

pub(super) const MANAGER: &str = "capve";

pub trait Object:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Serialize + Send + Sync + 'static
{
}

impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Serialize + Send + Sync + 'static>
    Object for K
{
}

/// `namespace/name`.
pub fn key(object: &impl ResourceExt) -> String {
    format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any())
}

pub fn is_deleting(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

pub fn annotation<'a>(object: &'a impl ResourceExt, key: &str) -> Option<&'a str> {
    object.annotations().get(key).map(String::as_str)
}

pub fn has_code(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

/// Merges `patch` into the object, which becomes what was stored.
pub async fn patch<K: Object>(api: &Api<K>, object: &mut K, mut patch: Value) -> kube::Result<()> {
    patch["metadata"]["resourceVersion"] = object.resource_version().into();
    let params = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
    *object = api.patch(&object.name_any(), &params, &Patch::Merge(patch)).await?;
    Ok(())
}

/// Adds or removes `finalizer`, unless that is how it is.
pub async fn set_finalizer<K: Object>(
    api: &Api<K>,
    object: &mut K,
    finalizer: &str,
    wanted: bool,
) -> Result<()> {
    if object.finalizers().iter().any(|name| name == finalizer) != wanted {
        let others = object.finalizers().iter().map(String::as_str).filter(|name| *name != finalizer);
        let change = json!({"metadata": {"finalizers": others.chain(wanted.then_some(finalizer)).collect::<Vec<_>>()}});
        patch(api, object, change).await?;
    }
    Ok(())
}

/// Has `edit` work on the status, and writes the result unless nothing changed. Gives the old status.
pub async fn update_status<K>(
    api: &Api<K>,
    object: &mut K,
    edit: impl FnOnce(&mut K::Status),
) -> Result<K::Status>
where
    K: Object + HasStatus,
    K::Status: Clone + Default + PartialEq,
{
    let old = object.status().cloned().unwrap_or_default();
    let mut new = old.clone();
    edit(&mut new);
    if new != old {
        *object.status_mut() = Some(new);
        let params = PostParams { field_manager: Some(MANAGER.into()), ..PostParams::default() };
        *object = api.replace_status(&object.name_any(), &params, object).await?;
    }
    Ok(old)
}

/// Deletes the object of that name, if there is one.
pub async fn delete<K: Object>(api: &Api<K>, name: &str) -> Result<()> {
    match api.delete(name, &Default::default()).await {
        Err(error) if !has_code(&error, 404) => Err(error.into()),
        _ => Ok(()),
    }
}
