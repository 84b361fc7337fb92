//! A management cluster that only holds objects, for the commands that need nothing but a kubeconfig.

use std::{future::pending, process::Output, sync::Arc};

use axum::{
    Router,
    extract::State,
    http::{Method, StatusCode, Uri},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::{net::TcpListener, process::Command, sync::watch};

#[derive(Default)]
pub struct Contents {
    pub objects: Vec<Value>,
    /// A part of a URL, and the status that requests for it get.
    pub refusal: Option<(&'static str, u16)>,
    /// What another writer merges into the object just before the next patch arrives.
    pub rival_patch: Option<Value>,
    /// A field of the spec that the CRD does not have.
    pub pruned: Option<&'static str>,
    /// The objects that [`Management::replace`] has stored, in order. The first has the version 2 in a watch.
    pub replaced: watch::Sender<Vec<Value>>,
}

pub struct Management {
    pub contents: Arc<Mutex<Contents>>,
    pub kubeconfig: NamedTempFile,
}

/// An object of the cluster `c` in the namespace `demo`.
pub fn object(kind: &str, name: &str, spec: Value, status: Value) -> Value {
    let labels = json!({capve::capi::CLUSTER_NAME_LABEL: "c"});
    let metadata = json!({"name": name, "namespace": "demo", "resourceVersion": "1", "labels": labels});
    json!({"apiVersion": "any/v1", "kind": kind, "metadata": metadata, "spec": spec, "status": status})
}

impl Management {
    /// Its kubeconfig's current context has the namespace `default`, and the context `demo` has `demo`.
    pub async fn with(objects: impl Into<Vec<Value>>) -> Self {
        let contents = Arc::new(Mutex::new(Contents { objects: objects.into(), ..Contents::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = json!({
            "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
            "contexts": [
                {"name": "c", "context": {"cluster": "c"}},
                {"name": "demo", "context": {"cluster": "c", "namespace": "demo"}},
            ],
            "current-context": "c",
        });
        let kubeconfig = NamedTempFile::new().unwrap();
        std::fs::write(&kubeconfig, config.to_string()).unwrap();
        tokio::spawn(
            axum::serve(listener, Router::new().fallback(answer).with_state(contents.clone())).into_future(),
        );
        Self { contents, kubeconfig }
    }

    /// Stores `new` in place of the object of its kind and name, and tells the watches.
    pub fn replace(&self, new: Value) {
        let mut contents = self.contents.lock();
        let is_same = |old: &&mut Value| {
            old["kind"] == new["kind"] && old["metadata"]["name"] == new["metadata"]["name"]
        };
        *contents.objects.iter_mut().find(is_same).unwrap() = new.clone();
        contents.replaced.send_modify(|replaced| replaced.push(new));
    }

    pub fn command(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(args).env_clear().env("KUBECONFIG", self.kubeconfig.path()).kill_on_drop(true);
        command
    }

    pub fn capve(&self, args: &[&str]) -> Command {
        self.command(env!("CARGO_BIN_EXE_capve"), args)
    }

    pub async fn run(&self, args: &[&str]) -> Output {
        self.capve(args).output().await.unwrap()
    }
}

impl Contents {
    /// Applies a merge patch to the stored `object`, if that has the resourceVersion that the patch names.
    fn patch(&mut self, object: &Value, patch: &Value) -> (StatusCode, String) {
        let stored = self.objects.iter_mut().find(|stored| *stored == object).unwrap();
        if let Some(rival) = self.rival_patch.take() {
            json_patch::merge(stored, &rival);
            stored["metadata"]["resourceVersion"] = "2".into();
        }
        let version = &patch["metadata"]["resourceVersion"];
        if !version.is_null() && *version != stored["metadata"]["resourceVersion"] {
            return failure(409);
        }
        json_patch::merge(stored, patch);
        stored["spec"].as_object_mut().unwrap().retain(|field, _| Some(field.as_str()) != self.pruned);
        (StatusCode::OK, stored.to_string())
    }
}

async fn answer(
    State(contents): State<Arc<Mutex<Contents>>>,
    method: Method,
    uri: Uri,
    body: String,
) -> (StatusCode, String) {
    let refusal = contents.lock().refusal.filter(|(part, _)| uri.to_string().contains(part));
    if let Some((_, code)) = refusal {
        return failure(code);
    }
    if uri.query().is_some_and(|query| query.contains("watch=true")) {
        return next_event(&contents, &uri).await;
    }
    let (namespace, plural, name) = match uri.path().split('/').skip(4).collect::<Vec<_>>()[..] {
        ["namespaces", namespace, plural, name] => (Some(namespace), plural, Some(name)),
        ["namespaces", namespace, plural] => (Some(namespace), plural, None),
        [plural] => (None, plural, None),
        _ => return failure(404),
    };
    let mut items = contents.lock().objects.clone();
    items.retain(|object| {
        plural_of(object) == plural
            && namespace.is_none_or(|namespace| object["metadata"]["namespace"] == namespace)
            && name.is_none_or(|name| object["metadata"]["name"] == name)
    });
    match (name, items.first()) {
        (None, _) => {
            (StatusCode::OK, json!({"metadata": {"resourceVersion": "1"}, "items": items}).to_string())
        }
        (_, Some(object)) if method == Method::PATCH => {
            contents.lock().patch(object, &serde_json::from_str(&body).unwrap())
        }
        (_, Some(object)) => (StatusCode::OK, object.to_string()),
        (_, None) => failure(404),
    }
}

/// Answers a watch with the first replacement that it has not seen. The client then watches again.
async fn next_event(contents: &Mutex<Contents>, uri: &Uri) -> (StatusCode, String) {
    let mut parameters = uri.query().unwrap().split('&');
    let seen: usize = parameters.find_map(|it| it.strip_prefix("resourceVersion=")?.parse().ok()).unwrap();
    let mut replaced = contents.lock().replaced.subscribe();
    loop {
        let all = replaced.borrow_and_update().clone();
        let mut unseen = (2..).zip(all).filter(|(version, _)| *version > seen);
        if let Some((version, mut object)) =
            unseen.find(|(_, object)| uri.path().ends_with(&format!("/{}", plural_of(object))))
        {
            object["metadata"]["resourceVersion"] = version.to_string().into();
            return (StatusCode::OK, format!("{}\n", json!({"type": "MODIFIED", "object": object})));
        }
        if replaced.changed().await.is_err() {
            return pending().await;
        }
    }
}

fn plural_of(object: &Value) -> String {
    object["kind"].as_str().unwrap().to_lowercase() + "s"
}

fn failure(code: u16) -> (StatusCode, String) {
    let status = StatusCode::from_u16(code).unwrap();
    let reason = status.canonical_reason().unwrap().replace(' ', "");
    (
        status,
        json!({"kind": "Status", "status": "Failure", "reason": reason, "message": reason, "code": code})
            .to_string(),
    )
}
