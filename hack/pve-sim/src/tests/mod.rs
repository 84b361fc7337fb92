//! The simulator, used through its HTTP interface on a paused clock.

mod access;
mod backups;
mod cloning;
mod configs;
mod faults;
mod firewall;
mod guests;
mod ha_groups;
mod ha_recovery;
mod ha_rules;
mod logins;
mod migration;
mod schema;
mod serving;
mod storages;
mod wire;

use std::time::Duration;

use bytes::Bytes;
use hadris_fs::{Content, Node, Tree};
use hadris_iso::{IsoId, IsoOptions};
use hyper::ext::ReasonPhrase;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::*;

const CLONE: &str = "/nodes/pve1/qemu/9000/clone";
const SENTINEL: &str = "/run/cluster-api/bootstrap-success.complete";
const USER_DATA: &str =
    "#cloud-config\nruncmd: [kubeadm join && echo success > /run/cluster-api/bootstrap-success.complete]\n";

fn seconds(n: u64) -> Duration {
    Duration::from_secs(n)
}

/// A path under VM 100 on pve1.
fn vm(rest: &str) -> String {
    format!("/nodes/pve1/qemu/100{rest}")
}

fn iso(label: &str, files: &[(&str, &str)]) -> Bytes {
    let mut tree = Tree::new();
    for (name, content) in files {
        tree.insert(*name, Node::file(Content::bytes(content.as_bytes()))).unwrap();
    }
    let options = IsoOptions::new().with_id(IsoId::Volume, label).with_joliet().with_rock_ridge();
    let mut image = vec![0; 256 * 2048];
    hadris_iso::sync::write(&mut image, &tree, &options).unwrap();
    image.into()
}

#[derive(Debug)]
struct Reply {
    status: u16,
    phrase: String,
    body: Bytes,
}

impl Reply {
    fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    #[track_caller]
    fn data(&self) -> Value {
        assert_eq!(self.status, 200, "{self:?}");
        self.json()["data"].take()
    }

    fn error(&self) -> (u16, &str) {
        (self.status, &self.phrase)
    }
}

#[derive(Clone)]
struct Api {
    sim: Sim,
    token: String,
}

impl Api {
    fn of(world: World) -> Self {
        Self { sim: Sim::new(world).unwrap(), token: format!("{TOKEN_ID}={TOKEN_SECRET}") }
    }

    fn instant(version: Version) -> Self {
        Self::of(World::homelab(version))
    }

    fn slow(version: Version) -> Self {
        Self::of(World { timings: Timings::realistic(), ..World::homelab(version) })
    }

    /// With VM 100 on pve1.
    fn with_vm(self) -> Self {
        self.sim.add_vm(VmSpec::vm(100, "pve1", "node-1", "local-lvm")).unwrap();
        self
    }

    fn using(&self, token: Token) -> Self {
        let api = Self { sim: self.sim.clone(), token: format!("{}={}", token.id, token.secret) };
        self.sim.add_token(token).unwrap();
        api
    }

    async fn raw(&self, method: &str, path: &str, content_type: &str, body: impl Into<Bytes>) -> Reply {
        let request = http::Request::builder()
            .method(method)
            .uri(format!("/api2/json{path}"))
            .header("authorization", format!("PVEAPIToken={}", self.token))
            .header("content-type", content_type);
        self.send(request.body(body.into()).unwrap()).await
    }

    async fn send(&self, request: http::Request<Bytes>) -> Reply {
        let (head, body) = self.sim.handle(request).await.into_parts();
        let phrase = head.extensions.get::<ReasonPhrase>().map_or(&[][..], ReasonPhrase::as_bytes);
        Reply { status: head.status.as_u16(), phrase: String::from_utf8_lossy(phrase).into(), body }
    }

    async fn get(&self, path: &str) -> Reply {
        self.raw("GET", path, "", "").await
    }

    async fn delete(&self, path: &str) -> Reply {
        self.raw("DELETE", path, "", "").await
    }

