//! Arithmetic on time that cannot overflow, whatever a record holds.

use std::time::Duration;

use jiff::Timestamp;

/// The time `duration` after `start`, or the latest time that there is.
pub fn after(start: Timestamp, duration: Duration) -> Timestamp {
    start.checked_add(duration).unwrap_or(Timestamp::MAX)
}

/// The time from `start` to `end`, or zero if `end` is not later.
pub fn between(start: Timestamp, end: Timestamp) -> Duration {
    end.duration_since(start).try_into().unwrap_or_default()
}

/// `first` for the first failure, doubled for each further one, up to `most`.
pub fn back_off(failures: u32, first: Duration, most: Duration) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1))).min(most)
}

/// Whether less than `age` has passed since `at`. A time in the future is not recent, so that setting the clock
/// back cannot keep a cache entry for ever.
pub(crate) fn is_within(at: Timestamp, now: Timestamp, age: Duration) -> bool {
    at <= now && between(at, now) < age
}
