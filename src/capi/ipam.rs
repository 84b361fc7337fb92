//! Claims on IP addresses, and the addresses that answer them.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, ResourceExt};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Named;
use crate::api::{State, network::PoolRef};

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

/// An address that a pool has given out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Allocation {
    pub address: IpNet,
    pub gateway: Option<IpAddr>,
}

impl IpAddress {
    pub(crate) fn allocation(&self) -> Result<Allocation, State> {
        let (spec, name) = (&self.spec, self.name_any());
        let invalid = || {
            State::invalid(format!("the IPAddress {name} does not hold a valid address, prefix and gateway"))
        };
        let ip = spec.address.trim().parse().map_err(|_| invalid())?;
        let gateway = spec.gateway.as_deref().map(str::trim).filter(|gateway| !gateway.is_empty());
        Ok(Allocation {
            address: IpNet::new(ip, spec.prefix).map_err(|_| invalid())?,
            gateway: gateway.map(str::parse).transpose().map_err(|_| invalid())?,
        })
    }
}

/// The name of the object that `owner` makes for `purpose`, such as a claim. It is derived, so that a move or a
/// restore finds that object again.
pub(crate) fn derived_name(owner: &impl ResourceExt, purpose: &str) -> String {
    const MAX_OWNER: usize = 200;
    let mut name = owner.name_any();
    if name.len() > MAX_OWNER {
        name = format!("{}{}", &name[..MAX_OWNER], hex::encode(&Sha256::digest(&name)[..6]));
    }
    format!("{name}-{purpose}")
}
