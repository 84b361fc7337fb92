//! The load: one cluster, and machines in it.
//!
//! It stands in for Cluster API's managers, whose own work would swamp the provider's. It sets owners and labels,
//! writes bootstrap data, and gives a Machine its nodeRef and conditions once its guest has joined.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use capve_lab::{Lab, Object, Plane, scenario};
use pve_sim::{Boot, Joined, Script, World};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::provider::{self, CLUSTER_KIND, MACHINE_KIND};

const CAPI: &str = "cluster.x-k8s.io/v1beta2";
const CLUSTER: &str = "bench";
const JOIN_DATA: &str = include_str!("../../hack/lab/src/join.cloud-config");

/// What Cluster API 1.11 and later put on a healthy worker's Machine. Whoever watches Machines pays for them.
const MACHINE_CONDITIONS: [&str; 9] = [
    "Available",
    "Ready",
    "UpToDate",
    "BootstrapConfigReady",
    "InfrastructureReady",
    "NodeHealthy",
    "NodeReady",
    "HealthCheckSucceeded",
    "Paused",
];

/// A Proxmox, a namespace with a provisioned cluster, and a provider of their own.
pub struct Load {
    pub lab: Arc<Lab>,
    pub provider_pid: u32,
}

impl Load {
    pub async fn start(plane: &Arc<Plane>, namespace: &str, world: World) -> Result<Self> {
        let lab =
            Arc::new(scenario().in_plane(plane).world(world).without_controller().start(namespace).await?);
        lab.pve.keep_calls(false);
        let load = Self { provider_pid: provider::start(&lab).await?, lab };
        load.create_cluster().await?;
        Ok(load)
    }

    /// Chooses how each guest's first boot goes.
    pub fn guests(&self, script: impl Fn(&Boot) -> Script + Send + Sync + 'static) {
        let lab = Arc::downgrade(&self.lab);
        self.lab.pve.set_guests(move |boot: &Boot| {
            let lab = lab.clone();
            let join = move |guest: &Joined| {
                let (Some(lab), name) = (lab.upgrade(), guest.name.clone()) else { return };
                tokio::spawn(async move {
                    if let Err(error) = link_node(&lab, &name).await {
                        eprintln!("{name} gets no nodeRef: {error:#}");
                    }
                });
            };
            script(boot).on_joined(join).guest()
        });
    }

    async fn create_cluster(&self) -> Result<()> {
        let lab = &self.lab;
        lab.create(&lab.pve.credentials("credentials")).await?;
        let spec = json!({ "infrastructureRef": reference(CLUSTER_KIND, CLUSTER) });
        let cluster = lab.create(&object(CAPI, "Cluster", CLUSTER, spec)).await?;
        lab.create(&owned(&cluster, CLUSTER_KIND, provider::cluster_spec("credentials"))).await?;
        lab.wait(CLUSTER_KIND, CLUSTER, "to be provisioned", is_provisioned).await?;
        let initialization = json!({ "infrastructureProvisioned": true, "controlPlaneInitialized": true });
        lab.patch_status("Cluster", CLUSTER, json!({ "initialization": initialization })).await.map(drop)
    }

    pub async fn create_machine(&self, name: &str) -> Result<()> {
        self.create_machine_from(name, provider::machine_spec()).await
    }

    pub async fn create_machine_from(&self, name: &str, our_spec: Value) -> Result<()> {
        let data =
            json!({ "format": "cloud-config", "value": JOIN_DATA.replace("ENDPOINT", "192.0.2.10:6443") });
        let secret =
            json!({ "apiVersion": "v1", "kind": "Secret", "metadata": { "name": name }, "stringData": data });
        self.lab.create(&secret).await?;
        let config =
            json!({ "apiGroup": "bootstrap.cluster.x-k8s.io", "kind": "KubeadmConfig", "name": name });
        let spec = json!({
            "clusterName": CLUSTER,
            "version": "v1.34.3",
            "bootstrap": { "configRef": config, "dataSecretName": name },
            "infrastructureRef": reference(MACHINE_KIND, name),
        });
        let mut machine = object(CAPI, "Machine", name, spec);
        for (label, value) in [("deployment-name", "workers"), ("set-name", "workers-7c5f9")] {
            machine["metadata"]["labels"][format!("cluster.x-k8s.io/{label}")] = value.into();
        }
        let mut ours = owned(&self.lab.create(&machine).await?, MACHINE_KIND, our_spec);
        ours["metadata"]["annotations"] = json!({
            "cluster.x-k8s.io/cloned-from-name": "workers",
            "cluster.x-k8s.io/cloned-from-groupkind": format!("{MACHINE_KIND}Template.{}", provider::GROUP),
        });
        self.lab.create(&ours).await.map(drop)
    }

    /// Deletes in Cluster API's order: the Machine and its data outlive the provider's object.
    pub async fn delete_machine(&self, name: &str) -> Result<()> {
        self.lab.delete(MACHINE_KIND, name).await?;
        self.lab.wait_gone(MACHINE_KIND, name).await?;
        self.lab.delete("Machine", name).await?;
        self.lab.delete("Secret", name).await
    }
}

/// Cluster API looks for a machine's Node only once the provider calls it provisioned.
async fn link_node(lab: &Lab, name: &str) -> Result<()> {
    let mut ours = lab.get(MACHINE_KIND, name).await?;
    while !is_provisioned(&ours) {
        sleep(Duration::from_millis(250)).await;
        ours = lab.get(MACHINE_KIND, name).await?;
    }
    let at = &ours["metadata"]["creationTimestamp"];
    let conditions = MACHINE_CONDITIONS.map(|kind| {
        let (status, reason) = if kind == "Paused" { ("False", "NotPaused") } else { ("True", kind) };
        json!({ "type": kind, "status": status, "reason": reason, "message": "", "lastTransitionTime": at })
    });
    let status = json!({ "phase": "Running", "nodeRef": { "name": name }, "conditions": conditions });
    lab.patch_status("Machine", name, status).await.map(drop)
}

fn is_provisioned(object: &Object) -> bool {
    object["status"]["initialization"]["provisioned"] == true
}

fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({ "name": name, "labels": { "cluster.x-k8s.io/cluster-name": CLUSTER } });
    json!({ "apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec })
}

/// The provider's object for `owner`.
fn owned(owner: &Object, kind: &str, spec: Value) -> Value {
    let mut object = object(&format!("{}/{}", provider::GROUP, provider::VERSION), kind, owner.name(), spec);
    object["metadata"]["labels"] = owner["metadata"]["labels"].clone();
    object["metadata"]["ownerReferences"] = json!([{
        "apiVersion": CAPI,
        "kind": owner.kind(),
        "name": owner.name(),
        "uid": owner["metadata"]["uid"],
        "controller": true,
    }]);
    object
}

fn reference(kind: &str, name: &str) -> Value {
    json!({ "apiGroup": provider::GROUP, "kind": kind, "name": name })
}
