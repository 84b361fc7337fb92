//! Which host a VM gets.

use capve::{
    api::{PveCluster, PveMachine},
    capi::Machine,
};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use pve_sim::{Fault, Gate, PciMapping, Rule, VmSpec};
use serde_json::json;

use super::{clones, cluster, cluster_in};
use crate::rig::*;

async fn hosts_of<const N: usize>(rig: &Rig, machines: [&str; N]) -> [String; N] {
    rig.run_until(mins(2), |rig| machines.iter().all(|name| rig.is_ready(name))).await;
    let mut hosts = machines.map(|name| rig.vm(name).unwrap().host);
    hosts.sort();
    hosts
}

#[tokio::test(start_paused = true)]
async fn stopped_guests_and_templates_take_no_memory() {
    let mut world = world();
    world.vms.push(VmSpec::vm(200, "pve1", "stopped", "local-lvm").set("memory", "60000"));
    world.vms.push(VmSpec::template(201, "pve1", "huge", "local-lvm").set("memory", "60000"));
    world.vms.push(VmSpec::vm(202, "pve1", "running", "local-lvm").set("memory", "16384").running());
    let rig = cluster_in(world, json!({"hosts": ["pve1"]}));
    let large = json!({"memory": {"size": "32Gi"}});
    rig.settled("fits", large.clone()).await;

    rig.add_machine("c", "m", large);
    rig.says(mins(1), "m", "WaitingForCapacity", &["48Gi of memory in use + 32Gi wanted", "100% of 64Gi"])
        .await;
    rig.kube.patch::<PveCluster>("c", json!({"spec": {"placement": {"maxMemoryPercent": 150}}}));
    rig.ready_vm("m").await;
}

#[tokio::test(start_paused = true)]
async fn machines_in_flight_count() {
    let rig = cluster();
    let names = ["a", "b", "d", "e"];
    names.iter().for_each(|name| rig.add_machine("c", name, json!({"memory": {"size": "40Gi"}})));
    rig.run_for(mins(2)).await;

    let mut reasons = names.map(|name| rig.reason(name));
    reasons.sort();
    assert_eq!(reasons, ["Ready", "Ready", "Ready", "WaitingForCapacity"]);
}

