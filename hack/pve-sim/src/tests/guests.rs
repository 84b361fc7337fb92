use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::*;

const RESULT: &str = "/run/cloud-init/result.json";
const OUTPUT: &str = "/var/log/cloud-init-output.log";

/// VM 100, just started.
fn boot(version: Version, guest: Arc<dyn Guest>, network_config: &str) -> Api {
    let api = Api::instant(version).with_vm();
    let meta_data = "instance-id: i-1\nlocal-hostname: host-1\n";
    let seed = iso(
        "CIDATA",
        &[("user-data", USER_DATA), ("meta-data", meta_data), ("network-config", network_config)],
    );
    api.sim.add_file("pve1", "local:iso/seed.iso", seed).unwrap();
    api.sim.set_config(100, "ide2", "local:iso/seed.iso,media=cdrom").unwrap();
    api.sim.set_guests(move |_| guest.clone());
    api.sim.start_vm(100).unwrap();
    api
}

impl Api {
    /// `None` only for "no such file".
    async fn read(&self, file: &str) -> Option<String> {
        let reply = self.get(&vm(&format!("/agent/file-read?file={file}"))).await;
        (!reply.phrase.ends_with("No such file or directory"))
            .then(|| reply.data()["content"].as_str().unwrap().into())
    }

    async fn ping(&self) -> Reply {
        self.post(&vm("/agent/ping"), json!({})).await
    }
}

