//! Guests that fail, say nothing or have no cloud-init, and what becomes of their machines.

use capve::{
    api::{PveCluster, PveMachine, report::Verdict},
    capi::Machine,
};
use pve_sim::{Agent, Fault, KUBEADM_ERROR, Outcome, Rule, Script};
use serde_json::json;

use super::cluster;
use crate::rig::*;

fn report(rig: &Rig, machine: &str) -> capve::api::report::Report {
    rig.machine(machine).and_then(|machine| machine.status?.bootstrap).expect("there is a report")
}

#[tokio::test(start_paused = true)]
async fn a_failed_join_is_reported_within_seconds_even_if_a_later_command_hides_it() {
    for outcome in [Outcome::KubeadmFails, Outcome::KubeadmFailureMasked] {
        let rig = cluster();
        rig.set_guests(move |_| Script::new(outcome).delays(secs(30), secs(90)));
        rig.add_machine("c", "m", json!({"onFailure": "Keep"}));
        rig.run_until(mins(1), |rig| rig.vm("m").is_some_and(|vm| vm.running)).await;
        rig.says(secs(123), "m", "BootstrapFailed", &[KUBEADM_ERROR]).await;

        rig.run_for(mins(30)).await;
        let mut events = rig.events("m").into_iter();
        assert!(events.any(|event| event.kind == "Warning" && event.note.contains(KUBEADM_ERROR)));
        assert!(!report(&rig, "m").log.is_empty());
        assert!(rig.seeds().iter().all(|seed| seed.ends_with("-clean.iso")));
    }
}

