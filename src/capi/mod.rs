//! Thin views of Cluster API's kinds: only the fields that we read. No I/O.

mod core;
mod deployment;
mod health;
mod ipam;

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use kube::{Resource, ResourceExt};

pub use self::{core::*, health::*, ipam::*};
pub(crate) use self::{
    deployment::MachineDeployment,
    ipam::{Allocation, derived_name},
};
use crate::api::PveCluster;

pub const GROUP: &str = "cluster.x-k8s.io";

pub const CLUSTER_NAME_LABEL: &str = "cluster.x-k8s.io/cluster-name";
pub const CONTROL_PLANE_LABEL: &str = "cluster.x-k8s.io/control-plane";
pub const DEPLOYMENT_NAME_LABEL: &str = "cluster.x-k8s.io/deployment-name";
pub const POOL_NAME_LABEL: &str = "cluster.x-k8s.io/pool-name";
pub const SET_NAME_LABEL: &str = "cluster.x-k8s.io/set-name";
pub(crate) const TEMPLATE_HASH_LABEL: &str = "machine-template-hash";
pub(crate) const MOVE_LABEL: &str = "clusterctl.cluster.x-k8s.io/move";
pub(crate) const MOVE_HIERARCHY_LABEL: &str = "clusterctl.cluster.x-k8s.io/move-hierarchy";
pub const WATCH_FILTER_LABEL: &str = "cluster.x-k8s.io/watch-filter";

pub const CLONED_FROM_ANNOTATION: &str = "cluster.x-k8s.io/cloned-from-name";
pub(crate) const CLONED_FROM_KIND_ANNOTATION: &str = "cluster.x-k8s.io/cloned-from-groupkind";
pub const DELETE_MACHINE_ANNOTATION: &str = "cluster.x-k8s.io/delete-machine";
pub const MANAGED_BY_ANNOTATION: &str = "cluster.x-k8s.io/managed-by";
pub const REMEDIATE_ANNOTATION: &str = "cluster.x-k8s.io/remediate-machine";
pub const SKIP_REMEDIATION_ANNOTATION: &str = "cluster.x-k8s.io/skip-remediation";
pub(crate) const PAUSED_ANNOTATION: &str = "cluster.x-k8s.io/paused";
const DELETE_FOR_MOVE_ANNOTATION: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";

/// Whether we must leave `object` alone. One that `clusterctl move` deletes lives on elsewhere.
pub fn is_paused(object: &impl ResourceExt, cluster: Option<&Cluster>) -> bool {
    cluster.is_some_and(|cluster| cluster.spec.paused)
        || [PAUSED_ANNOTATION, DELETE_FOR_MOVE_ANNOTATION]
            .iter()
            .any(|key| object.annotations().contains_key(*key))
}

/// Whether something other than capve owns the cluster's infrastructure and its status.
pub fn is_externally_managed(cluster: &PveCluster) -> bool {
    [cluster.annotations(), cluster.labels()].iter().any(|keys| keys.contains_key(MANAGED_BY_ANNOTATION))
}

/// The name of `object`'s owner of kind `K`, whichever version the reference names.
pub fn owner_name<K: Resource<DynamicType = ()>>(object: &impl ResourceExt) -> Option<&str> {
    let mut owners = object.owner_references().iter();
    let owner = owners.find(|owner| {
        owner.kind == K::kind(&()) && owner.api_version.split('/').next() == Some(K::group(&()).as_ref())
    });
    owner.map(|owner| owner.name.as_str())
}

/// The name of the Cluster that `object` belongs to.
pub fn cluster_name(object: &impl ResourceExt) -> Option<&str> {
    object.labels().get(CLUSTER_NAME_LABEL).map(String::as_str).or_else(|| owner_name::<Cluster>(object))
}

/// The labels for an object that we make on behalf of `owner`.
pub fn inherited_labels(owner: &impl ResourceExt) -> BTreeMap<String, String> {
    let filter = owner.labels().get(WATCH_FILTER_LABEL).map(|value| (WATCH_FILTER_LABEL, value.as_str()));
    let labels = cluster_name(owner).map(|name| (CLUSTER_NAME_LABEL, name)).into_iter().chain(filter);
    labels.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

/// What the Machine with `labels` has in common with its siblings, which are spread over hosts.
pub(crate) fn group_of(namespace: &str, cluster: &str, labels: &BTreeMap<String, String>) -> String {
    let set =
        [DEPLOYMENT_NAME_LABEL, POOL_NAME_LABEL, SET_NAME_LABEL].iter().find_map(|label| labels.get(*label));
    let set = if labels.contains_key(CONTROL_PLANE_LABEL) {
        "(control plane)"
    } else {
        set.map_or("", String::as_str)
    };
    format!("{namespace}/{cluster}/{set}")
}

/// An object's name as Cluster API puts it in a label: one that is too long becomes its FNV-1a hash.
pub fn label_value(name: &str) -> String {
    if name.len() <= 63 {
        return name.to_owned();
    }
    let hash =
        name.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    format!("hash_{}_z", BASE64_URL_SAFE_NO_PAD.encode(hash.to_be_bytes()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_name_gets_the_label_value_that_cluster_api_gives_it() {
        assert_eq!(super::label_value(&"machineSetName".repeat(12)), "hash_FR_ghQ_z");
    }
}
