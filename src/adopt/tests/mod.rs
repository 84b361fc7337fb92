//! Plans, carried out on the cluster in `tests/capmox` by a model of the API server and Proxmox.

mod refusals;
mod steps;
mod translation;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::*;
use crate::{
    api::{FINALIZER, secret_finalizer},
    capi::{MOVE_LABEL, PAUSED_ANNOTATION},
    proxmox::{VmConfig, VmRef},
};

const WORKER: &str = "demo-workers-45pmw-zl9zb";
const ROUTED: &str = "demo-routed-hrl78-h29px";

fn recorded(file: &str) -> String {
    std::fs::read_to_string(format!("{}/tests/capmox/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[derive(Clone)]
struct World {
    objects: Vec<Value>,
    /// Each VM's host and config.
    vms: BTreeMap<u32, (String, Value)>,
    /// The last resourceVersion that was given out.
    version: u64,
}

impl World {
    fn new() -> Self {
        let read = |file| serde_saphyr::from_multiple::<Value>(&recorded(file)).unwrap();
        let configs: BTreeMap<String, Value> = serde_json::from_str(&recorded("vms.json")).unwrap();
        let vm = |(path, config): (String, Value)| {
            let parts: Vec<_> = path.split('/').collect();
            (parts[4].parse().unwrap(), (parts[2].to_owned(), config))
        };
        let objects = ["cluster-api.yaml", "capmox.yaml", "ipam.yaml"].map(read).concat();
        Self { objects, vms: configs.into_iter().map(vm).collect(), version: 0 }
    }

    fn find(&self, kind: &str, name: &str) -> Option<usize> {
        self.objects.iter().position(|object| object["kind"] == kind && object["metadata"]["name"] == name)
    }

    fn get(&self, kind: &str, name: &str) -> &Value {
        &self.objects[self.find(kind, name).unwrap_or_else(|| panic!("no {kind} {name}"))]
    }

    fn patch(&mut self, kind: &str, name: &str, patch: Value) {
        let index = self.find(kind, name).unwrap_or_else(|| panic!("no {kind} {name}"));
        json_patch::merge(&mut self.objects[index], &patch);
        self.version += 1;
        self.objects[index]["metadata"]["resourceVersion"] = self.version.into();
    }

    fn remove(&mut self, kind: &str, name: &str) {
        self.objects.remove(self.find(kind, name).unwrap());
    }

    fn patch_vm(&mut self, vmid: u32, patch: Value) {
        json_patch::merge(&mut self.vms.get_mut(&vmid).unwrap().1, &patch);
    }

    fn read(&self) -> (Objects, Vms) {
        let cluster = Object(self.get("Cluster", "demo").clone());
        let objects = Objects {
            cluster,
            others: self.objects.iter().cloned().map(Object).collect(),
            chosen_secret: None,
        };
        let found = |(vmid, (host, config)): (&u32, &(String, Value))| {
            let config: VmConfig = serde_json::from_value(config.clone()).unwrap();
            let link = |(n, mac)| GuestInterface {
                name: format!("ens{}", 18 + n),
                mac: Some(mac),
                addresses: Vec::new(),
            };
            let interfaces =
                crate::vm::spec::network::macs(&config).into_iter().enumerate().map(link).collect();
            let vm = Vm { at: VmRef { host: host.as_str().into(), vmid: Vmid(*vmid) }, config };
            (Vmid(*vmid), Ok(Found { vm, is_running: true, interfaces }))
        };
        (objects, self.vms.iter().map(found).collect())
    }

    fn plan(&self, goal: Goal) -> Result<Plan, Refusals> {
        let (objects, vms) = self.read();
        goal.plan(&objects, &if goal.needs_vms(&objects) { vms } else { Vms::new() })
    }

    /// Works towards `goal` as the command does, and stops after `limit` writes. Says whether it got there.
    fn run(&mut self, goal: Goal, mut limit: usize) -> bool {
        for _ in 0..20 {
            let steps = self.plan(goal).unwrap().steps;
            if steps.is_empty() {
                return true;
            }
            for step in steps {
                if let Action::Wait(wait) = step.action {
                    self.let_controllers_work();
                    assert_eq!(wait.pending(&self.read().0), None);
                    break;
                } else if limit == 0 {
                    return false;
                } else if !self.write(&step.action) {
                    break;
                }
                limit -= 1;
                self.assert_nothing_is_at_risk(&step.text);
            }
        }
        panic!("the plans do not end");
    }

    fn done(mut self, goal: Goal) -> Self {
        assert!(self.run(goal, usize::MAX));
        self
    }

    /// Says whether the write's precondition held.
    fn write(&mut self, action: &Action) -> bool {
        match action {
            Action::Create(new) => {
                assert_eq!(self.find(new.kind(), new.name()), None);
                self.objects.push(new.0.clone());
                self.patch(new.kind(), new.name(), json!({"metadata": {"uid": new.to_string()}}));
            }
            Action::Patch(object, patch) | Action::PatchStatus(object, patch) => {
                let present = &self.get(object.kind(), object.name())["metadata"]["resourceVersion"];
                if patch["metadata"].get("resourceVersion").is_some_and(|planned| planned != present) {
                    return false;
                }
                self.patch(object.kind(), object.name(), patch.clone());
            }
            Action::Delete(object) => {
                let finalizers = &self.get(object.kind(), object.name())["metadata"]["finalizers"];
                assert!(finalizers.is_null(), "a controller would clean up after {object}");
                self.remove(object.kind(), object.name());
            }
            Action::SetNotes(vm, notes) => {
                self.patch_vm(vm.at.vmid.0, json!({"description": (!notes.is_empty()).then_some(notes)}));
            }
            Action::Wait(_) => unreachable!(),
        }
        true
    }

    /// What Cluster API and capve do by themselves.
    fn let_controllers_work(&mut self) {
        let is_paused = self.get("Cluster", "demo")["spec"]["paused"] == true;
        for object in self.objects.clone().into_iter().map(Object) {
            let generation = &object["metadata"]["generation"];
            let condition = |kind: &str, is_true: bool| json!({"type": kind, "status": if is_true { "True" } else { "False" }, "observedGeneration": generation});
            let mut conditions = object.items("/status/conditions").to_vec();
            if let Some(paused) = conditions.iter_mut().find(|it| it["type"] == "Paused") {
                *paused = condition("Paused", is_paused);
            } else if object.kind().starts_with("Pve")
                && !is_paused
                && object.annotation(PAUSED_ANNOTATION).is_none()
            {
                conditions =
                    ["Ready", "ProxmoxAvailable", "VMProvisioned"].map(|kind| condition(kind, true)).into();
            } else {
                continue;
            }
            self.patch(object.kind(), object.name(), json!({"status": {"conditions": conditions}}));
            if object.kind() == "PveCluster" {
                self.patch("PveCluster", "demo", json!({"metadata": {"finalizers": [FINALIZER]}}));
                let secret = Object(self.get("Secret", "proxmox").clone());
                let hold = step::Edit::of(&secret)
                    .finalizer(&secret_finalizer("demo"), true)
                    .label(MOVE_LABEL, Some(""));
                hold.step(String::new()).map(|step| self.write(&step.action));
            }
        }
    }

    /// Neither the garbage collector, CAPMOX nor Cluster API has a reason to delete anything.
    fn assert_nothing_is_at_risk(&self, after: &str) {
        let (objects, _) = self.read();
        for object in &objects.others {
            let exists = |owner: &Value| objects.others.iter().any(|other| other.is_named_by(owner));
            assert!(object.owners().iter().all(exists), "after {after:?}, an owner of {object} is gone");
        }
        let is_paused = objects.cluster["spec"]["paused"] == true;
        for (machine, name) in objects.machines() {
            let kind = machine.text("/spec/infrastructureRef/kind");
            assert!(objects.get(kind, name).is_some(), "after {after:?}, {machine} has no {kind}");
            let is_armed =
                |old: &Object| !old.owners().is_empty() && old.annotation(PAUSED_ANNOTATION).is_none();
            let has_two = objects.get("ProxmoxMachine", name).is_some_and(is_armed)
                && objects.get("PveMachine", name).is_some();
            assert!(!has_two, "after {after:?}, both providers look after {machine}");
        }
        let old = objects.referrers().filter(|object| references::names_capmox(object)).count();
        assert!(
            is_paused || [0, objects.referrers().count()].contains(&old),
            "after {after:?}, a rollout starts"
        );
    }

    /// Everything but what controllers keep for themselves.
    fn lasting(&self) -> Value {
        let lasting = |object: &Value| {
            let mut object = object.clone();
            json_patch::merge(&mut object, &json!({"status": null, "metadata": {"resourceVersion": null}}));
            object["metadata"].as_object_mut().unwrap().retain(|_, value| *value != json!({}));
            (format!("{} {}", object["kind"], object["metadata"]["name"]), object)
        };
        json!([self.objects.iter().map(lasting).collect::<BTreeMap<_, _>>(), self.vms])
    }

    #[track_caller]
    fn assert_same(&self, other: &Self, when: &str) {
        let difference = json_patch::diff(&other.lasting(), &self.lasting());
        assert!(difference.is_empty(), "{when}: {difference}");
    }
}
