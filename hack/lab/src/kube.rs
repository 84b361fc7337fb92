//! An admin's view of one namespace, addressed as with kubectl: by kind and name.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, ValidationDirective};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::{ApiResource, DynamicObject, Request, Resource};
use kube::discovery::Scope;
use kube::{Client, Config, Discovery};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::{Object, eventually};

#[derive(Clone)]
pub struct Kube {
    client: Client,
    namespace: String,
    kinds: Arc<Mutex<HashMap<String, (ApiResource, Scope)>>>,
}

impl Kube {
    pub(crate) async fn connect(kubeconfig: &str) -> Result<Self> {
        let kubeconfig = Kubeconfig::from_yaml(kubeconfig)?;
        let config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        Ok(Self { client: config.try_into()?, namespace: "default".to_owned(), kinds: Arc::default() })
    }

    pub(crate) async fn ready(&self) -> Result<()> {
        self.client.request_text(http::Request::get("/readyz").body(Vec::new())?).await?;
        Ok(())
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..self.clone() }
    }

    pub async fn create_namespace(&self, name: &str) -> Result<Self> {
        self.create(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name } }))
            .await?;
        Ok(self.in_namespace(name))
    }

    /// Creates an object in the namespace that it names, else in this one. Unknown fields are refused.
    pub async fn create(&self, object: &Value) -> Result<Object> {
        let object = Object(object.clone());
        let kube = self.in_namespace(object["metadata"]["namespace"].as_str().unwrap_or(&self.namespace));
        let url = kube.collection(object.kind()).await?.url_path;
        let request = http::Request::post(format!("{url}?fieldValidation=Strict"))
            .header("content-type", "application/json")
            .body(serde_json::to_vec(&*object)?)?;
        self.send(request).await.with_context(|| format!("creating {} {}", object.kind(), object.name()))
    }

    pub async fn get(&self, kind: &str, name: &str) -> Result<Object> {
        let request = self.collection(kind).await?.get(name, &Default::default())?;
        self.send(request).await.with_context(|| format!("reading {kind} {name}"))
    }

    pub async fn list(&self, kind: &str) -> Result<Vec<Object>> {
        let list = self.send(self.collection(kind).await?.list(&ListParams::default())?).await?;
        Ok(list.items("/items").iter().cloned().map(Object).collect())
    }

    /// Applies a JSON merge patch, in which `null` removes a field.
    pub async fn patch(&self, kind: &str, name: &str, patch: Value) -> Result<Object> {
        let request = self.collection(kind).await?.patch(name, &strict(), &Patch::Merge(patch))?;
        self.send(request).await.with_context(|| format!("patching {kind} {name}"))
    }

    pub async fn patch_status(&self, kind: &str, name: &str, status: Value) -> Result<Object> {
        let patch = Patch::Merge(json!({ "status": status }));
        let request = self.collection(kind).await?.patch_subresource("status", name, &strict(), &patch)?;
        self.send(request).await.with_context(|| format!("patching the status of {kind} {name}"))
    }

    /// Asks for deletion; [`Self::wait_gone`] waits for it.
    pub async fn delete(&self, kind: &str, name: &str) -> Result<()> {
        let request = self.collection(kind).await?.delete(name, &DeleteParams::background())?;
        self.send(request).await.with_context(|| format!("deleting {kind} {name}"))?;
        Ok(())
    }

    /// Waits until an object exists and passes `test`, which `what` describes.
    pub async fn wait(
        &self,
        kind: &str,
        name: &str,
        what: &str,
        test: impl Fn(&Object) -> bool,
    ) -> Result<Object> {
        eventually(&format!("{kind} {name} {what}"), async || {
            let object = self.get(kind, name).await?;
            ensure!(test(&object), "last seen: {:?}", object.condition("Ready"));
            Ok(object)
        })
        .await
    }

    /// Waits until any object of a kind passes `test`, for those whose names are generated.
    pub async fn wait_any(&self, kind: &str, what: &str, test: impl Fn(&Object) -> bool) -> Result<Object> {
        eventually(&format!("a {kind} {what}"), async || {
            self.list(kind).await?.into_iter().find(&test).context("there is none")
        })
        .await
    }

    pub async fn wait_ready(&self, kind: &str, name: &str) -> Result<Object> {
        self.wait(kind, name, "to be Ready", |object| object.is("Ready")).await
    }

    /// Waits until the `Ready` condition gives `reason`.
    pub async fn wait_reason(&self, kind: &str, name: &str, reason: &str) -> Result<Object> {
        self.wait(kind, name, &format!("to say {reason}"), |object| {
            object.condition("Ready").reason == reason
        })
        .await
    }

    pub async fn wait_gone(&self, kind: &str, name: &str) -> Result<()> {
        eventually(&format!("{kind} {name} to go"), async || {
            ensure!(self.list(kind).await?.iter().all(|object| object.name() != name), "it is still there");
            Ok(())
        })
        .await
    }

    /// Waits for an Event about the object called `name`, with `text` in its reason or message.
    pub async fn wait_event(&self, name: &str, text: &str) -> Result<Object> {
        self.wait_any("Event", &format!("about {name} that says {text}"), |event| {
            event.text("/involvedObject/name") == name
                && (event.text("/reason").contains(text) || event.text("/message").contains(text))
        })
        .await
    }

    /// A token of one of this namespace's ServiceAccounts, good for a day.
    pub(crate) async fn token(&self, account: &str) -> Result<String> {
        let body = serde_json::to_vec(&json!({ "spec": { "expirationSeconds": 86_400 } }))?;
        let accounts = self.collection("ServiceAccount").await?;
        let request = accounts.create_subresource("token", account, &PostParams::default(), body)?;
        Ok(self.send(request).await?.text("/status/token").to_owned())
    }

    /// A refusal comes back in the API server's own words alone, as kubectl would print it.
    async fn send(&self, request: http::Request<Vec<u8>>) -> Result<Object> {
        self.client.request(request).await.map_err(|error| match error {
            kube::Error::Api(status) => anyhow!(status.message),
            other => other.into(),
        })
    }

    async fn collection(&self, kind: &str) -> Result<Request> {
        let mut kinds = self.kinds.lock().await;
        if !kinds.contains_key(kind) {
            // The core group sorts first, so that its Event is the one that is kept.
            for group in Discovery::new(self.client()).run_aggregated().await?.groups_alphabetical() {
                // Its IPAddress would hide Cluster API's.
                if group.name() == "networking.k8s.io" {
                    continue;
                }
                for (resource, capabilities) in group.resources_by_stability() {
                    kinds.entry(resource.kind.clone()).or_insert((resource, capabilities.scope));
                }
            }
        }
        let (resource, scope) =
            kinds.get(kind).with_context(|| format!("the API server has no kind {kind}"))?;
        let namespace = (*scope == Scope::Namespaced).then_some(self.namespace.as_str());
        Ok(Request::new(DynamicObject::url_path(resource, namespace)))
    }
}

fn strict() -> PatchParams {
    PatchParams::default().validation(ValidationDirective::Strict)
}
