//! Clusters, Machines and MachinePools.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, Resource};
use serde::{Deserialize, Serialize};

use crate::api::{cluster::Endpoint, conditions::find};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Reference {
    pub api_group: String,
    pub kind: String,
    pub name: String,
}

impl Reference {
    /// The name, if this refers to a `K`.
    pub fn name_of<K: Resource<DynamicType = ()>>(&self) -> Option<&str> {
        (self.kind == K::kind(&()) && self.api_group == K::group(&())).then_some(&self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Named {
    pub name: String,
}

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "cluster.x-k8s.io", version = "v1beta2", kind = "Cluster", namespaced)]
#[kube(status = "ClusterStatus", schema = "disabled")]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterSpec {
    pub paused: bool,
    pub infrastructure_ref: Reference,
    pub control_plane_endpoint: Endpoint,
    pub cluster_network: ClusterNetwork,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterNetwork {
    pub api_server_port: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterStatus {
    pub failure_domains: Vec<ClusterDomain>,
    pub initialization: ClusterInitialization,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterDomain {
    pub name: String,
    pub control_plane: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterInitialization {
    pub infrastructure_provisioned: bool,
    pub control_plane_initialized: bool,
}

impl Cluster {
    pub fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    pub fn initialization(&self) -> ClusterInitialization {
        self.status.as_ref().map(|status| status.initialization.clone()).unwrap_or_default()
    }
}

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "cluster.x-k8s.io", version = "v1beta2", kind = "Machine", namespaced)]
#[kube(status = "MachineStatus", schema = "disabled")]
#[serde(default, rename_all = "camelCase")]
pub struct MachineSpec {
    pub cluster_name: String,
    pub bootstrap: Bootstrap,
    pub infrastructure_ref: Reference,
    pub version: Option<String>,
    pub failure_domain: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Bootstrap {
    pub config_ref: Option<Reference>,
    pub data_secret_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineStatus {
    pub node_ref: Option<Named>,
    pub node_info: Option<NodeInfo>,
    pub conditions: Vec<Condition>,
    pub deprecated: Deprecated,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeInfo {
    #[serde(rename = "bootID")]
    pub boot_id: String,
}

/// Where the failure of a provider on the older contract shows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Deprecated {
    pub v1beta1: V1Beta1Failure,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct V1Beta1Failure {
    pub failure_message: Option<String>,
}

impl Machine {
    /// The conditions that controllers read. Their cache keeps no others, and of one that is true only that it is.
    pub(crate) const CONDITIONS_READ: [&str; 9] = [
        "APIServerPodHealthy",
        "Available",
        "BootstrapConfigReady",
        "EtcdMemberHealthy",
        "EtcdPodHealthy",
        "HealthCheckSucceeded",
        "NodeReady",
        "OwnerRemediated",
        "UpToDate",
    ];

    pub fn failure_message(&self) -> Option<&str> {
        self.status.as_ref()?.deprecated.v1beta1.failure_message.as_deref()
    }

    /// Whether its Node is Ready, and its control-plane provider finds no fault with etcd or the API server on it.
    pub(crate) fn is_healthy(&self) -> bool {
        let holds = |kind| find(self.conditions(), kind).map(|condition| condition.status == "True");
        holds("NodeReady") == Some(true)
            && ["EtcdMemberHealthy", "EtcdPodHealthy", "APIServerPodHealthy"]
                .into_iter()
                .all(|kind| holds(kind) != Some(false))
    }

    pub(crate) fn boot_id(&self) -> Option<&str> {
        Some(&self.status.as_ref()?.node_info.as_ref()?.boot_id)
    }

    pub(crate) fn node_name(&self) -> Option<&str> {
        Some(&self.status.as_ref()?.node_ref.as_ref()?.name)
    }

    pub fn has_node(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.node_ref.is_some())
    }

    pub fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }
}

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "cluster.x-k8s.io",
    version = "v1beta2",
    kind = "MachinePool",
    namespaced,
    schema = "disabled"
)]
#[serde(default, rename_all = "camelCase")]
pub struct MachinePoolSpec {
    pub cluster_name: String,
    pub replicas: Option<u32>,
    pub failure_domains: Vec<String>,
    pub template: MachineTemplate,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MachineTemplate {
    pub spec: MachineSpec,
}
