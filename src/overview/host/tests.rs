use serde_json::{Value, json};

use super::*;
use crate::{
    api::RECORD_ANNOTATION,
    capi::PAUSED_ANNOTATION,
    overview::tests::{at, draining, objects, pve_cluster, with, worker},
};

fn tenant(spec: Value, machines: &[Value]) -> Tenant {
    let cluster = with(pve_cluster(&[]), json!({ "spec": spec }));
    Tenant::all(&objects(&[&[cluster], machines].concat())).remove(0)
}

#[test]
fn a_cluster_uses_the_hosts_that_it_is_on_or_allows() {
    let on_pve1 = [worker("w", "Ready", "")];
    for (hosts, machines, uses) in [
        (json!([]), &[][..], true),
        (json!([" PVE1 "]), &[], true),
        (json!(["pve2"]), &[], false),
        (json!(["pve2"]), &on_pve1, true),
    ] {
        assert_eq!(tenant(json!({ "hosts": hosts }), machines).uses("pve1"), uses, "{hosts}");
    }
}

#[test]
fn a_host_that_is_only_cordoned_is_not_known() {
    let spec = json!({
        "hosts": ["PVE2"], "failureDomains": [{"name": "a", "hosts": ["pve3"]}], "maintenance": [{"host": "typo"}],
    });
    let known = tenant(spec, &[worker("w", "Ready", "")]).known_hosts();
    assert_eq!(Vec::from_iter(known), ["pve1", "pve2", "pve3"]);
}

#[test]
fn a_machine_is_under_way_or_stuck() {
    let (ready, blocked) = (worker("w", "Ready", ""), draining("w", "CannotLeave", "no room"));
    let deleted = json!({"metadata": {"deletionTimestamp": at(1)}});
    let paused = json!({"metadata": {"annotations": {PAUSED_ANNOTATION: ""}}});
    let moved = json!({"status": null, "metadata": {"labels": {HOST_LABEL: "pve1"}}});
    for (machine, drain, step, is_stuck) in [
        (ready.clone(), true, "WaitingToLeave", false),
        (with(ready.clone(), moved), true, "WaitingToLeave", false),
        (draining("w", "Migrating", ""), true, "Migrating", false),
        (draining("w", "FromALaterRelease", ""), true, "FromALaterRelease", false),
        (draining("w", "MigrationFailed", ""), true, "MigrationFailed", true),
        (blocked.clone(), true, "CannotLeave", true),
        (with(blocked, deleted.clone()), true, "Deleting", false),
        (with(with(ready.clone(), deleted), paused), true, "Paused", true),
        (draining("w", "Migrating", ""), false, "NotDrained", true),
        (with(ready, json!({"spec": {"firmware": 7}})), true, "Unreadable", true),
    ] {
        let tenant = tenant(json!({"maintenance": [{"host": "PVE1", "drain": drain}]}), &[machine]);
        let [machine] = &tenant.machines[..] else { panic!("{step}: {tenant:?}") };
        assert_eq!((&*machine.step, machine.is_stuck, machine.is_on("pve1")), (step, is_stuck, true));
    }
}

#[test]
fn a_vm_that_migrates_is_on_both_hosts() {
    let departure = json!({"from": "pve1", "progress": {"migrating": {"to": "pve2"}}});
    let vm = json!({"host": "pve1", "vmid": 1001, "placedAt": at(0), "stage": "Started", "share": {},
        "boot": {"at": at(0), "seen": {"presence": "Running"}, "departure": departure}});
    let record = json!({"version": 1, "owner": "ns/w", "uuid": uuid::Uuid::nil(), "vm": vm}).to_string();
    let machine = with(
        draining("w", "Migrating", ""),
        json!({"metadata": {"annotations": {RECORD_ANNOTATION: record}}}),
    );
    let machine = tenant(json!({}), &[machine]).machines.remove(0);
    assert_eq!(["pve1", "PVE2", "pve3"].map(|host| machine.is_on(host)), [true, true, false]);
}
