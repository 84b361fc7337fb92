//! What becomes of a machine whose guest failed.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use capve_lab::{Lab, Object, scenario};
use pve_sim::{KUBEADM_ERROR, Outcome, Script};
use serde_json::json;

use crate::support::{cluster, vms_ever_created};

const REMEDIATE: &str = "cluster.x-k8s.io/remediate-machine";
const SKIP_REMEDIATION: &str = "cluster.x-k8s.io/skip-remediation";

fn annotated(key: &str) -> impl Fn(&Object) -> bool {
    move |machine| machine["metadata"]["annotations"][key].is_string()
}

#[test]
fn first_control_plane_and_worker_that_fail_once_are_replaced() {
    scenario().run(async |lab| {
        let has_failed = [AtomicBool::new(false), AtomicBool::new(false)];
        lab.pve.guests(move |boot| {
            let role = usize::from(boot.name.contains("workers"));
            let is_retry = has_failed[role].swap(true, Ordering::Relaxed);
            Script::new(if is_retry { Outcome::Success } else { Outcome::KubeadmFails })
        });
        lab.template("c").flavor("vm-template").workers(1).generate().await?.create().await?;

        lab.wait_running(2).await?;
        assert_eq!((vms_ever_created(lab), lab.pve.created_vms().len()), (4, 2));

        let ours = lab.get("PveCluster", "c").await?;
        let failures: Vec<_> = ours.items("/status/recentFailures").iter().cloned().map(Object).collect();
        for role in ["control-plane", "workers"] {
            let failure = failures.iter().find(|failure| failure.text("/machine").contains(role));
            let failure = failure.unwrap_or_else(|| panic!("no failure of {role} in {failures:?}"));
            assert_eq!(failure.text("/reason"), "BootstrapFailed");
            assert!(failure.text("/message").contains(KUBEADM_ERROR), "{failure:?}");
        }
        Ok(())
    });
}

async fn failing_cluster(lab: &Lab) -> Result<()> {
    lab.pve.guests(|_| Script::new(Outcome::KubeadmFails));
    cluster(lab).await
}

async fn add_health_check(lab: &Lab) -> Result<Object> {
    lab.create(&json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "MachineHealthCheck",
        "metadata": { "name": "all" },
        "spec": { "clusterName": "c", "selector": { "matchLabels": { "cluster.x-k8s.io/cluster-name": "c" } } },
    }))
    .await
}

#[test]
fn on_failure_keep_spares_the_machine() {
    scenario().run(async |lab| {
        failing_cluster(lab).await?;
        add_health_check(lab).await?;
        lab.machine("c", "kept").spec("PveMachine", json!({ "onFailure": "Keep" })).create().await?;
        let kept = lab.wait("Machine", "kept", "to be spared", annotated(SKIP_REMEDIATION)).await?;
        assert!(!annotated(REMEDIATE)(&kept));
        assert!(lab.vm_of(&lab.wait_reason("PveMachine", "kept", "BootstrapFailed").await?)?.running);

        lab.patch("PveMachine", "kept", json!({ "spec": { "onFailure": "Replace" } })).await?;
        let condemned = |machine: &Object| machine.condition("HealthCheckSucceeded").status == "False";
        lab.wait("Machine", "kept", "to fail its health check", condemned).await.map(drop)
    });
}

#[test]
fn failed_machine_says_when_no_health_check_covers_it() {
    scenario().run(async |lab| {
        let says_so = |ours: &Object| ours["status"].to_string().contains("no MachineHealthCheck");
        failing_cluster(lab).await?;
        lab.machine("c", "m").create().await?;
        lab.wait("PveMachine", "m", "to say that nothing will replace it", says_so).await?;

        add_health_check(lab).await?;
        // Health checks are looked for once a minute, or when the machine changes.
        lab.patch("PveMachine", "m", json!({ "metadata": { "annotations": { "look": "again" } } })).await?;
        lab.wait("PveMachine", "m", "to drop the note", |ours| !says_so(ours)).await?;
        lab.wait("Machine", "m", "to be marked for replacement", annotated(REMEDIATE)).await.map(drop)
    });
}

#[test]
fn guest_that_hangs_times_out_and_is_marked() {
    scenario().run(async |lab| {
        lab.pve.guests(|_| Script::new(Outcome::Hangs));
        cluster(lab).await?;
        add_health_check(lab).await?;
        lab.machine("c", "m").create().await?;
        lab.wait_reason("PveMachine", "m", "WaitingForBootstrap").await?;

        lab.patch("PveMachine", "m", json!({ "spec": { "timeouts": { "bootstrap": "1s" } } })).await?;
        let ours = lab.wait_reason("PveMachine", "m", "BootstrapTimedOut").await?;
        assert!(ours["status"]["failureReason"].is_null(), "a time-out is no proof of failure");
        lab.wait("Machine", "m", "to be marked for replacement", annotated(REMEDIATE)).await.map(drop)
    });
}
