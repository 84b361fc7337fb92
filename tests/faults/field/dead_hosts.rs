//! Machines that are deleted on a host which is dead, or only looks so.

use capve::{
    api::{ABANDON_ANNOTATION, PveCluster},
    capi::{IpAddress, IpAddressClaim, Machine},
};
use pve_sim::{Version, VmSpec, VmView, World};
use serde_json::{Value, json};

use super::{cluster, cluster_in};
use crate::rig::*;

/// A machine with a static address on pve2, whose replacement may go anywhere.
async fn on_pve2(rig: &Rig) -> VmView {
    rig.kube.patch::<PveCluster>("c", json!({"spec": {"hosts": ["pve2"]}}));
    let spec = json!({"storage": "local-lvm", "interfaces": [{"addressesFromPools": [from_pool("lan")]}]});
    let vm = rig.settled("m", spec).await;
    rig.kube.patch::<PveCluster>("c", json!({"spec": {"hosts": null}}));
    vm
}

fn stranded(rig: &Rig) -> Value {
    rig.kube.json::<PveCluster>("c").unwrap()["status"]["strandedVMs"].clone()
}

async fn strand(rig: &Rig) -> VmView {
    let vm = on_pve2(rig).await;
    rig.sim.host_off("pve2").unwrap();
    rig.kube.delete::<Machine>("m");
    rig.run_until(mins(15), |rig| stranded(rig).is_array() && rig.machine("m").is_none()).await;
    vm
}

