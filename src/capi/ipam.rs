//! Claims on IP addresses, and the addresses that answer them.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use serde::{Deserialize, Serialize};

use super::Named;
use crate::api::network::PoolRef;

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "ipam.cluster.x-k8s.io",
    version = "v1beta2",
    kind = "IPAddressClaim",
    root = "IpAddressClaim"
)]
#[kube(namespaced, status = "IpAddressClaimStatus", schema = "disabled")]
#[serde(default, rename_all = "camelCase")]
pub struct IpAddressClaimSpec {
    pub cluster_name: String,
    pub pool_ref: PoolRef,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct IpAddressClaimStatus {
    pub address_ref: Option<Named>,
    pub conditions: Vec<Condition>,
}

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "ipam.cluster.x-k8s.io", version = "v1beta2", kind = "IPAddress", root = "IpAddress")]
#[kube(plural = "ipaddresses", namespaced, schema = "disabled")]
#[serde(default)]
pub struct IpAddressSpec {
    pub address: String,
    pub prefix: u8,
    pub gateway: Option<String>,
}
