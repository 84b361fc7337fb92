//! Reading and writing objects of any kind in the management cluster, as JSON.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use kube::{
    Api, Client,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};

use super::management::{Error, ask};

const FIELD_MANAGER: &str = "capve-up";
/// A provider that has just been installed takes a while to serve its kinds and webhooks.
const RETRY_EVERY: Duration = Duration::from_secs(2);
const RETRIES: usize = 150;

/// An `apiVersion` and a `kind`.
pub(super) type Kind<'a> = (&'a str, &'a str);

pub(super) const SECRET: Kind<'_> = ("v1", "Secret");
pub(super) const CLUSTER: Kind<'_> = ("cluster.x-k8s.io/v1beta2", "Cluster");
pub(super) const MACHINE: Kind<'_> = ("cluster.x-k8s.io/v1beta2", "Machine");
pub(super) const MACHINE_SET: Kind<'_> = ("cluster.x-k8s.io/v1beta2", "MachineSet");
pub(super) const DEPLOYMENT: Kind<'_> = ("cluster.x-k8s.io/v1beta2", "MachineDeployment");
pub(super) const CONTROL_PLANE: Kind<'_> = ("controlplane.cluster.x-k8s.io/v1beta2", "KubeadmControlPlane");
pub(super) const TEMPLATES: [Kind<'_>; 2] = [
    ("infrastructure.cluster.x-k8s.io/v1alpha1", "PveMachineTemplate"),
    ("bootstrap.cluster.x-k8s.io/v1beta2", "KubeadmConfigTemplate"),
];

/// One namespace, or with `None` the objects outside any, and lists across all.
#[derive(Clone)]
pub(super) struct Store {
    pub client: Client,
    namespace: Option<String>,
}

impl Store {
    pub fn new(client: Client) -> Self {
        Self { namespace: Some(client.default_namespace().into()), client }
    }

    pub fn within(&self, namespace: Option<&str>) -> Self {
        Self { client: self.client.clone(), namespace: namespace.map(str::to_owned) }
    }

    /// `None` also where the kind is not installed.
    pub async fn get(&self, kind: Kind<'_>, name: &str) -> Result<Option<Value>, Error> {
        unless_missing(ask(self.api(kind).get(name)).await.map(|object| json!(object)))
    }

    pub async fn list(&self, kind: Kind<'_>, labels: &str) -> Result<Vec<Value>, Error> {
        let list = unless_missing(ask(self.api(kind).list(&ListParams::default().labels(labels))).await)?;
        Ok(list.into_iter().flatten().map(|object| json!(object)).collect())
    }

    pub async fn apply(&self, object: &Value) -> Result<(), Error> {
        self.write(object, &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(object)).await
    }

    pub async fn merge(&self, object: &Value, patch: &Value) -> Result<(), Error> {
        let params = PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() };
        self.write(object, &params, &Patch::Merge(patch)).await
    }

    pub async fn delete(&self, kind: Kind<'_>, name: &str) -> Result<(), Error> {
        unless_missing(ask(self.api(kind).delete(name, &DeleteParams::background())).await).map(drop)
    }

    /// The `apiVersion` and `kind` of all that the API server serves in `groups`, the preferred versions first.
    pub async fn kinds_in(&self, groups: &[&str]) -> Result<Vec<(String, String)>, Error> {
        let (known, mut kinds) = (ask(self.client.list_api_groups()).await?.groups, Vec::new());
        for version in
            known.into_iter().filter(|it| groups.contains(&it.name.as_str())).flat_map(|it| it.versions)
        {
            let served = ask(self.client.list_api_group_resources(&version.group_version)).await?;
            kinds.extend(
                served.resources.into_iter().map(|resource| (version.group_version.clone(), resource.kind)),
            );
        }
        Ok(kinds)
    }

    async fn write(&self, object: &Value, params: &PatchParams, patch: &Patch<&Value>) -> Result<(), Error> {
        let api = self.within(object["metadata"]["namespace"].as_str()).api(kind_of(object));
        let is_starting = |error: &Error| matches!(error, Error::Refused(status) if status.message.contains("failed calling webhook") || status.message.contains("conversion webhook"));
        let write = || ask(api.patch(name_of(object), params, patch));
        write
            .retry(ConstantBuilder::new().with_delay(RETRY_EVERY).with_max_times(RETRIES))
            .when(is_starting)
            .await
            .map(drop)
    }

    pub fn api(&self, (api_version, kind): Kind<'_>) -> Api<DynamicObject> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let (client, resource) =
            (self.client.clone(), ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind)));
        match &self.namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        }
    }
}

pub(super) fn kind_of(object: &Value) -> Kind<'_> {
    (object["apiVersion"].as_str().unwrap_or_default(), object["kind"].as_str().unwrap_or_default())
}

pub(super) fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// One key of a Secret, as text.
pub(super) fn secret_text(secret: &Value, key: &str) -> Option<String> {
    let bytes: k8s_openapi::ByteString = serde_json::from_value(secret["data"][key].clone()).ok()?;
    String::from_utf8(bytes.0).ok()
}

fn unless_missing<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(Error::Refused(status)) if status.code == 404 => Ok(None),
        outcome => outcome.map(Some),
    }
}
