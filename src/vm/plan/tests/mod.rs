//! Tables of situations, each with the one step that the planner takes in it.

mod booted;
mod create;
mod leave;
mod remove;
mod request;

use std::sync::Arc;

use serde_json::{Value, json};
use uuid::Uuid;

use super::*;
use crate::{
    datacenter::{Sighting, Snapshot},
    proxmox::{Error, ErrorKind, TaskState, VmRef, VmRow, Vmid, Volid},
    time::after,
    vm::{
        BootInputs, Desired,
        fixtures::{self, at},
        ownership::Marker,
        record::{Boot, Origin, Request, Share},
    },
};

/// A name, a change to the table's scene, and the step as [`describe`] puts it. In the last, `*` is any text.
type Case = (&'static str, fn(&mut Scene), &'static str);

/// All that the planner goes by. The machine was placed as VM 100 on pve1 at time zero.
struct Scene {
    desired: Desired,
    inputs: BootInputs,
    is_deleted: bool,
    record: Record,
    inventory: Option<Inventory>,
    observed: Observed,
    pace: Pace,
    reservations: Reservations,
    seconds: u64,
}

impl Scene {
    /// A machine that has all it needs and no VM yet.
    fn new() -> Self {
        Self {
            desired: fixtures::desired(json!({}), json!({})),
            inputs: BootInputs { data: Ok(b"#cloud-config".to_vec().into()), leases: Ok(Vec::new()) },
            is_deleted: false,
            record: Record::new("ns/m".into(), Uuid::from_u128(1)),
            inventory: Some(fixtures::inventory()),
            observed: Observed {
                templates: Some(vec![fixtures::template()]),
                source: Some(Some(fixtures::template())),
                storage_facts: Some(Default::default()),
                bridges: Some(Default::default()),
                is_free: Some(true),
                is_running: Some(false),
                needs_ssh: Some(false),
                ..Observed::default()
            },
            pace: Pace::default(),
            reservations: Reservations::default(),
            seconds: 0,
        }
    }

    /// A machine that has come as far as `stage`, with a live read of its VM if there is one by then.
    fn at(stage: Stage) -> Self {
        let mut scene = Self::new();
        let origin = Some(Origin::Template(at("pve1", 9000)));
        scene.record.vm = Some(Attempt {
            stage,
            ..Attempt::new(at("pve1", 100), time(0), origin, Share::default(), Vec::new())
        });
        if stage >= Stage::StartRequested {
            scene.attempt().seeds.current = Some(scene.seed(true));
        }
        if stage >= Stage::Made {
            scene.see_ours(&[]);
        }
        scene
    }

    /// A machine whose VM runs, and is listed so.
    fn booted() -> Self {
        let mut scene = Self::at(Stage::Started);
        scene.attempt().boot = Some(crate::vm::record::Boot::first(&scene.our_vm(&[]), time(0)));
        scene.boot().addresses.push([192, 0, 2, 10].into());
        scene.list(VmRow { name: Some("m".into()), ..fixtures::running("pve1", 100, 4) });
        scene.observed.is_running = Some(true);
        scene.pace.proved = Some((scene.record.uuid, Vmid(100)));
        scene
    }

    fn spec(&mut self, machine: Value) {
        self.desired = fixtures::desired(machine, json!({}));
    }

    fn attempt(&mut self) -> &mut Attempt {
        self.record.vm.as_mut().unwrap()
    }

    fn boot(&mut self) -> &mut Boot {
        self.attempt().boot.as_mut().unwrap()
    }

    fn list(&mut self, row: VmRow) {
        self.inventory.as_mut().unwrap().vms.insert(row.at.vmid, row);
    }

    fn lose_host(&mut self) {
        self.inventory.as_mut().unwrap().hosts.first_entry().unwrap().get_mut().online = false;
        self.see(Sighting::HostDown("pve1".into()));
    }

    fn seed(&self, secrets: bool) -> SeedVolume {
        let file = SeedVolume::file_name(self.record.uuid, Vmid(100), 1, secrets);
        SeedVolume { host: "pve1".into(), volume: Volid::new("shared", "iso", &file) }
    }

