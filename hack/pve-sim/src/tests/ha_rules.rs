use super::*;

const RULES: &str = "/cluster/ha/rules";

fn hosts_rule(nodes: &str, strict: u8) -> Value {
    json!({"rule": "zone", "type": "node-affinity", "resources": "vm:100", "nodes": nodes, "strict": strict})
}

fn resources_rule(affinity: &str, resources: &str) -> Value {
    json!({"rule": affinity, "type": "resource-affinity", "affinity": affinity, "resources": resources})
}

/// VMs from 100 up, under an HA manager that has run.
async fn with_vms_on(version: Version, hosts: &[&str]) -> Api {
    let api = Api::slow(version);
    for (vmid, host) in (100..).zip(hosts) {
        api.add_under_ha(vmid, host, json!({})).await;
    }
    sleep(seconds(20)).await;
    api
}

#[tokio::test(start_paused = true)]
async fn a_node_affinity_rule_moves_its_vm_and_a_strict_one_holds_it() {
    for (strict, when_dead) in [(0, "pve1 started"), (1, "pve3 recovery")] {
        let api = with_vms_on(Version::V9, &["pve1"]).await;
        api.post(RULES, hosts_rule("pve3", strict)).await.data();
        assert_eq!(api.after_ha(100).await, "pve3 started");
        api.sim.host_off("pve3").unwrap();
        assert_eq!(api.after_ha(100).await, when_dead);
        api.put(&format!("{RULES}/zone"), json!({"type": "node-affinity", "disable": 1})).await.data();
        assert_eq!(api.after_ha(100).await, "pve1 started");
        api.sim.assert_conforms();
    }
}

#[tokio::test(start_paused = true)]
async fn without_failback_a_vm_stays_on_any_host_that_is_allowed() {
    let api = with_vms_on(Version::V9, &["pve1"]).await;
    api.sim.set_ha_option(100, "failback", "0").unwrap();
    api.post(RULES, hosts_rule("pve1,pve2:5", 1)).await.data();
    assert_eq!(api.after_ha(100).await, "pve1 started");
    api.put("/cluster/ha/resources/vm:100", json!({"failback": 1})).await.data();
    assert_eq!(api.after_ha(100).await, "pve2 started");
}

#[tokio::test(start_paused = true)]
async fn a_negative_rule_over_every_host_leaves_none_for_maintenance_or_recovery() {
    let api = with_vms_on(Version::V9, &["pve1", "pve2", "pve3"]).await;
    api.post(RULES, resources_rule("negative", "vm:100,vm:101,vm:102")).await.data();
    api.sim.set_maintenance("pve2", true).unwrap();
    assert_eq!(api.after_ha(101).await, "pve2 started");
    api.sim.set_maintenance("pve2", false).unwrap();
    api.sim.host_off("pve3").unwrap();
    assert_eq!(api.after_ha(102).await, "pve3 recovery");
    api.delete(&format!("{RULES}/negative")).await.data();
    assert_eq!(api.after_ha(102).await, "pve1 started");
}

#[tokio::test(start_paused = true)]
async fn a_negative_rule_is_refused_until_the_manager_has_run() {
    let api = Api::slow(Version::V9);
    api.add_under_ha(100, "pve1", json!({})).await;
    api.add_under_ha(101, "pve2", json!({})).await;
    let rule = || resources_rule("negative", "vm:100,vm:101");
    let message = api.post(RULES, rule()).await.json()["message"].to_string();
    assert!(message.contains("more resources than available nodes"), "{message}");
    sleep(seconds(10)).await;
    assert_eq!(api.post(RULES, rule()).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_positive_rule_gathers_its_vms_and_moves_them_as_one() {
    let api = with_vms_on(Version::V9, &["pve1", "pve2"]).await;
    api.post(RULES, resources_rule("positive", "vm:100,vm:101")).await.data();
    let places = async || [api.after_ha(100).await, api.after_ha(101).await];
    assert_eq!(places().await, ["pve2 started"; 2]);
    let path = "/nodes/pve2/qemu/100/migrate";
    assert_eq!(api.get(path).await.data()["dependent-ha-resources"], json!(["vm:101"]));
    assert_eq!(api.run(path, json!({"target": "pve3", "online": 1})).await, "OK");
    assert_eq!(places().await, ["pve3 started"; 2]);

    for (rule, complaint) in [
        (resources_rule("negative", "vm:100,vm:101"), "shares two or more resources with a positive"),
        (hosts_rule("pve1:1,pve2", 0), "cannot be in a node affinity rule with multiple priorities"),
    ] {
        let message = api.post(RULES, rule).await.json()["message"].to_string();
        assert!(message.contains(complaint), "{message}");
    }
}

#[tokio::test(start_paused = true)]
async fn on_9_0_a_purged_vm_stays_in_its_rule() {
    for (version, rules_left) in [(Version::V9Early, 1), (Version::V9, 0)] {
        let api = with_vms_on(version, &["pve1"]).await;
        api.post(RULES, hosts_rule("pve1", 1)).await.data();
        api.put("/cluster/ha/resources/vm:100", json!({"state": "stopped"})).await.data();
        assert_eq!(api.after_ha(100).await, "pve1 stopped");
        assert_eq!(api.end_of(api.delete(&vm("?purge=1")).await).await, "OK");
        assert_eq!((api.sim.ha_resources().len(), api.sim.ha_rules().len()), (0, rules_left));
    }
}
