//! A management cluster that only holds objects, for the commands that need nothing but a kubeconfig.

use std::{future::pending, process::Output, sync::Arc};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, Uri},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::{net::TcpListener, process::Command};

#[derive(Default)]
pub struct Contents {
    pub objects: Vec<Value>,
    /// A part of a URL, and the status that requests for it get.
    pub refusal: Option<(&'static str, u16)>,
}

pub struct Management {
    pub contents: Arc<Mutex<Contents>>,
    pub kubeconfig: NamedTempFile,
}

/// An object of the cluster `c` in the namespace `demo`.
pub fn object(kind: &str, name: &str, spec: Value, status: Value) -> Value {
    let metadata =
        json!({"name": name, "namespace": "demo", "labels": {capve::capi::CLUSTER_NAME_LABEL: "c"}});
    json!({"apiVersion": "any/v1", "kind": kind, "metadata": metadata, "spec": spec, "status": status})
}

impl Management {
    /// Its kubeconfig's current context has the namespace `default`, and the context `demo` has `demo`.
    pub async fn with(objects: impl Into<Vec<Value>>) -> Self {
        let contents = Arc::new(Mutex::new(Contents { objects: objects.into(), refusal: None }));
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

async fn answer(State(contents): State<Arc<Mutex<Contents>>>, uri: Uri) -> (StatusCode, String) {
    let refusal = contents.lock().refusal.filter(|(part, _)| uri.to_string().contains(part));
    if let Some((_, code)) = refusal {
        return failure(code);
    }
    if uri.query().is_some_and(|query| query.contains("watch=true")) {
        return pending().await;
    }
    let (namespace, plural, name) = match uri.path().split('/').skip(4).collect::<Vec<_>>()[..] {
        ["namespaces", namespace, plural, name] => (Some(namespace), plural, Some(name)),
        ["namespaces", namespace, plural] => (Some(namespace), plural, None),
        [plural] => (None, plural, None),
        _ => return failure(404),
    };
    let mut items = contents.lock().objects.clone();
    items.retain(|object| {
        object["kind"].as_str().unwrap().to_lowercase() + "s" == plural
            && namespace.is_none_or(|namespace| object["metadata"]["namespace"] == namespace)
            && name.is_none_or(|name| object["metadata"]["name"] == name)
    });
    match (name, items.first()) {
        (None, _) => {
            (StatusCode::OK, json!({"metadata": {"resourceVersion": "1"}, "items": items}).to_string())
        }
        (_, Some(object)) => (StatusCode::OK, object.to_string()),
        (_, None) => failure(404),
    }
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
