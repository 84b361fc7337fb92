//! Hosts without quorum, and dead ones. Each case holds for a token that may ask for the quorum and for one that may not.

use capve::api::{PveCluster, PveMachine};
use pve_sim::{TOKEN_ID, TOKEN_SECRET, Timings, Token, Version, World};
use serde_json::json;

use super::{cluster, cluster_in};
use crate::rig::*;

/// Without `may_ask` the token has nothing on `/` itself, as one from the first `capve setup` does not.
fn with_token(world: World, may_ask: bool) -> Rig {
    let paths = ["/vms", "/nodes", "/storage", "/sdn"].into_iter().chain(may_ask.then_some("/"));
    let token = paths.fold(Token::new(TOKEN_ID, TOKEN_SECRET), |token, path| token.grant(path, &["*"]));
    cluster_in(World { tokens: vec![token], ..world }, json!({}))
}

fn two_hosts(qdevice: bool) -> World {
    World { qdevice, timings: world().timings, ..World::homelab_of(Version::V9, 2) }
}

/// The writes so far, without the request that only asks for the quorum.
fn write_count(rig: &Rig) -> usize {
    let calls = rig.sim.calls();
    rig.sim.write_count() - calls.iter().filter(|call| call.param("archive") == Some("-")).count()
}

async fn proxmox_is(rig: &Rig, reason: &str, words: &str) {
    rig.run_until(mins(1), |rig| {
        let condition = rig.condition::<PveCluster>("c", "ProxmoxAvailable");
        condition.is_some_and(|it| it.reason == reason && it.message.contains(words))
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn nothing_is_written_to_a_host_that_is_cut_off() {
    for may_ask in [true, false] {
        let rig = with_token(world(), may_ask);
        let vm = rig.settled("m", json!({"hosts": ["pve1"], "storage": "local-lvm"})).await;
        rig.sim.cut_off("pve1").unwrap();
        let writes = write_count(&rig);
        rig.delete_machine("m");
        rig.add_machine("c", "new", template());
        rig.run_for(mins(20)).await;
        for machine in ["m", "new"] {
            assert!(rig.message(machine).contains("no quorum"), "{}", rig.message(machine));
        }
        proxmox_is(&rig, "ProxmoxError", "no quorum").await;
        assert_eq!((write_count(&rig), rig.vm("m")), (writes, Some(vm)));

        rig.sim.mend_network();
        rig.finish().await;
        assert_eq!(rig.vms_made("new"), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_url_with_quorum_is_preferred() {
    for may_ask in [true, false] {
        let rig = with_token(world(), may_ask);
        rig.use_urls_of(&["pve1", "pve2"]);
        rig.settled("old", json!({"hosts": ["pve2"]})).await;
        rig.sim.cut_off("pve1").unwrap();
        proxmox_is(&rig, "Available", "offline: pve1").await;
        rig.add_machine("c", "m", image());
        assert_ne!(rig.ready_vm("m").await.host, "pve1");
        assert!(rig.is_ready("old"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_vmid_that_is_free_in_an_old_view_is_not_let_go() {
    for may_ask in [true, false] {
        // pve1 never hears of the VM that the others make for pve3.
        let rig = with_token(world(), may_ask);
        rig.use_urls_of(&["pve2"]);
        rig.sim.cut_off("pve1").unwrap();
        let vm = rig.settled("m", merged(image(), &json!({"hosts": ["pve3"]}))).await;
        let record = rig.record("m").unwrap().encode().replace(r#""host":"pve3""#, r#""host":"pve1""#);
        rig.crash_for(secs(1));
        let annotations = json!({capve::api::RECORD_ANNOTATION: record});
        rig.kube.patch::<PveMachine>("m", json!({"metadata": {"annotations": annotations}}));
        rig.use_urls_of(&["pve1"]);
        rig.delete_machine("m");
        rig.run_for(mins(5)).await;
        assert!(rig.message("m").contains("no quorum") && rig.sim.vm(vm.vmid).is_some());

        rig.sim.mend_network();
        rig.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn with_a_qdevice_one_host_of_two_goes_on() {
    for may_ask in [true, false] {
        let rig = with_token(two_hosts(true), may_ask);
        rig.sim.host_off("pve2").unwrap();
        rig.settled("m", template()).await;
        proxmox_is(&rig, "Available", "offline: pve2").await;
        rig.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn one_host_of_three_goes_on_once_it_expects_one_vote() {
    for may_ask in [true, false] {
        let rig = with_token(world(), may_ask);
        rig.sim.host_off("pve2").unwrap();
        rig.sim.host_off("pve3").unwrap();
        proxmox_is(&rig, "ProxmoxError", "no quorum").await;
        rig.sim.expect_votes(1);
        rig.add_machine("c", "m", template());
        let vm = rig.ready_vm("m").await;
        proxmox_is(&rig, "Available", "offline: pve2, pve3").await;
        rig.delete_machine("m");
        rig.run_until(mins(2), |rig| rig.sim.vm(vm.vmid).is_none() && rig.seeds().is_empty()).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_stopped_in_the_view_of_a_host_without_quorum_is_not_believed() {
    let rig = cluster();
    let vm = rig.settled("m", json!({"hosts": ["pve1"]})).await;
    rig.sim.cut_off("pve1").unwrap();
    proxmox_is(&rig, "ProxmoxError", "no quorum").await;
    rig.sim.stop_vm(vm.vmid).unwrap();
    assert!(!rig.try_run_until(mins(5), |rig| !rig.is_ready("m")).await);

    rig.sim.mend_network();
    rig.says(mins(1), "m", "VMStopped", &[]).await;
}

#[tokio::test(start_paused = true)]
async fn without_a_qdevice_one_host_of_two_keeps_its_vms_whole() {
    for (may_ask, is_running) in [(true, true), (false, true), (false, false)] {
        let rig = with_token(two_hosts(false), may_ask);
        let vmid = rig.settled("m", json!({"hosts": ["pve1"], "storage": "local-lvm"})).await.vmid;
        if !is_running {
            rig.sim.stop_vm(vmid).unwrap();
        }
        let vm = rig.vm("m").unwrap();
        let volumes = rig.sim.volumes().len();
        rig.sim.host_off("pve2").unwrap();
        rig.run_for(secs(30)).await;
        rig.delete_machine("m");
        rig.run_for(mins(10)).await;
        assert!(rig.message("m").contains("no quorum"), "{}", rig.message("m"));
        assert_eq!((rig.vm("m"), rig.sim.volumes().len()), (Some(vm), volumes));
        if may_ask {
            proxmox_is(&rig, "ProxmoxError", "no quorum").await;
        }

        rig.sim.host_on("pve2").unwrap();
        rig.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn quorum_that_is_lost_as_a_call_arrives_costs_no_vm() {
    for step in ["config", "move_disk", "resize", "start"] {
        let rig = cluster();
        let (world, mut has_struck) = (rig.clone(), false);
        rig.sim.inject_with(move |call| {
            if call.is_write() && call.path.ends_with(step) && !std::mem::replace(&mut has_struck, true) {
                world.sim.set_quorum(false);
                world.mend_after(mins(2), |rig| rig.sim.set_quorum(true));
            }
            None
        });
        let spec = json!({"hosts": ["pve2"], "storage": "local-lvm", "rootDisk": {"size": "30Gi"}});
        rig.add_machine("c", "m", spec);
        rig.says(mins(1), "m", "ProxmoxError", &["quorum"]).await;
        rig.finish().await;
        assert_eq!(rig.vms_made("m"), 1, "{step}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_clone_is_aimed_at_a_host_that_has_just_died() {
    let rig = cluster_in(world(), json!({"hosts": ["pve2", "pve3"]}));
    let (sim, mut has_struck) = (rig.sim.clone(), false);
    rig.sim.inject_with(move |call| {
        if call.path.ends_with("/nextid") && !std::mem::replace(&mut has_struck, true) {
            sim.host_off("pve2").unwrap();
        }
        None
    });
    rig.add_machine("c", "m", template());
    rig.says(mins(1), "m", "VMCreateFailed", &["host pve2 does not answer"]).await;
    assert_eq!((&*rig.ready_vm("m").await.host, rig.vms_made("m")), ("pve3", 1));
}

#[tokio::test(start_paused = true)]
async fn clones_are_limited_on_the_host_that_runs_them() {
    let rig = cluster_in(World { timings: Timings::realistic(), ..world() }, json!({}));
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
    assert_eq!(names.iter().filter(|name| rig.vm(name).unwrap().host == "pve3").count(), 3);
}
