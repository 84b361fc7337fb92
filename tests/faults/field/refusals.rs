//! What Proxmox refuses, and how that is shown and mended.

use capve::api::PveMachine;
use pve_sim::{Fault, Rule, Storage, StorageKind, TOKEN_ID, Version, VmSpec, WebImage, World};
use serde_json::json;

use super::{clones, cluster, cluster_in};
use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_failed_download_shows_its_log_without_the_url_s_credentials() {
    let web = [("https://images.example.com/other.qcow2".into(), WebImage { file_bytes: 1, disk_bytes: 1 })];
    let rig = cluster_in(World { web: web.into(), ..world() }, json!({}));
    let url = "https://me:hunter2@images.example.com/k8s.qcow2?sig=hunter2";
    rig.add_machine("c", "m", json!({"source": {"image": {"url": url}}}));
    rig.says(mins(1), "m", "VMCreateFailed", &["exit code 8", "404"]).await;

    let output = "ERROR: redirected to https://cdn.example.com/k8s?token=hunter2".into();
    let fault = Fault::FailTaskAfter { output, error: "download failed: exit code 4".into() };
    rig.sim.inject(clones(), fault);
    rig.add_machine("c", "n", template());
    rig.says(mins(1), "n", "VMCreateFailed", &["https://cdn.example.com/k8s?[redacted]"]).await;
    assert!(
        ["m", "n"]
            .iter()
            .all(|name| !rig.message(name).contains("hunter2") && !rig.has_told(name, "hunter2"))
    );
}

