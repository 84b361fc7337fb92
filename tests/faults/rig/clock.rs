//! Calendar time that follows tokio's paused clock.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

const BEGINNING: Timestamp = Timestamp::constant(1_800_000_000, 0);

#[derive(Clone, Copy)]
pub struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn elapsed(self) -> Duration {
        self.0.elapsed()
    }

    pub fn now(self) -> Timestamp {
        BEGINNING + self.elapsed()
    }

    /// As Kubernetes writes it, in whole seconds.
    pub fn stamp(self) -> String {
        (BEGINNING + secs(self.elapsed().as_secs())).to_string()
    }
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn mins(minutes: u64) -> Duration {
    secs(60 * minutes)
}
