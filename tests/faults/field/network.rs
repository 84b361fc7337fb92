//! Addresses, from DHCP and from pools.

use capve::{
    api::{ABANDON_ANNOTATION, PveCluster, PveMachine},
    capi::{IpAddressClaim, Machine, MachineHealthCheck},
};
use pve_sim::Script;
use serde_json::{Value, json};

use super::{cluster, cluster_in};
use crate::rig::*;

const HELD_BY: &str = "pve.infrastructure.cluster.x-k8s.io/held-by";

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

#[tokio::test(start_paused = true)]
async fn an_exhausted_pool_is_named() {
    let rig = cluster();
    let pool = json!({"metadata": {"namespace": "default", "name": "empty"}, "status": {"ipAddresses": {"total": 20, "free": 0}}});
    rig.kube.insert(&Key { plural: "inclusterippools".into(), id: "default/empty".into() }, pool).unwrap();
    rig.add_machine("c", "m", on_pool("empty"));
    rig.says(
        mins(1),
        "m",
        "WaitingForAddress",
        &["InClusterIPPool empty: the pool is exhausted, with all 20"],
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_claim_of_an_earlier_release_loses_its_owner_reference() {
    let rig = cluster();
    rig.settled("m", on_pool("lan")).await;
    rig.crash();
    let owner = merged(rig.kube.json::<PveMachine>("m").unwrap().as_owner(), &json!({"controller": true}));
    let earlier = json!({"annotations": {HELD_BY: null}, "ownerReferences": [owner]});
    rig.kube.patch::<IpAddressClaim>("m-net0-0", json!({"metadata": earlier}));
    rig.start();
    rig.settle().await;
    assert!(
        rig.kube.json::<IpAddressClaim>("m-net0-0").unwrap().owners().is_empty()
            && !rig.has_told("m", "had lost")
    );
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn claims_are_held_again_after_a_restore_that_dropped_their_owners() {
    let rig = cluster_in(world(), json!({"controlPlaneEndpointFromPool": from_pool("vips")}));
    rig.settled("m", on_pool("lan")).await;
    rig.crash();
    for claim in rig.kube.all_json::<IpAddressClaim>() {
        rig.kube.patch::<IpAddressClaim>(&claim.id(), json!({"metadata": {"annotations": {HELD_BY: null}}}));
    }
    rig.lose_status();
    rig.settle().await;

    let claims = rig.kube.all_json::<IpAddressClaim>();
    let holders: Vec<_> = claims.iter().filter_map(|claim| claim.annotation(HELD_BY)).collect();
    assert_eq!(holders, ["PveCluster/c", "PveMachine/m"]);
    assert!(rig.has_told("c", "had lost its owner") && rig.has_told("m", "had lost its owner"));
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn the_claim_of_an_abandoned_load_balancer_stays_and_says_why() {
    let spec = json!({
        "controlPlaneEndpointFromPool": from_pool("vips"),
        "loadBalancer": {"machine": merged(template(), &json!({"hosts": ["pve2"]}))},
    });
    let rig = cluster_in(world(), spec);
    let vm = rig.ready_vm("c-lb").await;
    rig.sim.host_off("pve2").unwrap();
    rig.kube.patch::<PveMachine>("c-lb", json!({"metadata": {"annotations": {ABANDON_ANNOTATION: "true"}}}));
    rig.delete_cluster("c");
    rig.run_until(mins(5), |rig| !rig.kube.exists::<PveCluster>("c")).await;
    rig.run_for(mins(1)).await;

    let [claim] = &rig.kube.all_json::<IpAddressClaim>()[..] else { rig.fail("one claim is left") };
    let vm_named = claim.annotation("pve.infrastructure.cluster.x-k8s.io/abandoned-vm").unwrap();
    assert!(vm_named.contains(&vm.vmid.to_string()) && claim.finalizers().is_empty(), "{claim}");
    assert!(rig.has_told("c", &format!("kubectl -n default delete ipaddressclaim {}", claim.name())));
}

/// A control-plane machine and a worker, both of which DHCP then gives another address.
async fn renumbered() -> (Rig, String) {
    let rig = cluster();
    rig.add_control_plane("c", "cp", template());
    rig.settled("worker", template()).await;
    rig.forget_nodes();
    let first = ips(&rig, "cp").remove(0);
    rig.change_lease(&first, "198.18.9.9");
    rig.change_lease(&ips(&rig, "worker")[0], "198.18.9.10");
    (rig, first)
}

fn set_health(rig: &Rig, machine: &str, etcd: &str) {
    let condition = |kind, status| json!({"type": kind, "status": status, "reason": "Seen", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let conditions = [condition("NodeReady", "True"), condition("EtcdMemberHealthy", etcd)];
    rig.kube.patch::<Machine>(machine, json!({"status": {"conditions": conditions}}));
}

#[tokio::test(start_paused = true)]
async fn a_control_plane_machine_that_dies_on_a_new_dhcp_address_is_replaced() {
    let (rig, first) = renumbered().await;
    set_health(&rig, "cp", "Unknown");
    let mac = rig.record("cp").unwrap().boot().unwrap().macs[0].clone();
    rig.says(mins(4), "cp", "AddressChanged", &["has 198.18.9.9", &format!("Reserve {first} for {mac}")])
        .await;
    rig.ready_vm("cp-r1").await;

    let failures = rig.kube.get::<PveCluster>("c").unwrap().status.unwrap().recent_failures;
    assert_eq!((failures.len(), failures[0].reason.as_str()), (1, "AddressChanged"));
    assert!(rig.is_ready("worker"));
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_control_plane_machine_recovers_when_its_address_is_back() {
    let (rig, first) = renumbered().await;
    rig.kube.delete::<MachineHealthCheck>("c");
    rig.says(mins(4), "cp", "AddressChanged", &[]).await;
    assert_eq!(ips(&rig, "cp"), ["198.18.9.9"]);

    rig.change_lease(&first, &first);
    rig.settle().await;
    assert_eq!(ips(&rig, "cp"), [first]);
    assert_eq!(rig.kube.json::<Machine>("cp").unwrap().annotation(capve::capi::REMEDIATE_ANNOTATION), None);
}

#[tokio::test(start_paused = true)]
async fn a_control_plane_machine_that_survives_a_new_address_keeps_it() {
    let (rig, _) = renumbered().await;
    set_health(&rig, "cp", "True");
    assert!(!rig.try_run_until(mins(15), |rig| !rig.is_ready("cp")).await);
    set_health(&rig, "cp", "False");
    assert!(!rig.try_run_until(mins(15), |rig| !rig.is_ready("cp")).await);
    assert_eq!(ips(&rig, "cp"), ["198.18.9.9"]);
}

#[tokio::test(start_paused = true)]
async fn new_dhcp_addresses_are_noticed_in_turn_within_six_calls_a_minute() {
    let (rig, names) = (cluster(), ["a", "b", "c", "d"]);
    names.into_iter().for_each(|name| rig.add_machine("c", name, template()));
    rig.settle().await;
    let calls = rig.sim.call_count();
    for (number, name) in names.into_iter().enumerate() {
        rig.change_lease(&ips(&rig, name)[0], &format!("198.18.9.{number}"));
    }
    rig.run_for(mins(10)).await;
    assert_eq!(
        names.map(|name| ips(&rig, name).join(",")),
        ["198.18.9.0", "198.18.9.1", "198.18.9.2", "198.18.9.3"]
    );
    assert!(rig.sim.call_count() - calls <= 60, "{:?}", rig.sim.call_counts());
}

#[tokio::test(start_paused = true)]
async fn a_guest_whose_node_has_rebooted_is_asked_for_its_address_at_once() {
    let rig = cluster();
    rig.settled("m", template()).await;
    for boot in ["first", "second"] {
        rig.run_for(secs(5)).await;
        rig.kube.patch::<Machine>("m", json!({"status": {"nodeInfo": {"bootID": boot}}}));
    }
    rig.change_lease(&ips(&rig, "m")[0], "198.18.9.9");
    rig.run_until(secs(5), |rig| ips(rig, "m") == ["198.18.9.9"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_machine_is_made_as_soon_as_its_claim_is_answered() {
    let rig = cluster();
    rig.add_machine("c", "m", on_pool("lan"));
    rig.run_until(secs(3), |rig| rig.vms_made("m") == 1).await;
}