#[tokio::test(start_paused = true)]
async fn a_start_that_fails_shows_qemu_s_words_from_the_end_of_a_long_log() {
    let rig = cluster_in(World { version: Version::V8, ..world() }, json!({}));
    // Placement would know better if the hosts listed their bridges.
    rig.sim.inject(pve_sim::Rule::on("GET", "/nodes/*/network"), Fault::refuse(500, "busy"));
    rig.add_machine("c", "m", json!({"interfaces": [{"bridge": "vmbr9"}]}));
    rig.run_until(mins(1), |rig| rig.message("m").contains("bridge 'vmbr9' does not exist")).await;

    let output =
        "transferred 1 MiB\n".repeat(1200) + "qemu-img: error while writing: No space left on device";
    rig.sim.inject(clones(), Fault::FailTaskAfter { output, error: "copy failed: exit code 1".into() });
    rig.add_machine("c", "n", template());
    rig.says(mins(1), "n", "VMCreateFailed", &["No space left on device"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_warning_of_several_lines_is_told_whole() {
    let rig = cluster();
    rig.sim.inject(clones(), Fault::WarnTask("the certificates are old.\nRun 'qm enroll-efi-keys'".into()));
    rig.settled("m", template()).await;
    assert!(rig.has_told("m", "the certificates are old. Run 'qm enroll-efi-keys'"));
}

#[tokio::test(start_paused = true)]
async fn a_config_that_changes_under_a_call_costs_no_new_clone() {
    for step in ["config", "move_disk", "resize"] {
        let rig = cluster();
        let (sim, mut has_struck) = (rig.sim.clone(), false);
        rig.sim.inject_with(move |call| {
            if call.is_write() && call.path.ends_with(step) && !std::mem::replace(&mut has_struck, true) {
                sim.set_config(call.vmid().unwrap(), "tags", "theirs").unwrap();
            }
            None
        });
        let spec = json!({"hosts": ["pve2"], "storage": "local-lvm", "rootDisk": {"size": "30Gi"}});
        rig.settled("m", spec).await;
        assert_eq!(rig.vms_made("m"), 1, "{step}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_value_that_proxmox_refuses_is_named_and_not_cloned_for_again() {
    for (spec, words, most_vms) in [
        (json!({"cpu": {"type": "Skylake"}}), ["cpu.type", "'Skylake' is not defined"], 1),
        (json!({"cpu": {"type": "custom-fast"}}), ["cpu.type", "'fast' not found"], 1),
        (json!({"machineType": "q35-9"}), ["machineType", "invalid format"], 1),
        // Another host might have a newer QEMU.
        (json!({"machineType": "pc-q35-99.0"}), ["machineType", "too old"], 3),
    ] {
        let rig = cluster();
        rig.add_machine("c", "m", spec);
        rig.run_for(mins(30)).await;
        let writes = rig.sim.write_count();
        rig.run_for(mins(30)).await;
        rig.says(secs(1), "m", "InvalidConfiguration", &words).await;
        assert_eq!(rig.vms_made("m"), most_vms, "{words:?}");
        assert!(rig.sim.write_count() - writes <= 6, "{words:?}");

        rig.delete_machine("m");
        rig.run_until(mins(1), |rig| !rig.kube.exists::<PveMachine>("m")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_custom_cpu_model_names_the_privilege_that_it_takes() {
    let rig = cluster_in(World { cpu_models: vec!["fast".into()], ..world() }, json!({}));
    rig.sim.revoke(TOKEN_ID, "Mapping.Use").unwrap();
    rig.add_machine("c", "m", json!({"cpu": {"type": "custom-fast"}}));
    let words = ["Mapping.Use on /mapping/cpu/fast", "custom CPU models", "acl modify /mapping/cpu/fast "];
    rig.says(mins(1), "m", "PermissionDenied", &words).await;

    rig.sim.grant(TOKEN_ID, "/mapping/cpu/fast", "Mapping.Use").unwrap();
    rig.finish().await;
    assert_eq!(rig.vms_made("m"), 1);
}

#[tokio::test(start_paused = true)]
async fn a_storage_that_the_vm_never_used_does_not_block_its_deletion() {
    let mut world = world();
    world.storages.push(Storage::shared("nas", StorageKind::Nfs, &["images"]));
    let rig = cluster_in(world, json!({}));
    rig.sim.inject(Rule::on("POST", "/nodes/*/qemu/*/config").nth(1), Fault::LoseReply);
    let vm = rig.settled("m", template()).await;
    rig.sim.set_storage_online("nas", false);

    rig.delete_machine("m");
    rig.run_until(mins(1), |rig| !rig.kube.exists::<PveMachine>("m")).await;
    assert!(rig.has_told("m", &format!("--vmid {}", vm.vmid)));
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_that_is_refused_or_lost_is_sent_again() {
    let busy = Fault::refuse(500, "can't lock file '/var/lock/qemu-server/lock-1.conf' - got timeout");
    let lost = Fault::ProxyPage { status: 502, forwarded: false };
    for fault in [busy, lost, Fault::FailTask("VM is locked (backup)".into())] {
        for (refusals, stops) in [(1, 0), (usize::MAX, 1)] {
            let rig = cluster();
            rig.settled("m", template()).await;
            rig.sim
                .inject(Rule::on("POST", "/nodes/*/qemu/*/status/shutdown").times(refusals), fault.clone());
            rig.delete_machine("m");
            rig.run_until(mins(3), |rig| !rig.kube.exists::<PveMachine>("m")).await;
            let sent = rig.sim.calls().into_iter().filter(|call| call.path.ends_with("/status/stop"));
            assert_eq!(sent.count(), stops, "{fault:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_clone_gets_a_serial_port_and_a_seed_drive_that_its_guest_sees() {
    let mut world = world();
    let on_virtio = VmSpec::template(9001, "pve1", "virtio", "shared").unset("scsihw").unset("scsi0");
    world.vms.push(on_virtio.set("virtio0", "shared:10").set("boot", "order=virtio0"));
    let rig = cluster_in(world, json!({}));
    let vm =
        rig.settled("m", json!({"source": {"template": {"name": "virtio"}}, "machineType": "q35"})).await;
    assert_eq!((vm.get("serial0"), vm.get("scsihw")), (Some("socket"), Some("virtio-scsi-pci")));
    assert!(vm.get("scsi30").is_some_and(|drive| drive.contains("iso/capve-")), "{:?}", vm.config);
}
