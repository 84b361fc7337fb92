//! The watched objects, and lookups among them.

use std::sync::Arc;

use kube::{
    Resource, ResourceExt,
    runtime::reflector::{ObjectRef, Store, store::Writer},
};

use crate::{
    api::{PveCluster, PveMachine, PveMachinePool, PveMachinePoolTemplate, PveMachineTemplate},
    capi::{self, Cluster, IpAddressClaim, Machine, MachinePool},
};

/// The watched objects. They may be behind, so nothing is created or destroyed on their word alone.
#[derive(Clone)]
pub struct Caches {
    pub clusters: Store<Cluster>,
    pub machines: Store<Machine>,
    pub machine_pools: Store<MachinePool>,
    pub pve_clusters: Store<PveCluster>,
    pub pve_machines: Store<PveMachine>,
    pub pve_machine_pools: Store<PveMachinePool>,
    pub pve_machine_templates: Store<PveMachineTemplate>,
    pub pve_machine_pool_templates: Store<PveMachinePoolTemplate>,
    pub claims: Store<IpAddressClaim>,
}

/// The ends that watches fill the [`Caches`] through.
#[derive(Default)]
pub struct Writers {
    pub clusters: Writer<Cluster>,
    pub machines: Writer<Machine>,
    pub machine_pools: Writer<MachinePool>,
    pub pve_clusters: Writer<PveCluster>,
    pub pve_machines: Writer<PveMachine>,
    pub pve_machine_pools: Writer<PveMachinePool>,
    pub pve_machine_templates: Writer<PveMachineTemplate>,
    pub pve_machine_pool_templates: Writer<PveMachinePoolTemplate>,
    pub claims: Writer<IpAddressClaim>,
}

impl Writers {
    pub fn caches(&self) -> Caches {
        Caches {
            clusters: self.clusters.as_reader(),
            machines: self.machines.as_reader(),
            machine_pools: self.machine_pools.as_reader(),
            pve_clusters: self.pve_clusters.as_reader(),
            pve_machines: self.pve_machines.as_reader(),
            pve_machine_pools: self.pve_machine_pools.as_reader(),
            pve_machine_templates: self.pve_machine_templates.as_reader(),
            pve_machine_pool_templates: self.pve_machine_pool_templates.as_reader(),
            claims: self.claims.as_reader(),
        }
    }
}

impl Caches {
    pub fn cluster_of(&self, object: &impl ResourceExt) -> Option<Arc<Cluster>> {
        beside(&self.clusters, object, capi::cluster_name(object)?)
    }

    /// The PveMachines of `object`'s Cluster. It scans them all, so it is not for every pass.
    pub(crate) fn pve_machines_of(&self, object: &impl ResourceExt) -> Vec<Arc<PveMachine>> {
        in_cluster(&self.pve_machines, object.namespace(), capi::cluster_name(object).unwrap_or_default())
    }

    /// The PveCluster of `object`'s Cluster, even if that Cluster is gone.
    pub fn pve_cluster_of(&self, object: &impl ResourceExt) -> Option<Arc<PveCluster>> {
        match self.cluster_of(object) {
            Some(cluster) => {
                beside(&self.pve_clusters, object, cluster.spec.infrastructure_ref.name_of::<PveCluster>()?)
            }
            None => in_cluster(&self.pve_clusters, object.namespace(), capi::cluster_name(object)?).pop(),
        }
    }
}

/// The cached `K` called `name` in the namespace of `object`.
pub fn beside<K>(store: &Store<K>, object: &impl ResourceExt, name: &str) -> Option<Arc<K>>
where
    K: Resource<DynamicType = ()> + Clone,
{
    store.get(&ObjectRef::new(name).within(&object.namespace()?))
}

/// The cached `K`s of one Cluster. It scans them all, so it is not for every pass.
pub fn in_cluster<K>(store: &Store<K>, namespace: Option<String>, cluster: &str) -> Vec<Arc<K>>
where
    K: Resource<DynamicType = ()> + Clone,
{
    store.state_filter(|object| {
        object.meta().namespace == namespace && capi::cluster_name(object) == Some(cluster)
    })
}
