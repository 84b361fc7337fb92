use super::*;

#[tokio::test(start_paused = true)]
async fn a_clone_is_first_nothing_then_an_anonymous_stub() {
    let api = Api::slow(Version::V9);
    api.sim.protect_vm(9000, true).unwrap();
    let started = api.post(CLONE, json!({"newid": 100, "name": "a", "target": "pve2", "full": 1})).await;
    assert_eq!(api.get("/cluster/nextid?vmid=100").await.data(), "100");
    sleep(seconds(1)).await;
    let stub = api.get(&vm("/config")).await.data();
    assert_eq!((&stub["lock"], &stub["name"], &stub["tags"]), (&json!("clone"), &Value::Null, &Value::Null));
    assert_eq!(
        api.listed(100).await,
        json!({"id": "qemu/100", "type": "qemu", "vmid": 100, "node": "pve1", "lock": "clone", "status": "unknown"})
    );
    assert_eq!(api.get("/nodes/pve1/tasks?source=active").await.data()[0]["status"], "RUNNING");
    let edit = api.put("/nodes/pve1/qemu/9000/config", json!({"cores": 1})).await;
    assert_eq!(edit.phrase, "can't lock file '/var/lock/qemu-server/lock-9000.conf' - got timeout");

    assert_eq!(api.end_of(started).await, "OK");
    let (clone, template) = (api.sim.vm(100).unwrap(), api.sim.vm(9000).unwrap());
    assert_eq!((&*clone.host, clone.template, clone.get("lock")), ("pve2", false, None));
    assert_eq!((clone.get("tags"), clone.get("protection")), (Some("k8s;v1.34"), Some("1")));
    for key in ["smbios1", "vmgenid", "net0", "scsi0", "ide2"] {
        assert_ne!(clone.config[key], template.config[key], "{key}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_inventory_lags_and_shows_a_reused_ids_predecessor() {
    let api = Api::slow(Version::V9).with_vm();
    assert_eq!(api.listed(100).await["status"], "unknown");
    sleep(seconds(10)).await;
    api.sim.remove_vm(100).unwrap();
    assert!(api.listed(100).await.is_null());
    api.sim.add_vm(VmSpec::vm(100, "pve2", "successor", "local-lvm").running()).unwrap();
    let row = api.listed(100).await;
    assert_eq!([&row["node"], &row["name"], &row["status"]], ["pve2", "node-1", "stopped"]);
    sleep(seconds(10)).await;
    assert_eq!(api.listed(100).await["name"], "successor");

    api.sim.host_off("pve2").unwrap();
    sleep(seconds(60)).await;
    assert_eq!(api.listed(100).await["status"], "running");
    sleep(seconds(300)).await;
    assert_eq!(api.listed(100).await["status"], "unknown");
}

#[tokio::test(start_paused = true)]
async fn the_loser_of_a_race_for_an_id_leaves_the_winner_alone() {
    let api = Api::slow(Version::V9);
    let clone = |name| api.run(CLONE, json!({"newid": 100, "name": name, "full": 1}));
    let (first, second) = tokio::join!(clone("winner"), clone("loser"));
    assert_eq!(
        [first, second],
        ["OK", "can't lock file '/var/lock/qemu-server/lock-100.conf' - got timeout"]
    );
    assert_eq!(api.sim.vm(100).unwrap().name(), Some("winner"));
    assert_eq!(
        api.post(CLONE, json!({"newid": 100})).await.phrase,
        "unable to create VM 100: config file already exists"
    );

    api.sim.add_vm(VmSpec::container(101, "pve2", "elsewhere")).unwrap();
    let before = api.sim.vm(101);
    assert!(api.run(CLONE, json!({"newid": 101})).await.ends_with("101.conf' failed: File exists"));
    assert_eq!(api.sim.vm(101), before);
}

#[tokio::test(start_paused = true)]
async fn parallel_clones_can_lose_the_storage_lock_and_clean_up() {
    let api = Api::of(World {
        timings: Timings { storage_lock: seconds(4), ..Timings::instant() },
        ..World::default()
    });
    let ends =
        futures::future::join_all((100..108).map(|newid| api.run(CLONE, json!({"newid": newid})))).await;
    let lost = "clone failed: cfs-lock 'storage-shared' error: got lock request timeout";
    assert!(ends.iter().any(|end| end == "OK") && ends.iter().any(|end| end == lost), "{ends:?}");
    for (vmid, end) in (100..).zip(ends) {
        let expected = if end == "OK" { (true, 2) } else { (false, 0) };
        assert_eq!((api.sim.vm(vmid).is_some(), api.disks_of(vmid).len()), expected);
    }
}

#[tokio::test]
async fn storage_limits_what_can_be_cloned_and_destroyed() {
    let api = Api::instant(Version::V8);
    api.sim.add_vm(VmSpec::template(9001, "pve1", "local", "local-lvm")).unwrap();
    for (source, params, text) in [
        (
            9001,
            json!({"newid": 100, "target": "pve2"}),
            "can't clone VM to node 'pve2' (VM uses local storage)",
        ),
        (
            9000,
            json!({"newid": 100, "target": "pve2", "full": 1, "storage": "local-lvm"}),
            "can't clone to non-shared storage 'local-lvm'",
        ),
        (
            9000,
            json!({"newid": 100, "storage": "shared"}),
            "parameter 'storage' not allowed for linked clones",
        ),
        (9002, json!({"newid": 100}), "unable to find configuration file for VM 9002 on node 'pve1'"),
    ] {
        assert_eq!(api.post(&format!("/nodes/pve1/qemu/{source}/clone"), params).await.error(), (500, text));
    }
    assert_eq!(api.run(CLONE, json!({"newid": 100})).await, "OK");
    let destroy_template = async || api.end_of(api.delete("/nodes/pve1/qemu/9000").await).await;
    assert!(destroy_template().await.ends_with("is still in use by linked cloned"));
    for disk in ["scsi0", "ide2"] {
        assert_eq!(
            api.run(&vm("/move_disk"), json!({"disk": disk, "storage": "local-lvm", "delete": 1})).await,
            "OK"
        );
    }
    assert_eq!(api.disks_of(100), ["local-lvm:vm-100-cloudinit", "local-lvm:vm-100-disk-0"]);
    assert_eq!(destroy_template().await, "OK");
}

#[test]
fn hand_made_copies_keep_the_description_and_a_restore_the_uuid_too() {
    let sim = Api::instant(Version::V9).with_vm().sim;
    sim.set_config(100, "description", "ours").unwrap();
    sim.clone_vm(100, 101).unwrap();
    sim.restore_vm(100, 102).unwrap();
    let [original, clone, restored] = [100, 101, 102].map(|vmid| sim.vm(vmid).unwrap());
    assert_eq!([clone.get("description"), restored.get("description")], [Some("ours"); 2]);
    assert!(clone.uuid() != original.uuid() && restored.uuid() == original.uuid());
    assert_eq!(restored.get("scsi0"), Some("local-lvm:vm-102-disk-0,size=10G"));
}
