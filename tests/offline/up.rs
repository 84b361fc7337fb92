//! `capve up --dry-run`, with neither Proxmox nor a management cluster.

use std::process::{Command, Output};

use capve_lab::parse_manifests;
use serde_json::{Value, json};

fn dry_run(flags: &str) -> Output {
    let home = tempfile::tempdir().unwrap();
    std::fs::create_dir(home.path().join(".ssh")).unwrap();
    std::fs::write(home.path().join(".ssh/id_rsa.pub"), "ssh-rsa AAAAB3 me: [at] home, #1\r\n").unwrap();
    std::fs::write(home.path().join("page.html"), "<html>Not found</html>").unwrap();
    std::fs::write(home.path().join("huge.yaml"), "#".repeat((1 << 20) + 1)).unwrap();
    let mut capve = Command::new(env!("CARGO_BIN_EXE_capve"));
    capve.env_clear().env("HOME", home.path()).current_dir(home.path());
    capve.args(["up", "Demo", "--dry-run", "--yes"]).args(flags.split_whitespace()).output().unwrap()
}

fn objects(flags: &str) -> Vec<Value> {
    let output = dry_run(&format!("--endpoint 192.0.2.10 {flags}"));
    assert!(output.status.success(), "{output:?}");
    parse_manifests(&String::from_utf8(output.stdout).unwrap()).unwrap()
}

fn of_kind<'a>(objects: &'a [Value], kind: &str) -> Vec<&'a Value> {
    objects.iter().filter(|object| object["kind"] == kind).collect()
}

#[test]
fn by_default_there_are_two_workers_flannel_and_the_users_key() {
    let objects = objects("-n team");
    assert!(objects.iter().all(|object| object["metadata"]["namespace"] == "team"));
    assert_eq!(of_kind(&objects, "MachineDeployment")[0]["spec"]["replicas"], 2);
    let files = of_kind(&objects, "KubeadmControlPlane")[0]["spec"]["kubeadmConfigSpec"]["files"].as_array();
    let keys = files.unwrap().iter().find(|file| file["path"] == "/etc/capve/ssh-keys").unwrap();
    assert_eq!(keys["content"].as_str().unwrap().trim(), "ssh-rsa AAAAB3 me: [at] home, #1");

    let (cluster, set) = (of_kind(&objects, "Cluster")[0], of_kind(&objects, "ClusterResourceSet")[0]);
    assert_eq!(cluster["metadata"]["name"], "demo");
    let selector = set["spec"]["clusterSelector"]["matchLabels"].as_object().unwrap();
    assert!(
        !selector.is_empty()
            && selector.iter().all(|(key, value)| cluster["metadata"]["labels"][key] == *value)
    );
    assert!(of_kind(&objects, "Secret")[0]["stringData"].to_string().contains("kube-flannel.yml"));
}

#[test]
fn a_template_static_addresses_and_the_load_balancer_combine() {
    let objects = objects(
        "--template 9000 --addresses 192.0.2.20-192.0.2.39/24 --gateway 192.0.2.1 --load-balancer --worker-memory 8G --cni NONE",
    );
    assert_eq!(
        of_kind(&objects, "InClusterIPPool")[0]["spec"]["addresses"],
        json!(["192.0.2.20-192.0.2.39"])
    );
    assert!(of_kind(&objects, "PveCluster")[0]["spec"]["loadBalancer"].is_object());
    let machines = of_kind(&objects, "PveMachineTemplate")
        .into_iter()
        .map(|template| &template["spec"]["template"]["spec"]);
    let mut sizes: Vec<_> = machines
        .map(|spec| (spec["source"]["template"]["vmid"].as_u64(), spec["memory"]["size"].as_str()))
        .collect();
    sizes.sort();
    assert_eq!(sizes, [(Some(9000), Some("4096Mi")), (Some(9000), Some("8192Mi"))]);
    assert!(of_kind(&objects, "ClusterResourceSet").is_empty());
}

