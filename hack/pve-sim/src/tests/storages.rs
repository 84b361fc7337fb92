use super::*;

const ISO: (&str, &str) = ("content", "iso");
const LOCAL: &str = "/nodes/pve2/storage/local";

#[tokio::test]
async fn an_upload_is_the_receiving_hosts_task() {
    let api = Api::instant(Version::V9);
    let started = api.upload(LOCAL, &[ISO], "dir/my seed.iso", b"bytes\r\n").await;
    assert!(started.data().as_str().unwrap().starts_with("UPID:pve1:"));
    let file = api.sim.volumes().into_iter().find(|volume| volume.content == "iso").unwrap();
    assert_eq!((&*file.volid, file.host.as_deref()), ("local:iso/my_seed.iso", Some("pve2")));
    assert_eq!(file.bytes.unwrap(), "bytes\r\n");
    assert_eq!(api.get("/nodes/pve1/storage/local/content").await.data(), json!([]));
    assert_eq!(api.get(&format!("{LOCAL}/content?content=iso")).await.data()[0]["size"], 7);
}

#[tokio::test]
async fn bad_uploads_are_refused() {
    let api = Api::instant(Version::V9);
    let (algorithm, checksum) = (("checksum-algorithm", "sha256"), ("checksum", "00"));
    assert_eq!(api.upload(LOCAL, &[ISO, checksum, algorithm], "a.iso", b"x").await.status, 501);
    let mismatch = api.end_of(api.upload(LOCAL, &[ISO, algorithm, checksum], "a.iso", b"x").await).await;
    assert!(mismatch.starts_with("checksum mismatch: got '2d711642"), "{mismatch}");
    assert_eq!(
        api.upload(LOCAL, &[ISO], "a.txt", b"x").await.json()["errors"]["filename"],
        "wrong file extension"
    );
    let block = api.upload("/nodes/pve1/storage/local-lvm", &[ISO], "a.iso", b"x").await;
    assert_eq!(block.phrase, "can't upload to storage type 'lvmthin'");
    api.sim.revoke(TOKEN_ID, "Datastore.AllocateTemplate").unwrap();
    let denied = api.upload(LOCAL, &[ISO], "a.iso", b"x").await;
    assert_eq!((denied.status, denied.body.len()), (403, 0));
    assert!(api.sim.volumes().iter().all(|volume| volume.content != "iso"));
}

#[tokio::test]
async fn a_vm_whose_iso_was_deleted_does_not_start() {
    let api = Api::instant(Version::V9).with_vm();
    api.sim.add_file("pve1", "local:iso/a.iso", "x").unwrap();
    api.sim.set_config(100, "ide2", "local:iso/a.iso,media=cdrom").unwrap();
    for _even_when_missing in 0..2 {
        assert_eq!(api.end_of(api.delete("/nodes/pve1/storage/local/content/iso/a.iso").await).await, "OK");
    }
    assert_eq!(api.run(&vm("/status/start"), json!({})).await, "volume 'local:iso/a.iso' does not exist");
}

#[tokio::test(start_paused = true)]
async fn an_image_is_downloaded_once_and_imported() {
    let url = "https://images.invalid/a.img";
    let api = Api::of(World {
        downloads: [(url.into(), "ab".into())].into(),
        timings: Timings::realistic(),
        ..World::default()
    });
    let path = "/nodes/pve1/storage/local/download-url";
    let params = |name, checksum| json!({"url": url, "content": "import", "filename": name, "checksum": checksum, "checksum-algorithm": "sha256"});
    assert_eq!(api.post(path, params("a.img", "ab")).await.status, 400);
    assert_eq!(api.run(path, params("a.qcow2", "cd")).await, "checksum mismatch: got 'ab' != expect 'cd'");
    assert_eq!(api.run(path, params("a.qcow2", "AB")).await, "OK");
    assert!(api.run(path, params("a.qcow2", "cd")).await.ends_with("aborting"));

    let create = |source: &str| json!({"vmid": 100, "pool": "k8s", "start": 1, "scsi0": format!("local-lvm:0,import-from=local:import/{source}")});
    assert!(
        api.run("/nodes/pve1/qemu", create("no.qcow2"))
            .await
            .starts_with("unable to create VM 100 - failed to stat")
    );
    let started = api.post("/nodes/pve1/qemu", create("a.qcow2")).await;
    assert_eq!(api.sim.vm(100).unwrap().get("lock"), Some("create"));
    let clash = api.post("/nodes/pve2/qemu", json!({"vmid": 100})).await;
    assert_eq!(clash.phrase, "unable to create VM 100 - VM 100 already exists on node 'pve1'");
    assert_eq!(api.end_of(started).await, "OK");
    sleep(seconds(2)).await;
    let made = api.sim.vm(100).unwrap();
    assert_eq!(
        (made.get("scsi0"), made.pool.as_deref(), made.running),
        (Some("local-lvm:vm-100-disk-0,size=3584M"), Some("k8s"), true)
    );

    api.sim.stop_vm(100).unwrap();
    assert_eq!(api.run(&vm("/template"), json!({})).await, "OK");
    assert_eq!(api.disks_of(100), ["local-lvm:base-100-disk-0"]);
}

