//! Whose a VM is, and deleting it. The referee fails any test in which a bystander is changed.

use capve::{
    api::{ABANDON_ANNOTATION, PveCluster, PveMachine, RECORD_ANNOTATION},
    capi::{Cluster, IpAddressClaim, Machine},
};
use pve_sim::{Fault, Rule, Script, VmSpec};
use serde_json::{Value, json};

use super::{cluster, cluster_in};
use crate::rig::*;

fn with_address() -> Value {
    json!({"interfaces": [{"bridge": "vmbr0", "addressesFromPools": [from_pool("lan")]}]})
}

#[tokio::test(start_paused = true)]
async fn a_reused_vmid_is_left_alone_although_it_has_the_same_name() {
    let rig = cluster();
    let vm = rig.settled("m", template()).await;
    rig.sim.remove_vm(vm.vmid).unwrap();
    rig.sim.add_vm(VmSpec::vm(vm.vmid, &vm.host, "m", "local-lvm").running()).unwrap();
    let namesake = rig.sim.vm(vm.vmid);

    rig.delete_cluster("c");
    rig.assert_nothing_is_left().await;
    assert_eq!(rig.sim.vm(vm.vmid), namesake);
}

#[tokio::test(start_paused = true)]
async fn clones_and_restores_of_our_vm_outlive_it() {
    let rig = cluster();
    let vm = rig.settled("m", template()).await;
    rig.sim.clone_vm(vm.vmid, 200).unwrap();
    rig.sim.restore_vm(vm.vmid, 201).unwrap();
    // The search by marker meets both.
    rig.kube.patch::<PveMachine>("m", json!({"metadata": {"annotations": {RECORD_ANNOTATION: null}}}));
    rig.restart();
    rig.finish().await;
    assert!(rig.sim.vm(200).is_some() && rig.sim.vm(201).is_some());
}

#[tokio::test(start_paused = true)]
async fn the_loser_of_a_race_for_a_vmid_takes_another() {
    let rig = cluster();
    let (sim, mut has_raced) = (rig.sim.clone(), false);
    rig.sim.inject_with(move |call| {
        if let Some(vmid) = call.param("newid").filter(|_| !has_raced) {
            sim.add_vm(VmSpec::vm(vmid.parse().unwrap(), "pve2", "winner", "local-lvm")).unwrap();
            has_raced = true;
        }
        None
    });
    let vm = rig.settled("m", template()).await;

    let winner = rig.sim.vm_named("winner").unwrap();
    assert_ne!(vm.vmid, winner.vmid);
    assert!(rig.record("m").unwrap().failures.is_none(), "a lost race is no failure");
    rig.finish().await;
    assert_eq!(rig.sim.vm_named("winner"), Some(winner));
}

