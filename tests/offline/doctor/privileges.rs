//! What the token lacks: one finding for each cause, with a mend that works and grants no more.

use std::collections::BTreeSet;

use pve_sim::PciMapping;

use super::*;

/// The token from `capve setup` passes. Without any one privilege the doctor names it, and its mend works.
async fn every_privilege_is_missed(mut world: World, setup: &[&str], manifests: &[Value]) {
    world.pci_mappings.push(PciMapping {
        id: "gpu".into(),
        devices: [("pve1".into(), 1)].into(),
        mdev: false,
    });
    let world = set_up(world, setup).unwrap();
    let proxmox = Proxmox::start(&world).await;
    assert_eq!(proxmox.findings("failed", manifests).await, [] as [Value; 0]);
    proxmox.sim.assert_conforms();

    let privileges: BTreeSet<_> = world.tokens[0].acl.values().flatten().collect();
    assert!(privileges.len() > 15);
    // Tokens from earlier releases lack VM.Migrate, so that is only a warning.
    for privilege in privileges.into_iter().filter(|name| *name != "VM.Migrate") {
        let mut world = world.clone();
        world.tokens[0].acl.values_mut().for_each(|granted| granted.retain(|name| name != privilege));
        let denials = failures(&world, manifests).await;
        if denials.is_empty()
            && world.tokens[0].acl.values().flatten().any(|other| is_included(privilege, other))
        {
            continue;
        }
        assert!(!denials.is_empty(), "{privilege} is not missed");
        for denial in denials {
            assert!(
                text(&denial, "message").contains(&format!("lacks {privilege} on /")),
                "{privilege}: {denial}"
            );
            run_on_host(&mut world, text(&denial, "mend")).unwrap();
        }
        assert_eq!(failures(&world, manifests).await, [] as [Value; 0], "after mending {privilege}");
    }
}

fn is_included(privilege: &str, other: &str) -> bool {
    privilege.starts_with("VM.GuestAgent.") && other == "VM.GuestAgent.Unrestricted"
}

#[tokio::test]
async fn each_privilege_is_missed_on_8() {
    every_privilege_is_missed(World::homelab(Version::V8), &[], &[]).await;
}

#[tokio::test]
async fn each_privilege_is_missed_on_9() {
    every_privilege_is_missed(World::homelab(Version::V9), &[], &[]).await;
}

#[tokio::test]
async fn each_privilege_is_missed_where_our_storage_is_local_beside_a_shared_one() {
    let mut world = World::homelab(Version::V9);
    world.storages.push(Storage::local("capve", StorageKind::Dir, &["iso", "import"]));
    every_privilege_is_missed(world, &[], &[]).await;
}

#[tokio::test]
async fn each_privilege_is_missed_before_8_4() {
    every_privilege_is_missed(World::homelab(Version::V8Early), &["--no-images"], &[]).await;
}

#[tokio::test]
async fn each_privilege_of_the_narrowest_token_is_missed() {
    let setup = "--pool k8s --template 9000 --storage shared --bridge vmbr0 --pci gpu --load-balancer";
    let balancer =
        json!({ "prefix": 8, "machine": { "source": { "image": { "url": "https://example.com/a.img" } } } });
    let manifests = cluster(
        json!({ "resourcePool": "k8s", "loadBalancer": balancer, "controlPlaneEndpoint": { "host": "127.0.0.1" } }),
        json!({ "pciDevices": [{ "mapping": "gpu" }], "storage": null }),
        1,
    );
    every_privilege_is_missed(World::homelab(Version::V9), &Vec::from_iter(setup.split(' ')), &manifests)
        .await;
}

#[tokio::test]
async fn a_token_confined_to_a_pool_needs_clusters_to_name_it() {
    let proxmox = Proxmox::start(
        &set_up(World::homelab(Version::V9), &["--pool", "k8s", "--template", "9000"]).unwrap(),
    )
    .await;
    assert_eq!(proxmox.findings("failed", &[]).await, [] as [Value; 0]);
    let warnings = proxmox.findings("warning", &[]).await;
    assert!(warnings.iter().any(|warning| warning["mend"] == "export PROXMOX_POOL=k8s"), "{warnings:?}");
    let failed = proxmox.findings("failed", &cluster(json!({}), json!({}), 1)).await;
    assert!(
        matches!(&failed[..], [one] if text(one, "message").contains("only in the resource pool k8s")),
        "{failed:?}"
    );
    assert_eq!(failed[0]["mend"], Value::Null, "no command may widen the token");
}

