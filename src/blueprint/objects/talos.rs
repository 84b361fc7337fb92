//! Talos, which announces the endpoint's address itself.

use super::{Object, Providers, WorkerConfig, control_plane_name};
use crate::blueprint::{
    design::Design,
    node::{Node, list, map},
    yaml,
};

pub(super) fn providers(design: &Design, machines: &Object, talos_version: &Node) -> Providers {
    let patch = |machine: Node| yaml::document(&map! { "machine": machine });
    let disk = patch(map! { "install": map! { "disk": "/dev/sda" } });
    let interface = map! {
        "deviceSelector": map! { "physical": true },
        "dhcp": true,
        "vip": map! { "ip": &design.endpoint },
    };
    let endpoint = patch(map! { "network": map! { "interfaces": list![interface] } });
    let config = |role: &str, patches: Node| {
        map! { "generateType": role, "talosVersion": talos_version, "strategicPatches": patches }
    };
    let spec = map! {
        "replicas": &design.control_plane.count,
        "version": &design.version,
        "infrastructureTemplate": machines.versioned_reference().and(map! { "namespace": &design.namespace }),
        "controlPlaneConfig": map! { "controlplane": config("controlplane", list![&disk, endpoint]) },
    };
    let api_version = "controlplane.cluster.x-k8s.io/v1alpha3";
    Providers {
        control_plane: Object::new(api_version, "TalosControlPlane", control_plane_name(design), spec),
        worker_config: WorkerConfig {
            api_version: "bootstrap.cluster.x-k8s.io/v1alpha3",
            kind: "TalosConfig",
            template_kind: "TalosConfigTemplate",
            spec: config("worker", list![disk]),
        },
    }
}
