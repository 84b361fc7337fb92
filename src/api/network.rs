//! A VM's network interfaces, and the guest's routing.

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
    /// The MTU, in Proxmox and in the guest. 1 is the bridge's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 65520), extend("x-kubernetes-validations" = [
        {"rule": "self == 1 || self >= 576", "message": "must be at least 576, or 1 for the bridge's"},
    ]))]
    pub mtu: Option<u32>,
    /// The MTU in the guest, where it is to differ from `mtu`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 576, max = 65520))]
    pub guest_mtu: Option<u32>,
    /// The NIC's packet queues. Omitted: the template's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 64))]
    pub queues: Option<u32>,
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
    /// Rules that choose a routing table, as `ip rule` shows them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub routing_policy: Vec<RoutingRule>,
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
    /// Route everything through the pool's gateway. Omitted: true for the first gateway of each IP family, in the machine and in each VRF.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_route: Option<bool>,
    /// The metric of that default route.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metric: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Route {
    /// The destination: a network, one address, or `default` for all of the gateway's IP family.
    pub to: Cidr,
    /// The gateway. Omitted: the network is on the link.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<Ip>,
    /// The route's metric.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metric: Option<u32>,
    /// The routing table. Omitted: the VRF's, else the main one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub table: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RoutingRule {
    /// The packets' source, written as a route's `to`. Give this, `to` or both.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<Cidr>,
    /// The packets' destination.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<Cidr>,
    /// The routing table for them. Only a VRF's rule may leave it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub table: Option<u32>,
    /// Rules with lower numbers are tried first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Vrf {
    /// The VRF's device name in the guest.
    #[schemars(length(max = 15), regex(pattern = "^[A-Za-z][A-Za-z0-9_-]*$"))]
    pub name: String,
    /// Its routing table.
    #[schemars(range(min = 1))]
    pub table: u32,
    /// Its members, by their names in the guest, such as `eth1`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8), inner(length(max = 15)))]
    pub interfaces: Vec<String>,
    /// Static routes in its table.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub routes: Vec<Route>,
    /// Rules that lead packets to its table.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub routing_policy: Vec<RoutingRule>,
}
