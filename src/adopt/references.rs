//! Cluster API's references to infrastructure objects. A handover changes their kind, and nothing else.

use serde_json::{Value, json};

use super::{Object, Objects, Step};
use crate::api::GROUP;

/// CAPMOX's kinds, and ours in their place.
const KINDS: [[&str; 2]; 3] = [
    ["ProxmoxCluster", "PveCluster"],
    ["ProxmoxMachine", "PveMachine"],
    ["ProxmoxMachineTemplate", "PveMachineTemplate"],
];

/// Where a reference may be, in Cluster API's own kinds and then in the control planes.
const PLACES: [&str; 5] = [
    "/spec/template/spec/infrastructureRef",
    "/spec/machineTemplate/spec/infrastructureRef",
    "/spec/machineTemplate/infrastructureRef",
    "/spec/infrastructureTemplate",
    "/spec/infrastructureRef",
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Provider {
    Capmox,
    Capve,
}

/// The name of the machine template that `object` uses, of either provider.
pub(super) fn template_name(object: &Object) -> Option<&str> {
    let is_template = |reference: &&Value| KINDS[2].iter().any(|kind| reference["kind"] == *kind);
    PLACES.iter().filter_map(|place| object.pointer(place)).find(is_template)?["name"].as_str()
}

pub(super) fn names_capmox(object: &Object) -> bool {
    let mut references = PLACES.iter().filter_map(|place| object.pointer(place));
    references.any(|reference| KINDS.iter().any(|[old, _]| reference["kind"] == *old))
}

/// The steps that point each reference at the object of `provider`.
pub(super) fn point_at(objects: &Objects, provider: Provider) -> Vec<Step> {
    let api_version = match provider {
        Provider::Capmox => objects.old_cluster().map_or("", |old| old.text("/apiVersion")).to_owned(),
        Provider::Capve => format!("{GROUP}/v1alpha1"),
    };
    let step = |object: &Object| {
        let (mut patch, mut new_kind) = (Value::Null, None);
        for (place, reference) in PLACES.iter().filter_map(|place| Some((place, object.pointer(place)?))) {
            let kinds =
                KINDS.map(|[old, new]| if provider == Provider::Capve { (old, new) } else { (new, old) });
            let Some((_, kind)) = kinds.into_iter().find(|(other, _)| reference["kind"] == *other) else {
                continue;
            };
            let change = place.split('/').skip(1).fold(&mut patch, |parent, key| &mut parent[key]);
            *change = json!({"kind": kind});
            // References of the older contract have a version.
            if reference["apiVersion"].is_string() {
                change["apiVersion"] = api_version.as_str().into();
            }
            new_kind = Some(kind);
        }
        Some(Step::patch(format!("Point {object} at its {}", new_kind?), object, patch))
    };
    objects.referrers().filter_map(step).collect()
}
