//! The VM's firewall, tags and backups.

use capve::api::PveMachine;
use pve_sim::{Fault, Firewall, Rule, Settings, VmFirewall, World};
use serde_json::json;

use super::{cluster, cluster_in};
use crate::rig::*;

/// The datacenter's firewall is on, and the template's NIC goes through `inherited`.
fn with_firewall(inherited: VmFirewall) -> Rig {
    let admit_all = Settings::from([("type", "in"), ("action", "ACCEPT"), ("enable", "1")]);
    let mut world = World {
        firewall: Firewall::default().enabled().group("k8s", [admit_all]).vm(9000, inherited),
        ..world()
    };
    world.vms[0].config.insert("net0".into(), "virtio,bridge=vmbr0,firewall=1".into());
    cluster_in(world, json!({}))
}

#[tokio::test(start_paused = true)]
async fn security_groups_are_checked_and_then_attached_once() {
    let rig = with_firewall(VmFirewall::default());
    rig.add_machine("c", "typo", json!({"firewall": {"securityGroups": ["k8z"]}}));
    rig.says(mins(1), "typo", "InvalidConfiguration", &["no security group k8z", "[k8s]"]).await;
    assert_eq!(rig.sim.write_count(), 0);
    rig.delete_machine("typo");

    rig.sim.inject(Rule::on("POST", "/nodes/*/qemu/*/firewall/rules").nth(1), Fault::LoseReply);
    let vm = rig.settled("m", merged(image(), &json!({"firewall": {"securityGroups": [" K8s"]}}))).await;
    let firewall = rig.sim.vm_firewall(vm.vmid);
    assert!(vm.get("net0").unwrap().contains("firewall=1") && firewall.options.get("enable") == Some("1"));
    assert_eq!(firewall.rules.iter().map(|rule| rule.get("action")).collect::<Vec<_>>(), [Some("k8s")]);
    assert!(rig.events("m").iter().all(|event| event.reason != "ProxmoxWarning"));
}

#[tokio::test(start_paused = true)]
async fn an_inherited_filter_gets_the_machines_address_and_the_endpoint() {
    let inherited = VmFirewall::default().option("enable", "1").option("policy_in", "ACCEPT");
    let rig = with_firewall(inherited.ipset("ipfilter-net0", &["192.0.2.50"]));
    rig.add_control_plane("c", "m", json!({"interfaces": [{"addressesFromPools": [from_pool("lan")]}]}));
    let vm = rig.ready_vm("m").await;
    let allowed =
        |vmid| rig.sim.vm_firewall(vmid).ipsets["ipfilter-net0"].entries.keys().cloned().collect::<Vec<_>>();
    assert_eq!(allowed(vm.vmid), ["192.0.2.10", "192.0.2.100", "192.0.2.50"]);
    assert_eq!(allowed(9000), ["192.0.2.50"]);
}

#[tokio::test(start_paused = true)]
async fn what_would_cut_the_node_off_and_cannot_be_mended_is_named() {
    let rig = with_firewall(VmFirewall::default().option("enable", "1").option("ipfilter", "1"));
    rig.add_machine("c", "m", template());
    let words = [
        "ipfilter drops what net0 sends from its DHCP address",
        "policy_in drops traffic to the kubelet (tcp/10250)",
    ];
    rig.says(mins(5), "m", "WaitingForBootstrap", &words).await;
    rig.settle().await;
    let provisioned = rig.condition::<PveMachine>("m", "VMProvisioned").unwrap().message;
    assert!(
        words.iter().all(|words| rig.has_told("m", words) && provisioned.contains(words)),
        "{provisioned}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_vm_is_tagged_with_its_cluster_and_role_unless_proxmox_forbids_that() {
    let rig = cluster();
    assert_eq!(
        rig.settled("m", json!({"tags": ["a"]})).await.get("tags"),
        Some("a;cluster-c;k8s;role-worker;v1.34")
    );

    let refusal = Fault::refuse(403, "Permission check failed (/, Sys.Modify for modifying tag 'cluster-c')");
    rig.sim.inject(
        Rule::when(|call| call.param("tags").is_some_and(|tags| tags.contains("cluster-c"))),
        refusal,
    );
    assert_eq!(rig.settled("strict", template()).await.get("tags"), Some("k8s;v1.34"));
    assert_eq!(rig.vms_made("strict"), 1);
}

#[tokio::test(start_paused = true)]
async fn every_disk_can_be_kept_out_of_backups() {
    let rig = cluster_in(ceph_world(), json!({}));
    let vm = rig.settled("m", json!({"backup": false, "dataDisks": [{"name": "d", "size": "1Gi"}]})).await;
    let disks: Vec<_> = vm.config.values().filter(|value| value.starts_with("shared:")).collect();
    assert!(disks.len() == 3 && disks.iter().all(|disk| disk.contains("backup=0")), "{disks:?}");
}

#[tokio::test(start_paused = true)]
async fn a_stopped_vm_in_a_backup_is_not_running() {
    let rig = cluster();
    let vm = rig.settled("m", template()).await;
    rig.sim.stop_vm(vm.vmid).unwrap();
    rig.sim.begin_backup(vm.vmid).unwrap();
    rig.says(mins(1), "m", "VMStopped", &["locked (backup)"]).await;
    assert_eq!(rig.vm_status("m")["state"], "stopped");
}
