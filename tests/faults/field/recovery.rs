//! Trouble before the first boot, which clears without anyone's help, and lost state.

use capve::api::{PveMachine, RECORD_ANNOTATION};
use pve_sim::{Fault, Gate, Rule, Timings, World};
use serde_json::json;

use super::{clones, cluster, cluster_in};
use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn clones_are_limited_on_each_host_and_one_that_loses_the_storage_lock_is_made_again() {
    let rig = cluster_in(World { timings: Timings::realistic(), ..world() }, json!({"hosts": ["pve1"]}));
    let error = "cfs-lock 'storage-shared' error: got lock request timeout";
    rig.sim.inject(clones().times(2), Fault::FailTask(error.into()));
    let names: Vec<_> = (0..9).map(|n| format!("m{n}")).collect();
    names.iter().for_each(|name| rig.add_machine("c", name, template()));

    let mut most = 0;
    rig.run_until(mins(10), |rig| {
        let tasks = rig.sim.tasks();
        most = most
            .max(tasks.iter().filter(|task| task.kind == "qmclone" && task.exit_status.is_none()).count());
        names.iter().all(|name| rig.is_ready(name))
    })
    .await;
    assert_eq!(most, 4);
    assert_eq!(names.iter().filter(|name| rig.has_told(name, error)).count(), 2);
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_failed_attempt_is_shown_and_the_next_is_made_elsewhere_after_a_growing_pause() {
    let rig = cluster();
    rig.sim.inject(clones().times(3), Fault::FailTask("No space left on device".into()));
    rig.add_machine("c", "m", template());
    rig.says(mins(2), "m", "VMCreateFailed", &["attempt 3", "No space left on device"]).await;
    rig.finish().await;

    let clones: Vec<_> = rig.sim.calls().into_iter().filter(|call| call.path.ends_with("/clone")).collect();
    let hosts: Vec<_> = clones.iter().map(|call| call.param("target").unwrap_or("pve1")).collect();
    assert!(hosts.len() == 4 && hosts.windows(2).all(|pair| pair[0] != pair[1]), "{hosts:?}");
    for (pair, pause) in clones.windows(2).zip([5, 10, 20]) {
        assert!(pair[1].at - pair[0].at >= secs(pause));
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_that_hangs_is_aborted_at_the_deadline_and_the_vm_made_again() {
    for step in ["qemu/*/clone", "qemu/*/resize", "storage/*/upload"] {
        let rig = cluster();
        let hang =
            rig.sim.inject(Rule::on("*", &format!("/nodes/*/{step}")).nth(1), Fault::HoldTask(Gate::new()));
        rig.add_machine("c", "m", json!({"rootDisk": {"size": "20Gi"}, "timeouts": {"create": "3m"}}));
        rig.says(mins(4), "m", "VMCreateFailed", &["at the deadline", "3m"]).await;
        assert!(rig.elapsed() >= mins(3));

        rig.run_until(mins(3), |rig| rig.is_ready("m")).await;
        assert_eq!((rig.sim.hits(hang), rig.vms_made("m")), (1, 2), "{step}");
        rig.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_room_a_machine_shows_the_sums_and_goes_on_when_there_is() {
    let rig = cluster_in(world(), json!({"hosts": ["pve1"]}));
    rig.settled("big", json!({"memory": {"size": "60Gi"}})).await;
    rig.add_machine("c", "m", json!({"memory": {"size": "8Gi"}}));
    rig.run_for(mins(45)).await;
    rig.says(secs(1), "m", "WaitingForCapacity", &["pve1", "60Gi", "8Gi", "64Gi"]).await;

    rig.delete_machine("big");
    rig.run_until(mins(1), |rig| rig.is_ready("m")).await;
    assert_eq!(rig.vms_made("m"), 1);
}

#[tokio::test(start_paused = true)]
async fn lost_quorum_holds_a_machine_up_only_while_it_lasts() {
    let rig = cluster();
    rig.settled("old", template()).await;
    rig.sim.set_quorum(false);
    rig.add_machine("c", "m", template());
    rig.run_for(mins(45)).await;
    assert!(rig.message("m").contains("quorum"), "{}", rig.message("m"));
    assert!(rig.is_ready("old"));

    rig.sim.set_quorum(true);
    rig.run_until(mins(2), |rig| rig.is_ready("m")).await;
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_template_that_already_matches_the_spec_is_still_seeded_and_started() {
    let rig = cluster();
    let start = Gate::new();
    rig.sim.inject(Rule::on("POST", "/nodes/*/qemu/*/status/start"), Fault::HoldTask(start.clone()));
    rig.add_machine(
        "c",
        "m",
        json!({"cpu": {"cores": 2}, "memory": {"size": "2Gi"}, "rootDisk": {"size": "10Gi"}}),
    );
    start.reached().await;
    rig.run_for(mins(1)).await;
    assert!(rig.sim.seed(rig.vm("m").unwrap().vmid).is_some());
    assert_eq!(rig.machine("m").unwrap().status.unwrap().initialization, None);

    start.release();
    assert!(rig.ready_vm("m").await.running);
}

#[tokio::test(start_paused = true)]
async fn a_clone_that_takes_minutes_across_restarts_gives_one_vm() {
    let rig =
        cluster_in(World { timings: Timings { clone: mins(8), ..world().timings }, ..world() }, json!({}));
    rig.add_machine("c", "m", template());
    for _ in 0..5 {
        rig.run_for(mins(1)).await;
        rig.crash_for(secs(20));
    }
    rig.ready_vm("m").await;
    assert_eq!(rig.vms_made("m"), 1);
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn lost_status_is_rebuilt_without_a_change_in_proxmox() {
    let rig = cluster();
    rig.settled("m", json!({"interfaces": [{"bridge": "vmbr0", "addressesFromPools": [from_pool("lan")]}]}))
        .await;
    let facts = || {
        let status = rig.machine("m").unwrap().status.unwrap();
        (status.vm, status.addresses, status.bootstrap, status.initialization)
    };
    let before = (facts(), rig.sim.write_count());

    rig.lose_status();
    rig.settle().await;
    assert_eq!((facts(), rig.sim.write_count()), before);
}

#[tokio::test(start_paused = true)]
async fn a_machine_whose_record_is_lost_finds_its_vm_by_the_marker() {
    let rig = cluster();
    let vm = rig.settled("m", template()).await;
    rig.sim.rename_vm(vm.vmid, "renamed").unwrap();
    rig.kube.patch::<PveMachine>("m", json!({"metadata": {"annotations": {RECORD_ANNOTATION: null}}}));
    rig.lose_status();

    assert_eq!(rig.ready_vm("m").await.incarnation, vm.incarnation);
    assert_eq!(rig.vm("m").unwrap().boots, 1);
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn machines_that_are_held_up_keep_no_other_from_its_clone() {
    let rig = cluster_in(world(), json!({"hosts": ["pve1"]}));
    let is_stuck = |call: &pve_sim::Call| call.param("name").is_some_and(|name| name.starts_with("stuck"));
    rig.sim.inject(Rule::when(is_stuck), Fault::refuse(403, "Permission check failed (/vms/9000, VM.Clone)"));
    (0..5).for_each(|n| rig.add_machine("c", &format!("stuck{n}"), template()));
    rig.says(mins(1), "stuck4", "PermissionDenied", &[]).await;

    rig.add_machine("c", "m", template());
    rig.run_until(secs(15), |rig| rig.is_ready("m")).await;
}

#[tokio::test(start_paused = true)]
async fn a_host_that_loses_every_upload_is_given_up_at_the_deadline() {
    let rig = cluster_in(world(), json!({"hosts": ["pve1", "pve2"]}));
    rig.sim.inject(Rule::on("POST", "/nodes/pve1/storage/*/upload"), Fault::LoseReply);
    rig.add_machine("c", "m", json!({"timeouts": {"create": "3m"}}));
    assert_eq!((&*rig.ready_vm("m").await.host, rig.vms_made("m")), ("pve2", 2));
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn machines_that_vanish_in_mid_pass_hold_no_room() {
    let rig = cluster_in(world(), json!({"hosts": ["pve1"]}));
    let (kube, mut left) = (rig.kube.clone(), 5);
    rig.intercept(move |sent| {
        if left == 0 || !sent.path.ends_with("/nextid") {
            return None;
        }
        left -= 1;
        let machine = kube.all_json::<PveMachine>().pop()?.id();
        kube.patch::<PveMachine>(&machine, json!({"metadata": {"finalizers": null}}));
        kube.delete::<PveMachine>(&machine);
        Some(Mishap::Delay(secs(1)))
    });
    rig.add_machine("c", "m", template());
    rig.run_until(mins(1), |rig| rig.is_ready("m-r5")).await;
    rig.finish().await;
}
