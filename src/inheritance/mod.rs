//! How a live machine follows its group in `onFailure`, `timeouts` and `bootstrapCheck`. No I/O.
//!
//! An annotation lists the values that the machine has from its group. Any other value in its spec was set on that
//! machine by a person, and stays until it is removed.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use kube::ResourceExt;
use serde_json::{Value, json};

use crate::api::{INHERITED_ANNOTATION, PveMachine, machine::Settings};

/// The fields that follow the group. Each has an annotation that goes before the group's template, because a
/// ClusterClass hands annotations down to live machines, and rolls them for any change to a template.
const FIELDS: [(&str, &str); 5] = [
    ("onFailure", "pve.infrastructure.cluster.x-k8s.io/on-failure"),
    ("bootstrapCheck", "pve.infrastructure.cluster.x-k8s.io/bootstrap-check"),
    ("timeouts.create", "pve.infrastructure.cluster.x-k8s.io/create-timeout"),
    ("timeouts.bootstrap", "pve.infrastructure.cluster.x-k8s.io/bootstrap-timeout"),
    ("timeouts.hostDown", "pve.infrastructure.cluster.x-k8s.io/host-down-timeout"),
];

/// The fields that are set, by their paths in the spec.
type Values = BTreeMap<String, String>;

/// What a machine needs in order to be in step with its group.
#[derive(Debug, PartialEq)]
pub(crate) struct Update {
    /// The fields to set, and with `None` to remove.
    changes: Vec<(&'static str, Option<String>)>,
    inherited: Values,
}

impl Update {
    /// `group` is the machine's template, if that still exists. `None` if nothing is to be written.
    pub fn of(machine: &PveMachine, group: Option<&Settings>) -> Option<Self> {
        let own = values(&machine.spec.settings);
        let annotations = machine.annotations();
        let stored: Option<Values> =
            annotations.get(INHERITED_ANNOTATION).and_then(|text| serde_json::from_str(text).ok());
        let template = group.map(values);
        let is_as_cloned = machine.metadata.generation == Some(1) && machine.spec.provider_id.is_none();
        let before = match &stored {
            Some(stored) => stored.clone(),
            // The template may have been edited since the machine was cloned from it.
            None if is_as_cloned && template.is_some() => own.clone(),
            None => template.clone().unwrap_or_default(),
        };
        let mut wanted = template.unwrap_or_else(|| before.clone());
        for (field, annotation) in FIELDS {
            wanted
                .extend(annotations.get(annotation).map(|value| (field.to_owned(), value.trim().to_owned())));
        }

        let mut update = Self { changes: Vec::new(), inherited: Values::new() };
        for (field, _) in FIELDS {
            let (has, wants) = (own.get(field), wanted.get(field));
            if has.is_none() || has == before.get(field) {
                update.changes.extend((has != wants).then(|| (field, wants.cloned())));
                update.inherited.extend(wants.map(|value| (field.to_owned(), value.clone())));
            }
        }
        let is_noted = match stored {
            Some(stored) => stored == update.inherited,
            None => own.is_empty() || group.is_none(),
        };
        (!update.changes.is_empty() || !is_noted).then_some(update)
    }

    /// The merge patch for the PveMachine.
    pub fn patch(&self) -> Value {
        let mut patch =
            json!({"metadata": {"annotations": {INHERITED_ANNOTATION: json!(self.inherited).to_string()}}});
        for (field, value) in &self.changes {
            *field.split('.').fold(&mut patch["spec"], |parent, key| &mut parent[key]) = json!(value);
        }
        patch
    }

    /// The changes in words, if the spec changes at all.
    pub fn summary(&self) -> Option<String> {
        let words = |(field, value): &(_, Option<String>)| {
            format!("{field} is {}", value.as_deref().unwrap_or("unset"))
        };
        (!self.changes.is_empty()).then(|| self.changes.iter().map(words).collect::<Vec<_>>().join(", "))
    }
}

/// The annotation for a machine that is being made with its group's `settings`, if it needs one.
pub(crate) fn annotation_for_new(settings: &Settings) -> Option<(String, String)> {
    let inherited = values(settings);
    (!inherited.is_empty()).then(|| (INHERITED_ANNOTATION.into(), json!(inherited).to_string()))
}

fn values(settings: &Settings) -> Values {
    let Settings { on_failure, bootstrap_check, timeouts, .. } = settings;
    let spec = json!({"onFailure": on_failure, "bootstrapCheck": bootstrap_check, "timeouts": timeouts});
    let value = |field: &str| field.split('.').fold(&spec, |parent, key| &parent[key]).as_str();
    FIELDS.iter().filter_map(|(field, _)| Some((field.to_string(), value(field)?.to_owned()))).collect()
}
