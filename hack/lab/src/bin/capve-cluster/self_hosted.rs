//! Scenario 5: the cluster runs the released provider, is moved into itself, and makes a worker.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use capve_lab::real::{CLUSTER, RealCluster, RealLab};
use capve_lab::{Kube, command, eventually, output};
use serde_json::json;

const PROVIDER_NAMESPACE: &str = "capve-system";

pub async fn run(lab: &RealLab) -> Result<()> {
    lab.cluster_template().generate_unchanged().await?.create().await?;
    let mut cluster = RealCluster::connect(lab).await?;
    cluster.wait_nodes(1).await?;
    let _way_to_proxmox = cluster.install_managers().await?;
    lab.say("Cluster API and capve run in the cluster");

    move_cluster(lab, &lab.plane.kubeconfig(), cluster.kubeconfig()).await?;
    ensure!(lab.list("PveMachine").await?.is_empty(), "a PveMachine stayed behind");
    // From here on, only the cluster's own provider can act.
    lab.controller().terminate().await?;
    cluster.management = cluster.in_namespace(lab.namespace());
    lab.say("The cluster is moved into itself, and the outer provider is stopped");

    let one_worker = json!({ "spec": { "replicas": 1 } });
    cluster.management.patch("MachineDeployment", &format!("{CLUSTER}-workers"), one_worker).await?;
    cluster.wait_nodes(2).await?;
    ensure_provider_behaved(&cluster).await?;

    // A cluster cannot delete itself.
    lab.start_controller(&[]).await?;
    move_cluster(lab, cluster.kubeconfig(), &lab.plane.kubeconfig()).await?;
    cluster.management = Kube::clone(lab);
    lab.say("The cluster is moved back out");
    cluster.wait_nodes(2).await?;
    ensure!(lab.pve.created_vms().iter().all(|vm| vm.boots <= 1), "a VM was restarted on the way");
    Ok(())
}

async fn move_cluster(lab: &RealLab, from: &Path, to: &Path) -> Result<()> {
    let clusterctl = |flags: &[&str]| {
        let mut clusterctl = command("clusterctl");
        clusterctl.args(["move", "--namespace", lab.namespace()]).args(flags);
        clusterctl.arg("--kubeconfig").arg(from).arg("--to-kubeconfig").arg(to);
        output(clusterctl)
    };
    eventually("the cluster to be fit to move", async || clusterctl(&["--dry-run"]).await).await?;
    clusterctl(&[]).await.map(drop)
}

/// Its probes have never failed it, and its RBAC has refused it nothing.
async fn ensure_provider_behaved(cluster: &RealCluster<'_>) -> Result<()> {
    let pods = cluster.in_namespace(PROVIDER_NAMESPACE).list("Pod").await?;
    let [pod] = &pods[..] else { bail!("the provider has {} Pods", pods.len()) };
    let status = &pod["status"]["containerStatuses"][0];
    ensure!(pod.is("Ready") && status["restartCount"] == 0, "the provider's container is unwell: {status}");

    let log = cluster.kubectl(&["logs", "--namespace", PROVIDER_NAMESPACE, pod.name()]).await?;
    let alarming = ["panicked at", "is forbidden", pve_sim::TOKEN_SECRET];
    match log.lines().find(|line| alarming.iter().any(|text| line.contains(text))) {
        Some(line) => bail!("the provider logged: {line}"),
        None => Ok(()),
    }
}
