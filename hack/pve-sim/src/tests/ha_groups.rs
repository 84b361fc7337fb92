use super::*;

const GROUPS: &str = "/cluster/ha/groups";

/// Proxmox VE 8 with the group `zone`, and VM 100 in it on pve2.
async fn with_group(mut group: Value) -> Api {
    let api = Api::slow(Version::V8);
    group["group"] = "zone".into();
    api.post(GROUPS, group).await.data();
    api.add_under_ha(100, "pve2", json!({"group": "zone"})).await;
    api
}

#[tokio::test(start_paused = true)]
async fn a_group_is_made_changed_and_deleted_once_it_is_unused() {
    let api = with_group(json!({"nodes": "pve3,pve2:2", "restricted": 1})).await;
    let (zone, resource) = (format!("{GROUPS}/zone"), "/cluster/ha/resources/vm:100");
    let again = api.post(GROUPS, json!({"group": "zone", "nodes": "pve1"})).await;
    assert_eq!(again.phrase, "create ha group failed: ha group ID 'zone' already defined");
    let row = api.get(&zone).await.data();
    assert_eq!((&row["nodes"], &row["restricted"]), (&json!("pve2:2,pve3"), &json!(1)));

    let change = json!({"delete": "restricted", "digest": row["digest"]});
    api.put(&zone, change.clone()).await.data();
    assert!(!api.sim.ha_groups()[0].restricted);
    assert!(api.put(&zone, change).await.phrase.contains("detected modified configuration"));

    assert_eq!(api.put(resource, json!({"group": "other"})).await.phrase, "HA group 'other' does not exist");
    assert_eq!(
        api.delete(&zone).await.phrase,
        "delete ha group failed: ha group is used by service 'vm:100'"
    );
    api.put(resource, json!({"delete": "group"})).await.data();
    api.delete(&zone).await.data();
    assert_eq!(api.get(GROUPS).await.data(), json!([]));
    api.sim.assert_conforms();
}

#[tokio::test(start_paused = true)]
async fn a_new_resource_may_name_a_group_that_does_not_exist() {
    let api = Api::instant(Version::V8);
    api.add_under_ha(100, "pve1", json!({"group": "nowhere"})).await;
    let rows = api.get("/cluster/ha/resources").await.data();
    assert_eq!(rows[0]["errors"]["group"], "group 'nowhere' does not exist");
}

#[tokio::test(start_paused = true)]
async fn a_vm_follows_the_highest_priority_and_fails_back_unless_told_not_to() {
    for (nofailback, in_the_end) in [(0, "pve2 started"), (1, "pve3 started")] {
        let api = with_group(json!({"nodes": "pve1,pve2:3,pve3:2", "nofailback": nofailback})).await;
        api.sim.host_off("pve2").unwrap();
        assert_eq!(api.after_ha(100).await, "pve3 started");
        api.sim.host_on("pve2").unwrap();
        assert_eq!(api.after_ha(100).await, in_the_end);
        assert!(api.sim.vm(100).unwrap().running);
    }
}

#[tokio::test(start_paused = true)]
async fn a_restricted_group_keeps_its_vm_through_maintenance_and_death() {
    for (restricted, in_maintenance, when_dead) in
        [(1, "pve2 started", "pve2 recovery"), (0, "pve1 started", "pve1 started")]
    {
        let api = with_group(json!({"nodes": "pve2", "restricted": restricted})).await;
        api.sim.set_maintenance("pve2", true).unwrap();
        assert_eq!(api.after_ha(100).await, in_maintenance);
        api.sim.set_maintenance("pve2", false).unwrap();
        assert_eq!(api.after_ha(100).await, "pve2 started");
        api.sim.host_off("pve2").unwrap();
        assert_eq!(api.after_ha(100).await, when_dead);
        api.sim.host_on("pve2").unwrap();
        assert_eq!(api.after_ha(100).await, "pve2 started");
    }
}

#[tokio::test(start_paused = true)]
async fn a_migration_out_of_the_group_is_undone_and_one_into_maintenance_is_dropped() {
    let api = with_group(json!({"nodes": "pve2,pve3", "restricted": 1})).await;
    let migrations = || api.sim.history_of(100).iter().filter(|change| change.what == What::Migrated).count();
    let ask =
        async |target| api.run("/nodes/pve2/qemu/100/migrate", json!({"target": target, "online": 1})).await;
    assert_eq!(ask("pve1").await, "OK");
    assert_eq!((api.after_ha(100).await, migrations()), ("pve2 started".into(), 2));
    api.sim.set_maintenance("pve3", true).unwrap();
    assert_eq!(ask("pve3").await, "OK");
    assert_eq!((api.after_ha(100).await, migrations()), ("pve2 started".into(), 2));
}

#[tokio::test(start_paused = true)]
async fn each_version_has_either_groups_or_rules() {
    assert_eq!(Api::instant(Version::V8).get("/cluster/ha/rules").await.status, 501);
    let api = Api::instant(Version::V9).with_vm();
    let refusal = api.post(GROUPS, json!({"group": "zone", "nodes": "pve1"})).await.phrase;
    assert_eq!(refusal, "cannot create group: ha groups have been migrated to rules");
    let refusal = api.post("/cluster/ha/resources", json!({"sid": "vm:100", "group": "zone"})).await.phrase;
    assert_eq!(refusal, "invalid parameter 'group': ha groups have been migrated to rules");

    api.sim.add_ha_group(HaGroup {
        name: "old".into(),
        hosts: [("pve1".into(), 0)].into(),
        ..HaGroup::default()
    });
    let rule = json!({"rule": "zone", "type": "node-affinity", "resources": "vm:100", "nodes": "pve1"});
    let refusal = api.post("/cluster/ha/rules", rule).await.phrase;
    assert_eq!(refusal, "cannot create ha rule: ha groups have not been migrated yet");
}

#[tokio::test]
async fn every_write_takes_sys_console_on_the_root() {
    let api =
        Api::instant(Version::V9).using(Token::new("a@pve!b", "s").grant("/", &["Sys.Audit", "Sys.Modify"]));
    let writes = crate::api::routes::ROUTES
        .iter()
        .filter(|it| it.path.starts_with("/cluster/ha") && it.method != "GET");
    let mut refusals = Vec::new();
    for route in writes {
        let path = route.path.replace(['{', '}'], "");
        refusals.push(api.raw(route.method, &path, "", "").await.phrase);
    }
    assert_eq!(refusals, ["Permission check failed (/, Sys.Console)"; 10]);
}
