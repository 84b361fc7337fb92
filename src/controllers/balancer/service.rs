//! Asking a load balancer that has booted whether it serves, and giving it its backends.

use std::time::Duration;

use jiff::Timestamp;
use uuid::Uuid;

use crate::{
    api::{Reason, State},
    controllers::Next,
    load_balancer::{Command, Config, Reply},
    proxmox::{Error, VmRef},
    vm::{Record, Site, time::between},
};

const PROBE_EVERY: Duration = Duration::from_secs(20);
const PROBE_AGAIN: Duration = Duration::from_secs(3);
const POLL_COMMAND: Duration = Duration::from_millis(300);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
/// How long it may fail to serve, if `timeouts.bootstrap` is no shorter. It outlasts a reboot.
const PATIENCE: Duration = Duration::from_secs(2 * 60);

pub enum Health {
    Is(State),
    /// It has been seen not to serve for too long.
    Down(State),
}

/// What is kept between passes. After a restart the guest is simply asked again.
pub struct Service {
    pub uuid: Uuid,
    running: Option<Running>,
    last: Option<Answer>,
    down_since: Option<Timestamp>,
}

struct Running {
    vm: VmRef,
    pid: u64,
    since: Timestamp,
    /// The config that was wanted when it began.
    digest: String,
}

struct Answer {
    at: Timestamp,
    digest: String,
    reply: Reply,
}

impl Service {
    pub fn new(uuid: Uuid) -> Self {
        Self { uuid, running: None, last: None, down_since: None }
    }

    pub async fn check(
        &mut self,
        site: &Site,
        record: &Record,
        wanted: &Config,
        limit: Duration,
        now: Timestamp,
    ) -> (Health, Next) {
        if let Err(error) = self.ask(site, record, wanted, now).await {
            self.running = None;
            if !error.is_of_guest() {
                return (self.blind(error.into()), Some(PROBE_AGAIN));
            }
            // Proxmox answers and the guest does not, so it can neither be checked nor given its backends.
            self.take(Reply::NotServing(error.message), wanted.digest(), now);
        }
        let next = Some(if self.running.is_some() { POLL_COMMAND } else { self.due_in(wanted, now) });
        match (self.state(), self.down_since, &self.last) {
            // Only a fresh answer ends its time.
            (state, Some(since), Some(last)) if between(since, last.at) >= PATIENCE.min(limit) => {
                (Health::Down(state), next)
            }
            (state, ..) => (Health::Is(state), next),
        }
    }

    /// Proxmox is out of sight, which says nothing of the load balancer.
    pub fn blind(&mut self, trouble: State) -> Health {
        self.down_since = None;
        let state = self.state();
        Health::Is(if state.reason.is_true() {
            State::new(state.reason, format!("as last seen; {trouble}"))
        } else {
            trouble
        })
    }

    async fn ask(
        &mut self,
        site: &Site,
        record: &Record,
        wanted: &Config,
        now: Timestamp,
    ) -> Result<(), Error> {
        if self.running.is_none() && self.due_in(wanted, now).is_zero() {
            // Applying also reports, so it serves as the probe of one that is known to serve.
            let is_behind = match self.reply() {
                Some(Reply::Serving { digest, .. }) => digest != wanted.digest(),
                Some(Reply::Rejected(_)) => true,
                Some(Reply::NotServing(_)) | None => false,
            };
            let Command { argv, input } = if is_behind { Command::apply(wanted) } else { Command::probe() };
            let vm = site.prove(record).await?;
            let pid = site
                .client
                .exec(&vm, &argv.iter().map(String::as_str).collect::<Vec<_>>(), input.as_deref())
                .await?;
            if is_behind {
                tracing::info!(host = %vm.host, vmid = vm.vmid.0, "giving the load balancer its backends");
            }
            self.running = Some(Running { vm, pid, since: now, digest: wanted.digest().to_owned() });
        }
        let Some(running) = self.running.take() else { return Ok(()) };
        match site.client.exec_status(&running.vm, running.pid).await? {
            Some(end) => {
                let code = end.exit_code.and_then(|code| code.try_into().ok()).unwrap_or(-1);
                self.take(Reply::read(code, &end.stdout, &end.stderr), &running.digest, now);
            }
            None if between(running.since, now) < COMMAND_TIMEOUT => self.running = Some(running),
            None => self.take(Reply::NotServing("the check in the guest hangs".into()), &running.digest, now),
        }
        Ok(())
    }

    fn take(&mut self, reply: Reply, digest: &str, now: Timestamp) {
        self.down_since = matches!(reply, Reply::NotServing(_)).then(|| self.down_since.unwrap_or(now));
        self.last = Some(Answer { at: now, digest: digest.to_owned(), reply });
    }

    fn reply(&self) -> Option<&Reply> {
        self.last.as_ref().map(|last| &last.reply)
    }

    fn due_in(&self, wanted: &Config, now: Timestamp) -> Duration {
        let Some(last) = self.last.as_ref().filter(|last| last.digest == wanted.digest()) else {
            return Duration::ZERO;
        };
        let pause = match &last.reply {
            Reply::Serving { digest, .. } if digest != wanted.digest() => POLL_COMMAND,
            Reply::Serving { .. } | Reply::Rejected(_) => PROBE_EVERY,
            Reply::NotServing(_) => PROBE_AGAIN,
        };
        pause.saturating_sub(between(last.at, now))
    }

    fn state(&self) -> State {
        match self.reply() {
            // Its bootstrap succeeded, which it does only once HAProxy serves.
            None | Some(Reply::Serving { .. }) => Reason::Ready.into(),
            Some(Reply::Rejected(why)) => {
                State::invalid(format!("HAProxy refused the new config, and keeps the old one: {why}"))
            }
            Some(Reply::NotServing(why)) => State::new(Reason::LoadBalancerNotServing, why),
        }
    }
}
