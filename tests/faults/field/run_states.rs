//! VMs that are powered on while their guests stand still, and hibernated ones.

use bytes::Bytes;
use capve::api::PveMachine;
use pve_sim::{Outcome, Script, TOKEN_ID, TOKEN_SECRET, Timings, VmView, World};
use serde_json::json;

use super::{cluster, cluster_in};
use crate::rig::*;

async fn ready() -> (Rig, VmView) {
    let rig = cluster_in(World { timings: Timings::realistic(), ..world() }, json!({}));
    let vm = rig.settled("m", json!({"storage": "local-lvm"})).await;
    (rig, vm)
}

async fn is_deleted_without_a_wait_for_the_guest(rig: &Rig) {
    rig.delete_machine("m");
    rig.run_until(secs(30), |rig| !rig.kube.exists::<PveMachine>("m")).await;
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_stands_still_is_not_ready_and_can_be_deleted() {
    for (state, reason, words) in [
        ("io-error", "VMHalted", &["I/O error", "local-lvm", "qm resume"][..]),
        ("internal-error", "VMHalted", &["internal-error", "qm stop"]),
        ("guest-panicked", "VMHalted", &["guest-panicked"]),
        ("paused", "VMPaused", &["qm resume"]),
        ("suspended", "VMPaused", &["qm resume"]),
    ] {
        let (rig, vm) = ready().await;
        rig.sim.set_run_state(vm.vmid, state).unwrap();
        rig.says(secs(30), "m", reason, words).await;
        rig.run_for(mins(1)).await;
        let calls = rig.sim.call_count();
        rig.run_for(mins(2)).await;
        assert!(rig.sim.call_count() - calls <= 12, "the inventory alone follows it");
        rig.sim.set_run_state(vm.vmid, "running").unwrap();
        rig.run_until(secs(30), |rig| rig.is_ready("m")).await;

        rig.sim.set_run_state(vm.vmid, state).unwrap();
        is_deleted_without_a_wait_for_the_guest(&rig).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_state_that_passes_does_not_turn_ready() {
    let (rig, vm) = ready().await;
    for (state, lock) in [("finish-migrate", "migrate"), ("paused", "snapshot")] {
        rig.sim.lock_vm(vm.vmid, lock).unwrap();
        rig.sim.set_run_state(vm.vmid, state).unwrap();
        assert!(!rig.try_run_until(mins(1), |rig| !rig.is_ready("m")).await, "{}", rig.message("m"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_stopped_vm_in_a_backup_is_not_taken_to_run() {
    let (rig, vm) = ready().await;
    rig.sim.lock_vm(vm.vmid, "backup").unwrap();
    rig.sim.set_run_state(vm.vmid, "prelaunch").unwrap();
    rig.says(secs(30), "m", "VMStopped", &["backup"]).await;
}

#[tokio::test(start_paused = true)]
async fn an_io_error_during_bootstrap_is_not_blamed_on_the_agent() {
    let rig = cluster();
    rig.set_guests(|_| Script::new(Outcome::Hangs));
    rig.add_machine("c", "m", template());
    rig.says(mins(1), "m", "WaitingForBootstrap", &[]).await;
    rig.sim.set_run_state(rig.vm("m").unwrap().vmid, "io-error").unwrap();
    rig.says(secs(30), "m", "VMHalted", &["I/O error", "shared"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_hibernated_vm_says_so_and_is_deleted_despite_its_lock() {
    let (rig, vm) = ready().await;
    let suspend =
        http::Request::post(format!("/api2/json/nodes/{}/qemu/{}/status/suspend?todisk=1", vm.host, vm.vmid))
            .header("authorization", format!("PVEAPIToken={TOKEN_ID}={TOKEN_SECRET}"));
    // The referee takes whatever a token does for the manager's doing, so the machine is deleted first.
    rig.crash();
    rig.delete_machine("m");
    rig.run_for(secs(5)).await;
    assert!(rig.sim.handle(suspend.body(Bytes::new()).unwrap()).await.status().is_success());
    rig.run_until(mins(1), |rig| rig.vm("m").unwrap().get("lock") == Some("suspended")).await;
    rig.start();
    rig.run_until(secs(30), |rig| !rig.kube.exists::<PveMachine>("m")).await;

    let vm = rig.settled("n", template()).await;
    rig.sim.stop_vm(vm.vmid).unwrap();
    rig.sim.lock_vm(vm.vmid, "suspended").unwrap();
    rig.says(secs(30), "n", "VMStopped", &["hibernated", "qm start"]).await;
}
