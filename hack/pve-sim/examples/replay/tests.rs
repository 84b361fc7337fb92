//! The simulator is held to the transcripts, and the replay is shown to notice differences.

use std::io::{Write as _, stderr};
use std::path::Path;

use serde_json::{Value, json};

use crate::Report;

#[test]
fn the_simulator_answers_as_proxmox_did() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/pve-transcripts");
    if !folder.exists() {
        // Past the test harness, which would hide it from a test that passes.
        return writeln!(stderr(), "no transcripts of Proxmox are replayed: no {}", folder.display())
            .unwrap();
    }
    let report = Report::of(&folder).unwrap();
    assert!(report.reaches(95), "{report}");
}

fn replay(exchanges: Value) -> Report {
    let world = json!({
        "hosts": ["a", "b", "c"],
        "vms": {"100": {"host": "b", "status": "running", "config": {"name": "one"}}},
        "token": "me@pve!t",
        "privileges": {"/vms": "VM.Audit VM.PowerMgmt"},
    });
    let transcript =
        serde_json::from_value(json!({"version": "9.2.11", "world": world, "exchanges": exchanges}));
    let mut report = Report::default();
    report.add("made-up.json", &transcript.unwrap()).unwrap();
    report
}

fn call(t: u32, request: &str, data: Value) -> Value {
    let (method, path) = request.split_once(' ').unwrap();
    json!({"t": t, "host": "a", "method": method, "path": path, "status": 200, "reason": "OK", "body": {"data": data}})
}

#[test]
fn a_wrong_status_reason_value_type_or_field_is_a_difference() {
    let right = call(0, "GET /cluster/nextid", json!("101"));
    assert_eq!(replay(json!([right])).to_string().lines().last(), Some("1 of 1 exchanges agree"));
    for (key, value) in [
        ("status", json!(500)),
        ("reason", json!("Fine")),
        ("body", json!({"data": "102"})),
        ("body", json!({"data": 101})),
        ("body", json!({"data": "101", "total": 1})),
    ] {
        let mut wrong = right.clone();
        wrong[key] = value;
        let report = replay(json!([wrong]));
        assert_eq!((report.agreed, report.missed), (0, 1), "{wrong}");
        assert!(report.lines[0].contains(key), "{report}");
    }
}

#[test]
fn the_inventory_may_lag_by_seconds_and_no_longer() {
    let row = |status: &str| {
        let figures = [
            "cpu",
            "disk",
            "diskread",
            "diskwrite",
            "maxdisk",
            "mem",
            "memhost",
            "netin",
            "netout",
            "uptime",
        ];
        let mut row = json!({
            "id": "qemu/100", "type": "qemu", "vmid": 100, "node": "b", "name": "one", "status": status,
            "template": 0, "maxcpu": 1, "maxmem": 512 << 20,
        });
        figures.iter().for_each(|name| row[name] = 0.into());
        row
    };
    let agrees = |t, status| {
        let mut read = call(t, "GET /cluster/resources", json!([row(status)]));
        read["params"] = json!({"type": "vm"});
        replay(json!([{"t": 30, "note": "An administrator runs: qm stop 100"}, read])).agreed == 1
    };
    assert_eq!([agrees(35, "running"), agrees(35, "stopped")], [true, true]);
    assert_eq!([agrees(60, "running"), agrees(60, "stopped")], [false, true]);
}

#[test]
fn a_note_that_is_not_understood_ends_the_replay_and_the_rest_is_counted() {
    let (served, unserved) =
        (call(0, "GET /cluster/nextid", json!("101")), call(0, "GET /cluster/replication", json!([])));
    let report = replay(json!([served, {"note": "An administrator repaints the rack."}, served, unserved]));
    assert_eq!((report.agreed, report.missed, report.ended_early, report.unserved.len()), (1, 1, 1, 1));
}
