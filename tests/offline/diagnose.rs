//! `capve diagnose` as a user runs it, against pve-sim; and the page that explains what it prints.

use std::process::Output;
use std::sync::Arc;
use std::time::Duration;

use capve::api::conditions::{ConditionType, Reason};
use capve::api::pool::{PoolFailure, PoolProgress};
use capve::api::report::{Cause, Report, Verdict};
use capve::seed::{Identity, Network, Seed};
use pve_sim::{Agent, Guest, Outcome, Script, Server, Sim, Version, VmSpec, World};
use serde_json::{Value, json};
use strum::IntoEnumIterator;
use tokio::process::Command;

use crate::corpus;
use crate::management::{Management, object};

struct Proxmox {
    sim: Sim,
    server: Server,
}

impl Proxmox {
    /// VM 100 runs `guest`, 101 is stopped, 102 is a container, 103 has no agent and 9000 is a template.
    async fn with(version: Version, guest: Arc<dyn Guest>) -> Self {
        let mut world = World::homelab(version);
        let vm = |vmid, name| VmSpec::vm(vmid, "pve2", name, "local-lvm").set("agent", "1");
        world.vms.extend([
            vm(100, "node-1"),
            vm(101, "asleep"),
            VmSpec::container(102, "pve1", "box"),
            vm(103, "mute").unset("agent").running(),
        ]);
        let sim = Sim::new(world).unwrap();
        sim.set_guests(move |_| guest.clone());
        sim.add_file("pve2", "local:iso/seed.iso", seed()).unwrap();
        sim.set_config(100, "ide2", "local:iso/seed.iso,media=cdrom").unwrap();
        sim.start_vm(100).unwrap();
        Self { server: sim.serve().await.unwrap(), sim }
    }

    async fn scripted(script: Script) -> Self {
        Self::with(Version::V9, script.guest()).await
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_capve"));
        command.arg("diagnose").args(args).env_clear().kill_on_drop(true);
        command.env("PROXMOX_URL", self.server.url()).env("PROXMOX_CA", self.server.ca_pem());
        command.env("PROXMOX_TOKEN", pve_sim::TOKEN_ID).env("PROXMOX_SECRET", pve_sim::TOKEN_SECRET);
        command.env("KUBECONFIG", "/dev/null");
        command
    }

    async fn diagnose(&self, args: &[&str]) -> Output {
        self.command(args).output().await.unwrap()
    }
}

fn seed() -> Vec<u8> {
    let identity = Identity {
        instance_id: uuid::Uuid::from_u128(1),
        hostname: "node-1".into(),
        provider_id: "proxmox://1".into(),
        kubernetes_version: None,
        region: None,
        zone: "pve2".into(),
        failure_domain: None,
    };
    let data =
        "#cloud-config\nruncmd:\n- kubeadm join && touch /run/cluster-api/bootstrap-success.complete\n";
    Seed { identity, network: Network::default(), install_agent: false }.iso(data.as_bytes()).unwrap()
}

#[track_caller]
pub fn assert_says(output: &Output, status: i32, words: &str) {
    let said = String::from_utf8_lossy(if status == 2 { &output.stderr } else { &output.stdout });
    assert!(
        output.status.code() == Some(status) && said.contains(words),
        "no {words:?} or not {status}: {output:?}"
    );
}

#[tokio::test]
async fn every_recording_gets_its_verdict_with_and_without_user_data() {
    let folder = tempfile::tempdir().unwrap();
    let user_data = folder.path().join("user-data");
    for (recording, version) in
        corpus::recordings().into_iter().zip([Version::V8Early, Version::V9].into_iter().cycle())
    {
        let guest = pve_sim::Recording::load(&recording.path).unwrap().pinned(recording.last_index());
        let proxmox = Proxmox::with(version, guest).await;
        std::fs::write(&user_data, recording.user_data.as_deref().unwrap_or_default()).unwrap();
        for extra in [&[][..], &["--user-data", user_data.to_str().unwrap()]] {
            let output = proxmox.diagnose(&[&["--vmid", "100", "-o", "json"], extra].concat()).await;
            let context = format!("{}: {output:?}", recording.path.display());
            let report: Report = serde_json::from_slice(&output.stdout).expect(&context);
            assert_eq!((report.verdict, report.cause), recording.expected(), "{context}");
            let status = match report.verdict {
                Verdict::Succeeded => 0,
                Verdict::Failed => 1,
                Verdict::Pending | Verdict::Unknown => 3,
            };
            assert_says(&output, status, recording.truth.evidence.as_deref().unwrap_or_default());
            assert!(!recording.secrets.iter().any(|secret| context.contains(secret)), "{context}");
        }
        assert_eq!(proxmox.sim.write_count(), 0);
        proxmox.sim.assert_conforms();
    }
}

