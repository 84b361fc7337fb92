//! `capve status` as a user runs it: its arguments, its errors, and where its output goes.

use std::{process::Stdio, time::Duration};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, BufReader, Lines},
    time::timeout,
};

use crate::{
    diagnose::assert_says,
    management::{Management, object},
};

/// The cluster `demo/c`, with one machine whose `Ready` has this reason.
async fn cluster(reason: &str) -> Management {
    let ready = json!({
        "type": "Ready", "status": "False", "reason": reason, "message": "the \u{1b}[2Jwords",
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    });
    Management::with([object("PveMachine", "w-1", json!({"source": {}}), json!({"conditions": [ready]}))])
        .await
}

/// Reads up to the first line that has `words`, and gives all that it has read.
pub async fn read_until(lines: &mut Lines<BufReader<impl AsyncRead + Unpin>>, words: &str) -> String {
    let mut read = String::new();
    while !read.contains(words) {
        let line = timeout(Duration::from_secs(60), lines.next_line()).await.ok().and_then(Result::unwrap);
        read += &(line.unwrap_or_else(|| panic!("no {words:?} after {read:?}")) + "\n");
    }
    read
}

#[tokio::test]
async fn clusters_are_chosen_as_kubectl_does() {
    let management = cluster("WaitingForBootstrap").await;
    let shown = "Cluster demo/c: 0 of 1 machines ready";
    for (args, status, words) in [
        (&["-n", "demo"][..], 0, shown),
        (&["cluster.cluster.x-k8s.io/c", "-n", "demo"], 0, shown),
        (&["--context", "demo"], 0, shown),
        (&["-A"], 0, shown),
        (&["c", "-A", "-n", "other"], 0, shown),
        (&[], 0, "No cluster runs on capve in the namespace default."),
        (&["--context", "demo", "-n", "other"], 0, "No cluster runs on capve in the namespace other."),
        (&["d", "-n", "demo"], 2, "no cluster called d runs on capve in the namespace demo"),
        (&["d", "-A", "--watch"], 2, "no cluster called d runs on capve in any namespace"),
        (&["-n", "a?b"], 2, "not a Kubernetes name"),
        (&["--context", "nowhere"], 2, "no usable kubeconfig"),
        (&["--kubeconfig", "/nonexistent"], 2, "no usable kubeconfig"),
    ] {
        assert_says(&management.run(&[&["status"], args].concat()).await, status, words);
    }
    let without = async |args: &[&str]| {
        management.capve(args).env_remove("KUBECONFIG").env("HOME", "/nonexistent").output().await.unwrap()
    };
    assert_says(
        &without(&["status"]).await,
        2,
        "give the management cluster's with --kubeconfig or KUBECONFIG",
    );
    let path = management.kubeconfig.path().to_str().unwrap();
    assert_says(&without(&["status", "-A", "--kubeconfig", path]).await, 0, shown);
}

#[tokio::test]
async fn what_the_management_cluster_refuses_is_said_plainly() {
    let management = cluster("WaitingForBootstrap").await;
    for (refusal, words) in [
        (("/apis/", 404), "capve is not installed here"),
        (("/apis/cluster.x-k8s.io/", 404), "Cluster API 1.11 or later is not installed here"),
        (("/pvemachines", 403), "the management cluster refuses: Forbidden"),
        (("watch=true", 403), "the management cluster refuses: Forbidden"),
    ] {
        management.contents.lock().refusal = Some(refusal);
        assert_says(&management.run(&["status", "-A", "--watch"]).await, 2, words);
    }
}

#[tokio::test]
async fn the_exit_status_tells_whether_a_person_is_needed_even_if_no_one_reads() {
    let management = cluster("VMStopped").await;
    assert_says(
        &management.run(&["status", "-A"]).await,
        1,
        "Needs a person:\n  w-1: VMStopped\n    the  [2Jwords\n",
    );
    let json = management.run(&["status", "-A", "-o", "json"]).await;
    let overview: Value = serde_json::from_slice(&json.stdout).unwrap();
    assert_eq!((json.status.code(), &overview["needsPerson"]), (Some(1), &json!(true)));

    for (args, status) in [(&["status", "-A"][..], 1), (&["status", "-A", "--watch"], 0)] {
        let (_, closed) = std::io::pipe().unwrap();
        let child = management.capve(args).stdout(closed).stderr(Stdio::piped()).spawn().unwrap();
        let output = child.wait_with_output().await.unwrap();
        assert_eq!((output.status.code(), &*output.stderr), (Some(status), &b""[..]));
    }
}

#[tokio::test]
async fn a_watch_outlasts_an_outage_and_ends_with_its_cluster() {
    let management = cluster("VMStopped").await;
    management.contents.lock().refusal = Some(("watch=true", 500));
    let mut watch = management.capve(&["status", "c", "-n", "demo", "--watch", "-o", "json"]);
    let mut watch = watch.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut complaints = BufReader::new(watch.stderr.take().unwrap()).lines();
    read_until(&mut complaints, "trying again").await;

    *management.contents.lock() = Default::default();
    read_until(&mut complaints, "answers again").await;
    let output = watch.wait_with_output().await.unwrap();
    let entries =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().map(Result::unwrap);
    let steps = Value::from_iter(entries.map(|entry| json!([entry["object"], entry["step"]])));
    assert_eq!(
        steps,
        json!([["cluster/c", "Active"], ["w-1", "VMStopped"], ["w-1", "Gone"], ["cluster/c", "Gone"]])
    );
    assert!(output.status.success());
}

#[tokio::test]
async fn a_watch_in_a_terminal_draws_the_screen_again_under_its_timeline() {
    let management = cluster("VMStopped").await;
    management.contents.lock().refusal = Some(("watch=true", 500));
    let capve = format!("stty rows 40 cols 120; '{}' status c -n demo --watch", env!("CARGO_BIN_EXE_capve"));
    let mut terminal =
        management.command("script", &["--quiet", "--return", "--command", &capve, "/dev/null"]);
    terminal.env("TERM", "xterm").env("PATH", std::env::var_os("PATH").unwrap());
    let mut terminal = terminal.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(terminal.stdout.take().unwrap()).lines();

    let first = read_until(&mut lines, "Out of date").await;
    let (timeline, screen) = first.split_once("\n\n").unwrap();
    assert!(timeline.contains("VMStopped (needs a person)") && screen.contains("MACHINE  ROLE"), "{first}");
    // The screen has a blank line, a heading, a blank line, two rows, a blank line and three lines of notice.
    assert!(screen.contains("\x1b[9A") && !first.contains("\x1b[2J"), "{first:?}");

    *management.contents.lock() = Default::default();
    read_until(&mut lines, "No cluster runs on capve").await;
    assert!(terminal.wait().await.unwrap().success());
}
