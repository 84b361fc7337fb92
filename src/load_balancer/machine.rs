//! The load balancer's VM, as a PveMachine without a Machine.
//!
//! It always has the same name, so there cannot be two, and its finalizer keeps that name taken until the VM that
//! holds the address is gone.

use kube::{Resource, ResourceExt};

use crate::{
    api::{
        LOAD_BALANCER_LABEL, PveCluster, PveMachine, PveMachineSpec,
        cluster::LoadBalancer,
        machine::BootstrapCheck,
        source::{Image, Source},
        units::Size,
    },
    capi,
};

const DEFAULT_IMAGE: &str =
    "https://cloud.debian.org/images/cloud/trixie/latest/debian-13-genericcloud-amd64.qcow2";

pub(crate) fn name(cluster: &PveCluster) -> String {
    capi::derived_name(cluster, "lb")
}

pub(crate) fn is_load_balancer(machine: &PveMachine) -> bool {
    machine.labels().contains_key(LOAD_BALANCER_LABEL)
}

/// The PveMachine that `cluster` makes for its load balancer.
pub(crate) fn object(cluster: &PveCluster, load_balancer: &LoadBalancer) -> PveMachine {
    let mut machine = PveMachine::new(&name(cluster), machine_spec(load_balancer));
    machine.metadata.labels = Some(capi::inherited_labels(cluster));
    machine.labels_mut().insert(LOAD_BALANCER_LABEL.into(), String::new());
    machine.metadata.owner_references = Some(cluster.controller_owner_ref(&()).into_iter().collect());
    machine
}

pub fn machine_spec(load_balancer: &LoadBalancer) -> PveMachineSpec {
    let given = load_balancer.machine.clone().unwrap_or_default();
    let default =
        || Source { image: Some(Image { url: DEFAULT_IMAGE.into(), ..Image::default() }), template: None };
    let (source, mut settings) = (given.source.unwrap_or_else(default), given.settings);
    if source.image.is_some() {
        settings.cpu.get_or_insert_default().cores.get_or_insert(1);
        settings.memory.get_or_insert_default().size.get_or_insert(Size("1Gi".into()));
        settings.root_disk.get_or_insert_default().size.get_or_insert(Size("8Gi".into()));
    }
    // A load balancer has no Node to prove its success, and it gets its backends through the guest agent.
    settings.bootstrap_check = Some(BootstrapCheck::Required);
    settings.install_guest_agent.get_or_insert(true);
    PveMachineSpec { source, settings, provider_id: None }
}
