//! Scenario 4: the `load-balancer` flavor through real HAProxy, with static addresses and a machine pool.

use anyhow::{Context, Result, ensure};
use capve_lab::real::{CLUSTER, Network, Quirk, RealCluster, RealLab};
use capve_lab::{Draft, Object};
use serde_json::json;

use crate::service;

const ADDRESS_POOL: &str = "nodes";
const POOL_KINDS: [&str; 3] = ["MachinePool", "PveMachinePool", "KubeadmConfig"];

pub async fn run(lab: &RealLab) -> Result<()> {
    let range = format!("{}-{}", Network::address(50), Network::address(59));
    let spec = json!({ "addresses": [range], "prefix": Network::PREFIX, "gateway": Network::GATEWAY });
    let _ipam = lab.serve_addresses(vec![json!({ "metadata": { "name": ADDRESS_POOL }, "spec": spec })]);
    lab.give_next_worker(Quirk::BusyNic { address: "198.51.100.9/24" });
    draft(lab).await?.create().await?;

    let cluster = RealCluster::connect(lab).await?;
    let nodes = cluster.wait_nodes(3).await?;
    ensure_haproxy_is_the_endpoint(lab, &nodes).await?;
    for node in &nodes {
        ensure_address_is_claimed(lab, node).await?;
    }

    // The pool's Machines are the ones that KubeadmControlPlane does not name.
    let members: Vec<_> = nodes.iter().filter(|node| !node.name().contains("control-plane")).collect();
    ensure!(members.len() == 2, "the pool has {} Nodes", members.len());
    service::create(&cluster, members[0], members[1]).await?;
    service::reach(&cluster, members[0]).await?;

    lab.say("Scaling the pool down to one");
    lab.patch("MachinePool", &format!("{CLUSTER}-workers"), json!({ "spec": { "replicas": 1 } })).await?;
    cluster.wait_nodes(2).await.map(drop)
}

/// No one flavor has all three, so this takes its workers from `machine-pool` and its NICs as `static` has them.
async fn draft(lab: &RealLab) -> Result<Draft> {
    let pool = lab.cluster_template().flavor("machine-pool").workers(2).generate_unchanged().await?;
    let mut draft = lab
        .cluster_template()
        .flavor("load-balancer")
        .variable("IP_PREFIX", Network::PREFIX)
        .variable("GATEWAY", Network::GATEWAY)
        .variable("DNS_SERVERS", format!("[{}]", Network::GATEWAY))
        .generate_unchanged()
        .await?
        .without("MachineDeployment");
    let is_pool = |object: &serde_json::Value| POOL_KINDS.iter().any(|kind| object["kind"] == *kind);
    draft.objects.extend(pool.objects.into_iter().filter(is_pool));

    let addresses =
        json!({ "apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": ADDRESS_POOL });
    let machine = json!({ "interfaces": [{ "bridge": "vmbr0", "addressesFromPools": [addresses] }] });
    Ok(draft
        .spec("PveMachineTemplate", json!({ "template": { "spec": machine } }))
        .spec("PveMachinePool", json!({ "template": machine })))
}

async fn ensure_haproxy_is_the_endpoint(lab: &RealLab, nodes: &[Object]) -> Result<()> {
    let vms = lab.pve.created_vms();
    let mut names = vms.iter().filter(|vm| vm.running).filter_map(|vm| vm.name());
    let balancer = names.find(|name| nodes.iter().all(|node| node.name() != *name));
    let guest = lab.guest(balancer.context("there is no load balancer")?)?;
    let script = format!("ss -Htnp state established src {}", lab.endpoint());
    let connections = guest.shell(&script).await?;
    ensure!(connections.contains("haproxy"), "HAProxy has no connection at the endpoint: {connections}");
    lab.say(&format!("HAProxy carries {} connections at the endpoint", connections.lines().count()));
    Ok(())
}

async fn ensure_address_is_claimed(lab: &RealLab, node: &Object) -> Result<()> {
    let claimed = lab.list("IPAddress").await?;
    let claimed = claimed.iter().find(|address| address.name().starts_with(node.name()));
    let claimed = claimed.with_context(|| format!("{} has claimed no address", node.name()))?;
    let internal = node.items("/status/addresses").iter().filter(|address| address["type"] == "InternalIP");
    let internal: Vec<_> = internal.map(|address| &address["address"]).collect();
    ensure!(internal == [&claimed["spec"]["address"]], "{} has the addresses {internal:?}", node.name());

    let nic = lab.guest(node.name())?.shell("ip -4 -brief address show eth0").await?;
    let expected = format!("{}/{}", claimed.text("/spec/address"), Network::PREFIX);
    ensure!(nic.split_whitespace().skip(2).eq([&expected]), "{} has {nic}", node.name());
    Ok(())
}
