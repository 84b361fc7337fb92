//! The invariants that hold once faults have stopped.

use std::sync::Arc;

use capve::{
    api::{PveCluster, PveMachine, PveMachinePool},
    capi::{Cluster, Machine, MachinePool},
};
use pve_sim::{Actor, VmView};
use serde_json::Value;
use tokio::time::Instant;

use super::{Rig, balancer, capi::JOIN_TOKEN, json::Meta, mins, pools, referee::STRANDED, secs};

impl Rig {
    /// Runs until everything is ready or gone, and shows that it then stays as it is.
    pub async fn settle(&self) {
        self.converge().await;
        let writes = self.writes();
        self.resync();
        self.run_for(secs(1)).await;
        self.restart();
        self.run_for(secs(15)).await;
        if self.writes() != writes {
            self.fail("a further pass writes nothing: see the end of the timeline");
        }
        let tells_secret = |text: &str| text.contains(JOIN_TOKEN);
        if self.kube.all_json::<PveMachine>().iter().any(|machine| tells_secret(&machine.to_string()))
            || self.events.lock().iter().any(|event| tells_secret(&event.note))
        {
            self.fail("no status or Event holds a secret");
        }
    }

    /// Settles, deletes every cluster, and shows that nothing is left.
    pub async fn finish(&self) {
        self.settle().await;
        self.kube.all_json::<Cluster>().iter().for_each(|cluster| self.delete_cluster(&cluster.id()));
        self.assert_nothing_is_left().await;
    }

    /// For when every cluster has been deleted.
    pub async fn assert_nothing_is_left(&self) {
        self.converge().await;
        if let Some(left) = self.leftover() {
            self.fail(&format!("nothing is left after deletion: {left} is"));
        }
        self.sim.assert_conforms();
    }

    async fn converge(&self) {
        // Some of what is due can be told only by waiting for it, so rest has to last.
        let mut writes = None;
        while writes.replace(self.writes()) != Some(self.writes()) || self.unrest().is_some() {
            if !self.try_run_until(mins(60), |rig| rig.unrest().is_none()).await
                || self.elapsed() > mins(24 * 60)
            {
                let unrest = self.unrest().unwrap_or("the writes never end".into());
                self.fail(&format!("everything converges: {unrest}"));
            }
            writes = Some(self.writes());
            self.run_for(secs(30)).await;
        }
    }

    /// Something that is not yet as it should end up.
    pub fn unrest(&self) -> Option<String> {
        let kube = &self.kube;
        for (key, object) in kube.everything() {
            let has_ready = key.is::<PveCluster>() || key.is::<PveMachine>() || key.is::<PveMachinePool>();
            let lacks = match () {
                () if object.is_deleting() => "is not gone",
                () if has_ready && !object.is_ready() => "is not ready",
                () if object.condition("ProxmoxAvailable")["reason"] == "ProxmoxUnreachable" => {
                    "has not reached Proxmox again"
                }
                () if key.is::<PveCluster>() && object["metadata"].to_string().contains(STRANDED) => {
                    "has a stranded VM"
                }
                () if !object["status"]["strandedVMs"].is_null() => "lists a stranded VM",
                () if !object.condition("Draining").is_null() => "has not left its host",
                () if object.condition("VMProvisioned")["message"].text().contains("`qm unlock") => {
                    "awaits a person"
                }
                () if key.is::<PveMachine>() && self.lacks_ha(&object) => "is not under HA",
                () if key.is::<Machine>() && object["status"]["nodeRef"].is_null() => "has no Node",
                () if key.is::<PveMachine>() && !self.vm(&key.id).is_some_and(|vm| vm.running) => {
                    "has no running VM"
                }
                () if key.is::<PveMachine>() && self.lags_behind(&key.id) => "has not seen its VM move",
                () if key.is::<PveMachine>() && self.has_litter(&key.id) => "has seeds to delete",
                () if key.is::<MachinePool>() && !pools::is_complete(kube, &object) => {
                    "has the wrong members"
                }
                () if object["spec"]["loadBalancer"].is_object() && !balancer::serves(self, &object) => {
                    "has the wrong backends"
                }
                () => continue,
            };
            return Some(format!("{} {} {lacks}", object["kind"].text(), key.id));
        }
        if Arc::strong_count(&self.faults) > 1 || Instant::now() < self.staleness.lock().until {
            return Some("a fault still lasts".into());
        }
        if !self.is_idle() || self.sim.running_tasks() > 0 {
            return Some("a request or a task is under way".into());
        }
        let holds_secret = |bytes: &[u8]| String::from_utf8_lossy(bytes).contains(JOIN_TOKEN);
        let mut volumes = self.sim.volumes().into_iter().filter(|volume| !self.is_spared(&volume.volid));
        let seed = volumes.find(|volume| volume.bytes.as_deref().is_some_and(holds_secret))?;
        Some(format!("the seed {} has secrets after the verdict", seed.volid))
    }

