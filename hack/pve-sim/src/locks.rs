//! The locks that no API call shows: one file for each VM on each host, and one for each storage.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Sim;
use crate::error::{ApiError, ApiResult};
use crate::sim::pass;

const USUAL_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Shared,
    Exclusive,
}

/// As with flock(2), and unlike tokio's `RwLock`, a waiting writer does not hold up readers.
#[derive(Default)]
pub(crate) struct Locks {
    held: Mutex<BTreeMap<String, (Mode, usize)>>,
    released: Notify,
}

pub(crate) struct Guard {
    locks: Arc<Locks>,
    name: String,
}

impl Locks {
    fn try_acquire(&self, name: &str, mode: Mode) -> bool {
        let mut held = self.held.lock();
        let (held_as, holders) = held.entry(name.to_owned()).or_insert((mode, 0));
        let free = *holders == 0 || (*held_as, mode) == (Mode::Shared, Mode::Shared);
        *holders += usize::from(free);
        free
    }

    async fn acquire(self: &Arc<Self>, name: String, mode: Mode, wait: Duration) -> Option<Guard> {
        let acquire = async {
            loop {
                let released = self.released.notified();
                if self.try_acquire(&name, mode) {
                    return;
                }
                released.await;
            }
        };
        tokio::time::timeout(wait, acquire).await.ok()?;
        Some(Guard { locks: self.clone(), name })
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let mut held = self.locks.held.lock();
        match held.get_mut(&self.name) {
            Some((_, holders)) if *holders > 1 => *holders -= 1,
            _ => _ = held.remove(&self.name),
        }
        drop(held);
        self.locks.released.notify_waiters();
    }
}

impl Sim {
    pub(crate) async fn lock_config(&self, host: &str, vmid: u32) -> ApiResult<Guard> {
        self.lock_config_as(host, vmid, Mode::Exclusive, USUAL_WAIT).await
    }

    pub(crate) async fn lock_config_as(
        &self,
        host: &str,
        vmid: u32,
        mode: Mode,
        wait: Duration,
    ) -> ApiResult<Guard> {
        self.0.locks.acquire(format!("{host}/vm/{vmid}"), mode, wait).await.ok_or_else(|| {
            ApiError::failed(format!(
                "can't lock file '/var/lock/qemu-server/lock-{vmid}.conf' - got timeout"
            ))
        })
    }

    /// Queues for a storage and holds it for as long as allocating or freeing a volume takes.
    pub(crate) async fn take_turn_on_storage(&self, host: &str, storage: &str) -> ApiResult<()> {
        let shared = self.state().active_storage(host, storage)?.shared;
        if shared && !self.state().has_quorum(host) {
            pass(USUAL_WAIT).await;
            if !self.state().has_quorum(host) {
                let tries =
                    std::iter::repeat_n(format!("trying to acquire cfs lock 'storage-{storage}' ..."), 9);
                return Err(
                    ApiError::failed(format!("cfs-lock 'storage-{storage}' error: no quorum!")).after(tries)
                );
            }
        }
        let name = format!("{}/storage/{storage}", if shared { "" } else { host });
        let _guard = self.0.locks.acquire(name, Mode::Exclusive, USUAL_WAIT).await.ok_or_else(|| {
            ApiError::failed(if shared {
                format!("cfs-lock 'storage-{storage}' error: got lock request timeout")
            } else {
                format!("can't lock file '/var/lock/pve-manager/pve-storage-{storage}' - got timeout")
            })
        })?;
        pass(self.timings().storage_lock).await;
        Ok(())
    }
}
