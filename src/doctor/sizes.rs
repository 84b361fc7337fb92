//! Checks that a machine is large enough for its job. No I/O.
//!
//! A size fails only where the machine cannot work, and gets a warning where it is merely tight.

use super::{
    Check, Finding,
    manifest::{Cluster, Group},
};
use crate::{
    api::{
        State,
        units::{GIB, MIB, show_size},
    },
    proxmox::VmConfig,
    vm::{Desired, spec::source::Source},
};

/// kubeadm's preflight checks on a control plane. The guest sees less memory than its VM has.
const KUBEADM_CPUS: u64 = 2;
const KUBEADM_MEMORY: u64 = 1700 * MIB;
const KUBEADM_MEMORY_WITH_KERNEL: u64 = 1800 * MIB;

/// Below this a distribution's kernel cannot unpack its initrd.
const BOOT_MEMORY: u64 = 128 * MIB;
const NODE_MEMORY: u64 = 384 * MIB;
const COMFORTABLE_NODE_MEMORY: u64 = GIB;

/// A stock system, containerd, kubeadm's packages and their first images do not fit in less.
const KUBEADM_DISK: u64 = 4 * GIB;
const COMFORTABLE_NODE_DISK: u64 = 8 * GIB;

/// Where the images come from whose own disk is known to be smaller than [`KUBEADM_DISK`].
const STOCK_IMAGES: [&str; 2] = ["://cloud-images.ubuntu.com/", "://cloud.debian.org/"];

/// `template` is the config of the VM that is cloned, or empty for an image.
pub fn check(group: &Group, desired: &Desired, template: &VmConfig) -> Vec<Finding> {
    let hardware = &desired.hardware;
    let too_few_cpus = check_cpus(group, hardware.cpus_with(template));
    let memory = check_memory(group, hardware.memory_with(template));
    let disk = check_disk(group, &desired.source, hardware.root_size_with(template));
    [too_few_cpus, memory, disk].into_iter().flatten().collect()
}

/// The findings that do not depend on a VM template. A clone has its template's size wherever the spec gives none.
pub fn check_without_proxmox(cluster: &Cluster) -> Vec<Finding> {
    let of_group = |group: &Group| {
        let found = match Desired::new(Default::default(), &group.spec, &cluster.spec) {
            Ok(Desired { source: Source::Template(..), hardware, .. }) => {
                let cpus =
                    hardware.cores.zip(hardware.sockets).map(|_| hardware.cpus_with(&VmConfig::default()));
                let too_few_cpus = cpus.and_then(|cpus| check_cpus(group, cpus));
                too_few_cpus
                    .into_iter()
                    .chain(hardware.memory.and_then(|it| check_memory(group, it)))
                    .collect()
            }
            Ok(desired) => check(group, &desired, &VmConfig::default()),
            Err(state) => vec![Finding::failed(Check::Machine, state)],
        };
        found.into_iter().map(|finding| finding.about(&group.name)).collect::<Vec<_>>()
    };
    cluster.groups.iter().flat_map(of_group).collect()
}

fn check_cpus(group: &Group, cpus: u64) -> Option<Finding> {
    (enforces(group, "NumCPU") && cpus < KUBEADM_CPUS).then(|| {
        failed(format!(
            "cpu.cores: kubeadm refuses a control plane with {cpus} CPU; give it {KUBEADM_CPUS} or more"
        ))
    })
}

fn check_memory(group: &Group, memory: u64) -> Option<Finding> {
    let problem = |why: &str, enough: &str| {
        format!("memory.size: {} {why}; give it {enough} or more", show_size(memory))
    };
    let is_demanded = enforces(group, "Mem");
    if group.is_load_balancer {
        (memory < BOOT_MEMORY).then(|| failed(problem("is too little to boot", "512Mi")))
    } else if memory < NODE_MEMORY {
        Some(failed(problem("is too little to run a Node", "2Gi")))
    } else if is_demanded && memory <= KUBEADM_MEMORY {
        Some(failed(problem("is less than kubeadm demands of a control plane", "2Gi")))
    } else if is_demanded && memory < KUBEADM_MEMORY_WITH_KERNEL {
        Some(warning(problem("may leave the guest less than the 1700Mi that kubeadm demands", "2Gi")))
    } else {
        (memory < COMFORTABLE_NODE_MEMORY).then(|| warning(problem("leaves almost nothing for pods", "2Gi")))
    }
}

fn check_disk(group: &Group, source: &Source, size: u64) -> Option<Finding> {
    // A disk is never shrunk, so an image of unknown size may bring enough room of its own.
    let is_known = match source {
        Source::Template(..) => true,
        Source::Image(image) => STOCK_IMAGES.iter().any(|site| image.download.url.contains(site)),
    };
    let problem = |why: &str| format!("rootDisk.size: {} {why}; give it 20Gi or so", show_size(size));
    match size {
        // Placement reports a template that has no disk.
        0 => None,
        ..KUBEADM_DISK if is_known && group.kubeadm.is_some() => {
            Some(failed(problem("cannot hold Kubernetes")))
        }
        ..COMFORTABLE_NODE_DISK if !group.is_load_balancer => {
            Some(warning(problem("leaves little room for images")))
        }
        _ => None,
    }
}

fn enforces(group: &Group, check: &str) -> bool {
    group.kubeadm.as_ref().is_some_and(|kubeadm| kubeadm.enforces(check))
}

fn failed(problem: String) -> Finding {
    Finding::failed(Check::Machine, State::invalid(problem))
}

fn warning(problem: String) -> Finding {
    Finding::warning(Check::Machine, problem)
}