#[tokio::test]
async fn a_storage_fills_up() {
    let api = Api::instant(Version::V9).with_vm();
    assert_eq!(api.get("/nodes/pve1/storage/local-lvm/status").await.data()["used"], 10_u64 << 30);
    assert!(
        api.put(&vm("/config"), json!({"scsi1": "local-lvm:4090"}))
            .await
            .phrase
            .ends_with("No space left on device")
    );
}

#[tokio::test(start_paused = true)]
async fn a_failed_storage_reads_available_for_five_minutes() {
    let api = Api::slow(Version::V9);
    let shown = async |host: &str| {
        let rows = api.get("/cluster/resources?type=storage").await.data();
        let row = rows
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["id"] == format!("storage/{host}/shared"))
            .unwrap();
        assert_eq!(row["plugintype"], "nfs");
        let live = api.get(&format!("/nodes/{host}/storage/shared/status")).await.data();
        format!("{} {}", row["status"].as_str().unwrap(), live["active"])
    };
    api.sim.fail_storage("shared", Some("pve2"));
    sleep(seconds(290)).await;
    assert_eq!(shown("pve2").await, "available 0");
    sleep(seconds(10)).await;
    assert_eq!([shown("pve1").await, shown("pve2").await], ["available 1", "unknown 0"]);
    api.sim.set_storage_online("shared", true);
    assert_eq!(shown("pve2").await, "available 1");
}

#[tokio::test]
async fn the_kind_of_a_storage_decides_its_content_and_whether_it_is_shared() {
    let with =
        |storage: &str| World::parse(&format!("{{vms: [], storages: [{storage}]}}")).and_then(Sim::new);
    for (storage, complaint) in [
        ("{name: s, kind: rbd, content: [iso]}", "cannot hold 'iso'"),
        ("{name: s, kind: cephfs, content: [images]}", "cannot hold 'images'"),
        ("{name: s, kind: pbs, content: [import]}", "cannot hold 'import'"),
        ("{name: s, kind: zfspool, content: [images], shared: true}", "cannot be shared"),
    ] {
        let error = with(storage).err().unwrap().to_string();
        assert!(error.contains(complaint), "{storage}: {error}");
    }
    let api =
        Api { sim: with("{name: nas, kind: cifs, content: [iso]}").unwrap(), ..Api::instant(Version::V9) };
    let directory = json!({
        "storage": "seeds", "type": "dir", "path": "/mnt/pve/nas/seeds", "content": "iso", "shared": 1,
    });
    api.post("/storage", directory).await.data();
    let rows = api.get("/storage").await.data();
    let summary = |row: &Value| json!([row["type"], row["shared"], row["path"]]);
    assert_eq!(summary(&rows[0]), json!(["cifs", 1, "/mnt/pve/nas"]));
    assert_eq!(summary(&rows[1]), json!(["dir", 1, "/mnt/pve/nas/seeds"]));
    let narrow = api.using(Token::new("a@pve!b", "s").grant("/storage/seeds", &["Datastore.Audit"]));
    assert_eq!(narrow.get("/storage").await.data(), json!([rows[1]]));
    api.sim.assert_conforms();
}
