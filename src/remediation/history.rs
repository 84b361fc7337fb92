//! The PveCluster's list of recent failures, and the pace of replacement that follows from it.

use std::time::Duration;

use jiff::Timestamp;

use crate::{
    api::cluster::RecentFailure,
    time::{back_off, between},
};

/// How many failures the list holds.
const KEPT: usize = 10;
/// Failures that are less than this far apart belong to one run. Others have nothing to do with one another.
pub const RUN: Duration = Duration::from_secs(60 * 60);
const FIRST_PAUSE: Duration = Duration::from_secs(15);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(15 * 60);

/// How long the next replacement of a machine waits, after this many in one run.
pub fn replacement_pause(replacements: u32) -> Duration {
    if replacements == 0 { Duration::ZERO } else { back_off(replacements, FIRST_PAUSE, LONGEST_PAUSE) }
}

/// Lists `new`, or counts it as a repeat. `since` is when its machine was made: an entry for that very
/// machine means that it has been listed already.
pub fn list(failures: &mut Vec<RecentFailure>, mut new: RecentFailure, since: Timestamp) {
    if failures
        .iter()
        .any(|old| old.machine == new.machine && old.reason == new.reason && old.time.0 >= since)
    {
        return;
    }
    // Failures are alike if their messages differ only in the machine's name.
    let gist = |failure: &RecentFailure| {
        let message = failure.message.replace(&failure.machine, "");
        (failure.template.clone(), failure.reason.clone(), failure.cause.clone(), message)
    };
    if let Some(index) = failures.iter().position(|old| gist(old) == gist(&new)) {
        let old = failures.remove(index);
        if between(old.time.0, new.time.0) < RUN {
            new.count = old.count.saturating_add(1);
        }
    }
    failures.insert(0, new);
    failures.truncate(KEPT);
}

/// How long the machine of `template` that has just been listed waits for its replacement. The first does not.
pub fn pause(failures: &[RecentFailure], template: Option<&str>, now: Timestamp) -> Duration {
    let run = failures
        .iter()
        .filter(|failure| failure.template.as_deref() == template && between(failure.time.0, now) < RUN);
    let count = run.fold(0_u32, |sum, failure| sum.saturating_add(failure.count));
    replacement_pause(count.saturating_sub(1))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use super::*;

    fn fail(failures: &mut Vec<RecentFailure>, machine: &str, minute: i64) -> u64 {
        let now = Timestamp::from_second(minute * 60).unwrap();
        let failure = RecentFailure {
            machine: machine.into(),
            template: Some("md-0".into()),
            host: "pve1".into(),
            time: Time(now),
            count: 1,
            reason: "BootstrapFailed".into(),
            cause: None,
            message: format!("{machine} cannot join"),
        };
        list(failures, failure, now);
        pause(failures, Some("md-0"), now).as_secs()
    }

    #[test]
    fn repeats_are_counted_and_paced_until_an_hour_passes_without_one() {
        let mut failures = Vec::new();
        let pauses: Vec<_> = (0..9).map(|n| fail(&mut failures, &format!("w{n}"), n)).collect();
        assert_eq!(pauses, [0, 15, 30, 60, 120, 240, 480, 900, 900]);
        assert_eq!((failures.len(), failures[0].count), (1, 9));
        assert_eq!(pause(&failures, Some("md-1"), failures[0].time.0), Duration::ZERO);
        assert_eq!(fail(&mut failures, "w9", 100), 0);
    }

    #[test]
    fn listing_a_machine_again_after_a_crash_counts_nothing() {
        let mut failures = Vec::new();
        assert_eq!([fail(&mut failures, "w0", 0), fail(&mut failures, "w0", 0)], [0, 0]);
        assert_eq!(failures[0].count, 1);
    }
}
