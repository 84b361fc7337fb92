//! MachineDeployments.

use kube::CustomResource;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "cluster.x-k8s.io", version = "v1beta2", kind = "MachineDeployment")]
#[kube(namespaced, schema = "disabled")]
#[serde(default)]
pub struct MachineDeploymentSpec {
    pub replicas: usize,
    rollout: Value,
}

impl MachineDeploymentSpec {
    /// Whether it may have a machine more than its replicas. Cluster API fills in `maxSurge` for a rolling update.
    pub fn may_surge(&self) -> bool {
        let surge = &self.rollout["strategy"]["rollingUpdate"]["maxSurge"];
        !surge.is_null() && *surge != 0 && *surge != "0%"
    }
}
