use super::*;

const BOTH: [Version; 2] = [Version::V8, Version::V9];

async fn migrate(api: &Api, params: Value) -> (String, String) {
    api.story_of(api.post(&vm("/migrate"), params).await).await
}

fn live() -> Value {
    json!({"target": "pve2", "online": 1, "with-local-disks": 1})
}

fn with_gpus(version: Version, hosts: &[&str]) -> World {
    let devices = hosts.iter().map(|host| ((*host).into(), 1)).collect();
    World {
        pci_mappings: vec![PciMapping { id: "gpu".into(), devices, mdev: false }],
        ..World::homelab(version)
    }
}

#[tokio::test(start_paused = true)]
async fn what_holds_a_vm_is_named_in_the_log_only() {
    type Hold = fn(&Sim);
    let holds: [(Hold, &str); 3] = [
        (
            |sim| _ = sim.attach_csi_volume(100, "scsi1", "local-lvm", 1).unwrap(),
            "owned by other VM (owner = VM 9999)",
        ),
        (
            |sim| sim.set_config(100, "usb0", "host=1-2").unwrap(),
            "can't migrate VM which uses local devices: usb0",
        ),
        (|sim| sim.set_ssh(false), "Can't connect to destination address"),
    ];
    for version in BOTH {
        for (hold, line) in holds {
            let api = Api::instant(version);
            api.add_running(100, "pve1");
            hold(&api.sim);
            let (status, log) = migrate(&api, live()).await;
            assert!(status == "migration aborted" && log.contains(line), "{log}");
            let after = api.sim.vm(100).unwrap();
            assert_eq!((&*after.host, after.get("lock")), ("pve1", None));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_shared_volume_of_another_vmid_goes_along_and_outlives_the_vm() {
    let api = Api::instant(Version::V9);
    api.add_running(100, "pve1");
    let volid = api.sim.attach_csi_volume(100, "scsi1", "shared", 1).unwrap();
    assert_eq!(migrate(&api, live()).await.0, "OK");
    api.sim.remove_vm(100).unwrap();
    assert_eq!(api.disks_of(9999), [volid]);
}

#[tokio::test(start_paused = true)]
async fn a_local_linked_clone_is_held_unless_it_is_thin() {
    for (kind, moves) in
        [(StorageKind::Dir, false), (StorageKind::Zfspool, false), (StorageKind::Lvmthin, true)]
    {
        let api = Api::of(World {
            storages: vec![Storage::local("disks", kind, &["images"])],
            vms: vec![VmSpec::template(9000, "pve1", "template", "disks")],
            ..World::default()
        });
        assert_eq!(api.run(CLONE, json!({"newid": 100})).await, "OK");
        let (status, log) = migrate(&api, live()).await;
        assert_eq!(
            (status == "OK", log.contains("as it's a clone of 'base-9000-disk-0")),
            (moves, !moves),
            "{log}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_mapped_device_needs_a_stopped_vm_and_its_like_on_the_target() {
    for version in BOTH {
        let api = Api::of(with_gpus(version, &["pve1", "pve2"]));
        api.sim
            .add_vm(VmSpec::vm(100, "pve1", "gpu", "shared").set("hostpci0", "mapping=gpu").running())
            .unwrap();
        let facts = api.get(&vm("/migrate")).await.data();
        assert_eq!(
            facts["not_allowed_nodes"],
            json!({"pve2": {}, "pve3": {"unavailable-resources": ["hostpci0"]}})
        );
        assert_eq!(facts["local_resources"], json!(["hostpci0"]));
        assert_eq!(facts["mapped-resource-info"], json!({"hostpci0": {"name": "gpu"}}));
        assert!(migrate(&api, live()).await.1.contains("following mapped devices: hostpci0:gpu"));

        api.sim.stop_vm(100).unwrap();
        assert_eq!(api.get(&vm("/migrate")).await.data()["local_resources"], json!([]));
        let (_, log) = migrate(&api, json!({"target": "pve3"})).await;
        assert!(log.contains("can't migrate to 'pve3': missing mapped devices hostpci0"), "{log}");
        assert_eq!(migrate(&api, live()).await.0, "OK");
    }
    let api = Api::of(World {
        live_migration_mappings: vec!["gpu".into()],
        ..with_gpus(Version::V9, &["pve1", "pve2"])
    });
    api.sim
        .add_vm(VmSpec::vm(100, "pve1", "gpu", "shared").set("hostpci0", "mapping=gpu").running())
        .unwrap();
    assert_eq!(migrate(&api, live()).await.0, "OK");
}

#[tokio::test(start_paused = true)]
async fn a_missing_bridge_fails_a_live_migration_and_a_later_start() {
    for (version, start_fails) in
        [(Version::V8, "start failed: QEMU exited"), (Version::V9, "bridge 'vmbr0' does not")]
    {
        let api = Api::instant(version);
        api.add_running(100, "pve1");
        api.sim.set_bridges("pve2", &["vmbr1"]).unwrap();
        assert_eq!(api.get(&vm("/migrate")).await.data()["allowed_nodes"], json!(["pve2", "pve3"]));
        let (status, log) = migrate(&api, live()).await;
        assert!(
            status == "migration problems" && log.contains("[pve2] bridge 'vmbr0' does not exist"),
            "{log}"
        );

        api.sim.stop_vm(100).unwrap();
        assert_eq!(migrate(&api, live()).await.0, "OK");
        let (status, log) =
            api.story_of(api.post("/nodes/pve2/qemu/100/status/start", json!({})).await).await;
        assert!(status.starts_with(start_fails) && log.contains("bridge 'vmbr0' does not exist"), "{log}");
    }
}

#[tokio::test(start_paused = true)]
async fn local_disks_move_to_the_storage_that_is_named() {
    let api = Api::instant(Version::V8).with_vm();
    let params = json!({"target": "pve2", "targetstorage": "shared"});
    let narrow = api.using(Token::new("a@pve!b", "s").grant("/vms", &["VM.Migrate"]));
    assert_eq!(narrow.post(&vm("/migrate"), params.clone()).await.status, 403);
    assert_eq!(migrate(&api, params).await.0, "OK");
    assert_eq!(api.disks_of(100), ["shared:100/vm-100-disk-0.qcow2"]);
    assert_eq!(api.sim.vm(100).unwrap().get("scsi0"), Some("shared:100/vm-100-disk-0.qcow2,size=10G"));
}

#[tokio::test(start_paused = true)]
async fn a_persons_migration_shows_the_new_host_before_it_lifts_the_lock() {
    let api = Api::slow(Version::V9);
    api.add_running(100, "pve1");
    api.sim.start_migration(100, "pve2").unwrap();
    let mut seen = Vec::new();
    for _ in 0..20 {
        let now = api.sim.vm(100).unwrap();
        seen.push(format!("{} {}", now.host, now.get("lock").unwrap_or("free")));
        sleep(seconds(1)).await;
    }
    seen.dedup();
    assert_eq!(seen, ["pve1 migrate", "pve2 migrate", "pve2 free"]);
}

#[tokio::test(start_paused = true)]
async fn a_vm_stays_if_its_target_dies_midway() {
    let api = Api::slow(Version::V9);
    api.add_running(100, "pve1");
    let started = api.post(&vm("/migrate"), live()).await;
    api.sim.host_off("pve2").unwrap();
    assert_eq!(api.end_of(started).await, "migration problems");
    let after = api.sim.vm(100).unwrap();
    assert_eq!((&*after.host, after.running, after.get("lock")), ("pve1", true, None));
}
