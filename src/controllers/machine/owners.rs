//! The objects that a PveMachine belongs to, and what they say of it.

use std::sync::Arc;

use kube::ResourceExt;

use super::surge::Replacer;
use crate::{
    api::{PveCluster, PveMachine, Reason, State, pool::VERSION_ANNOTATION},
    capi::{self, Cluster, Machine, MachinePool, MachineSpec},
    controllers::shared::{Caches, caches::beside, objects::annotation},
    vm::{Node, Record, spec::desired::Identity},
};

pub struct Owners {
    pub cluster: Arc<Cluster>,
    pub pve_cluster: Arc<PveCluster>,
    pub machine: Arc<Machine>,
    pub pool: Option<Arc<MachinePool>>,
}

impl Owners {
    pub fn of(caches: &Caches, object: &PveMachine, record: &Record) -> Result<Self, State> {
        let waiting = |detail: &str| State::new(Reason::WaitingForOwner, detail);
        let machine =
            capi::owner_name::<Machine>(object).and_then(|name| beside(&caches.machines, object, name));
        let machine = machine.ok_or_else(|| waiting("no Machine has this as its infrastructureRef yet"))?;
        let pool = capi::owner_name::<MachinePool>(&*machine)
            .map(|name| {
                beside(&caches.machine_pools, object, name)
                    .ok_or_else(|| waiting("its MachinePool is missing"))
            })
            .transpose()?;
        let cluster = caches.cluster_of(object).ok_or_else(|| waiting("its Cluster is missing"))?;
        let unready = |detail: &str| State::new(Reason::WaitingForClusterInfrastructure, detail);
        let pve_cluster =
            caches.pve_cluster_of(object).ok_or_else(|| unready("the Cluster has no PveCluster"))?;
        // A move drops the Cluster's status, and a VM that exists must be looked after all the same.
        if record.vm.is_none() && !cluster.initialization().infrastructure_provisioned {
            return Err(unready(&format!("see the conditions of the PveCluster {}", pve_cluster.name_any())));
        }
        Ok(Self { cluster, pve_cluster, machine, pool })
    }

    /// The Machine's spec, or its MachinePool's: a pool's Machines have no bootstrap data or version of their own.
    pub fn spec(&self) -> &MachineSpec {
        self.pool.as_ref().map_or(&self.machine.spec, |pool| &pool.spec.template.spec)
    }

    pub fn is_control_plane(&self) -> bool {
        self.machine.labels().contains_key(capi::CONTROL_PLANE_LABEL)
    }

    /// The name of the template or pool that the machine was made from. Failures are paced by it.
    pub fn template(&self, object: &PveMachine) -> Option<String> {
        let pool = self.pool.as_ref().map(|pool| pool.name_any());
        pool.or_else(|| annotation(object, capi::CLONED_FROM_ANNOTATION).map(str::to_owned))
    }

    pub fn identity(&self, object: &PveMachine, record: &Record) -> Identity {
        let has_node = self.machine.has_node() || record.boot().is_some_and(|boot| boot.had_node);
        let namespace = self.cluster.namespace().unwrap_or_default();
        let domains = match (&self.spec().failure_domain, &self.pool) {
            (Some(domain), _) if !domain.is_empty() => vec![domain.clone()],
            (_, Some(pool)) => pool.spec.failure_domains.clone(),
            _ => Vec::new(),
        };
        Identity {
            name: object.name_any(),
            group: capi::group_of(&namespace, &self.cluster.name_any(), self.machine.labels()),
            // A pool's member keeps the version that it was made for, while the pool moves on.
            kubernetes_version: annotation(object, VERSION_ANNOTATION)
                .map(str::to_owned)
                .or_else(|| self.spec().version.clone()),
            domains,
            node: if has_node { Node::Joined } else { Node::Awaited },
            is_control_plane: self.is_control_plane(),
            is_healthy: self.machine.is_healthy(),
            cluster: self.cluster.name_any(),
            boot_id: self.machine.boot_id().map(str::to_owned),
            irreplaceable: Replacer::of(self, object).err(),
        }
    }
}
