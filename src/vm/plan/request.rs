//! Following the call under way to its end.

use std::{
    ops::ControlFlow::{Break, Continue},
    time::Duration,
};

use super::{Flow, LATER, Planner, Query, Step, need, rest};
use crate::{
    api::{Reason, State, units::show_duration},
    time::{after, between},
    vm::{
        Goal,
        record::{Attempt, Discard, Op, Request, Stage},
    },
};

/// How long after it was sent a request may still take effect: two forwarding hops of 30 s.
pub(super) const SETTLE: Duration = Duration::from_secs(60);
/// The deadline of a task once the machine is past creation, or is being removed.
const TASK_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// With this many of our tasks on a host, they are followed through its list of running tasks.
const TASKS_FOR_LIST: usize = 3;
/// Only tasks that are younger than this are followed through that list.
const SLOW: Duration = Duration::from_secs(3 * 60);

fn is_copy(op: &Op) -> bool {
    matches!(op, Op::Make | Op::Download | Op::MoveDisk)
}

/// The time before the first look at a task, and the least between two looks.
fn shortest_poll(op: &Op, attempt: &Attempt) -> Duration {
    Duration::from_millis(match op {
        _ if is_copy(op) => 1250,
        // The guest boots whether or not we know that the start has ended.
        Op::Start => 2000,
        // Nothing waits for the seeds of a guest that has booted.
        Op::Upload(_) | Op::DeleteSeed(_) if attempt.boot.is_some() && !attempt.destroyed => 1000,
        Op::Resize => 600,
        _ => 400,
    })
}

impl Planner<'_> {
    /// Waits for the request's task. The driver concludes a request as soon as its end is known.
    pub(super) fn follow_request(&self, attempt: &Attempt) -> Flow {
        let Some(Request { op, at, task: Some(task) }) = &attempt.request else { return Continue(()) };
        let running_for = between(*at, self.now);
        let is_copy = is_copy(op);
        let shortest = shortest_poll(op, attempt);
        if self.reservations.has_slow_tasks && running_for < shortest && self.now >= *at {
            return self.busy(attempt, op.doing(), shortest - running_for);
        }
        // A task whose worker has died may stay listed, so one that is slow is asked for by itself.
        let from_list = is_copy
            && (shortest..SLOW).contains(&running_for)
            && self.reservations.tasks_on(&task.host()) >= TASKS_FOR_LIST;
        let query = || Query::Task { task: task.clone(), from_list };
        if let Err(error) = need(self.observed.task.as_ref(), query)? {
            return rest(error.clone().into(), self.until(after(*at, SETTLE)).min(super::SOON * 3));
        }
        let creating = match self.goal {
            Goal::Exist(desired, _) if attempt.boot.is_none() => Some(desired.create_timeout),
            _ => None,
        };
        match creating {
            // A large VM may take hours to migrate, and would only begin anew.
            None if *op == Op::Migrate && matches!(self.goal, Goal::Exist(..)) => {}
            // A task that began late, after an outage, is not blamed for the time lost before it.
            Some(timeout) if attempt.discard.is_none() && attempt.stage < Stage::StartRequested => {
                if self.is_overdue(attempt, timeout) && running_for >= timeout.min(SETTLE) {
                    return self.discard(attempt, overdue(op.doing(), timeout));
                }
            }
            _ => {
                // A copy for a discarded attempt is aborted at once. Other tasks are short, and do harm when cut off.
                let limit =
                    creating.filter(|_| !matches!(op, Op::Stop | Op::Destroy)).unwrap_or(TASK_TIMEOUT);
                if !self.observed.aborted && ((is_copy && attempt.discard.is_some()) || running_for >= limit)
                {
                    return Break(Step::Abort(task.clone()));
                }
                if running_for >= limit + SETTLE {
                    let reason =
                        if creating.is_some() { Reason::VMCreateFailed } else { failure_reason(self.goal) };
                    let detail = format!(
                        "{}: {}: the task {task} does not end, although it was aborted; check the host's storages",
                        attempt.at,
                        op.doing()
                    );
                    return rest(State::new(reason, detail), LATER);
                }
            }
        }
        let longest = if from_list { shortest } else { Duration::from_millis(2500) };
        let longest = longest.max(running_for / 30).min(Duration::from_secs(10));
        self.busy(attempt, op.doing(), (running_for / 2).clamp(shortest, longest))
    }

    pub(super) fn is_overdue(&self, attempt: &Attempt, timeout: Duration) -> bool {
        self.now >= after(attempt.placed_at, timeout)
    }
}

pub(super) fn failure_reason(goal: Goal<'_>) -> Reason {
    if matches!(goal, Goal::Gone) { Reason::VMDeleteFailed } else { Reason::ProxmoxError }
}

pub(super) fn overdue(doing: &str, timeout: Duration) -> Discard {
    Discard::Failed(format!("still {doing} at the deadline (timeouts.create is {})", show_duration(timeout)))
}
