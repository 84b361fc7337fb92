//! One Kubernetes object as JSON, and the parts of it that every kind has.

use std::{fmt, ops::Deref};

use serde_json::{Value, json};

use crate::capi::{CLUSTER_NAME_LABEL, PAUSED_ANNOTATION};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Object(pub Value);

impl Object {
    /// The string at a JSON pointer. It is empty if there is none.
    pub fn text(&self, pointer: &str) -> &str {
        self.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    /// The list at a JSON pointer. It is empty if there is none.
    pub fn items(&self, pointer: &str) -> &[Value] {
        self.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    pub fn kind(&self) -> &str {
        self.text("/kind")
    }

    pub fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self["metadata"]["annotations"][key].as_str()
    }

    pub fn cluster_name(&self) -> Option<&str> {
        self["metadata"]["labels"][CLUSTER_NAME_LABEL].as_str().or(self["spec"]["clusterName"].as_str())
    }

    pub fn is_deleting(&self) -> bool {
        self["metadata"]["deletionTimestamp"].is_string()
    }

    /// Whether the object itself is paused, as opposed to its Cluster.
    pub fn has_pause(&self) -> bool {
        self.annotation(PAUSED_ANNOTATION).is_some()
    }

    pub fn owners(&self) -> &[Value] {
        self.items("/metadata/ownerReferences")
    }

    pub fn is_owned_by(&self, owner: &Self) -> bool {
        self.owners().iter().any(|reference| owner.is_named_by(reference))
    }

    pub fn is_named_by(&self, reference: &Value) -> bool {
        reference["uid"] == self["metadata"]["uid"]
    }

    /// An owner reference to this object.
    pub fn as_owner(&self) -> Value {
        json!({"apiVersion": self["apiVersion"], "kind": self.kind(), "name": self.name(), "uid": self["metadata"]["uid"]})
    }

    /// The same, for the one owner that controls its dependant.
    pub fn as_controller(&self) -> Value {
        let mut reference = self.as_owner();
        (reference["controller"], reference["blockOwnerDeletion"]) = (true.into(), true.into());
        reference
    }

    pub fn condition(&self, kind: &str) -> Option<&Value> {
        self.items("/status/conditions").iter().find(|condition| condition["type"] == kind)
    }

    /// Whether a condition is true.
    pub fn is(&self, kind: &str) -> bool {
        self.condition(kind).is_some_and(|condition| condition["status"] == "True")
    }

    /// Whether a condition is true of the object's present spec.
    pub fn is_now(&self, kind: &str) -> bool {
        let generation = &self["metadata"]["generation"];
        self.is(kind) && self.condition(kind).is_some_and(|it| it["observedGeneration"] == *generation)
    }

    /// The object without what the API server keeps for itself, and without a Secret's values.
    pub fn for_saving(&self) -> Value {
        let mut saved = self.0.clone();
        saved.as_object_mut().and_then(|fields| fields.remove("data"));
        if let Some(metadata) = saved["metadata"].as_object_mut() {
            metadata.remove("managedFields");
            // `kubectl apply` leaves a copy of a Secret's values in an annotation.
            if self.kind() == "Secret" {
                metadata.remove("annotations");
            }
        }
        saved
    }
}

impl Deref for Object {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind(), self.name())
    }
}
