use super::*;

#[tokio::test]
async fn a_stale_digest_stops_a_write() {
    let api = Api::instant(Version::V9).with_vm();
    let config = api.get(&vm("/config")).await.data();
    assert_eq!((&config["cores"], &config["memory"]), (&json!(2), &json!("2048")));
    let write = json!({"tags": "B,a;b", "digest": config["digest"]});
    api.put(&vm("/config"), write.clone()).await.data();
    assert_eq!(api.sim.vm(100).unwrap().get("tags"), Some("a;b"));
    assert_eq!(api.put(&vm("/config"), write).await.phrase, "checksum mismatch (file change by other user?)");
}

#[tokio::test]
async fn changes_to_a_running_vm_wait_for_its_next_start() {
    let api = Api::instant(Version::V9).with_vm();
    api.sim.start_vm(100).unwrap();
    api.put(&vm("/config"), json!({"cores": 8, "name": "b", "ide2": "none,media=cdrom"})).await.data();
    let active = api.get(&vm("/config?current=1")).await.data();
    assert_eq!((&active["cores"], &active["name"], &active["ide2"]), (&json!(2), &json!("b"), &Value::Null));
    assert_eq!(api.get(&vm("/config")).await.data()["cores"], 8);
    api.sim.reboot_vm(100).unwrap();
    let vm = api.sim.vm(100).unwrap();
    assert_eq!((vm.get("cores"), vm.get("boot"), vm.pending.len()), (Some("8"), Some("order=scsi0;ide2"), 0));
}

#[tokio::test]
async fn resending_a_device_makes_another() {
    let api = Api::instant(Version::V9).with_vm();
    let before = api.sim.vm(100).unwrap();
    api.put(&vm("/config"), json!({"net0": "virtio,bridge=vmbr0", "scsi0": "local-lvm:5"})).await.data();
    let after = api.sim.vm(100).unwrap();
    assert_ne!(after.get("net0"), before.get("net0"));
    assert_eq!(after.get("unused0"), Some("local-lvm:vm-100-disk-0"));
    api.put(&vm("/config"), json!({"delete": "scsi0", "force": 1})).await.data();
    assert_eq!(api.disks_of(100), ["local-lvm:vm-100-disk-0"]);
}

#[tokio::test(start_paused = true)]
async fn background_delay_waits_for_the_task() {
    let api = Api::slow(Version::V8).with_vm();
    assert!(api.post(&vm("/config"), json!({"cores": 1, "background_delay": 5})).await.data().is_null());
    let failed = api
        .post(&vm("/config"), json!({"ide2": "local:iso/no.iso,media=cdrom", "background_delay": 5}))
        .await;
    assert_eq!(failed.phrase, "failed to update VM 100: volume 'local:iso/no.iso' does not exist");
    api.sim.set_timings(Timings { config: seconds(9), ..Timings::instant() });
    assert_eq!(api.run(&vm("/config"), json!({"cores": 3, "background_delay": 5})).await, "OK");
}

#[tokio::test]
async fn some_errors_come_only_from_the_task() {
    let api = Api::instant(Version::V9);
    assert!(api.run(&vm("/status/start"), json!({})).await.starts_with("Configuration file"));
    assert!(api.run(&vm("/status/stop"), json!({})).await.starts_with("unable to find configuration file"));
    let api = api.with_vm();
    let shrink = api.put(&vm("/resize"), json!({"disk": "scsi0", "size": "1G"})).await;
    assert_eq!(api.end_of(shrink).await, "shrinking disks is not supported");
    api.sim.lock_vm(100, "backup").unwrap();
    assert_eq!(api.end_of(api.delete(&vm("")).await).await, "VM is locked (backup)");
    api.sim.protect_vm(100, true).unwrap();
    assert_eq!(api.delete(&vm("")).await.phrase, "can't remove VM 100 - protection mode enabled");
}

#[tokio::test(start_paused = true)]
async fn a_stop_waits_behind_a_shutdown_unless_it_overrules_it() {
    let api = Api::slow(Version::V9).with_vm();
    api.sim.set_guests(|_| Script { ignores_shutdown: true, ..Script::default() }.guest());
    api.sim.start_vm(100).unwrap();
    assert_eq!(
        api.run(&vm("/status/shutdown"), json!({"timeout": 5})).await,
        "VM quit/powerdown failed - got timeout"
    );
    let shutdown = api.post(&vm("/status/shutdown"), json!({})).await;
    assert!(api.run(&vm("/status/stop"), json!({})).await.starts_with("can't lock file"));
    assert_eq!(api.run(&vm("/status/stop"), json!({"overrule-shutdown": 1})).await, "OK");
    assert_eq!(api.end_of(shutdown).await, "received interrupt");
    assert!(!api.sim.vm(100).unwrap().running);
}

#[tokio::test(start_paused = true)]
async fn the_ha_manager_acts_after_its_task_and_needs_a_purge() {
    let api = Api::slow(Version::V9).with_vm();
    api.sim.start_vm(100).unwrap();
    api.post("/cluster/ha/resources", json!({"sid": "vm:100"})).await.data();
    assert_eq!(api.run(&vm("/status/stop"), json!({})).await, "OK");
    assert_eq!(api.get(&vm("/status/current")).await.data()["status"], "running");
    sleep(seconds(11)).await;
    assert!(api.delete(&vm("")).await.phrase.contains("used in HA resources"));
    assert_eq!(api.end_of(api.delete(&vm("?purge=1")).await).await, "OK");
    assert_eq!(api.get("/cluster/ha/resources").await.data(), json!([]));
}

#[tokio::test]
async fn a_mapped_device_serves_one_running_vm() {
    let gpu = PciMapping { id: "gpu".into(), devices: [("pve1".into(), 1)].into(), mdev: false };
    let api = Api::of(World { pci_mappings: vec![gpu], ..World::default() }).with_vm();
    api.sim
        .add_vm(VmSpec::vm(101, "pve1", "user", "local-lvm").set("hostpci0", "mapping=gpu").running())
        .unwrap();
    api.sim.set_config(100, "hostpci0", "mapping=gpu").unwrap();
    assert!(
        api.get("/cluster/mapping/pci").await.data()[0]["map"][0].as_str().unwrap().contains("node=pve1")
    );
    assert_eq!(api.run(&vm("/status/start"), json!({})).await, "could not find a free device for 'hostpci0'");
    api.sim.stop_vm(101).unwrap();
    assert_eq!(api.run(&vm("/status/start"), json!({})).await, "OK");
}
