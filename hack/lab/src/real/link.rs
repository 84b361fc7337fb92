//! The guests' line to the lab's apt archives and registries, which can be slowed down or partly cut.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// How much time a sender that was woken late may make up for. Timers are coarser than a chunk's time on the line.
const SLACK: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Link {
    limit: Mutex<Option<Limit>>,
    switched_off: Mutex<Vec<&'static str>>,
}

struct Limit {
    bits_per_second: f64,
    busy_until: Instant,
}

impl Link {
    /// Holds all guests together to this speed.
    pub fn limit_to_mbit(&self, mbit_per_second: f64) {
        *self.limit.lock() =
            Some(Limit { bits_per_second: mbit_per_second * 1e6, busy_until: Instant::now() });
    }

    /// From now on these hosts have no files.
    pub fn switch_off(&self, hosts: &[&'static str]) {
        self.switched_off.lock().extend(hosts);
    }

    pub(super) fn reaches(&self, host: &str) -> bool {
        !self.switched_off.lock().contains(&host)
    }

    /// Waits until `bytes` more have crossed the line.
    pub(super) async fn carry(&self, bytes: usize) {
        let done_at = self.limit.lock().as_mut().map(|limit| {
            let time = Duration::from_secs_f64(8.0 * bytes as f64 / limit.bits_per_second);
            limit.busy_until = limit.busy_until.max(Instant::now() - SLACK) + time;
            limit.busy_until
        });
        if let Some(done_at) = done_at {
            sleep_until(done_at).await;
        }
    }
}
