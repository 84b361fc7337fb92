//! What goes wrong for people who run Kubernetes on Proxmox, one situation a test.

mod access;
mod balancer;
mod bootstrap;
mod copies;
mod dead_hosts;
mod drains;
mod drift;
mod firewall;
mod groups;
mod high_availability;
mod identity;
mod kubernetes;
mod network;
mod placement;
mod proxy;
mod quorum;
mod recovery;
mod refusals;
mod run_states;
mod samples;
mod sources;
mod storages;
mod stress;
mod uploads;
mod without_node;

use std::time::Duration;

use capve::api::PveMachine;
use pve_sim::{Rule, VmView, World};
use serde_json::{Value, json};

use crate::rig::{Rig, mins};

/// A rig with the cluster `c`.
fn cluster_in(world: World, spec: Value) -> Rig {
    let rig = Rig::new(world);
    rig.add_cluster("c", spec);
    rig
}

fn cluster() -> Rig {
    cluster_in(crate::rig::world(), json!({}))
}

fn clones() -> Rule {
    Rule::on("POST", "/nodes/*/qemu/*/clone")
}

impl Rig {
    async fn ready_vm(&self, machine: &str) -> VmView {
        self.run_until(mins(10), |rig| rig.is_ready(machine)).await;
        self.vm(machine).expect("a ready machine has a VM")
    }

    /// Adds a machine to `c`, and waits until nothing more is to be done for it.
    async fn settled(&self, machine: &str, spec: Value) -> VmView {
        self.add_machine("c", machine, spec);
        self.settle().await;
        self.ready_vm(machine).await
    }

    /// Waits until the machine's `Ready` gives `reason`, in a message that has all the `words`.
    async fn says(&self, limit: Duration, machine: &str, reason: &str, words: &[&str]) {
        self.run_until(limit, |rig| {
            rig.reason(machine) == reason && words.iter().all(|word| rig.message(machine).contains(word))
        })
        .await;
    }

    /// Waits until the machine's `Draining` gives `reason`, in a message that has the `words`.
    async fn drains(&self, machine: &str, reason: &str, words: &str) {
        self.run_until(mins(5), |rig| {
            let draining = rig.condition::<PveMachine>(machine, "Draining");
            draining.is_some_and(|it| it.reason == reason && it.message.contains(words))
        })
        .await;
    }

    /// `status.vm` of the machine.
    fn vm_status(&self, machine: &str) -> Value {
        self.kube.json::<PveMachine>(machine).map(|it| it["status"]["vm"].clone()).unwrap_or_default()
    }

    fn has_told(&self, object: &str, words: &str) -> bool {
        self.events(object).iter().any(|event| event.note.contains(words))
    }

    fn seeds(&self) -> Vec<String> {
        self.sim
            .volumes()
            .into_iter()
            .map(|volume| volume.volid)
            .filter(|id| id.contains("iso/capve-"))
            .collect()
    }
}
