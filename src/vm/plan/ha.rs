//! Putting a VM under Proxmox HA, and taking away what held it there once it is gone.
//!
//! Each VM has a group or rule of its own, which only says where it may run. Keeping siblings apart is left to
//! placement: Proxmox's negative affinity is binding, and would leave no host for a rollout's extra machine.

use std::{collections::BTreeSet, ops::ControlFlow::Continue};

use sha2::{Digest, Sha256};

use super::{Call, Flow, Planner, Query, need};
use crate::{
    proxmox::{HaChange, HaState, Host, Vmid},
    vm::{
        Desired,
        placement::moving::recovery_hosts,
        record::{Attempt, Boot, Op, Presence},
    },
};

impl<'a> Planner<'a> {
    /// This waits for the bootstrap, which a restart on another host would spoil, and for a VM that nothing pins.
    pub(super) fn put_under_ha(&self, desired: &Desired, attempt: &Attempt, boot: &Boot) -> Flow {
        let is_ready = boot.has_come_up(desired, self.now)
            && boot.pins.is_empty()
            && boot.seen.presence == Presence::Running;
        if !desired.high_availability || !is_ready {
            return Continue(());
        }
        let inventory = self.inventory()?;
        let allowed: BTreeSet<_> =
            inventory.hosts.keys().filter(|host| desired.hosts.allow(host)).cloned().collect();
        if attempt.ha_hosts.as_ref() == Some(&allowed) {
            return Continue(());
        }
        let (state, bridges) = (self.ha_state(attempt)?, self.bridges()?);
        let vm = self.changeable(attempt)?;
        self.note(attempt, |attempt| attempt.ha_hosts = Some(BTreeSet::new()))?;
        let hosts = recovery_hosts(desired, inventory, bridges, vm);
        match next_change(state, self.ha_name(), vm.at.vmid, hosts) {
            Some(change) => self.call(Op::Ha, Call::Ha(change)),
            None => self.note(attempt, |attempt| attempt.ha_hosts = Some(allowed)),
        }
    }

    /// Deletes the group or rule of a VM that is gone. The destroy has purged its resource.
    pub(super) fn forget_in_ha(&self, attempt: &Attempt) -> Flow {
        if attempt.ha_hosts.is_none() {
            return Continue(());
        }
        match self.ha_state(attempt)? {
            HaState { hosts: None, .. } => self.note(attempt, |attempt| attempt.ha_hosts = None),
            HaState { has_rules: true, .. } => {
                self.call(Op::Ha, Call::Ha(HaChange::DeleteRule(self.ha_name())))
            }
            HaState { .. } => self.call(Op::Ha, Call::Ha(HaChange::DeleteGroup(self.ha_name()))),
        }
    }

    fn ha_state(&self, attempt: &Attempt) -> Flow<&'a HaState> {
        need(self.observed.ha.as_ref(), || Query::Ha(attempt.at.vmid, self.ha_name()))
    }

    /// The name holds the machine's own too, so that a copied record never finds the original's group or rule.
    fn ha_name(&self) -> String {
        let digest = Sha256::digest(format!("{} {}", self.record.uuid, self.record.owner));
        format!("capve-{}", hex::encode(&digest[..10]))
    }
}

/// A rule needs its resource to exist, and HA must not act on that before the rule holds it.
fn next_change(state: &HaState, name: String, vmid: Vmid, hosts: BTreeSet<Host>) -> Option<HaChange> {
    let (is_held, is_new) =
        (state.hosts.as_ref() == Some(&hosts) || state.has_other_rule, state.hosts.is_none());
    match (state.is_resource, is_held, state.is_managed) {
        (false, ..) => Some(HaChange::AddResource(vmid)),
        (true, false, _) if state.has_rules => Some(HaChange::SetRule { name, vmid, hosts, is_new }),
        (true, false, _) => Some(HaChange::SetGroup { name, hosts, is_new }),
        (true, true, false) => Some(HaChange::Activate { vmid, group: (!state.has_rules).then_some(name) }),
        (true, true, true) => None,
    }
}
