//! The next step for one VM, as a pure function of the goal, the record and what has been seen.
//!
//! The planner is a chain of stages: [`place`], [`create`], [`booted`] and [`remove`]. Each either finds its work done
//! and lets the next go on, or breaks with the one [`Step`] that it needs, which `?` hands up. Every pass starts from
//! the top, so a crash after any step is no special case.

mod address;
mod booted;
mod conclude;
mod create;
mod ha;
mod leave;
mod observed;
mod pace;
mod place;
mod remove;
mod request;
mod seeds;
mod step;
#[cfg(test)]
mod tests;
mod unpin;
mod verdict;

use std::{
    convert::Infallible,
    ops::ControlFlow::{self, Break, Continue},
    time::Duration,
};

use jiff::Timestamp;

pub use self::{
    conclude::{Conclusion, conclude},
    observed::{GuestReply, Observed},
    pace::Pace,
    step::{Call, GuestQuery, Query, Rest, Step},
};
use super::{
    Goal, Record, RecordError,
    ownership::{Ownership, original_of, ownership},
    placement::storage::Storages,
    record::{Attempt, Boot, Discard, Op, Pin, Presence, SeedVolume, Stage, attached_seed},
    spec::seed_drive::has_seed_disk,
};
use crate::{
    api::{Reason, State},
    datacenter::{Bridges, Reservations, StorageFacts, Vm},
    proxmox::{Host, Inventory, Params, VmRef},
    time::between,
};

/// How soon to look again at something that is in motion.
const SOON: Duration = Duration::from_secs(2);
/// How soon to look again at something that others must mend.
pub const LATER: Duration = Duration::from_secs(15);

/// A stage's result: go on with a `T`, or take this step.
type Flow<T = ()> = ControlFlow<Step, T>;
/// The result of a stage that always ends in a step.
type Last = Flow<Infallible>;

pub struct Planner<'a> {
    pub goal: Goal<'a>,
    pub record: &'a Record,
    pub observed: &'a Observed,
    pub pace: &'a Pace,
    pub reservations: &'a Reservations,
    pub creates_per_host: usize,
    pub now: Timestamp,
    pub entropy: u64,
}

impl<'a> Planner<'a> {
    pub fn plan(&self) -> Step {
        let Break(step) = self.stages();
        step
    }

    fn stages(&self) -> Last {
        let Some(attempt) = &self.record.vm else {
            self.find_by_marker()?;
            return match self.goal {
                Goal::Exist(desired, inputs) => self.place(desired, inputs),
                Goal::Gone => Break(Step::Released),
            };
        };
        self.follow_request(attempt)?;
        match (self.goal, &attempt.boot) {
            (Goal::Exist(desired, inputs), Some(boot)) => self.maintain(desired, inputs, attempt, boot),
            (Goal::Exist(desired, inputs), None) if attempt.discard.is_none() => {
                self.create(desired, inputs, attempt)
            }
            _ => self.remove(attempt),
        }
    }

