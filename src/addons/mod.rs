//! What makes a new cluster usable: manifests that a ClusterResourceSet hands to it. No I/O.

mod catalog;
mod installer;

use serde_json::{Value, json};

pub(crate) use self::catalog::{Csi, cilium, csi, flannel, services};
use crate::{api::MADE_FOR_LABEL, blueprint::Blueprint};

/// The most that a Secret holds.
pub(crate) const MAX_MANIFEST_BYTES: usize = 1 << 20;

/// A manifest may hold a token, so there is no `Debug`.
pub(crate) struct Addon {
    /// Unique within its cluster. An add-on of the same name replaces an earlier one.
    pub name: String,
    manifest: String,
    strategy: &'static str,
}

impl Addon {
    /// One that is applied again whenever it changes.
    pub fn new(name: &str, manifest: String) -> Self {
        Self { name: name.into(), manifest, strategy: "Reconcile" }
    }

    fn of(name: &str, objects: impl IntoIterator<Item = Value>) -> Self {
        // Cluster API takes a text that starts with a bracket for a JSON list of objects.
        Self::new(name, format!("{:#}\n", Value::from_iter(objects)))
    }

    pub fn object_name(cluster: &str, addon: &str) -> String {
        format!("{cluster}-{addon}")
    }

    /// The Secret with the manifest, and the set that applies it to the cluster.
    pub fn objects(&self, cluster: &Blueprint) -> [Value; 2] {
        let name = Self::object_name(&cluster.name, &self.name);
        let metadata = json!({ "name": name, "namespace": cluster.namespace });
        [
            json!({
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": metadata,
                "type": "addons.cluster.x-k8s.io/resource-set",
                "stringData": { "manifest": self.manifest },
            }),
            json!({
                "apiVersion": "addons.cluster.x-k8s.io/v1beta2",
                "kind": "ClusterResourceSet",
                "metadata": metadata,
                "spec": {
                    "clusterSelector": { "matchLabels": { MADE_FOR_LABEL: cluster.name } },
                    "resources": [{ "kind": "Secret", "name": name }],
                    "strategy": self.strategy,
                },
            }),
        ]
    }
}
