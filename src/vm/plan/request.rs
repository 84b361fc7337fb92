//! The call under way: following it to its end, and what that end means for the record.

use std::{
    ops::ControlFlow::{Break, Continue},
    time::Duration,
};

use jiff::Timestamp;

use super::{Flow, LATER, Planner, Query, Step, need, rest};
use crate::{
    api::{Reason, State, units::show_duration},
    proxmox::{Error, ErrorKind, TaskState},
    time::{after, between},
    vm::{
        Goal,
        record::{Attempt, Discard, Op, Request, Stage},
        spec::source::Source,
    },
};

/// How long after it was sent a request may still take effect: two forwarding hops of 30 s.
const SETTLE: Duration = Duration::from_secs(60);
/// The deadline of a task once the machine is past creation, or is being removed.
const TASK_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// With this many of our tasks on a host, they are followed through its list of running tasks.
const TASKS_FOR_LIST: usize = 3;
/// Only tasks whose age is between these two are followed through that list.
const BRIEF: Duration = Duration::from_millis(500);
const SLOW: Duration = Duration::from_secs(3 * 60);

impl Planner<'_> {
    /// Waits for the request's task. The driver concludes a request as soon as its end is known.
    pub(super) fn follow_request(&self, attempt: &Attempt) -> Flow {
        let Some(Request { op, at, task: Some(task) }) = &attempt.request else { return Continue(()) };
        let running_for = between(*at, self.now);
        let is_copy = matches!(op, Op::Make | Op::Download | Op::MoveDisk);
        // A task whose worker has died may stay listed, so one that is slow is asked for by itself.
        let from_list = is_copy
            && (BRIEF..SLOW).contains(&running_for)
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
        let shortest = Duration::from_millis(if is_copy { 1000 } else { 300 });
        let longest = if from_list { shortest } else { Duration::from_millis(2500) };
        let longest = longest.max(running_for / 30).min(Duration::from_secs(10));
        self.busy(attempt, op.doing(), (running_for / 2).clamp(shortest, longest))
    }

    pub(super) fn is_overdue(&self, attempt: &Attempt, timeout: Duration) -> bool {
        self.now >= after(attempt.placed_at, timeout)
    }
}

fn failure_reason(goal: Goal<'_>) -> Reason {
    if matches!(goal, Goal::Gone) { Reason::VMDeleteFailed } else { Reason::ProxmoxError }
}

pub(super) fn overdue(doing: &str, timeout: Duration) -> Discard {
    Discard::Failed(format!("still {doing} at the deadline (timeouts.create is {})", show_duration(timeout)))
}

impl Attempt {
    /// Notes a call that is about to be made.
    pub(in crate::vm) fn begin(&mut self, op: Op, now: Timestamp) {
        match &op {
            Op::Upload(seed) => {
                self.seeds.uploads += 1;
                self.seeds.litter.push(seed.clone());
            }
            Op::Start => self.start_error = None,
            Op::Shutdown => self.shutdown_at = Some(now),
            Op::Stop => self.shutdown_at = self.shutdown_at.or(Some(now)),
            _ => {}
        }
        self.request = Some(Request { op, at: now, task: None });
    }

    /// Has the shutdown sent again. One that failed in an outage never reached the VM, and does not `count`.
    fn shut_down_again(&mut self, count: bool) {
        self.shutdown_at = None;
        self.failed_shutdowns = self.failed_shutdowns.saturating_add(count.into());
    }
}

/// How a request ended.
#[derive(Clone, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Conclusion {
    Succeeded,
    /// Proxmox said no, to the request or in its task.
    Failed(Error),
    /// It may have worked, may have failed, or may be yet to happen.
    Unknown(Error),
}

impl Conclusion {
    pub fn of_error(error: Error) -> Self {
        if error.kind == ErrorKind::Lost { Self::Unknown(error) } else { Self::Failed(error) }
    }

