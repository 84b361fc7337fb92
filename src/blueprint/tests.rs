use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::*;
use crate::api::{PveCluster, PveMachinePool, PveMachineTemplate};

fn usual() -> Blueprint {
    let mut blueprint = Blueprint::new("c", "192.0.2.10");
    blueprint.workers.count = 2;
    blueprint.ssh_keys = vec!["ssh-ed25519 AAAA me@home".into()];
    blueprint
}

/// Every feature at once, as it is stored.
fn everything() -> Blueprint {
    serde_json::from_value(json!({
        "name": "c", "namespace": "team", "labels": {"cni": "flannel"}, "kubernetesVersion": "v1.34.3",
        "endpoint": {"host": "192.0.2.10", "loadBalancer": {"prefix": 24, "gateway": "192.0.2.1"}},
        "kubeVip": {"interface": "eth0", "services": true},
        "controlPlane": {"count": 3, "cores": 4},
        "workers": {"count": 0, "memoryMib": 8192, "diskGib": 50},
        "workerKind": "pool",
        "source": {"template": {"tags": ["k8s", "1.34"]}},
        "proxmox": {
            "credentialsSecret": "pve", "region": "home", "hosts": ["pve1"], "resourcePool": "100",
            "storage": "local-lvm", "fileStorage": "local",
        },
        "network": {
            "vlan": 20, "dnsServers": ["192.0.2.53"], "pods": "100.64.0.0/16",
            "addresses": {"ranges": ["192.0.2.20-192.0.2.39"], "prefix": 24, "gateway": "192.0.2.1"},
        },
        "sshKeys": ["ssh-ed25519 AAAA {{ me }}"],
        "downloads": {"httpProxy": "http://proxy.example:3128", "noProxy": [".example"], "extraCa": "PEM"},
    }))
    .unwrap()
}

fn object(blueprint: &Blueprint, kind: &str) -> Value {
    blueprint.objects().into_iter().rfind(|object| object["kind"] == kind).unwrap()
}

fn control_plane_config(blueprint: &Blueprint) -> Value {
    object(blueprint, "KubeadmControlPlane")["spec"]["kubeadmConfigSpec"].take()
}

/// What cloud-init writes to `path`.
fn written(config: &Value, path: &str) -> String {
    let file = config["files"].as_array().unwrap().iter().find(|file| file["path"] == path).unwrap();
    let content = file["content"].as_str().unwrap();
    if file["encoding"] == "base64" {
        return String::from_utf8(BASE64_STANDARD.decode(content).unwrap()).unwrap();
    }
    assert!(["{{", "{%", "{#", "\r"].iter().all(|special| !content.contains(special)), "{content}");
    content.to_owned()
}

fn kube_vip_environment(blueprint: &Blueprint) -> Value {
    let manifest = written(&control_plane_config(blueprint), "/etc/kubernetes/manifests/kube-vip.yaml");
    let pod: Value = serde_saphyr::from_str(&manifest).unwrap();
    let variables = pod["spec"]["containers"][0]["env"].as_array().unwrap().iter();
    variables.map(|variable| (variable["name"].as_str().unwrap(), variable["value"].clone())).collect()
}

fn descendants(value: &Value) -> Vec<&Value> {
    let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
    let children = fields.chain(value.as_array().into_iter().flatten());
    children.flat_map(descendants).chain([value]).collect()
}

#[test]
fn missing_fields_take_their_defaults_and_the_rest_come_back() {
    let stored = json!({"name": "c", "endpoint": {"host": "192.0.2.10"}});
    assert_eq!(serde_json::from_value::<Blueprint>(stored).unwrap(), Blueprint::new("c", "192.0.2.10"));
    for blueprint in [usual(), everything()] {
        assert_eq!(serde_json::from_value::<Blueprint>(json!(blueprint)).unwrap(), blueprint);
    }
}

#[test]
fn objects_have_no_nulls_and_follow_what_they_refer_to() {
    for blueprint in [usual(), everything()] {
        let mut earlier = Vec::new();
        for object in blueprint.objects() {
            assert_eq!(object["metadata"]["namespace"], blueprint.namespace);
            for value in descendants(&object) {
                assert!(!value.is_null(), "{object}");
                let referent = (value["kind"].clone(), value["name"].clone());
                assert!(
                    value["apiGroup"].is_null() || earlier.contains(&referent),
                    "{value} is not there yet"
                );
            }
            earlier.push((object["kind"].clone(), object["metadata"]["name"].clone()));
        }
    }
}

#[test]
fn our_kinds_know_every_field() {
    fn assert_known<Kind: serde::Serialize + serde::de::DeserializeOwned>(object: Value) {
        assert_eq!(json!(serde_json::from_value::<Kind>(object.clone()).unwrap()), object);
    }
    assert_known::<PveCluster>(object(&everything(), "PveCluster"));
    assert_known::<PveMachinePool>(object(&everything(), "PveMachinePool"));
    assert_known::<PveMachineTemplate>(object(&usual(), "PveMachineTemplate"));
}

