//! The invariants that hold at every moment. They go by the simulator's own history, never by a record.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use capve::{
    api::{ABANDON_ANNOTATION, PveCluster, PveMachine, PveMachinePool},
    capi::{IpAddressClaim, MachinePool, POOL_NAME_LABEL},
};
use pve_sim::{Actor, Change, Sim, VmView, What};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    json::Meta,
    mins, pools,
    store::{Kube, Revision},
    wire::Sent,
};

pub const STRANDED: &str = "stranded.pve.infrastructure.cluster.x-k8s.io/";

#[derive(Default)]
pub struct Referee {
    pub violations: Vec<String>,
    /// When each machine was first called failed or marked for replacement, by its providerID.
    pub condemned: BTreeMap<String, Instant>,
    /// The VMs that the manager has made, by incarnation.
    made: BTreeMap<u64, Made>,
    /// The machines that have asked for each VMID. A clone shows whose it is only when it is done.
    requests: BTreeMap<u32, BTreeSet<String>>,
    deleting: BTreeSet<String>,
    gone: BTreeSet<String>,
    /// The most replicas that each pool has been asked for.
    replicas: BTreeMap<String, u64>,
    /// The seeds that another's VM has had attached, and that may therefore be left behind.
    pub spared: BTreeSet<String>,
    /// When each host was last seen off, or cut off.
    last_lost: BTreeMap<String, Instant>,
    /// When each VMID was last seen on such a host.
    last_marooned: BTreeMap<u32, Instant>,
    changes_seen: usize,
}

struct Made {
    vmid: u32,
    machine: Option<String>,
    exists: bool,
    has_booted: bool,
    /// Its machine's object is gone, and another may take the name.
    is_history: bool,
}

impl Referee {
    pub fn object(&mut self, violation: String) {
        if !self.violations.contains(&violation) {
            self.violations.push(violation);
        }
    }

    /// The VMIDs of the VMs ever made for `machine`, and whether each still exists.
    pub fn made_for(&self, machine: &str) -> impl Iterator<Item = (u32, bool)> {
        self.made
            .values()
            .filter(move |vm| vm.machine.as_deref() == Some(machine))
            .map(|vm| (vm.vmid, vm.exists))
    }

    /// A command to a guest is judged as it leaves: unlike a change to a VM, a lost one is not waited for.
    pub fn see_departure(&mut self, sim: &Sim, sent: &Sent) {
        self.see_proxmox(sim);
        let guest = sent
            .path
            .split_once("/agent/")
            .and_then(|(vm, _)| sim.vm(vm.rsplit('/').next()?.parse().ok()?));
        if let Some(vm) = guest.filter(|vm| !self.made.contains_key(&vm.incarnation)) {
            self.object(format!("no bystander is changed: a command went to the guest of VM {}", vm.vmid));
        }
    }

    pub fn see_request(&mut self, sim: &Sim, sent: &Sent, body: &[u8]) {
        self.see_proxmox(sim);
        if let Some((_, volume)) = sent.path.split_once("/content/") {
            // A copy that a person makes between our look and this call cannot be known of.
            let file = volume.rsplit("%2F").next().unwrap_or_default();
            let mut ours = sim.vms().into_iter().filter(|vm| self.made.contains_key(&vm.incarnation));
            if let Some(vm) = ours.find(|vm| vm.config.values().any(|value| value.contains(file))) {
                self.object(format!("no seed in use is deleted: VM {} has {file}", vm.vmid));
            }
        }
        if sent.path.ends_with("/clone") || sent.path.ends_with("/qemu") {
            let form: BTreeMap<_, _> = form_urlencoded::parse(body).collect();
            let vmid = form.get("newid").or(form.get("vmid")).and_then(|vmid| vmid.parse().ok());
            if let Some((vmid, machine)) = vmid.zip(form.get("description").and_then(|text| machine_in(text)))
            {
                self.requests.entry(vmid).or_default().insert(machine);
            }
        }
    }