#[tokio::test]
async fn the_manuals_example_is_what_it_prints() {
    let recording = corpus::recording("kubeadm-fails-post-succeeds");
    let guest = pve_sim::Recording::load(&recording.path).unwrap().pinned(recording.last_index());
    let output = Proxmox::with(Version::V9, guest).await.diagnose(&["--vmid", "100"]).await;
    let example = include_str!("../../docs/diagnose.md").split("```").nth(1).unwrap();
    assert_says(&output, 1, &example[example.find("Verdict:").unwrap()..]);
    assert_says(&output, 1, "VM 100 on pve2 (node-1)\n");
}

#[tokio::test]
async fn the_guests_own_copy_of_the_data_tells_what_to_mask() {
    let files = [
        ("/var/lib/cloud/instance/user-data.txt", "#cloud-config\npassword: swordfish\n"),
        ("/var/log/cloud-init-output.log", "enrol: swordfish was refused\n"),
    ];
    let files = files.map(|(path, text)| (path.to_owned(), text.to_owned())).into();
    let mut script = Script::new(Outcome::Hangs);
    script.files = files;
    assert_says(
        &Proxmox::scripted(script).await.diagnose(&["--vmid", "100"]).await,
        3,
        "enrol: [redacted] was refused",
    );
}

#[tokio::test]
async fn waiting_ends_at_the_verdict_or_explains_the_hang() {
    let slow =
        Proxmox::scripted(Script::new(Outcome::KubeadmFails).delays(Duration::ZERO, Duration::from_secs(1)))
            .await;
    assert_says(&slow.diagnose(&["--vmid", "100", "--wait"]).await, 1, "KubeadmPreflightFailed");
    let briefly = ["--vmid", "100", "--wait", "--timeout", "100ms"];
    assert_says(
        &Proxmox::scripted(Script::new(Outcome::Hangs)).await.diagnose(&briefly).await,
        3,
        "BootstrapHung",
    );
    let silent = Proxmox::scripted(Script::default().agent(Agent::Absent)).await;
    assert_says(&silent.diagnose(&briefly).await, 3, "AgentUnreachable");
}

#[tokio::test]
async fn what_cannot_be_diagnosed_is_said_plainly() {
    let proxmox = Proxmox::scripted(Script::default()).await;
    let huge = tempfile::NamedTempFile::new().unwrap();
    huge.as_file().set_len(9 << 20).unwrap();
    for (args, status, words) in [
        (&["--vmid", "101"][..], 3, "qm start 101"),
        (&["--vmid", "102"], 2, "102 is a container"),
        (&["--vmid", "103"], 3, "qm set 103 --agent 1"),
        (&["--vmid", "9000"], 2, "is a template"),
        (&["--vmid", "555"], 2, "there is no VM 555"),
        (&["--vmid", "web"], 2, "--vmid"),
        (&["--vmid", "100", "--user-data", "no-such-file"], 2, "--user-data no-such-file: No such file"),
        (&["--vmid", "100", "--user-data", "."], 2, "Is a directory"),
        (&["--vmid", "100", "--user-data", huge.path().to_str().unwrap()], 2, "larger than 8 MiB"),
        (&["--vmid", "100", "--wait", "--timeout", "soon"], 2, "write it like 90s"),
        (&["100"], 2, "use --vmid 100"),
        (&["a?b"], 2, "not a Kubernetes name"),
        (&[], 2, "--vmid"),
    ] {
        assert_says(&proxmox.diagnose(args).await, status, words);
    }
}

#[tokio::test]
async fn trouble_with_proxmox_is_not_a_verdict() {
    let proxmox = Proxmox::scripted(Script::default()).await;
    let args = ["--vmid", "100"];
    assert_says(&proxmox.diagnose(&args).await, 0, "Succeeded");
    for (variable, value, words) in [
        ("PROXMOX_URL", "", "PROXMOX_URL is not set"),
        ("PROXMOX_SECRET", "wrong", "does not accept the token"),
        ("PROXMOX_CA", "", "certificate"),
    ] {
        assert_says(&proxmox.command(&args).env(variable, value).output().await.unwrap(), 2, words);
    }
    for privilege in ["VM.GuestAgent.FileRead", "VM.GuestAgent.Unrestricted"] {
        proxmox.sim.revoke(pve_sim::TOKEN_ID, privilege).unwrap();
    }
    assert_says(&proxmox.diagnose(&args).await, 2, "VM.GuestAgent.FileRead");
    proxmox.sim.host_off("pve2").unwrap();
    assert_says(&proxmox.diagnose(&args).await, 2, "host pve2 does not answer");
}

