//! Templates, images, storages and the seed.

use pve_sim::{Fault, Rule, Storage, StorageKind, Version, VmSpec, World};
use serde_json::json;

use super::{cluster, cluster_in};
use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn with_only_local_disks_each_host_clones_its_own_copy() {
    let mut world = world();
    world.storages.retain(|storage| !storage.shared);
    world.vms = (1..=3)
        .map(|n| VmSpec::template(9000 + n, &format!("pve{n}"), "k8s-template", "local-lvm"))
        .collect();
    let rig = cluster_in(world, json!({}));
    for name in ["a", "b", "d"] {
        rig.add_machine("c", name, template());
    }
    rig.finish().await;

    let calls = rig.sim.calls().into_iter().map(|call| call.path);
    let mut clones: Vec<_> = calls.filter(|path| path.ends_with("/clone")).collect();
    clones.sort();
    assert_eq!(clones, [1, 2, 3].map(|n| format!("/nodes/pve{n}/qemu/900{n}/clone")));
}

#[tokio::test(start_paused = true)]
async fn a_shared_template_reaches_another_hosts_local_storage_in_two_steps() {
    let rig = cluster();
    let vm = rig.settled("m", json!({"hosts": ["pve3"], "storage": "local-lvm"})).await;

    assert_eq!(vm.host, "pve3");
    let disks: Vec<_> =
        rig.sim.volumes().into_iter().filter(|volume| volume.owner == Some(vm.vmid)).collect();
    assert!(matches!(&disks[..], [disk] if disk.volid.starts_with("local-lvm:")), "{disks:?}");
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_is_cut_off_ends_in_one_seed() {
    for fault in
        [Fault::LoseReply, Fault::FailTask("import failed: connection closed".into()), Fault::KillTask]
    {
        let rig = cluster_in(world(), json!({"seedStorage": "local"}));
        let cut = rig.sim.inject(Rule::on("POST", "/nodes/*/storage/*/upload").nth(1), fault);
        let vm = rig.settled("m", json!({"hosts": ["pve2"]})).await;

        assert_eq!((rig.sim.hits(cut), rig.seeds().len()), (1, 1));
        assert!(rig.sim.seed(vm.vmid).is_some());
        rig.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_seed_goes_to_the_named_storage_or_else_to_a_shared_one() {
    for (spec, expected) in [(json!({}), "shared:"), (json!({"seedStorage": "isos"}), "isos:")] {
        let mut world = world();
        world.storages.insert(0, Storage::local("isos", StorageKind::Dir, &["iso"]));
        let rig = cluster_in(world, spec);
        rig.settled("m", template()).await;
        assert!(matches!(&rig.seeds()[..], [seed] if seed.starts_with(expected)), "{:?}", rig.seeds());
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_storage_for_isos_no_vm_is_made_and_the_mend_is_given() {
    let mut world = world();
    world.storages.iter_mut().for_each(|storage| storage.content.retain(|content| content != "iso"));
    let rig = cluster_in(world, json!({}));
    rig.add_machine("c", "m", template());
    rig.says(mins(1), "m", "InvalidConfiguration", &["seedStorage", "pvesm set local --content"]).await;
    assert_eq!(rig.vms_made("m"), 0);
}

#[tokio::test(start_paused = true)]
async fn the_templates_cloud_init_drive_does_not_hide_the_seed() {
    let rig = cluster();
    assert!(rig.sim.vm(9000).unwrap().get("ide2").unwrap().contains("cloudinit"));
    let vm = rig.settled("m", template()).await;

    assert!(vm.config.values().all(|value| !value.contains("cloudinit")), "{:?}", vm.config);
    assert!(rig.sim.seed(vm.vmid).unwrap().text("meta-data").unwrap().contains(vm.uuid().unwrap()));
}

#[tokio::test(start_paused = true)]
async fn an_image_is_downloaded_once_for_all_machines_and_its_checksum_is_checked() {
    let (url, right, wrong) = ("https://images.example.com/noble.img", "ab".repeat(32), "cd".repeat(32));
    let source = |hex: &str| json!({"source": {"image": {"url": url, "checksum": format!("sha256:{hex}")}}});
    for version in [Version::V8, Version::V9] {
        let downloads = [(url.into(), right.clone())].into();
        let rig = cluster_in(World { version, downloads, vms: Vec::new(), ..world() }, json!({}));
        for name in ["a", "b", "d"] {
            rig.add_machine("c", name, source(&right));
        }
        rig.settle().await;
        assert_eq!(rig.sim.calls().iter().filter(|call| call.path.ends_with("/download-url")).count(), 1);

        rig.add_machine("c", "tampered", source(&wrong));
        rig.says(mins(1), "tampered", "VMCreateFailed", &["checksum"]).await;
        assert_eq!(rig.vms_made("tampered"), 0);
        rig.sim.assert_conforms();
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_no_template_is_never_cloned() {
    let mut world = world();
    world.vms.push(VmSpec::vm(200, "pve1", "accounts", "shared"));
    let rig = cluster_in(world, json!({}));
    rig.add_machine("c", "m", json!({"source": {"template": {"vmid": 200}}}));
    rig.says(mins(1), "m", "InvalidConfiguration", &["is not a template"]).await;
    assert_eq!(rig.sim.write_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn data_disks_are_there_before_the_first_boot_and_go_with_the_vm() {
    let rig = cluster();
    rig.set_guests(|boot| {
        let has = |serial| boot.config.values().any(|value| value.contains(serial));
        assert!(has("serial=data") && has("serial=logs"), "{:?}", boot.config);
        Default::default()
    });
    let disks =
        json!([{"name": "data", "size": "100Gi", "storage": "local-lvm"}, {"name": "logs", "size": "5G"}]);
    let vm = rig.settled("m", json!({"dataDisks": disks})).await;

    let sizes = rig.sim.volumes().into_iter().filter(|volume| volume.owner == Some(vm.vmid));
    let mut gibs: Vec<_> = sizes.map(|volume| volume.size >> 30).collect();
    gibs.sort_unstable();
    assert_eq!(gibs, [5, 10, 100]);
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn tags_choose_a_template_exactly_or_by_the_fewest_others() {
    let mut world = world();
    world.vms = [(9000, "k8s;v1.34"), (9001, "k8s;v1.34;gpu")]
        .map(|(vmid, tags)| VmSpec::template(vmid, "pve1", &format!("t{vmid}"), "shared").set("tags", tags))
        .into();
    let rig = cluster_in(world, json!({}));
    let spec = |tags: &[&str], how: &str| json!({"source": {"template": {"tags": tags, "tagMatch": how}}});
    for (name, tags, how) in [("exact", &["V1.34", "k8s"][..], "Exact"), ("closest", &["k8s"], "Closest")] {
        let vm = rig.settled(name, spec(tags, how)).await;
        assert!(!vm.get("tags").unwrap().contains("gpu"), "{vm:?}");
    }
    for (name, how, words) in [("none", "Exact", "the tags k8s and no other"), ("two", "Subset", "fits both")]
    {
        rig.add_machine("c", name, spec(&["k8s"], how));
        rig.run_until(mins(1), |rig| rig.message(name).contains(words)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_is_cloned_a_named_disk_grown_and_the_notes_kept() {
    let mut world = world();
    world.vms[0].config.insert("scsi1".into(), "shared:4".into());
    let rig = cluster_in(world, json!({}));
    rig.sim.snapshot_vm(9000, "golden").unwrap();
    rig.sim.set_config(9000, "ostype", "other").unwrap();
    let spec = json!({
        "source": {"template": {"vmid": 9000, "snapshot": "golden"}}, "rootDisk": {"device": "SCSI1", "size": "30Gi"},
        "notes": "Ask #ops\r\nfirst",
    });
    let vm = rig.settled("m", spec).await;
    assert_eq!(vm.get("ostype"), Some("l26"));
    assert!(vm.get("scsi1").unwrap().contains("size=30G") && !vm.get("scsi0").unwrap().contains("size=30G"));
    assert!(vm.get("description").unwrap().starts_with("Ask #ops"), "{vm:?}");
    rig.finish().await;

    for (name, spec, words) in [
        (
            "a",
            json!({"source": {"template": {"vmid": 9000, "snapshot": "none"}}}),
            "source.template.snapshot",
        ),
        (
            "b",
            json!({"rootDisk": {"device": "sata3"}}),
            "the template has no disk sata3; it boots from scsi0",
        ),
        ("d", json!({"notes": "x\n capve: vmid=1"}), "notes: no line may start"),
    ] {
        let rig = cluster();
        rig.add_machine("c", name, spec);
        rig.run_until(mins(2), |rig| rig.reason(name) == "InvalidConfiguration").await;
        assert!(rig.message(name).contains(words), "{}", rig.message(name));
    }
}