#[test]
fn baked_machines_install_nothing_and_the_load_balancer_keeps_the_image() {
    let objects = objects(
        "--bake --load-balancer --gateway 192.0.2.1 --addresses 192.0.2.20-192.0.2.39/24 --bake-address 192.0.2.9",
    );
    for template in of_kind(&objects, "PveMachineTemplate") {
        let name = &template["spec"]["template"]["spec"]["source"]["template"]["name"];
        assert!(name.as_str().unwrap().starts_with("capve-v1."));
    }
    assert!(
        of_kind(&objects, "PveCluster")[0]["spec"]["loadBalancer"]["machine"]["source"]["image"].is_object()
    );
    assert!(!json!(objects).to_string().contains("install-kubernetes"));
}

#[test]
fn what_cannot_work_on_any_proxmox_is_not_printed() {
    for flags in [
        "--control-plane-cores 1",
        "--template 9000 --control-plane-cores 1",
        "--template 9000 --worker-memory 8Mi",
        "--pod-cidr 10.96.0.0/16",
        "--service-cidr 192.0.2.0/24",
        "--addresses 192.0.2.20-192.0.2.39/24 --gateway 192.0.2.10",
        "--addresses 192.0.2.20-192.0.2.39/24 --gateway 10.0.0.1",
    ] {
        let output = dry_run(&format!("--endpoint 192.0.2.10 {flags}"));
        assert!(output.status.code() == Some(1) && output.stdout.is_empty(), "{flags}: {output:?}");
    }
}

#[test]
fn bad_flags_are_refused_by_their_name() {
    assert!(String::from_utf8_lossy(&dry_run("").stderr).contains("give --endpoint"));
    let prefixes =
        dry_run("--endpoint 192.0.2.10/16 --addresses 192.0.2.20-192.0.2.39/24 --gateway 192.0.2.1");
    assert!(String::from_utf8_lossy(&prefixes.stderr).contains("--addresses has /24 and --endpoint /16"));
    for (flags, words) in [
        ("--control-planes 2", "must be odd"),
        ("--worker-memory 4096", "such as 512Mi"),
        ("--addresses 192.0.2.20-192.0.2.39/24", "give --gateway"),
        ("--load-balancer --gateway 192.0.2.1", "give --endpoint ADDRESS/PREFIX"),
        ("--gateway 192.0.2.1", "--gateway is only for"),
        ("--bake --addresses 192.0.2.20-192.0.2.39/24 --gateway 192.0.2.1", "give --bake-address"),
        ("--bake --bake-address 192.0.2.9", "only for a cluster with --addresses"),
        (
            "--bake --addresses 192.0.2.20-192.0.2.39/24 --gateway 192.0.2.1 --bake-address 192.0.2.20",
            "must be outside",
        ),
        ("--services 192.0.2.0/28", "overlaps"),
        (
            "--services 192.0.2.1-192.0.2.5 --addresses 192.0.2.20-192.0.2.39/24 --gateway 192.0.2.1",
            "overlaps",
        ),
        ("--workers 4294967295", "from 0 to 5000"),
        ("--pod-cidr 10.244.0.0/25", "between a /8 and a /24"),
        ("--service-cidr 10.0.0.0/11", "between a /12 and a /28"),
        ("--apt-mirror http:mirror.example.com", "--apt-mirror must be an http://"),
        ("--http-proxy me:hunter2@proxy.example.com:3128", "--http-proxy must be an http://"),
        ("--host root:hunter2@pve1.invalid", "--host must be one host"),
        ("--kube-vip-image=", "must be an image's name"),
        ("--kubeconfig missing", "no usable kubeconfig"),
        ("--cni calico", "must be flannel, cilium, none"),
        ("--addon page.html", "--addon page.html: it is not a manifest"),
        ("--addon huge.yaml", "larger than the 1 MiB"),
        ("--ssh-key missing.pub", "--ssh-key must be a public key"),
    ] {
        let output = dry_run(&format!("--endpoint 192.0.2.10 {flags}"));
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && said.contains(words) && output.stdout.is_empty(),
            "{flags}: {said}"
        );
        assert!(!said.contains("hunter2"), "{said}");
    }
}
