//! The templates that Cluster API makes our other kinds from.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{PveClusterSpec, PveMachinePoolSpec, PveMachineSpec};

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "infrastructure.cluster.x-k8s.io",
    version = "v1alpha1",
    kind = "PveMachineTemplate",
    namespaced,
    status = "CapacityStatus",
    doc = "PveMachineTemplate describes the PveMachines of a control plane or MachineDeployment."
)]
pub struct PveMachineTemplateSpec {
    /// What each PveMachine starts as. In its spec only `onFailure`, `timeouts` and `bootstrapCheck` may change, and existing machines follow them.
    #[schemars(extend("x-kubernetes-validations" = [
        {"rule": "!has(self.spec.providerID)", "message": NO_PROVIDER_ID},
    ]))]
    pub template: Template<PveMachineSpec>,
}

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "infrastructure.cluster.x-k8s.io",
    version = "v1alpha1",
    kind = "PveClusterTemplate",
    namespaced,
    doc = "PveClusterTemplate describes the PveClusters of a ClusterClass."
)]
pub struct PveClusterTemplateSpec {
    /// What each PveCluster starts as.
    pub template: Template<PveClusterSpec>,
}

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "infrastructure.cluster.x-k8s.io",
    version = "v1alpha1",
    kind = "PveMachinePoolTemplate",
    namespaced,
    status = "CapacityStatus",
    doc = "PveMachinePoolTemplate describes the PveMachinePools of a ClusterClass."
)]
pub struct PveMachinePoolTemplateSpec {
    /// What each PveMachinePool starts as.
    pub template: Template<PveMachinePoolSpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Template<Spec> {
    /// Labels and annotations for the objects made from this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Metadata>,
    pub spec: Spec,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Metadata {
    /// Labels.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Annotations.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

/// What the cluster autoscaler needs in order to scale from zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CapacityStatus {
    /// One machine's resources.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub capacity: BTreeMap<String, Quantity>,
    /// One machine's architecture and operating system.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_info: Option<NodeInfo>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeInfo {
    /// `amd64` or `arm64`.
    pub architecture: String,
    /// `linux` or `windows`.
    pub operating_system: String,
}

const NO_PROVIDER_ID: &str = "remove providerID: the controller gives each machine its own";

pub(super) fn no_provider_id() -> Value {
    json!({"rule": "!has(self.providerID)", "message": NO_PROVIDER_ID})
}
