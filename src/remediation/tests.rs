use serde_json::json;
use uuid::Uuid;

use super::*;
use crate::api::Reason;

fn time(seconds: u64) -> Timestamp {
    after(Timestamp::UNIX_EPOCH, Duration::from_secs(seconds))
}

fn failure(spared: bool) -> Failure {
    Failure { state: Reason::BootstrapTimedOut.into(), cause: None, spared }
}

fn record(has_booted: bool, replace_at: Option<u64>) -> Record {
    let boot = has_booted.then(|| json!({ "at": time(0), "seen": { "presence": "Running" } }));
    let attempt = json!({ "host": "pve1", "vmid": 100, "placedAt": time(0), "share": {}, "boot": boot });
    let mut record = Record::new("ns/m".into(), Uuid::nil());
    (record.vm, record.replace_at) = (serde_json::from_value(attempt).unwrap(), replace_at.map(time));
    record
}

fn replaced(wait: u64, covered: bool) -> Fate {
    Fate::Replaced {
        wait: Duration::from_secs(wait),
        obstacle: (!covered).then_some(Obstacle::NoHealthCheck),
    }
}

#[test]
fn a_replacement_is_scheduled_once_and_cancelled_by_a_recovery() {
    let failed = &failure(false);
    for (case, failure, has_booted, replace_at, expected) in [
        ("healthy", None, true, None, Schedule::Leave),
        ("a new failure", Some(failed), true, None, Schedule::Set(failed)),
        ("a listed failure", Some(failed), true, Some(10), Schedule::Leave),
        ("recovered", None, true, Some(10), Schedule::Cancel),
        ("never booted, and Proxmox is out of reach", None, false, Some(10), Schedule::Leave),
    ] {
        assert_eq!(schedule(failure, &record(has_booted, replace_at)), expected, "{case}");
    }
}

#[test]
fn only_workers_wait_for_their_replacement() {
    for (is_control_plane, pause, expected) in
        [(true, Some(30), 0), (true, None, 0), (false, Some(0), 0), (false, Some(30), 30), (false, None, 300)]
    {
        let at = replacement_time(is_control_plane, pause.map(Duration::from_secs), time(0));
        assert_eq!(at, time(expected), "control plane: {is_control_plane}, pause: {pause:?}");
    }
}

#[test]
fn the_fate_follows_from_the_failure_the_record_and_on_failure() {
    let (failed, spared, keep) = (Some(&failure(false)), Some(&failure(true)), Some(OnFailure::Keep));
    for (case, failure, replace_at, on_failure, expected) in [
        ("healthy", None, None, keep, Fate::Lives),
        ("not listed yet", failed, None, None, Fate::Lives),
        ("due", failed, Some(90), None, replaced(0, true)),
        ("paced", failed, Some(130), None, replaced(30, true)),
        ("kept", failed, Some(90), keep, Fate::Kept),
        ("timed out with a Node", spared, Some(90), None, Fate::Spared),
    ] {
        assert_eq!(Fate::of(failure, &record(true, replace_at), on_failure, time(100)), expected, "{case}");
    }
}

#[test]
fn a_fate_that_waits_says_why_and_is_looked_at_again() {
    for (fate, remark, recheck) in [
        (Fate::Lives, None, None),
        (Fate::Spared, Some("it has a Node"), None),
        (Fate::Kept, Some("it is kept"), None),
        (replaced(0, true), None, None),
        (replaced(30, true), Some("others like it failed"), Some(30)),
        (replaced(900, true), Some("others like it failed"), Some(60)),
        (replaced(0, false), Some("no MachineHealthCheck"), Some(60)),
    ] {
        let start = fate.remark().map(|said| &said[..remark.map_or(0, str::len)]);
        assert_eq!((start, fate.recheck_in()), (remark, recheck.map(Duration::from_secs)), "{fate:?}");
    }
}

#[test]
fn only_our_own_annotations_are_changed() {
    let (ask, skip) = (REMEDIATE_ANNOTATION, SKIP_REMEDIATION_ANNOTATION);
    for (case, fate, current, expected) in [
        ("due", replaced(0, true), None, vec![(ask, Some(OURS))]),
        ("asked already", replaced(0, true), Some((ask, OURS)), vec![]),
        ("paced", replaced(30, true), None, vec![]),
        ("kept after it was asked for", Fate::Kept, Some((ask, OURS)), vec![(ask, None), (skip, Some(OURS))]),
        ("no longer kept", replaced(0, true), Some((skip, OURS)), vec![(ask, Some(OURS)), (skip, None)]),
        ("recovered", Fate::Lives, Some((ask, OURS)), vec![(ask, None)]),
        ("a person asks", Fate::Lives, Some((ask, "")), vec![]),
        ("a person keeps it", replaced(0, true), Some((skip, "")), vec![(ask, Some(OURS))]),
    ] {
        let current = |key: &str| current.filter(|(name, _)| *name == key).map(|(_, value)| value);
        assert_eq!(fate.annotation_changes(current), expected, "{case}");
    }
}