#[tokio::test]
async fn each_outcome_leaves_its_own_evidence() {
    // The sentinel, the number of cloud-init's errors, and kubeadm's line in the log.
    for (outcome, expected) in [
        (Outcome::Success, (true, Some(0), Some(false))),
        (Outcome::KubeadmFails, (false, Some(1), Some(true))),
        (Outcome::KubeadmFailureMasked, (false, Some(0), Some(true))),
        (Outcome::Hangs, (false, None, Some(false))),
        (Outcome::NoCloudInit { sentinel: true }, (true, None, None)),
        (Outcome::NoCloudInit { sentinel: false }, (false, None, None)),
    ] {
        let api = boot(Version::V9, Script::new(outcome).guest(), "");
        let result = api.read(RESULT).await.map(|text| serde_json::from_str::<Value>(&text).unwrap());
        let errors = result.map(|result| result["v1"]["errors"].as_array().unwrap().len());
        let blames_kubeadm = api.read(OUTPUT).await.map(|log| log.contains(KUBEADM_ERROR));
        assert_eq!((api.read(SENTINEL).await.is_some(), errors, blames_kubeadm), expected, "{outcome:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_guest_joins_on_time_unwatched_and_only_once() {
    let (joins, began) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
    let seen = joins.clone();
    let script = Script::default().delays(seconds(30), seconds(90));
    let guest = script
        .on_joined(move |joined| seen.lock().push((joined.name.clone(), began.elapsed().as_secs())))
        .guest();
    let api = boot(Version::V9, guest, "");
    assert_eq!(api.ping().await.phrase, "QEMU guest agent is not running");
    sleep(seconds(200)).await;
    assert_eq!(*joins.lock(), [("host-1".into(), 120)]);

    api.sim.reboot_vm(100).unwrap();
    sleep(seconds(200)).await;
    assert_eq!((api.read(SENTINEL).await, joins.lock().len()), (None, 1));
    assert_eq!(api.read("/var/lib/cloud/data/instance-id").await.unwrap(), "i-1\n");
    let log = api.read(OUTPUT).await.unwrap();
    assert_eq!(
        ["'init-local'", "has joined", " finished at"].map(|line| log.matches(line).count()),
        [2, 1, 2]
    );
}

#[tokio::test(start_paused = true)]
async fn a_reboot_in_mid_bootstrap_never_joins() {
    let joined = Arc::new(Mutex::new(false));
    let seen = joined.clone();
    let script = Script::default().delays(seconds(30), seconds(90)).on_joined(move |_| *seen.lock() = true);
    let api = boot(Version::V9, script.guest(), "");
    sleep(seconds(60)).await;
    api.sim.reboot_vm(100).unwrap();
    sleep(seconds(200)).await;
    let (sentinel, result) = (api.read(SENTINEL).await, api.read(RESULT).await);
    assert_eq!((*joined.lock(), sentinel, result.is_some()), (false, None, true));
}

#[tokio::test]
async fn proxmoxs_cloud_init_drive_hides_the_seed() {
    let api = boot(Version::V9, Script::default().guest(), "");
    assert_eq!(api.sim.seed(100).unwrap().text("user-data").unwrap(), USER_DATA);
    api.sim.set_config(100, "scsi9", "local-lvm:cloudinit").unwrap();
    assert!(!api.sim.seed(100).unwrap().text("user-data").unwrap().contains("kubeadm"));
    assert_eq!([iso("other", &[("user-data", "")]), "no image".into()].map(Seed::read), [None, None]);
}

#[tokio::test]
async fn addresses_come_from_the_seed_or_from_dhcp() {
    for (config, expected) in [
        ("", "198.18.0.4"),
        ("version: 2\nethernets: {eth0: {addresses: [192.0.2.7/24]}}", "192.0.2.7"),
        (
            "version: 1\nconfig: [{type: physical, name: eth0, subnets: [{type: static6, address: '2001:db8::7/64'}]}]",
            "2001:db8::7",
        ),
    ] {
        let api = boot(Version::V9, Script::default().guest(), config);
        let interfaces = api.get(&vm("/agent/network-get-interfaces")).await.data();
        assert_eq!(interfaces["result"][1]["ip-addresses"][0]["ip-address"], expected);
    }
}

#[tokio::test(start_paused = true)]
async fn three_silent_agents_stall_their_host_only() {
    let api = boot(Version::V9, Script::default().agent(Agent::Absent).guest(), "");
    api.sim.set_timings(Timings { silent_agent: seconds(3), ..Timings::instant() });
    let began = Instant::now();
    let time = async |path: &str| {
        api.get(path).await.data();
        began.elapsed().as_secs()
    };
    let pings = futures::future::join_all([(); 3].map(|()| api.ping()));
    let paths = ["/nodes/pve1/storage", "/nodes/pve2/storage", "/nodes/pve1/qemu/100/config"];
    let (_, waits) = futures::join!(pings, futures::future::join_all(paths.map(time)));
    assert_eq!(waits, [3, 0, 0]);
}

#[tokio::test]
async fn a_blocked_agent_answers_and_refuses() {
    let api = boot(Version::V9, Script::default().agent(Agent::Blocked).guest(), "");
    assert_eq!(api.ping().await.data(), json!({"result": {}}));
    let refusal = api.get(&vm("/agent/file-read?file=/etc/hostname")).await;
    assert_eq!(
        refusal.phrase,
        "Agent error: Command guest-file-open has been disabled: the command is not allowed"
    );
}

#[tokio::test]
async fn files_are_bytes_and_only_new_9_reads_a_part() {
    let script = Script { files: [("/f".into(), "aé-rest".into())].into(), ..Script::default() };
    let part = vm("/agent/file-read?file=/f&offset=1&count=2");
    let read = boot(Version::V9, script.guest(), "").get(&part).await.data();
    assert_eq!(read, json!({"content": "\u{c3}\u{a9}", "bytes-read": 2, "truncated": 1}));
    assert_eq!(boot(Version::V9Early, script.guest(), "").get(&part).await.status, 400);
}

#[tokio::test]
async fn a_program_sees_written_files_and_its_result_is_read_once() {
    let check = |exec: &Exec| {
        let stdout = String::from_utf8_lossy(exec.files.get(exec.command.get(1)?)?).into();
        Some(ExecResult { exit_code: 3, stdout, ..ExecResult::default() })
    };
    let api = boot(Version::V8, Script::default().on_exec(check).guest(), "");
    api.post(&vm("/agent/file-write"), json!({"file": "/etc/a", "content": "text"})).await.data();
    let pid =
        api.post(&vm("/agent/exec"), json!({"command": ["check", "/etc/a"]})).await.data()["pid"].take();
    let status = vm(&format!("/agent/exec-status?pid={pid}"));
    assert_eq!(
        api.get(&status).await.data(),
        json!({"exited": 1, "exitcode": 3, "out-data": "text", "out-truncated": 0})
    );
    assert_eq!(api.get(&status).await.phrase, "Agent error: PID ld does not exist");
    // The agent's error has curly quotes, on which Proxmox drops the connection.
    assert_eq!(api.post(&vm("/agent/exec"), json!({"command": "check a"})).await.status, 596);
}

#[tokio::test(start_paused = true)]
async fn a_recording_is_replayed_in_time_or_pinned() {
    let recording = json!({"user_data": null, "meta_data": "instance-id: recorded", "observations": [
        {"t": 5, "agent": false},
        {"t": 10, "agent": true, "files": {"/id": "recorded\n", "/late": null}},
        {"t": 20, "agent": true, "files": {"/late": "here"}},
    ]});
    let recording = Recording::parse(&recording.to_string()).unwrap();
    let api = boot(Version::V9, recording.clone().adopting_instance_id().timed(), "");
    sleep(seconds(9)).await;
    assert_eq!(api.ping().await.status, 500);
    sleep(seconds(2)).await;
    assert_eq!((api.read("/id").await, api.read("/late").await), (Some("i-1\n".into()), None));
    sleep(seconds(10)).await;
    assert_eq!(api.read("/late").await.unwrap(), "here");
    assert_eq!(boot(Version::V9, recording.pinned(1), "").read("/id").await.unwrap(), "recorded\n");
}
