//! `capve cordon`, `drain` and `uncordon` against a management cluster that only holds objects.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use crate::{
    diagnose::assert_says,
    management::{Management, object},
    status::read_until,
};

fn cluster(namespace: &str, spec: Value) -> Value {
    let mut cluster = object("PveCluster", "c", spec, json!({}));
    cluster["metadata"]["namespace"] = namespace.into();
    cluster
}

/// A machine of `demo/c`, with this reason for `Draining` unless that is empty.
fn machine(name: &str, host: &str, reason: &str) -> Value {
    let draining = json!({
        "type": "Draining", "status": "True", "reason": reason, "message": "the words",
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    });
    let conditions = Vec::from_iter((!reason.is_empty()).then_some(draining));
    let status = json!({"vm": {"id": 1001, "host": host, "state": "running"}, "conditions": conditions});
    object("PveMachine", name, json!({"source": {}}), status)
}

fn lists(management: &Management) -> Value {
    let objects = &management.contents.lock().objects;
    let clusters = objects.iter().filter(|object| object["kind"] == "PveCluster");
    clusters.map(|cluster| cluster["spec"]["maintenance"].clone()).collect()
}

/// `demo/c` has a machine on pve2, `open/c` could place one there, and `other/c` could not.
async fn three_clusters() -> Management {
    Management::with([
        cluster("demo", json!({"hosts": ["pve1"]})),
        cluster("open", json!({})),
        cluster("other", json!({"hosts": ["pve3"]})),
        machine("w-1", "pve2", ""),
    ])
    .await
}

#[tokio::test]
async fn each_command_edits_the_clusters_that_use_the_host_and_says_so() {
    let management = three_clusters().await;
    let (cordoned, drained) = (json!([{"host": "pve2"}]), json!([{"host": "pve2", "drain": true}]));
    for (args, news, list) in [
        (&["cordon", " PVE2 "][..], "is cordoned", &cordoned),
        (&["cordon", "pve2"], "was cordoned already", &cordoned),
        (&["drain", "pve2", "--no-wait"], "is being drained", &drained),
        (&["cordon", "pve2"], "stays cordoned, and its drain is stopped", &cordoned),
        (&["uncordon", "Pve2"], "is uncordoned", &Value::Null),
    ] {
        let output = management.run(args).await;
        assert_says(&output, 0, &format!("demo/c: pve2 {news}\nopen/c: pve2 {news}\n"));
        assert_eq!((lists(&management), &*output.stderr), (json!([list, list, null]), &b""[..]));
    }
    assert_says(&management.run(&["uncordon", "pve2"]).await, 0, "no cluster has cordoned pve2");
}

#[tokio::test]
async fn flags_narrow_the_clusters() {
    for flags in [["-n", "open"], ["--cluster", "Open/c"]] {
        let management = three_clusters().await;
        assert_says(&management.run(&[&["cordon", "pve2"], &flags[..]].concat()).await, 0, "open/c");
        assert_eq!(lists(&management), json!([null, [{"host": "pve2"}], null]));
    }
}

#[tokio::test]
async fn bad_input_edits_nothing() {
    let management = three_clusters().await;
    for (args, words) in [
        (&["cordon", "pve1,pve2"][..], "must be one host's name"),
        (&["uncordon", " "], "must be one host's name"),
        (&["drain", "pve2", "--timeout", "soon"], "--timeout"),
        (&["drain", "pve2", "--cluster", "c,d"], "no cluster called d runs on capve in any namespace"),
        (&["drain", "pve2", "--context", "nowhere"], "no usable kubeconfig"),
    ] {
        assert_says(&management.run(args).await, 2, words);
    }
    assert_eq!(lists(&management), json!([null, null, null]));
}

#[tokio::test]
async fn an_unknown_host_gets_a_warning_with_the_known_ones() {
    let output = three_clusters().await.run(&["drain", "pev2"]).await;
    assert_says(&output, 0, "No machine is left on pev2.");
    assert!(String::from_utf8_lossy(&output.stderr).contains("Known hosts: pve1, pve2, pve3"), "{output:?}");
}

