use super::*;

fn template_firewall() -> VmFirewall {
    VmFirewall::default()
        .option("enable", "1")
        .rule([("type", "group"), ("action", "k8s"), ("enable", "1")])
        .ipset("ipfilter-net0", &["192.0.2.50"])
}

/// VM 100 on pve2, cloned from a template that has a firewall.
async fn with_clone(version: Version) -> Api {
    let firewall = Firewall::default().enabled().group("k8s", []).vm(9000, template_firewall());
    let api = Api::of(World { firewall, ..World::homelab(version) });
    assert_eq!(api.run(CLONE, json!({"newid": 100, "target": "pve2"})).await, "OK");
    api
}

fn path(rest: &str) -> String {
    format!("/nodes/pve2/qemu/100/firewall/{rest}")
}

#[tokio::test(start_paused = true)]
async fn a_clone_inherits_the_firewall_and_a_destroy_removes_it() {
    for version in [Version::V8, Version::V9] {
        let api = with_clone(version).await;
        assert_eq!(api.get("/cluster/firewall/options").await.data()["enable"], 1);
        assert_eq!(api.sim.vm_firewall(100), template_firewall());
        assert_eq!(api.end_of(api.delete("/nodes/pve2/qemu/100").await).await, "OK");
        assert_eq!(api.sim.firewall().vms, [(9000, template_firewall())].into());
        api.sim.assert_conforms();
    }
}

#[tokio::test(start_paused = true)]
async fn with_its_host_dead_a_vms_rules_and_sets_can_be_changed_but_not_its_options() {
    let api = with_clone(Version::V9).await;
    api.sim.host_off("pve2").unwrap();
    assert_eq!(api.get(&path("options")).await.status, 595);
    api.delete(&path("rules/0")).await.data();
    api.delete(&path("ipset/ipfilter-net0?force=1")).await.data();
    assert_eq!(api.sim.vm_firewall(100), VmFirewall::default().option("enable", "1"));
    assert_eq!(api.sim.history_of(100).last().unwrap().what, What::Changed(vec!["firewall".into()]));
    api.sim.host_off("pve3").unwrap();
    let refusal = api.post(&path("ipset"), json!({"name": "more"})).await.phrase;
    assert_eq!(refusal, "cfs-lock 'firewall-vm-100' error: no quorum!");
}

#[tokio::test(start_paused = true)]
async fn an_ip_set_stores_an_address_without_its_prefix() {
    let api = with_clone(Version::V8).await;
    let set = path("ipset/ipfilter-net0");
    let refusal = async |cidr| api.post(&set, json!({"cidr": cidr})).await.json()["errors"]["cidr"].clone();
    assert_eq!(refusal("192.0.2.50/32").await, "address '192.0.2.50' already exists");
    assert_eq!(refusal("0.0.0.0/0").await, "a zero prefix is not allowed in ipset entries");
    api.post(&set, json!({"cidr": "198.51.100.0/24", "comment": "pods"})).await.data();
    assert_eq!(api.get(&format!("{set}/198.51.100.0%2F24")).await.data()["comment"], "pods");
    assert_eq!(api.delete(&set).await.phrase, "IPSet 'ipfilter-net0' is not empty");
    api.delete(&format!("{set}/198.51.100.0/24")).await.data();
    api.delete(&format!("{set}/192.0.2.50%2F32")).await.data();
    assert_eq!(api.sim.vm_firewall(100), template_firewall());
    api.sim.assert_conforms();
}

#[tokio::test(start_paused = true)]
async fn a_rule_is_moved_by_position_by_those_who_may_configure_the_network() {
    let api = with_clone(Version::V9).await;
    let reader = api.using(Token::new("a@pve!b", "s").grant("/vms", &["VM.Audit"]));
    let rule = |action| json!({"type": "in", "action": action, "source": "+ipfilter-net0"});
    let refusal = reader.post(&path("rules"), rule("DROP")).await.phrase;
    assert_eq!(refusal, "Permission check failed (/vms/100, VM.Config.Network)");
    api.post(&path("rules"), rule("DROP")).await.data();
    api.post(&path("rules"), rule("ACCEPT")).await.data();
    api.put(&path("rules/0"), json!({"moveto": 2})).await.data();
    let rows = reader.get(&path("rules")).await.data();
    let actions =
        Vec::from_iter(rows.as_array().unwrap().iter().map(|row| json!([row["action"], row["enable"]])));
    assert_eq!(json!(actions), json!([["DROP", 0], ["ACCEPT", 0], ["k8s", 1]]));
}
