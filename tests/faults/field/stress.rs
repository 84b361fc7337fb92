//! Slow hosts, long logs and large fleets.

use capve::api::{PveMachine, RECORD_ANNOTATION};
use pve_sim::{Fault, KUBEADM_ERROR, Outcome, Rule, Script, VmSpec};
use serde_json::json;
use tokio::time::Duration;

use super::{cluster, cluster_in};
use crate::rig::*;

fn slow_down(rig: &Rig, delay: Duration) {
    rig.intercept(move |sent| (sent.side == Side::Proxmox).then_some(Mishap::Delay(delay)));
}

/// So many small machines on one host.
fn add_machines(rig: &Rig, count: usize) -> Vec<String> {
    let names: Vec<_> = (0..count).map(|n| format!("m{n}")).collect();
    let spec = json!({"hosts": ["pve2"], "memory": {"size": "2Gi"}, "clone": "Linked"});
    names.iter().for_each(|name| rig.add_machine("c", name, spec.clone()));
    names
}

#[tokio::test(start_paused = true)]
async fn machines_come_and_go_on_a_host_whose_every_reply_is_slow() {
    for delay in [secs(3), secs(12)] {
        let rig = cluster();
        let names = add_machines(&rig, 16);
        rig.run_until(mins(5), |rig| names.iter().all(|name| rig.is_ready(name))).await;

        slow_down(&rig, delay);
        names.iter().for_each(|name| rig.delete_machine(name));
        rig.add_machine("c", "new", json!({"hosts": ["pve2"], "timeouts": {"create": "1h"}}));
        rig.run_until(delay * 80, |rig| !names.iter().any(|name| rig.is_ready(name))).await;
        rig.run_until(delay * 300, |rig| rig.kube.all_json::<PveMachine>().len() == 1 && rig.is_ready("new"))
            .await;
    }
}

#[tokio::test(start_paused = true)]
async fn machines_that_wait_for_a_dead_host_share_one_inventory() {
    let rig = cluster();
    let names = add_machines(&rig, 20);
    rig.run_until(mins(5), |rig| names.iter().all(|name| rig.is_ready(name))).await;
    rig.sim.host_off("pve2").unwrap();
    names.iter().for_each(|name| rig.delete_machine(name));
    rig.run_for(mins(2)).await;

    let reads = || rig.sim.calls().iter().filter(|call| call.path == "/cluster/resources").count();
    let before = reads();
    rig.run_for(mins(5)).await;
    assert!(reads() - before <= 5 * 6, "{} reads in five minutes", reads() - before);
}

fn output_log() -> Rule {
    Rule::when(|call| call.param("file") == Some("/var/log/cloud-init-output.log"))
}

fn failing_guest() -> Rig {
    let rig = cluster();
    rig.set_guests(|_| Script::new(Outcome::KubeadmFails));
    rig.add_machine("c", "m", json!({"onFailure": "Keep"}));
    rig
}

#[tokio::test(start_paused = true)]
async fn a_log_that_cannot_be_read_in_time_does_not_hold_up_the_verdict() {
    for fault in [Fault::Delay(secs(20)), Fault::LoseReply] {
        let rig = failing_guest();
        rig.sim.inject(output_log(), fault);
        rig.says(mins(2), "m", "BootstrapFailed", &[]).await;
        let report = rig.machine("m").unwrap().status.unwrap().bootstrap.unwrap();
        assert!(
            report.warnings.iter().any(|warning| warning.contains("cloud-init-output.log")),
            "{report:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_log_that_is_lost_once_still_explains_the_verdict() {
    let rig = failing_guest();
    rig.sim.inject(output_log().nth(1), Fault::LoseReply);
    rig.says(mins(2), "m", "BootstrapFailed", &[KUBEADM_ERROR]).await;
}

#[tokio::test(start_paused = true)]
async fn a_log_whose_read_leaves_the_agent_busy_does_not_hold_up_the_verdict() {
    let rig = failing_guest();
    let mut busy_for = 0;
    rig.sim.inject_with(move |call| match call.param("file")? {
        _ if busy_for > 0 => {
            busy_for -= 1;
            Some(Fault::refuse(500, "QEMU guest agent is not running"))
        }
        "/var/log/cloud-init-output.log" => {
            busy_for = 3;
            Some(Fault::LoseReply)
        }
        _ => None,
    });
    rig.says(mins(2), "m", "BootstrapFailed", &[]).await;
}

#[tokio::test(start_paused = true)]
async fn a_lost_record_is_found_among_more_vms_than_one_pass_can_read() {
    for (name, limit) in [("m", secs(30)), ("renamed", mins(10))] {
        let mut world = world();
        world.vms.extend(
            (100..500)
                .map(|vmid| VmSpec::vm(vmid, "pve1", "other", "local-lvm").set("memory", "16").running()),
        );
        world.storages.iter_mut().for_each(|storage| storage.size_gib *= 100);
        let rig = cluster_in(world, json!({}));
        let vm = rig.settled("m", json!({"hosts": ["pve2"]})).await;
        rig.sim.rename_vm(vm.vmid, name).unwrap();
        rig.run_for(mins(1)).await;

        rig.kube.patch::<PveMachine>("m", json!({"metadata": {"annotations": {RECORD_ANNOTATION: null}}}));
        slow_down(&rig, secs(1));
        rig.lose_status();
        rig.run_until(limit, |rig| rig.record("m").is_some_and(|record| record.vm.is_some())).await;
        assert_eq!(rig.ready_vm("m").await.vmid, vm.vmid);
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_fleet_costs_at_most_six_calls_a_minute() {
    let rig = super::cluster();
    for n in 0..20 {
        rig.add_machine("c", &format!("m{n}"), template());
    }
    rig.settle().await;
    rig.run_for(mins(15)).await;
    let before = rig.sim.call_count();
    rig.run_for(mins(30)).await;
    let calls = rig.sim.call_count() - before;
    assert!((30..=6 * 30).contains(&calls), "{calls} calls in 30 minutes");
}
