//! A VM's network interfaces.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::names::{Cidr, Ip, Name};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Interface {
    /// The name in the guest. Omitted: `eth<N>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 15), regex(pattern = "^[A-Za-z][A-Za-z0-9_-]*$"))]
    pub name: Option<String>,
    /// The bridge or SDN VNet. Omitted: that of the template's NIC in the same place, else `vmbr0`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bridge: Option<Name>,
    /// The VLAN tag.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 4094))]
    pub vlan: Option<u32>,
    /// The MTU, in Proxmox and in the guest.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 576, max = 65520))]
    pub mtu: Option<u32>,
    /// The NIC model. Omitted: the template's, else `virtio`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<Name>,
    /// Ask for an IPv4 address by DHCP. Omitted: true, unless there are pools.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dhcp4: Option<bool>,
    /// Ask for an IPv6 address by DHCP.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dhcp6: Option<bool>,
    /// Cluster API IPAM pools to take one address each from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub addresses_from_pools: Vec<PoolAddress>,
    /// Omitted: the cluster's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub nameservers: Vec<Ip>,
    /// Static routes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub routes: Vec<Route>,
}

/// A Cluster API IPAM pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PoolRef {
    /// The pool's API group, such as `ipam.cluster.x-k8s.io`.
    #[schemars(length(min = 1, max = 253))]
    pub api_group: String,
    /// The pool's kind, such as `InClusterIPPool`.
    #[schemars(length(min = 1, max = 63))]
    pub kind: String,
    /// The pool's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PoolAddress {
    #[serde(flatten)]
    pub pool: PoolRef,
    /// Route everything through the pool's gateway. Omitted: true for the machine's first gateway of each IP family.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_route: Option<bool>,
    /// The metric of that default route.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metric: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Route {
    /// The destination network.
    pub to: Cidr,
    /// The gateway. Omitted: the network is on the link.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<Ip>,
    /// The route's metric.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metric: Option<u32>,
}
