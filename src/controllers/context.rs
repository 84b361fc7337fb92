//! What the controllers share.

use std::{collections::HashMap, str::FromStr, sync::Arc};

use jiff::Timestamp;
use kube::{
    Api, Client, Resource, ResourceExt,
    core::NamespaceResourceScope,
    runtime::reflector::{ObjectRef, Store, store::Writer},
};
use parking_lot::Mutex;

use super::{balancer::Service, events::Events, machine::node::Workloads};
use crate::{
    api::{PveCluster, PveMachine, PveMachinePool, PveMachinePoolTemplate, PveMachineTemplate},
    capi::{self, Cluster, Machine, MachinePool},
    vm::{Environment, Memory, Sites},
};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// `None`: all namespaces.
    pub namespace: Option<String>,
    pub watch_filter: Option<String>,
    pub default_credentials: Option<SecretName>,
    /// The namespaces that may use those. Empty: all.
    pub default_credentials_namespaces: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct SecretName {
    pub namespace: String,
    pub name: String,
}

impl FromStr for SecretName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts =
            text.trim().split_once('/').filter(|(namespace, name)| !namespace.is_empty() && !name.is_empty());
        let (namespace, name) = parts.ok_or("write it as NAMESPACE/NAME")?;
        Ok(Self { namespace: namespace.into(), name: name.into() })
    }
}

pub struct Context {
    pub kube: Client,
    pub caches: Caches,
    pub options: Options,
    pub sites: Sites,
    pub(super) events: Events,
    /// By machine. A pass takes its machine's out, and puts it back.
    pub(super) memories: Mutex<HashMap<String, Memory>>,
    /// By PveCluster, likewise.
    pub(super) balancers: Mutex<HashMap<String, Service>>,
    pub(super) workloads: Workloads,
}

impl Context {
    pub fn new(kube: Client, caches: Caches, options: Options, environment: Environment) -> Self {
        Self {
            events: Events::new(kube.clone()),
            kube,
            caches,
            options,
            sites: Sites::new(environment),
            memories: Mutex::default(),
            balancers: Mutex::default(),

            workloads: Workloads::default(),
        }
    }

    pub fn now(&self) -> Timestamp {
        self.sites.environment.now()
    }

    /// The API for `K`s in the namespace of `beside`.
    pub(super) fn api<K>(&self, beside: &impl ResourceExt) -> Api<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.kube.clone(), &beside.namespace().unwrap_or_default())
    }

    /// Drops what is kept in memory of the machine `namespace/name`.
    pub fn forget_machine(&self, key: &str) {
        self.memories.lock().remove(key);
        self.sites.forget(key);
    }
}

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
}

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
        }
    }
}

impl Caches {
    pub fn cluster_of(&self, object: &impl ResourceExt) -> Option<Arc<Cluster>> {
        beside(&self.clusters, object, capi::cluster_name(object)?)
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
