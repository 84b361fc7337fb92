//! What is kept of a machine between passes only to set the pace. A restart may lose it.

use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::time::{after, back_off};
use crate::{
    api::State,
    proxmox::{GuestInterface, Result},
};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Memory {
    pub(super) pace: Pace,
    pub(super) knock: Option<Knock>,
}

#[derive(Clone, Debug, Default)]
pub struct Pace {
    pub setback: Option<Setback>,
    /// When the VM's presence was last read live.
    pub verified_at: Option<Timestamp>,
    pub visited_at: Option<Timestamp>,
    pub thorough_at: Option<Timestamp>,
    /// The guest agent answered the last call.
    pub heard: bool,
    /// The guest has been asked since its Node appeared.
    pub visited_with_node: bool,
}

/// Calls have failed, in a way that may pass.
#[derive(Clone, Debug)]
pub struct Setback {
    pub state: State,
    pub retry_at: Timestamp,
    count: u32,
}

impl Pace {
    pub fn set_back(&mut self, state: State, now: Timestamp) {
        let count = self.setback.as_ref().map_or(0, |setback| setback.count).saturating_add(1);
        self.setback =
            Some(Setback { state, retry_at: after(now, back_off(count, FIRST_RETRY, SLOWEST_RETRY)), count });
    }
}

/// A call to a guest not yet heard from. It may queue for a minute, so it runs beside the passes.
pub(super) struct Knock {
    pub answer: oneshot::Receiver<Result<Vec<GuestInterface>>>,
    pub _task: AbortOnDropHandle<()>,
}
