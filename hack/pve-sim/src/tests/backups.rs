use super::*;

#[tokio::test(start_paused = true)]
async fn a_stopped_vm_in_a_backup_has_a_qemu_and_no_guest() {
    let api = Api::instant(Version::V9).with_vm();
    api.sim.begin_backup(100).unwrap();
    let status = api.get(&vm("/status/current")).await.data();
    assert_eq!(
        json!([status["status"], status["qmpstatus"], status["lock"]]),
        json!(["running", "prelaunch", "backup"])
    );
    assert_eq!(api.listed(100).await["status"], "prelaunch");
    assert_eq!(api.run(&vm("/status/stop"), json!({})).await, "VM is locked (backup)");
    api.sim.end_backup(100).unwrap();
    let after = api.sim.vm(100).unwrap();
    assert_eq!((after.running, after.boots, after.get("lock")), (false, 0, None));
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_started_in_a_backup_boots_and_runs_on() {
    let api = Api::instant(Version::V8).with_vm();
    api.sim.begin_backup(100).unwrap();
    assert_eq!(api.run(&vm("/status/start"), json!({})).await, "OK");
    api.sim.end_backup(100).unwrap();
    assert_eq!(
        (api.listed(100).await["status"].as_str(), api.sim.vm(100).unwrap().boots),
        (Some("running"), 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_disk_leaves_the_backup_at_once_and_a_vm_by_an_exclusion() {
    let world = World::parse("backup_jobs: {nightly: {all: 1, storage: local, schedule: '02:30'}}").unwrap();
    let api = Api::of(world);
    api.sim
        .add_vm(VmSpec::vm(100, "pve1", "node", "local-lvm").set("sata0", "local-lvm:1").running())
        .unwrap();
    let config = api.sim.vm(100).unwrap().config;
    let with = |key: &str, option: &str| format!("{},{option}", config[key]);
    let change = json!({"sata0": with("sata0", "backup=0"), "scsi0": with("scsi0", "ssd=1")});
    api.put(&vm("/config"), change).await.data();
    assert_eq!(Vec::from_iter(api.sim.vm(100).unwrap().pending.into_keys()), ["scsi0"]);
    let tree = api.get("/cluster/backup/nightly/included_volumes").await.data();
    let disks = &tree["children"][0]["children"];
    assert_eq!([&disks[0]["reason"], &disks[1]["reason"]], ["backup=no", "backup=yes"]);

    api.put("/cluster/backup/nightly", json!({"exclude": "100"})).await.data();
    assert_eq!(api.get("/cluster/backup-info/not-backed-up").await.data()[0]["vmid"], 100);
    api.sim.stop_vm(100).unwrap();
    assert_eq!(api.end_of(api.delete(&vm("")).await).await, "OK");
    assert_eq!(api.sim.backup_jobs()["nightly"].get("exclude"), Some("100"), "only a purge edits jobs");
}
