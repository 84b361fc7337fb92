//! The specs that take the place of CAPMOX's.

use super::*;
use crate::{
    api::RECORD_ANNOTATION,
    seed::{Route, Rule},
    vm::{Desired, Record},
};

fn manifest(world: &World, name: &str) -> Value {
    let mut manifests = world.plan(Goal::Adopt).unwrap().manifests.into_iter();
    let spec = manifests.find(|manifest| manifest["metadata"]["name"] == name).unwrap()["spec"].take();
    spec.pointer("/template/spec").unwrap_or(&spec).clone()
}

fn with_worker_template(spec: Value) -> World {
    let mut world = World::new();
    world.patch("ProxmoxMachineTemplate", "demo-workers", json!({"spec": {"template": {"spec": spec}}}));
    world
}

fn pools(interface: &Value) -> Vec<&Value> {
    interface["addressesFromPools"].as_array().into_iter().flatten().map(|pool| &pool["name"]).collect()
}

#[test]
fn the_recorded_cluster_and_its_workers() {
    let world = World::new();
    let cluster = json!({
        "controlPlaneEndpoint": {"host": "127.1.2.1", "port": 6443}, "credentialsRef": {"name": "proxmox"},
        "hosts": ["pve1", "pve2", "pve3"], "nameservers": ["192.0.2.53"], "placement": {"maxMemoryPercent": 150},
    });
    assert_eq!(manifest(&world, "demo"), cluster);
    let pool = |name: &str| json!({"apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": name, "defaultRoute": true, "metric": 100});
    let workers = json!({
        "source": {"template": {"tags": ["k8s", "v1.34"], "tagMatch": "Exact"}},
        "cpu": {"cores": 4, "sockets": 1}, "memory": {"size": "4096Mi"},
        "rootDisk": {"device": "scsi0", "size": "20Gi", "format": "qcow2"},
        "interfaces": [{
            "name": "ens18", "bridge": "vmbr0", "model": "virtio",
            "addressesFromPools": [pool("demo-v4-icip"), pool("demo-v6-icip")],
        }],
        "notes": "A worker of demo", "resourcePool": "k8s", "tags": ["workers"], "vmidRange": {"start": 2000, "end": 2099},
    });
    assert_eq!(manifest(&world, "demo-workers"), workers);
    assert_eq!(manifest(&world, "demo-v4-icip")["addresses"], json!(["192.0.2.20-192.0.2.50"]));
}

#[test]
fn a_new_vm_gets_the_nics_and_the_network_that_capmox_gave_the_old_one() {
    let (world, adopted) = (World::new(), World::new().done(Goal::Adopt));
    let [machine, cluster] = ["demo-routed", "demo"].map(|name| manifest(&world, name));
    let (machine, cluster) =
        (serde_json::from_value(machine).unwrap(), serde_json::from_value(cluster).unwrap());
    let network = Desired::new(Default::default(), &machine, &cluster).unwrap().network;
    let record = adopted.get("PveMachine", ROUTED)["metadata"]["annotations"][RECORD_ANNOTATION].as_str();
    let leases = Record::load(&format!("demo/{ROUTED}"), record, None).unwrap().unwrap().vm.unwrap().leases;
    let config: VmConfig = serde_json::from_value(world.vms[&101].1.clone()).unwrap();

    for (n, device) in network.devices(&VmConfig::default()) {
        let old = config.properties(&format!("net{n}"));
        assert_eq!(BTreeMap::from_iter(device.pairs()), BTreeMap::from_iter(old.without("virtio").pairs()));
    }
    let seeds: Value = serde_json::from_str(&recorded("seeds.json")).unwrap();
    let (old, new) =
        (&seeds["user-data-101.iso"]["network-config"]["network"], network.for_guest(&config, &leases));
    let assert_has = |old: &Value, parts: Value| {
        let mut new = old.clone();
        json_patch::merge(&mut new, &without_nulls(parts.clone()));
        assert_eq!(new, *old);
        let unsaid = parts.as_object().unwrap().iter().filter(|(_, value)| value.is_null());
        assert!(unsaid.into_iter().all(|(key, _)| old[key].is_null()), "{parts} lacks a part of {old}");
    };
    for (n, nic) in new.interfaces.iter().enumerate() {
        let parts = json!({
            "dhcp4": nic.dhcp4, "dhcp6": nic.dhcp6, "mtu": nic.mtu, "addresses": nic.addresses,
            "nameservers": {"addresses": nic.nameservers},
            "routes": routes(&nic.routes, None), "routing-policy": rules(&nic.rules, None),
        });
        assert_has(&old["ethernets"][format!("eth{n}")], parts);
    }
    let [vrf] = &new.vrfs[..] else { panic!("{new:?}") };
    let own = Some(vrf.table);
    let parts =
        json!({"table": own, "routes": routes(&vrf.routes, own), "routing-policy": rules(&vrf.rules, own)});
    assert_has(&old["vrfs"][&vrf.name], parts);
    assert_eq!(vrf.interfaces, [new.interfaces[1].name.clone()]);
}

/// As CAPMOX writes them, which leaves out a VRF's `own` table.
fn routes(routes: &[Route], own: Option<u32>) -> Value {
    let table = |route: &Route| route.table.filter(|table| Some(*table) != own);
    routes
        .iter()
        .map(|it| json!({"to": it.to, "via": it.via, "metric": it.metric, "table": table(it)}))
        .collect()
}

