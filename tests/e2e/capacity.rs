//! What the cluster autoscaler reads in order to scale from zero.

use anyhow::Result;
use capve_lab::{Lab, Object, scenario};
use pve_sim::VmSpec;
use serde_json::{Value, json};

use crate::support::cluster;

/// Creates an object of each kind that describes `machine`, and gives the kinds.
async fn describe(lab: &Lab, machine: Value) -> Result<[&'static str; 3]> {
    let specs = [
        ("PveMachineTemplate", json!({ "template": { "spec": machine } })),
        ("PveMachinePoolTemplate", json!({ "template": { "spec": { "template": machine } } })),
        ("PveMachinePool", json!({ "template": machine })),
    ];
    for (kind, spec) in &specs {
        let metadata = json!({ "name": "t", "labels": { "cluster.x-k8s.io/cluster-name": "c" } });
        let version = "infrastructure.cluster.x-k8s.io/v1alpha1";
        lab.create(&json!({ "apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec }))
            .await?;
    }
    Ok(specs.map(|(kind, _)| kind))
}

async fn wait_capacity(lab: &Lab, kind: &str, capacity: &Value) -> Result<Object> {
    lab.wait(kind, "t", &format!("to publish {capacity}"), |it| it["status"]["capacity"] == *capacity).await
}

#[test]
fn size_is_inherited_from_the_proxmox_template_and_gpus_are_counted() {
    scenario().run(async |lab| {
        cluster(lab).await?;
        let gpu = json!({ "mapping": "gpu", "resourceName": "nvidia.com/gpu" });
        let machine =
            json!({ "source": { "template": { "name": "k8s-template" } }, "pciDevices": [gpu, gpu] });
        let mut capacity =
            json!({ "cpu": "2", "memory": "2Gi", "ephemeral-storage": "10Gi", "nvidia.com/gpu": "2" });
        for kind in describe(lab, machine).await? {
            let object = wait_capacity(lab, kind, &capacity).await?;
            assert_eq!(
                object["status"]["nodeInfo"],
                json!({ "architecture": "amd64", "operatingSystem": "linux" })
            );
        }

        lab.patch("PveMachinePool", "t", json!({ "spec": { "template": { "memory": { "size": "6G" } } } }))
            .await?;
        capacity["memory"] = json!("6Gi");
        wait_capacity(lab, "PveMachinePool", &capacity).await?;
        assert_eq!(lab.pve.write_count(), 0);
        Ok(())
    });
}

#[test]
fn image_needs_no_proxmox() {
    scenario().run(async |lab| {
        let machine = json!({ "source": { "image": { "url": "https://example.com/a.img" } }, "cpu": { "cores": 3, "sockets": 2 } });
        for kind in describe(lab, machine).await? {
            wait_capacity(lab, kind, &json!({ "cpu": "6", "memory": "4Gi", "ephemeral-storage": "20Gi" })).await?;
        }
        assert_eq!(lab.pve.call_count(), 0);
        Ok(())
    });
}

#[test]
fn missing_template_is_reported_and_found_when_it_comes() {
    scenario().run(async |lab| {
        cluster(lab).await?;
        describe(lab, json!({ "source": { "template": { "name": "late" } } })).await?;
        lab.wait_event("t", "no template has the name late").await?;

        lab.pve.add_vm(VmSpec::template(9001, "pve2", "late", "local-lvm").set("cores", "7"))?;
        lab.wait("PveMachineTemplate", "t", "to have 7 CPUs", |it| it.text("/status/capacity/cpu") == "7")
            .await
            .map(drop)
    });
}
