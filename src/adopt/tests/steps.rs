//! Adoption, its undoing and its end, interrupted after every step.

use super::*;
use crate::{
    api::{CLAIMS_ANNOTATION, RECORD_ANNOTATION, report::Verdict},
    vm::Record,
};

#[test]
fn after_any_step_it_ends_the_same_when_run_again_and_can_be_undone() {
    let (start, mut world) = (World::new(), World::new());
    let end = start.clone().done(Goal::Adopt);
    for count in 1.. {
        // One world is stopped after every step, and a copy of it goes each way from there.
        let is_done = world.run(Goal::Adopt, 1);
        world.clone().done(Goal::Adopt).assert_same(&end, &format!("run again after {count} steps"));
        world.clone().done(Goal::Undo).assert_same(&start, &format!("undone after {count} steps"));
        if is_done {
            assert!(count > 30);
            break;
        }
    }
}

#[test]
fn an_undo_or_a_finish_that_is_stopped_after_every_step_ends_the_same() {
    let adopted = World::new().done(Goal::Adopt);
    for goal in [Goal::Undo, Goal::Finish] {
        let mut world = adopted.clone();
        while !world.run(goal, 1) {}
        world.assert_same(&adopted.clone().done(goal), "step by step");
    }
    let finished = adopted.done(Goal::Finish);
    assert!(!finished.objects.iter().any(|object| object["kind"].as_str().unwrap().starts_with("Proxmox")));
    assert!(finished.plan(Goal::Undo).unwrap_err()[0].contains("--finish"));
    assert!(finished.plan(Goal::Adopt).unwrap().steps.is_empty());
}

#[test]
fn an_undo_is_turned_round_after_any_step_or_says_that_it_must_go_on() {
    let (mut world, mut turned) = (World::new().done(Goal::Adopt), 0);
    while !world.run(Goal::Undo, 1) {
        match world.plan(Goal::Adopt) {
            Ok(_) => turned += usize::from(world.clone().done(Goal::Adopt).plan(Goal::Finish).is_ok()),
            Err(refusals) => assert!(refusals[0].contains("an undo is under way"), "{refusals:?}"),
        }
    }
    assert!(turned > 10, "{turned}");
}

#[test]
fn a_cluster_whose_own_reference_was_put_back_is_undone_in_full() {
    let mut world = World::new().done(Goal::Adopt);
    world.patch("Cluster", "demo", json!({"spec": {"infrastructureRef": {"kind": "ProxmoxCluster"}}}));
    assert!(world.plan(Goal::Adopt).unwrap_err()[0].contains("in Git too"));
    world.done(Goal::Undo).assert_same(&World::new(), "undone");
}

#[test]
fn the_objects_for_git_are_the_same_throughout_and_may_be_applied_first() {
    let mut world = World::new();
    world.patch(
        "ProxmoxCluster",
        "demo",
        json!({"metadata": {"annotations": {"argocd.argoproj.io/tracking-id": "x"}}}),
    );
    let manifests = world.plan(Goal::Adopt).unwrap().manifests;
    assert!(manifests.len() == 6 && !json!(manifests).to_string().contains("argocd"));
    world.write(&Step::create(manifests[0].clone()).action);
    world.patch("PveCluster", "demo", json!({"spec": {"hosts": ["stale"]}}));
    while !world.run(Goal::Adopt, 5) {
        assert_eq!(world.plan(Goal::Adopt).unwrap().manifests, manifests);
    }
    assert_eq!(world.plan(Goal::Adopt).unwrap().manifests, manifests);
    assert_eq!(Object(world.get("PveCluster", "demo").clone()).owners().len(), 1);
}

#[test]
fn the_record_has_the_vm_its_addresses_and_a_final_verdict() {
    let world = World::new().done(Goal::Adopt);
    let machine = Object(world.get("PveMachine", ROUTED).clone());
    let record = Record::load(&format!("demo/{ROUTED}"), machine.annotation(RECORD_ANNOTATION), None)
        .unwrap()
        .unwrap();
    assert_eq!(record.provider_id(), machine.text("/spec/providerID"));
    assert_eq!(record.boot().unwrap().verdict(), Verdict::Succeeded);
    let attempt = record.vm.unwrap();
    let leases = attempt.leases.iter().map(|lease| format!("{} {}", lease.interface, lease.address));
    assert_eq!(Vec::from_iter(leases), ["0 192.0.2.22/24", "0 2001:db8::22/64", "1 198.51.100.20/24"]);
    assert_eq!(json!(attempt.addresses()), json!(["192.0.2.22", "2001:db8::22"]));
    assert_eq!(attempt.share.group, "demo/demo/demo-routed");
    let claims = ["net0-00", "net0-01", "net1-00"].map(|part| format!("{ROUTED}-{part}-inet")).join(",");
    assert_eq!(machine.annotation(CLAIMS_ANNOTATION), Some(&*claims));
    assert!(
        world.vms[&2000].1["description"].as_str().unwrap().starts_with("A worker of demo\n\nManaged by")
    );
}

#[test]
fn a_secret_that_another_cluster_shares_keeps_an_owner_on_our_side() {
    let mut world = World::new();
    let other =
        json!({"kind": "ProxmoxCluster", "metadata": {"name": "other", "uid": "other"}, "apiVersion": "v"});
    let ours = world.get("Secret", "proxmox")["metadata"]["ownerReferences"][0].clone();
    world.patch(
        "Secret",
        "proxmox",
        json!({"metadata": {"ownerReferences": [Object(other.clone()).as_owner(), ours]}}),
    );
    world.objects.push(other);
    let adopted = world.clone().done(Goal::Adopt);
    let secret = Object(adopted.get("Secret", "proxmox").clone());
    assert_eq!(
        Vec::from_iter(secret.owners().iter().map(|owner| &owner["kind"])),
        ["ProxmoxCluster", "Cluster"]
    );
    assert!(secret.items("/metadata/finalizers").contains(&capmox::SECRET_FINALIZER.into()));
    adopted.done(Goal::Undo).assert_same(&world, "undone");
}

#[test]
fn an_undo_removes_the_old_object_of_a_machine_that_has_gone_since() {
    let mut world = World::new().done(Goal::Adopt);
    world.objects.retain(|it| {
        it["kind"] == "ProxmoxMachine" || !it["metadata"]["name"].as_str().unwrap().starts_with(WORKER)
    });
    assert_eq!(world.done(Goal::Undo).find("ProxmoxMachine", WORKER), None);
}

#[test]
fn a_reference_of_the_older_contract_gets_its_version_too() {
    let mut world = World::new();
    let old = json!({"apiVersion": "infrastructure.cluster.x-k8s.io/v1alpha2", "kind": "ProxmoxMachineTemplate", "name": "demo-control-plane"});
    let talos = json!({"kind": "TalosControlPlane", "spec": {"machineTemplate": null, "infrastructureTemplate": old}});
    world.patch("KubeadmControlPlane", "demo-control-plane", talos);
    world.patch("Cluster", "demo", json!({"spec": {"controlPlaneRef": {"kind": "TalosControlPlane"}}}));
    let adopted = world.clone().done(Goal::Adopt);
    let new = &adopted.get("TalosControlPlane", "demo-control-plane")["spec"]["infrastructureTemplate"];
    assert_eq!(
        [&new["apiVersion"], &new["kind"]],
        ["infrastructure.cluster.x-k8s.io/v1alpha1", "PveMachineTemplate"]
    );
    adopted.done(Goal::Undo).assert_same(&world, "undone");
}
