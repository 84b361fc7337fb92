//! Reading an object's JSON.

use serde_json::{Value, json};

pub trait Meta {
    /// The string, or `""`.
    fn text(&self) -> &str;
    fn items(&self) -> &[Value];
    fn name(&self) -> &str;
    /// `namespace/name`.
    fn id(&self) -> String;
    /// The id of the object called `name` in the same namespace.
    fn beside(&self, name: &str) -> String;
    fn is_deleting(&self) -> bool;
    fn finalizers(&self) -> &[Value];
    fn owners(&self) -> &[Value];
    fn label(&self, key: &str) -> Option<&str>;
    fn annotation(&self, key: &str) -> Option<&str>;
    fn condition(&self, kind: &str) -> &Value;
    fn is_ready(&self) -> bool;
    /// An owner reference to this object.
    fn as_owner(&self) -> Value;
}

impl Meta for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }

    fn name(&self) -> &str {
        self["metadata"]["name"].text()
    }

    fn id(&self) -> String {
        self.beside(self.name())
    }

    fn beside(&self, name: &str) -> String {
        format!("{}/{name}", self["metadata"]["namespace"].text())
    }

    fn is_deleting(&self) -> bool {
        !self["metadata"]["deletionTimestamp"].is_null()
    }

    fn finalizers(&self) -> &[Value] {
        self["metadata"]["finalizers"].items()
    }

    fn owners(&self) -> &[Value] {
        self["metadata"]["ownerReferences"].items()
    }

    fn label(&self, key: &str) -> Option<&str> {
        self["metadata"]["labels"][key].as_str()
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self["metadata"]["annotations"][key].as_str()
    }

    fn condition(&self, kind: &str) -> &Value {
        let mut conditions = self["status"]["conditions"].items().iter();
        conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
    }

    fn is_ready(&self) -> bool {
        self.condition("Ready")["status"] == "True"
    }

    fn as_owner(&self) -> Value {
        json!({
            "apiVersion": self["apiVersion"],
            "kind": self["kind"],
            "name": self.name(),
            "uid": self["metadata"]["uid"],
            "controller": true,
        })
    }
}

/// `base` with `patch` merged in.
pub fn merged(mut base: Value, patch: &Value) -> Value {
    json_patch::merge(&mut base, patch);
    base
}
