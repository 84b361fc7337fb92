//! When to ask the guest, and what its answer and the deadline mean for the machine.

use std::{ops::ControlFlow::Continue, time::Duration};

use jiff::Timestamp;

use super::{Flow, Planner, need};
use crate::{
    api::{machine::BootstrapCheck, report::Verdict},
    bootstrap::Depth,
    vm::{
        Desired, Node,
        observed::Visit,
        record::{Attempt, Boot, Presence},
        step::{GuestQuery, Query},
        time::{after, between},
    },
};

/// Between glances at a guest that answers. It bounds how late a failure is seen.
const GLANCE_EVERY: Duration = Duration::from_millis(2200);
const THOROUGH_EVERY: Duration = Duration::from_secs(60);
/// Between visits that nothing urgent hangs on.
const SLOW: Duration = Duration::from_secs(30);
/// How long a restarted guest is asked for its addresses.
pub(super) const READDRESS_FOR: Duration = Duration::from_secs(10 * 60);

impl Planner<'_> {
    /// Gives the time until the next thing to do about bootstrap, if there is one.
    pub(super) fn follow_bootstrap(
        &self,
        desired: &Desired,
        attempt: &Attempt,
        boot: &Boot,
    ) -> Flow<Option<Duration>> {
        let deadline = after(boot.at, desired.bootstrap_timeout);
        let overdue = self.now >= deadline;
        // Status warns at the deadline of a Node that has not come.
        let at_deadline = (!overdue && desired.identity.node != Node::Joined).then(|| self.until(deadline));
        let wants_verdict = desired.check != BootstrapCheck::None
            && !boot.verdict().is_final()
            && !(boot.accepted && overdue);

        if wants_verdict && desired.has_node() && self.pace.visited_with_node {
            self.note_boot(attempt, |boot| boot.had_node = true)?;
        }
        if boot.seen.presence != Presence::Running {
            // A dead host is our blindness, and the Node's health is the core's to judge.
            if wants_verdict
                && overdue
                && !desired.has_node()
                && !boot.timed_out
                && boot.seen.presence != Presence::HostDown
            {
                self.ownership(attempt)?;
                self.note_boot(attempt, |boot| boot.timed_out = true)?;
            }
            return Continue(at_deadline);
        }
        if let Some(visit) = &self.observed.visit {
            self.take_in(desired, attempt, boot, visit)?;
        }
        let lacks_addresses = boot.addresses.is_empty() && attempt.leases.is_empty() && !overdue;
        let wants_addresses = lacks_addresses || boot.readdress_until.is_some_and(|until| self.now < until);
        if !wants_verdict && !wants_addresses {
            return Continue(at_deadline);
        }
        let has_news = wants_verdict && desired.has_node() && !self.pace.visited_with_node;
        let due = self
            .pace
            .visited_at
            .filter(|_| !has_news)
            .map(|last| after(last, self.pause(boot, wants_verdict)));
        if due.is_none_or(|due| due <= self.now) {
            let is_due = |last: Timestamp| between(last, self.now) >= THOROUGH_EVERY;
            let is_thorough = has_news || overdue || is_due(self.pace.thorough_at.unwrap_or(boot.at));
            let depth = wants_verdict.then_some(if is_thorough { Depth::Thorough } else { Depth::Glance });
            let query = GuestQuery { vm: attempt.at.clone(), addresses: wants_addresses, depth, overdue };
            need(self.observed.visit.as_ref(), || Query::Guest(query))?;
        }
        // With nothing due, a call to the guest is waiting its turn, and wakes the machine when it ends.
        let next = due.map(|due| self.until(due)).filter(|wait| !wait.is_zero()).unwrap_or(SLOW);
        Continue(Some(at_deadline.map_or(next, |deadline| deadline.min(next))))
    }

    fn pause(&self, boot: &Boot, wants_verdict: bool) -> Duration {
        let running_for = between(boot.at, self.now);
        match self.pace.heard {
            _ if boot.accepted || boot.timed_out => SLOW,
            true if wants_verdict => GLANCE_EVERY,
            // The longer a guest has had nothing to say, the less likely it is to speak soon.
            _ => (running_for / 20).clamp(Duration::from_secs(1), SLOW),
        }
    }

    fn take_in(&self, desired: &Desired, attempt: &Attempt, boot: &Boot, visit: &Visit) -> Flow {
        let mut new = boot.clone();
        let addresses =
            visit.interfaces.as_ref().map(|found| desired.network.own_addresses(&boot.macs, found));
        if let Some(addresses) = addresses.filter(|addresses| !addresses.is_empty()) {
            (new.addresses, new.readdress_until) = (addresses, None);
        }
        if let Some(judgement) = visit.judgement.as_ref().filter(|_| !boot.verdict().is_final()) {
            let verdict = judgement.report.verdict;
            let goes_by_node = desired.check == BootstrapCheck::Auto && desired.has_node();
            new.accepted |=
                goes_by_node && !verdict.is_final() && (verdict == Verdict::Unknown || visit.overdue);
            new.timed_out = visit.overdue && !verdict.is_final() && !new.accepted;
            (new.report, new.witness) = (Some(judgement.report.clone()), judgement.witness.clone());
        }
        // These decide the machine's fate, so Proxmox must be in sight and the guest must be ours.
        let fate = |boot: &Boot| (boot.verdict().is_final(), boot.accepted, boot.timed_out);
        if fate(&new) != fate(boot) {
            self.proved(attempt)?;
        }
        self.note_boot(attempt, |boot| *boot = new)
    }
}
