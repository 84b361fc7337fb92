//! The PveCluster's list of recent failures, and the pace of replacement that follows from it.

use std::{sync::LazyLock, time::Duration};

use jiff::Timestamp;
use regex::Regex;

use crate::{
    api::failure::{MAX_FAILURES, RecentFailure},
    time::{back_off, between},
};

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
pub fn list(failures: &mut Vec<RecentFailure>, new: RecentFailure, since: Timestamp) {
    let mut new = new.bounded();
    if failures
        .iter()
        .any(|old| old.machine == new.machine && old.reason == new.reason && old.time.0 >= since)
    {
        return;
    }
    let kind = |failure: &RecentFailure| {
        let gist = gist(&failure.message, &failure.machine);
        (failure.template.clone(), failure.reason.clone(), failure.cause.clone(), gist)
    };
    if let Some(index) = failures.iter().position(|old| kind(old) == kind(&new)) {
        let old = failures.remove(index);
        if between(old.time.0, new.time.0) < RUN {
            new.count = old.count.saturating_add(1);
        }
        // A load balancer has the same name every time.
        let earlier = old.machines().filter(|name| new.machines().all(|own| own != *name));
        new.earlier_machines = earlier.cloned().collect();
    }
    failures.insert(0, new.bounded());
    failures.truncate(MAX_FAILURES);
}

/// A message about `machine`, without what differs between machines that have the same trouble.
pub(crate) fn gist(message: &str, machine: &str) -> String {
    static PARTICULARS: LazyLock<Regex> = LazyLock::new(|| {
        let vm = r"\bVM \d+ on [\w.-]+";
        let address_and_source_port = r"\b\d+(\.\d+){3}(:[3-6]\d{4}\b)?";
        let time = r"(\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(\.\d+)?|\b(\d+m)?\d+\.\d+m?s\b";
        Regex::new(&[vm, address_and_source_port, time].join("|")).expect("the pattern is valid")
    });
    PARTICULARS.replace_all(&message.replace(machine, ""), "").into_owned()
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
    use super::*;
    use crate::api::{Reason, State};

    fn fail(failures: &mut Vec<RecentFailure>, machine: &str, minute: i64) -> u64 {
        let now = Timestamp::from_second(minute * 60).unwrap();
        let state = State::new(Reason::BootstrapFailed, format!("{machine} cannot join"));
        let failure = RecentFailure {
            template: Some("md-0".into()),
            ..RecentFailure::new(machine.into(), &state, None, now)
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
    fn a_folded_entry_names_the_latest_of_its_machines_once_each() {
        let mut failures = Vec::new();
        fail(&mut failures, "w0", 0);
        failures[0].owner = Some("its-machine".into());
        fail(&mut failures, "w1", 1);
        fail(&mut failures, "w1", 2);
        assert_eq!(Vec::from_iter(failures[0].machines()), ["w1", "w0", "its-machine"]);
        for n in 3..50 {
            fail(&mut failures, &format!("w{n}"), n);
        }
        let names = Vec::from_iter(failures[0].machines());
        assert_eq!((names.len(), names[0].as_str(), names[20].as_str()), (21, "w49", "w29"));
    }

    #[test]
    fn messages_are_alike_if_only_names_addresses_and_times_differ() {
        for (first, second, is_alike) in [
            ("w-1 cannot join", "w-2 cannot join", true),
            ("VM 1001 on pve1 was stopped", "VM 73 on pve2 was stopped", true),
            ("read udp 10.0.0.5:43211->10.0.0.1:53", "read udp 10.0.0.61:51000->10.0.0.1:53", true),
            ("at 2026-01-01T10:00:07Z after 4m0.0012s", "at 2026-01-02T11:30:00Z after 3m59.9s", true),
            ("dial 10.0.0.1:6443", "dial 10.0.0.1:2379", false),
            ("Port 6443 is in use", "Port 10250 is in use", false),
            ("no version 1.34.1", "no version 1.35.0", false),
        ] {
            assert_eq!(gist(first, "w-1") == gist(second, "w-2"), is_alike, "{first}");
        }
    }

    #[test]
    fn listing_a_machine_again_after_a_crash_counts_nothing() {
        let mut failures = Vec::new();
        assert_eq!([fail(&mut failures, "w0", 0), fail(&mut failures, "w0", 0)], [0, 0]);
        assert_eq!(failures[0].count, 1);
    }
}
