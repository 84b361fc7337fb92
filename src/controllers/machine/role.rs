//! What a PveMachine is for: a Machine's VM, or its cluster's load balancer.

use std::sync::Arc;

use kube::ResourceExt;

use super::{lineage::Lineage, supplies};
use crate::{
    api::{PveCluster, PveMachine, Reason, State},
    capi,
    controllers::{Caches, Context, Result, balancer, context::beside, key},
    vm::{Desired, Node, Record, Supplies, desired::Identity},
};

pub enum Role {
    Node(Lineage),
    LoadBalancer(Arc<PveCluster>),
}

impl Role {
    pub fn of(caches: &Caches, machine: &PveMachine, record: &Record) -> Result<Self, State> {
        let Some(owner) = capi::owner_name::<PveCluster>(machine) else {
            return Lineage::of(caches, machine, record).map(Self::Node);
        };
        // Without its Cluster there is no telling whether it is paused, as it is during a move.
        let cluster =
            beside(&caches.pve_clusters, machine, owner).filter(|_| caches.cluster_of(machine).is_some());
        cluster
            .map(Self::LoadBalancer)
            .ok_or_else(|| State::new(Reason::WaitingForOwner, "its cluster is missing"))
    }

    pub fn pve_cluster(&self) -> &PveCluster {
        match self {
            Self::Node(lineage) => &lineage.pve_cluster,
            Self::LoadBalancer(cluster) => cluster,
        }
    }

    pub fn desired(&self, machine: &PveMachine, record: &Record) -> Result<Desired, State> {
        let identity = match self {
            Self::Node(lineage) => lineage.identity(machine, record),
            Self::LoadBalancer(_) => Identity {
                name: machine.name_any(),
                group: key(machine),
                node: Node::Never,
                ..Identity::default()
            },
        };
        Desired::new(identity, &machine.spec, &self.pve_cluster().spec)
    }

    /// The supplies, and what looks wrong in them without being certain to fail.
    pub async fn supplies(
        &self,
        context: &Context,
        machine: &PveMachine,
        desired: &Desired,
        record: &Record,
    ) -> Result<(Supplies, Vec<String>)> {
        match self {
            Self::Node(lineage) => supplies::gather(context, machine, lineage, desired, record).await,
            Self::LoadBalancer(cluster) => {
                // It boots with no backends, so that its data is the same whenever it is made.
                let data = balancer::spec::config(context, cluster, &[])
                    .map(|config| config.cloud_config().into_bytes().into());
                let leases = balancer::spec::lease(context, cluster).await?.map(|lease| vec![lease]);
                Ok((Supplies { data, leases }, Vec::new()))
            }
        }
    }
}
