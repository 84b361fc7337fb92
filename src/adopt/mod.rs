//! Taking a live cluster over from the IONOS provider (CAPMOX), and giving it back. No I/O.
//!
//! A plan is what is left to do, as a pure function of the objects and the VMs. No progress is stored, so a run that
//! was killed goes on with a new plan. `docs/from-capmox.md` says why the steps have their order.

mod capmox;
mod check;
mod claims;
mod finish;
mod forward;
mod machine;
mod object;
mod objects;
mod pause;
mod references;
mod step;
#[cfg(test)]
mod tests;
mod translate;
mod undo;

use std::collections::BTreeMap;

use serde_json::Value;

pub(crate) use self::{
    check::dropped_vlan,
    object::Object,
    objects::Objects,
    step::{Action, Step, Wait},
};
use crate::{
    datacenter::Vm,
    proxmox::{GuestInterface, Vmid},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Goal {
    Adopt,
    Undo,
    /// Remove CAPMOX's objects for good.
    Finish,
}

/// What Proxmox shows of the VMs that the objects name. One that it does not list is left out, and an error says why
/// one cannot be read.
pub(crate) type Vms = BTreeMap<Vmid, Result<Found, String>>;

#[derive(Clone, Debug)]
pub(crate) struct Found {
    pub vm: Vm,
    pub is_running: bool,
    /// What the guest agent reports. It is empty if the agent is silent.
    pub interfaces: Vec<GuestInterface>,
}

#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub steps: Vec<Step>,
    /// The objects that take the place of CAPMOX's in Git.
    pub manifests: Vec<Value>,
    /// What a person should know, although it is no obstacle.
    pub remarks: Vec<String>,
}

/// Each reason why the goal cannot be reached safely, with its mend.
pub(crate) type Refusals = Vec<String>;

impl Goal {
    pub fn plan(self, objects: &Objects, vms: &Vms) -> Result<Plan, Refusals> {
        let only = |steps| Plan { steps, ..Plan::default() };
        match self {
            Self::Adopt => forward::plan(objects, vms),
            Self::Undo => undo::plan(objects, vms).map(only),
            Self::Finish => finish::plan(objects).map(only),
        }
    }

    /// Whether the plan depends on Proxmox.
    pub fn needs_vms(self, objects: &Objects) -> bool {
        let has_begun = objects.handover().is_some();
        match self {
            Self::Adopt => objects.old_cluster().is_some() && (has_begun || !objects.is_adopted()),
            // The PveCluster is the last of our objects to go, so no VM has a marker without it.
            Self::Undo => objects.new_cluster().is_some() && (has_begun || objects.is_adopted()),
            Self::Finish => false,
        }
    }
}