    pub fn see_proxmox(&mut self, sim: &Sim) {
        for host in sim.lost_hosts() {
            let marooned = sim.vms().into_iter().filter(|vm| vm.host == host);
            self.last_marooned.extend(marooned.map(|vm| (vm.vmid, Instant::now())));
            self.last_lost.insert(host, Instant::now());
        }
        let changes = sim.history_since(self.changes_seen);
        self.changes_seen += changes.len();
        for change in &changes {
            self.see_change(sim, change);
        }
    }

    fn see_change(&mut self, sim: &Sim, change: &Change) {
        let Change { vmid, incarnation, what, .. } = change;
        let is_ours = matches!(change.by, Actor::Token(_));
        if is_ours && *what == What::Created {
            let made =
                Made { vmid: *vmid, machine: None, exists: true, has_booted: false, is_history: false };
            self.made.insert(*incarnation, made);
        }
        let Some(vm) = self.made.get_mut(incarnation) else {
            let values = sim.vm(*vmid).into_iter().flat_map(|vm| vm.config.into_values());
            let seeds = values.filter(|value| value.contains(":iso/capve-"));
            self.spared.extend(seeds.filter_map(|value| Some(value.split(',').next()?.to_owned())));
            if is_ours {
                self.object(format!("no bystander is changed: VM {vmid} was {what:?}"));
            }
            return;
        };
        // A guest that someone starts before it has its seed joins nothing.
        let is_seedless = |now: VmView| {
            now.incarnation == *incarnation
                && !now.get("description").unwrap_or_default().contains("start=requested")
        };
        vm.has_booted |= *what == What::Started && (is_ours || !sim.vm(*vmid).is_some_and(is_seedless));
        vm.exists &= *what != What::Destroyed;
        match &vm.machine {
            None => self.attribute(sim, *vmid, *incarnation),
            Some(machine) if is_ours && vm.has_booted && matches!(what, What::Stopped | What::Destroyed) => {
                if !self.deleting.contains(machine) {
                    let violation =
                        format!("a VM that has booted stays: VM {vmid} of {machine} was {what:?}");
                    self.object(violation);
                }
            }
            Some(_) => {}
        }
    }

    fn attribute(&mut self, sim: &Sim, vmid: u32, incarnation: u64) {
        let vm = sim.vm(vmid).filter(|vm| vm.incarnation == incarnation);
        let only_asker =
            self.requests.get(&vmid).filter(|askers| askers.len() == 1).and_then(BTreeSet::first);
        let Some(machine) = vm.and_then(|vm| machine_in(vm.get("description")?)).or(only_asker.cloned())
        else {
            return;
        };
        let others = self.made.values().filter(|other| other.machine.as_ref() == Some(&machine));
        let violation = others.filter(|other| !other.is_history).find_map(|other| match other {
            Made { exists: true, vmid: other, .. } => {
                Some(format!("at most one VM per machine: {machine} has {other} and {vmid}"))
            }
            Made { has_booted: true, vmid: other, .. } => {
                Some(format!("no VM that has booted is made again: {machine} had {other}, and now {vmid}"))
            }
            _ => None,
        });
        violation.into_iter().for_each(|violation| self.object(violation));
        self.made.entry(incarnation).and_modify(|vm| vm.machine = Some(machine));
    }

    pub fn see_kubernetes(&mut self, sim: &Sim, kube: &Kube, revision: &Revision) {
        self.see_proxmox(sim);
        let Revision { key, object, is_gone, .. } = revision;
        if key.is::<IpAddressClaim>() && (*is_gone || object.is_deleting()) {
            self.see_release(object);
        } else if key.is::<MachinePool>() {
            let most = self.replicas.entry(key.id.clone()).or_default();
            *most = object["spec"]["replicas"].as_u64().unwrap_or(1).max(*most);
        } else if key.is::<PveMachine>() && object.is_deleting() {
            self.see_deletion(sim, kube, revision);
        } else if let Some(pool) = object.label(POOL_NAME_LABEL).map(|name| object.beside(name)) {
            self.see_pool(kube, &pool);
        }
    }

