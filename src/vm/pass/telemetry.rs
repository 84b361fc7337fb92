//! What the log and the metrics are told of a VM's progress.

use jiff::Timestamp;
use tracing::{Span, info, warn};

use crate::{
    api::report::Verdict,
    metrics::{Ending, METRICS},
    proxmox::Upid,
    time::between,
    vm::{
        Record,
        plan::Conclusion,
        record::{Boot, Discard, Request},
    },
};

/// Puts the record's VMID on the further lines of this pass.
pub fn name_vm(record: &Record) {
    if let Some(attempt) = &record.vm {
        Span::current().record("vmid", attempt.at.vmid.0);
    }
}

pub(super) fn concluded(request: &Request, conclusion: &Conclusion, now: Timestamp) {
    METRICS.stepped((&request.op).into(), conclusion.into(), between(request.at, now));
}

/// Logs and counts what the planner has changed in the record.
pub(super) fn noted(old: &Record, new: &Record, now: Timestamp) {
    let Some(attempt) = &new.vm else { return };
    if old.vm.is_none() {
        name_vm(new);
    }
    match &attempt.discard {
        _ if old.vm.as_ref().is_some_and(|old| old.discard.is_some()) => {}
        Some(discard) => discarded(discard, None),
        None => {}
    }
    let Some(boot) = &attempt.boot else { return };
    if let Some(ending) = ending(boot).filter(|new| old.boot().and_then(ending) != Some(*new)) {
        METRICS.judged(ending, boot.report.as_ref().and_then(|report| report.cause), between(boot.at, now));
    }
}

pub(super) fn discarded(why: &Discard, task: Option<&Upid>) {
    let task = task.map(tracing::field::display);
    match why {
        Discard::VmidTaken => info!(task, "someone else has taken the VMID, so another is picked"),
        Discard::Failed(why) => {
            warn!(task, "giving the VM up, to make it again: {why}");
            METRICS.recreated();
        }
    }
}

fn ending(boot: &Boot) -> Option<Ending> {
    match boot.verdict() {
        Verdict::Succeeded => Some(Ending::Succeeded),
        Verdict::Failed => Some(Ending::Failed),
        _ if boot.accepted => Some(Ending::NodeJoined),
        _ => boot.timed_out.then_some(Ending::TimedOut),
    }
}
