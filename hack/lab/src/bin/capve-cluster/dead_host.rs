//! Scenario 6: the host of a control-plane machine dies, and comes back after the cluster has mended itself.

use anyhow::{Context, Result, ensure};
use capve_lab::Object;
use capve_lab::real::{CLUSTER, RealCluster, RealLab};
use serde_json::json;

use crate::control_plane::wait_for_etcd;

/// The template is unchanged but for its two waits of ten minutes.
pub async fn run(lab: &RealLab) -> Result<()> {
    let unhealthy = json!([{ "type": "Ready", "status": "Unknown", "timeoutSeconds": 30 }]);
    (lab.cluster_template().control_planes(3).generate_unchanged().await?)
        .spec("MachineHealthCheck", json!({ "checks": { "unhealthyNodeConditions": unhealthy } }))
        .spec("PveMachineTemplate", json!({ "template": { "spec": { "timeouts": { "hostDown": "30s" } } } }))
        .create()
        .await?;
    let cluster = RealCluster::connect(lab).await?;
    wait_for_etcd(lab, &cluster.wait_nodes(3).await?).await?;

    // The first host is the one that answers for Proxmox.
    let vm =
        lab.pve.created_vms().into_iter().find(|vm| vm.host != "pve1").context("all VMs are on one host")?;
    let machine = vm.name().context("the VM has no name")?;
    lab.say(&format!("{} loses power, with {machine}", vm.host));
    lab.pve.host_off(&vm.host)?;
    lab.wait_gone("Machine", machine).await?;
    lab.say("The machine has let go of its VM");
    wait_for_etcd(lab, &cluster.wait_nodes(3).await?).await?;

    let lists_it = |ours: &Object| ours["status"]["strandedVMs"][0]["id"] == vm.vmid;
    lab.wait("PveCluster", CLUSTER, "to list the VM", lists_it).await?;
    lab.say(&format!("{} is back", vm.host));
    lab.pve.host_on(&vm.host)?;
    lab.wait("PveCluster", CLUSTER, "to forget the VM", |ours| !lists_it(ours)).await?;
    ensure!(lab.pve.vm(vm.vmid).is_none(), "the VM {} is still there", vm.vmid);
    wait_for_etcd(lab, &cluster.wait_nodes(3).await?).await
}