    fn see_release(&mut self, claim: &Value) {
        // A PveCluster's address is held by its load balancer.
        let name = claim.name();
        let holder = name
            .rsplit_once("-net")
            .map_or_else(|| name.replace("-endpoint", "-lb"), |(machine, _)| machine.into());
        if let Some(vmid) = self.vm_of(&claim.beside(&holder)) {
            self.object(format!(
                "an address is held while its VM exists: {} of VM {vmid} is free",
                claim.id()
            ));
        }
    }

    fn see_pool(&mut self, kube: &Kube, pool: &str) {
        let surge =
            kube.json::<PveMachinePool>(pool).and_then(|it| it["spec"]["strategy"]["maxSurge"].as_u64());
        // A create takes no precondition, so one that is held up can bring back a member that has come and gone.
        let members =
            pools::members(kube, pool).iter().filter(|it| !self.gone.contains(&it.id())).count() as u64;
        if self.replicas.get(pool).is_some_and(|replicas| members > replicas + surge.unwrap_or(1)) {
            self.object(format!("a pool keeps within its surge: {pool} has {members} members"));
        }
    }

    fn see_deletion(&mut self, sim: &Sim, kube: &Kube, Revision { key, object, is_gone, .. }: &Revision) {
        let machine = &key.id;
        self.deleting.insert(machine.clone());
        if !is_gone {
            return;
        }
        let uuid = object["spec"]["providerID"].text().trim_start_matches("proxmox://");
        let remembers = |cluster: &Arc<Value>| cluster.annotation(&format!("{STRANDED}{uuid}")).is_some();
        let is_stranded =
            self.made_for(machine).next().is_some() && kube.all_json::<PveCluster>().iter().any(remembers);
        if is_stranded {
            self.see_stranding(sim, machine);
        } else if object.annotation(ABANDON_ANNOTATION).is_none() {
            // A copy of a machine has the original's providerID, and no VM.
            let uuid = Some(uuid).filter(|uuid| !uuid.is_empty() && self.made_for(machine).next().is_some());
            let mut volumes = sim.volumes().into_iter().map(|volume| volume.volid);
            let seed = uuid
                .and_then(|uuid| volumes.find(|volid| volid.contains(uuid) && !self.spared.contains(volid)));
            if let Some(left) = self.vm_of(machine).map(|vmid| format!("VM {vmid}")).or(seed) {
                self.object(format!("nothing is left after deletion: {machine} is gone, and {left} is not"));
            }
        }
        if !is_stranded {
            self.deleting.remove(machine);
        }
        self.gone.insert(machine.clone());
        let made = self.made.values_mut().filter(|vm| vm.machine.as_ref() == Some(machine));
        made.for_each(|vm| vm.is_history = true);
    }

    /// The requests that let a VM go can be held up for minutes, in which its host may come back, or a person move it.
    fn see_stranding(&mut self, sim: &Sim, machine: &str) {
        let vmid = self.vm_of(machine);
        let host = vmid.and_then(|vmid| sim.vm(vmid)).map(|vm| vm.host);
        let marooned = vmid.and_then(|vmid| self.last_marooned.get(&vmid));
        let was_lost = |(lost, at): (&String, &Instant)| {
            host.as_ref().is_none_or(|host| host == lost) && at.elapsed() < mins(5)
        };
        if !self.last_lost.iter().any(was_lost) && marooned.is_none_or(|at| at.elapsed() >= mins(5)) {
            self.object(format!("only a VM on a lost host is let go: {machine}'s is on {host:?}"));
        }
    }

    pub fn vm_of(&self, machine: &str) -> Option<u32> {
        self.made_for(machine).filter_map(|(vmid, exists)| exists.then_some(vmid)).last()
    }
}

/// The machine that a VM's description names.
fn machine_in(description: &str) -> Option<String> {
    description.split_whitespace().find_map(|word| word.strip_prefix("machine=")).map(Into::into)
}
