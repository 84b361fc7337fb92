//! Removing what an attempt made, for good or before the next one.

use std::{
    ops::ControlFlow::{Break, Continue},
    time::Duration,
};

use super::{Call, Flow, LATER, Last, Planner, SOON, Step, locked, rest};
use crate::{
    api::{Reason, State},
    datacenter::Vm,
    proxmox::Power,
    time::after,
    vm::{
        Goal, Record,
        ownership::Ownership,
        record::{Attempt, Discard, Failures, Op, Stage},
    },
};

/// How long a guest gets to shut down before its VM is stopped hard.
const GRACE: Duration = Duration::from_secs(60);
/// How long a VM may still run after it was asked to shut down, before that is reported as a failure.
const STOP_PATIENCE: Duration = Duration::from_secs(5 * 60);
/// How often a shutdown is sent before the VM is stopped hard. With the pauses between them that takes a minute.
const MOST_SHUTDOWNS: u8 = 5;
/// How many hosts that failed are remembered.
pub(super) const FAILED_HOSTS: usize = 8;

impl Planner<'_> {
    pub(super) fn remove(&self, attempt: &Attempt) -> Last {
        self.time_dead_host(attempt)?;
        if !attempt.destroyed {
            match self.ownership(attempt)? {
                Ownership::Ours(vm, _) => return self.destroy(attempt, vm),
                Ownership::Undetermined(state) => return rest(state, LATER),
                Ownership::Absent | Ownership::Foreign => {}
            }
        }
        self.await_lost_request(attempt)?;
        // That the VM is gone is noted, so that it need not be read again before each of its seeds.
        self.note(attempt, |attempt| {
            attempt.destroyed = true;
            attempt.seeds.replace(None);
            attempt.seeds.drop_image();
        })?;
        self.forget_in_ha(attempt)?;
        self.delete_old_seeds(attempt, None)?;
        let failures = match &attempt.discard {
            Some(Discard::Failed(message)) => Some(self.one_more_failure(attempt, message)),
            _ => self.record.failures.clone(),
        };
        Break(Step::Note(Box::new(Record { vm: None, failures, ..self.record.clone() })))
    }

    fn destroy(&self, attempt: &Attempt, vm: &Vm) -> Last {
        let is_hibernated = vm.config.is_hibernated();
        // Proxmox destroys a hibernated VM, but does not let its protection be turned off.
        if let Some(state) = locked(vm).filter(|_| !is_hibernated || vm.config.flag("protection")) {
            return rest(state, LATER);
        }
        self.unprotect(vm)?;
        let is_running = self.is_running(vm)?;
        // Someone started the VM after it had its seed. It may have joined, so it is not made again.
        if (is_running || is_hibernated)
            && matches!(self.goal, Goal::Exist(..))
            && attempt.stage >= Stage::StartRequested
        {
            return self.booted(attempt, vm);
        }
        if is_running {
            self.shut_down(attempt, vm)?;
            return self.force_stop(attempt, vm);
        }
        // No lost request may be under way when the VMID is free for others to take.
        self.await_lost_request(attempt)?;
        // To find stray disks Proxmox opens every storage of the host, and one that the VM never used may be down.
        let is_unrelated = |storage: &String| !vm.config.disk_storages().contains(storage);
        let strays = attempt.stray_disks && !attempt.failed_storage.as_ref().is_some_and(is_unrelated);
        self.call(Op::Destroy, Call::Destroy { vm: vm.at.clone(), strays })
    }

    fn shut_down(&self, attempt: &Attempt, vm: &Vm) -> Flow {
        match attempt.shutdown_at {
            _ if attempt.boot.is_none() || attempt.failed_shutdowns >= MOST_SHUTDOWNS => Continue(()),
            // A guest that stands still would only let the shutdown time out.
            _ if self.observed.halted.is_some() => Continue(()),
            None => self.call(Op::Shutdown, Call::Power(vm.at.clone(), Power::Shutdown(GRACE.as_secs()))),
            // Under HA the task ends as soon as the request is queued.
            Some(at) if self.now < after(at, GRACE) => self.busy(attempt, Op::Shutdown.doing(), SOON),
            Some(_) => Continue(()),
        }
    }

    fn force_stop(&self, attempt: &Attempt, vm: &Vm) -> Last {
        match attempt.stopped_at {
            Some(at) if self.now < after(at, GRACE) => {
                let first = attempt.shutdown_at.unwrap_or(at);
                if self.now < after(first, STOP_PATIENCE) {
                    return self.busy(attempt, Op::Stop.doing(), SOON);
                }
                let detail = format!(
                    "{} still runs, although Proxmox has taken a stop; see `ha-manager status`",
                    vm.at
                );
                rest(State::new(Reason::VMDeleteFailed, detail), LATER)
            }
            _ => self.call(Op::Stop, Call::Power(vm.at.clone(), Power::Stop)),
        }
    }

    fn one_more_failure(&self, attempt: &Attempt, message: &str) -> Failures {
        let mut hosts =
            self.record.failures.as_ref().map(|failures| failures.hosts.clone()).unwrap_or_default();
        hosts.retain(|host| *host != attempt.at.host);
        hosts.push(attempt.at.host.clone());
        hosts.drain(..hosts.len().saturating_sub(FAILED_HOSTS));
        Failures { count: self.record.attempt_number(), at: self.now, message: message.to_owned(), hosts }
    }
}
