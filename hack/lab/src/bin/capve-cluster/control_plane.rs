//! Scenario 2: three control-plane machines lose the one that holds the endpoint.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use capve_lab::real::{CLUSTER, RealCluster, RealLab};
use capve_lab::{Object, eventually};

const LIST_ETCD_MEMBERS: &str = "cd /etc/kubernetes/pki/etcd
    curl -fsS -m 5 --cacert ca.crt --cert peer.crt --key peer.key -d {} https://127.0.0.1:2379/v3/cluster/member/list";

pub async fn run(lab: &RealLab) -> Result<()> {
    lab.cluster_template().control_planes(3).generate_unchanged().await?.create().await?;
    let cluster = RealCluster::connect(lab).await?;
    let nodes = cluster.wait_nodes(3).await?;
    wait_for_etcd(lab, &nodes).await?;

    for node in &nodes {
        let manifest = lab.guest(node.name())?.shell("cat /etc/kubernetes/manifests/kube-vip.yaml").await?;
        ensure!(!manifest.contains("super-admin.conf"), "kube-vip keeps super-admin.conf on {}", node.name());
    }

    let holder = endpoint_holder(lab, &nodes).await?;
    lab.say(&format!("Deleting {holder}, which holds the endpoint"));
    lab.delete("Machine", &holder).await?;
    lab.wait_gone("Machine", &holder).await?;
    // Cluster API deletes the Node before it lets the Machine go, and never tries again afterwards.
    let left = eventually("the endpoint to answer again", async || cluster.list("Node").await).await?;
    ensure!(left.iter().all(|node| node.name() != holder), "the Node {holder} was left behind");

    let nodes = cluster.wait_nodes(3).await?;
    wait_for_etcd(lab, &nodes).await?;
    lab.say(&format!("{} holds the endpoint now", endpoint_holder(lab, &nodes).await?));
    Ok(())
}

async fn endpoint_holder(lab: &RealLab, nodes: &[Object]) -> Result<String> {
    let script = format!("ip -brief address show to {}", lab.endpoint().ip());
    let mut holders = Vec::new();
    for node in nodes {
        if !lab.guest(node.name())?.shell(&script).await?.is_empty() {
            holders.push(node.name());
        }
    }
    let [holder] = holders[..] else { bail!("the endpoint is held by {holders:?}") };
    Ok(holder.to_owned())
}

/// Waits until etcd itself names exactly these Nodes as voting members, and Cluster API finds it healthy.
pub async fn wait_for_etcd(lab: &RealLab, nodes: &[Object]) -> Result<()> {
    let expected: BTreeSet<_> = nodes.iter().map(Object::name).collect();
    let guest = lab.guest(nodes[0].name())?;
    eventually("etcd to have a member on each Node", async || {
        let list = Object(serde_json::from_str(&guest.shell(LIST_ETCD_MEMBERS).await?)?);
        let members = list.items("/members");
        let voters = members.iter().filter(|member| member["isLearner"] != true);
        let voters: BTreeSet<_> = voters.filter_map(|member| member["name"].as_str()).collect();
        ensure!(voters == expected && members.len() == expected.len(), "its members are {members:?}");
        Ok(())
    })
    .await?;
    let name = format!("{CLUSTER}-control-plane");
    lab.wait("KubeadmControlPlane", &name, "to find etcd healthy", |plane| plane.is("EtcdClusterHealthy"))
        .await?;
    lab.say(&format!("etcd is healthy, with {} members", expected.len()));
    Ok(())
}