#[tokio::test(start_paused = true)]
async fn workers_that_keep_failing_are_paced_and_control_planes_are_not() {
    let rig = cluster();
    rig.set_guests(|_| Script::new(Outcome::KubeadmFails));
    rig.add_machine("c", "w", template());
    rig.add_control_plane("c", "cp", template());
    rig.run_for(mins(5)).await;

    let listed = rig.kube.get::<PveCluster>("c").unwrap().status.unwrap().recent_failures;
    let count = |template| listed.iter().find(|it| it.template.as_deref() == Some(template)).unwrap().count;
    assert!(count("workers") <= 6 && count("control-plane") > 20, "{listed:?}");
    assert!(listed.iter().all(|failure| failure.message.contains(KUBEADM_ERROR)));

    rig.set_guests(|_| Script::default());
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_talos_control_plane_machine_that_times_out_says_that_nothing_replaces_it() {
    let rig = cluster();
    rig.set_guests(|_| Script::new(Outcome::Hangs).agent(Agent::Absent));
    rig.add_control_plane("c", "m", json!({"timeouts": {"bootstrap": "2m"}}));
    rig.says(mins(1), "m", "WaitingForBootstrap", &[]).await;
    // The stand-in for Cluster API collects an object whose owner is missing, and replaces only a set's Machines.
    let mut owner = rig.kube.json::<capve::capi::Cluster>("c").unwrap().as_owner();
    owner["kind"] = "TalosControlPlane".into();
    let metadata = json!({"ownerReferences": [owner], "labels": {capve::capi::SET_NAME_LABEL: null}});
    rig.kube.patch::<Machine>("m", json!({"metadata": metadata}));
    rig.says(
        mins(3),
        "m",
        "BootstrapTimedOut",
        &["Talos control plane does not remediate", "delete the Machine"],
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn guests_that_cannot_be_asked_turn_ready_with_their_node_and_say_so() {
    let talos = Script::new(Outcome::NoCloudInit { sentinel: false });
    for script in [talos.clone(), talos.agent(Agent::Absent), Script::default().agent(Agent::Blocked)] {
        let rig = cluster();
        rig.set_guests(move |_| script.clone().delays(secs(30), secs(60)));
        rig.add_machine("c", "m", template());
        rig.run_until(mins(3), |rig| rig.is_ready("m")).await;

        let bootstrapped = rig.condition::<PveMachine>("m", "Bootstrapped").unwrap();
        assert_eq!((&*bootstrapped.reason, report(&rig, "m").verdict), ("NodeJoined", Verdict::Unknown));
        assert!(bootstrapped.message.contains(&report(&rig, "m").message));
        rig.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_guest_with_ignition_is_judged_by_its_sentinel() {
    let rig = cluster();
    rig.set_guests(|_| Script::new(Outcome::NoCloudInit { sentinel: true }));
    rig.settled("m", template()).await;
    assert_eq!(report(&rig, "m").verdict, Verdict::Succeeded);
}

#[tokio::test(start_paused = true)]
async fn agents_that_never_come_hold_up_no_one_and_time_out() {
    let rig = cluster();
    rig.set_guests(|boot| match boot.name.as_str() {
        "late" => Script::default().delays(mins(3), secs(10)),
        "quick" => Script::default(),
        _ => Script::new(Outcome::Hangs).agent(Agent::Absent),
    });
    let spec = json!({"hosts": ["pve1"], "onFailure": "Keep", "timeouts": {"bootstrap": "5m"}});
    for name in ["late", "silent1", "silent2", "silent3", "silent4"] {
        rig.add_machine("c", name, spec.clone());
    }
    rig.run_for(mins(1)).await;
    rig.add_machine("c", "quick", spec);
    rig.run_until(secs(15), |rig| rig.is_ready("quick")).await;

    rig.run_until(mins(3), |rig| rig.is_ready("late")).await;
    assert_eq!(rig.reason("silent1"), "WaitingForBootstrap");
    rig.says(mins(3), "silent1", "BootstrapTimedOut", &["5m", "agent"]).await;
}

#[tokio::test(start_paused = true)]
async fn no_deadline_expires_while_proxmox_is_out_of_sight() {
    let rig = cluster();
    rig.set_guests(|_| Script::default().delays(secs(10), mins(1)));
    rig.add_machine("c", "m", json!({"bootstrapCheck": "Required", "timeouts": {"bootstrap": "2m"}}));
    rig.says(mins(1), "m", "WaitingForBootstrap", &[]).await;
    rig.intercept(|sent| (sent.side == Side::Proxmox).then_some(Mishap::Unreachable));
    rig.run_for(mins(30)).await;
    assert_eq!(rig.reason("m"), "ProxmoxUnreachable");

    rig.stop_intercepting();
    rig.ready_vm("m").await;
    assert!(rig.events("m").iter().all(|event| event.reason != "BootstrapTimedOut"));
}

#[tokio::test(start_paused = true)]
async fn a_machine_with_a_node_is_not_replaced_for_a_time_out() {
    let rig = cluster();
    rig.set_guests(|_| Script::default().agent(Agent::Absent));
    rig.add_machine("c", "m", json!({"bootstrapCheck": "Required", "timeouts": {"bootstrap": "2m"}}));
    rig.says(mins(4), "m", "BootstrapTimedOut", &["it has a Node"]).await;
    rig.run_for(mins(30)).await;
    assert!(!rig.kube.json::<Machine>("m").unwrap().is_deleting());

    // After a move, Cluster API takes a while to find the Node again.
    rig.forget_nodes();
    rig.lose_status();
    rig.run_for(mins(1)).await;
    assert_eq!(rig.kube.json::<Machine>("m").unwrap().annotation(capve::capi::REMEDIATE_ANNOTATION), None);
}

#[tokio::test(start_paused = true)]
async fn a_good_bootstrap_without_a_node_says_what_to_check_at_the_deadline() {
    let rig = cluster();
    // Past the rig, so that no Node follows.
    rig.sim.set_guests(|_| Script::default().guest());
    rig.add_machine("c", "m", json!({"timeouts": {"bootstrap": "2m"}}));
    let provider_id = format!("proxmox://{}", rig.ready_vm("m").await.uuid().unwrap());
    rig.run_for(secs(100)).await;
    assert!(!rig.has_told("m", &provider_id));
    rig.run_until(secs(30), |rig| rig.has_told("m", &provider_id)).await;
}

#[tokio::test(start_paused = true)]
async fn a_flatcar_guest_that_found_no_config_gets_a_hint_about_the_image() {
    let rig = cluster();
    let data = k8s_openapi::ByteString(br#"{"ignition": {"version": "3.4.0"}}"#.into());
    rig.kube.create::<k8s_openapi::api::core::v1::Secret>("m", json!({"data": {"value": data}}));
    rig.set_guests(|_| Script::new(Outcome::Hangs).agent(Agent::Absent));
    rig.add_machine("c", "m", json!({"onFailure": "Keep", "timeouts": {"bootstrap": "2m"}}));
    rig.says(mins(4), "m", "BootstrapTimedOut", &[]).await;
    assert!(json!(report(&rig, "m"))["hint"].text().contains("proxmoxve"), "{:?}", report(&rig, "m"));
}

#[tokio::test(start_paused = true)]
async fn a_seed_whose_secrets_cannot_be_removed_is_named() {
    let upload = Rule::on("POST", "/nodes/*/storage/*/upload");
    let deletion = Rule::on("DELETE", "/nodes/*/storage/*/content/**");
    for rule in [upload, deletion] {
        let rig = cluster();
        rig.set_guests(|_| Script::default().delays(secs(20), secs(20)));
        rig.add_machine("c", "m", template());
        rig.says(mins(1), "m", "WaitingForBootstrap", &[]).await;
        let seed = rig.seeds().remove(0);
        rig.sim.inject(rule, Fault::refuse(500, "Read-only file system"));
        rig.says(mins(2), "m", "Ready", &[&seed, "still holds the bootstrap secrets", "Read-only"]).await;
        rig.run_for(secs(1)).await;
        assert!(
            rig.events("m").iter().any(|event| event.reason == "SeedNotRemoved" && event.kind == "Warning")
        );

        let vmid = rig.vm("m").unwrap().vmid;
        rig.sim.stop_vm(vmid).unwrap();
        rig.says(mins(2), "m", "VMStopped", &[&seed, "still holds the bootstrap secrets"]).await;

        rig.sim.start_vm(vmid).unwrap();
        rig.sim.clear_faults();
        rig.settle().await;
        assert_eq!(rig.message("m"), "");
    }
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_stays_silent_gets_a_hint_long_before_its_deadline() {
    let rig = cluster();
    rig.set_guests(|_| Script::new(Outcome::Hangs).agent(Agent::Absent));
    rig.add_machine("c", "m", image());
    rig.says(mins(1), "m", "WaitingForBootstrap", &["guest agent"]).await;
    assert!(!rig.message("m").contains("DNS"));
    rig.says(mins(5), "m", "WaitingForBootstrap", &["DHCP, DNS or a package mirror"]).await;
}