#[tokio::test]
async fn what_another_writer_adds_meanwhile_is_kept() {
    let management = Management::with([cluster("demo", json!({}))]).await;
    management.contents.lock().rival_patch = Some(json!({"spec": {"maintenance": [{"host": "pve3"}]}}));
    assert_says(&management.run(&["cordon", "pve2"]).await, 0, "is cordoned");
    assert_eq!(lists(&management), json!([[{"host": "pve3"}, {"host": "pve2"}]]));
}

#[tokio::test]
async fn a_cluster_that_cannot_be_edited_is_named_and_the_others_are_edited() {
    let management = three_clusters().await;
    management.contents.lock().refusal = Some(("/demo/pveclusters/", 403));
    assert_says(&management.run(&["drain", "pve2"]).await, 2, "demo/c: the management cluster refuses");
    assert_eq!(lists(&management), json!([null, [{"host": "pve2", "drain": true}], null]));

    let management = three_clusters().await;
    management.contents.lock().pruned = Some("maintenance");
    assert_says(&management.run(&["cordon", "pve2"]).await, 2, "upgrade capve there");
}

/// A drain of pve2 that has shown the first of its `machines`.
async fn drain(machines: &[Value]) -> (Management, Child, Lines<BufReader<ChildStdout>>) {
    let management = Management::with([&[cluster("demo", json!({}))], machines].concat()).await;
    let mut drain = management.capve(&["drain", "pve2"]);
    let mut drain = drain.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(drain.stdout.take().unwrap()).lines();
    read_until(&mut lines, "demo/w-1: ").await;
    (management, drain, lines)
}

#[tokio::test]
async fn a_drain_is_followed_past_an_old_reason_until_the_host_is_empty() {
    let (management, mut drain, mut lines) =
        drain(&[machine("w-1", "pve2", "CannotLeave"), machine("w-2", "pve1", "")]).await;
    management.replace(machine("w-1", "pve2", "Migrating"));
    read_until(&mut lines, "demo/w-1: Migrating: the words").await;
    management.replace(machine("w-1", "pve1", ""));
    let rest = read_until(&mut lines, "No machine is left on pve2.").await;
    assert!(rest.contains("demo/w-1: Moved: to pve1\n") && !rest.contains("w-2"), "{rest}");
    assert_eq!(drain.wait().await.unwrap().code(), Some(0));
}

#[tokio::test]
async fn a_drain_that_is_stuck_names_what_is_left() {
    let (management, mut drain, mut lines) = drain(&[machine("w-1", "pve2", "")]).await;
    management.replace(machine("w-1", "pve2", "CannotLeave"));
    let rest = read_until(&mut lines, "The drain goes on.").await;
    assert!(rest.contains("cannot leave it:\n  demo/w-1: CannotLeave: the words\n"), "{rest}");
    assert_eq!(drain.wait().await.unwrap().code(), Some(1));
    assert_says(&management.run(&["status", "-A"]).await, 1, "Hosts in maintenance: pve2 (draining)");
}

#[tokio::test]
async fn a_drain_goes_on_after_a_timeout_or_an_interrupt() {
    let (management, drain, _lines) = drain(&[machine("w-1", "pve2", "Replacing")]).await;
    let interrupt = format!("kill -INT {}", drain.id().unwrap());
    assert!(Command::new("sh").args(["-c", &interrupt]).status().await.unwrap().success());
    let output = drain.wait_with_output().await.unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("The drain goes on."), "{output:?}");
    assert_eq!(output.status.code(), Some(130));

    assert_says(&management.run(&["drain", "pve2", "--timeout", "1s"]).await, 1, "--timeout has passed");
    assert_eq!(lists(&management), json!([[{"host": "pve2", "drain": true}]]));
}
