//! `capve bake` against pve-sim, with guests that only play their part. `make bench-cluster` has real ones.

use std::process::{Output, Stdio};

use capve_lab::pveum::set_up;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use pve_sim::{
    Actor, Agent, Boot, Fault, Gate, Outcome, Rule, Script, TOKEN_ID, TOKEN_SECRET, Version, VmSpec, VmView,
    World,
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};

use crate::{
    management::{Management, object},
    setup::{CAPVE, Proxmox},
    status::read_until,
};

fn sealing(status: &str) -> Script {
    let files = [("/run/capve-sealed", status), ("/run/capve-seal.log", "rm: cannot remove '/etc/ssh'\n")];
    Script { files: files.map(|(path, text)| (path.into(), text.into())).into(), ..Script::default() }
}

/// A Proxmox with the least-privilege token that `capve setup` makes from these flags.
async fn proxmox(version: Version, setup: &[&str], guest: Script) -> Proxmox {
    let proxmox = Proxmox::start(set_up(World::homelab(version), setup).unwrap()).await;
    proxmox.sim.set_guests(move |_: &Boot| guest.guest());
    proxmox
}

fn command(proxmox: &Proxmox, flags: &str) -> Command {
    let mut capve = Command::new(CAPVE);
    capve
        .env_clear()
        .env("HOME", "/nonexistent")
        .arg("bake")
        .args(flags.split_whitespace())
        .kill_on_drop(true);
    capve.env("PROXMOX_URL", proxmox.server.url()).env("PROXMOX_CA", proxmox.server.ca_pem());
    capve.env("PROXMOX_TOKEN", TOKEN_ID).env("PROXMOX_SECRET", TOKEN_SECRET);
    capve
}

async fn bake(proxmox: &Proxmox, flags: &str) -> Output {
    command(proxmox, flags).output().await.unwrap()
}

/// What the command has printed, once it has ended with `status` and has said `words`.
#[track_caller]
fn printed(output: &Output, status: i32, words: &str) -> String {
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(status) && said.contains(words), "{}\n{said}", output.status);
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// The VMs that the token has made. No seed may be left, and no disk without its VM.
#[track_caller]
fn made(proxmox: &Proxmox) -> Vec<VmView> {
    let is_litter = |volume: &pve_sim::VolumeView| {
        volume.content == "iso" || volume.owner.is_some_and(|vmid| proxmox.sim.vm(vmid).is_none())
    };
    assert_eq!(proxmox.sim.volumes().into_iter().find(is_litter).map(|volume| volume.volid), None);
    proxmox.sim.assert_conforms();
    proxmox.sim.vms().into_iter().filter(|vm| matches!(vm.created_by, Actor::Token(_))).collect()
}

#[tokio::test]
async fn each_host_gets_a_copy_on_local_storage_and_a_second_run_changes_nothing() {
    for version in [Version::V8, Version::V9] {
        let proxmox = proxmox(version, &[], sealing("0\n")).await;
        let flags = "--kubernetes-version 1.34.3 --storage local-lvm --vlan 7";
        let name = printed(&bake(&proxmox, flags).await, 0, "on pve1, pve2, pve3");
        let templates = made(&proxmox);
        assert_eq!(templates.len(), 3);
        for vm in templates {
            assert!(vm.template && name.starts_with("capve-v1.34.3-"));
            assert_eq!((vm.name(), vm.get("tags")), (Some(&*name), Some(&*name)));
            let config = format!("{:?}", vm.config);
            assert!(["tag=7", "iso", "capve: uuid"].iter().all(|left| !config.contains(left)), "{config}");
        }
        let changes = proxmox.changes();
        assert_eq!(printed(&bake(&proxmox, flags).await, 0, "baked already"), name);
        assert_eq!(proxmox.changes(), changes);
    }
}

#[tokio::test]
async fn a_token_in_a_pool_bakes_with_a_static_address() {
    let proxmox = proxmox(Version::V9, &["--pool", "k8s"], Script::default()).await;
    proxmox.sim.set_guests(|boot: &Boot| {
        assert!(boot.seed.as_ref().unwrap().text("network-config").unwrap().contains("192.0.2.9/24"));
        sealing("0").guest()
    });
    printed(&bake(&proxmox, "--pool k8s --address 192.0.2.9/24 --gateway 192.0.2.1").await, 0, "To use it");
    let pools: Vec<_> = made(&proxmox).into_iter().map(|vm| vm.pool.unwrap()).collect();
    assert_eq!(pools, ["k8s", "k8s"]);
}

#[tokio::test]
async fn a_guest_that_fails_says_why_and_leaves_nothing() {
    for (guest, flags, words) in [
        (Script::new(Outcome::KubeadmFails), "", "Cause:      KubeadmPreflightFailed"),
        (Script::new(Outcome::Hangs), "--timeout 3s", "BootstrapTimedOut"),
        (Script::default().agent(Agent::Blocked), "", "AgentBlocked"),
        (sealing("1"), "", "cannot remove '/etc/ssh'"),
    ] {
        let proxmox = proxmox(Version::V9, &[], guest).await;
        assert_eq!(printed(&bake(&proxmox, flags).await, 1, words), "");
        assert_eq!(made(&proxmox), []);
    }
}