    async fn post(&self, path: &str, params: Value) -> Reply {
        self.raw("POST", path, "application/json", params.to_string()).await
    }

    async fn put(&self, path: &str, params: Value) -> Reply {
        self.raw("PUT", path, "application/json", params.to_string()).await
    }

    async fn upload(&self, path: &str, fields: &[(&str, &str)], name: &str, file: &[u8]) -> Reply {
        let part = |name: &str| format!("--edge\r\nContent-Disposition: form-data; name=\"{name}\"");
        let fields = fields.iter().map(|(name, value)| format!("{}\r\n\r\n{value}\r\n", part(name)));
        let head = format!("{}{}; filename=\"{name}\"\r\n\r\n", String::from_iter(fields), part("filename"));
        let body = [head.as_bytes(), file, b"\r\n--edge--\r\n"].concat();
        self.raw("POST", &format!("{path}/upload"), "multipart/form-data; boundary=edge", body).await
    }

    fn task_path(started: &Reply) -> String {
        let upid = started.data().as_str().unwrap().to_owned();
        format!("/nodes/{}/tasks/{upid}", upid.split(':').nth(1).unwrap())
    }

    /// The exit status of the task that a reply names.
    async fn end_of(&self, started: Reply) -> String {
        for _ in 0..1000 {
            if let Some(status) =
                self.get(&format!("{}/status", Self::task_path(&started))).await.data()["exitstatus"].as_str()
            {
                return status.into();
            }
            sleep(seconds(1)).await;
        }
        panic!("{started:?} never ended");
    }

    async fn run(&self, path: &str, params: Value) -> String {
        self.end_of(self.post(path, params).await).await
    }

    /// Its row in the inventory, or null.
    async fn listed(&self, vmid: u32) -> Value {
        let rows = self.get("/cluster/resources?type=vm").await.data();
        rows.as_array().unwrap().iter().find(|row| row["vmid"] == vmid).cloned().unwrap_or_default()
    }

    /// The exit status and the log of the task that a reply names.
    async fn story_of(&self, started: Reply) -> (String, String) {
        let path = Self::task_path(&started);
        let status = self.end_of(started).await;
        let lines = self.get(&format!("{path}/log?limit=0")).await.data();
        let lines = lines.as_array().unwrap().iter().map(|line| line["t"].as_str().unwrap());
        (status, Vec::from_iter(lines).join("\n"))
    }

    /// Adds a running VM with a shared disk.
    fn add_running(&self, vmid: u32, host: &str) {
        self.sim.add_vm(VmSpec::vm(vmid, host, "node", "shared").running()).unwrap();
    }

    /// Adds a running VM with a shared disk, and makes it an HA resource with these options.
    async fn add_under_ha(&self, vmid: u32, host: &str, mut options: Value) {
        self.add_running(vmid, host);
        options["sid"] = format!("vm:{vmid}").into();
        self.post("/cluster/ha/resources", options).await.data();
    }

    /// A VM's host and `hastate` once the HA manager has had time for anything, a recovery included.
    async fn after_ha(&self, vmid: u32) -> String {
        sleep(seconds(400)).await;
        let row = self.listed(vmid).await;
        format!("{} {}", row["node"].as_str().unwrap(), row["hastate"].as_str().unwrap())
    }

    fn disks_of(&self, vmid: u32) -> Vec<String> {
        self.sim
            .volumes()
            .into_iter()
            .filter(|volume| volume.owner == Some(vmid))
            .map(|volume| volume.volid)
            .collect()
    }
}

