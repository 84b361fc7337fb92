//! Going easy on a host's three API workers.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Host;

/// Calls wait in lanes, so that a slow kind of call holds up no other kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Lane {
    Api,
    /// To guests whose agent has answered.
    Agent,
    /// To guests not yet heard from. Each such call may block a worker for 3 s.
    SilentAgent,
}

/// The calls under way to one Proxmox cluster. Waiters are served in order.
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

    pub(super) async fn enter(&self, host: &Host, lane: Lane) -> Option<OwnedSemaphorePermit> {
        let width = if lane == Lane::Api { self.calls_per_host } else { 1 };
        let new = || Arc::new(Semaphore::new(width));
        let semaphore = self.lanes.lock().entry((host.clone(), lane)).or_insert_with(new).clone();
        semaphore.acquire_owned().await.ok()
    }
}
