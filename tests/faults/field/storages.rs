//! Storage and bridges that let a VM move.

use pve_sim::{Fault, Rule, Storage, StorageKind, TOKEN_ID, TOKEN_SECRET, Token, Version, Vnet, World};
use serde_json::json;

use super::{cluster, cluster_in};
use crate::rig::*;

/// Ceph, a far larger NAS for backups and anything else, and the local storage that an earlier `capve setup` made.
fn mixed_world() -> World {
    let mut world = ceph_world();
    let nas = Storage::shared("nas", StorageKind::Nfs, &["backup", "images", "iso"]);
    world.storages.extend([
        Storage { size_gib: 65_536, ..nas },
        Storage::local("capve", StorageKind::Dir, &["iso", "import"]),
    ]);
    world
}

#[tokio::test(start_paused = true)]
async fn disks_go_to_ceph_and_seeds_to_shared_storage_and_the_status_says_why() {
    let rig = cluster_in(mixed_world(), json!({}));
    let vm = rig.settled("m", image()).await;
    assert!(vm.get("scsi0").unwrap().starts_with("shared:") && rig.seeds()[0].starts_with("nas:"));
    let status = rig.vm_status("m");
    assert_eq!(
        status["storage"],
        json!(["disks on shared, which is shared and meant for disks", "seed on nas, which is shared"])
    );
    assert!(status["pinnedBy"].is_null());
}

#[tokio::test(start_paused = true)]
async fn a_token_keeps_to_the_storage_that_it_may_write_to() {
    let token = ["/vms", "/nodes", "/sdn", "/storage/capve"]
        .into_iter()
        .fold(Token::new(TOKEN_ID, TOKEN_SECRET), |token, path| token.grant(path, &["*"]));
    let token = token.grant("/storage", &["Datastore.AllocateSpace", "Datastore.Audit"]);
    let rig = cluster_in(World { tokens: vec![token], ..mixed_world() }, json!({}));
    rig.settled("m", image()).await;
    assert!(rig.sim.calls().iter().all(|call| !call.path.contains("/storage/nas")));
    assert!(rig.vm_status("m")["pinnedBy"].is_null());
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn without_a_shared_place_for_isos_the_seed_becomes_a_disk() {
    let rig = cluster_in(ceph_world(), json!({}));
    let vm = rig.settled("m", template()).await;
    assert!(rig.sim.volumes().iter().all(|volume| !volume.volid.contains("capve-")));
    let seed = rig.sim.seed(vm.vmid).unwrap();
    assert!(seed.is_disk && seed.text("meta-data").unwrap().contains(vm.uuid().unwrap()));

    let target = if vm.host == "pve3" { "pve2" } else { "pve3" };
    rig.sim.start_migration(vm.vmid, target).unwrap();
    rig.run_until(mins(2), |rig| rig.vm_status("m")["host"] == target).await;
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_seed_that_cannot_become_a_disk_stays_and_the_status_says_why() {
    let no_room = |rig: &Rig| {
        let imports =
            Rule::when(|call| call.param("scsi30").is_some_and(|disk| disk.contains("import-from")));
        rig.sim.inject(imports, Fault::FailTask("No space left on device".into()));
    };
    let no_hotplug = |rig: &Rig| rig.sim.set_config(9000, "hotplug", "network").unwrap();
    let cases = [
        (Version::V9, no_room as fn(&Rig), "No space left on device"),
        (Version::V9, no_hotplug, "no VirtIO disk can be plugged"),
        (Version::V8Early, |_| (), "local storage local"),
    ];
    for (version, prepare, words) in cases {
        let rig = cluster_in(World { version, ..ceph_world() }, json!({}));
        prepare(&rig);
        let vm = rig.settled("m", template()).await;
        let pin = rig.vm_status("m")["pinnedBy"][0].to_string();
        assert!(pin.contains(words) && !rig.sim.seed(vm.vmid).unwrap().is_disk, "{pin}");
        rig.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_storage_that_has_just_failed_costs_only_the_first_machine_an_attempt() {
    let rig = cluster_in(mixed_world(), json!({"hosts": ["pve2"]}));
    rig.run_for(secs(15)).await;
    rig.sim.fail_storage("shared", None);
    for name in ["first", "second"] {
        rig.add_machine("c", name, image());
        assert!(rig.ready_vm(name).await.get("scsi0").unwrap().starts_with("nas:"));
    }
    assert!(rig.elapsed() < mins(5));
    assert_eq!(["first", "second"].map(|name| rig.record(name).unwrap().attempt_number()), [2, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_vm_goes_where_its_bridge_or_vnet_is() {
    let vnet = Vnet { name: "k8snet".into(), zone: "lab".into(), hosts: vec!["pve3".into()] };
    let rig = cluster_in(World { vnets: vec![vnet], ..world() }, json!({}));
    rig.sim.set_bridges("pve2", &["vmbr0", "vmbr7"]).unwrap();
    for (bridge, host) in [("vmbr7", "pve2"), ("k8snet", "pve3")] {
        assert_eq!(rig.settled(bridge, json!({"interfaces": [{"bridge": bridge}]})).await.host, host);
        assert_eq!(rig.vms_made(bridge), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bridge_that_no_host_has_is_named_and_no_vm_is_made() {
    let rig = cluster();
    rig.add_machine("c", "m", json!({"interfaces": [{"bridge": "vmbr9"}]}));
    rig.says(
        mins(1),
        "m",
        "InvalidConfiguration",
        &["pve1, pve2, pve3: interfaces: there is no bridge or VNet vmbr9"],
    )
    .await;
    assert_eq!(rig.sim.write_count(), 0);
    rig.sim.set_bridges("pve1", &["vmbr0", "vmbr9"]).unwrap();
    rig.finish().await;
}
