//! Addresses, from DHCP and from pools.

use capve::{
    api::{PveCluster, PveMachine},
    capi::IpAddressClaim,
};
use pve_sim::Script;
use serde_json::{Value, json};

use super::{cluster, cluster_in};
use crate::rig::*;

fn on_pool(name: &str) -> Value {
    json!({"interfaces": [{"bridge": "vmbr0", "addressesFromPools": [from_pool(name)]}]})
}

fn ips(rig: &Rig, machine: &str) -> Vec<String> {
    let machine = rig.kube.json::<PveMachine>(machine).unwrap();
    let addresses = machine["status"]["addresses"].items().iter();
    addresses.filter(|it| it["type"] == "InternalIP").map(|it| it["address"].text().into()).collect()
}

#[tokio::test(start_paused = true)]
async fn dhcp_addresses_come_from_the_agent_without_the_vip_and_those_of_pods() {
    let rig = cluster();
    let extra = [("eth0", "192.0.2.10/32"), ("cni0", "10.244.0.1/24"), ("flannel.1", "10.244.0.0/32")];
    let extra_addresses = Vec::from(extra.map(|(name, cidr)| (name.into(), cidr.into())));
    rig.set_guests(move |_| Script { extra_addresses: extra_addresses.clone(), ..Script::default() });
    rig.settled("m", template()).await;

    let ips = ips(&rig, "m");
    assert!(
        matches!(&ips[..], [ip] if extra.iter().all(|(_, cidr)| !cidr.starts_with(&format!("{ip}/")))),
        "{ips:?}"
    );
    assert!(rig.kube.all_json::<IpAddressClaim>().is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_from_the_nodes_own_pool_collides_with_none_of_them() {
    let rig = cluster_in(world(), json!({"controlPlaneEndpointFromPool": from_pool("lan")}));
    rig.settled("m", on_pool("lan")).await;

    let cluster = rig.kube.json::<PveCluster>("c").unwrap();
    assert_eq!(cluster["spec"]["controlPlaneEndpoint"], json!({"host": "192.0.2.100", "port": 6443}));
    assert_eq!(ips(&rig, "m"), ["192.0.2.101"]);
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_is_given_the_endpoints_address_gets_no_vm() {
    let rig = cluster_in(world(), json!({"controlPlaneEndpoint": {"host": "192.0.2.100"}}));
    rig.add_machine("c", "m", on_pool("lan"));
    rig.says(mins(1), "m", "InvalidConfiguration", &["192.0.2.100", "control-plane endpoint"]).await;
    assert_eq!(rig.vms_made("m"), 0);
}

#[tokio::test(start_paused = true)]
async fn an_exhausted_pool_is_named_and_gets_no_vm() {
    let rig = cluster();
    rig.add_machine("c", "m", on_pool("empty"));
    rig.says(mins(1), "m", "WaitingForAddress", &["InClusterIPPool empty"]).await;

    rig.delete_cluster("c");
    rig.assert_nothing_is_left().await;
    assert_eq!(rig.vms_made("m"), 0);
}
