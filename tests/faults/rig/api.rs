//! Kubernetes' HTTP API, as far as the controllers use it.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use http::{Request, Response, header::CONTENT_TYPE};
use serde_json::{Value, json};

use super::{
    Rig,
    json::Meta,
    store::{Key, Kube, Refusal},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// `namespace/name`.
    pub object: String,
    /// `Normal` or `Warning`.
    pub kind: String,
    pub reason: String,
    pub note: String,
}

pub fn serve(rig: &Rig, request: &Request<Bytes>) -> Response<Bytes> {
    match answer(rig, request) {
        Ok(body) => respond(200, &body),
        Err(refusal) => {
            let code = match refusal {
                Refusal::NotFound => 404,
                Refusal::AlreadyExists | Refusal::Conflict => 409,
                Refusal::Invalid => 422,
            };
            failure(code, &refusal.to_string())
        }
    }
}

pub fn failure(code: u16, reason: &str) -> Response<Bytes> {
    respond(
        code,
        &json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": reason}),
    )
}

fn respond(code: u16, body: &Value) -> Response<Bytes> {
    Response::builder().status(code).body(serde_json::to_vec(body).unwrap().into()).unwrap()
}

fn answer(rig: &Rig, request: &Request<Bytes>) -> Result<Arc<Value>, Refusal> {
    let (kube, uri) = (&rig.kube, request.uri());
    let path: Vec<_> = uri.path().split('/').skip_while(|segment| *segment != "namespaces").collect();
    let ["namespaces", namespace, plural, rest @ ..] = &path[..] else { unimplemented!("{uri}") };
    let key = |name: &str| Key { plural: (*plural).into(), id: format!("{namespace}/{name}") };
    let mut body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
    let is_merge =
        request.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == "application/merge-patch+json");
    match (request.method().as_str(), rest) {
        _ if *plural == "events" => {
            rig.note_event(Event {
                object: format!("{namespace}/{}", body["regarding"]["name"].text()),
                kind: body["type"].text().into(),
                reason: body["reason"].text().into(),
                note: body["note"].text().into(),
            });
            Ok(Arc::new(body))
        }
        ("GET", []) => Ok(Arc::new(list(kube, namespace, plural, uri.query().unwrap_or_default()))),
        ("GET", [name]) => kube.read(&key(name)).ok_or(Refusal::NotFound),
        ("POST", []) => {
            take_status(&mut body);
            let generated = || format!("{}{}", body["metadata"]["generateName"].text(), kube.version());
            kube.insert(&key(&body["metadata"]["name"].as_str().map_or_else(generated, Into::into)), body)
        }
        ("PATCH", [name]) if is_merge => {
            take_status(&mut body);
            kube.update(&key(name), |object| json_patch::merge(object, &body))
        }
        ("PUT", [name, "status"]) => kube.update(&key(name), |object| {
            object["status"] = take_status(&mut body);
            for precondition in ["uid", "resourceVersion"] {
                object["metadata"][precondition] = body["metadata"][precondition].take();
            }
        }),
        ("DELETE", [name]) => kube.remove(&key(name), &body["preconditions"]),
        (method, _) => unimplemented!("{method} {uri}"),
    }
}

pub fn take_status(object: &mut Value) -> Value {
    object.as_object_mut().and_then(|fields| fields.remove("status")).unwrap_or_default()
}

fn list(kube: &Kube, namespace: &str, plural: &str, query: &str) -> Value {
    let query: BTreeMap<_, _> = form_urlencoded::parse(query.as_bytes()).collect();
    let terms = query.get("labelSelector").map_or("", |selector| selector).split_terminator(',');
    let is_selected = |object: &Arc<Value>| {
        object["metadata"]["namespace"] == namespace && terms.clone().all(|term| meets(object, term))
    };
    let limit = query.get("limit").map_or(usize::MAX, |limit| limit.parse().unwrap());
    let items: Vec<_> = kube.list(plural).into_iter().filter(is_selected).take(limit).collect();
    json!({"metadata": {"resourceVersion": kube.version().to_string()}, "items": items})
}

fn meets(object: &Value, term: &str) -> bool {
    match (term.split_once("!="), term.split_once('='), term.strip_prefix('!')) {
        (Some((key, value)), ..) => object.label(key) != Some(value),
        (_, Some((key, value)), _) => object.label(key) == Some(value),
        (.., Some(key)) => object.label(key).is_none(),
        _ => object.label(term).is_some(),
    }
}