fn rules(rules: &[Rule], own: Option<u32>) -> Option<Value> {
    let table = |rule: &Rule| Some(rule.table).filter(|table| Some(*table) != own);
    let rule = |it: &Rule| json!({"from": it.from, "to": it.to, "priority": it.priority, "table": table(it)});
    (!rules.is_empty()).then(|| rules.iter().map(rule).collect())
}

fn without_nulls(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, it)| !it.is_null())
            .map(|(key, it)| (key, without_nulls(it)))
            .collect(),
        other => other,
    }
}

#[test]
fn the_older_api_has_a_default_nic_whose_own_pool_replaces_the_clusters() {
    let pool =
        |name: &str| json!({"apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": name});
    let network = json!({
        "networkDevices": null,
        "default": {"bridge": "vmbr0", "mtu": 9000, "ipv4PoolRef": pool("own")},
        "additionalDevices": [
            {"name": "net2", "bridge": "b", "ipv6PoolRef": pool("six"), "routes": [{"to": "default", "via": "::1"}]},
            {"name": "net1", "bridge": "a", "linkMtu": 1400},
        ],
        "vrfs": [{"name": "blue", "table": 5, "interfaces": ["eth1"]}],
    });
    let spec = manifest(&with_worker_template(json!({"network": network})), "demo-workers");
    let nics = spec["interfaces"].as_array().unwrap();
    assert_eq!(
        [pools(&nics[0]), pools(&nics[1]), pools(&nics[2])],
        [vec!["own", "demo-v6-icip"], vec![], vec!["six"]]
    );
    assert_eq!(nics[1], json!({"bridge": "a", "guestMtu": 1400, "dhcp4": false}));
    assert_eq!(spec["vrfs"][0]["interfaces"], json!(["eth2"]));

    let bare = manifest(&with_worker_template(json!({"network": null})), "demo-workers");
    assert_eq!(pools(&bare["interfaces"][0]), ["demo-v4-icip", "demo-v6-icip"]);
}

#[test]
fn zones_flags_and_placeholders() {
    let nics = json!([
        {"name": "net0", "routes": [{"to": "all", "is6": true}], "routingPolicy": [{"from": "all", "is6": false, "table": 9}]},
        {"name": "net1", "defaultIPv4": true},
    ]);
    let mut world = with_worker_template(json!({
        "network": {"zone": "east", "networkDevices": nics}, "full": false, "snapName": "golden", "numSockets": null,
        "templateSelector": {"matchPolicy": "bestSubset"}, "checks": {"skipQemuGuestAgent": true},
    }));
    world.patch(
        "ProxmoxCluster",
        "demo",
        json!({"spec": {"zoneConfig": [{"zone": "east", "ipv4Config": {}}]}}),
    );
    world.patch_vm(2000, json!({"sockets": 2}));
    let spec = manifest(&world, "demo-workers");
    let [first, second] = [0, 1].map(|n| &spec["interfaces"][n]);
    assert_eq!([pools(first), pools(second)], [vec![], vec!["demo-east-v4-icip"]]);
    assert_eq!([&first["routes"][0]["to"], &first["routingPolicy"][0]["from"]], ["::/0", "0.0.0.0/0"]);
    assert_eq!(
        spec["source"]["template"],
        json!({"tags": ["k8s", "v1.34"], "tagMatch": "Closest", "snapshot": "golden"})
    );
    assert_eq!(
        json!([spec["clone"], spec["bootstrapCheck"], spec["cpu"]["sockets"]]),
        json!(["Linked", "None", 2])
    );
}

#[test]
fn blanks_and_zeros_from_capmoxs_conversion_are_no_values() {
    let nic = json!({
        "routes": [{"to": "192.0.2.0/24", "via": "", "table": 0}],
        "routingPolicy": [{"from": "192.0.2.0/24", "to": "", "table": 9, "priority": 0}],
    });
    let world =
        with_worker_template(json!({"memoryMiB": 0, "pool": "", "network": {"networkDevices": [nic]}}));
    let spec = manifest(&world, "demo-workers");
    assert_eq!(spec["interfaces"][0]["routes"], json!([{"to": "192.0.2.0/24"}]));
    assert_eq!(spec["interfaces"][0]["routingPolicy"], json!([{"from": "192.0.2.0/24", "table": 9}]));
    assert!(spec["memory"].is_null() && spec["resourcePool"].is_null());
}

#[test]
fn a_machines_hosts_may_lie_outside_the_clusters() {
    let world = with_worker_template(json!({"allowedNodes": ["gpu1"]}));
    let hosts = ["demo", "demo-workers", "demo-routed"].map(|name| manifest(&world, name)["hosts"].clone());
    assert_eq!(json!(hosts), json!([null, ["gpu1"], ["pve1", "pve2", "pve3"]]));

    let world = with_worker_template(json!({"target": "gpu1", "allowedNodes": ["pve1"]}));
    assert_eq!(
        json!(["demo", "demo-workers"].map(|name| manifest(&world, name)["hosts"].clone())),
        json!([null, ["gpu1"]])
    );

    let mut world = with_worker_template(json!({"target": "pve2"}));
    assert_eq!(manifest(&world, "demo-workers")["hosts"], json!(["pve2"]));
    world.patch("ProxmoxCluster", "demo", json!({"spec": {"allowedNodes": null, "schedulerHints": null}}));
    assert_eq!(manifest(&world, "demo-workers")["hosts"], json!(["pve2"]));
    assert_eq!(manifest(&world, "demo")["placement"]["maxMemoryPercent"], 0);
}
