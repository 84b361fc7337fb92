//! A Job that installs another project's release from inside the new cluster, so that capve carries no copy of it.

use serde_json::{Value, json};

use super::Addon;
use crate::blueprint::Blueprint;

/// The Node's trusted certificates on Debian, Ubuntu and Flatcar. They include the cluster's extra CA.
const TRUSTED: &str = "/etc/ssl/certs/ca-certificates.crt";

/// One command, in an image that has its program.
pub(super) struct Step {
    pub image: String,
    pub command: Vec<String>,
}

impl Step {
    pub fn kubectl(cluster: &Blueprint, arguments: &[&str]) -> Self {
        Self {
            image: format!("registry.k8s.io/kubectl:{}", cluster.kubernetes_version),
            command: ["kubectl"].iter().chain(arguments).map(|word| (*word).to_owned()).collect(),
        }
    }
}

/// The Job runs `steps` in turn as the cluster's administrator, and then gives those rights up.
pub(super) fn job(cluster: &Blueprint, addon: &str, steps: &[Step]) -> Addon {
    let account = format!("capve-install-{addon}");
    let resign = Step::kubectl(cluster, &["delete", "clusterrolebinding", &account]);
    let steps: Vec<_> = steps
        .iter()
        .enumerate()
        .map(|(n, step)| container(cluster, &format!("step-{}", n + 1), step))
        .collect();
    let mut pod = json!({
        "serviceAccountName": account,
        "restartPolicy": "OnFailure",
        // It must run before there is a pod network or a Ready Node.
        "hostNetwork": true,
        "tolerations": [{ "operator": "Exists" }],
        "nodeSelector": { "node-role.kubernetes.io/control-plane": "" },
        "initContainers": steps,
        "containers": [container(cluster, "resign", &resign)],
    });
    if cluster.downloads.extra_ca.is_some() {
        pod["volumes"] = json!([{ "name": "trusted", "hostPath": { "path": TRUSTED, "type": "File" } }]);
    }
    let metadata = json!({ "name": account, "namespace": "kube-system" });
    let objects = [
        json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata }),
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": { "name": account },
            "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin" },
            "subjects": [{ "kind": "ServiceAccount", "name": account, "namespace": "kube-system" }],
        }),
        json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": metadata,
            "spec": {
                "backoffLimit": 100,
                "template": { "metadata": { "labels": { "app": "capve-install" } }, "spec": pod },
            },
        }),
    ];
    // A Job cannot be changed, and its rights must not come back.
    Addon { strategy: "ApplyOnce", ..Addon::of(&format!("{addon}-installer"), objects) }
}

fn container(cluster: &Blueprint, name: &str, step: &Step) -> Value {
    let mut container = json!({ "name": name, "image": step.image, "command": step.command });
    if let Some(proxy) = &cluster.downloads.http_proxy {
        // The kubelet takes `$$` for `$`.
        let proxy = proxy.replace('$', "$$");
        let direct = [cluster.network.services.to_string(), cluster.endpoint.host.clone()];
        let direct = [&direct[..], &cluster.downloads.no_proxy].concat().join(",");
        container["env"] =
            json!([{ "name": "HTTPS_PROXY", "value": proxy }, { "name": "NO_PROXY", "value": direct }]);
    }
    if cluster.downloads.extra_ca.is_some() {
        container["volumeMounts"] = json!([{ "name": "trusted", "mountPath": TRUSTED, "readOnly": true }]);
    }
    container
}
