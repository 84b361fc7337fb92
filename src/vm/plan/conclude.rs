//! What the beginning and the end of a call mean for the record.

use jiff::Timestamp;

use super::request::{SETTLE, failure_reason};
use crate::{
    api::{Reason, State},
    proxmox::{Error, ErrorKind, TaskState},
    time::after,
    vm::{
        Goal,
        record::{Attempt, Discard, Op, Request, Stage},
        spec::source::Source,
    },
};

impl Attempt {
    /// Notes a call that is about to be made.
    pub(in crate::vm) fn begin(&mut self, op: Op, now: Timestamp) {
        match &op {
            Op::Upload(seed) => {
                self.seeds.uploads += 1;
                self.seeds.litter.push(seed.clone());
            }
            Op::Start => self.start_error = None,
            Op::Migrate => self.departure_mut().map_or((), |departure| departure.set_sent_at(Some(now))),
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
            // At this stage an edit is of the firewall. That has no digest, so a late one could reach the VMID's next VM.
            let is_of_firewall = *op == Op::Edit && attempt.stage == Stage::Configured;
            if is_of_firewall
                || matches!(op, Op::Make | Op::Upload(_) | Op::Shutdown | Op::Destroy | Op::Migrate | Op::Ha)
            {
                attempt.doubt_until = attempt.doubt_until.max(Some(after(request.at, SETTLE)));
            }
            error
        }
        Conclusion::Failed(error) if error.kind == ErrorKind::FileExists => return None,
        // The tags that nobody asked for must not cost a machine.
        Conclusion::Failed(error) if error.is_refused_tag() && !attempt.own_tags_refused => {
            attempt.own_tags_refused = true;
            return None;
        }
        Conclusion::Failed(error) if *op == Op::Migrate => {
            let departure = attempt.departure_mut()?;
            if request.task.is_some() || !error.is_outage() {
                departure.fail(error.message, now);
                return None;
            }
            departure.set_sent_at(None);
            error
        }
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
            if is_unpinning(attempt, op) && !may_pass_by_itself(&error) {
                attempt.seeds.stays = Some(format!("{} failed: {error}", op.doing()));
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
    // HA leaves a VM in its error state until a person has disabled it, which also stops it.
    if matches!(op, Op::Shutdown | Op::Stop) && error.message.contains("in error state") {
        error.message += &format!(": run `ha-manager set vm:{} --state disabled`", attempt.at.vmid);
    }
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

/// Whether `op` only serves to take the seed off local storage, which a machine can do without.
fn is_unpinning(attempt: &Attempt, op: &Op) -> bool {
    let is_clean =
        attempt.boot.is_some() && attempt.seeds.current.as_ref().is_some_and(|seed| !seed.has_secrets());
    is_clean && matches!(op, Op::Upload(_) | Op::ImportSeed)
}

fn may_pass_by_itself(error: &Error) -> bool {
    use ErrorKind::*;
    error.is_outage()
        || error.failed_storage().is_some()
        || matches!(error.kind, Busy | Locked | NotOnHost | TaskDied)
}

fn succeed(attempt: &mut Attempt, op: Op, now: Timestamp) {
    match op {
        Op::Make => attempt.reach(Stage::Made),
        Op::Configure => attempt.reach(Stage::Configured),
        Op::Retag(tags) => attempt.tags = tags,
        Op::Upload(seed) => attempt.seeds.uploaded(seed),
        Op::ImportSeed => attempt.seeds.drop_image(),
        Op::DeleteSeed(seed) => attempt.seeds.litter.retain(|other| *other != seed),
        Op::Start => attempt.reach(Stage::Started),
        Op::Stop => attempt.stopped_at = Some(now),
        Op::Destroy => attempt.destroyed = true,
        Op::Resize => attempt.grown = true,
        Op::Download | Op::MoveDisk | Op::Edit | Op::Shutdown | Op::Migrate | Op::Ha => {}
    }
}

fn leave_unknown(attempt: &mut Attempt, op: &Op) {
    match op {
        Op::Make => attempt.unaccounted = true,
        Op::MoveDisk | Op::Configure | Op::ImportSeed => attempt.stray_disks = true,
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
        (_, "snapname") => "source.template.snapshot",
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
