use serde_json::{Value, json};

use super::{Cluster, Manifest, documents, parse};
use crate::doctor::Report;

fn object(namespace: &str, kind: &str, name: &str, spec: Value) -> String {
    let version = match kind {
        "KubeadmControlPlane" => "controlplane.cluster.x-k8s.io/v1beta2",
        ours if ours.starts_with("Pve") => "infrastructure.cluster.x-k8s.io/v1alpha1",
        _ => "cluster.x-k8s.io/v1beta2",
    };
    let metadata = json!({ "namespace": namespace, "name": name });
    format!("---\n{}\n", json!({ "apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec }))
}

fn template(namespace: &str, name: &str) -> String {
    let machine = json!({ "source": { "template": { "vmid": 9000 } } });
    object(namespace, "PveMachineTemplate", name, json!({ "template": { "spec": machine } }))
}

/// A cluster with one control-plane machine and some workers, all from the template `template`.
fn cluster(namespace: &str, name: &str, template: &str, workers: u64) -> String {
    let machines =
        json!({ "spec": { "infrastructureRef": { "kind": "PveMachineTemplate", "name": template } } });
    let references = json!({
        "infrastructureRef": { "kind": "PveCluster", "name": name },
        "controlPlaneRef": { "kind": "KubeadmControlPlane", "name": name },
    });
    [
        ("Cluster", references),
        ("PveCluster", json!({})),
        ("KubeadmControlPlane", json!({ "machineTemplate": machines })),
        ("MachineDeployment", json!({ "clusterName": name, "replicas": workers, "template": machines })),
    ]
    .map(|(kind, spec)| object(namespace, kind, name, spec))
    .concat()
}

fn replicas(clusters: &[Cluster]) -> Vec<Vec<u64>> {
    clusters.iter().map(|cluster| cluster.groups.iter().map(|group| group.replicas).collect()).collect()
}

#[test]
fn each_cluster_counts_its_own_machines() {
    for (case, files, expected) in [
        (
            "a shared template",
            vec![template("n", "t"), cluster("n", "a", "t", 2), cluster("n", "b", "t", 5)],
            vec![vec![3], vec![6]],
        ),
        (
            "one name in two namespaces",
            vec![
                template("n", "t"),
                cluster("n", "a", "t", 2),
                template("o", "t"),
                cluster("o", "a", "t", 5),
            ],
            vec![vec![3], vec![6]],
        ),
        (
            "a cluster given twice",
            vec![template("n", "t"), cluster("n", "a", "t", 2), cluster("n", "a", "t", 5)],
            vec![vec![6]],
        ),
        (
            "a template without a namespace",
            vec![
                template("n", "t").replace(r#""n""#, "null"),
                cluster("n", "a", "t", 2),
                cluster("o", "b", "t", 5),
            ],
            vec![vec![3], vec![6]],
        ),
        ("a template alone", vec![template("n", "t")], vec![vec![1]]),
    ] {
        assert_eq!(replicas(&parse(&files.concat()).unwrap()), expected, "{case}");
    }
}

#[test]
fn two_thousand_clusters_are_read() {
    let names = (0..2000).map(|number| format!("c{number}"));
    let yaml: String = names.flat_map(|name| [template("n", &name), cluster("n", &name, &name, 2)]).collect();
    assert_eq!(replicas(&parse(&yaml).unwrap()), vec![vec![3]; 2000]);
}

#[test]
fn a_refusal_is_one_plain_line() {
    let aliases = (1..30).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1));
    for (yaml, expected) in [
        (format!("{}{}", "[".repeat(100), "]".repeat(100)), "too many objects, values, aliases or levels"),
        (
            format!("a0: &a0 x\n{}", aliases.collect::<String>()),
            "too many objects, values, aliases or levels",
        ),
        ("a: 1\npassword: [hunter2\n".into(), "it is not valid YAML: "),
        (
            object("n", "PveMachine", "a\u{1b}[2J\nb\u{202e}", json!({})),
            r"PveMachine a\u{1b}[2J\nb\u{202e}: spec.source is required",
        ),
        (
            object("n", "PveMachine", "a", json!({ "\u{1b}c": "hunter2", "source": {} })),
            r"spec.\u{1b}c is an unknown",
        ),
    ] {
        let refusal = parse(&yaml).unwrap_err();
        assert!(refusal.contains(expected), "{refusal}");
        assert!(!refusal.contains(char::is_control) && !refusal.contains("hunter2"), "{refusal}");
    }
}

/// The findings for a cluster of which each object of `kind` has had `change` merged in.
fn messages_after(kind: &str, change: &Value) -> Vec<String> {
    let mut objects = documents(&[template("n", "t"), cluster("n", "a", "t", 2)].concat()).unwrap();
    let changed = objects.iter_mut().filter(|object| object["kind"] == kind);
    changed.for_each(|object| json_patch::merge(object, change));
    let findings = Report::new(Manifest::read(&objects).unwrap().findings).findings;
    findings.into_iter().map(|finding| finding.message).collect()
}

#[test]
fn each_mistake_gives_one_finding_that_names_the_field() {
    let machine = |spec: Value| ("PveMachineTemplate", json!({ "spec": { "template": { "spec": spec } } }));
    let spec = |kind, spec: Value| (kind, json!({ "spec": spec }));
    let disk = json!({ "name": "a", "size": "1Gi" });
    for ((kind, change), expected) in [
        (("Cluster", json!({ "kind": "cluster" })), "kind: cluster is no kind; write Cluster"),
        (("PveCluster", json!({ "kind": "PVECluster" })), "write PveCluster"),
        (("PveMachineTemplate", json!({ "kind": "PveMachineTemplates" })), "write PveMachineTemplate"),
        (("MachineDeployment", json!({ "kind": null })), "kind is required"),
        (("PveCluster", json!({ "apiVersion": "infrastructure.cluster.x-k8s.io/v1beta1" })), "/v1alpha1"),
        (("Cluster", json!({ "apiVersion": null })), "apiVersion must start with cluster.x-k8s.io/"),
        (("MachineDeployment", json!({ "metadata": { "name": "Demo_1" } })), "metadata.name must be"),
        (
            ("PveCluster", json!({ "metadata": { "lables": {} } })),
            "metadata.lables is an unknown field: write labels",
        ),
        (("PveCluster", json!({ "spec": null, "Spec": {} })), "Spec is an unknown field: write spec"),
        (
            spec("Cluster", json!({ "infrastructureRef": { "kind": "pvecluster" } })),
            "spec.infrastructureRef.kind",
        ),
        (
            spec("Cluster", json!({ "infrastructureRef": { "apiGroup": "cluster.x-k8s.io" } })),
            "apiGroup must be",
        ),
        (
            spec("Cluster", json!({ "infrastructureRef": { "name": "b" } })),
            "PveCluster b, which is not in the file",
        ),
        (spec("KubeadmControlPlane", json!({ "replicas": 2 })), "spec.replicas must be odd"),
        (spec("KubeadmControlPlane", json!({ "version": 1.34 })), "spec.version must be a whole"),
        (spec("MachineDeployment", json!({ "replicas": -1 })), "must be a whole number"),
        (spec("PveCluster", json!({ "hosts": "pve1" })), "spec.hosts must be a list"),
        (spec("PveCluster", json!({ "hosts": ["pve1 pve2"] })), "spec.hosts[0]: must be a name"),
        (
            spec("PveCluster", json!({ "nameservers": ["192.0.2.1/24"] })),
            "spec.nameservers[0]: must be an IP",
        ),
        (
            spec("PveCluster", json!({ "controlPlaneEndpoint": { "host": "192.0.2.300" } })),
            "must be an IP address",
        ),
        (spec("PveCluster", json!({ "controlPlaneEndpoint": { "port": "6443" } })), "without quotes"),
        (spec("PveCluster", json!({ "vmidRange": { "start": 200, "end": 100 } })), "start must not be above"),
        (spec("PveCluster", json!({ "credentialsRef": { "name": "A" } })), "name must match"),
        (machine(json!({ "memroy": {} })), "spec.template.spec.memroy is an unknown field: write memory"),
        (machine(json!({ "cpu": { "speed": 3 } })), "remove it; the fields here are cores, sockets, type"),
        (machine(json!({ "source": { "template": { "vmid": null, "vmID": 9000 } } })), "write vmid"),
        (machine(json!({ "source": { "template": { "name": "a" } } })), "exactly one of name, vmid and tags"),
        (machine(json!({ "source": { "template": null } })), "exactly one of template and image"),
        (machine(json!({ "source": { "template": null, "image": { "url": "a.img" } } })), "must be an http"),
        (machine(json!({ "memory": { "size": "4096" } })), "such as 512Mi"),
        (machine(json!({ "firmware": "uefi" })), "one of UEFI, BIOS"),
        (machine(json!({ "providerID": "a" })), "remove providerID"),
        (machine(json!({ "dataDisks": [disk, disk] })), "has one name twice"),
        (
            machine(json!({ "interfaces": [{ "routes": [{ "to": "10.0.0.0/33" }] }] })),
            "routes[0].to: must be a network",
        ),
    ] {
        let messages = messages_after(kind, &change);
        assert!(matches!(&messages[..], [one] if one.contains(expected)), "{change}: {messages:?}");
    }
}

#[test]
fn what_the_api_server_takes_passes() {
    let machine = json!({
        "memory": { "size": " 4 GiB" }, "cpu": { "cores": 2.0 }, "timeouts": { "create": "1h30m" },
        "interfaces": [{ "vlan": null, "routes": [{ "to": "0.0.0.0/0", "via": "192.0.2.1" }] }],
    });
    let external = json!({ "clusterConfiguration": { "etcd": { "external": {} } } });
    for (kind, change) in [
        (
            "PveMachineTemplate",
            json!({ "spec": { "template": { "metadata": { "labels": { "a": "b" } }, "spec": machine } } }),
        ),
        (
            "PveCluster",
            json!({ "status": { "any": 1 }, "spec": { "controlPlaneEndpoint": { "host": "2001:db8::1" } } }),
        ),
        (
            "KubeadmControlPlane",
            json!({ "spec": { "replicas": 2, "version": "1.34.1", "kubeadmConfigSpec": external } }),
        ),
        ("MachineDeployment", json!({ "kind": "GKECluster" })),
        (
            "MachineDeployment",
            json!({ "kind": "Cluster", "apiVersion": "postgresql.cnpg.io/v1", "metadata": { "name": "b" } }),
        ),
    ] {
        assert_eq!(messages_after(kind, &change), [""; 0], "{change}");
    }
}

#[test]
fn the_variables_of_our_class_are_checked_as_specs() {
    let machine = json!({ "source": { "template": { "vmid": 9000 } }, "cpus": { "cores": 2 } });
    let variables =
        json!([{ "name": "pveCluster", "value": {} }, { "name": "controlPlaneMachine", "value": machine }]);
    let refusal =
        parse(&object("n", "Cluster", "a", json!({ "topology": { "variables": variables } }))).unwrap_err();
    assert_eq!(refusal, "Cluster a: controlPlaneMachine.cpus is an unknown field: write cpu");
}
