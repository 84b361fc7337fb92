//! Kubernetes objects as JSON. The lab shares no types with the provider, so it sees what a user sees.

use std::fs;
use std::ops::Deref;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Clone, Debug, Deserialize, PartialEq)]
pub struct Object(pub Value);

/// All fields are empty if the object has no such condition.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Condition {
    pub status: String,
    pub reason: String,
    pub message: String,
}

impl Object {
    /// The string at a JSON pointer such as `/status/phase`; empty if there is none.
    pub fn text(&self, pointer: &str) -> &str {
        self.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    /// The list at a JSON pointer; empty if there is none.
    pub fn items(&self, pointer: &str) -> &[Value] {
        self.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    pub fn kind(&self) -> &str {
        self.text("/kind")
    }

    pub fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    pub fn condition(&self, type_: &str) -> Condition {
        let found = self.items("/status/conditions").iter().find(|condition| condition["type"] == type_);
        found.and_then(|condition| Condition::deserialize(condition).ok()).unwrap_or_default()
    }

    /// Whether a condition is True.
    pub fn is(&self, type_: &str) -> bool {
        self.condition(type_).status == "True"
    }
}

impl Deref for Object {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

/// A namespaced CRD whose objects may have any fields, for a program that the lab does not run.
pub(crate) fn loose_crd(api_version: &str, kind: &str) -> Value {
    let ((group, version), plural) =
        (api_version.split_once('/').unwrap_or_default(), kind.to_lowercase() + "s");
    let schema =
        json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": { "name": format!("{plural}.{group}") },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": { "kind": kind, "plural": plural },
            "versions": [
                { "name": version, "served": true, "storage": true, "schema": schema, "subresources": { "status": {} } },
            ],
        },
    })
}

/// The objects of a YAML stream.
pub fn parse_manifests(yaml: &str) -> Result<Vec<Value>> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(yaml)?;
    Ok(documents.into_iter().filter(Value::is_object).collect())
}

/// The objects of a YAML file, or of all such files in a folder.
pub(crate) fn read_manifests(path: &Path) -> Result<Vec<Value>> {
    let read = || {
        if !path.is_dir() {
            return parse_manifests(&fs::read_to_string(path)?);
        }
        let mut objects = Vec::new();
        for entry in fs::read_dir(path)? {
            let file = entry?.path();
            if file.extension().is_some_and(|extension| extension == "yaml") {
                objects.extend(read_manifests(&file)?);
            }
        }
        Ok(objects)
    };
    read().with_context(|| format!("reading {}", path.display()))
}
