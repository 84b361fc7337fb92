//! Objects that a scenario may still change before they are created.

use anyhow::Result;
use serde_json::{Value, json};

use crate::Kube;
use crate::template::do_without_kubelet;

#[must_use = "nothing exists until `create` is called"]
pub struct Draft {
    kube: Kube,
    pub objects: Vec<Value>,
    has_kubelets: bool,
}

impl Draft {
    pub fn new(kube: &Kube, objects: Vec<Value>) -> Self {
        Self { kube: kube.clone(), objects, has_kubelets: false }
    }

    /// A draft for real guests, which is created as it stands.
    pub(crate) fn unchanged(kube: &Kube, objects: Vec<Value>) -> Self {
        Self { has_kubelets: true, ..Self::new(kube, objects) }
    }

    /// Merges `patch` into every object of a kind; `null` removes a field.
    #[track_caller]
    pub fn patch(self, kind: &str, patch: Value) -> Self {
        self.patch_named(kind, "", patch)
    }

    /// The same for those whose names end in `suffix`.
    #[track_caller]
    pub fn patch_named(mut self, kind: &str, suffix: &str, patch: Value) -> Self {
        let named =
            |object: &Value| object["metadata"]["name"].as_str().is_some_and(|name| name.ends_with(suffix));
        let chosen = self.objects.iter_mut().filter(|object| object["kind"] == kind && named(object));
        let patched = chosen.map(|object| json_patch::merge(object, &patch)).count();
        assert!(patched > 0, "the draft has no {kind} named *{suffix}");
        self
    }

    /// Merges `spec` into the spec of every object of a kind.
    #[track_caller]
    pub fn spec(self, kind: &str, spec: Value) -> Self {
        self.patch(kind, json!({ "spec": spec }))
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        for object in &mut self.objects {
            object["metadata"]["labels"][key] = json!(value);
        }
        self
    }

    pub fn with(mut self, object: Value) -> Self {
        self.objects.push(object);
        self
    }

    pub fn without(mut self, kind: &str) -> Self {
        self.objects.retain(|object| object["kind"] != kind);
        self
    }

    pub async fn create(mut self) -> Result<()> {
        // Cluster API waits 30 s before it looks again for a referent that it missed, so referrers come last.
        self.objects.sort_by_key(|object| {
            ["Cluster", "MachinePool", "Machine"].iter().position(|kind| object["kind"] == *kind)
        });
        if !self.has_kubelets {
            self.objects.iter_mut().for_each(do_without_kubelet);
        }
        for object in &self.objects {
            let spec = &object["spec"];
            if object["kind"] == "Cluster" && spec["controlPlaneRef"].is_null() && spec["topology"].is_null()
            {
                self.create_initialized(object.clone()).await?;
            } else {
                self.kube.create(object).await?;
            }
        }
        Ok(())
    }

    /// Cluster API watches no Nodes and checks no workers before the control plane is up, so a cluster that has
    /// none is declared up. It is paused meanwhile, or Cluster API's first status could overwrite that.
    async fn create_initialized(&self, mut cluster: Value) -> Result<()> {
        let paused = std::mem::replace(&mut cluster["spec"]["paused"], json!(true));
        let cluster = self.kube.create(&cluster).await?;
        let status = json!({
            "initialization": { "controlPlaneInitialized": true },
            "conditions": [{
                "type": "ControlPlaneInitialized",
                "status": "True",
                "reason": "Initialized",
                "message": "",
                "lastTransitionTime": cluster["metadata"]["creationTimestamp"],
            }],
        });
        self.kube.patch_status("Cluster", cluster.name(), status).await?;
        self.kube.patch("Cluster", cluster.name(), json!({ "spec": { "paused": paused } })).await?;
        Ok(())
    }
}
