//! What a PveMachine is for: a Machine's VM, or its cluster's load balancer.

use std::sync::Arc;

use kube::ResourceExt;

use super::{inputs, owners::Owners};
use crate::{
    api::{PveCluster, PveMachine, Reason, State},
    capi,
    controllers::shared::{Caches, Context, Result, caches::beside, load_balancer, objects::key},
    vm::{BootInputs, Desired, Node, Record, spec::desired::Identity},
};

pub enum Role {
    Node(Owners),
    LoadBalancer(Arc<PveCluster>),
}

impl Role {
    pub fn of(caches: &Caches, machine: &PveMachine, record: &Record) -> Result<Self, State> {
        let Some(owner) = capi::owner_name::<PveCluster>(machine) else {
            return Owners::of(caches, machine, record).map(Self::Node);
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
            Self::Node(owners) => &owners.pve_cluster,
            Self::LoadBalancer(cluster) => cluster,
        }
    }

    pub fn desired(&self, machine: &PveMachine, record: &Record) -> Result<Desired, State> {
        let identity = match self {
            Self::Node(owners) => owners.identity(machine, record),
            Self::LoadBalancer(_) => Identity {
                name: machine.name_any(),
                group: key(machine),
                node: Node::Never,
                cluster: capi::cluster_name(machine).unwrap_or_default().to_owned(),
                irreplaceable: Some(
                    "a new load balancer takes the API down for a while, so delete this PveMachine yourself when it suits",
                ),
                ..Identity::default()
            },
        };
        Desired::new(identity, &machine.spec, &self.pve_cluster().spec)
    }

    /// What the VM boots with, and what looks wrong in it without being certain to fail.
    pub async fn inputs(
        &self,
        context: &Context,
        machine: &PveMachine,
        desired: &Desired,
        record: &Record,
    ) -> Result<(BootInputs, Vec<String>)> {
        match self {
            Self::Node(owners) => inputs::gather(context, machine, owners, desired, record).await,
            Self::LoadBalancer(cluster) => {
                // A load balancer boots with no backends, so that its data is the same whenever it is made.
                let data = load_balancer::config(context, cluster, &[])
                    .map(|config| config.cloud_config().into_bytes().into());
                let leases = load_balancer::address(context, cluster).await?.map(|address| vec![address]);
                Ok((BootInputs { data, leases }, Vec::new()))
            }
        }
    }
}
