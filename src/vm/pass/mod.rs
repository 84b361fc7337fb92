//! One pass over a VM: ask the planner for a step, take it, and ask again, until there is nothing to do but wait.
//!
//! This is the only part of [`crate::vm`] that changes anything. [`observe`] answers the planner's queries, [`act`]
//! makes its calls, and the record is stored before each call that cannot be repeated.

mod act;
mod observe;
mod poll_state;
mod search;
pub(crate) mod telemetry;
mod warnings;

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use jiff::Timestamp;
use tracing::{info, warn};

pub use self::poll_state::PollState;
use self::{
    act::{act, check, iso_for},
    warnings::warnings_for,
};
use super::{
    Goal, Record,
    plan::{Call, Conclusion, LATER, Observed, Planner, Rest, Step, conclude},
    record::{Attempt, Op, Origin, Request},
};
use crate::{
    api::{Reason, State},
    datacenter::Datacenter,
    proxmox::{Error, ErrorKind, TaskState},
    time::between,
};

/// The most steps in one pass. A VM's whole life takes under a hundred, so more means that a change does not hold.
const MAX_STEPS: usize = 250;
/// A pass that has run this long ends once it has got somewhere, so that its deadline does not cost it that progress.
const SLOW_PASS: Duration = Duration::from_secs(60);
/// How soon to look again after a read failed in a way that passes quickly.
const AFTER_GLITCH: Duration = Duration::from_secs(3);
/// A start that succeeds this soon after its request is proof that the VM runs.
const FRESH_START: Duration = Duration::from_secs(5);

/// Where the record is stored.
pub trait RecordStore: Send {
    type Error;

    /// Stores the record unless it is stored already. It must fail if anyone else has changed the stored one.
    fn save(&mut self, record: &Record) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Publishes a warning. It comes before the record moves past the warning's cause, so that a crash may repeat the
    /// warning but does not lose it.
    fn warn(&mut self, _warning: &str) -> impl Future<Output = ()> + Send {
        async {}
    }
}

pub(crate) struct Pass<'a> {
    pub datacenter: &'a Arc<Datacenter>,
    pub goal: Goal<'a>,
    pub record: &'a mut Record,
    pub poll_state: &'a mut PollState,
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// How the pass ended. `None` if nothing of the machine is left in Proxmox.
    pub rest: Option<Rest>,
    /// The warnings of tasks that succeeded, and of what is left behind. The store was given each as it arose.
    pub warnings: Vec<String>,
}

