//! k3s, whose provider downloads it at first boot.

use super::{
    BOOTSTRAP, CONTROL_PLANE, Object, Providers, WorkerConfig, control_plane_name, guest::Setup, kube_vip,
};
use crate::blueprint::{
    design::Design,
    node::{Node, list, map},
};

pub(super) fn providers(design: &Design, machines: &Object) -> Providers {
    let manifest = "/var/lib/rancher/k3s/agent/pod-manifests/kube-vip.yaml";
    let machines = machines.versioned_reference().and(map! { "namespace": &design.namespace });
    let spec = map! {
        "replicas": &design.control_plane.count,
        "version": &design.version,
        "machineTemplate": map! { "nodeDeletionTimeout": "5m", "infrastructureRef": machines },
        "kthreesConfigSpec": config(design, kube_vip::files(design, manifest, "/etc/rancher/k3s/k3s.yaml")),
    };
    Providers {
        control_plane: Object::new(CONTROL_PLANE, "KThreesControlPlane", control_plane_name(design), spec),
        worker_config: WorkerConfig {
            api_version: BOOTSTRAP,
            kind: "KThreesConfig",
            template_kind: "KThreesConfigTemplate",
            spec: config(design, Vec::new()),
        },
    }
}

fn config(design: &Design, files: Vec<Node>) -> Node {
    let Setup { files, commands } = Setup { files, commands: Vec::new() }.with_ssh_keys(design);
    map! {
        "serverConfig": map! {
            "cloudProviderName": Node::from("")
                .noted("The default, \"external\", leaves every Node tainted until a cloud controller is installed."),
            "disableCloudController": true,
            "clusterCidr": design.network.pods.first(),
            "serviceCidr": design.network.services.first(),
        },
        "agentConfig": map! {
            "kubeletArgs": list!["provider-id=proxmox://{{ds.meta_data.instance_id}}"],
            "nodeLabels": list![
                "topology.kubernetes.io/region={{ds.meta_data.region}}",
                "topology.kubernetes.io/zone={{ds.meta_data.zone}}",
            ],
        },
        "preK3sCommands": Node::list(commands),
        "files": Node::list(files),
    }
}
