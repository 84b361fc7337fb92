//! Reading our objects' metadata, and writing to Kubernetes objects. Each write carries a precondition, so it holds
//! only if the object is still as it was read.

use std::fmt::Debug;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{
    Api, Resource, ResourceExt,
    api::{Patch, PatchParams, PostParams},
    core::{NamespaceResourceScope, object::HasStatus},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Context, Result};
pub use crate::capi::is_externally_managed;
use crate::{
    api::{PveMachine, RECORD_ANNOTATION, conditions::Conditions},
    vm::{Record, RecordError},
};

pub const MANAGER: &str = "capve";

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

pub fn has_finalizer(object: &impl ResourceExt, finalizer: &str) -> bool {
    object.finalizers().iter().any(|name| name == finalizer)
}

/// The machine's stored record, or `None` if it has never been given a VM.
pub fn record_of(machine: &PveMachine) -> Result<Option<Record>, RecordError> {
    Record::load(&key(machine), annotation(machine, RECORD_ANNOTATION), machine.spec.provider_id.as_deref())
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

/// Adds or removes `finalizer`. It writes nothing if the object is already that way.
pub async fn set_finalizer<K: Object>(
    api: &Api<K>,
    object: &mut K,
    finalizer: &str,
    wanted: bool,
) -> Result<()> {
    if has_finalizer(object, finalizer) != wanted {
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

/// Sets `Paused` among the object's `conditions`, and leaves the rest of its status as it is.
pub async fn show_paused<K>(
    context: &Context,
    object: &mut K,
    conditions: fn(&mut K::Status) -> &mut Vec<Condition>,
) -> Result<()>
where
    K: Object<Scope = NamespaceResourceScope> + HasStatus,
    K::Status: Clone + Default + PartialEq,
{
    let (generation, now) = (object.meta().generation, context.now());
    let pause =
        |status: &mut K::Status| Conditions { list: conditions(status), generation, now }.set_paused(true);
    update_status(&context.api(object), object, pause).await.map(drop)
}

/// Deletes the object of that name, if there is one.
pub async fn delete<K: Object>(api: &Api<K>, name: &str) -> Result<()> {
    match api.delete(name, &Default::default()).await {
        Err(error) if !has_code(&error, 404) => Err(error.into()),
        _ => Ok(()),
    }
}
