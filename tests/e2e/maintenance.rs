//! Draining a host with `capve drain`, under real Cluster API.

use anyhow::{Context, Result, ensure};
use capve_lab::{Lab, Object, eventually, scenario};
use pve_sim::{PciMapping, Version, World};
use serde_json::json;

use crate::support::{cluster, ready_machine, vms_ever_created};

const ZONE: &str = "topology.kubernetes.io/zone";

on_proxmox_8_and_9!(vm_with_shared_disks_migrates_and_its_node_follows);

async fn vm_with_shared_disks_migrates_and_its_node_follows(lab: &Lab) -> Result<()> {
    cluster(lab).await?;
    let before = lab.vm_of(&ready_machine(lab, "m").await?)?;
    let machine = lab.wait_running(1).await?.remove(0);
    let (workload, node) = (lab.workload(), machine.text("/status/nodeRef/name"));
    workload.patch("Node", node, json!({ "metadata": { "labels": { ZONE: before.host } } })).await?;

    lab.capve_output(&["drain", &before.host, "--timeout", "4m"], 0).await?;
    let ours = lab.get("PveMachine", "m").await?;
    let after = lab.vm_of(&ours)?;
    assert!(after.host != before.host && after.boots == 1 && vms_ever_created(lab) == 1, "{after:?}");
    assert_eq!(ours["metadata"]["labels"]["pve.infrastructure.cluster.x-k8s.io/host"], after.host);
    let is_in = |host: String| move |node: &Object| node["metadata"]["labels"][ZONE] == host;
    workload.wait("Node", node, "to follow its VM", is_in(after.host)).await?;

    lab.capve_output(&["uncordon", &before.host], 0).await?;
    lab.pve.start_migration(before.vmid, &before.host)?;
    workload.wait("Node", node, "to follow a person's migration", is_in(before.host)).await.map(drop)
}

#[test]
fn machine_that_cannot_leave_is_named_and_stays() {
    scenario().run(async |lab| {
        cluster(lab).await?;
        lab.machine("c", "m").spec("PveMachine", json!({ "storage": "local-lvm" })).create().await?;
        let vm = lab.vm_of(&lab.wait_ready("PveMachine", "m").await?)?;
        let said = lab.capve_output(&["drain", &vm.host, "--timeout", "4m"], 1).await?;
        assert!(said.contains("CannotLeave") && said.contains("scsi0 (local-lvm:"), "{said}");
        assert!(lab.pve.vm(vm.vmid).is_some_and(|now| now.running && now.host == vm.host));
        Ok(())
    });
}

#[test]
fn pinned_machines_are_replaced_the_new_one_first_on_proxmox_8() {
    replaces_pinned_machines(Version::V8);
}

#[test]
fn pinned_machines_are_replaced_the_new_one_first_on_proxmox_9() {
    replaces_pinned_machines(Version::V9);
}

/// Three control-plane machines on local disks, each host a failure domain, and a worker with a GPU.
fn replaces_pinned_machines(version: Version) {
    let hosts = ["pve1", "pve2", "pve3"];
    let gpu =
        PciMapping { id: "gpu".into(), devices: hosts.map(|host| (host.into(), 1)).into(), mdev: false };
    scenario().world(World { pci_mappings: vec![gpu], ..World::homelab(version) }).run(async |lab| {
        let template = |spec| json!({ "spec": { "template": { "spec": spec } } });
        let draft = lab.template("c").flavor("vm-template").control_planes(3).workers(1).generate().await?;
        draft
            .spec(
                "PveCluster",
                json!({ "failureDomains": hosts.map(|host| json!({ "name": host, "hosts": [host] })) }),
            )
            .patch_named("PveMachineTemplate", "control-plane", template(json!({ "storage": "local-lvm" })))
            .patch_named(
                "PveMachineTemplate",
                "workers",
                template(json!({ "pciDevices": [{ "mapping": "gpu" }] })),
            )
            .create()
            .await?;
        lab.wait_running(4).await?;
        let host =
            lab.pve.created_vms().into_iter().find(|vm| vm.get("hostpci0").is_some()).context("no GPU")?.host;

        let drained = async { lab.capve_output(&["drain", &host, "--timeout", "8m"], 0).await };
        tokio::select! {
            said = drained => ensure!(said?.contains("Replacing"), "no replacement was shown"),
            shortage = watch_for_shortage(lab) => return shortage,
        }
        lab.wait_running(4).await?;
        assert!(lab.pve.created_vms().iter().all(|vm| vm.host != host));
        assert_eq!(vms_ever_created(lab), 6);
        eventually("the Nodes of the old machines to go", async || {
            ensure!(lab.workload().list("Node").await?.len() == 4, "some are left");
            Ok(())
        })
        .await
    });
}

/// Ends only with an error: when fewer machines serve than the cluster has replicas.
async fn watch_for_shortage(lab: &Lab) -> Result<()> {
    loop {
        let machines = lab.list("Machine").await?;
        let serves = |machine: &&Object| {
            machine["metadata"]["deletionTimestamp"].is_null() && machine["status"]["nodeRef"].is_object()
        };
        for (role, replicas) in [("control-plane", 3), ("workers", 1)] {
            let count =
                machines.iter().filter(serves).filter(|machine| machine.name().contains(role)).count();
            ensure!((replicas..=replicas + 1).contains(&count), "{count} machines of the {role} serve");
        }
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    }
}
