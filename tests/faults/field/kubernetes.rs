//! The management cluster's API server refuses a request in the middle of a pass.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use capve::{
    api::{PveCluster, PveMachinePool},
    capi::MachinePool,
};
use pve_sim::{Outcome, Script};
use serde_json::json;

use super::{cluster, cluster_in};
use crate::rig::*;

fn forbid(rig: &Rig, path: &'static str) {
    rig.intercept(move |sent| {
        (sent.side == Side::Kubernetes && sent.path.contains(path)).then_some(Mishap::Forbidden)
    });
}

#[tokio::test(start_paused = true)]
async fn a_machine_shows_the_refusal() {
    let rig = cluster();
    forbid(&rig, "/secrets/m");
    rig.add_machine("c", "m", template());
    rig.says(mins(1), "m", "KubernetesError", &["403", "RBAC"]).await;
    rig.stop_intercepting();
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_has_bootstrapped_stays_ready() {
    let rig = cluster();
    rig.settled("m", template()).await;
    forbid(&rig, "/secrets/");
    rig.restart();
    rig.run_until(mins(1), |rig| json!(rig.machine("m"))["status"].to_string().contains("KubernetesError"))
        .await;
    assert!(rig.is_ready("m"));
}

#[tokio::test(start_paused = true)]
async fn nodes_are_still_looked_for_while_the_newest_machine_cannot_be_marked_for_replacement() {
    let rig = cluster();
    rig.set_guests(|_| Script::new(Outcome::KubeadmFails));
    rig.intercept(|sent| {
        (sent.is_write() && sent.path.ends_with("/machines/m")).then_some(Mishap::Forbidden)
    });
    rig.add_machine("c", "m", template());
    rig.says(mins(10), "m", "BootstrapFailed", &[]).await;
    rig.run_for(mins(1)).await;

    let searches = Arc::new(AtomicU32::new(0));
    let counter = searches.clone();
    rig.intercept(move |sent| {
        counter.fetch_add(sent.path.ends_with("/secrets/c-kubeconfig").into(), Relaxed);
        None
    });
    rig.run_until(mins(2), |_| searches.load(Relaxed) > 0).await;
}

#[tokio::test(start_paused = true)]
async fn a_cluster_shows_the_refusal() {
    let rig = cluster_in(world(), json!({"controlPlaneEndpointFromPool": from_pool("vips")}));
    forbid(&rig, "/ipaddressclaims");
    let reason = |rig: &Rig| rig.condition::<PveCluster>("c", "Ready").map(|ready| ready.reason);
    rig.run_until(mins(1), |rig| reason(rig).is_some_and(|reason| reason == "KubernetesError")).await;
    rig.stop_intercepting();
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_pool_shows_the_refusal() {
    let rig = cluster();
    rig.intercept(|sent| {
        (!sent.is_write() && sent.path.ends_with("/pvemachines")).then_some(Mishap::Forbidden)
    });
    rig.add_pool("c", "p", 1, template());
    let reason = |rig: &Rig| rig.condition::<PveMachinePool>("p", "Ready").map(|ready| ready.reason);
    rig.run_until(mins(1), |rig| reason(rig).is_some_and(|reason| reason == "KubernetesError")).await;
    rig.stop_intercepting();
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_is_ready_stays_so() {
    let rig = cluster();
    rig.add_pool("c", "p", 1, template());
    rig.settle().await;
    rig.intercept(|sent| {
        (!sent.is_write() && sent.path.ends_with("/pvemachines")).then_some(Mishap::Forbidden)
    });
    rig.kube.patch::<MachinePool>("p", json!({"spec": {"replicas": 2}}));
    let ready = |rig: &Rig| rig.condition::<PveMachinePool>("p", "Ready").unwrap();
    rig.run_until(mins(1), |rig| ready(rig).message.contains("KubernetesError")).await;
    assert_eq!(ready(&rig).status, "True");
}

#[tokio::test(start_paused = true)]
async fn abandoning_a_vm_is_not_offered_as_the_mend() {
    let rig = cluster();
    rig.settled("m", template()).await;
    forbid(&rig, "/secrets/");
    rig.restart();
    rig.delete_machine("m");
    rig.says(mins(1), "m", "KubernetesError", &["403"]).await;
    assert!(!rig.message("m").contains("abandon"), "{}", rig.message("m"));
}
