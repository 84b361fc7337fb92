//! What is particular to the provider under load. Another provider needs another such file.

use std::sync::Arc;

use anyhow::Result;
use capve_lab::{Lab, Object};
use kube::core::{ApiResource, GroupVersionKind};
use pve_sim::Sim;
use serde_json::{Value, json};

pub const GROUP: &str = "infrastructure.cluster.x-k8s.io";
pub const VERSION: &str = "v1alpha1";
pub const CLUSTER_KIND: &str = "PveCluster";
pub const MACHINE_KIND: &str = "PveMachine";

pub fn machine_resource() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, VERSION, MACHINE_KIND))
}

/// Starts the provider with its default flags, for the lab's namespace, and gives its process id.
pub async fn start(lab: &Arc<Lab>) -> Result<u32> {
    Ok(lab.start_controller(&[]).await?.pid())
}

pub fn cluster_spec(credentials: &str) -> Value {
    json!({
        "controlPlaneEndpoint": { "host": "192.0.2.10", "port": 6443 },
        "credentialsRef": { "name": credentials },
    })
}

pub fn machine_spec() -> Value {
    json!({
        "source": { "template": { "name": "k8s-template" } },
        "cpu": { "cores": 2 },
        "memory": { "size": "2Gi" },
        "rootDisk": { "size": "20Gi" },
        "interfaces": [{ "bridge": "vmbr0" }],
    })
}

pub fn machine_spec_with_pool(pool: &str) -> Value {
    let mut spec = machine_spec();
    spec["interfaces"][0]["addressesFromPools"] =
        json!([{ "apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": pool }]);
    spec
}

pub fn says_bootstrap_failed(machine: &Object) -> bool {
    machine.condition("Ready").reason == "BootstrapFailed"
}

/// How many ISOs with bootstrap data are still on Proxmox's storage, and are yet to be cleaned up.
pub fn seeds_with_secrets(proxmox: &Sim) -> usize {
    let volumes = proxmox.volumes();
    volumes.iter().filter(|volume| volume.content == "iso" && !volume.volid.ends_with("-clean.iso")).count()
}
