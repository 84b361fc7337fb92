use tokio::time::Instant;

use super::*;

fn token() -> Token {
    Token::new("user@pve!limited", "secret")
}

#[tokio::test(start_paused = true)]
async fn a_rotated_secret_is_refused_slowly_and_without_a_body() {
    let api = Api::slow(Version::V9);
    api.sim.rotate_token(TOKEN_ID, "new").unwrap();
    let began = Instant::now();
    let reply = api.get("/version").await;
    assert_eq!((reply.error(), reply.body.len()), ((401, "Authentication failed!"), 0));
    assert_eq!(began.elapsed().as_secs(), 3);
    let rotated = Api { token: format!("{TOKEN_ID}=new"), ..api };
    assert_eq!(rotated.get("/version").await.data()["release"], "9.2");
}

#[tokio::test]
async fn a_hidden_vm_is_absent_from_lists_and_still_holds_its_id() {
    let api = Api::instant(Version::V9).with_vm();
    let limited = api.using(token().grant("/vms", &["VM.Audit"]).grant("/vms/100", &["VM.PowerMgmt"]));
    assert!(limited.listed(100).await.is_null(), "the deeper entry replaces the inherited one");
    assert_eq!(limited.listed(9000).await["template"], 1);
    assert_eq!(
        limited.get(&vm("/config?bad=1")).await.error(),
        (403, "Permission check failed (/vms/100, VM.Audit)")
    );
    assert_eq!(
        limited.get("/cluster/nextid?vmid=100").await.json()["errors"]["vmid"],
        "VM 100 already exists"
    );
    assert_eq!(limited.get("/cluster/nextid").await.data(), "101");
    assert!(limited.get("/nodes").await.data()[0]["maxmem"].is_null());
    assert_eq!(api.get("/nodes").await.data()[0]["maxmem"], 64_u64 << 30);
}

#[tokio::test(start_paused = true)]
async fn a_pool_scoped_token_sees_its_clone_only_while_it_is_a_member() {
    let api = Api::slow(Version::V8);
    let scoped = api.using(
        token()
            .grant("/pool/k8s", &["VM.Allocate", "VM.Audit"])
            .grant("/vms/9000", &["VM.Clone"])
            .grant("/storage/shared", &["Datastore.AllocateSpace"])
            .grant("/sdn/zones/localnetwork/vmbr0", &["SDN.Use"]),
    );
    assert_eq!(scoped.post(CLONE, json!({"newid": 100})).await.error(), (403, "Permission check failed"));
    let started = scoped.post(CLONE, json!({"newid": 100, "pool": "k8s", "full": 1})).await;
    sleep(seconds(5)).await;
    assert_eq!((api.get(&vm("/config")).await.status, scoped.get(&vm("/config")).await.status), (200, 403));
    assert_eq!(scoped.end_of(started).await, "OK");
    let rights = scoped.get("/access/permissions?path=/vms/100").await.data();
    assert_eq!(rights, json!({"/vms/100": {"VM.Allocate": 0, "VM.Audit": 0}}));
    assert_eq!(api.get("/pools?poolid=k8s").await.data()[0]["members"][0]["vmid"], 100);
    assert_eq!(scoped.end_of(scoped.delete(&vm("")).await).await, "OK");
    assert_eq!(scoped.get(&vm("/config")).await.status, 403);
}

#[tokio::test]
async fn each_config_key_needs_its_own_privilege() {
    for (key, value, privilege) in [
        ("cores", "4", "VM.Config.CPU"),
        ("memory", "4096", "VM.Config.Memory"),
        ("tags", "a", "VM.Config.Options"),
        ("machine", "q35", "VM.Config.HWType"),
        ("hostpci0", "mapping=gpu", "Mapping.Use"),
        ("net0", "virtio,bridge=vmbr0,tag=20", "SDN.Use"),
        ("scsi1", "local-lvm:1", "Datastore.AllocateSpace"),
        ("ide2", "none,media=cdrom", "VM.Config.CDROM"),
        ("ide2", "local-lvm:cloudinit", "VM.Config.Cloudinit"),
    ] {
        let api = Api::instant(Version::V9).with_vm();
        api.sim.revoke(TOKEN_ID, privilege).unwrap();
        let refusal = api.put(&vm("/config"), json!({key: value})).await;
        assert!(refusal.status == 403 && refusal.phrase.contains(privilege), "{key}: {refusal:?}");
        api.sim.grant(TOKEN_ID, "/", privilege).unwrap();
        api.put(&vm("/config"), json!({key: value})).await.data();
    }
    let api = Api::instant(Version::V9).with_vm();
    assert_eq!(
        api.put(&vm("/config"), json!({"delete": "vmgenid"})).await.error(),
        (500, "only root can set 'vmgenid' config")
    );
}

#[tokio::test]
async fn the_agent_privileges_differ_between_8_and_9() {
    for (version, privilege) in [(Version::V8, "VM.Monitor"), (Version::V9, "VM.GuestAgent.FileRead")] {
        let api = Api::instant(version).with_vm();
        api.sim.start_vm(100).unwrap();
        let read = vm("/agent/file-read?file=/etc/hostname");
        assert!(api.using(token()).get(&read).await.phrase.contains(privilege));
        let reader = api.using(token().grant("/vms", &[privilege]));
        reader.get(&read).await.data();
        let exec = reader.post(&vm("/agent/exec"), json!({"command": ["true"]})).await;
        assert_eq!(exec.status, if version == Version::V8 { 200 } else { 403 });
    }
}

#[tokio::test]
async fn a_task_is_its_own_tokens_and_its_own_hosts() {
    let api = Api::instant(Version::V9);
    let status = format!("{}/status", Api::task_path(&api.post(CLONE, json!({"newid": 100})).await));
    assert_eq!(
        api.using(token()).get(&status).await.error(),
        (403, "Permission check failed (/nodes/pve1, Sys.Audit)")
    );
    assert_eq!(api.get(&status.replacen("pve1", "pve2", 1)).await.json()["errors"]["upid"], "no such task");
    assert_eq!(api.using(token()).get("/nodes/pve1/tasks").await.data(), json!([]));
    assert_eq!(api.get("/nodes/pve1/tasks?vmid=9000").await.data()[0]["type"], "qmclone");
}
