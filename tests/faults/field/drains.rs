//! Hosts in maintenance.

use capve::api::PveMachine;
use pve_sim::{Fault, Rule, TOKEN_ID, Timings, Version, World};
use serde_json::json;

use super::{cluster, cluster_in};
use crate::rig::*;

fn migrations() -> Rule {
    Rule::on("POST", "/nodes/*/qemu/*/migrate")
}

/// Has `add` make its machines on pve1, although they may run anywhere.
async fn on_pve1(rig: &Rig, add: impl FnOnce()) {
    let others = json!([{"host": "pve2"}, {"host": " PVE3 "}]);
    rig.kube.patch::<capve::api::PveCluster>("c", json!({"spec": {"maintenance": others}}));
    add();
    rig.settle().await;
    assert!(rig.sim.vms().iter().all(|vm| vm.host == "pve1"));
}

#[tokio::test(start_paused = true)]
async fn vms_with_shared_disks_migrate_one_at_a_time_and_spread_out() {
    for base in [world(), ceph_world(), World { version: Version::V8, ..ceph_world() }] {
        let rig = cluster_in(World { timings: Timings::realistic(), ..base }, json!({}));
        on_pve1(&rig, || {
            ["a", "b"].into_iter().for_each(|name| rig.add_control_plane("c", name, template()))
        })
        .await;
        rig.set_maintenance(Some("pve1"), true);
        rig.run_until(mins(10), |rig| {
            assert!(rig.sim.vms().iter().filter(|vm| vm.get("lock") == Some("migrate")).count() <= 1);
            ["a", "b"].iter().all(|name| rig.is_ready(name) && rig.vm_status(name)["host"] != "pve1")
        })
        .await;
        rig.settle().await;
        let [a, b] = ["a", "b"].map(|name| rig.vm(name).unwrap());
        assert!(a.host != b.host && a.boots == 1 && b.boots == 1, "{a:?} {b:?}");
        let label = "pve.infrastructure.cluster.x-k8s.io/host";
        assert_eq!(rig.kube.json::<PveMachine>("a").unwrap().label(label), Some(a.host.as_str()));
        rig.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_cordon_moves_nothing_and_takes_nothing_new() {
    let rig = cluster();
    let vm = rig.settled("old", json!({"hosts": ["pve1"]})).await;
    rig.set_maintenance(Some("pve1"), false);
    rig.add_machine("c", "new", json!({"hosts": ["pve1"]}));
    rig.says(mins(1), "new", "WaitingForCapacity", &["pve1: cordoned"]).await;
    assert_eq!(rig.vm("old"), Some(vm));

    rig.set_maintenance(None, false);
    rig.sim.set_maintenance("pve1", true).unwrap();
    rig.set_maintenance(Some("pve1"), false);
    rig.run_for(mins(1)).await;
    rig.set_maintenance(None, false);
    rig.says(mins(1), "new", "WaitingForCapacity", &["pve1: in HA maintenance"]).await;
    rig.sim.set_maintenance("pve1", false).unwrap();
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_pools_pinned_members_are_replaced_the_new_one_first() {
    let rig = cluster();
    on_pve1(&rig, || rig.add_pool("c", "p", 2, merged(template(), &json!({"storage": "local-lvm"})))).await;
    let old = rig.members("p");
    assert!(rig.vm_status(&old[0])["pinnedBy"][0].as_str().unwrap().starts_with("scsi0 (local-lvm:"));
    rig.set_maintenance(Some("pve1"), true);
    rig.run_until(mins(20), |rig| {
        assert!(rig.members("p").iter().filter(|member| rig.is_ready(member)).count() >= 2);
        old.iter().all(|member| rig.machine(member).is_none())
    })
    .await;
    rig.settle().await;
    assert!(rig.members("p").iter().all(|member| rig.vm(member).unwrap().host != "pve1"));
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn what_cannot_leave_is_named_and_left_as_it_is() {
    let rig = cluster();
    on_pve1(&rig, || {
        rig.add_machine("c", "csi", template());
        rig.add_pool("c", "p", 1, merged(template(), &json!({"hosts": ["pve1"], "storage": "local-lvm"})));
    })
    .await;
    rig.sim.attach_csi_volume(rig.vm("csi").unwrap().vmid, "scsi1", "local-lvm", 1).unwrap();
    let (member, writes) = (rig.members("p").remove(0), rig.sim.write_count());
    rig.set_maintenance(Some("pve1"), true);
    rig.drains("csi", "CannotLeave", "scsi1 (local-lvm:vm-9999-").await;
    rig.drains(&member, "CannotLeave", "as for a replacement, no host can take the VM. pve1: cordoned").await;
    rig.run_for(mins(30)).await;
    assert_eq!((rig.sim.write_count(), rig.members("p")), (writes, vec![member]));
    assert!(rig.is_ready("csi"));
    rig.set_maintenance(None, false);
    rig.settle().await;
}

#[tokio::test(start_paused = true)]
async fn a_host_without_the_bridge_is_no_target() {
    let rig = cluster();
    on_pve1(&rig, || rig.add_machine("c", "m", json!({"cpu": {"type": "host"}}))).await;
    rig.sim.set_bridges("pve2", &["vmbr1"]).unwrap();
    rig.run_for(mins(2)).await;
    rig.set_maintenance(Some("pve1"), true);
    rig.settle().await;
    rig.run_until(mins(2), |rig| rig.vm_status("m")["host"] == "pve3").await;
    assert_eq!(
        rig.sim.calls().iter().filter(|call| call.is_write() && call.path.ends_with("/migrate")).count(),
        1
    );
}

#[tokio::test(start_paused = true)]
async fn a_failed_read_of_the_processors_gets_no_machine_replaced() {
    let rig = cluster();
    on_pve1(&rig, || rig.add_pool("c", "p", 1, merged(template(), &json!({"cpu": {"type": "host"}})))).await;
    let member = rig.members("p").remove(0);
    let failed = rig.sim.inject(Rule::on("GET", "/nodes/pve1/status").nth(1), Fault::refuse(500, "busy"));
    rig.set_maintenance(Some("pve1"), true);
    rig.run_for(mins(10)).await;
    assert!(rig.sim.hits(failed) > 0 && rig.vm(&member).is_some_and(|vm| vm.host != "pve1"));
}

#[tokio::test(start_paused = true)]
async fn a_seed_that_once_could_not_move_is_tried_again_for_a_drain() {
    let rig = cluster_in(ceph_world(), json!({}));
    let imports = Rule::when(|call| call.param("scsi30").is_some_and(|disk| disk.contains("import-from")));
    let full = rig.sim.inject(imports, Fault::FailTask("No space left on device".into()));
    on_pve1(&rig, || rig.add_machine("c", "m", template())).await;
    rig.set_maintenance(Some("pve1"), true);
    rig.drains("m", "CannotLeave", "No space left on device").await;
    rig.set_maintenance(None, false);
    rig.settle().await;

    rig.sim.remove_fault(full);
    rig.set_maintenance(Some("pve1"), true);
    rig.run_until(mins(10), |rig| rig.vm_status("m")["host"] != "pve1").await;
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_uncordon_calls_a_replacement_off_even_while_proxmox_is_out_of_reach() {
    let rig = cluster();
    on_pve1(&rig, || rig.add_pool("c", "p", 1, merged(template(), &json!({"storage": "local-lvm"})))).await;
    let member = rig.members("p").remove(0);
    let is_outdated = |rig: &Rig| {
        rig.kube.json::<PveMachine>(&member).unwrap()["metadata"]["annotations"]["pve.infrastructure.cluster.x-k8s.io/replacing"].is_string()
    };
    rig.set_maintenance(Some("pve1"), true);
    rig.run_until(mins(1), is_outdated).await;
    rig.intercept(|sent| (sent.side == Side::Proxmox).then_some(Mishap::Unreachable));
    rig.run_for(mins(1)).await;
    rig.set_maintenance(None, false);
    rig.run_until(mins(1), |rig| !is_outdated(rig)).await;
}

#[tokio::test(start_paused = true)]
async fn a_hibernated_vm_is_named_with_the_command_that_resumes_it() {
    let rig = cluster();
    on_pve1(&rig, || rig.add_machine("c", "m", template())).await;
    rig.sim.lock_vm(rig.vm("m").unwrap().vmid, "suspended").unwrap();
    rig.set_maintenance(Some("pve1"), true);
    rig.drains("m", "CannotLeave", "qm start").await;
}

#[tokio::test(start_paused = true)]
async fn a_failed_migration_shows_its_log_and_is_tried_again_elsewhere() {
    let rig = cluster();
    on_pve1(&rig, || rig.add_machine("c", "m", template())).await;
    rig.sim.inject(migrations().nth(1), Fault::FailTask("unable to open the tunnel".into()));
    rig.set_maintenance(Some("pve1"), true);
    rig.drains("m", "MigrationFailed", "unable to open the tunnel").await;
    assert!(rig.is_ready("m"));
    rig.settle().await;
    assert!(rig.events("m").iter().any(|it| it.reason == "MigrationFailed" && it.kind == "Warning"));
    let calls = rig.sim.calls();
    let targets: Vec<_> = calls
        .iter()
        .filter(|call| call.path.ends_with("/migrate"))
        .map(|call| call.param("target"))
        .collect();
    assert_eq!(targets, [Some("pve2"), Some("pve3")]);
}

#[tokio::test(start_paused = true)]
async fn a_migration_whose_answer_is_lost_is_not_sent_again() {
    let rig = cluster();
    on_pve1(&rig, || rig.add_machine("c", "m", template())).await;
    let sent = rig.sim.inject(migrations(), Fault::LoseReply);
    rig.set_maintenance(Some("pve1"), true);
    rig.drains("m", "Migrating", "from pve1").await;
    rig.finish().await;
    assert_eq!(rig.sim.hits(sent), 1);
}

#[tokio::test(start_paused = true)]
async fn a_migration_that_takes_an_hour_is_left_to_finish() {
    let rig = cluster();
    on_pve1(&rig, || rig.add_machine("c", "m", template())).await;
    let gate = pve_sim::Gate::new();
    let sent = rig.sim.inject(migrations(), Fault::HoldTask(gate.clone()));
    rig.set_maintenance(Some("pve1"), true);
    rig.run_for(mins(60)).await;
    gate.release();
    rig.finish().await;
    assert_eq!(rig.sim.hits(sent), 1);
}

#[tokio::test(start_paused = true)]
async fn a_token_that_may_not_migrate_is_given_the_command() {
    let privileges = capve::proxmox::privileges::roles(9, &[]).flat_map(|role| role.privileges).copied();
    let token =
        pve_sim::Token::new(TOKEN_ID, pve_sim::TOKEN_SECRET).grant("/", &privileges.collect::<Vec<_>>());
    let rig = cluster_in(World { tokens: vec![token], ..world() }, json!({}));
    on_pve1(&rig, || rig.add_machine("c", "m", template())).await;
    rig.set_maintenance(Some("pve1"), true);
    rig.drains("m", "MigrationFailed", "lacks VM.Migrate on /vms/").await;
    rig.sim.grant(TOKEN_ID, "/", "VM.Migrate").unwrap();
    rig.settle().await;
    assert_ne!(rig.vm("m").unwrap().host, "pve1");
}

#[tokio::test(start_paused = true)]
async fn a_control_plane_machine_waits_while_another_is_down() {
    let rig = cluster();
    on_pve1(&rig, || rig.add_control_plane("c", "a", template())).await;
    rig.set_maintenance(Some("pve1"), false);
    rig.add_control_plane("c", "b", template());
    let other = rig.ready_vm("b").await;
    rig.sim.stop_vm(other.vmid).unwrap();
    rig.says(mins(1), "b", "VMStopped", &[]).await;
    rig.set_maintenance(Some("pve1"), true);
    rig.drains("a", "CannotLeave", &format!("{}", other.vmid)).await;
    rig.run_for(mins(10)).await;
    assert_eq!(rig.vm("a").unwrap().host, "pve1");
    rig.sim.start_vm(other.vmid).unwrap();
    rig.finish().await;
}
