//! What lets a VM move: its storages, the rights to migrate and to use HA, and hosts in maintenance.

use super::{privileges::paths_with, *};

fn without(privilege: &str, mut world: World) -> World {
    world.tokens[0].acl.values_mut().for_each(|granted| granted.retain(|name| name != privilege));
    world
}

#[tokio::test]
async fn the_storages_that_would_be_chosen_are_named_with_the_reason() {
    let proxmox = Proxmox::start(&set_up(World::homelab(Version::V9), &[]).unwrap()).await;
    assert_eq!(
        proxmox.messages("ok", "storage", &cluster(json!({}), json!({}), 1)).await,
        [
            "PveMachineTemplate c: disks on shared, as the template's are",
            "PveMachineTemplate c: seed on capve, which is shared"
        ]
    );
}

#[tokio::test]
async fn a_token_that_cannot_migrate_is_warned_only_where_a_vm_could() {
    let (movable, nothing) = (cluster(json!({}), json!({}), 1), [""; 0]);
    let mut world = without("VM.Migrate", set_up(World::homelab(Version::V9), &[]).unwrap());
    let proxmox = Proxmox::start(&world).await;
    for machine in [json!({ "storage": "local-lvm" }), json!({ "hosts": ["pve1"] })] {
        assert_eq!(proxmox.messages("warning", "privileges", &cluster(json!({}), machine, 1)).await, nothing);
    }
    assert_eq!(proxmox.findings("failed", &movable).await, [] as [Value; 0]);
    let warning =
        proxmox.findings("warning", &movable).await.into_iter().find(|it| it["check"] == "privileges");
    let warning = warning.unwrap();
    assert!(text(&warning, "message").contains("lacks VM.Migrate on /vms,"), "{warning}");
    run_on_host(&mut world, text(&warning, "mend")).unwrap();
    assert_eq!(Proxmox::start(&world).await.messages("warning", "privileges", &movable).await, nothing);
}

#[tokio::test]
async fn the_mend_for_migration_keeps_a_token_in_its_pool() {
    let mut world = without("VM.Migrate", set_up(World::homelab(Version::V9), &["--pool", "k8s"]).unwrap());
    let warnings = Proxmox::start(&world).await.findings("warning", &[]).await;
    let warning = warnings.iter().find(|it| text(it, "message").contains("VM.Migrate")).unwrap();
    run_on_host(&mut world, text(warning, "mend")).unwrap();
    assert_eq!(paths_with(&world, "VM.Migrate"), ["/pool/k8s"]);
}

#[tokio::test]
async fn ha_without_its_privileges_is_one_failure_whose_mend_works() {
    let manifests = cluster(json!({}), json!({ "highAvailability": true }), 1);
    let mut world = set_up(World::homelab(Version::V9), &[]).unwrap();
    world.tokens[0].acl.remove("/").unwrap();
    let proxmox = Proxmox::start(&world).await;
    let failed = proxmox.findings("failed", &manifests).await;
    assert!(matches!(&failed[..], [one] if text(one, "message").contains("Sys.Console on /,")), "{failed:?}");
    assert_eq!(proxmox.messages("warning", "privileges", &manifests).await, [""; 0]);
    run_on_host(&mut world, text(&failed[0], "mend")).unwrap();
    assert_eq!(failures(&world, &manifests).await, [] as [Value; 0]);

    world.tokens[0].acl.clear();
    let failed = failures(&world, &manifests).await;
    assert!(failed.iter().any(|one| text(one, "mend").contains(" --high-availability")), "{failed:?}");
}

#[tokio::test]
async fn hosts_in_maintenance_are_remarked_on_and_are_no_mistake() {
    let proxmox = Proxmox::start(&World::homelab(Version::V9)).await;
    proxmox.sim.set_maintenance("pve3", true).unwrap();
    let manifests = cluster(json!({ "maintenance": [{ "host": "PVE2" }, { "host": "pev1" }] }), json!({}), 1);
    assert_eq!(
        proxmox.messages("ok", "hosts", &manifests).await[1..],
        ["in HA maintenance, so left out for now: pve3", "c: cordoned, so left out for now: PVE2"]
    );
    assert_eq!(
        proxmox.messages("ok", "machine", &manifests).await,
        ["PveMachineTemplate c: can be made on pve1"]
    );
    assert_eq!(proxmox.messages("warning", "machine", &manifests).await, [""; 0]);
    let typo = "c: maintenance names pev1, and Proxmox has no such host";
    assert_eq!(proxmox.messages("warning", "hosts", &manifests).await, [typo]);
}
