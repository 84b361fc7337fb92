//! After first boot: following the VM, and the few changes still made to it. It is never made again.

use std::{
    ops::ControlFlow::{Break, Continue},
    time::Duration,
};

use secrecy::ExposeSecret;

use super::{Flow, LATER, Last, Planner, Query, Step, idle, locked, need, params, rest};
use crate::{
    api::Reason,
    bootstrap::Payload,
    datacenter::Vm,
    time::after,
    vm::{
        BootInputs, Desired, Node,
        ownership::Ownership,
        record::{Attempt, Boot, Op, Presence, SeedVolume, Seen},
        spec::hardware::retagged,
    },
};

/// How far the inventory can be behind: a sample every 10 s, and two caches of 2 s.
const INVENTORY_LAG: Duration = Duration::from_secs(15);

impl<'a> Planner<'a> {
    pub(super) fn maintain(
        &self,
        desired: &Desired,
        inputs: &BootInputs,
        attempt: &Attempt,
        boot: &Boot,
    ) -> Last {
        self.time_dead_host(attempt)?;
        self.follow_vm(attempt, boot)?;
        self.note_role(desired, inputs, attempt, boot)?;
        let next_poll = self.follow_bootstrap(desired, attempt, boot)?;
        if desired.is_temporary {
            return idle(next_poll);
        }
        let is_migrating = boot.departure.as_ref().is_some_and(|departure| departure.target().is_some());
        if boot.seen.presence.is_within_reach() && boot.seen.lock.is_none() && !is_migrating {
            self.remove_secrets(desired, attempt, boot)?;
            self.retag(desired, attempt)?;
            self.unpin_seed(desired, attempt, boot)?;
        }
        let next_move = self.leave_host(desired, attempt, boot)?;
        if boot.seen.lock.is_none() && !is_migrating {
            self.put_under_ha(desired, attempt, boot)?;
        }
        let expiry =
            boot.data_expires(desired).filter(|at| *at > self.now && boot.needs_data(desired, self.now));
        // A host that was lost only for a moment leaves no disagreement that would end its count.
        let recount =
            (attempt.host_dead_since.is_some() && boot.seen.presence != Presence::HostDown).then_some(LATER);
        // An inventory that disagrees with the record wakes the machine.
        idle([next_poll, next_move, recount, expiry.map(|at| self.until(at))].into_iter().flatten().min())
    }

    /// Records that no Node is to come, while the bootstrap data that says so is still at hand.
    fn note_role(&self, desired: &Desired, inputs: &BootInputs, attempt: &Attempt, boot: &Boot) -> Flow {
        let is_open = desired.identity.node == Node::Awaited && !boot.has_no_kubelet;
        match &inputs.data {
            Ok(data) if is_open && !Payload::new(data.expose_secret()).expects_node() => {
                self.note_boot(attempt, |boot| boot.has_no_kubelet = true)
            }
            _ => Continue(()),
        }
    }

    /// Keeps `boot.seen` up to date. While the inventory agrees with it, that costs no call.
    fn follow_vm(&self, attempt: &Attempt, boot: &Boot) -> Flow {
        let snapshot = need(self.observed.inventory.as_ref(), || Query::Inventory)?;
        let inventory = &snapshot.inventory;
        let is_listed = snapshot.agrees(&attempt.at, &boot.seen, boot.proved_at());
        let is_behind = self.pace.verified_at.is_some_and(|at| snapshot.taken_at < after(at, INVENTORY_LAG));
        // Anyone can write a record that agrees with the inventory, so its VM is read once before it is believed.
        let is_unproved = boot.seen.presence.is_within_reach() && !self.pace.has_proved(self.record);
        let is_trusted = is_listed || is_behind;
        if is_trusted && !is_unproved && self.observed.vm.is_none() {
            return Continue(());
        }
        let mut storages = Vec::new();
        let seen = match self.ownership(attempt)? {
            Ownership::Ours(vm, _) => {
                let running = match (self.observed.is_running, boot.seen.presence) {
                    (None, Presence::Running) if is_trusted => true,
                    _ => self.is_running(vm)?,
                };
                let ha = inventory.vms.get(&vm.at.vmid).and_then(|row| row.ha.clone());
                let seen = Seen { ha, ..Seen::of(vm, running) };
                match self.observed.halted.clone().filter(|_| self.observed.is_running.is_some()) {
                    None => seen,
                    halted => {
                        storages.extend(vm.config.disk_storages());
                        Seen { presence: Presence::Halted, halted, ..seen }
                    }
                }
            }
            Ownership::Absent | Ownership::Foreign => Presence::Gone.into(),
            Ownership::Undetermined(state)
                if state.reason == Reason::HostUnreachable && snapshot.is_down(&attempt.at) =>
            {
                Presence::HostDown.into()
            }
            Ownership::Undetermined(state) => return rest(state, LATER),
        };
        self.note_boot(attempt, |boot| {
            let is_running = seen.presence == Presence::Running;
            let is_new_run = (is_running || seen.halted.is_some())
                && !is_trusted
                && snapshot.started_after(&attempt.at, boot.proved_at());
            if is_new_run || (is_running && boot.seen.presence != Presence::Running) {
                boot.proved_at = self.observed.vm.as_ref().map(|(at, _)| *at);
                // DHCP may give a restarted guest another address.
                boot.readdress_until = Some(after(self.now, super::verdict::READDRESS_FOR));
            }
            (boot.seen, boot.storages) = (seen, storages);
        })
    }

    /// The VM, proved ours by a live read, for something that cannot be undone.
    pub(super) fn proved(&self, attempt: &Attempt) -> Flow<&'a Vm> {
        if self.observed.is_vm_inferred {
            return Break(Step::Look(Query::Vm(attempt.at.clone())));
        }
        match self.ownership(attempt)? {
            Ownership::Ours(vm, _) => Continue(vm),
            // `follow_vm` has already recorded what became of the VM.
            _ => idle(Some(LATER)),
        }
    }

    pub(super) fn changeable(&self, attempt: &Attempt) -> Flow<&'a Vm> {
        let vm = self.proved(attempt)?;
        locked(vm).map_or(Continue(vm), |state| rest(state, LATER))
    }

    fn remove_secrets(&self, desired: &Desired, attempt: &Attempt, boot: &Boot) -> Flow {
        let seeds = &attempt.seeds;
        if boot.needs_data(desired, self.now)
            || (seeds.litter.is_empty() && !seeds.current.as_ref().is_some_and(SeedVolume::has_secrets))
        {
            return Continue(());
        }
        let vm = self.changeable(attempt)?;
        self.swap_in_clean_seed(desired, attempt, vm)?;
        self.delete_old_seeds(attempt, Some(vm))
    }

    fn retag(&self, desired: &Desired, attempt: &Attempt) -> Flow {
        let tags = desired.all_tags(attempt.own_tags_refused || attempt.adopted.is_some());
        if attempt.tags == tags {
            return Continue(());
        }
        let vm = self.changeable(attempt)?;
        let change = match retagged(&vm.config, &attempt.tags, &tags).as_str() {
            "" => params([("delete", "tags")]),
            tags => params([("tags", tags)]),
        };
        self.configure(Op::Retag(tags), vm, change)
    }

    pub(super) fn note_boot(&self, attempt: &Attempt, change: impl FnOnce(&mut Boot)) -> Flow {
        self.note(attempt, |attempt| attempt.boot.as_mut().map_or((), change))
    }
}