    /// The conclusion of a `request` that a pass found in the record, if it has one by now.
    pub fn of_request(
        request: &Request,
        task: Option<&Result<TaskState, Error>>,
        now: Timestamp,
    ) -> Option<Self> {
        let unknown = |why| Some(Self::Unknown(Error::new(ErrorKind::Other, why)));
        match (&request.task, task) {
            (None, _) => unknown("the answer was not recorded"),
            (_, None | Some(Ok(TaskState::Running))) => None,
            (_, Some(Ok(TaskState::Succeeded { .. }))) => Some(Self::Succeeded),
            (_, Some(Ok(TaskState::Failed(error)))) => Some(Self::Failed(error.clone())),
            (_, Some(Ok(TaskState::Forgotten))) => unknown("Proxmox no longer knows the task"),
            // The task's end may never be learnt, so after a while the VM itself is looked at instead.
            (_, Some(Err(error))) => (now >= after(request.at, SETTLE)).then(|| Self::Unknown(error.clone())),
        }
    }
}

/// Ends the attempt's request. Gives what to show, if the call is to be tried again after a pause.
pub fn conclude(
    goal: Goal<'_>,
    attempt: &mut Attempt,
    conclusion: Conclusion,
    now: Timestamp,
) -> Option<State> {
    let request = attempt.request.take()?;
    let op = &request.op;
    let mut error = match conclusion {
        Conclusion::Succeeded => {
            succeed(attempt, request.op, now);
            return None;
        }
        Conclusion::Unknown(error) => {
            leave_unknown(attempt, op);
            if matches!(op, Op::Make | Op::Upload(_) | Op::Shutdown | Op::Destroy) {
                attempt.doubt_until = attempt.doubt_until.max(Some(after(request.at, SETTLE)));
            }
            error
        }
        Conclusion::Failed(error) if error.kind == ErrorKind::FileExists => return None,
        Conclusion::Failed(error) => {
            if error.kind == ErrorKind::TaskDied {
                leave_unknown(attempt, op);
            }
            // What Proxmox refused outright left no file, and deleting one might be refused as well.
            if let (Op::Upload(seed), None) = (op, &request.task) {
                attempt.seeds.litter.retain(|other| other != seed);
            }
            // A shutdown whose task has run for long has given the guest its time.
            if *op == Op::Shutdown && (request.task.is_none() || now < after(request.at, SETTLE)) {
                attempt.shut_down_again(!error.is_outage());
            }
            if *op == Op::Destroy && attempt.stray_disks {
                attempt.failed_storage = error.failed_storage().map(str::to_owned);
            }
            let error = redacted(goal, error);
            let is_given_up = gives_up(goal, attempt, &request, &error, now);
            // A task that loses quorum cannot remove its stub, whatever it failed of.
            attempt.unaccounted |=
                *op == Op::Make && request.task.is_some() && error.kind != ErrorKind::VmidTaken;
            if is_given_up {
                return None;
            }
            error
        }
    };
    let refused = refused_field(goal, attempt, op, &error);
    error.message = format!("{}: {}: {}", attempt.at, op.doing(), error.message);
    if let Some(field) = refused {
        return Some(State::invalid(format!("{field}: Proxmox refuses it. {error}")));
    }
    let is_outage = error.is_outage();
    let mut state = State::from(error);
    if state.reason == Reason::ProxmoxError && !is_outage {
        state.reason = match goal {
            Goal::Exist(..) if attempt.discard.is_some() => Reason::VMCreateFailed,
            Goal::Exist(..) if attempt.boot.is_none() => Reason::VMCreating,
            _ => failure_reason(goal),
        };
    }
    Some(state)
}

fn succeed(attempt: &mut Attempt, op: Op, now: Timestamp) {
    match op {
        Op::Make => attempt.reach(Stage::Made),
        Op::Configure => attempt.reach(Stage::Configured),
        Op::Retag(tags) => attempt.tags = tags,
        Op::Upload(seed) => attempt.seeds.replace(Some(seed)),
        Op::DeleteSeed(seed) => attempt.seeds.litter.retain(|other| *other != seed),
        Op::Start => attempt.reach(Stage::Started),
        Op::Stop => attempt.stopped_at = Some(now),
        Op::Destroy => attempt.destroyed = true,
        Op::Resize => attempt.grown = true,
        Op::Download | Op::MoveDisk | Op::Edit | Op::Shutdown => {}
    }
}

