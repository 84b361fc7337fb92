//! One pass: plan a step, take it, and again, until there is nothing to do but wait.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use jiff::Timestamp;
use tracing::{info, warn};

use super::{
    Goal, Memory, Record, Site,
    act::{act, iso_for},
    journal,
    observed::Observed,
    plan::{Conclusion, LATER, Planner, conclude},
    record::{Op, Request},
    step::{Call, Rest, Step},
};
use crate::{
    api::{Reason, State},
    proxmox::{Error, ErrorKind, TaskState},
};

/// A whole life takes under a hundred steps. More means that a change does not hold.
const MAX_STEPS: usize = 250;
/// How soon to look again after a read failed in a way that passes quickly.
const AFTER_GLITCH: Duration = Duration::from_secs(3);

/// Where the record is stored.
pub trait Keeper: Send {
    type Error;

    /// Stores the record unless it is stored already. It must fail if anyone else has changed the stored one.
    fn save(&mut self, record: &Record) -> impl Future<Output = Result<(), Self::Error>> + Send;
}

pub struct Pass<'a> {
    pub site: &'a Arc<Site>,
    pub goal: Goal<'a>,
    pub record: &'a mut Record,
    pub memory: &'a mut Memory,
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// `None`: nothing of the machine is left in Proxmox.
    pub rest: Option<Rest>,
    /// What tasks that succeeded warned of.
    pub warnings: Vec<String>,
}

