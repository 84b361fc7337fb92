//! When to ask the guest, and what its answer and the deadline mean for the machine.

use std::{ops::ControlFlow::Continue, time::Duration};

use jiff::Timestamp;

use super::{Flow, GuestQuery, GuestReply, Planner, Query, address, need};
use crate::{
    api::{machine::BootstrapCheck, report::Verdict},
    bootstrap::Depth,
    time::{after, between},
    vm::{
        Desired, Node,
        record::{Attempt, Boot, Presence},
    },
};

/// How often to poll a guest that answers for its result. It bounds how late a failure is seen.
const QUICK_POLL_EVERY: Duration = Duration::from_millis(2700);
/// How often to gather all the evidence, and not only the result.
const THOROUGH_POLL_EVERY: Duration = Duration::from_secs(120);
/// How often to poll a guest when no verdict depends on the answer.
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
        // A pass is due at the deadline, so that status can warn of a Node that has not come.
        let at_deadline = (!overdue && desired.identity.node != Node::Joined).then(|| self.until(deadline));
        let wants_verdict = desired.check != BootstrapCheck::None
            && !boot.verdict().is_final()
            && !(boot.accepted && overdue);

        if wants_verdict && desired.has_node() && self.pace.polled_with_node {
            self.note_boot(attempt, |boot| boot.had_node = true)?;
        }
        if boot.seen.presence != Presence::Running {
            // A guest on a dead host cannot be asked, so it is not timed out. Cluster API watches its Node.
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
        if let Some(reply) = &self.observed.guest_reply {
            self.record_reply(desired, attempt, boot, reply)?;
        }
        let lacks_addresses = boot.addresses.is_empty() && attempt.leases.is_empty() && !overdue;
        let may_have_changed =
            self.pace.is_address_due && attempt.leases.is_empty() && !boot.addresses.is_empty();
        let wants_addresses =
            lacks_addresses || may_have_changed || boot.readdress_until.is_some_and(|until| self.now < until);
        let pause = match (wants_verdict || wants_addresses, address::is_in_doubt(desired, attempt, boot)) {
            (true, _) => self.pause(boot, wants_verdict),
            (false, true) => address::POLL_EVERY,
            (false, false) => return Continue(at_deadline),
        };
        let has_news = wants_verdict && desired.has_node() && !self.pace.polled_with_node;
        let due = self.pace.polled_at.filter(|_| !has_news).map(|last| after(last, pause));
        if due.is_none_or(|due| due <= self.now) {
            let is_due = |last: Timestamp| between(last, self.now) >= THOROUGH_POLL_EVERY;
            let is_thorough = has_news || overdue || is_due(self.pace.thorough_at.unwrap_or(boot.at));
            let depth = wants_verdict.then_some(if is_thorough { Depth::Thorough } else { Depth::Glance });
            let addresses = wants_addresses || !wants_verdict;
            let query = GuestQuery { vm: attempt.at.clone(), addresses, depth, overdue };
            need(self.observed.guest_reply.as_ref(), || Query::Guest(query))?;
        }
        // With nothing due, a call to the guest is waiting its turn, and wakes the machine when it ends.
        let next = due.map(|due| self.until(due)).filter(|wait| !wait.is_zero()).unwrap_or(SLOW);
        Continue(Some(at_deadline.map_or(next, |deadline| deadline.min(next))))
    }

    fn pause(&self, boot: &Boot, wants_verdict: bool) -> Duration {
        let running_for = between(boot.at, self.now);
        match self.pace.heard {
            _ if boot.accepted || boot.timed_out => SLOW,
            true if wants_verdict => QUICK_POLL_EVERY,
            // The longer a guest has had nothing to say, the less likely it is to speak soon.
            _ => (running_for / 20).clamp(Duration::from_secs(1), SLOW),
        }
    }

    fn record_reply(&self, desired: &Desired, attempt: &Attempt, boot: &Boot, reply: &GuestReply) -> Flow {
        let mut new = boot.clone();
        let addresses =
            reply.interfaces.as_ref().map(|found| desired.network.own_addresses(&boot.macs, found));
        if let Some(addresses) = addresses.filter(|addresses| !addresses.is_empty()) {
            if address::is_watched(desired, attempt, boot) {
                new.lost_address = address::loss(boot, &addresses, desired.identity.is_healthy, self.now);
            }
            (new.addresses, new.readdress_until) = (addresses, None);
        }
        if let Some(judgement) = reply.judgement.as_ref().filter(|_| !boot.verdict().is_final()) {
            let verdict = judgement.report.verdict;
            let goes_by_node = desired.check == BootstrapCheck::Auto && desired.has_node();
            new.accepted |=
                goes_by_node && !verdict.is_final() && (verdict == Verdict::Unknown || reply.overdue);
            new.timed_out = reply.overdue && !verdict.is_final() && !new.accepted;
            (new.report, new.witness) = (Some(judgement.report.clone()), judgement.witness.clone());
        }
        // Before anything decides the machine's fate, a live read must prove the VM ours.
        let fate = |boot: &Boot| {
            (boot.verdict().is_final(), boot.accepted, boot.timed_out, boot.fatally_lost_address())
        };
        if fate(&new) != fate(boot) {
            self.proved(attempt)?;
        }
        self.note_boot(attempt, |boot| *boot = new)
    }
}