    /// The machine's VM as its stage leaves it, and with `settings`.
    fn our_vm(&self, settings: &[(&str, &str)]) -> Vm {
        let seed = self.record.vm.as_ref().and_then(|attempt| attempt.seeds.current.as_ref());
        let description = Marker::new(&self.record, Vmid(100), seed.is_some()).description();
        let disc = seed.map(|seed| format!("{},media=cdrom", seed.volume));
        let mut all = vec![("name", "m"), ("description", &description), ("digest", "d1")];
        all.extend(disc.iter().flat_map(|disc| [("ide2", disc.as_str()), ("onboot", "1")]));
        all.extend(settings);
        fixtures::vm(at("pve1", 100), &all)
    }

    fn see(&mut self, sighting: Sighting) {
        self.observed.vm = Some((time(self.seconds), sighting));
    }

    fn see_ours(&mut self, settings: &[(&str, &str)]) {
        self.see(Sighting::Vm(self.our_vm(settings)));
    }

    fn see_a_strangers(&mut self) {
        self.see(Sighting::Vm(fixtures::vm(at("pve1", 100), &[("name", "m")])));
    }

    /// The search for another VM that has the seed with secrets attached has found `user`.
    fn see_seed_user(&mut self, user: Option<VmRef>) {
        self.observed.seed_user = Some((self.seed(true).volume, user));
    }

    /// A task for `op` began at time zero, and still runs.
    fn run_task(&mut self, op: Op) {
        self.attempt().request = Some(Request { op, at: time(0), task: Some("UPID:pve1:1".into()) });
        self.observed.task = Some(Ok(TaskState::Running));
    }

    fn goal(&self) -> Goal<'_> {
        if self.is_deleted { Goal::Gone } else { Goal::Exist(&self.desired, &self.inputs) }
    }

    fn plan(&mut self) -> Step {
        let now = time(self.seconds);
        self.observed.inventory =
            self.inventory.clone().map(|inventory| Arc::new(Snapshot::new(inventory, now)));
        let Self { record, observed, pace, reservations, .. } = &*self;
        Planner {
            goal: self.goal(),
            record,
            observed,
            pace,
            reservations,
            creates_per_host: 1,
            now,
            entropy: 7,
        }
        .plan()
    }
}

fn time(seconds: u64) -> Timestamp {
    after(Timestamp::UNIX_EPOCH, Duration::from_secs(seconds))
}

fn error(kind: ErrorKind) -> Error {
    Error::new(kind, "oops")
}

#[track_caller]
fn check(start: impl Fn() -> Scene, cases: &[Case]) {
    let wrong = cases.iter().filter_map(|(case, change, expected)| {
        let mut scene = start();
        change(&mut scene);
        let step = describe(scene.plan(), &scene.record);
        (!fits(&step, expected)).then(|| format!("{case}\n  expected: {expected}\n  planned:  {step}\n"))
    });
    let wrong: String = wrong.collect();
    assert!(wrong.is_empty(), "{wrong}");
}

fn fits(text: &str, pattern: &str) -> bool {
    let parts: Vec<_> = pattern.split('*').map(regex::escape).collect();
    regex::Regex::new(&format!("^{}$", parts.join(".*"))).unwrap().is_match(text)
}

/// A step in a few words. A new record is given by how it differs from the `old` one.
fn describe(step: Step, old: &Record) -> String {
    match step {
        Step::Look(query) => format!("look {query:?}"),
        Step::Note(new) => format!("note {}", changes(&json!(old), &json!(new))),
        Step::Call(op, call) => format!("call {} {call:?}", <&str>::from(op)),
        Step::Abort(_) => "abort".into(),
        Step::Rest(Rest { state: None, wake_in, .. }) => format!("idle {wake_in:?}"),
        Step::Rest(Rest { state: Some(state), beyond_repair, .. }) => {
            format!("{} {state}", if beyond_repair { "beyond repair" } else { "rest" })
        }
        Step::Queue(host, _) => format!("queue {host}"),
        Step::Released => "released".into(),
    }
}

/// The fields that differ, as `/path=value`. One that has gone is null.
fn changes(old: &Value, new: &Value) -> String {
    let patch = json!(json_patch::diff(old, new));
    let change = |change: &Value| format!("{}={}", change["path"].as_str().unwrap(), change["value"]);
    let mut changes: Vec<_> = patch.as_array().unwrap().iter().map(change).collect();
    changes.sort();
    changes.join(" ")
}