async fn live_and_die(api: &Api) {
    let seed = iso(
        "cidata",
        &[("user-data", USER_DATA), ("meta-data", "instance-id: i-1\nlocal-hostname: node-1\n")],
    );
    let clone = json!({"newid": 100, "name": "node-1", "full": true, "storage": "local-lvm"});
    assert_eq!(api.run(CLONE, clone).await, "OK");
    let upload = api.upload("/nodes/pve1/storage/local", &[("content", "iso")], "seed.iso", &seed).await;
    assert_eq!(api.end_of(upload).await, "OK");
    api.put(&vm("/config"), json!({"cores": 4, "ide2": "local:iso/seed.iso,media=cdrom"})).await.data();
    assert_eq!(
        api.end_of(api.put(&vm("/resize"), json!({"disk": "scsi0", "size": "20G"})).await).await,
        "OK"
    );
    assert_eq!(api.sim.vm(100).unwrap().get("scsi0"), Some("local-lvm:vm-100-disk-0,size=20G"));
    assert_eq!(api.run(&vm("/status/start"), json!({})).await, "OK");
    assert_eq!(
        api.get(&vm(&format!("/agent/file-read?file={SENTINEL}"))).await.data()["content"],
        "success\n"
    );
    assert_eq!(api.delete(&vm("")).await.error(), (500, "VM 100 is running - destroy failed"));
    assert_eq!(api.run(&vm("/status/shutdown"), json!({})).await, "OK");
    assert_eq!(api.end_of(api.delete(&vm("?purge=1")).await).await, "OK");
    assert_eq!(
        api.sim.volumes().iter().filter(|volume| volume.content == "iso").count(),
        1,
        "an ISO outlives its VM"
    );
    assert!(
        api.delete("/nodes/pve1/storage/local/content/local:iso%2Fseed.iso?delay=5").await.data().is_null()
    );
}

#[tokio::test(start_paused = true)]
async fn a_vm_lives_and_leaves_nothing_on_every_version() {
    for version in [Version::V8Early, Version::V8, Version::V9Early, Version::V9] {
        for api in [Api::instant(version), Api::slow(version)] {
            let before = (api.sim.vms(), api.sim.volumes());
            live_and_die(&api).await;
            assert_eq!((api.sim.vms(), api.sim.volumes()), before);
            let mut story = api.sim.history_of(100);
            assert!(story.iter().all(|change| change.by == Actor::Token(TOKEN_ID.into())));
            story.retain(|change| !matches!(change.what, What::Changed(_)));
            let story: Vec<_> = story.into_iter().map(|change| change.what).collect();
            assert_eq!(story, [What::Created, What::Started, What::Stopped, What::Destroyed]);
            api.sim.assert_conforms();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_seed_decides_everything() {
    let outcome = async |seed| {
        let api = Api::of(World { seed, timings: Timings::realistic(), ..World::default() });
        futures::future::join_all((100..105).map(|newid| api.run(CLONE, json!({"newid": newid})))).await;
        (api.sim.vms(), api.sim.history(), api.sim.calls(), api.sim.tasks())
    };
    assert_eq!(outcome(1).await, outcome(1).await);
    assert_ne!(outcome(1).await.0, outcome(2).await.0);
}

#[test]
fn the_example_world_loads_and_mistakes_are_named() {
    let world = World::parse(include_str!("../../example-world.yaml")).unwrap();
    assert_eq!((world.version, world.timings.clone), (Version::V8, seconds(20)));
    assert_eq!(Sim::new(world).unwrap().vm(9001).unwrap().get("cores"), Some("2"));
    assert_eq!(World::parse(r#"{"version": 9.0}"#).unwrap().version, Version::V9Early);
    for (text, complaint) in [
        ("version: 7", "none of 8"),
        ("host: []", "unknown field `host`"),
        ("timings: {clone: -1}", "number of seconds"),
        ("hosts: [{name: pve1}, {name: pve1}]", "'pve1' is there twice"),
        ("vms: [{vmid: 100, host: nowhere}]", "vms: 100: no such cluster node 'nowhere'"),
        ("tokens: [{id: a@pve!b, secret: s, acl: {/: [VM.Monitor]}}]", "invalid privilege 'VM.Monitor'"),
    ] {
        let error = World::parse(text).and_then(Sim::new).err().unwrap().to_string();
        assert!(error.contains(complaint), "{text}: {error}");
    }
}
