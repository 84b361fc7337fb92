//! Changing how a group's failures are handled, while it is failing.

use capve::{
    api::{PveCluster, PveMachine, PveMachinePool, PveMachineTemplate},
    capi::{Machine, SKIP_REMEDIATION_ANNOTATION},
};
use pve_sim::{KUBEADM_ERROR, Outcome, Script};
use serde_json::{Value, json};

use super::cluster;
use crate::rig::*;

/// A cluster with the template that the rig's workers name as theirs.
fn cluster_with_template() -> Rig {
    let rig = cluster();
    rig.kube.create::<PveMachineTemplate>("workers", json!({"spec": {"template": {"spec": template()}}}));
    rig
}

fn edit_template(rig: &Rig, change: Value) {
    rig.kube.patch::<PveMachineTemplate>("workers", json!({"spec": {"template": {"spec": change}}}));
}

fn on_failure(rig: &Rig, machine: &str) -> Value {
    rig.kube.json::<PveMachine>(machine).unwrap()["spec"]["onFailure"].clone()
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_waits_for_its_replacement_is_kept_once_its_template_says_so() {
    let rig = cluster_with_template();
    rig.set_guests(|_| Script::new(Outcome::KubeadmFails));
    rig.add_machine("c", "web", template());
    rig.says(mins(5), "web-r2", "BootstrapFailed", &["after a pause"]).await;

    let listed = rig.kube.get::<PveCluster>("c").unwrap().status.unwrap().recent_failures;
    let report = rig.machine("web-r2").unwrap().status.unwrap().bootstrap.unwrap();
    assert!(report.hint.is_some() && report.log.concat().contains(KUBEADM_ERROR));
    assert_eq!((&listed[0].hint, &listed[0].log), (&report.hint, &report.log));
    assert_eq!(listed[0].earlier_machines, ["web-r1", "web"]);

    edit_template(&rig, json!({"onFailure": "Keep"}));
    rig.says(secs(1), "web-r2", "BootstrapFailed", &["it is kept"]).await;
    rig.run_for(mins(30)).await;
    assert!(rig.kube.json::<Machine>("web-r2").unwrap().annotation(SKIP_REMEDIATION_ANNOTATION).is_some());
    assert!(rig.has_told("web-r2", "onFailure is Keep"));

    rig.set_guests(|_| Script::default());
    edit_template(&rig, json!({"onFailure": null}));
    rig.ready_vm("web-r3").await;
    rig.settle().await;
}

#[tokio::test(start_paused = true)]
async fn a_longer_deadline_in_the_template_saves_a_slow_guest() {
    let rig = cluster_with_template();
    rig.set_guests(|_| Script::default().delays(secs(5), mins(30)));
    rig.add_machine("c", "slow", template());
    rig.run_for(mins(15)).await;
    edit_template(&rig, json!({"timeouts": {"bootstrap": "1h"}}));
    rig.run_until(mins(20), |rig| rig.is_ready("slow")).await;
}

#[tokio::test(start_paused = true)]
async fn a_cache_that_is_behind_takes_no_value_from_a_new_machine() {
    let rig = cluster_with_template();
    rig.settled("old", template()).await;
    rig.set_cache_lag(secs(10));
    rig.add_machine("c", "new", json!({"onFailure": "Keep"}));
    rig.run_for(secs(5)).await;
    edit_template(&rig, json!({"onFailure": "Keep"}));
    assert!(!rig.try_run_until(mins(1), |rig| on_failure(rig, "new") != "Keep").await);
    assert_eq!(on_failure(&rig, "old"), "Keep");
}

#[tokio::test(start_paused = true)]
async fn a_pool_changes_its_members_in_place_and_leaves_a_persons_value() {
    let rig = cluster();
    rig.add_pool("c", "p", 2, merged(template(), &json!({"onFailure": "Replace"})));
    rig.settle().await;
    let members = rig.members("p");
    let values = || members.iter().map(|member| on_failure(&rig, member)).collect::<Vec<_>>();

    rig.kube.patch::<PveMachine>(&members[0], json!({"spec": {"onFailure": "Keep"}}));
    for value in [json!("Replace"), json!("Keep"), Value::Null] {
        rig.kube.patch::<PveMachinePool>("p", json!({"spec": {"template": {"onFailure": value}}}));
        rig.settle().await;
        assert_eq!((rig.members("p"), values()), (members.clone(), vec![json!("Keep"), value]));
    }
}

#[tokio::test(start_paused = true)]
async fn the_time_of_a_step_moves_with_the_reason_and_not_with_the_message() {
    let rig = cluster();
    rig.set_guests(|_| Script::default().delays(secs(30), mins(2)));
    rig.add_machine("c", "m", template());
    let since = || rig.machine("m").unwrap().status.unwrap().reason_since.unwrap().0;
    rig.says(mins(1), "m", "VMCreating", &[]).await;
    let creating = since();
    rig.says(mins(1), "m", "WaitingForBootstrap", &[]).await;
    let (booting, message) = (since(), rig.message("m"));
    rig.run_until(mins(1), |rig| rig.message("m") != message).await;
    assert!(creating < booting);
    assert_eq!((rig.reason("m").as_str(), since()), ("WaitingForBootstrap", booting));
}
