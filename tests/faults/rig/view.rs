//! Looking at a rig: what tests ask of it, and the account that it gives when one fails.

use std::{collections::BTreeMap, fmt::Write, panic::resume_unwind, sync::atomic::Ordering::Relaxed};

use capve::{api::PveMachine, controllers::machine::record_of, vm::Record};
use http::StatusCode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use pve_sim::VmView;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Event, Rig, Sent,
    json::Meta,
    store::{Kind, Revision, qualified},
};

/// How many lines of the timeline a failure shows.
const SHOWN: usize = 400;

impl Rig {
    pub fn machine(&self, name: &str) -> Option<PveMachine> {
        self.kube.get(name)
    }

    pub fn record(&self, name: &str) -> Option<Record> {
        record_of(&self.machine(name)?).ok()?
    }

    pub fn condition<K: Kind>(&self, name: &str, kind: &str) -> Option<Condition> {
        Condition::deserialize(self.kube.json::<K>(name)?.condition(kind)).ok()
    }

    pub fn is_ready(&self, machine: &str) -> bool {
        self.kube.json::<PveMachine>(machine).is_some_and(|machine| machine.is_ready())
    }

    /// Of the machine's `Ready` condition; empty if there is none.
    pub fn reason(&self, machine: &str) -> String {
        self.condition::<PveMachine>(machine, "Ready").map(|ready| ready.reason).unwrap_or_default()
    }

    pub fn message(&self, machine: &str) -> String {
        self.condition::<PveMachine>(machine, "Ready").map(|ready| ready.message).unwrap_or_default()
    }

    /// The VM that the manager has made for the machine, if it still exists.
    pub fn vm(&self, machine: &str) -> Option<VmView> {
        self.sim.vm(self.up_to_date_referee().vm_of(&qualified(machine))?)
    }

    pub fn vms_made(&self, machine: &str) -> usize {
        self.up_to_date_referee().made_for(&qualified(machine)).count()
    }

    pub fn events(&self, object: &str) -> Vec<Event> {
        self.events.lock().iter().filter(|event| event.object == qualified(object)).cloned().collect()
    }

    /// How many writes the manager has made, to Kubernetes and to Proxmox.
    pub fn writes(&self) -> usize {
        self.writes.load(Relaxed)
    }

    /// Adds a line to the timeline.
    pub fn note(&self, line: String) {
        self.timeline.lock().push((self.elapsed(), line));
    }

    pub(super) fn note_write(&self, sent: &Sent, status: StatusCode) {
        self.writes.fetch_add(1, Relaxed);
        let path = sent.path.split("/namespaces/").last().unwrap_or_default();
        self.note(format!("{} {path} {}", sent.method, status.as_u16()));
        self.progress.notify_waiters();
    }

    /// Adds what has changed in a machine's record to the timeline. `records` holds the last of each.
    pub(super) fn note_record(&self, records: &mut BTreeMap<String, Value>, revision: &Revision) {
        let text = revision.object.annotation(capve::api::RECORD_ANNOTATION);
        let Some(record) = text.and_then(|text| serde_json::from_str::<Value>(text).ok()) else { return };
        if let Some(old) =
            records.insert(revision.key.id.clone(), record.clone()).filter(|old| *old != record)
        {
            self.note(format!("    {} {}", revision.key.id, json_patch::diff(&old, &record)));
        }
    }

    pub(super) fn note_event(&self, event: Event) {
        self.note(format!("  {} {}: {}", event.object, event.reason, event.note));
        self.events.lock().push(event);
    }

    /// Everything that has happened, in order.
    pub fn timeline(&self) -> Vec<String> {
        let mut lines = self.timeline.lock().clone();
        for change in self.sim.history() {
            lines.push((change.at, format!("    VM {} {:?} by {:?}", change.vmid, change.what, change.by)));
        }
        lines.sort_by_key(|(at, _)| *at);
        lines.iter().map(|(at, line)| format!("{:9.3} {line}", at.as_secs_f64())).collect()
    }

    pub fn dump(&self) -> String {
        let timeline = self.timeline();
        let mut out = timeline[timeline.len().saturating_sub(SHOWN)..].join("\n");
        writeln!(out, "\n\nAt {:?}:", self.elapsed()).unwrap();
        for (key, object) in self.kube.everything() {
            writeln!(
                out,
                "{} {}{}",
                key.plural,
                key.id,
                if object.is_deleting() { ", deleting" } else { "" }
            )
            .unwrap();
            for condition in
                object["status"]["conditions"].items().iter().filter(|it| it["reason"] != "NotPaused")
            {
                let [kind, reason, message] =
                    ["type", "reason", "message"].map(|field| condition[field].text());
                writeln!(out, "  {kind}: {reason} {message}").unwrap();
            }
            if let Some(record) = object.annotation(capve::api::RECORD_ANNOTATION) {
                writeln!(out, "  {record}").unwrap();
            }
        }
        for vm in self.sim.vms() {
            let (name, lock) = (vm.name(), vm.get("lock"));
            let VmView { vmid, host, running, created_by, .. } = &vm;
            writeln!(
                out,
                "VM {vmid} {name:?} on {host}, running: {running}, lock: {lock:?}, by {created_by:?}"
            )
            .unwrap();
        }
        for volume in self.sim.volumes().iter().filter(|volume| volume.owner.is_none()) {
            writeln!(out, "{} on {:?}", volume.volid, volume.host).unwrap();
        }
        out
    }

    pub fn fail(&self, why: &str) -> ! {
        if self.is_trial.load(Relaxed) {
            resume_unwind(Box::new(why.to_owned()));
        }
        panic!("{why}\n\n{}", self.dump())
    }
}
