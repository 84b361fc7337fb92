//! kube-vip as a static Pod of the control plane, which announces addresses by ARP.

use super::guest;
use crate::{
    api::cluster::DEFAULT_API_PORT,
    blueprint::{
        design::Design,
        node::{Node, list, map},
        yaml,
    },
};

/// Where kube-vip looks for its kubeconfig.
pub const ADMIN_CONF: &str = "/etc/kubernetes/admin.conf";

/// The Pod's manifest at `path`, unless it would have nothing to announce.
pub fn files(design: &Design, path: &str, kubeconfig: &str) -> Vec<Node> {
    if design.load_balancer.is_some() && !design.kube_vip.services {
        return Vec::new();
    }
    vec![guest::file(path, &design.content(yaml::document(&pod(design, kubeconfig))))]
}

fn pod(design: &Design, kubeconfig: &str) -> Node {
    let container = map! {
        "name": "kube-vip",
        "image": &design.kube_vip.image,
        "args": list!["manager", "--prometheusHTTPServer=127.0.0.1:2112"],
        "env": environment(design),
        "securityContext": map! { "capabilities": map! { "add": list!["NET_ADMIN", "NET_RAW"] } },
        "volumeMounts": list![map! { "name": "kubeconfig", "mountPath": ADMIN_CONF, "readOnly": true }],
    };
    let volume = map! { "name": "kubeconfig", "hostPath": map! { "type": "File", "path": kubeconfig } };
    map! {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": map! { "name": "kube-vip", "namespace": "kube-system" },
        "spec": map! {
            "hostNetwork": true,
            "hostAliases": list![map! { "ip": "127.0.0.1", "hostnames": list!["kubernetes"] }],
            "containers": list![container],
            "volumes": list![volume],
        },
    }
}

fn environment(design: &Design) -> Node {
    let variable = |name: &str, value: &str| map! { "name": name, "value": value };
    let holds_endpoint = design.load_balancer.is_none();
    list![
        holds_endpoint.then(|| variable("address", &design.endpoint)),
        variable("port", &DEFAULT_API_PORT.to_string()),
        holds_endpoint.then(|| variable("cp_enable", "true")),
        variable("cp_namespace", "kube-system"),
        design.kube_vip.services.then(|| variable("svc_enable", "true")),
        variable("vip_arp", "true"),
        variable("vip_leaderelection", "true"),
        variable("vip_leaseduration", "15"),
        variable("vip_renewdeadline", "10"),
        variable("vip_retryperiod", "2"),
        map! { "name": "vip_interface", "value": &design.kube_vip.interface },
    ]
}
