//! Drains, remarks and stranded VMs.

use super::*;

#[test]
fn a_stuck_drain_needs_a_person_until_the_machine_is_deleted() {
    let blocked = draining("b", "CannotLeave", "no room");
    let objects = |b| [cluster_in_maintenance(), draining("a", "Migrating", "from pve1 to pve4"), b];
    assert_eq!(notices(&objects(blocked.clone()), 200), ["a Migrating", "b CannotLeave!"]);
    let deleted = with(blocked, json!({"metadata": {"deletionTimestamp": at(150), "generation": 2}}));
    assert!(!overview(&objects(deleted), 200).needs_person);
}

#[test]
fn a_remark_does_not_repeat_the_step() {
    let mut machine = worker_with("a", "VMProvisioned", "VMRunning", "the seed stays; the firewall drops");
    machine["status"]["conditions"][0]["message"] = "the seed stays".into();
    let quiet = worker_with("b", "VMProvisioned", "VMRunning", "");
    let cluster = overview(&[machine, quiet], 200).clusters.remove(0);
    let remarks: Vec<_> = cluster.machines.iter().map(|it| it.remark.as_deref()).collect();
    assert_eq!((remarks, cluster.needs_person), (vec![Some("the firewall drops"), None], false));
}

#[test]
fn stranded_vms_give_a_notice_only_where_they_hold_up_a_deletion() {
    assert_eq!(notices(&[cluster_in_maintenance()], 9000), [""; 0]);
    let deleted = [with(cluster_in_maintenance(), json!({"metadata": {"deletionTimestamp": at(200)}}))];
    assert_eq!(notices(&deleted, 210), ["pvecluster/c WaitingForDeadHost"]);
    assert_eq!(notices(&deleted, 500), ["pvecluster/c WaitingForDeadHost!"]);
    let message = &overview(&deleted, 210).clusters[0].notices[0].message;
    assert!(message.contains("VM 1000 on pve2") && message.contains("pvecluster c -n ns"), "{message}");
}

#[test]
fn the_timeline_tells_when_each_begins_and_ends() {
    let quiet = overview(&[pve_cluster(&[]), worker("a", "Ready", "")], 200);
    let busy = overview(&[cluster_in_maintenance(), draining("a", "Migrating", "")], 200);
    let steps = |old, new| {
        Vec::from_iter(
            entries_between(old, new, at(200)).iter().map(|it| format!("{} {}", it.object, it.step)),
        )
    };
    assert_eq!(
        steps(&quiet, &busy),
        ["host/pve1 Draining", "host/pve3 Cordoned", "vm/1000 Stranded", "a Migrating"]
    );
    assert_eq!(steps(&busy, &quiet), ["a Cleared", "vm/1000 Gone", "host/pve3 Cleared", "host/pve1 Cleared"]);
}

#[test]
fn json_has_them_as_fields() {
    let all = json!(overview(&[cluster_in_maintenance(), draining("a", "CannotLeave", "no\u{1b}room")], 200));
    let cluster = &all["clusters"][0];
    assert_eq!(
        cluster["maintenance"],
        json!([{"host": "pve1", "drain": true}, {"host": "pve3", "drain": false}])
    );
    assert_eq!(cluster["strandedVMs"], cluster_in_maintenance()["status"]["strandedVMs"]);
    let drain = json!({"step": "CannotLeave", "message": "no room", "needsPerson": true});
    assert_eq!(cluster["machines"][0]["draining"], drain);
}
