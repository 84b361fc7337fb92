//! One step of a plan: a single write, or a wait.

use serde_json::{Value, json};

use super::{Object, Objects, pause};
use crate::{capi::PAUSED_ANNOTATION, datacenter::Vm};

#[derive(Clone, Debug)]
pub(crate) struct Step {
    /// What it does, as a command: "Pause Cluster demo".
    pub text: String,
    pub action: Action,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Create(Object),
    /// A JSON merge patch.
    Patch(Object, Value),
    PatchStatus(Object, Value),
    Delete(Object),
    /// Sets a VM's notes, provided that its config is still the one that was read.
    SetNotes(Vm, String),
    /// Later steps are planned anew once this is over.
    Wait(Wait),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Wait {
    /// The running controller has reached Proxmox with the cluster's credentials.
    Capve,
    /// Each controller of Cluster API has seen the pause, and its object as that is now.
    Pause,
    /// They work again, and so does capve on any machine that it has.
    Resumption,
}

impl Wait {
    /// What is still missing.
    pub fn pending(self, objects: &Objects) -> Option<String> {
        match self {
            Self::Capve => match objects.new_cluster() {
                Some(cluster) if cluster.is_now("ProxmoxAvailable") && cluster.is("Ready") => None,
                cluster => {
                    Some(match cluster.and_then(|it| it.condition("ProxmoxAvailable")?["message"].as_str()) {
                        Some(message) => format!("the controller says: {message}"),
                        None => {
                            format!("no capve controller answers in the namespace {}", objects.namespace())
                        }
                    })
                }
            },
            Self::Pause => pause::not_paused_yet(objects),
            Self::Resumption => pause::not_resumed_yet(objects),
        }
    }

    pub(super) fn step(self) -> Step {
        let text = match self {
            Self::Capve => "Wait until capve reaches Proxmox",
            Self::Pause => "Wait until Cluster API has seen that, and stands still",
            Self::Resumption => "Wait until the controllers work again",
        };
        Step { text: text.into(), action: Action::Wait(self) }
    }
}

impl Step {
    pub(super) fn create(object: Value) -> Self {
        let object = Object(object);
        Self { text: format!("Make {object}"), action: Action::Create(object) }
    }

    pub(super) fn patch(text: String, object: &Object, patch: Value) -> Self {
        Self { text, action: Action::Patch(object.clone(), patch) }
    }

    /// Removes an object without its controller's clean-up, which would destroy the VM. The finalizer goes together
    /// with a pause, so that the controller does not put it back.
    pub(super) fn remove(object: &Object, finalizer: &str) -> impl Iterator<Item = Self> + use<> {
        let edit = Edit::of(object).finalizer(finalizer, false);
        let release = edit
            .step(format!("Take the finalizer off {object}"))
            .and_then(|step| edit.annotation(PAUSED_ANNOTATION, Some("")).step(step.text));
        let delete = Self { text: format!("Delete {object}"), action: Action::Delete(object.clone()) };
        release.into_iter().chain((!object.is_deleting()).then_some(delete))
    }
}

/// A change of an object's metadata. It leaves out what is so already.
pub(super) struct Edit<'a> {
    object: &'a Object,
    changes: Value,
}

impl<'a> Edit<'a> {
    pub fn of(object: &'a Object) -> Self {
        Self { object, changes: Value::Null }
    }

    /// Takes off the owners that `goes` picks, and adds `new`.
    pub fn owners(self, goes: impl Fn(&Value) -> bool, new: Option<Value>) -> Self {
        let mut owners: Vec<_> = self.object.owners().iter().filter(|owner| !goes(owner)).cloned().collect();
        owners.extend(new.filter(|new| owners.iter().all(|owner| owner["uid"] != new["uid"])));
        self.list("ownerReferences", owners)
    }

    pub fn finalizer(self, name: &str, is_wanted: bool) -> Self {
        let mut all = self.object.items("/metadata/finalizers").to_vec();
        all.retain(|other| is_wanted || other != name);
        all.extend((is_wanted && all.iter().all(|other| other != name)).then(|| name.into()));
        self.list("finalizers", all)
    }

    pub fn annotation(self, key: &str, value: Option<&str>) -> Self {
        self.entry("annotations", key, value)
    }

    pub fn label(self, key: &str, value: Option<&str>) -> Self {
        self.entry("labels", key, value)
    }

    /// `None` if there is nothing to change. A patch replaces a list whole, so it holds only for the version that was read.
    pub fn step(&self, text: String) -> Option<Step> {
        let mut metadata = Some(self.changes.clone()).filter(|changes| !changes.is_null())?;
        metadata["resourceVersion"] = self.object["metadata"]["resourceVersion"].clone();
        Some(Step::patch(text, self.object, json!({"metadata": metadata})))
    }

    fn list(mut self, field: &str, items: Vec<Value>) -> Self {
        if self.object.items(&format!("/metadata/{field}")) != items {
            self.changes[field] = json!((!items.is_empty()).then_some(items));
        }
        self
    }

    fn entry(mut self, field: &str, key: &str, value: Option<&str>) -> Self {
        if self.object["metadata"][field][key].as_str() != value {
            self.changes[field][key] = json!(value);
        }
        self
    }
}
