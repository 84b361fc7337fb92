//! What is refused, and in which words.

use super::*;

#[track_caller]
fn assert_refused(world: &World, goal: Goal, words: &str) {
    let refusals = world.plan(goal).err().unwrap_or_default();
    assert!(refusals.iter().any(|refusal| refusal.contains(words)), "no {words:?} in {refusals:#?}");
}

#[test]
fn objects_that_cannot_be_adopted_safely() {
    let condition =
        |kind: &str, status: &str| json!({"status": {"conditions": [{"type": kind, "status": status}]}});
    let template = |spec: Value| json!({"spec": {"template": {"spec": spec}}});
    let network = |network: Value| template(json!({"network": network}));
    let deleted = json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}});
    let (claim, old_template) = (format!("{WORKER}-net0-00-inet"), "ProxmoxMachineTemplate");
    for (kind, name, patch, words) in [
        ("Cluster", "demo", json!({"spec": {"topology": {"version": "v1"}}}), "has a ClusterClass"),
        ("Cluster", "demo", json!({"spec": {"paused": true}}), "Cluster demo is paused"),
        ("Cluster", "demo", json!({"spec": {"infrastructureRef": {"name": "x"}}}), "has no ProxmoxCluster"),
        (
            "MachineDeployment",
            "demo-workers",
            condition("RollingOut", "True"),
            "rollout under way (RollingOut)",
        ),
        (
            "KubeadmControlPlane",
            "demo-control-plane",
            json!({"metadata": {"generation": 2}}),
            "has just changed",
        ),
        ("Machine", WORKER, condition("Available", "False"), "is not Available"),
        ("Machine", WORKER, deleted.clone(), "is being deleted"),
        ("Machine", WORKER, json!({"spec": {"providerID": "proxmox://x"}}), "has another providerID"),
        ("ProxmoxCluster", "demo", json!({"spec": {"credentialsRef": {"namespace": "x"}}}), "--credentials"),
        (
            "ProxmoxCluster",
            "demo",
            json!({"spec": {"newIdea": 1}}),
            "would be lost (unknown field `newIdea`)",
        ),
        ("ProxmoxMachine", WORKER, json!({"spec": {"virtualMachineID": null}}), "has no VM yet"),
        ("ProxmoxMachine", WORKER, json!({"spec": {"virtualMachineID": 7}}), "there is no VM 7"),
        ("ProxmoxMachine", WORKER, json!({"spec": {"virtualMachineID": 100}}), "another SMBIOS UUID"),
        (old_template, "demo-workers", template(json!({"disks": {"extra": []}})), "unknown field `extra`"),
        (old_template, "demo-workers", network(json!({"zone": "east"})), "has no zone east"),
        (
            old_template,
            "demo-workers",
            network(json!({"networkDevices": [{}, {"name": "net2"}]})),
            "leave out net1",
        ),
        (old_template, "demo-workers", network(json!({"vrfs": [{"name": "a", "table": 254}]})), "vrfs.table"),
        (old_template, "demo-workers", json!({"metadata": {"name": "x"}}), "which is missing"),
        (
            old_template,
            "demo-workers",
            json!({"metadata": {"ownerReferences": [{"kind": "Cluster", "name": "b"}]}}),
            "b's too",
        ),
        ("IPAddressClaim", &claim, deleted, "is being deleted"),
        (
            "IPAddressClaim",
            &claim,
            json!({"metadata": {"ownerReferences": [{"uid": "x"}]}}),
            "192.0.2.21 without",
        ),
    ] {
        let mut world = World::new();
        world.patch(kind, name, patch);
        assert_refused(&world, Goal::Adopt, words);
    }
}

#[test]
fn vms_that_do_not_match_their_objects_or_are_not_at_rest() {
    let foreign = "capve: uuid=6f1c1a52-6f0e-4a0b-9a43-0d5f4f1b7c11 vmid=2000 machine=ns/m";
    for (patch, words) in [
        (json!({"name": "renamed"}), "qm set 2000 --name demo-workers"),
        (json!({"smbios1": null}), "another SMBIOS UUID"),
        (json!({"description": foreign}), "marked as the VM of ns/m"),
        (json!({"tags": "go-proxmox+cloud-init;k8s"}), "still has CAPMOX's seed"),
        (json!({"ide0": "local:iso/user-data-2000.iso,media=cdrom"}), "still has CAPMOX's seed"),
        (json!({"lock": "backup"}), "is locked (backup)"),
    ] {
        let mut world = World::new();
        world.patch_vm(2000, patch);
        assert_refused(&world, Goal::Adopt, words);
    }
}

#[test]
fn an_object_of_ours_with_a_name_that_is_needed_is_neither_used_nor_removed() {
    let mut world = World::new();
    world.objects.push(json!({"kind": "PveCluster", "metadata": {"name": "demo"}}));
    assert_refused(&world, Goal::Adopt, "needs the name of PveCluster demo");
    assert!(world.plan(Goal::Undo).unwrap().steps.is_empty());
}