/// A management cluster with one Machine, `worker`, whose PveMachine `worker-vm` has `status`.
async fn diagnose_machine(name: &str, status: Value, annotations: Value) -> Output {
    let reference = json!({"apiGroup": capve::api::GROUP, "kind": "PveMachine", "name": "worker-vm"});
    let mut ours = object("PveMachine", "worker-vm", json!({"source": {"template": {"vmid": 9000}}}), status);
    ours["metadata"]["annotations"] = annotations;
    let machine = object("Machine", "worker", json!({"infrastructureRef": reference}), json!({}));
    Management::with([machine, ours]).await.run(&["diagnose", name, "-n", "demo"]).await
}

#[tokio::test]
async fn a_machine_that_is_gone_is_diagnosed_from_the_recent_failures() {
    let failures = json!([
        {
            "machine": "w-3", "owner": "node-3", "earlierMachines": ["w-2"], "host": "pve1", "count": 2,
            "time": "2026-01-01T00:09:00Z", "reason": "BootstrapFailed", "cause": "DiskFull", "message": "no space",
            "hint": "Grow the disk.", "log": ["write: \u{1b}[2Jno space left"],
        },
        {"machine": "w-1", "host": "pve1", "count": 1, "time": "2026-01-01T00:01:00Z", "reason": "BootstrapTimedOut", "message": "silent"},
    ]);
    let management =
        Management::with([object("PveCluster", "c", json!({}), json!({"recentFailures": failures}))]).await;
    for (name, status, words) in [
        ("w-3", 1, "Evidence:   write:  [2Jno space left\n"),
        ("node-3", 1, "from the PveCluster c; it failed at 2026-01-01T00:09:00Z"),
        ("w-2", 1, "the words of w-3, which failed in the same way later"),
        ("w-2", 1, "What to do: Grow the disk."),
        ("w-1", 3, "BootstrapTimedOut: silent"),
        ("w-0", 2, "no PveCluster lists a failure of it"),
    ] {
        assert_says(&management.run(&["diagnose", name, "-n", "demo"]).await, status, words);
    }
    let json = management.run(&["diagnose", "w-2", "-n", "demo", "-o", "json"]).await;
    let report: Report = serde_json::from_slice(&json.stdout).unwrap();
    assert_eq!((report.verdict, report.cause), (Verdict::Failed, Some(Cause::DiskFull)));
}

#[tokio::test]
async fn a_machine_is_diagnosed_from_the_controllers_report() {
    let failed = json!({"bootstrap": {"verdict": "Failed", "cause": "DiskFull", "message": "no space"}});
    for name in ["worker", "worker-vm", "machine.cluster.x-k8s.io/worker"] {
        assert_says(&diagnose_machine(name, failed.clone(), json!({})).await, 1, "DiskFull");
    }
    assert_says(
        &diagnose_machine("nobody", failed.clone(), json!({})).await,
        2,
        "no Machine or PveMachine nobody in the namespace demo",
    );
    assert_says(&diagnose_machine("worker", Value::Null, json!({})).await, 3, "has not reported");
    let record = json!({
        "version": 1, "owner": "demo/worker-vm", "uuid": "6f1c1a52-6f0e-4a0b-9a43-0d5f4f1b7c11",
        "vm": {
            "host": "pve1", "vmid": 100, "placedAt": "2026-01-01T00:00:00Z", "share": {},
            "boot": {"at": "2026-01-01T00:00:00Z", "seen": {"presence": "Running"}, "report": failed["bootstrap"]},
        },
    });
    let moved = json!({capve::api::RECORD_ANNOTATION: record.to_string()});
    assert_says(&diagnose_machine("worker", Value::Null, moved).await, 1, "DiskFull");
    let unplaced = json!({"conditions": [{
        "type": "Ready", "status": "False", "reason": "WaitingForCapacity", "message": "WaitingForCapacity: all full",
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    }]});
    assert_says(&diagnose_machine("worker", unplaced, json!({})).await, 3, "WaitingForCapacity: all full");
}

#[test]
fn every_condition_reason_and_cause_has_a_row_in_the_manual() {
    let rows = include_str!("../../docs/failures.md").lines();
    let documented: Vec<_> = rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect();
    let names = ConditionType::iter().map(|name| name.to_string());
    let names = names
        .chain(Reason::iter().map(|name| name.to_string()))
        .chain(PoolProgress::iter().map(|name| <&str>::from(name).to_owned()))
        .chain(PoolFailure::iter().map(|name| <&str>::from(name).to_owned()))
        .chain(Cause::iter().map(|name| name.to_string()));
    let missing: Vec<_> = names.filter(|name| !documented.contains(&name.as_str())).collect();
    assert!(missing.is_empty(), "docs/failures.md lacks {missing:?}");
}
