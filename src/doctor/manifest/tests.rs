use serde_json::{Value, json};

use super::{Cluster, parse};

fn object(namespace: &str, kind: &str, name: &str, spec: Value) -> String {
    format!(
        "---\n{}\n",
        json!({ "kind": kind, "metadata": { "namespace": namespace, "name": name }, "spec": spec })
    )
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
            r"PveMachine a\u{1b}[2J\nb\u{202e}: missing",
        ),
        (object("n", "PveMachine", "a", json!({ "bootstrapCheck": "\u{1b}c", "source": {} })), r"`\u{1b}c`"),
    ] {
        let refusal = parse(&yaml).unwrap_err();
        assert!(refusal.contains(expected), "{refusal}");
        assert!(!refusal.contains(char::is_control) && !refusal.contains("hunter2"), "{refusal}");
    }
}