#[tokio::test(start_paused = true)]
async fn the_machine_lets_go_after_ten_minutes_and_the_vm_goes_when_the_host_is_back() {
    let rig = cluster();
    let vm = on_pve2(&rig).await;
    rig.sim.host_off("pve2").unwrap();
    rig.run_for(mins(5)).await;
    rig.kube.delete::<Machine>("m");
    rig.run_for(mins(5)).await;
    assert!(rig.message("m").contains("dead for 10m (timeouts.hostDown)"), "{}", rig.message("m"));
    rig.run_for(mins(1)).await;
    assert!(rig.machine("m").is_none());

    rig.ready_vm("m-r1").await;
    assert_eq!(rig.record("m-r1").unwrap().vm.unwrap().addresses()[0].to_string(), "192.0.2.101");
    rig.lose_status();
    rig.run_until(mins(1), |rig| stranded(rig)[0]["addresses"] == json!(["192.0.2.100"])).await;
    assert_eq!((&stranded(&rig)[0]["machine"], &stranded(&rig)[0]["id"]), (&json!("m"), &json!(vm.vmid)));

    rig.sim.host_on("pve2").unwrap();
    rig.settle().await;
    assert!(rig.sim.vm(vm.vmid).is_none() && !rig.kube.exists::<IpAddress>("m-net0-0"));
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn the_vm_is_listed_as_its_machine_goes_and_not_at_the_next_inventory() {
    let rig = cluster();
    let vm = on_pve2(&rig).await;
    rig.sim.host_off("pve2").unwrap();
    rig.run_for(mins(11)).await;
    rig.kube.delete::<Machine>("m");
    rig.run_until(mins(1), |rig| rig.machine("m").is_none()).await;
    rig.run_until(secs(1), |rig| stranded(rig)[0]["id"] == vm.vmid).await;
}

#[tokio::test(start_paused = true)]
async fn a_host_that_comes_back_in_between_starts_the_time_over() {
    let rig = cluster();
    on_pve2(&rig).await;
    rig.sim.host_off("pve2").unwrap();
    rig.run_for(mins(9)).await;
    rig.sim.host_on("pve2").unwrap();
    rig.run_for(mins(1)).await;
    rig.sim.host_off("pve2").unwrap();
    rig.kube.delete::<Machine>("m");
    rig.run_for(mins(9)).await;
    assert!(rig.machine("m").is_some());
}

#[tokio::test(start_paused = true)]
async fn nothing_is_let_go_on_the_word_of_a_host_without_quorum_or_while_the_host_answers() {
    // The QDevice is on pve1's side, so only pve1 has quorum.
    for (urls, words) in [(&["pve2"][..], "no quorum"), (&["pve2", "pve1"], "is only cut off")] {
        let two = World { qdevice: true, timings: world().timings, ..World::homelab_of(Version::V9, 2) };
        let rig = cluster_in(two, json!({}));
        rig.use_urls_of(urls);
        let vm = on_pve2(&rig).await;
        rig.sim.cut_off("pve2").unwrap();
        rig.kube.delete::<Machine>("m");
        rig.run_for(mins(30)).await;
        assert!(rig.message("m").contains(words) && stranded(&rig).is_null(), "{}", rig.message("m"));
        assert_eq!(rig.vm("m"), Some(vm));
        rig.sim.mend_network();
        rig.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_has_taken_the_vmid_meanwhile_is_left_alone() {
    let rig = cluster();
    let vm = strand(&rig).await;
    rig.crash();
    rig.sim.host_on("pve2").unwrap();
    rig.sim.remove_vm(vm.vmid).unwrap();
    rig.sim.add_vm(VmSpec::vm(vm.vmid, "pve2", "m", "local-lvm").running()).unwrap();
    rig.start();
    rig.finish().await;
    assert!(rig.sim.vm(vm.vmid).unwrap().running);
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_abandoned_as_it_is_let_go_keeps_its_address() {
    let rig = cluster();
    let vm = on_pve2(&rig).await;
    rig.kube.patch::<PveCluster>("c", json!({"metadata": {"annotations": {ABANDON_ANNOTATION: "pve2"}}}));
    rig.sim.host_off("pve2").unwrap();
    rig.run_for(mins(11)).await;
    let mut slow = Some(Mishap::Delay(secs(2)));
    rig.intercept(move |sent| slow.take_if(|_| sent.is_write() && sent.path.contains("/ipaddressclaims/")));
    rig.kube.delete::<Machine>("m");
    rig.run_for(mins(2)).await;
    let claim = rig.kube.json::<IpAddressClaim>("m-net0-0").unwrap();
    assert!(claim["metadata"]["annotations"].to_string().contains(&format!("VM {}", vm.vmid)), "{claim}");
    assert!(rig.machine("m").is_none() && stranded(&rig).is_null());
}

#[tokio::test(start_paused = true)]
async fn a_deleted_cluster_waits_for_its_stranded_vm_until_that_is_abandoned() {
    let rig = cluster();
    let vm = strand(&rig).await;
    rig.delete_cluster("c");
    rig.run_for(mins(10)).await;
    assert!(rig.condition::<PveCluster>("c", "Ready").unwrap().message.contains("status.strandedVMs"));

    let abandon = |hosts| {
        rig.kube.patch::<PveCluster>("c", json!({"metadata": {"annotations": {ABANDON_ANNOTATION: hosts}}}))
    };
    abandon("pve3");
    rig.run_for(mins(1)).await;
    assert!(rig.kube.exists::<PveCluster>("c"));
    abandon("pve3, PVE2");
    rig.run_until(mins(1), |rig| !rig.kube.exists::<PveCluster>("c")).await;
    rig.run_for(mins(1)).await;
    let claim = rig.kube.json::<IpAddressClaim>("m-net0-0").unwrap();
    assert!(claim.finalizers().is_empty() && claim.to_string().contains(&vm.vmid.to_string()));
}

#[tokio::test(start_paused = true)]
async fn a_load_balancer_is_not_let_go_since_the_next_would_take_its_address() {
    let balancer = json!({"prefix": 24, "gateway": "192.0.2.1", "machine": {"hosts": ["pve2"]}});
    let rig = cluster_in(world(), json!({"loadBalancer": balancer}));
    rig.ready_vm("c-lb").await;
    rig.sim.host_off("pve2").unwrap();
    rig.kube.delete::<capve::api::PveMachine>("c-lb");
    rig.run_for(mins(30)).await;
    assert!(rig.message("c-lb").contains("the endpoint's address") && stranded(&rig).is_null());
}

#[tokio::test(start_paused = true)]
async fn a_foreground_deletion_frees_no_address_of_a_vm_that_runs() {
    let rig = cluster();
    on_pve2(&rig).await;
    rig.crash_for(mins(1));
    rig.delete_in_foreground("m");
    rig.run_for(secs(50)).await;
    assert!(rig.vm("m").unwrap().running && rig.kube.exists::<IpAddress>("m-net0-0"));
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_local_disk_that_ha_leaves_on_a_dead_host_is_named() {
    let rig = cluster_in(World { ha: Some(Default::default()), ..world() }, json!({}));
    let vm = on_pve2(&rig).await;
    rig.sim.set_ha(vm.vmid, true).unwrap();
    rig.run_for(mins(1)).await;
    rig.sim.host_off("pve2").unwrap();
    let words = format!("If pve2 still has local-lvm:vm-{}-disk-0", vm.vmid);
    rig.run_until(mins(10), |rig| rig.events("m").iter().any(|event| event.note.contains(&words))).await;
}
