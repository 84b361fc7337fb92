//! Nodes whose kubelet sets no providerID.

use anyhow::Result;
use capve_lab::{Lab, Object, scenario};
use pve_sim::{Outcome, Script};
use serde_json::{Value, json};

use crate::support::cluster;

/// A machine whose guest registers nothing, and a Node for it that is made by hand.
async fn machine_with_node(lab: &Lab, name: &str, spec: Value) -> Result<Object> {
    lab.machine("c", name).create().await?;
    let ours = lab.wait_reason("PveMachine", name, "WaitingForBootstrap").await?;
    let uuid = ours.text("/spec/providerID").trim_start_matches("proxmox://");
    let status = json!({ "nodeInfo": { "systemUUID": uuid.to_uppercase() } });
    let node = json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": uuid }, "spec": spec, "status": status });
    lab.workload().create(&node).await
}

#[test]
fn node_gets_it_from_us_unless_a_cloud_provider_is_to_come() {
    scenario().run(async |lab| {
        lab.pve.guests(|_| Script::new(Outcome::Hangs));
        cluster(lab).await?;
        let taint =
            json!({ "key": "node.cloudprovider.kubernetes.io/uninitialized", "effect": "NoSchedule" });
        let tainted = machine_with_node(lab, "tainted", json!({ "taints": [taint] })).await?;
        let bare = machine_with_node(lab, "bare", json!({})).await?;

        lab.wait("Machine", "bare", "to find its Node", |it| it.text("/status/nodeRef/name") == bare.name())
            .await?;
        assert_eq!(lab.workload().get("Node", tainted.name()).await?.text("/spec/providerID"), "");

        lab.workload().patch("Node", tainted.name(), json!({ "spec": { "taints": null } })).await?;
        lab.wait_event("tainted", "ProviderIDSet").await.map(drop)
    });
}