#[test]
fn what_cannot_be_undone_or_finished() {
    let adopted = World::new().done(Goal::Adopt);
    for (kind, name, words) in [
        ("ProxmoxMachine", WORKER, "CAPMOX cannot take it"),
        ("ProxmoxMachineTemplate", "demo-workers", "needs a ProxmoxMachineTemplate demo-workers"),
    ] {
        let mut world = adopted.clone();
        world.remove(kind, name);
        assert_refused(&world, Goal::Undo, words);
    }
    let mut world = adopted.clone();
    let old =
        json!({"spec": {"template": {"spec": {"infrastructureRef": {"kind": "ProxmoxMachineTemplate"}}}}});
    world.patch("MachineDeployment", "demo-workers", old);
    world.patch("PveCluster", "demo", json!({"status": null}));
    assert_refused(&world, Goal::Finish, "in Git too");
    assert_refused(&world, Goal::Finish, "no way back");

    let mut world = adopted.clone();
    world.patch("PveMachine", WORKER, json!({"status": {"conditions": null}}));
    assert_refused(&world, Goal::Finish, "capve has not found PveMachine");
    assert!(matches!(world.plan(Goal::Adopt).unwrap().steps[..], [Step { action: Action::Wait(_), .. }]));

    let deleted = json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}});
    let scaling = json!({"status": {"conditions": [{"type": "ScalingUp", "status": "True"}]}});
    for (kind, name, patch, words) in [
        ("ProxmoxMachine", WORKER, deleted.clone(), "no way back"),
        ("ProxmoxCluster", "demo", deleted, "no way back"),
        ("Machine", WORKER, json!({"spec": {"providerID": "proxmox://another"}}), "CAPMOX cannot take it"),
        ("MachineDeployment", "demo-workers", scaling, "rollout under way"),
    ] {
        let mut world = adopted.clone();
        world.patch(kind, name, patch);
        assert_refused(&world, Goal::Undo, words);
    }
    let mut world = adopted;
    world.patch_vm(2000, json!({"lock": "backup"}));
    assert_refused(&world, Goal::Undo, "is locked");
}

#[test]
fn a_pve_machine_that_was_deleted_during_the_pause_is_not_let_loose_on_its_vm() {
    let mut world = World::new();
    while world.find("PveMachine", WORKER).is_none() {
        world.run(Goal::Adopt, 1);
    }
    world.patch("PveMachine", WORKER, json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}));
    assert_refused(&world, Goal::Adopt, "run this with --undo");
    assert_refused(&world, Goal::Finish, "not adopted yet");
}

#[test]
fn a_proxmox_cluster_that_is_another_clusters_is_left_alone() {
    let mut world = World::new().done(Goal::Adopt);
    world.patch(
        "ProxmoxCluster",
        "demo",
        json!({"metadata": {"labels": {"cluster.x-k8s.io/cluster-name": "other"}}}),
    );
    assert!(world.plan(Goal::Finish).unwrap().steps.is_empty());
}

#[test]
fn a_template_from_an_older_dry_run_is_refused_and_a_current_one_is_not() {
    let mut world = World::new();
    let manifests = world.plan(Goal::Adopt).unwrap().manifests;
    world.objects.extend(manifests.into_iter().filter(|manifest| manifest["kind"] == "PveMachineTemplate"));
    assert!(world.plan(Goal::Adopt).is_ok());
    world.patch(
        "ProxmoxMachineTemplate",
        "demo-workers",
        json!({"spec": {"template": {"spec": {"numCores": 9}}}}),
    );
    assert_refused(&world, Goal::Adopt, "is not what ProxmoxMachineTemplate demo-workers translates to");
}

#[test]
fn what_later_machines_would_miss_is_remarked_on() {
    let mut world = World::new();
    world.patch(
        "MachineDeployment",
        "demo-workers",
        json!({"spec": {"template": {"spec": {"failureDomain": "a"}}}}),
    );
    world.patch(
        "ProxmoxMachine",
        ROUTED,
        json!({"metadata": {"annotations": {crate::capi::CLONED_FROM_ANNOTATION: "older"}}}),
    );
    let remarks = world.plan(Goal::Adopt).unwrap().remarks.join("\n");
    assert!(
        remarks.contains("names the failure domain a") && remarks.contains("demo-routed has no VM"),
        "{remarks}"
    );
    assert!(World::new().plan(Goal::Adopt).unwrap().remarks.is_empty());
}

#[test]
fn a_secret_that_is_named_in_the_middle_reaches_the_pve_cluster() {
    let mut world = World::new();
    assert!(!world.run(Goal::Adopt, 10));
    let (mut objects, vms) = world.read();
    assert!(objects.handover().is_some());
    objects.chosen_secret = Some("other".into());
    world.write(&Goal::Adopt.plan(&objects, &vms).unwrap().steps[0].action);
    assert_eq!(world.get("PveCluster", "demo")["spec"]["credentialsRef"]["name"], "other");
}
