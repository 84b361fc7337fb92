//! What people do to a ready machine's VM is followed or reported within 30 s, with the inventory at its real lag.

use pve_sim::{Timings, VmView, World};
use serde_json::json;

use super::cluster_in;
use crate::rig::*;

async fn ready() -> (Rig, VmView) {
    let rig = cluster_in(World { timings: Timings::realistic(), ..world() }, json!({}));
    let vm = rig.settled("m", json!({"hosts": ["pve2"], "tags": ["team-a"]})).await;
    (rig, vm)
}

#[tokio::test(start_paused = true)]
async fn a_stopped_vm_is_reported_and_not_started() {
    // At each phase of the inventory's two rhythms.
    for phase in (0..60).step_by(3) {
        let (rig, vm) = ready().await;
        rig.run_for(secs(phase)).await;
        rig.sim.stop_vm(vm.vmid).unwrap();
        rig.says(secs(30), "m", "VMStopped", &[&format!("qm start {}", vm.vmid)]).await;
        rig.run_for(secs(phase)).await;
        assert!(!rig.vm("m").unwrap().running);

        rig.sim.start_vm(vm.vmid).unwrap();
        rig.run_until(secs(30), |rig| rig.is_ready("m")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_migrated_renamed_locked_or_put_under_ha_is_followed() {
    let (rig, VmView { vmid, .. }) = ready().await;
    let shows = async |field: &str, value: &str| {
        let shown = |rig: &Rig| json!(rig.machine("m"))["status"]["vm"][field] == value;
        rig.run_until(secs(30), |rig| shown(rig) && rig.has_told("m", value)).await;
        assert!(rig.is_ready("m"));
    };
    rig.sim.migrate_vm(vmid, "pve3").unwrap();
    shows("host", "pve3").await;
    rig.sim.rename_vm(vmid, "precious").unwrap();
    shows("name", "precious").await;
    rig.sim.set_ha(vmid, true).unwrap();
    shows("ha", "started").await;
    rig.sim.lock_vm(vmid, "backup").unwrap();
    shows("lock", "backup").await;

    rig.delete_cluster("c");
    rig.says(secs(30), "m", "VMLocked", &[&format!("qm unlock {vmid}")]).await;
    rig.sim.unlock_vm(vmid).unwrap();
    rig.assert_nothing_is_left().await;
}

#[tokio::test(start_paused = true)]
async fn a_change_of_tags_keeps_those_that_people_added() {
    let (rig, vm) = ready().await;
    rig.sim.set_config(vm.vmid, "tags", &format!("{};mine", vm.get("tags").unwrap())).unwrap();
    rig.kube.patch::<capve::api::PveMachine>("m", json!({"spec": {"tags": ["Team-B"]}}));
    rig.settle().await;

    let tags = rig.vm("m").unwrap().config["tags"].clone();
    assert_eq!(["mine", "team-a", "team-b"].map(|tag| tags.contains(tag)), [true, false, true], "{tags}");
}

#[tokio::test(start_paused = true)]
async fn drift_is_still_seen_after_the_url_has_changed() {
    let (rig, vm) = ready().await;
    let url = k8s_openapi::ByteString("https://other.test".into());
    rig.kube.patch::<k8s_openapi::api::core::v1::Secret>("pve", json!({"data": {"url": url}}));
    rig.run_for(mins(1)).await;
    rig.sim.stop_vm(vm.vmid).unwrap();
    rig.says(secs(30), "m", "VMStopped", &[]).await;
}

#[tokio::test(start_paused = true)]
async fn a_pool_replaces_a_member_whose_vm_was_removed() {
    let (rig, _) = ready().await;
    rig.add_pool("c", "p", 1, template());
    rig.settle().await;
    let old = rig.members("p");
    rig.sim.remove_vm(rig.vm(&old[0]).unwrap().vmid).unwrap();
    rig.settle().await;
    assert_ne!(rig.members("p"), old);
}

#[tokio::test(start_paused = true)]
async fn a_dead_host_is_reported_with_the_way_out() {
    let (rig, vm) = ready().await;
    rig.sim.host_off(&vm.host).unwrap();
    rig.says(secs(30), "m", "HostUnreachable", &[capve::api::ABANDON_ANNOTATION]).await;
    rig.sim.host_on(&vm.host).unwrap();
    rig.finish().await;
}
