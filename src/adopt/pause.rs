//! The pause around a handover. While it lasts, neither Cluster API nor a provider acts on the cluster.

use serde_json::json;

use super::{Object, Objects, Step, Wait};
use crate::api::HANDOVER_ANNOTATION;

/// The values of the Cluster's handover annotation.
pub(super) const ADOPTING: &str = "adopting";
pub(super) const UNDOING: &str = "undoing";

/// Puts `work` between a pause and its end. `way` is stored with the pause, to tell it from a person's.
pub(super) fn around(objects: &Objects, way: &str, work: Vec<Step>) -> Vec<Step> {
    let cluster = &objects.cluster;
    let set = |verb: &str, way: Option<&str>| {
        let change = json!({"metadata": {"annotations": {HANDOVER_ANNOTATION: way}}, "spec": {"paused": way.map(|_| true)}});
        Step::patch(format!("{verb} {cluster}"), cluster, change)
    };
    let is_paused = cluster["spec"]["paused"] == true && objects.handover() == Some(way);
    let mut steps = Vec::from_iter((!is_paused).then(|| set("Pause", Some(way))));
    steps.extend((!is_paused || not_paused_yet(objects).is_some()).then(|| Wait::Pause.step()));
    // A controller that saw the pause end before it saw a new reference would start a rollout.
    let last_wait = (!work.is_empty()).then(|| Wait::Pause.step());
    steps.extend(work.into_iter().chain(last_wait).chain([set("Unpause", None), Wait::Resumption.step()]));
    steps
}

/// The objects that tell of a pause. A control plane of the older contract does not.
fn witnesses(objects: &Objects) -> impl Iterator<Item = &Object> {
    objects
        .referrers()
        .chain(objects.own("MachineHealthCheck"))
        .filter(|object| object.condition("Paused").is_some())
}

pub(super) fn not_paused_yet(objects: &Objects) -> Option<String> {
    witnesses(objects)
        .find(|object| !object.is_now("Paused"))
        .map(|object| format!("{object} does not say Paused"))
}

pub(super) fn not_resumed_yet(objects: &Objects) -> Option<String> {
    let paused = witnesses(objects).find(|object| object.is("Paused"));
    // Only the controller writes `VMProvisioned`.
    let unproved =
        objects.made("PveMachine").find(|machine| !(machine.is("VMProvisioned") && machine.is("Ready")));
    paused.map(|object| format!("{object} is still paused")).or(unproved.map(|machine| {
        let message = machine.condition("Ready").and_then(|ready| ready["message"].as_str());
        format!("capve has not found {machine} in order: {}", message.unwrap_or_default())
    }))
}
