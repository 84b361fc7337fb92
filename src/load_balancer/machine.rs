//! The load balancer's VM, as a machine's spec.

use crate::api::{
    PveMachineSpec,
    cluster::LoadBalancer,
    machine::BootstrapCheck,
    source::{Image, Source},
    units::Size,
};

const DEFAULT_IMAGE: &str =
    "https://cloud.debian.org/images/cloud/trixie/latest/debian-13-genericcloud-amd64.qcow2";

pub fn machine_spec(balancer: &LoadBalancer) -> PveMachineSpec {
    let given = balancer.machine.clone().unwrap_or_default();
    let default =
        || Source { image: Some(Image { url: DEFAULT_IMAGE.into(), ..Image::default() }), template: None };
    let (source, mut settings) = (given.source.unwrap_or_else(default), given.settings);
    if source.image.is_some() {
        settings.cpu.get_or_insert_default().cores.get_or_insert(1);
        settings.memory.get_or_insert_default().size.get_or_insert(Size("1Gi".into()));
        settings.root_disk.get_or_insert_default().size.get_or_insert(Size("8Gi".into()));
    }
    // No Node can vouch for it, and it gets its backends through the agent.
    settings.bootstrap_check = Some(BootstrapCheck::Required);
    settings.install_guest_agent.get_or_insert(true);
    PveMachineSpec { source, settings, provider_id: None }
}