#[tokio::test]
async fn a_custom_cpu_model_needs_its_privilege() {
    let plain = World { cpu_models: vec!["fast".into()], ..World::homelab(Version::V9) };
    let mut in_template = plain.clone();
    in_template.vms[0].config.insert("cpu".into(), "custom-fast".into());
    for (world, spec) in [(plain, json!({ "cpu": { "type": "custom-fast" } })), (in_template, json!({}))] {
        let manifests = cluster(json!({}), spec, 1);
        let failed = failures(&set_up(world.clone(), &[]).unwrap(), &manifests).await;
        assert!(text(&failed[0], "message").contains("lacks Mapping.Use on /mapping/cpu/fast"), "{failed:?}");
        let allowed = set_up(world, &["--cpu-model", "custom-fast"]).unwrap();
        assert_eq!(failures(&allowed, &manifests).await, [] as [Value; 0]);
    }
}

#[tokio::test]
async fn a_token_without_privileges_gets_one_finding_whose_command_makes_a_good_one() {
    let balancer =
        json!({ "controlPlaneEndpoint": { "host": "127.0.0.1" }, "loadBalancer": { "prefix": 8 } });
    for (version, manifests) in
        [(Version::V9, vec![]), (Version::V8Early, vec![]), (Version::V9, cluster(balancer, json!({}), 1))]
    {
        let mut world = World::homelab(version);
        world.tokens[0].acl.clear();
        let failed = failures(&world, &manifests).await;
        assert!(
            matches!(&failed[..], [one] if text(one, "message").contains("has no privileges")),
            "{failed:?}"
        );
        let start = format!("capve setup --pve-version {}", version.major());
        let flags = text(&failed[0], "mend").strip_prefix(&start).unwrap();
        let flags = flags.strip_suffix("| ssh root@127.0.0.1 sh").unwrap();
        let world = set_up(world, &Vec::from_iter(flags.split_whitespace())).unwrap();
        assert_eq!(failures(&world, &manifests).await, [] as [Value; 0]);
    }
}

#[tokio::test]
async fn the_right_to_delete_files_is_granted_only_on_a_storage_of_our_own() {
    let mut world = set_up(World::homelab(Version::V9), &[]).unwrap();
    world.storages.retain(|storage| storage.name != "capve");
    world.tokens[0].acl.remove("/storage/capve").unwrap();
    let failed = failures(&world, &[]).await;
    assert_eq!(failed.len(), 1, "{failed:?}");
    run_on_host(&mut world, text(&failed[0], "mend")).unwrap();
    assert_eq!(failures(&world, &[]).await, [] as [Value; 0]);
    assert_eq!(paths_with(&world, "Datastore.Allocate"), ["/storage/capve"]);
    assert!(world.storages.iter().any(|storage| storage.name == "capve" && storage.shared));
}

#[tokio::test]
async fn a_mend_keeps_a_token_in_its_pool() {
    let mut world = set_up(World::homelab(Version::V9), &["--pool", "k8s"]).unwrap();
    world.tokens[0].acl.remove("/vms").unwrap();
    let failed = failures(&world, &[]).await;
    assert_eq!(failed.len(), 1, "{failed:?}");
    run_on_host(&mut world, text(&failed[0], "mend")).unwrap();
    assert_eq!(paths_with(&world, "VM.Allocate"), ["/pool/k8s"]);
}

#[tokio::test]
async fn a_mend_hides_nothing_that_was_inherited() {
    let mut world = set_up(World::homelab(Version::V9), &[]).unwrap();
    let all =
        world.tokens[0].acl.values().flatten().filter(|name| *name != "VM.PowerMgmt").cloned().collect();
    world.tokens[0].acl = [("/".into(), all)].into();
    world.tokens[0].not_propagated.clear();
    let failed = failures(&world, &[]).await;
    run_on_host(&mut world, text(&failed[0], "mend")).unwrap();
    assert_eq!(failures(&world, &[]).await, [] as [Value; 0]);
    assert_eq!(paths_with(&world, "VM.Migrate"), ["/", "/vms"]);
}

pub(super) fn paths_with<'a>(world: &'a World, privilege: &str) -> Vec<&'a str> {
    let entries =
        world.tokens[0].acl.iter().filter(|(_, granted)| granted.iter().any(|name| name == privilege));
    entries.map(|(path, _)| path.as_str()).collect()
}
