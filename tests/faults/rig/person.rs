//! A person who does what a condition's message says, and nothing else.

use std::pin::pin;

use capve::{
    api::{PveCluster, PveMachine},
    capi::Machine,
};
use tokio::time::timeout;

use super::{Rig, json::Meta, mins};

impl Rig {
    /// Awaits `work` while a person looks in every minute.
    pub async fn attended<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            match timeout(mins(1), &mut work).await {
                Ok(result) => return result,
                Err(_) => self.follow_advice(),
            }
        }
    }

    pub fn follow_advice(&self) {
        for cluster in self.kube.all_json::<PveCluster>() {
            let stranded = cluster["status"]["strandedVMs"].items().iter();
            let deeds = stranded.filter_map(|vm| self.follow(vm["machine"].text(), vm["message"].text()));
            deeds.for_each(|deed| self.note(format!("a person {deed}")));
        }
        for machine in self.kube.all_json::<PveMachine>() {
            for condition in machine["status"]["conditions"].items() {
                if let Some(deed) = self.follow(&machine.id(), condition["message"].text()) {
                    self.note(format!("a person {deed}"));
                    break;
                }
            }
        }
    }

    fn follow(&self, machine: &str, message: &str) -> Option<String> {
        if message.contains("delete the Machine to get another") {
            self.kube.delete::<Machine>(machine);
            return Some(format!("deletes the Machine {machine}"));
        }
        let command = message.split('`').nth(1)?;
        if let Some(vmid) =
            command.strip_prefix("ha-manager set vm:").and_then(|it| it.strip_suffix(" --state disabled"))
        {
            return self
                .sim
                .set_ha_state(vmid.parse().ok()?, Some("disabled"))
                .ok()
                .map(|()| format!("runs `{command}`"));
        }
        let ["qm", verb, vmid, ..] = command.split(' ').collect::<Vec<_>>()[..] else { return None };
        let vmid = vmid.parse().ok()?;
        if message.contains("If no task is running") && self.sim.running_tasks() > 0 {
            return None;
        }
        let done = match verb {
            "start" => self.sim.start_vm(vmid),
            "unlock" => self.sim.unlock_vm(vmid),
            "destroy" => self.sim.remove_vm(vmid),
            _ => return None,
        };
        done.ok().map(|()| format!("runs `{command}`"))
    }
}
