//! The managed load balancer. The referee sees to it that there are never two, and that each has the endpoint.

use capve::api::{PveCluster, PveMachine};
use pve_sim::{Fault, Outcome, Rule, Script, Timings, World};
use serde_json::json;

use super::{clones, cluster_in};
use crate::rig::*;

fn balanced() -> Rig {
    let machine = merged(template(), &json!({"timeouts": {"bootstrap": "5m"}}));
    let spec = json!({"loadBalancer": {"prefix": 24, "gateway": "192.0.2.1", "machine": machine}});
    let rig = cluster_in(World { timings: Timings::realistic(), ..world() }, spec);
    rig.add_control_plane("c", "cp", template());
    rig
}

fn failures(rig: &Rig) -> Vec<String> {
    let status = rig.kube.get::<PveCluster>("c").unwrap().status.unwrap();
    status.recent_failures.into_iter().rev().map(|failure| failure.reason).collect()
}

#[tokio::test(start_paused = true)]
async fn backends_follow_within_five_seconds() {
    let rig = balanced();
    rig.settle().await;
    rig.add_control_plane("c", "second", template());
    rig.run_until(mins(2), |rig| !rig.has_right_backends("c")).await;
    rig.run_until(secs(5), |rig| rig.has_right_backends("c")).await;

    rig.settle().await;
    rig.delete_machine("cp");
    rig.run_until(secs(5), |rig| rig.backends("c").len() == 1).await;
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn one_that_is_not_made_then_fails_then_hangs_is_made_again_each_time() {
    let rig = balanced();
    rig.sim.inject(clones().nth(1), Fault::FailTask("No space left on device".into()));
    let outcomes = parking_lot::Mutex::new(vec![Outcome::Hangs, Outcome::KubeadmFails]);
    rig.set_guests(move |_| Script::new(outcomes.lock().pop().unwrap_or_default()));
    rig.settle().await;

    assert_eq!(failures(&rig), ["BootstrapFailed", "BootstrapTimedOut"]);
    assert_eq!((rig.vms_made("c-lb"), rig.vms_made("cp")), (4, 1));
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn one_that_disappears_or_stays_stopped_is_replaced_and_one_that_reboots_is_not() {
    let rig = balanced();
    rig.settle().await;
    rig.sim.stop_vm(rig.vm("c-lb").unwrap().vmid).unwrap();
    rig.run_for(mins(1)).await;
    rig.sim.start_vm(rig.vm("c-lb").unwrap().vmid).unwrap();
    rig.settle().await;
    assert_eq!(rig.vms_made("c-lb"), 1);

    rig.sim.remove_vm(rig.vm("c-lb").unwrap().vmid).unwrap();
    rig.settle().await;
    rig.sim.stop_vm(rig.vm("c-lb").unwrap().vmid).unwrap();
    rig.settle().await;
    assert_eq!(failures(&rig), ["VMNotFound", "LoadBalancerNotServing"]);
    assert_eq!(rig.vms_made("c-lb"), 3);
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn neither_an_outage_of_proxmox_nor_a_move_replaces_it() {
    let rig = balanced();
    rig.settle().await;
    rig.intercept(|sent| (sent.side == Side::Proxmox).then_some(Mishap::Unreachable));
    rig.run_for(mins(45)).await;
    assert_eq!(rig.condition::<PveCluster>("c", "LoadBalancerReady").unwrap().status, "True");
    rig.stop_intercepting();

    rig.sim.set_quorum(false);
    rig.run_for(mins(15)).await;
    rig.sim.set_quorum(true);
    rig.sim.inject(Rule::on("*", "/nodes/**"), Fault::refuse(500, "ipcc_send_rec[1] failed"));
    rig.run_for(mins(15)).await;
    rig.sim.clear_faults();

    rig.kube.patch::<PveMachine>("c-lb", json!({"metadata": {"ownerReferences": null}}));
    rig.lose_status();
    assert!(!rig.try_run_until(mins(1), |rig| rig.backends("c").is_empty()).await);
    rig.settle().await;
    assert_eq!((rig.vms_made("c-lb"), failures(&rig)), (1, Vec::new()));
}

async fn cluster_says(rig: &Rig, reason: &str, words: &str) {
    rig.run_until(mins(1), |rig| {
        let condition = rig.condition::<PveCluster>("c", "LoadBalancerReady").unwrap();
        condition.status == "False" && condition.reason == reason && condition.message.contains(words)
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn one_that_serves_but_cannot_be_managed_is_not_ready_and_not_replaced() {
    let forbidden = "Permission check failed (/vms/100, VM.GuestAgent.Unrestricted)";
    let page = |status| Fault::ProxyPage { status, forwarded: false };
    for (refusal, reason, words) in [
        (Fault::refuse(403, forbidden), "PermissionDenied", "Unrestricted"),
        (Fault::refuse(596, "Broken pipe"), "LoadBalancerUnmanageable", "does not run in the guest"),
        (
            Fault::refuse(500, "QEMU guest agent is not running"),
            "LoadBalancerUnmanageable",
            "accepts connections",
        ),
        (page(403), "LoadBalancerUnmanageable", "reverse proxy"),
        (page(502), "LoadBalancerUnmanageable", "reverse proxy"),
    ] {
        let rig = balanced();
        rig.settle().await;
        rig.sim.inject(Rule::on("POST", "/nodes/*/qemu/*/agent/exec"), refusal.clone());
        cluster_says(&rig, reason, words).await;
        rig.run_for(mins(10)).await;
        cluster_says(&rig, reason, words).await;

        rig.sim.clear_faults();
        rig.settle().await;
        assert_eq!((rig.vms_made("c-lb"), failures(&rig)), (1, Vec::new()), "{refusal:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_whose_agent_is_silent_and_whose_port_is_closed_is_replaced() {
    let rig = balanced();
    rig.settle().await;
    let agent = format!("/nodes/*/qemu/{}/agent/**", rig.vm("c-lb").unwrap().vmid);
    rig.sim.inject(Rule::on("*", &agent), Fault::refuse(500, "QEMU guest agent is not running"));
    rig.stop_haproxy("c");
    cluster_says(&rig, "LoadBalancerNotServing", "agent").await;
    rig.settle().await;
    assert_eq!((rig.vms_made("c-lb"), failures(&rig)), (2, vec!["LoadBalancerNotServing".to_owned()]));
}
