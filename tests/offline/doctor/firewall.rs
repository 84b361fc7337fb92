//! Security groups that do not exist, and firewalls that would cut a machine off.

use pve_sim::{Firewall, Settings, VmFirewall};

use super::*;

/// The template's NIC goes through `firewall`, and the security group `kubelet` admits that alone.
async fn proxmox(firewall: VmFirewall) -> Proxmox {
    let mut world = World::homelab(Version::V9);
    world.vms[0].config.insert("net0".into(), "virtio=BC:24:11:00:00:01,bridge=vmbr0,firewall=1".into());
    let rule = [("type", "in"), ("action", "ACCEPT"), ("proto", "tcp"), ("dport", "10250"), ("enable", "1")];
    world.firewall =
        Firewall::default().enabled().group("kubelet", [Settings::from(rule)]).vm(9000, firewall);
    Proxmox::start(&set_up(world, &[]).unwrap()).await
}

fn in_groups(groups: &[&str]) -> Vec<Value> {
    cluster(json!({}), json!({ "firewall": { "securityGroups": groups } }), 1)
}

#[tokio::test]
async fn a_missing_group_is_the_only_finding() {
    let (proxmox, manifests) = (proxmox(VmFirewall::default()).await, in_groups(&["k8z"]));
    let failed = proxmox.messages("failed", "firewall", &manifests).await;
    assert!(matches!(&failed[..], [one] if one.contains("no security group k8z")), "{failed:?}");
    assert_eq!(proxmox.messages("warning", "firewall", &manifests).await, [""; 0]);
}

#[tokio::test]
async fn each_role_needs_its_own_ports() {
    let proxmox = proxmox(VmFirewall::default()).await;
    let worker = in_groups(&["Kubelet"]);
    assert_eq!(proxmox.messages("warning", "firewall", &worker).await, [""; 0]);

    let mut control_plane = worker.clone();
    let reference = json!({ "infrastructureRef": { "kind": "PveMachineTemplate", "name": "c" } });
    control_plane[2] = object("KThreesControlPlane", json!({ "machineTemplate": { "spec": reference } }));
    control_plane[2]["apiVersion"] = "controlplane.cluster.x-k8s.io/v1beta2".into();
    let machine = json!({ "firewall": { "securityGroups": ["kubelet"] } });
    let spec = json!({ "controlPlaneEndpoint": { "host": "127.0.0.1" }, "loadBalancer": { "prefix": 8, "machine": machine } });
    for (manifests, closed) in [
        (control_plane, "to the API server (tcp/6443), etcd (tcp/2380):"),
        (vec![object("PveCluster", spec)], "to the API server (tcp/6443):"),
    ] {
        let warnings = proxmox.messages("warning", "firewall", &manifests).await;
        assert!(matches!(&warnings[..], [one] if one.contains(closed)), "{warnings:?}");
    }
    proxmox.sim.assert_conforms();
}

#[tokio::test]
async fn an_inherited_ipfilter_is_a_problem_only_with_dhcp() {
    let open = VmFirewall::default().option("enable", "1").option("policy_in", "ACCEPT");
    let proxmox = proxmox(open.ipset("ipfilter-net0", &["192.0.2.50"])).await;
    let warnings = proxmox.messages("warning", "firewall", &cluster(json!({}), json!({}), 1)).await;
    assert!(matches!(&warnings[..], [one] if one.contains("ipfilter-net0")), "{warnings:?}");

    let pool = json!({ "apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "c" });
    let fixed = cluster(json!({}), json!({ "interfaces": [{ "addressesFromPools": [pool] }] }), 1);
    assert_eq!(proxmox.messages("warning", "firewall", &fixed).await, [""; 0]);
}
