//! Machines that Proxmox would refuse, or that would be made and could not work.

use super::*;

/// A kubeadm control plane and workers, each with a template of its own that says `machine`.
fn kubeadm_cluster(machine: Value, ignored: &[&str]) -> Vec<Value> {
    let mut objects = cluster(json!({}), machine, 1);
    objects[2]["spec"]["template"]["spec"]["bootstrap"] =
        json!({ "configRef": { "kind": "KubeadmConfigTemplate", "name": "c" } });
    let mut template = objects[1].clone();
    template["metadata"]["name"] = "cp".into();
    let control_plane = json!({
        "machineTemplate": { "spec": { "infrastructureRef": { "kind": "PveMachineTemplate", "name": "cp" } } },
        "kubeadmConfigSpec": { "initConfiguration": { "nodeRegistration": { "ignorePreflightErrors": ignored } } },
    });
    objects.extend([template, object("KubeadmControlPlane", control_plane)]);
    objects
}

#[tokio::test]
async fn each_machine_that_cannot_work_gives_one_failure() {
    let mut world = World::homelab(Version::V9);
    world.vms.push(VmSpec::template(9001, "pve1", "small", "shared").set("cores", "1"));
    let proxmox = Proxmox::start(&world).await;
    let stock = json!({ "image": { "url": "https://cloud-images.ubuntu.com/a.img" } });
    for (machine, expected) in [
        (
            json!({ "memory": { "size": "8Mi" } }),
            "PveMachineTemplate c, PveMachineTemplate cp: memory.size: 8Mi",
        ),
        (json!({ "memory": { "size": "1700Mi" } }), "cp: memory.size: 1.7Gi is less than kubeadm demands"),
        (json!({ "cpu": { "cores": 1 } }), "cp: cpu.cores: kubeadm refuses"),
        (json!({ "source": { "template": { "vmid": 9001 } } }), "cp: cpu.cores: kubeadm refuses"),
        (json!({ "source": stock, "rootDisk": { "size": "2Gi" } }), "2Gi cannot hold Kubernetes"),
        (json!({ "cpu": { "type": "pentium9" } }), "cpu.type: pentium9 is unknown"),
        (json!({ "cpu": { "type": "epyc" } }), "write EPYC"),
        (json!({ "machineType": "q35-9" }), "machineType: q35-9 is none"),
        (json!({ "interfaces": [{ "model": "e100" }] }), "interfaces.model: e100 is none"),
        (json!({ "interfaces": [{ "vlan": 0 }] }), "vlan must be from 1 to 4094, or be left out"),
        (json!({ "interfaces": [{ "bridge": "lan" }] }), "pve1, pve2, pve3 have no bridge lan"),
    ] {
        let failed = proxmox.findings("failed", &kubeadm_cluster(machine, &[])).await;
        assert!(
            matches!(&failed[..], [one] if text(one, "message").contains(expected)),
            "{expected}: {failed:?}"
        );
    }
}

#[tokio::test]
async fn small_machines_that_can_work_pass() {
    let proxmox = Proxmox::start(&World::homelab(Version::V9)).await;
    let small = json!({ "cpu": { "cores": 1 }, "memory": { "size": "1Gi" } });
    let own_image = json!({ "image": { "url": "https://example.com/a.img" } });
    for manifests in [
        cluster(json!({}), small.clone(), 1),
        kubeadm_cluster(small, &["NumCPU", "Mem"]),
        kubeadm_cluster(json!({ "cpu": { "cores": 1, "sockets": 2, "type": "HOST" } }), &[]),
        kubeadm_cluster(json!({ "source": own_image, "rootDisk": { "size": "1Gi" } }), &[]),
        kubeadm_cluster(json!({ "storage": null, "interfaces": [{ "vlan": null, "model": "E1000" }] }), &[]),
    ] {
        assert_eq!(proxmox.findings("failed", &manifests).await, [] as [Value; 0]);
    }
}

#[tokio::test]
async fn a_pod_range_must_not_take_in_the_bridge_s_subnet() {
    let proxmox = Proxmox::start(&World::homelab(Version::V9)).await;
    let on = |nic: Value| {
        let pods = json!({ "pods": { "cidrBlocks": ["192.0.0.0/16"] } });
        let spec =
            json!({ "clusterNetwork": pods, "infrastructureRef": { "kind": "PveCluster", "name": "c" } });
        [cluster(json!({}), json!({ "interfaces": [nic] }), 1), vec![object("Cluster", spec)]].concat()
    };
    let failed = proxmox.findings("failed", &on(json!({}))).await;
    assert!(
        matches!(&failed[..], [one] if text(one, "message").contains("192.0.2.0/24 of vmbr0")),
        "{failed:?}"
    );
    assert_eq!(proxmox.findings("failed", &on(json!({ "vlan": 20 }))).await, [] as [Value; 0]);
}

#[tokio::test]
async fn a_failure_domain_needs_a_host() {
    let domains = json!([{ "name": "a", "hosts": ["PVE1"] }, { "name": "b", "hosts": ["pve9"] }]);
    let manifests = cluster(json!({ "failureDomains": domains }), json!({}), 1);
    let failed = failures(&World::homelab(Version::V9), &manifests).await;
    assert!(matches!(&failed[..], [one] if text(one, "message").contains("b has none")), "{failed:?}");
}

#[tokio::test]
async fn files_are_not_advised_on_a_storage_that_cannot_hold_them() {
    let mut world = World::homelab(Version::V9);
    world.storages.push(Storage::shared("ceph", StorageKind::Rbd, &["images", "rootdir"]));
    let failed = failures(&world, &cluster(json!({ "seedStorage": "ceph" }), json!({}), 1)).await;
    let message = text(&failed[0], "message");
    assert!(
        message.contains("name one that does, of [local, shared]") && !message.contains("pvesm"),
        "{message}"
    );
    assert_eq!((failed.len(), &failed[0]["mend"]), (1, &Value::Null));
}

#[tokio::test]
async fn hosts_that_refuse_a_machine_for_one_reason_share_a_warning() {
    let mut world = World::homelab(Version::V9);
    world.vms = vec![VmSpec::template(9000, "pve1", "k8s", "local-lvm")];
    let mut warnings =
        Proxmox::start(&world).await.findings("warning", &cluster(json!({}), json!({}), 1)).await;
    warnings.retain(|warning| warning["check"] == "machine");
    assert!(
        matches!(&warnings[..], [one] if text(one, "message").contains("on pve2, pve3: no copy")),
        "{warnings:?}"
    );
}
