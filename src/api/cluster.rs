//! `PveCluster`: where a cluster's VMs go, and how Proxmox is reached.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use super::failure::RecentFailure;
use super::{
    Initialization,
    failure::MAX_FAILURES,
    machine::{Settings, VmidRange},
    names::{Ip, Name, PoolName},
    network::PoolRef,
    source::Source,
};

pub const DEFAULT_API_PORT: u16 = 6443;

/// Where a cluster's VMs go. Every field is optional.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "infrastructure.cluster.x-k8s.io",
    version = "v1alpha1",
    kind = "PveCluster",
    namespaced,
    status = "PveClusterStatus",
    derive = "PartialEq",
    doc = "PveCluster is the Proxmox side of a Cluster API Cluster.",
    printcolumn(
        name = "Cluster",
        type_ = "string",
        json_path = r".metadata.labels.cluster\.x-k8s\.io/cluster-name"
    ),
    printcolumn(name = "Endpoint", type_ = "string", json_path = ".spec.controlPlaneEndpoint.host"),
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
    printcolumn(
        name = "Proxmox",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='ProxmoxAvailable')].reason"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct PveClusterSpec {
    /// Where the Kubernetes API is reached. Set once; it may come later, from a hosted control plane.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_plane_endpoint: Option<Endpoint>,
    /// An IPAM pool to take the endpoint's address from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_plane_endpoint_from_pool: Option<PoolRef>,
    /// A Secret in the same namespace with the Proxmox credentials. Omitted: the one given at install.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credentials_ref: Option<SecretRef>,
    /// The name of this Proxmox cluster for the Proxmox CCM and CSI plugin; guests get it as `region`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub region: Option<Name>,
    /// The hosts that VMs may run on. Omitted: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128))]
    pub hosts: Vec<Name>,
    /// Groups of hosts that fail together. Omitted: none are published, and siblings are still spread.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub failure_domains: Vec<FailureDomain>,
    /// Hosts that get no new machines. `capve cordon`, `drain` and `uncordon` edit this list.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["host"]))]
    pub maintenance: Vec<Maintenance>,
    /// Limits on filling a host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placement: Option<Placement>,
    /// VMIDs are picked at random in this range, never 9999. Omitted: 1000 to 999999.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vmid_range: Option<VmidRange>,
    /// The Proxmox resource pool that VMs are put in. It must exist.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_pool: Option<PoolName>,
    /// The storage for the seed ISOs. Omitted: one that the token may write to; a shared one first, then `capve`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed_storage: Option<Name>,
    /// Nameservers for every interface that names none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub nameservers: Vec<Ip>,
    /// Run a small HAProxy VM that holds the endpoint. Omitted: the endpoint is someone else's, such as kube-vip's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load_balancer: Option<LoadBalancer>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Endpoint {
    /// An IP address or DNS name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512), extend("x-kubernetes-validations" = [{
        "rule": "self == '' || isIP(self) || (self.matches('^[A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9.])?$') && !self.matches('^[0-9.]*$'))",
        "message": "must be an IP address or a DNS name, with no scheme, port, prefix length or spaces",
    }]))]
    pub host: Option<String>,
    /// Omitted: 6443.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
}

impl Endpoint {
    pub fn host(&self) -> Option<&str> {
        self.host.as_deref().filter(|host| !host.is_empty())
    }

    pub fn port(&self) -> u16 {
        self.port.filter(|port| *port != 0).unwrap_or(DEFAULT_API_PORT)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecretRef {
    /// The Secret's name.
    #[schemars(length(min = 1, max = 253), regex(pattern = "^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"))]
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FailureDomain {
    /// The name that Machines refer to.
    #[schemars(length(min = 1, max = 256))]
    pub name: String,
    /// The domain's hosts.
    #[schemars(length(min = 1, max = 64))]
    pub hosts: Vec<Name>,
    /// Whether control-plane machines may go here. Omitted: true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_plane: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Maintenance {
    /// The Proxmox host.
    pub host: Name,
    /// Have its machines leave it too, by migration or else by replacement. Omitted: false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drain: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    /// How much of a host's memory its running VMs may have. Above 100 overcommits, and 0 does not check. Omitted: 100.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 10000))]
    pub max_memory_percent: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LoadBalancer {
    /// Ports to forward to the control plane beside the API's, such as RKE2's 9345.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(range(min = 1)))]
    pub additional_ports: Vec<u16>,
    /// The prefix length of the endpoint's network, for an address that is not from a pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 128))]
    pub prefix: Option<u8>,
    /// The gateway of that network.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway: Option<Ip>,
    /// The VM's source, hardware and timeouts, as on a PveMachine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine: Option<LoadBalancerMachine>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LoadBalancerMachine {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
    #[serde(flatten)]
    pub settings: Settings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PveClusterStatus {
    /// `provisioned` is set once Proxmox has answered and the endpoint, if it is ours to supply, is there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initialization: Option<Initialization>,
    /// The failure domains, as Cluster API reads them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub failure_domains: Vec<PublishedDomain>,
    /// The last ten failures of machines, newest first, with alike ones folded. They outlive the machines.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_FAILURES))]
    pub recent_failures: Vec<RecentFailure>,
    /// VMs whose machines were deleted while their host was dead. Each is destroyed when its host is back.
    #[serde(default, rename = "strandedVMs", skip_serializing_if = "Vec::is_empty")]
    pub stranded_vms: Vec<StrandedVm>,
    /// `Ready`, `ProxmoxAvailable`, `Paused` and, with a load balancer, `LoadBalancerReady`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PublishedDomain {
    /// The domain's name.
    pub name: String,
    /// Whether control-plane machines may go here. Not while all its hosts are dead or in maintenance.
    pub control_plane: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StrandedVm {
    /// The name that its PveMachine had.
    pub machine: String,
    /// The Proxmox host.
    pub host: String,
    /// The VMID.
    pub id: u32,
    /// When its machine let go of it.
    pub since: Time,
    /// The static addresses that stay claimed for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// What its removal waits for.
    pub message: String,
}
