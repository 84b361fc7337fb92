mod maintenance;

use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    api::{GROUP, LOAD_BALANCER_LABEL, RECORD_ANNOTATION},
    capi::{CLONED_FROM_ANNOTATION, CLUSTER_NAME_LABEL, CONTROL_PLANE_LABEL},
};

pub(crate) fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub(crate) fn with(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

/// An object of the cluster `ns/c`, made at the time 0.
fn object(kind: &str, name: &str, rest: Value) -> Value {
    let metadata = json!({"namespace": "ns", "name": name, "creationTimestamp": at(0), "labels": {CLUSTER_NAME_LABEL: "c"}});
    with(json!({"apiVersion": "any/v1", "kind": kind, "metadata": metadata, "spec": {}}), rest)
}

fn condition(kind: &str, reason: &str, detail: &str) -> Value {
    let (status, message) =
        if reason == "Ready" { ("True", detail.into()) } else { ("False", format!("{reason}: {detail}")) };
    json!({"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": at(0)})
}

fn reference(kind: &str, name: &str) -> Value {
    json!({"spec": {"clusterName": "c", "infrastructureRef": {"apiGroup": GROUP, "kind": kind, "name": name}}})
}

fn cluster() -> Value {
    object("Cluster", "c", reference("PveCluster", "c"))
}

pub(crate) fn pve_cluster(failures: &[Value]) -> Value {
    let status = json!({"conditions": [condition("Ready", "Ready", "")], "recentFailures": failures});
    object(
        "PveCluster",
        "c",
        json!({"spec": {"controlPlaneEndpoint": {"host": "192.0.2.10"}}, "status": status}),
    )
}

pub(crate) fn failure(machine: &str, count: u32) -> Value {
    json!({
        "machine": machine, "template": "workers", "host": "pve2", "time": at(100), "count": count,
        "reason": "BootstrapFailed", "cause": "DiskFull", "message": "no space", "hint": "Raise rootDisk.size.",
        "log": ["write: no space"],
    })
}

/// A PveMachine of the template `workers`, which has been in its step since the time 100.
pub(crate) fn worker(name: &str, reason: &str, detail: &str) -> Value {
    let status = json!({
        "conditions": [condition("Ready", reason, detail), condition("Bootstrapped", reason, detail)], "reasonSince": at(100),
        "vm": {"id": 1001, "host": "pve1", "state": "running"},
        "addresses": [{"type": "Hostname", "address": name}, {"type": "InternalIP", "address": "192.0.2.5"}],
    });
    let metadata = json!({"annotations": {CLONED_FROM_ANNOTATION: "workers"}});
    object("PveMachine", name, json!({"metadata": metadata, "spec": {"source": {}}, "status": status}))
}

pub(crate) fn machine_with_node(name: &str) -> Value {
    let status = json!({"nodeRef": {"name": name}, "conditions": [condition("NodeReady", "Ready", "")]});
    with(object("Machine", name, reference("PveMachine", name)), json!({"status": status}))
}

/// A Ready worker with one more condition, which is true.
pub(crate) fn worker_with(name: &str, kind: &str, reason: &str, message: &str) -> Value {
    let mut worker = worker(name, "Ready", "");
    let more = with(condition(kind, "Ready", message), json!({ "reason": reason }));
    worker["status"]["conditions"].as_array_mut().unwrap().push(more);
    worker
}

pub(crate) fn draining(name: &str, reason: &str, message: &str) -> Value {
    worker_with(name, "Draining", reason, message)
}

/// A PveCluster that drains pve1, has cordoned pve3, and has a VM that waits for pve2.
pub(crate) fn cluster_in_maintenance() -> Value {
    let stranded = json!({
        "machine": "w-0", "host": "pve2", "id": 1000, "since": at(100), "addresses": ["192.0.2.4"],
        "message": "waiting for pve2",
    });
    let maintenance = json!([{"host": "pve1", "drain": true}, {"host": "pve3"}]);
    with(
        pve_cluster(&[]),
        json!({"spec": {"maintenance": maintenance}, "status": {"strandedVMs": [stranded]}}),
    )
}

pub(crate) fn overview(all: &[Value], now: i64) -> Overview {
    Overview::of(&objects(all), None, at(now))
}

pub(crate) fn objects(all: &[Value]) -> Objects {
    let mut objects = Objects::default();
    for object in all {
        objects.add(object["kind"].as_str().unwrap(), &from_value(object.clone()).unwrap());
    }
    objects
}

/// The notices of the only cluster, with `!` for those that need a person.
fn notices(objects: &[Value], now: i64) -> Vec<String> {
    let overview = overview(objects, now);
    let [cluster] = &overview.clusters[..] else { panic!("{overview:?}") };
    assert_eq!(overview.needs_person, cluster.notices.iter().any(|notice| notice.needs_person));
    let words = |it: &Notice| {
        format!("{} {}{}", it.objects.join(","), it.reason, if it.needs_person { "!" } else { "" })
    };
    cluster.notices.iter().map(words).collect()
}

#[test]
fn a_machine_shows_its_role_place_and_step() {
    let labelled = |object, label: &str| with(object, json!({"metadata": {"labels": {label: ""}}}));
    let report =
        json!({"status": {"bootstrap": {"verdict": "Failed", "cause": "DiskFull", "hint": "Grow it."}}});
    let objects = [
        with(worker("a", "BootstrapFailed", "no space"), report),
        worker("b", "Ready", ""),
        labelled(machine_with_node("b"), CONTROL_PLANE_LABEL),
        labelled(worker("c-lb", "Ready", ""), LOAD_BALANCER_LABEL),
    ];
    let machines = &json!(overview(&objects, 130))["clusters"][0]["machines"];
    assert_eq!([0, 1, 2].map(|row| &machines[row]["role"]), ["load-balancer", "control-plane", "worker"]);
    assert_eq!(machines[1]["node"], "Ready");
    assert_eq!(
        machines[2],
        json!({
            "name": "a", "role": "worker", "template": "workers", "created": at(0), "host": "pve1", "vmid": 1001,
            "addresses": ["192.0.2.5"], "step": "BootstrapFailed", "since": at(100), "message": "no space",
            "cause": "DiskFull", "hint": "Grow it.", "paused": false, "needsPerson": true,
        })
    );
}

#[test]
fn the_step_and_its_time_come_from_whatever_is_known() {
    let ready = worker("m", "Ready", "");
    let bare = with(ready.clone(), json!({"status": null}));
    let draining = with(machine_with_node("m"), json!({"metadata": {"deletionTimestamp": at(120)}}));
    let deleted = |reason, observed: i64| {
        let ready = with(condition("Ready", reason, ""), json!({"observedGeneration": observed}));
        let metadata = json!({"deletionTimestamp": at(125), "generation": 3});
        let status = json!({"conditions": [ready], "reasonSince": at(126)});
        vec![with(worker("m", reason, ""), json!({"metadata": metadata, "status": status})), draining.clone()]
    };
    for (case, objects, expected) in [
        ("deleted, which capve has yet to see", deleted("BootstrapFailed", 2), ("Deleting", 120)),
        ("being removed", deleted("Deleting", 3), ("Deleting", 120)),
        ("stuck in its removal", deleted("VMLocked", 3), ("VMLocked", 126)),
        (
            "from release 0.1",
            vec![with(ready.clone(), json!({"status": {"reasonSince": null}}))],
            ("Ready", 0),
        ),
        ("being drained", vec![ready, draining.clone()], ("Deleting", 120)),
        ("new", vec![bare.clone()], ("NotReported", 0)),
        ("being moved", vec![bare, with(cluster(), json!({"spec": {"paused": true}}))], ("Paused", 0)),
    ] {
        let machine = &overview(&objects, 130).clusters[0].machines[0];
        assert_eq!((machine.step.as_str(), machine.since.as_second()), expected, "{case}");
    }
}

#[test]
fn a_person_is_needed_at_once_after_a_time_or_after_repeats() {
    let retried = |count: u32| {
        let failures = json!({"count": count, "at": at(0), "message": "", "hosts": []});
        let record = json!({"version": 1, "owner": "ns/m", "uuid": uuid::Uuid::nil(), "failures": failures});
        with(
            worker("m", "VMCreating", "x"),
            json!({"metadata": {"annotations": {RECORD_ANNOTATION: record.to_string()}}}),
        )
    };
    let saying = |conditions: &[Value]| with(pve_cluster(&[]), json!({"status": {"conditions": conditions}}));
    let refused = ["Ready", "ProxmoxAvailable"].map(|kind| condition(kind, "CredentialsInvalid", "401"));
    let pool = |reason| {
        let status = json!({"conditions": [condition("Ready", reason, "x")]});
        object("PveMachinePool", "p", json!({"spec": {"template": {"source": {}}}, "status": status}))
    };
    let external = json!({"metadata": {"annotations": {crate::capi::MANAGED_BY_ANNOTATION: ""}}});
    for (object, now, expected) in [
        (worker("m", "Ready", ""), 9999, &[][..]),
        (worker("m", "WaitingForBootstrap", "x"), 9999, &["m WaitingForBootstrap"]),
        (worker("m", "VMStopped", "x"), 100, &["m VMStopped!"]),
        (worker("m", "VMLocked", "x"), 399, &["m VMLocked"]),
        (worker("m", "VMLocked", "x"), 400, &["m VMLocked!"]),
        (worker("m", "FromALaterRelease", "x"), 400, &["m FromALaterRelease!"]),
        (retried(2), 9999, &["m VMCreating"]),
        (retried(3), 100, &["m VMCreating!"]),
        (
            with(worker("m", "Ready", ""), json!({"spec": {"onFailure": "Later"}})),
            0,
            &["pvemachine/m Unreadable!"],
        ),
        (saying(&refused), 0, &["pvecluster/c CredentialsInvalid!"]),
        (saying(&[]), 300, &["pvecluster/c NotReported!"]),
        (with(saying(&[]), external), 300, &[]),
        (cluster(), 0, &["cluster/c PveClusterMissing"]),
        (cluster(), 300, &["cluster/c PveClusterMissing!"]),
        (pool("MachinesRefused"), 0, &["pvemachinepool/p MachinesRefused!"]),
        (pool("RollingOut"), 9999, &["pvemachinepool/p RollingOut"]),
        (pool("MachinesFailedBootstrap"), 0, &[]),
    ] {
        assert_eq!(notices(std::slice::from_ref(&object), now), expected, "{object} at {now}");
    }
}

#[test]
fn a_group_that_keeps_failing_needs_a_person_between_its_failures_too() {
    let (next, old) = (worker("next", "VMCreating", ""), worker("old", "Ready", ""));
    let good = with(worker("good", "Ready", ""), json!({"metadata": {"creationTimestamp": at(101)}}));
    let leaving = with(good.clone(), json!({"metadata": {"deletionTimestamp": at(150), "generation": 3}}));
    for (case, counts, machines, now, expected) in [
        ("twice", &[2][..], vec![&next], 200, false),
        ("three times", &[3], vec![&next, &old], 200, true),
        ("in several ways", &[2, 1], vec![&next], 200, true),
        ("an hour ago", &[3], vec![&next], 3700, false),
        ("a later one has come up", &[3], vec![&next, &good], 200, false),
        ("and is being deleted", &[3], vec![&leaving], 200, false),
        ("scaled down", &[3], vec![&old], 200, false),
        ("the template is out of use", &[3], vec![], 200, false),
    ] {
        let mut objects = vec![pve_cluster(&Vec::from_iter(counts.iter().map(|count| failure("w", *count))))];
        objects.extend(machines.into_iter().cloned());
        assert_eq!(
            notices(&objects, now),
            Vec::from_iter(expected.then_some("group/workers KeepsFailing!")),
            "{case}"
        );
    }
}

#[test]
fn alike_notices_are_folded() {
    let objects = [
        worker("w-1", "VMStopped", "VM 1001 on pve1 was stopped"),
        worker("w-2", "VMStopped", "VM 1002 on pve2 is hibernated"),
        worker("w-3", "VMStopped", "VM 1003 on pve3 was stopped"),
    ];
    assert_eq!(notices(&objects, 100), ["w-1,w-3 VMStopped!", "w-2 VMStopped!"]);
}

#[test]
fn objects_are_sorted_into_the_clusters_that_run_on_capve() {
    let unlabelled = |object| with(object, json!({"metadata": {"labels": null}}));
    let objects = [
        object("Cluster", "c", reference("PveCluster", "infra")),
        with(unlabelled(pve_cluster(&[])), json!({"metadata": {"name": "infra"}})),
        unlabelled(worker("m", "Ready", "")),
        machine_with_node("m"),
        with(worker("m", "Ready", ""), json!({"metadata": {"namespace": "other"}})),
        object("Cluster", "elsewhere", reference("AWSCluster", "elsewhere")),
    ];
    let clusters = overview(&objects, 0).clusters;
    let found = clusters
        .iter()
        .map(|it| (&*it.namespace, &*it.name, it.endpoint.as_deref(), it.machines[0].node.is_some()));
    assert_eq!(
        Vec::from_iter(found),
        [("ns", "c", Some("192.0.2.10:6443"), true), ("other", "c", None, false)]
    );
}

#[test]
fn no_text_of_an_object_keeps_a_control_character() {
    let evil = "\x1b]0;x\x07\u{9b}2J\r\n.";
    let named = |object| {
        with(
            object,
            json!({"metadata": {"namespace": evil, "name": evil, "labels": {CLUSTER_NAME_LABEL: evil}}}),
        )
    };
    let failure = json!({
        "machine": evil, "owner": evil, "earlierMachines": [evil], "template": evil, "host": evil, "time": at(0),
        "count": 3, "reason": evil, "cause": evil, "message": evil, "hint": evil, "log": [evil],
    });
    let status = json!({"vm": {"host": evil}, "addresses": [{"type": "InternalIP", "address": evil}], "bootstrap": {"hint": evil}});
    let cluster = json!({"spec": {"controlPlaneEndpoint": {"host": evil}}, "status": {"conditions": [condition("Ready", evil, evil)]}});
    let machine = json!({"metadata": {"annotations": {CLONED_FROM_ANNOTATION: evil}}, "status": status});
    let objects = [
        with(pve_cluster(&[failure]), cluster),
        with(worker(evil, "BootstrapFailed", evil), machine),
        worker(evil, evil, evil),
        with(worker(evil, "Ready", ""), json!({"spec": {"onFailure": evil}})),
    ];
    // Debug shows a control character as an escape that starts with a backslash.
    let shown = format!("{:?}", overview(&objects.map(named), 0));
    assert!(shown.matches("]0;x").count() > 25 && !shown.contains('\\'), "{shown}");
}

#[test]
fn the_timeline_tells_each_change_once() {
    let quiet = pve_cluster(&[]);
    let outage = with(
        quiet.clone(),
        json!({"status": {"conditions": [condition("ProxmoxAvailable", "ProxmoxError", "x")]}}),
    );
    let (listed, ready) = (pve_cluster(&[failure("w-1", 1)]), worker("w-2", "Ready", ""));
    let unreported = with(ready.clone(), json!({"status": null}));
    let mut old = Overview::default();
    for (now, objects, expected) in [
        (
            0,
            vec![quiet.clone(), worker("w-1", "VMCreating", "cloning")],
            &["cluster/c Active", "w-1 VMCreating"][..],
        ),
        (1, vec![quiet.clone(), worker("w-1", "VMCreating", "cloning"), unreported], &[]),
        (
            2,
            vec![outage, worker("w-1", "VMCreating", "starting")],
            &["pvecluster/c ProxmoxError", "w-1 VMCreating"],
        ),
        (
            3,
            vec![quiet, worker("w-1", "BootstrapFailed", "x")],
            &["pvecluster/c Cleared", "w-1 BootstrapFailed"],
        ),
        (4, vec![listed.clone(), ready.clone()], &["w-1 Gone", "w-1 FailureListed", "w-2 Ready"]),
        (5, vec![listed, ready, machine_with_node("w-2")], &["w-2 NodeReady"]),
        (6, vec![], &["w-2 Gone", "cluster/c Gone"]),
    ] {
        let new = overview(&objects, now);
        let entries = entries_between(&old, &new, at(now));
        assert_eq!(
            Vec::from_iter(entries.iter().map(|it| format!("{} {}", it.object, it.step))),
            expected,
            "at {now}"
        );
        old = new;
    }
}