#[tokio::test(start_paused = true)]
async fn a_vm_removed_by_hand_is_reported_and_its_machine_can_be_deleted() {
    let rig = cluster();
    rig.sim.remove_vm(rig.settled("m", template()).await.vmid).unwrap();
    rig.says(secs(30), "m", "VMNotFound", &["delete the Machine"]).await;
    rig.run_for(mins(30)).await;
    assert_eq!(rig.vms_made("m"), 1);

    rig.delete_cluster("c");
    rig.assert_nothing_is_left().await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_stop_and_a_failing_destroy_keep_the_finalizer_and_the_address() {
    let rig = cluster();
    rig.set_guests(|_| Script { ignores_shutdown: true, ..Script::default() });
    let vm = rig.settled("m", with_address()).await;
    rig.sim.inject(
        Rule::on("DELETE", "/nodes/*/qemu/*"),
        Fault::FailTask("storage 'shared' is not online".into()),
    );

    rig.delete_machine("m");
    rig.run_for(secs(50)).await;
    assert!(rig.vm("m").unwrap().running, "the guest gets a minute");
    rig.says(mins(2), "m", "VMDeleteFailed", &["is not online"]).await;
    rig.run_for(mins(30)).await;
    assert!(!rig.sim.vm(vm.vmid).unwrap().running);
    assert!(rig.kube.exists::<PveMachine>("m") && rig.kube.exists::<IpAddressClaim>("m-net0-0"));

    rig.sim.clear_faults();
    rig.run_until(mins(1), |rig| !rig.kube.exists::<PveMachine>("m")).await;
    assert!(!rig.kube.exists::<IpAddressClaim>("m-net0-0"));
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_vm_under_ha_and_protection_is_deleted_with_its_ha_entry() {
    let rig = cluster();
    let vm = rig.settled("m", template()).await;
    rig.sim.set_ha(vm.vmid, true).unwrap();
    rig.sim.protect_vm(vm.vmid, true).unwrap();
    rig.finish().await;

    let destroy =
        rig.sim.calls().into_iter().find(|call| call.method == "DELETE" && call.vmid() == Some(vm.vmid));
    assert_eq!(destroy.unwrap().param("purge"), Some("1"));
}

#[tokio::test(start_paused = true)]
async fn a_vm_on_a_dead_host_can_be_abandoned_before_its_time_and_keeps_its_address() {
    let rig = cluster();
    let vm = rig
        .settled("m", merged(with_address(), &json!({"hosts": ["pve3"], "timeouts": {"hostDown": "1h"}})))
        .await;
    rig.sim.host_off("pve3").unwrap();
    rig.delete_machine("m");
    let calls = rig.sim.call_count();
    rig.run_for(mins(30)).await;
    assert!(rig.sim.call_count() - calls < 30 * 30, "waiting for a host takes few calls");
    rig.says(secs(1), "m", "HostUnreachable", &[ABANDON_ANNOTATION]).await;

    rig.kube.patch::<PveMachine>("m", json!({"metadata": {"annotations": {ABANDON_ANNOTATION: "true"}}}));
    rig.run_until(mins(1), |rig| !rig.kube.exists::<Machine>("m")).await;
    rig.run_for(mins(1)).await;
    assert!(rig.sim.vm(vm.vmid).is_some() && rig.kube.exists::<IpAddressClaim>("m-net0-0"));
    assert!(rig.has_told("m", "capve orphans"));
}

#[tokio::test(start_paused = true)]
async fn deletion_finishes_when_every_owner_was_forced_away_first() {
    let rig = cluster_in(world(), json!({}));
    rig.settled("m", with_address()).await;
    rig.crash();
    rig.delete_machine("m");
    rig.delete_cluster("c");
    let force = json!({"metadata": {"finalizers": null}});
    rig.kube.patch::<Machine>("m", force.clone());
    rig.kube.patch::<Cluster>("c", force);
    rig.run_for(secs(5)).await;

    rig.start();
    rig.run_until(mins(2), |rig| !rig.kube.exists::<PveCluster>("c")).await;
    rig.assert_nothing_is_left().await;
}

#[tokio::test(start_paused = true)]
async fn a_copy_of_a_machine_under_another_name_never_gets_its_vm() {
    let rig = cluster();
    let vm = rig.settled("m", template()).await;
    let original = rig.kube.json::<PveMachine>("m").unwrap();
    let metadata =
        json!({"annotations": original["metadata"]["annotations"], "finalizers": original.finalizers()});
    rig.kube.create::<PveMachine>("copy", json!({"metadata": metadata, "spec": original["spec"]}));
    rig.says(secs(5), "copy", "RecordInvalid", &["default/m"]).await;

    rig.kube.delete::<PveMachine>("copy");
    rig.settle().await;
    assert_eq!(rig.vm("m"), Some(vm));
}

#[tokio::test(start_paused = true)]
async fn a_namesake_that_took_the_vmid_unseen_is_found_out() {
    let rig = cluster();
    let vm = rig.settled("m", template()).await;
    rig.crash_for(mins(5));
    rig.sim.remove_vm(vm.vmid).unwrap();
    rig.sim.add_vm(VmSpec::vm(vm.vmid, &vm.host, "m", "local-lvm").running()).unwrap();
    rig.says(mins(6), "m", "VMNotFound", &[]).await;
}

#[tokio::test(start_paused = true)]
async fn a_restore_from_before_the_vm_makes_no_second_and_says_how_to_go_on() {
    let rig = cluster();
    let vm = rig.settled("m", template()).await;
    let provider_id = format!("proxmox://{}", vm.uuid().unwrap());
    let backup =
        json!({"metadata": {"annotations": {RECORD_ANNOTATION: null}}, "spec": {"providerID": null}});
    rig.kube.patch::<PveMachine>("m", backup);
    rig.lose_status();
    rig.says(mins(1), "m", "VMOwnershipUnclear", &[&provider_id]).await;

    rig.kube.patch::<PveMachine>("m", json!({"spec": {"providerID": provider_id}}));
    assert_eq!(rig.ready_vm("m").await.incarnation, vm.incarnation);
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_restore_from_an_earlier_attempt_that_is_deleted_at_once_leaves_nothing() {
    let rig = cluster();
    rig.sim.inject(super::clones().nth(1), Fault::FailTask("No space left on device".into()));
    rig.add_machine("c", "m", template());
    rig.run_until(mins(1), |rig| rig.record("m").is_some()).await;
    let old = rig.record("m").unwrap().encode();
    rig.settle().await;

    rig.crash_for(secs(10));
    rig.kube.patch::<PveMachine>("m", json!({"metadata": {"annotations": {RECORD_ANNOTATION: old}}}));
    rig.delete_cluster("c");
    rig.assert_nothing_is_left().await;
}

#[tokio::test(start_paused = true)]
async fn a_stop_that_ha_never_carries_out_is_paced_reported_and_can_be_abandoned() {
    let rig = cluster();
    let vm = rig.settled("m", template()).await;
    rig.sim.set_timings(pve_sim::Timings { ha: mins(600), ..rig.sim.timings() });
    rig.sim.set_ha(vm.vmid, true).unwrap();
    rig.delete_machine("m");
    rig.says(mins(7), "m", "VMDeleteFailed", &["ha-manager", ABANDON_ANNOTATION]).await;
    assert!(rig.sim.calls().iter().filter(|call| call.path.ends_with("/stop")).count() <= 6);
}
