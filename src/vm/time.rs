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

/// Failures further apart than this have nothing to do with one another.
pub const RUN: Duration = Duration::from_secs(60 * 60);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(15 * 60);

/// How long the next replacement of a machine waits, after so many in one run.
pub fn replacement_pause(replacements: u32) -> Duration {
    if replacements == 0 {
        Duration::ZERO
    } else {
        back_off(replacements, Duration::from_secs(15), LONGEST_PAUSE)
    }
}