#[tokio::test]
async fn a_failure_at_any_step_in_proxmox_leaves_nothing() {
    let renaming = Rule::when(|call| call.path.ends_with("/config") && call.params.contains_key("name"));
    for (rule, fault) in [
        (Rule::on("POST", "/nodes/*/qemu"), Fault::FailTask("no space left".into())),
        (Rule::on("POST", "/nodes/*/qemu/*/status/start"), Fault::FailTask("no space left".into())),
        (Rule::on("POST", "/nodes/*/qemu/*/template"), Fault::FailTask("no space left".into())),
        (renaming, Fault::refuse(500, "no space left")),
    ] {
        let proxmox = proxmox(Version::V9, &[], sealing("0")).await;
        proxmox.sim.inject(rule, fault);
        printed(&bake(&proxmox, "--allowed-hosts PVE2").await, 1, "no space left");
        assert_eq!(made(&proxmox), []);
    }
}

#[tokio::test]
async fn ctrl_c_leaves_nothing() {
    for (step, is_copy_held) in [("making the VM", true), ("has not finished", false), ("sealing", false)] {
        let guest = if step == "sealing" { Script::default() } else { Script::new(Outcome::Hangs) };
        let proxmox = proxmox(Version::V9, &[], guest).await;
        if is_copy_held {
            proxmox.sim.inject(Rule::on("POST", "/nodes/*/qemu"), Fault::HoldTask(Gate::new()));
        }
        let mut capve = command(&proxmox, "").stderr(Stdio::piped()).spawn().unwrap();
        let mut said = BufReader::new(capve.stderr.take().unwrap()).lines();
        read_until(&mut said, step).await;
        kill(Pid::from_raw(capve.id().unwrap() as i32), Signal::SIGINT).unwrap();
        assert_eq!(capve.wait().await.unwrap().code(), Some(130));
        assert_eq!(made(&proxmox), [], "{step}");
    }
}

#[tokio::test]
async fn pruning_spares_what_is_in_use_and_what_is_not_ours() {
    let proxmox = proxmox(Version::V9, &[], sealing("0")).await;
    let mut names = Vec::new();
    for patch in 1..=4 {
        let flags = format!("--kubernetes-version v1.34.{patch} --allowed-hosts pve1");
        names.push(printed(&bake(&proxmox, &flags).await, 0, ""));
    }
    let [cloned, named, renamed, unused] = &names[..] else { unreachable!() };
    proxmox.sim.add_vm(VmSpec::vm(500, "pve2", "worker", "shared").set("tags", cloned)).unwrap();
    proxmox.sim.rename_vm(proxmox.sim.vm_named(renamed).unwrap().vmid, "mine").unwrap();
    let spec = json!({"template": {"spec": {"source": {"template": {"tags": [named]}}}}});
    let management = Management::with([object("PveMachineTemplate", "idle", spec, json!({}))]).await;
    let run = async |flags: &str| {
        bake(&proxmox, &format!("{flags} --kubeconfig {}", management.kubeconfig.path().display())).await
    };

    let listing: Value = serde_json::from_str(&printed(&run("--list -o json").await, 0, "")).unwrap();
    let users = listing["templates"].as_array().unwrap().iter().map(|it| json!([it["name"], it["usedBy"]]));
    assert_eq!(
        Value::from_iter(users),
        json!([[cloned, ["VM 500 on pve2"]], [named, ["PveMachineTemplate demo/idle"]], [unused, []]])
    );

    printed(&run("--prune").await, 2, "give --yes");
    proxmox.sim.host_off("pve2").unwrap();
    printed(&run("--prune --yes").await, 2, "prune when pve2 is back");
    proxmox.sim.host_on("pve2").unwrap();
    for status in [403, 404] {
        management.contents.lock().refusal = Some(("pvemachinetemplates", status));
        printed(&run("--prune --yes").await, 2, "cannot tell which templates are named");
    }
    let mistyped = command(&proxmox, "--prune --yes").env("KUBECONFIG", "missing").output().await.unwrap();
    printed(&mistyped, 2, "or --vms-only");
    management.contents.lock().refusal = None;
    assert_eq!(made(&proxmox).len(), 4);

    printed(&run("--prune --yes").await, 0, &format!("Removed {unused}"));
    assert!(made(&proxmox).len() == 3 && proxmox.sim.vm(9000).is_some());
    printed(&bake(&proxmox, "--prune --yes --vms-only").await, 0, &format!("Removed {named}"));
}

#[tokio::test]
async fn a_token_that_could_not_clone_the_template_bakes_none() {
    let proxmox = proxmox(Version::V9, &["--template", "9000"], sealing("0")).await;
    printed(&bake(&proxmox, "").await, 2, "lacks VM.Clone on /vms");
}

#[tokio::test]
async fn bad_flags_are_refused_before_anything_is_made() {
    let proxmox = proxmox(Version::V9, &[], sealing("0")).await;
    for (flags, status, words) in [
        ("--kubernetes-version 1.34", 2, "such as v1.34.3"),
        ("--address 192.0.2.9/24", 2, "--gateway"),
        ("--address 192.0.2.9/24 --gateway 10.0.0.1", 2, "subnet of the gateway"),
        ("--allowed-hosts pve9", 2, "[pve1, pve2, pve3]"),
        ("--storage nowhere", 2, "there is no storage nowhere"),
        ("--bridge vmbr9", 1, "no bridge or VNet vmbr9"),
        ("--image-url https://example.com/image.xz", 1, "a compressed image"),
        ("--prune --kubernetes-version 1.34.3", 2, "cannot be used with"),
    ] {
        printed(&bake(&proxmox, flags).await, status, words);
    }
    assert_eq!(proxmox.changes(), [""; 0]);
}