#[tokio::test(start_paused = true)]
async fn with_one_host_off_the_others_are_used() {
    let rig = cluster();
    rig.sim.host_off("pve2").unwrap();
    for name in ["a", "b", "d", "e"] {
        rig.add_machine("c", name, template());
    }
    rig.add_machine("c", "pinned", json!({"hosts": ["pve2"]}));
    assert_eq!(hosts_of(&rig, ["a", "b", "d", "e"]).await, ["pve1", "pve1", "pve3", "pve3"]);
    rig.says(secs(1), "pinned", "HostUnreachable", &["pve2: offline"]).await;

    rig.sim.host_on("pve2").unwrap();
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn three_control_plane_machines_get_three_hosts_although_one_has_most_room() {
    let mut world = world();
    world.hosts[0].memory_mib *= 8;
    let rig = cluster_in(world, json!({}));
    for name in ["a", "b", "d"] {
        rig.add_control_plane("c", name, template());
    }
    assert_eq!(hosts_of(&rig, ["a", "b", "d"]).await, ["pve1", "pve2", "pve3"]);
}

#[tokio::test(start_paused = true)]
async fn failure_domains_are_published_and_honoured() {
    let domains = json!([
        {"name": "rack-a", "hosts": ["pve1", "pve2"]},
        {"name": "rack-b", "hosts": ["pve3"], "controlPlane": false},
    ]);
    let rig = cluster_in(world(), json!({"failureDomains": domains}));
    for (name, domain) in [("a", "rack-b"), ("b", "rack-b"), ("lost", "rack-z")] {
        rig.add_machine("c", name, template());
        rig.kube.patch::<Machine>(name, json!({"spec": {"failureDomain": domain}}));
    }
    assert_eq!(hosts_of(&rig, ["a", "b"]).await, ["pve3", "pve3"]);
    assert_eq!(rig.kube.json::<PveMachine>("a").unwrap()["status"]["failureDomain"], "rack-b");
    assert_eq!(
        rig.kube.json::<PveCluster>("c").unwrap()["status"]["failureDomains"],
        json!([{"name": "rack-a", "controlPlane": true}, {"name": "rack-b", "controlPlane": false}])
    );
    rig.says(secs(1), "lost", "InvalidConfiguration", &["failure domain rack-z"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_gpu_is_attached_by_its_mapping_on_a_host_that_has_one_free() {
    let mut world = world();
    let devices = [("pve2".into(), 1), ("pve3".into(), 2)].into();
    world.pci_mappings.push(PciMapping { id: "gpu".into(), devices, mdev: false });
    world.vms.push(VmSpec::vm(200, "pve3", "desktop", "local-lvm").set("hostpci0", "mapping=gpu").running());
    let rig = cluster_in(world, json!({}));
    let spec =
        json!({"machineType": "q35", "firmware": "UEFI", "pciDevices": [{"mapping": "gpu", "pcie": true}]});
    for name in ["a", "b"] {
        rig.add_machine("c", name, spec.clone());
    }
    assert_eq!(hosts_of(&rig, ["a", "b"]).await, ["pve2", "pve3"]);
    assert!(rig.vm("a").unwrap().config["hostpci0"].contains("mapping=gpu"));

    rig.add_machine("c", "m", spec);
    rig.says(mins(1), "m", "WaitingForCapacity", &["pve2: 1 of 1 gpu", "pve3: 2 of 2 gpu"]).await;
    rig.sim.stop_vm(200).unwrap();
    assert_eq!(rig.ready_vm("m").await.host, "pve3");
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn workers_do_not_pile_up_on_a_host_that_is_in_no_failure_domain() {
    let domains = json!([{"name": "a", "hosts": ["pve1"]}, {"name": "b", "hosts": ["pve2"]}]);
    let rig = cluster_in(world(), json!({"failureDomains": domains}));
    let names = ["a", "b", "d", "e", "f", "g"];
    names.iter().for_each(|name| rig.add_machine("c", name, template()));
    assert_eq!(hosts_of(&rig, names).await, ["pve1", "pve1", "pve2", "pve2", "pve3", "pve3"]);
}

#[tokio::test(start_paused = true)]
async fn two_spellings_of_one_proxmox_share_its_room() {
    let rig = cluster_in(world(), json!({"hosts": ["pve1"]}));
    // One failure to tell which Proxmox it is must not be the last word.
    let certificates = Rule::on("GET", "/nodes/*/certificates/info").nth(1);
    rig.sim.inject(certificates, Fault::refuse(500, "ipcc_send_rec[1] failed: Connection refused"));
    rig.add_cluster("other/c", json!({"hosts": ["pve1"]}));
    let url = ByteString("https://proxmox.example:8006".into());
    rig.kube.patch::<Secret>("other/pve", json!({"data": {"url": url}}));
    rig.run_for(secs(30)).await;
    for (cluster, name) in [("c", "m"), ("other/c", "other/m")] {
        rig.add_machine(cluster, name, json!({"memory": {"size": "40Gi"}}));
    }
    rig.run_for(mins(2)).await;

    let mut reasons = ["m", "other/m"].map(|name| rig.reason(name));
    reasons.sort();
    assert_eq!(reasons, ["Ready", "WaitingForCapacity"]);
}

#[tokio::test(start_paused = true)]
async fn machines_that_queue_for_a_host_are_cloned_in_their_order_of_arrival() {
    let rig = cluster_in(world(), json!({"hosts": ["pve1"]}));
    let gates = [(); 4].map(|()| Gate::new());
    for (gate, name) in gates.iter().zip(["m1", "m2", "m3", "m4"]) {
        rig.sim.inject(clones().nth(1), Fault::HoldTask(gate.clone()));
        rig.add_machine("c", name, template());
        rig.run_until(mins(1), |rig| rig.vms_made(name) == 1).await;
    }
    for name in ["z", "n", "a"] {
        rig.add_machine("c", name, template());
        rig.run_for(secs(5)).await;
    }
    gates[0].release();
    for (count, made) in [[1, 0, 0], [1, 1, 0], [1, 1, 1]].into_iter().enumerate() {
        let made_now = |rig: &Rig| ["z", "n", "a"].map(|name| rig.vms_made(name));
        rig.run_until(mins(1), |rig| made_now(rig).iter().sum::<usize>() > count).await;
        assert_eq!(made_now(&rig), made);
    }
}
