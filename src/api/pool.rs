//! `PveMachinePool`: like machines, one `PveMachine` each.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::Condition};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{EnumIter, IntoStaticStr};

use super::{Initialization, PveMachineSpec, conditions::one_line, template::NodeInfo};

/// On a member: its PveMachinePool.
pub const POOL_LABEL: &str = "pve.infrastructure.cluster.x-k8s.io/pool";

/// On a member: the Kubernetes version that it was made for.
pub const VERSION_ANNOTATION: &str = "pve.infrastructure.cluster.x-k8s.io/kubernetes-version";

/// The most replicas. With as large a surge, their providerIDs still fit Cluster API's list.
pub const MAX_MEMBERS: u32 = 5000;

/// Like machines, one PveMachine per replica of the MachinePool.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "infrastructure.cluster.x-k8s.io",
    version = "v1alpha1",
    kind = "PveMachinePool",
    namespaced,
    status = "PveMachinePoolStatus",
    derive = "PartialEq",
    doc = "PveMachinePool is the set of Proxmox VMs that backs a Cluster API MachinePool.",
    printcolumn(
        name = "Cluster",
        type_ = "string",
        json_path = r".metadata.labels.cluster\.x-k8s\.io/cluster-name"
    ),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".status.replicas"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].status"
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].reason"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct PveMachinePoolSpec {
    /// A PveMachine's spec. A change here, or of the MachinePool's version, rolls the machines, except in the fields that may change on a live one.
    #[schemars(extend("x-kubernetes-validations" = [super::template::no_provider_id()]))]
    pub template: PveMachineSpec,
    /// How the machines are rolled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strategy: Option<Strategy>,
    /// The providerIDs of the pool's machines. Written by the controller.
    #[serde(rename = "providerIDList", default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10000), inner(length(min = 1, max = 512)))]
    pub provider_id_list: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.maxSurge) || self.maxSurge > 0 || (has(self.maxUnavailable) && self.maxUnavailable > 0)",
    "message": "maxSurge and maxUnavailable cannot both be 0, or no machine could be replaced",
}]))]
pub struct Strategy {
    /// How many machines there may be beyond the replicas. Omitted: 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 10000))]
    pub max_surge: Option<u32>,
    /// How many of the replicas may be unavailable. Omitted: 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 10000))]
    pub max_unavailable: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PveMachinePoolStatus {
    /// `provisioned` is set once the pool can make machines.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initialization: Option<Initialization>,
    /// The same as `initialization.provisioned`; Cluster API reads only this one for pools.
    #[serde(default)]
    pub ready: bool,
    /// The number of machines whose VM has started.
    #[serde(default)]
    pub replicas: u32,
    /// `PveMachine`: asks Cluster API for a Machine per replica.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub infrastructure_machine_kind: Option<String>,
    /// One machine's resources, for scaling from zero.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub capacity: BTreeMap<String, Quantity>,
    /// One machine's architecture and operating system, for scaling from zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_info: Option<NodeInfo>,
    /// `Ready` and `Paused`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

/// What a pool's `Ready` says. Its reasons are not a machine's [`Reason`](super::Reason)s, and neither passes for the other.
#[derive(Clone, Debug, PartialEq)]
pub enum PoolState {
    Progress(PoolProgress, String),
    Failure(PoolFailure, String),
}

#[derive(Clone, Copy, Debug, PartialEq, EnumIter, IntoStaticStr)]
pub enum PoolProgress {
    Ready,
    WaitingForOwner,
    WaitingForMachines,
    RollingOut,
    ScalingDown,
    Deleting,
}

/// The gravest first. None goes into `status.failureReason`, which makes Cluster API's MachinePool controller panic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter, IntoStaticStr)]
pub enum PoolFailure {
    InvalidConfiguration,
    /// The API server refuses to make or change a member.
    MachinesRefused,
    MachinesFailedBootstrap,
    /// Members report some other trouble.
    MachinesInTrouble,
    /// Members fail a MachineHealthCheck.
    MachinesUnhealthy,
    /// The management cluster's API server refused or failed a request of ours.
    KubernetesError,
}

impl PoolState {
    pub fn is_ready(&self) -> bool {
        matches!(self, Self::Progress(PoolProgress::Ready, _))
    }

    pub fn reason(&self) -> &'static str {
        match self {
            Self::Progress(progress, _) => progress.into(),
            Self::Failure(failure, _) => failure.into(),
        }
    }

    /// As on a machine, it starts with the reason unless all is well.
    pub fn message(&self) -> String {
        let (Self::Progress(_, detail) | Self::Failure(_, detail)) = self;
        if self.is_ready() { one_line(detail) } else { one_line(&format!("{}: {detail}", self.reason())) }
    }
}
