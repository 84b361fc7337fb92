//! The context that every pass is given: clients, caches, options, and what is kept in memory between passes.

use std::{collections::HashMap, net::SocketAddr, str::FromStr};

use futures::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use kube::{Api, Client, Resource, ResourceExt, core::NamespaceResourceScope};
use parking_lot::Mutex;

use super::{Caches, events::Events, node_search::NodeSearch, objects::record_of};
use crate::{
    capi,
    datacenter::{Datacenter, Datacenters, Environment},
    load_balancer::Health,
    vm::PollState,
};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The one namespace to watch. `None` is all of them.
    pub namespace: Option<String>,
    pub watch_filter: Option<String>,
    pub default_credentials: Option<SecretName>,
    /// The namespaces that may use the default credentials. If this is empty, all may.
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

/// Says whether something accepts connections at an address.
pub type PortProbe = Box<dyn Fn(SocketAddr) -> BoxFuture<'static, bool> + Send + Sync>;

pub struct Context {
    pub kube: Client,
    pub caches: Caches,
    pub options: Options,
    /// The Proxmox clusters that are open.
    pub sites: Datacenters,
    pub(crate) events: Events,
    pub(crate) probe_port: PortProbe,
    /// By machine. A pass takes its machine's out, and puts it back.
    pub(crate) poll_states: Mutex<HashMap<String, Box<PollState>>>,
    /// The health of each PveCluster's load balancer, which is taken out and put back likewise.
    pub(crate) load_balancers: Mutex<HashMap<String, Health>>,
    pub(crate) node_search: NodeSearch,
}

impl Context {
    /// A context that opens no connection of its own: see [`Self::with_port_probe`].
    pub fn new(kube: Client, caches: Caches, options: Options, environment: Environment) -> Self {
        Self {
            events: Events::new(kube.clone()),
            kube,
            caches,
            options,
            sites: Datacenters::new(environment),
            probe_port: Box::new(|_| async { false }.boxed()),
            poll_states: Mutex::default(),
            load_balancers: Mutex::default(),
            node_search: NodeSearch::default(),
        }
    }

    /// Sets how a load balancer's port is asked. Without this, every port counts as closed.
    pub fn with_port_probe(self, probe_port: PortProbe) -> Self {
        Self { probe_port, ..self }
    }

    pub fn now(&self) -> Timestamp {
        self.datacenters().environment.now()
    }

    pub(crate) fn datacenters(&self) -> &Datacenters {
        &self.sites
    }

    /// The API for `K`s in the namespace of `beside`.
    pub(crate) fn api<K>(&self, beside: &impl ResourceExt) -> Api<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.kube.clone(), &beside.namespace().unwrap_or_default())
    }

    /// Tells `datacenter` what the machines of `object`'s Cluster hold, unless it knows that Cluster already.
    pub(crate) fn load_reservations(&self, object: &impl ResourceExt, datacenter: &Datacenter) {
        let (namespace, cluster) = (object.namespace().unwrap_or_default(), capi::cluster_name(object));
        datacenter.load_cluster(format!("{namespace}/{}", cluster.unwrap_or_default()), || {
            let machines = self.caches.pve_machines_of(object);
            let records = machines.iter().filter_map(|machine| record_of(machine).ok()?);
            records.filter_map(|record| Some((record.owner.clone(), record.reservation()?))).collect()
        });
    }

    /// Drops what is kept in memory of the machine `namespace/name`.
    pub fn forget_machine(&self, key: &str) {
        self.poll_states.lock().remove(key);
        self.datacenters().forget(key);
        self.wake_machines(self.node_search.stop_waiting(key));
    }

    pub(crate) fn wake_machines(&self, keys: impl IntoIterator<Item = String>) {
        keys.into_iter().for_each(|key| (self.datacenters().environment.wake)(&key));
    }
}