    /// A VM that something pins says so instead.
    fn lacks_ha(&self, machine: &Value) -> bool {
        let is_managed = |vm: VmView| {
            self.sim.ha_resources().iter().any(|it| it.vmid == vm.vmid && it.wanted != "ignored")
        };
        machine["spec"]["highAvailability"] == true
            && !self.vm(&machine.id()).is_some_and(is_managed)
            && !machine.condition("VMProvisioned")["message"].text().contains("HA could not recover")
    }

    fn lags_behind(&self, machine: &str) -> bool {
        let recorded = self.record(machine).and_then(|record| record.vm);
        recorded.zip(self.vm(machine)).is_some_and(|(recorded, vm)| recorded.at.host.to_string() != vm.host)
    }

    fn is_spared(&self, volid: &str) -> bool {
        self.up_to_date_referee().spared.contains(volid)
    }

    fn has_litter(&self, machine: &str) -> bool {
        self.record(machine).and_then(|record| record.vm).is_some_and(|vm| !vm.seeds.litter.is_empty())
    }

    /// A destroy that cannot free a disk only warns, and no token of ours may free it afterwards. An Event must then
    /// name the disk, or its VM if the destroy's answer was lost.
    fn is_warned_of(&self, volid: &str, vmid: Option<u32>) -> bool {
        let vmid = vmid.unwrap_or_default().to_string();
        let has_warned = self.sim.tasks().into_iter().any(|task| {
            task.kind == "qmdestroy"
                && task.id == vmid
                && task.exit_status.is_some_and(|it| it.starts_with("WARNINGS"))
        });
        let tells =
            |note: &str| note.contains(volid) || (has_warned && note.contains(&format!("--vmid {vmid}`")));
        self.events.lock().iter().any(|event| event.reason == "ProxmoxWarning" && tells(&event.note))
    }

    fn leftover(&self) -> Option<String> {
        let vms = self.sim.vms();
        let vm = vms
            .iter()
            .find(|vm| matches!(vm.created_by, Actor::Token(_)))
            .map(|vm| format!("VM {}", vm.vmid));
        let is_used =
            |volid: &str| vms.iter().flat_map(|vm| vm.config.values()).any(|value| value.contains(volid));
        // A downloaded image is kept for the next machine.
        let volume = self.sim.volumes().into_iter().find(|volume| match volume.content.as_str() {
            "images" => !is_used(&volume.volid) && !self.is_warned_of(&volume.volid, volume.owner),
            "iso" => volume.volid.contains("capve") && !self.is_spared(&volume.volid),
            "import" => volume.volid.contains("-clean."),
            _ => false,
        });
        let (groups, rules) = (self.sim.ha_groups().into_iter(), self.sim.ha_rules().into_iter());
        let mut ha = groups.map(|group| group.name).chain(rules.map(|rule| rule.name));
        let mut objects = self.kube.everything().into_iter();
        let object =
            objects.find(|(_, object)| object["data"]["token"].is_null() || !object.finalizers().is_empty());
        vm.or(volume.map(|volume| volume.volid))
            .or(ha.find(|name| name.starts_with("capve-")))
            .or(object.map(|(key, _)| format!("{} {}", key.plural, key.id)))
    }
}
