//! Machines under Proxmox HA.

use pve_sim::{HaGroup, TOKEN_ID, TOKEN_SECRET, Token, Version, World};
use serde_json::json;

use super::{cluster, cluster_in};
use crate::rig::*;

/// The hosts of each group or rule.
fn held_to(rig: &Rig) -> Vec<Vec<String>> {
    let groups = rig.sim.ha_groups().into_iter().filter(|group| group.restricted).map(|group| group.hosts);
    let rules =
        rig.sim.ha_rules().into_iter().map(|rule| rule.hosts().expect("no rule keeps VMs apart").clone());
    groups.chain(rules).map(|hosts| hosts.into_keys().collect()).collect()
}

#[tokio::test(start_paused = true)]
async fn a_vm_is_recovered_within_its_hosts_and_leaves_no_rule() {
    for version in [Version::V8, Version::V9Early, Version::V9] {
        let rig = cluster_in(World { version, ..ceph_world() }, json!({}));
        rig.use_urls_of(&["pve1"]);
        let vm = rig.settled("m", json!({"highAvailability": true, "hosts": ["pve2", "pve3"]})).await;
        assert_eq!(held_to(&rig), [["pve2", "pve3"]]);
        rig.sim.host_off(&vm.host).unwrap();
        rig.run_until(mins(10), |rig| rig.is_ready("m") && rig.vm_status("m")["host"] != vm.host).await;
        assert!(rig.vm("m").unwrap().host != "pve1" && rig.vms_made("m") == 1);
        let meta_data = rig.sim.seed(vm.vmid).unwrap().text("meta-data").unwrap();
        assert!(meta_data.contains(vm.uuid().unwrap()), "{meta_data}");
        rig.sim.host_on(&vm.host).unwrap();
        rig.finish().await;
        assert!(rig.sim.ha_resources().is_empty() && held_to(&rig).is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_under_ha_is_drained_through_ha() {
    for version in [Version::V8, Version::V9] {
        let rig = cluster_in(World { version, ..world() }, json!({}));
        let vm = rig.settled("m", json!({"highAvailability": true})).await;
        rig.set_maintenance(Some(&vm.host), true);
        rig.drains("m", "Migrating", "").await;
        rig.settle().await;
        assert!(rig.vm("m").is_some_and(|now| now.host != vm.host && now.boots == 1));
        assert!(rig.events("m").iter().all(|event| event.reason != "MigrationFailed"));
        rig.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_could_not_recover_is_refused_before_it_is_made() {
    let rig = cluster();
    for (name, spec, words) in [
        ("local", json!({"storage": "local-lvm"}), "its disks would be on the local storage local-lvm"),
        (
            "data",
            json!({"dataDisks": [{"name": "d", "size": "1Gi", "storage": "local-lvm"}]}),
            "local storage local-lvm",
        ),
        ("gpu", json!({"pciDevices": [{"mapping": "gpu"}]}), "it has pciDevices"),
        ("alone", json!({"hosts": ["pve2"]}), "allow no other"),
    ] {
        rig.add_machine("c", name, merged(spec, &json!({"highAvailability": true})));
        rig.says(
            mins(1),
            name,
            "InvalidConfiguration",
            &["highAvailability: no other host could recover", words],
        )
        .await;
    }
    assert_eq!(rig.sim.write_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn ha_does_not_act_on_a_vm_whose_rule_is_refused() {
    let left_from_8 =
        HaGroup { name: "old".into(), hosts: [("pve1".into(), 0)].into(), ..HaGroup::default() };
    let rig = cluster_in(World { ha_groups: vec![left_from_8], ..world() }, json!({}));
    rig.add_machine("c", "m", json!({"highAvailability": true}));
    rig.run_until(mins(10), |rig| {
        let provisioned = rig.condition::<capve::api::PveMachine>("m", "VMProvisioned");
        provisioned.is_some_and(|it| it.message.contains("have not been migrated"))
    })
    .await;
    assert_eq!(rig.sim.ha_resources()[0].wanted, "ignored");
}

#[tokio::test(start_paused = true)]
async fn without_the_privilege_the_machine_serves_says_so_and_can_be_deleted() {
    let token = ["/vms", "/nodes", "/storage", "/sdn"]
        .into_iter()
        .fold(Token::new(TOKEN_ID, TOKEN_SECRET), |token, path| token.grant(path, &["*"]));
    let rig = cluster_in(World { tokens: vec![token.grant("/", &["Sys.Audit"])], ..world() }, json!({}));
    rig.add_machine("c", "m", json!({"highAvailability": true}));
    rig.run_until(mins(10), |rig| {
        let provisioned = rig.condition::<capve::api::PveMachine>("m", "VMProvisioned");
        rig.is_ready("m") && provisioned.is_some_and(|it| it.message.contains("lacks Sys.Console on /"))
    })
    .await;
    rig.delete_cluster("c");
    rig.assert_nothing_is_left().await;
}