impl Pass<'_> {
    pub async fn run<K: Keeper>(mut self, keeper: &mut K) -> Result<Outcome, K::Error> {
        let (mut seen, mut warnings) = (Observed::default(), Vec::new());
        let mut rest =
            Some(Rest::new(State::new(Reason::ProxmoxError, "a change to the VM does not hold"), LATER));
        for _ in 0..MAX_STEPS {
            self.settle_request(&mut seen, &mut warnings).await;
            seen.forget_if_old(self.now());
            let step = self.plan(&seen);
            if let ControlFlow::Break(end) = self.take(step, &mut seen, keeper).await? {
                rest = end;
                break;
            }
        }
        self.site.watch(&self.record.owner);
        keeper.save(self.record).await?;
        Ok(Outcome { rest, warnings })
    }

    /// Plans, and enters the result in the ledger, under one lock: two machines never take the same room.
    fn plan(&mut self, observed: &Observed) -> Step {
        let (now, environment) = (self.now(), &self.site.environment);
        let mut ledger = self.site.ledger.lock();
        let was_making = ledger.is_making(&self.record.owner);
        ledger.enter(self.record);
        let planner = Planner {
            goal: self.goal,
            record: self.record,
            observed,
            pace: &self.memory.pace,
            ledger: &ledger,
            creates_per_host: environment.creates_per_host,
            now,
            entropy: (environment.entropy)(),
        };
        let step = planner.plan();
        match &step {
            Step::Note(record) => ledger.enter(record),
            Step::Call(Op::Download, _) => ledger.enter_download(&self.record.owner),
            Step::Queue(host, _) => ledger.enqueue(&self.record.owner, host),
            _ => {}
        }
        // A copy that ends makes room, and one that begins may have made another host the best.
        if ledger.is_making(&self.record.owner) != was_making {
            ledger.call_next().iter().for_each(|owner| (environment.wake)(owner));
        }
        step
    }

    async fn take<K: Keeper>(
        &mut self,
        step: Step,
        seen: &mut Observed,
        keeper: &mut K,
    ) -> Result<ControlFlow<Option<Rest>>, K::Error> {
        let done = match step {
            Step::Rest(rest) | Step::Queue(_, rest) => Err(rest),
            Step::Released => return Ok(ControlFlow::Break(None)),
            Step::Look(query) => self.observe(query, seen).await.map_err(blind),
            Step::Note(record) => {
                if record.vm.is_none() {
                    (*seen, *self.memory) = Default::default();
                }
                journal::noted(self.record, &record, self.now());
                *self.record = *record;
                Ok(())
            }
            Step::Call(op, call) => {
                seen.forget_after(&op);
                self.call(op, &call, keeper).await?
            }
            Step::Abort(task) => {
                keeper.save(self.record).await?;
                warn!(%task, "aborting a task that is overdue");
                (seen.aborted, seen.task) = (true, None);
                self.site.client.abort_task(&task).await.map_err(blind)
            }
        };
        Ok(done.map_or_else(|rest| ControlFlow::Break(Some(rest)), ControlFlow::Continue))
    }

    /// Stores the intent, and only then makes the call.
    async fn call<K: Keeper>(
        &mut self,
        op: Op,
        call: &Call,
        keeper: &mut K,
    ) -> Result<Result<(), Rest>, K::Error> {
        let (now, doing) = (self.now(), op.doing());
        let Some(attempt) = &mut self.record.vm else { return Ok(Ok(())) };
        let iso = match iso_for(call, self.goal, &mut attempt.seeds) {
            Ok(iso) => iso,
            Err(state) => return Ok(Err(Rest::new(state, LATER))),
        };
        attempt.begin(op, now);
        let host = attempt.at.host.clone();
        keeper.save(self.record).await?;
        match act(&self.site.client, call, &iso).await {
            Ok(Some(task)) => {
                info!(%host, %task, "{doing}");
                if let Some(request) = self.record.vm.as_mut().and_then(|attempt| attempt.request.as_mut()) {
                    request.task = Some(task);
                }
            }
            Ok(None) => {
                info!(%host, "{doing}");
                self.conclude(Conclusion::Succeeded);
            }
            Err(error) => self.conclude(Conclusion::of_error(error)),
        }
        Ok(Ok(()))
    }

    /// Concludes the record's request if its end is known, or can no longer be learnt.
    async fn settle_request(&mut self, seen: &mut Observed, warnings: &mut Vec<String>) {
        let Some(request) = self.record.vm.as_ref().and_then(|attempt| attempt.request.as_ref()) else {
            return;
        };
        let Some(conclusion) = Conclusion::of_request(request, seen.task.as_ref(), self.now()) else {
            return;
        };
        let has_warnings = seen.task.take() == Some(Ok(TaskState::Succeeded { with_warnings: true }));
        if let (true, Request { op, task: Some(task), .. }) = (has_warnings, request) {
            let lines = self
                .site
                .client
                .task_warnings(task)
                .await
                .unwrap_or_else(|_| vec![format!("see the task {task}")]);
            warnings.extend(lines.into_iter().map(|line| format!("{}: {line}", op.doing())));
        }
        seen.aborted = false;
        self.conclude(conclusion);
    }

    fn conclude(&mut self, conclusion: Conclusion) {
        let now = self.now();
        let Some(attempt) = &mut self.record.vm else { return };
        let Some(request) = &attempt.request else { return };
        journal::concluded(request, &conclusion, now);
        let (task, was_wanted) = (request.task.clone(), attempt.discard.is_none());
        let setback = conclude(self.goal, attempt, conclusion, now);
        if let Some(why) = attempt.discard.as_ref().filter(|_| was_wanted) {
            journal::discarded(why, task.as_ref());
        }
        match setback {
            Some(state) => {
                warn!(host = %attempt.at.host, task = task.map(display), "{}", state.detail);
                self.memory.pace.set_back(state, now);
            }
            None => self.memory.pace.setback = None,
        }
    }

    pub(super) fn now(&self) -> Timestamp {
        self.site.environment.now()
    }
}

/// A look that failed. No deadline is judged without one, so our blindness is no one's failure.
fn blind(error: Error) -> Rest {
    let wake_in = if error.is_outage() && error.kind != ErrorKind::Lost { LATER } else { AFTER_GLITCH };
    Rest::new(error.into(), wake_in)
}
