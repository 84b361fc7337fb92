//! Scenario 1: the default template gives working Nodes, and a machine with a real fault is explained and replaced.

use anyhow::{Context, Result, bail, ensure};
use capve_lab::Object;
use capve_lab::real::{CLUSTER, Quirk, RealCluster, RealLab};

use crate::service;

/// An image that was taken from a former Node has this, and kubeadm refuses to join over it.
const LEFTOVER: &str = "/etc/kubernetes/pki/ca.crt";
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

pub async fn run(lab: &RealLab) -> Result<()> {
    lab.give_next_worker(Quirk::File { path: LEFTOVER, content: "The certificate of another cluster.\n" });
    lab.cluster_template().workers(2).generate_unchanged().await?.create().await?;
    let mut cluster = RealCluster::connect(lab).await?;
    cluster.expected_failures = 1;
    let nodes = cluster.wait_nodes(3).await?;

    ensure_failure_was_explained(lab).await?;
    nodes.iter().try_for_each(|node| ensure_zone_is_host(lab, node))?;
    let workers: Vec<_> =
        nodes.iter().filter(|node| node["metadata"]["labels"][CONTROL_PLANE].is_null()).collect();
    let [server, client] = workers[..] else { bail!("there are {} workers", workers.len()) };
    service::create(&cluster, server, client).await?;
    service::reach(&cluster, server).await?;
    lab.wait("Cluster", CLUSTER, "to be Available", |cluster| cluster.is("Available")).await.map(drop)
}

async fn ensure_failure_was_explained(lab: &RealLab) -> Result<()> {
    let infrastructure = lab.get("PveCluster", CLUSTER).await?;
    let failure = infrastructure.items("/status/recentFailures").first().context("no machine failed")?;
    let failure = Object(failure.clone());
    let [machine, reason, cause, message] =
        ["/machine", "/reason", "/cause", "/message"].map(|at| failure.text(at));
    ensure!(
        (reason, cause) == ("BootstrapFailed", "KubeadmPreflightFailed") && message.contains(LEFTOVER),
        "the failure is not put down to {LEFTOVER}: {}",
        *failure
    );
    ensure!(
        lab.list("PveMachine").await?.iter().all(|other| other.name() != machine),
        "{machine} is still there"
    );
    ensure!(lab.pve.vm_named(machine).is_none(), "the VM of {machine} is still there");
    lab.say(&format!("{machine} was replaced after {reason}: {message}"));
    Ok(())
}

/// The Proxmox CSI plugin finds a Node's host by this label.
fn ensure_zone_is_host(lab: &RealLab, node: &Object) -> Result<()> {
    let vm = lab.pve.vm_named(node.name()).with_context(|| format!("{} has no VM", node.name()))?;
    let zone = &node["metadata"]["labels"]["topology.kubernetes.io/zone"];
    ensure!(*zone == *vm.host, "{} is on {}, but its zone is {zone}", node.name(), vm.host);
    Ok(())
}