    fn inventory(&self) -> Flow<&'a Inventory> {
        Continue(&need(self.observed.inventory.as_ref(), || Query::Inventory)?.inventory)
    }

    /// The inventory, provided that its host has quorum. One without quorum lists an old state.
    fn current_inventory(&self) -> Flow<&'a Inventory> {
        let inventory = self.inventory()?;
        or_wait(inventory.check_quorum().map_err(State::from))?;
        Continue(inventory)
    }

    fn storages<'b>(&'b self, host: &'b Host) -> Flow<Storages<'a, 'b>> {
        let inventory = self.inventory()?;
        Continue(Storages { inventory, facts: self.storage_facts()?, host })
    }

    fn storage_facts(&self) -> Flow<&'a StorageFacts> {
        need(self.observed.storage_facts.as_ref(), || Query::StorageFacts)
    }

    fn bridges(&self) -> Flow<&'a Bridges> {
        need(self.observed.bridges.as_ref(), || Query::Bridges)
    }

    /// Keeps the time since which the attempt's host has been dead. A view without quorum starts it over.
    fn time_dead_host(&self, attempt: &Attempt) -> Flow {
        let is_dead = attempt.dead_host(self.inventory()?).is_some();
        self.note(attempt, |attempt| {
            attempt.host_dead_since = is_dead.then(|| attempt.host_dead_since.unwrap_or(self.now))
        })
    }

    /// Whose the VM is, from a live read. If it is ours, the record first learns what the VM shows.
    fn ownership(&self, attempt: &Attempt) -> Flow<Ownership<'a>> {
        // A host without quorum may still have the config of a VM that now runs elsewhere.
        let inventory = self.current_inventory()?;
        let (_, sighting) = need(self.observed.vm.as_ref(), || Query::Vm(attempt.at.clone()))?;
        if let Some(original) = original_of(self.record, sighting) {
            return self.refuse_copy(attempt, original);
        }
        let ownership = ownership(self.record, attempt, sighting);
        if let Ownership::Ours(vm, marker) = &ownership {
            self.note(attempt, |attempt| {
                attempt.move_to(&vm.at);
                // A record that was restored from an old backup does not know that the VM has started.
                if marker.start_requested && attempt.stage < Stage::StartRequested {
                    attempt.reach(Stage::Started);
                    attempt.boot = Some(Boot::first(vm, self.now));
                    attempt.discard = None;
                }
                if let Some(boot) = &mut attempt.boot {
                    boot.pins = Pin::all_of(vm, self.record.uuid, inventory);
                }
                let attached = attached_seed(&vm.config, self.record.uuid).map(|(_, volume)| volume);
                if attached.is_none() && has_seed_disk(&vm.config) {
                    attempt.seeds.replace(None);
                }
                if let Some(volume) = attached.filter(|volume| !attempt.seeds.knows(volume)) {
                    attempt.seeds.replace(Some(SeedVolume { host: vm.at.host.clone(), volume }));
                }
            })?;
        }
        Continue(ownership)
    }

    /// All that a copied record names is the original's, so the copy has nothing to show and nothing to remove.
    fn refuse_copy<T>(&self, attempt: &Attempt, original: String) -> Flow<T> {
        if matches!(self.goal, Goal::Gone) {
            return Break(Step::Released);
        }
        self.note_boot(attempt, |boot| boot.seen = Presence::Gone.into())?;
        rest(State::new(Reason::RecordInvalid, RecordError::Copied(original).to_string()), LATER)
    }

    fn is_running(&self, vm: &Vm) -> Flow<bool> {
        need(self.observed.is_running, || Query::IsRunning(vm.at.clone()))
    }

    /// Breaks with the changed record, unless `change` leaves it as it is.
    fn note(&self, attempt: &Attempt, change: impl FnOnce(&mut Attempt)) -> Flow {
        let mut changed = attempt.clone();
        change(&mut changed);
        if changed == *attempt { Continue(()) } else { self.go_on_with(changed) }
    }

    fn go_on_with<T>(&self, attempt: Attempt) -> Flow<T> {
        Break(Step::Note(Box::new(Record { vm: Some(attempt), lost: false, ..self.record.clone() })))
    }

    fn discard<T>(&self, attempt: &Attempt, why: Discard) -> Flow<T> {
        self.go_on_with(Attempt { discard: Some(why), ..attempt.clone() })
    }

    /// Makes a call, unless the last one failed too short a while ago.
    fn call<T>(&self, op: Op, call: Call) -> Flow<T> {
        // A value that Proxmox refused has no bearing on a deletion.
        let is_moot =
            |state: &State| matches!(self.goal, Goal::Gone) && state.reason == Reason::InvalidConfiguration;
        match self.pace.retry.as_ref().filter(|retry| retry.retry_at > self.now && !is_moot(&retry.state)) {
            Some(retry) => rest(retry.state.clone(), self.until(retry.retry_at)),
            None => Break(Step::Call(op, Box::new(call))),
        }
    }

    /// Changes the config, provided that it is still the one that proved the VM ours.
    fn configure<T>(&self, op: Op, vm: &Vm, changes: Params) -> Flow<T> {
        self.call(op, Call::Configure(vm.at.clone(), with_digest(vm, changes)))
    }

    /// Turns off the protection that a clone inherits, which forbids removing its drives or the VM itself.
    fn unprotect(&self, vm: &Vm) -> Flow {
        if vm.config.flag("protection") {
            self.configure(Op::Edit, vm, params([("protection", "0")]))
        } else {
            Continue(())
        }
    }

    /// Waits until no lost request can take effect any more.
    fn await_lost_request(&self, attempt: &Attempt) -> Flow {
        match attempt.doubt_until.filter(|until| *until > self.now) {
            Some(until) => self.busy(
                attempt,
                "waiting out a request whose answer was lost",
                self.until(until).min(LATER),
            ),
            None => Continue(()),
        }
    }

    /// Rests while something is under way.
    fn busy<T>(&self, attempt: &Attempt, doing: &str, wake_in: Duration) -> Flow<T> {
        let (at, number) = (&attempt.at, self.record.attempt_number());
        let state = match (self.goal, &attempt.discard, &self.record.failures) {
            (Goal::Gone, ..) => State::new(Reason::Deleting, format!("{at}: {doing}")),
            _ if attempt.boot.is_some() => return idle(Some(wake_in)),
            (_, Some(Discard::Failed(why)), _) => {
                State::new(Reason::VMCreateFailed, format!("attempt {number} on {}: {why}; {doing}", at.host))
            }
            (_, _, Some(failures)) => State::new(
                Reason::VMCreating,
                format!("{at}: {doing} (attempt {number}, after: {})", failures.message),
            ),
            _ => State::new(Reason::VMCreating, format!("{at}: {doing}")),
        };
        rest(state, wake_in)
    }

    fn until(&self, time: Timestamp) -> Duration {
        between(self.now, time)
    }
}

