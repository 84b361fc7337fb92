//! Arithmetic on time that cannot overflow, whatever a record holds.

use std::time::Duration;

use jiff::Timestamp;

pub fn after(start: Timestamp, duration: Duration) -> Timestamp {
    start.checked_add(duration).unwrap_or(Timestamp::MAX)
}

/// Zero if `end` is not later than `start`.
pub fn between(start: Timestamp, end: Timestamp) -> Duration {
    end.duration_since(start).try_into().unwrap_or_default()
}

/// `first` for the first failure, doubled for each further one, up to `most`.
pub fn back_off(failures: u32, first: Duration, most: Duration) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1))).min(most)
}