impl Pass<'_> {
    pub async fn run<S: RecordStore>(mut self, store: &mut S) -> Result<Outcome, S::Error> {
        let (mut seen, mut warnings) = (Observed::default(), Vec::new());
        let mut rest =
            Some(Rest::new(State::new(Reason::ProxmoxError, "a change to the VM does not hold"), LATER));
        let (began, at_first) = (self.now(), self.record.clone());
        if let Goal::Exist(desired, _) = self.goal {
            self.poll_state.pace.see_node(&desired.identity);
            self.poll_state.pace.is_address_due |= self.datacenter.take_address_turn(&self.record.owner);
        }
        for _ in 0..MAX_STEPS {
            for warning in self.settle_request(&mut seen).await {
                store.warn(&warning).await;
                warnings.push(warning);
            }
            seen.forget_if_old(self.now());
            let step = self.plan(&seen);
            let is_slow = between(began, self.now()) >= SLOW_PASS;
            if is_slow && matches!(step, Step::Look(_)) && *self.record != at_first {
                rest = Some(Rest { state: None, wake_in: Some(Duration::ZERO), beyond_repair: false });
                break;
            }
            for warning in warnings_for(self.record, &step, &seen) {
                store.warn(&warning).await;
                warnings.push(warning);
            }
            if let ControlFlow::Break(end) = self.take(step, &mut seen, store).await? {
                rest = end;
                break;
            }
        }
        self.datacenter.watch(&self.record.owner);
        store.save(self.record).await?;
        Ok(Outcome { rest, warnings })
    }

    /// Plans a step and reserves what it takes under one lock, so that two machines never take the same room.
    fn plan(&mut self, observed: &Observed) -> Step {
        let (now, environment) = (self.now(), &self.datacenter.environment);
        let mut reservations = self.datacenter.reservations();
        let was_making = reservations.is_making(&self.record.owner);
        reservations.set(&self.record.owner, self.record.reservation());
        if let (Goal::Exist(..), None, Some(snapshot)) = (self.goal, &self.record.vm, &observed.inventory) {
            reservations.keep_tally(snapshot);
        }
        let planner = Planner {
            goal: self.goal,
            record: self.record,
            observed,
            pace: &self.poll_state.pace,
            reservations: &reservations,
            creates_per_host: environment.creates_per_host,
            now,
            entropy: (environment.entropy)(),
        };
        let step = planner.plan();
        match &step {
            Step::Note(record) => reservations.set(&record.owner, record.reservation()),
            Step::Call(Op::Download, _) => reservations.enter_download(&self.record.owner),
            Step::Queue(host, _) => reservations.enqueue(&self.record.owner, host),
            _ => {}
        }
        // A copy that ends makes room, and one that begins may have made another host the best. A called machine
        // that changes its line calls no other, since each copy would then wake a whole line.
        if reservations.is_making(&self.record.owner) != was_making {
            reservations.call_next().iter().for_each(|owner| (environment.wake)(owner));
        }
        step
    }

    async fn take<S: RecordStore>(
        &mut self,
        step: Step,
        seen: &mut Observed,
        store: &mut S,
    ) -> Result<ControlFlow<Option<Rest>>, S::Error> {
        let done = match step {
            Step::Rest(rest) | Step::Queue(_, rest) => Err(rest),
            Step::Released => return Ok(ControlFlow::Break(None)),
            Step::Look(query) => self.observe(query, seen).await.map_err(after_failed_read),
            Step::Note(record) => {
                if record.vm.is_none() {
                    (*seen, *self.poll_state) = Default::default();
                }
                telemetry::noted(self.record, &record, self.now());
                *self.record = *record;
                Ok(())
            }
            Step::Call(op, call) => {
                seen.forget_after(&call);
                self.call(op, &call, seen, store).await?
            }
            Step::Abort(task) => {
                store.save(self.record).await?;
                warn!(%task, "aborting a task that is overdue");
                (seen.aborted, seen.task) = (true, None);
                self.datacenter.client.abort_task(&task).await.map_err(after_failed_read)
            }
        };
        Ok(done.map_or_else(|rest| ControlFlow::Break(Some(rest)), ControlFlow::Continue))
    }

    /// Stores the intent, and only then makes the call.
    async fn call<S: RecordStore>(
        &mut self,
        op: Op,
        call: &Call,
        seen: &mut Observed,
        store: &mut S,
    ) -> Result<Result<(), Rest>, S::Error> {
        let checked = check(self.datacenter, call).await;
        let (now, doing) = (self.now(), op.doing());
        let Some(attempt) = &mut self.record.vm else { return Ok(Ok(())) };
        let iso = match iso_for(call, self.goal, &mut attempt.seeds) {
            Ok(iso) => iso,
            Err(state) => return Ok(Err(Rest::new(state, LATER))),
        };
        attempt.begin(op, now);
        if let Err(error) = checked {
            self.conclude(Conclusion::Failed(error), seen);
            return Ok(Ok(()));
        }
        let host = attempt.at.host.clone();
        // The deletion of a seed may be repeated, so a crash that forgets it does no harm.
        if !matches!(call, Call::DeleteVolume(..)) {
            store.save(self.record).await?;
        }
        match act(self.datacenter, call, &iso).await {
            Ok(Some(task)) => {
                info!(%host, %task, "{doing}");
                if let Some(request) = self.record.vm.as_mut().and_then(|attempt| attempt.request.as_mut()) {
                    request.task = Some(task);
                }
            }
            Ok(None) => {
                info!(%host, "{doing}");
                self.conclude(Conclusion::Succeeded, seen);
            }
            Err(error) => self.conclude(Conclusion::of_error(error), seen),
        }
        Ok(Ok(()))
    }

    /// Concludes the record's request if its end is known, or can no longer be learnt. Gives its task's warnings.
    async fn settle_request(&mut self, seen: &mut Observed) -> Vec<String> {
        let mut warnings = Vec::new();
        let Some(request) = self.record.vm.as_ref().and_then(|attempt| attempt.request.as_ref()) else {
            return warnings;
        };
        let Some(conclusion) = Conclusion::of_request(request, seen.task.as_ref(), self.now()) else {
            return warnings;
        };
        let has_warnings = seen.task.take() == Some(Ok(TaskState::Succeeded { with_warnings: true }));
        if let (true, Request { op, task: Some(task), .. }) = (has_warnings, request) {
            let lines = self
                .datacenter
                .client
                .task_warnings(task)
                .await
                .unwrap_or_else(|_| vec![format!("see the task {task}")]);
            warnings.extend(lines.into_iter().map(|line| format!("{}: {line}", op.doing())));
        }
        seen.aborted = false;
        self.conclude(conclusion, seen);
        warnings
    }

    fn conclude(&mut self, conclusion: Conclusion, seen: &mut Observed) {
        let now = self.now();
        let Some(attempt) = &mut self.record.vm else { return };
        let Some(request) = &attempt.request else { return };
        telemetry::concluded(request, &conclusion, now);
        seen.conclude(&conclusion);
        // A start that has just succeeded shows that the VM runs, whatever the inventory still says.
        if request.op == Op::Start
            && conclusion == Conclusion::Succeeded
            && between(request.at, now) < FRESH_START
        {
            self.poll_state.pace.verified_at = Some(now);
        }
        if let Conclusion::Failed(error) = &conclusion
            && let Some(storage) = error.failed_storage().and_then(|named| storage_of(attempt, named))
        {
            self.datacenter.note_failed_storage(&attempt.at.host, storage);
        }
        let (task, was_wanted) = (request.task.clone(), attempt.discard.is_none());
        let retry = conclude(self.goal, attempt, conclusion, now);
        if let Some(why) = attempt.discard.as_ref().filter(|_| was_wanted) {
            telemetry::discarded(why, task.as_ref());
        }
        match retry {
            Some(state) => {
                warn!(host = %attempt.at.host, task = task.map(display), "{}", state.detail);
                self.poll_state.pace.retry_later(state, now);
            }
            None => self.poll_state.pace.retry = None,
        }
    }

    pub(super) fn now(&self) -> Timestamp {
        self.datacenter.environment.now()
    }
}

/// The storage that a call has failed on. Where Proxmox has not `named` it, it is the one that the call was for.
fn storage_of<'a>(attempt: &'a Attempt, named: &'a str) -> Option<&'a str> {
    match (&attempt.request.as_ref()?.op, &attempt.origin) {
        _ if !named.is_empty() => Some(named),
        (Op::Upload(seed), _) => Some(seed.volume.storage()),
        (Op::Make, Some(Origin::Image { storage, .. })) => Some(storage),
        _ => None,
    }
}

/// The rest after a read has failed. No deadline is judged in such a pass, so an outage fails no machine.
fn after_failed_read(error: Error) -> Rest {
    let wake_in = if error.is_outage() && error.kind != ErrorKind::Lost { LATER } else { AFTER_GLITCH };
    Rest::new(error.into(), wake_in)
}
