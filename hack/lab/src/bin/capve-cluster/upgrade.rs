//! Scenario 3: an upgrade by one minor version, and then a power cut.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use capve_lab::real::{CLUSTER, RealCluster, RealLab};
use capve_lab::{Object, eventually};
use serde_json::{Value, json};

use crate::service;

const OLD: &str = "v1.33.4";
const NEW: &str = "v1.34.3";

/// The time of the semaphore would move if cloud-init ran the bootstrap commands again.
const GUEST_IDENTITY: &str = "hostname; cat /etc/machine-id /var/lib/cloud/data/instance-id
    cat /etc/ssh/ssh_host_ed25519_key.pub; stat -c %y /var/lib/cloud/instance/sem/config_scripts_user";

pub async fn run(lab: &RealLab) -> Result<()> {
    let template = lab.cluster_template().workers(1).variable("KUBERNETES_VERSION", OLD);
    template.generate_unchanged().await?.create().await?;
    let cluster = RealCluster::connect(lab).await?;
    cluster.wait_nodes_that(2, &format!("run {OLD}"), |node| kubelet_version(node) == OLD).await?;

    let nodes = upgrade(&cluster).await?;
    service::create(&cluster, &nodes[0], &nodes[1]).await?;
    service::reach(&cluster, &nodes[0]).await?;
    cut_power(&cluster, &nodes).await?;
    service::reach(&cluster, &nodes[0]).await
}

async fn upgrade(cluster: &RealCluster<'_>) -> Result<Vec<Object>> {
    let (lab, version) = (cluster.lab, json!({ "version": NEW }));
    lab.say(&format!("Upgrading to {NEW}"));
    lab.patch("KubeadmControlPlane", &format!("{CLUSTER}-control-plane"), json!({ "spec": version })).await?;
    // Cluster API holds the workers back until the control plane is done.
    let workers = json!({ "spec": { "template": { "spec": version } } });
    lab.patch("MachineDeployment", &format!("{CLUSTER}-workers"), workers).await?;
    let nodes =
        cluster.wait_nodes_that(2, &format!("run {NEW}"), |node| kubelet_version(node) == NEW).await?;

    let server = Object(serde_json::from_str(&cluster.kubectl(&["get", "--raw", "/version"]).await?)?);
    ensure!(server.text("/gitVersion") == NEW, "the API server runs {}", server.text("/gitVersion"));
    Ok(nodes)
}

async fn cut_power(cluster: &RealCluster<'_>, nodes: &[Object]) -> Result<()> {
    let lab = cluster.lab;
    wait_for_spent_seeds(lab).await?;
    let before = identities(lab, nodes).await?;
    let boots: Vec<_> = nodes.iter().map(boot_id).collect();

    lab.say("Cutting the power of every host with a machine");
    let hosts: BTreeSet<_> = lab.pve.created_vms().into_iter().map(|vm| vm.host).collect();
    hosts.iter().try_for_each(|host| lab.pve.host_off(host))?;
    hosts.iter().try_for_each(|host| lab.pve.host_on(host))?;

    let nodes =
        cluster.wait_nodes_that(2, "have booted again", |node| !boots.contains(&boot_id(node))).await?;
    for node in &nodes {
        let done = async || lab.guest(node.name())?.shell("test -e /run/cloud-init/result.json").await;
        eventually("cloud-init to finish", done).await?;
    }
    let after = identities(lab, &nodes).await?;
    ensure!(before == after, "before the power cut: {before:#}\nafter it: {after:#}");
    lab.say("Machines, VMs, Nodes, addresses and host keys are the same");
    Ok(())
}

/// Waits until capve has taken the bootstrap data off the CDs, so that the guests boot without it.
async fn wait_for_spent_seeds(lab: &RealLab) -> Result<()> {
    eventually("bootstrap data to leave Proxmox", async || {
        let vms = lab.pve.created_vms();
        let mut user_data = vms.iter().filter_map(|vm| lab.pve.seed(vm.vmid)?.text("user-data"));
        ensure!(!user_data.any(|data| data.contains("kubeadm")), "a seed still has some");
        Ok(())
    })
    .await
}

/// All that a power cut must leave as it is.
async fn identities(lab: &RealLab, nodes: &[Object]) -> Result<Value> {
    let mut all = Vec::new();
    for node in nodes {
        let vm = lab.pve.vm_named(node.name()).with_context(|| format!("{} has no VM", node.name()))?;
        let machine = lab.get("Machine", node.name()).await?;
        all.push(json!({
            "machine": [machine["metadata"]["uid"], machine["spec"]["providerID"]],
            "vm": [vm.vmid, vm.incarnation],
            "node": [node["metadata"]["uid"], node["status"]["addresses"]],
            "guest": lab.guest(node.name())?.shell(GUEST_IDENTITY).await?,
        }));
    }
    Ok(all.into())
}

fn kubelet_version(node: &Object) -> &str {
    node.text("/status/nodeInfo/kubeletVersion")
}

fn boot_id(node: &Object) -> &str {
    node.text("/status/nodeInfo/bootID")
}
