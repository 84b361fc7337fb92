//! Whether a load balancer that has booted serves: what to ask it next, and what its answers add up to.
//!
//! Replacing it cuts a cluster off from its API, so that takes two witnesses: its guest must fail the check, and its
//! port must accept no connection, both for longer than a reboot takes.

#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::Timestamp;
use uuid::Uuid;

use super::{Command, Config, Reply};
use crate::{
    api::{Reason, State},
    proxmox::{Error, ErrorKind, VmRef},
    time::between,
};

/// How often a load balancer that serves is checked.
const CHECK_EVERY: Duration = Duration::from_secs(20);
/// How soon a check that failed is repeated.
pub(crate) const CHECK_AGAIN: Duration = Duration::from_secs(3);
/// How often a command that runs in the guest is asked for its result.
const POLL_COMMAND: Duration = Duration::from_millis(300);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
/// How long commands may keep getting lost before that is no longer taken for a glitch of Proxmox. Proxmox reports a
/// program that is missing in the guest just as it does a broken connection.
const GLITCH: Duration = Duration::from_secs(10);
/// How long it may fail to serve, unless `timeouts.bootstrap` is shorter. This outlasts a reboot.
pub(crate) const PATIENCE: Duration = Duration::from_secs(2 * 60);

/// What is kept between passes. After a restart of the manager the guest is simply asked again.
pub(crate) struct Health {
    /// The UUID of the machine that this is about.
    pub uuid: Uuid,
    pub running: Option<RunningCommand>,
    last: Option<Check>,
    /// The digest of the config that HAProxy last said it runs.
    served: Option<String>,
    down_since: Option<Timestamp>,
    /// Since when commands have been lost on their way to the guest.
    lost_since: Option<Timestamp>,
}

pub(crate) struct RunningCommand {
    pub vm: VmRef,
    pub pid: u64,
    pub since: Timestamp,
    /// The digest of the config that was wanted when the command began.
    pub wanted: String,
}

impl RunningCommand {
    pub fn is_overdue(&self, now: Timestamp) -> bool {
        between(self.since, now) >= COMMAND_TIMEOUT
    }
}

struct Check {
    at: Timestamp,
    /// The digest of the config that was wanted then.
    wanted: String,
    finding: Finding,
}

/// What one check showed.
#[derive(Debug, PartialEq)]
pub(crate) enum Finding {
    Replied(Reply),
    /// The guest gave no good reply, but that is no reason to replace it.
    Unmanageable(State),
}

impl Finding {
    /// The finding for a guest that failed the check for the reason `why`, and whose port accepts connections.
    pub fn port_open(why: &str) -> Self {
        let detail = format!(
            "it accepts connections, but cannot be checked or given new backends: {why}. Restart its guest agent, or \
             delete its PveMachine to have it made again"
        );
        Self::Unmanageable(State::new(Reason::LoadBalancerUnmanageable, detail))
    }
}

impl Health {
    pub fn new(uuid: Uuid) -> Self {
        Self { uuid, running: None, last: None, served: None, down_since: None, lost_since: None }
    }

    /// The command to start now, if one is due, and whether it changes the config.
    pub fn due_command(&self, wanted: &Config, now: Timestamp) -> Option<(Command, bool)> {
        // Applying a config also reports on it, so it does as the check.
        let is_behind = self.served.as_ref().is_some_and(|digest| digest != wanted.digest());
        let is_due = self.running.is_none() && self.next_in(wanted, now).is_zero();
        is_due.then(|| (if is_behind { Command::apply(wanted) } else { Command::probe() }, is_behind))
    }

    /// How long until there is something to ask.
    pub fn next_in(&self, wanted: &Config, now: Timestamp) -> Duration {
        let last = match &self.last {
            _ if self.running.is_some() => return POLL_COMMAND,
            Some(last) if last.wanted == wanted.digest() => last,
            _ => return Duration::ZERO,
        };
        let pause = match &last.finding {
            Finding::Replied(Reply::Serving { digest, .. }) if digest != wanted.digest() => POLL_COMMAND,
            Finding::Replied(Reply::NotServing(_)) => CHECK_AGAIN,
            Finding::Replied(_) | Finding::Unmanageable(_) => CHECK_EVERY,
        };
        pause.saturating_sub(between(last.at, now))
    }

    /// What it means that a command failed on a VM that Proxmox has just shown to be there. The error is given back
    /// if it says nothing of the load balancer.
    pub fn explain(&mut self, error: Error, now: Timestamp) -> Result<Finding, Error> {
        let unmanageable = |reason, error: &Error| {
            let detail = format!("it cannot be checked or given new backends: {error}");
            Finding::Unmanageable(State::new(reason, detail))
        };
        match error.kind {
            _ if error.is_of_guest() => Ok(Finding::Replied(Reply::NotServing(error.message))),
            // A new load balancer would be refused as well.
            ErrorKind::Forbidden => Ok(unmanageable(Reason::PermissionDenied, &error)),
            _ if error.is_foreign() && self.is_past_glitch(now) => {
                Ok(unmanageable(Reason::LoadBalancerUnmanageable, &error))
            }
            ErrorKind::Lost | ErrorKind::Other if self.is_past_glitch(now) => Ok(Finding::Replied(
                Reply::NotServing(format!("{} does not run in the guest: {error}", super::PROGRAM)),
            )),
            _ => Err(error),
        }
    }

    /// Notes that a command got no result, and says whether that has gone on for longer than a glitch.
    fn is_past_glitch(&mut self, now: Timestamp) -> bool {
        between(*self.lost_since.get_or_insert(now), now) >= GLITCH
    }

    /// Notes what a check for the config with the digest `wanted` has found.
    pub fn note(&mut self, finding: Finding, wanted: &str, now: Timestamp) {
        let is_down = matches!(finding, Finding::Replied(Reply::NotServing(_)));
        self.down_since = is_down.then(|| self.down_since.unwrap_or(now));
        if let Finding::Replied(Reply::Serving { digest, .. }) = &finding {
            (self.served, self.lost_since) = (Some(digest.clone()), None);
        }
        self.last = Some(Check { at: now, wanted: wanted.to_owned(), finding });
    }

    /// Notes that Proxmox is out of reach, and gives the state to show. An outage says nothing of the load balancer.
    pub fn note_outage(&mut self, trouble: State) -> State {
        self.down_since = None;
        let state = self.state();
        if state.reason.is_true() {
            State::new(state.reason, format!("as last seen; {trouble}"))
        } else {
            trouble
        }
    }

    /// Whether the failed checks span `patience`. Time that passes after the last check does not count.
    pub fn is_dead(&self, patience: Duration) -> bool {
        self.down_since
            .zip(self.last.as_ref())
            .is_some_and(|(since, last)| between(since, last.at) >= patience)
    }

    pub fn state(&self) -> State {
        match self.finding() {
            // Before the first check it counts as serving, since its bootstrap succeeds only once HAProxy does.
            None | Some(Finding::Replied(Reply::Serving { .. })) => Reason::Ready.into(),
            Some(Finding::Replied(Reply::Rejected(why))) => {
                State::invalid(format!("HAProxy refused the new config, and keeps the old one: {why}"))
            }
            Some(Finding::Replied(Reply::NotServing(why))) => State::new(Reason::LoadBalancerNotServing, why),
            Some(Finding::Unmanageable(state)) => state.clone(),
        }
    }

    fn finding(&self) -> Option<&Finding> {
        self.last.as_ref().map(|last| &last.finding)
    }
}