/// What has been `seen`, or else the step that reads it.
fn need<T>(seen: Option<T>, query: impl FnOnce() -> Query) -> Flow<T> {
    seen.map_or_else(|| Break(Step::Look(query())), Continue)
}

fn rest<T>(state: State, wake_in: Duration) -> Flow<T> {
    Break(Step::Rest(Rest::new(state, wake_in)))
}

fn idle<T>(wake_in: Option<Duration>) -> Flow<T> {
    Break(Step::Rest(Rest { state: None, wake_in, beyond_repair: false }))
}

/// The value of `result`, or a rest until someone has mended its error.
fn or_wait<T>(result: Result<T, impl std::borrow::Borrow<State>>) -> Flow<T> {
    result.map_or_else(|state| rest(state.borrow().clone(), LATER), Continue)
}

fn locked(vm: &Vm) -> Option<State> {
    let (lock, at) = (vm.config.get("lock")?, &vm.at);
    let mend = match vm.config.is_hibernated() {
        true => format!("It is hibernated; to resume it, run `qm start {}` on {}", at.vmid, at.host),
        false => unlocking(at),
    };
    Some(State::new(Reason::VMLocked, format!("{at} is locked ({lock}). {mend}")))
}

/// A task that dies with its host leaves its lock behind.
pub(super) fn unlocking(at: &VmRef) -> String {
    format!("If no task is running on it, run `qm unlock {}` on {}", at.vmid, at.host)
}

fn params<const N: usize>(entries: [(&str, &str); N]) -> Params {
    entries.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

fn with_digest(vm: &Vm, mut params: Params) -> Params {
    params.extend(vm.config.get("digest").map(|digest| ("digest".to_owned(), digest.to_owned())));
    params
}
