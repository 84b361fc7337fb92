//! What the real clusterctl makes of the templates and of what people type.

use std::fs;

use capve_lab::{Object, command, parse_manifests, repository};
use serde_json::{Value, json};

const REQUIRED: [(&str, &str); 9] = [
    ("CONTROL_PLANE_ENDPOINT_IP", "192.0.2.50"),
    ("VM_SSH_KEYS", "ssh-ed25519 AAAA"),
    ("NODE_IP_RANGES", "192.0.2.60-192.0.2.69"),
    ("IP_PREFIX", "24"),
    ("GATEWAY", "192.0.2.1"),
    ("DNS_SERVERS", "192.0.2.1"),
    ("NODE_IPV6_RANGES", "2001:db8::60-2001:db8::69"),
    ("IPV6_PREFIX", "64"),
    ("IPV6_GATEWAY", "2001:db8::1"),
];

/// The objects of a cluster `c`.
pub struct Generated(Vec<Value>);

/// `flavor` is empty for the default.
pub fn generate(flavor: &str, variables: &[(&str, &str)]) -> Generated {
    try_generate(flavor, &[&REQUIRED, variables].concat()).unwrap()
}

fn try_generate(flavor: &str, variables: &[(&str, &str)]) -> Result<Generated, String> {
    let file = format!("cluster-template-{flavor}.yaml").replace("-.", ".");
    let mut clusterctl = command("clusterctl");
    clusterctl.args(["generate", "cluster", "c", "--target-namespace", "default", "--from"]);
    clusterctl.arg(repository().join("templates").join(file));
    let output = clusterctl.envs(variables.iter().copied()).output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8(output.stderr).unwrap());
    }
    Ok(Generated(parse_manifests(str::from_utf8(&output.stdout).unwrap()).unwrap()))
}

impl Generated {
    /// The first of a kind.
    pub fn object(&self, kind: &str) -> Object {
        Object(self.0.iter().find(|object| object["kind"] == kind).unwrap().clone())
    }

    /// The control plane's and the workers'.
    fn machine_templates(&self) -> Vec<Object> {
        self.0.iter().filter(|object| object["kind"] == "PveMachineTemplate").cloned().map(Object).collect()
    }

    /// The content of a file of the control plane's.
    pub fn file(&self, path: &str) -> String {
        let control_plane = self.object("KubeadmControlPlane");
        let file =
            control_plane.items("/spec/kubeadmConfigSpec/files").iter().find(|file| file["path"] == path);
        file.unwrap()["content"].as_str().unwrap().to_owned()
    }
}

fn has_null(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().any(has_null),
        Value::Array(items) => items.iter().any(has_null),
        value => value.is_null(),
    }
}

#[test]
fn unset_variables_leave_no_null_for_server_side_apply_to_refuse() {
    for file in fs::read_dir(repository().join("templates")).unwrap() {
        let name = file.unwrap().file_name().into_string().unwrap();
        let Some(flavor) = name.strip_prefix("cluster-template") else { continue };
        let flavor = flavor.trim_start_matches('-').trim_end_matches(".yaml");
        for object in generate(flavor, &[("TEMPLATE_NAME", "k8s"), ("PROXMOX_POOL", "")]).0 {
            assert!(!has_null(&object), "{name}: {object}");
        }
    }
}

#[test]
fn clusterctl_asks_for_the_required_variables_and_no_others() {
    let complaint = try_generate("static", &[]).err().unwrap();
    let names = "[CONTROL_PLANE_ENDPOINT_IP, DNS_SERVERS, GATEWAY, IP_PREFIX, NODE_IP_RANGES, VM_SSH_KEYS]";
    assert!(complaint.contains(names), "{complaint}");
}

#[test]
fn lists_come_with_or_without_brackets() {
    for hosts in ["pve1,pve2", "pve1, pve2\r", "[pve1,pve2]", " [ pve1, pve2 ]\r", r#"["pve1", "pve2"]"#] {
        let cluster = generate("static", &[("ALLOWED_NODES", hosts)]).object("PveCluster");
        assert_eq!(cluster["spec"]["hosts"], json!(["pve1", "pve2"]), "{hosts:?}");
    }
    let generated = generate("dual-stack", &[("DNS_SERVERS", "192.0.2.1,2001:db8::1")]);
    assert_eq!(generated.object("PveCluster")["spec"]["nameservers"], json!(["192.0.2.1", "2001:db8::1"]));
    assert_eq!(generated.object("InClusterIPPool")["spec"]["addresses"], json!(["192.0.2.60-192.0.2.69"]));
}

#[test]
fn a_name_may_look_like_a_number() {
    for pool in ["100", "\"100\"", "100\r"] {
        assert_eq!(
            generate("", &[("PROXMOX_POOL", pool)]).object("PveCluster")["spec"]["resourcePool"],
            "100"
        );
    }
}

#[test]
fn a_topology_gets_one_item_for_each_key() {
    let keys = [r#"ssh-rsa AAAA Bob's: #1, [a] "b" HOME\bob"#, "ssh-rsa AAAB"];
    let cluster = generate("topology", &[("VM_SSH_KEYS", &(keys.join("\r\n") + "\r"))]).object("Cluster");
    let variable = cluster.items("/spec/topology/variables").iter().find(|it| it["name"] == "sshKeys");
    assert_eq!(variable.unwrap()["value"], json!(keys));
}

#[test]
fn roles_are_sized_apart_and_named_by_their_size() {
    let sizes =
        [("MEMORY_MIB", "8192"), ("CONTROL_PLANE_NUM_CORES", "4"), ("WORKER_BOOT_VOLUME_SIZE", "100")];
    let summary = |template: &Object| {
        let spec = &template["spec"]["template"]["spec"];
        json!([template.name(), spec["cpu"]["cores"], spec["memory"]["size"], spec["rootDisk"]["size"]])
    };
    assert_eq!(
        generate("k3s", &sizes).machine_templates().iter().map(summary).collect::<Vec<_>>(),
        [
            json!(["c-v1.36.4-k3s1-1x4c-8192m-20g-control-plane", 4, "8192Mi", "20Gi"]),
            json!(["c-v1.36.4-k3s1-1x2c-8192m-100g-workers", 2, "8192Mi", "100Gi"]),
        ]
    );
    let revised = generate("", &[("MACHINE_REVISION", "2"), ("KUBERNETES_VERSION", "v1.35.0+a")]);
    assert_eq!(revised.machine_templates()[1].name(), "c-2-v1.35.0-a-1x2c-4096m-20g-workers");
    assert_eq!(revised.object("KubeadmConfigTemplate").name(), "c-2-workers");
}

#[test]
fn a_clone_keeps_its_templates_bridge_unless_one_is_given() {
    let bridge = |flavor, variables: &[_]| {
        let template = generate(flavor, variables).object("PveMachineTemplate");
        template.text("/spec/template/spec/interfaces/0/bridge").to_owned()
    };
    for flavor in ["vm-template", "flatcar"] {
        assert_eq!([bridge(flavor, &[]), bridge(flavor, &[("BRIDGE", "lan")])], ["", "lan"]);
    }
    assert_eq!(bridge("", &[]), "vmbr0");
}
