use super::*;

const RESOURCE: &str = "/cluster/ha/resources/vm:100";

#[tokio::test(start_paused = true)]
async fn a_vm_recovered_without_its_disk_is_in_error_until_it_is_disabled() {
    for version in [Version::V8, Version::V9] {
        let api = Api::slow(version);
        api.sim.add_vm(VmSpec::vm(100, "pve3", "node", "local-lvm").running()).unwrap();
        api.post("/cluster/ha/resources", json!({"sid": "vm:100"})).await.data();
        api.sim.host_off("pve3").unwrap();
        assert_eq!(api.after_ha(100).await, "pve1 error");
        let refusal = api.put(RESOURCE, json!({"state": "stopped"})).await.phrase;
        assert_eq!(refusal, "service 'vm:100' in error state, must be disabled and fixed first");
        api.put(RESOURCE, json!({"state": "disabled"})).await.data();
        assert_eq!(api.after_ha(100).await, "pve1 stopped");
        let rows = api.get("/cluster/ha/status/current").await.data();
        assert_eq!(rows.as_array().unwrap().last().unwrap()["status"], "vm:100 (pve1, disabled)");
    }
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_powers_itself_off_is_started_again_unless_it_is_ignored() {
    for (wanted, runs) in [("started", true), ("ignored", false)] {
        let api = Api::slow(Version::V9);
        api.add_under_ha(100, "pve1", json!({"state": wanted})).await;
        sleep(seconds(60)).await;
        api.sim.stop_vm(100).unwrap();
        sleep(seconds(60)).await;
        assert_eq!(api.sim.vm(100).unwrap().running, runs);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cut_off_host_resets_itself_only_if_it_had_an_ha_vm() {
    let api = Api::slow(Version::V9);
    api.add_under_ha(100, "pve3", json!({})).await;
    api.add_running(101, "pve3");
    api.sim.cut_off("pve3").unwrap();
    assert_eq!(api.after_ha(100).await, "pve1 started");
    assert_eq!((api.sim.vm(101).unwrap().running, api.sim.stray_vms()), (false, vec![]));

    let api = Api::slow(Version::V9);
    api.add_running(100, "pve3");
    api.sim.cut_off("pve3").unwrap();
    api.post("/cluster/ha/resources", json!({"sid": "vm:100"})).await.data();
    assert_eq!(api.after_ha(100).await, "pve1 started");
    api.sim.mend_network();
    assert_eq!(api.sim.stray_vms(), [("pve3".into(), 100)]);
    api.sim.host_off("pve3").unwrap();
    assert_eq!(api.sim.stray_vms(), []);
}

#[tokio::test(start_paused = true)]
async fn of_two_hosts_one_recovers_a_vm_only_with_a_qdevice() {
    for (qdevice, in_the_end, runs) in [(true, "pve1 started", true), (false, "pve2 started", false)] {
        let api = Api::of(World::homelab_of(Version::V8, 2));
        api.sim.set_qdevice(qdevice);
        api.add_under_ha(100, "pve2", json!({})).await;
        api.sim.cut_off("pve2").unwrap();
        assert_eq!(api.after_ha(100).await, in_the_end);
        assert_eq!(api.sim.vm(100).unwrap().running, runs);
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_created_under_ha_runs_only_if_it_was_to_be_started() {
    for (start, in_the_end) in [(0, "pve1 stopped"), (1, "pve1 started")] {
        let api = Api::slow(Version::V9);
        let create = json!({"vmid": 100, "ha-managed": 1, "start": start});
        assert_eq!(api.run("/nodes/pve1/qemu", create).await, "OK");
        assert_eq!(api.after_ha(100).await, in_the_end);
        assert_eq!(api.sim.vm(100).unwrap().running, start == 1);
    }
}