fn leave_unknown(attempt: &mut Attempt, op: &Op) {
    match op {
        Op::Make => attempt.unaccounted = true,
        Op::MoveDisk | Op::Configure => attempt.stray_disks = true,
        Op::Start => attempt.reach(Stage::MayHaveBooted),
        Op::Shutdown => attempt.shut_down_again(true),
        _ => {}
    }
}

/// The field of the spec whose value Proxmox does not take. A new VM would be refused just the same.
fn refused_field(goal: Goal<'_>, attempt: &Attempt, op: &Op, error: &Error) -> Option<&'static str> {
    let is_being_made =
        matches!(goal, Goal::Exist(..)) && attempt.boot.is_none() && attempt.discard.is_none();
    let parameter = error.refused_parameter().filter(|_| is_being_made)?;
    Some(match (op, parameter.trim_end_matches(|c: char| c.is_ascii_digit())) {
        (Op::Upload(_) | Op::DeleteSeed(_) | Op::Edit, _) => return None,
        (Op::Download, _) => "source.image",
        (_, "cpu") => "cpu.type",
        (_, "cores" | "sockets") => "cpu",
        (_, "machine") => "machineType",
        (_, "bios" | "efidisk") => "firmware",
        (_, "memory" | "balloon") => "memory",
        (_, "net") => "interfaces",
        (_, "hostpci") => "pciDevices",
        (_, "tags") => "tags",
        (_, "pool") => "resourcePool",
        (_, "storage") => "storage",
        (_, "format" | "size") => "rootDisk",
        (Op::Configure, "scsi" | "virtio") => "dataDisks",
        _ => return None,
    })
}

fn redacted(goal: Goal<'_>, error: Error) -> Error {
    match goal {
        Goal::Exist(desired, _) => match &desired.source {
            Source::Image(image) => Error::new(error.kind, image.redact(&error.message)),
            Source::Template(..) => error,
        },
        Goal::Gone => error,
    }
}

/// Gives the attempt up if that is what `error` calls for; else the call is to be made again.
fn gives_up(goal: Goal<'_>, attempt: &mut Attempt, request: &Request, error: &Error, now: Timestamp) -> bool {
    let Goal::Exist(desired, _) = goal else { return false };
    if attempt.boot.is_some() || attempt.discard.is_some() {
        return false;
    }
    let op = &request.op;
    let is_first_call = matches!(op, Op::Make | Op::Download);
    let may_pass = match error.kind {
        // While nothing has been made on a dead host, the attempt moves to another.
        ErrorKind::HostUnreachable => !is_first_call,
        // An outage, a missing privilege or a refused value would hit a new attempt just the same.
        _ if error.is_outage() || error.kind == ErrorKind::Forbidden => true,
        _ if *op != Op::Start && refused_field(goal, attempt, op, error).is_some() => true,
        ErrorKind::Busy | ErrorKind::Locked | ErrorKind::NotOnHost if !is_first_call => {
            now < after(attempt.placed_at, desired.create_timeout)
        }
        // An earlier request of ours may be what holds the VMID.
        ErrorKind::VmidTaken | ErrorKind::Busy => attempt.unaccounted,
        _ => false,
    };
    let why = format!("{}: {error}", op.doing());
    match op {
        _ if may_pass => return false,
        // A start that failed may have worked. The planner gives up only once it has seen that the VM is off.
        Op::Start => attempt.start_error = Some(why),
        _ if attempt.stage >= Stage::MayHaveBooted => return false,
        _ if error.kind == ErrorKind::VmidTaken => attempt.discard = Some(Discard::VmidTaken),
        _ => attempt.discard = Some(Discard::Failed(why)),
    }
    attempt.discard.is_some()
}
