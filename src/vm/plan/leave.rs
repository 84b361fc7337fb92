//! Leaving a host that is drained: by live migration where nothing pins the VM, and else by being replaced.
//!
//! The machines of a group leave one at a time, and a host sends one VM at a time. The turn is a reservation, which is
//! taken under the same lock as a placement.

use std::{collections::BTreeMap, ops::ControlFlow::Continue, time::Duration};

use jiff::Timestamp;

use super::{Call, Flow, LATER, Planner, Query, need};
use crate::{
    api::{State, report::Verdict},
    datacenter::{Devices, Reservation, Vm},
    proxmox::Host,
    time::{after, back_off, between},
    vm::{
        Desired,
        placement::moving::{choose_target, has_host_cpu, replacements},
        record::{Attempt, Boot, Departure, FailedMigration, Op, Presence, Progress},
    },
};

/// How often to look at a migration, or for the turn. Waiting for the turn costs no call.
const POLL_EVERY: Duration = Duration::from_secs(3);
/// How long after its request a migration must have begun. HA works in rounds, and the inventory lags.
const BEGIN_WITHIN: Duration = Duration::from_secs(90);
const FIRST_BACK_OFF: Duration = Duration::from_secs(30);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(10 * 60);

impl Planner<'_> {
    /// Gives the time until the next look, if the VM is to leave.
    pub(super) fn leave_host(
        &self,
        desired: &Desired,
        attempt: &Attempt,
        boot: &Boot,
    ) -> Flow<Option<Duration>> {
        if let Some(Departure { from, progress: Progress::Migrating { sent_at: Some(sent_at), .. }, .. }) =
            &boot.departure
            && boot.seen.presence.is_within_reach()
        {
            return self.follow_migration(attempt, boot, from, *sent_at);
        }
        let host = &attempt.at.host;
        if !desired.hosts.is_drained(host) {
            self.note_boot(attempt, |boot| boot.departure = None)?;
            return Continue(None);
        }
        let so_far = boot.departure.as_ref().filter(|departure| departure.from == *host);
        if so_far.is_none() && attempt.seeds.stays.is_some() {
            self.retry_seed(attempt)?;
        }
        let failed = so_far.and_then(|departure| departure.failed.as_ref());
        let progress = self.next_progress(desired, attempt, boot, so_far)?;
        let departure = Departure { from: host.clone(), progress: progress.clone(), failed: failed.cloned() };
        self.note_boot(attempt, |boot| boot.departure = Some(departure))?;
        Continue(match progress {
            Progress::Migrating { to, .. } => {
                return self.call(Op::Migrate, Call::Migrate(attempt.at.clone(), to));
            }
            Progress::Waiting(_) => Some(POLL_EVERY),
            Progress::Failed => failed.map(|failed| self.until(retry_at(failed)).max(POLL_EVERY)),
            // The machine that has the turn may be making room.
            Progress::Blocked(_) if self.turn_holder(desired, attempt).is_some() => Some(POLL_EVERY),
            Progress::Blocked(_) => Some(4 * LATER),
            Progress::Replacing { since, .. } => {
                Some(self.until(desired.replacement_deadline(since))).filter(|wait| !wait.is_zero())
            }
        })
    }

    /// What kept the seed on local storage may have been mended since, so each drain begins with one more try.
    fn retry_seed(&self, attempt: &Attempt) -> Flow {
        let (from, progress) = (attempt.at.host.clone(), Progress::Waiting("its seed to move".into()));
        self.note(attempt, |attempt| {
            attempt.seeds.stays = None;
            if let Some(boot) = &mut attempt.boot {
                boot.departure = Some(Departure { from, progress, failed: None });
            }
        })
    }

    fn next_progress(
        &self,
        desired: &Desired,
        attempt: &Attempt,
        boot: &Boot,
        so_far: Option<&Departure>,
    ) -> Flow<Progress> {
        let failed = so_far.and_then(|departure| departure.failed.as_ref());
        let before = so_far.map(|departure| departure.progress.clone());
        match (before, self.obstacle(desired, attempt, boot), self.turn_holder(desired, attempt)) {
            (Some(replacing @ Progress::Replacing { .. }), ..) => return Continue(replacing),
            (_, Some(obstacle), _) => return Continue(obstacle),
            (Some(Progress::Failed), ..) if failed.is_some_and(|failed| self.now < retry_at(failed)) => {
                return Continue(Progress::Failed);
            }
            (Some(stuck @ (Progress::Blocked(_) | Progress::Failed)), _, Some(_)) => return Continue(stuck),
            (_, _, Some(holder)) => {
                return Continue(Progress::Waiting(format!("{} to leave first", holder.at)));
            }
            _ => {}
        }
        let vm = self.proved(attempt)?;
        let why = match &boot.pins[..] {
            [] => match self.target(desired, vm, failed)? {
                Ok(to) => return Continue(Progress::Migrating { to, sent_at: None }),
                Err(state) => state.detail,
            },
            _ => attempt.pins_in_words().join(", and "),
        };
        if let Some(irreplaceable) = desired.identity.irreplaceable {
            return Continue(Progress::Blocked(format!("{why}; {irreplaceable}")));
        }
        for replacement in replacements(desired, self.resources(&[], &Devices::default())?, vm.at.vmid) {
            match self.choose_host(&replacement, &[])? {
                Ok(_) => {}
                Err(state) if boot.pins.is_empty() => return Continue(Progress::Blocked(state.detail)),
                Err(state) => {
                    return Continue(Progress::Blocked(format!(
                        "{why}; as for a replacement, {}",
                        state.detail
                    )));
                }
            }
        }
        Continue(Progress::Replacing { why, since: self.now })
    }

    /// What keeps the VM from leaving in any way just now.
    fn obstacle(&self, desired: &Desired, attempt: &Attempt, boot: &Boot) -> Option<Progress> {
        let is_booting = boot.needs_data(desired, self.now);
        let blocked = |why: &str| Some(Progress::Blocked(format!("{why}; mend that, or delete the Machine")));
        match (boot.seen.presence, &boot.seen.lock) {
            (Presence::HostDown, _) => blocked("the host is offline"),
            (Presence::Gone, _) => blocked("the VM is gone"),
            (Presence::Halted, _) => blocked("the guest stands still"),
            _ if boot.verdict() == Verdict::Failed || (is_booting && boot.timed_out) => {
                blocked("its bootstrap has failed")
            }
            _ if is_booting => Some(Progress::Waiting("its bootstrap to end".into())),
            (_, Some(lock)) if lock == "suspended" => Some(Progress::Blocked(format!(
                "the VM is hibernated; to resume it, run `qm start {}`",
                attempt.at.vmid
            ))),
            (_, Some(lock)) => Some(Progress::Waiting(format!(
                "the VM's lock ({lock}) to be lifted; if no task is running on it, run `qm unlock {}`",
                attempt.at.vmid
            ))),
            // A migration can cost a VM, and etcd has no member to spare while another is down.
            _ if desired.identity.is_control_plane => self.others(attempt).find_map(|other| {
                let presence = other.seen.as_ref().map(|(seen, _)| seen.presence);
                match presence {
                    _ if other.share.group != desired.identity.group || other.leaving => None,
                    Some(Presence::Running) => None,
                    None => Some(Progress::Waiting(format!("the control plane's {} to start", other.at))),
                    Some(_) => Some(Progress::Blocked(format!(
                        "the control plane's {} does not run; mend that first",
                        other.at
                    ))),
                }
            }),
            _ => None,
        }
    }

    fn others(&self, attempt: &Attempt) -> impl Iterator<Item = &Reservation> {
        self.reservations.iter().filter(|other| other.at.vmid != attempt.at.vmid)
    }

    /// The other machine that leaves before this one.
    fn turn_holder(&self, desired: &Desired, attempt: &Attempt) -> Option<&Reservation> {
        self.others(attempt).find(|other| {
            let is_sent_by_host = other.migrating_to.is_some() && other.at.host == attempt.at.host;
            is_sent_by_host || (other.leaving && other.share.group == desired.identity.group)
        })
    }

    fn target(
        &self,
        desired: &Desired,
        vm: &Vm,
        failed: Option<&FailedMigration>,
    ) -> Flow<Result<Host, State>> {
        let (no_models, no_devices) = (BTreeMap::new(), Devices::default());
        let cpu_models = match has_host_cpu(vm) {
            true => need(self.observed.cpu_models.as_ref(), || Query::CpuModels)?,
            false => &no_models,
        };
        let failed = failed.map_or(&[][..], |failed| std::slice::from_ref(&failed.to));
        Continue(choose_target(desired, self.resources(&[], &no_devices)?, vm, cpu_models, failed))
    }

    /// Follows a migration whose request has ended well or unseen. Under HA that is before the migration begins.
    fn follow_migration(
        &self,
        attempt: &Attempt,
        boot: &Boot,
        from: &Host,
        sent_at: Timestamp,
    ) -> Flow<Option<Duration>> {
        let (vm, age) = (self.proved(attempt)?, between(sent_at, self.now));
        let has_left = vm.at.host != *from;
        let is_moved_by_ha = !has_left && matches!(boot.seen.ha.as_deref(), Some("migrate" | "relocate"));
        let is_moving = vm.config.get("lock") == Some("migrate") || is_moved_by_ha;
        if is_moving || (!has_left && age < BEGIN_WITHIN) {
            return Continue(Some(POLL_EVERY));
        }
        if has_left {
            self.note_boot(attempt, |boot| boot.departure = None)?;
        }
        let error = need(self.observed.migration_error.as_ref(), || Query::MigrationError(vm.at.clone()))?;
        let silence = "Proxmox took the request and has not moved the VM; see `ha-manager status`";
        let message = error.as_ref().map_or(silence, |error| &error.message).to_owned();
        self.note(attempt, |attempt| {
            attempt.departure_mut().map_or((), |departure| departure.fail(message, self.now))
        })?;
        Continue(None)
    }
}

fn retry_at(failed: &FailedMigration) -> Timestamp {
    after(failed.at, back_off(failed.count, FIRST_BACK_OFF, LONGEST_BACK_OFF))
}
