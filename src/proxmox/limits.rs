//! Going easy on a host's three API workers.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Host;

/// Calls wait in lanes, so that a slow kind of call holds up no other kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Lane {
    Api,
    /// Shares the room of [`Self::Api`], and goes ahead of its queue. It is for the calls that follow a live read,
    /// which would be out of date by their turn on a busy host.
    Urgent,
    /// To guests whose agent has answered.
    Agent,
    /// To guests not yet heard from. Each such call may block a worker for 3 s.
    SilentAgent,
}

/// The calls under way to one Proxmox cluster. Each lane is served in order.
#[derive(Debug)]
pub struct Limits {
    calls_per_host: usize,
    lanes: Mutex<HashMap<(Host, Lane), Arc<Semaphore>>>,
}

impl Limits {
    pub const DEFAULT_CALLS_PER_HOST: usize = 2;

    pub fn new(calls_per_host: usize) -> Self {
        Self { calls_per_host, lanes: Mutex::default() }
    }

    /// Waits for a turn, which lasts as long as the permits.
    pub(super) async fn enter(&self, host: &Host, lane: Lane) -> [Option<OwnedSemaphorePermit>; 2] {
        let turn = self.wait_in(host, lane).await;
        // Ordinary calls also take a permit of the urgent lane, so an urgent call never waits behind their whole queue.
        [turn, if lane == Lane::Api { self.wait_in(host, Lane::Urgent).await } else { None }]
    }

    async fn wait_in(&self, host: &Host, lane: Lane) -> Option<OwnedSemaphorePermit> {
        let width = if matches!(lane, Lane::Api | Lane::Urgent) { self.calls_per_host } else { 1 };
        let new = || Arc::new(Semaphore::new(width));
        let semaphore = self.lanes.lock().entry((host.clone(), lane)).or_insert_with(new).clone();
        semaphore.acquire_owned().await.ok()
    }
}