#[test]
fn features_combine() {
    let blueprint = everything();
    let template = json!({"template": {"tags": ["k8s", "1.34"]}});
    let pool = json!({"apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "c-ipv4"});
    let worker = json!({
        "source": template, "storage": "local-lvm", "cpu": {"cores": 2, "sockets": 1}, "memory": {"size": "8192Mi"},
        "rootDisk": {"size": "50Gi"}, "interfaces": [{"vlan": 20, "addressesFromPools": [pool]}],
    });
    assert_eq!(object(&blueprint, "PveMachinePool")["spec"]["template"], worker);
    assert_eq!(object(&blueprint, "PveMachineTemplate")["spec"]["template"]["spec"]["cpu"]["cores"], 4);
    let balancer = json!({"source": template, "storage": "local-lvm", "interfaces": [{"vlan": 20}]});
    let cluster = json!({
        "controlPlaneEndpoint": {"host": "192.0.2.10", "port": 6443}, "credentialsRef": {"name": "pve"},
        "region": "home", "hosts": ["pve1"], "resourcePool": "100", "seedStorage": "local",
        "nameservers": ["192.0.2.53"], "loadBalancer": {"prefix": 24, "gateway": "192.0.2.1", "machine": balancer},
    });
    assert_eq!(object(&blueprint, "PveCluster")["spec"], cluster);
    assert_eq!(object(&blueprint, "InClusterIPPool")["spec"]["excludedAddresses"], json!(["192.0.2.10"]));
    assert_eq!(object(&blueprint, "Cluster")["metadata"]["labels"]["cni"], "flannel");

    let config = control_plane_config(&blueprint);
    assert!(!config.to_string().contains("/usr/local/sbin/install-kubernetes"));
    let settings = written(&config, "/etc/capve/downloads");
    for line in ["http-proxy=http://proxy.example:3128", "no-proxy=.example", "no-proxy=100.64.0.0/16"] {
        assert!(settings.lines().any(|has| has == line), "{settings}");
    }
    assert_eq!(written(&config, "/etc/capve/extra-ca"), "PEM");
}

/// Which of the control plane and the workers Cluster API would roll after `change`.
fn rolls(change: impl Fn(&mut Blueprint)) -> [bool; 2] {
    let (before, mut after) = (usual(), usual());
    change(&mut after);
    for new in after.objects().iter().filter(|new| new["kind"].as_str().unwrap().ends_with("Template")) {
        let is_edited =
            |old: &Value| old["kind"] == new["kind"] && old["metadata"] == new["metadata"] && old != new;
        assert!(!before.objects().iter().any(is_edited), "{} changes in place", new["metadata"]);
    }
    ["KubeadmControlPlane", "MachineDeployment"].map(|kind| {
        let [before, after] = [&before, &after].map(|blueprint| {
            let mut group = object(blueprint, kind);
            group["spec"]["replicas"].take();
            group
        });
        assert_eq!(before["metadata"], after["metadata"]);
        before != after
    })
}

#[test]
fn a_change_rolls_the_machines_that_it_is_about() {
    assert_eq!(rolls(|it| (it.control_plane.count, it.workers.count) = (3, 5)), [false, false]);
    assert_eq!(rolls(|it| it.labels = [("a".into(), "b".into())].into()), [false, false]);
    assert_eq!(rolls(|it| it.workers.memory_mib *= 2), [false, true]);
    assert_eq!(rolls(|it| it.control_plane.disk_gib += 1), [true, false]);
    assert_eq!(rolls(|it| it.kube_vip.services = true), [true, false]);
    assert_eq!(rolls(|it| it.kubernetes_version = "v1.37.0".into()), [true, true]);
    assert_eq!(rolls(|it| it.network.vlan = Some(5)), [true, true]);
    assert_eq!(rolls(|it| it.ssh_keys.push("ssh-rsa AAAA".into())), [true, true]);
    assert_eq!(rolls(|it| it.downloads.apt_mirror = Some("http://m.example".into())), [true, true]);
    // Only a new machine can lose its taint.
    assert_eq!(rolls(|it| it.workers.count = 0), [true, false]);
}

#[test]
fn only_without_workers_does_the_control_plane_take_workloads() {
    for (blueprint, taints, unlabels) in
        [(Blueprint::new("c", "x"), json!([]), true), (usual(), json!(null), false)]
    {
        let config = control_plane_config(&blueprint);
        for stage in ["initConfiguration", "joinConfiguration"] {
            assert_eq!(config[stage]["nodeRegistration"]["taints"], taints);
        }
        assert_eq!(config["postKubeadmCommands"].to_string().contains("serve-load-balancers"), unlabels);
    }
}

#[test]
fn kube_vip_announces_only_what_is_its_own() {
    let announced = |blueprint: &Blueprint| {
        let environment = kube_vip_environment(blueprint);
        json!([environment["address"], environment["cp_enable"], environment["svc_enable"]])
    };
    assert_eq!(announced(&usual()), json!(["192.0.2.10", "true", null]));
    let mut balanced = everything();
    assert_eq!(announced(&balanced), json!([null, null, "true"]));
    balanced.kube_vip.services = false;
    assert!(!control_plane_config(&balanced).to_string().contains("kube-vip"));
}

#[test]
fn a_users_text_stays_text() {
    let texts = ["{{ 1 }}", "{% if", "{# x", "a: b #c", "'\"\\ $(id) `id` ${X}", "Zoë\u{2028}x"];
    for text in texts {
        let mut blueprint = usual();
        blueprint.ssh_keys = vec![format!("ssh-rsa AAAA {text}\r\n"), "ssh-rsa BBBB".into()];
        blueprint.kube_vip.interface = Some(text.into());
        blueprint.downloads.http_proxy = Some(format!("{text}\n"));
        let config = control_plane_config(&blueprint);
        assert_eq!(written(&config, "/etc/capve/ssh-keys"), format!("ssh-rsa AAAA {text}\nssh-rsa BBBB\n"));
        assert!(
            written(&config, "/etc/capve/downloads").contains(&format!("\nhttp-proxy={text}\nno-proxy="))
        );
        assert_eq!(kube_vip_environment(&blueprint)["vip_interface"], text);
    }
}
