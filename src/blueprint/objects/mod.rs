//! Builds a cluster's objects from its design.

pub(super) mod guest;
pub(super) mod infrastructure;
mod k3s;
mod kube_vip;
pub(super) mod kubeadm;
mod talos;

use sha2::{Digest, Sha256};

use super::{
    description::WorkerKind,
    design::{Design, Distribution, Naming},
    node::{Node, list, map},
};

pub(super) const CLUSTER_LABEL: &str = "cluster.x-k8s.io/cluster-name";

pub(super) const CORE: &str = "cluster.x-k8s.io/v1beta2";
pub(super) const CONTROL_PLANE: &str = "controlplane.cluster.x-k8s.io/v1beta2";
pub(super) const BOOTSTRAP: &str = "bootstrap.cluster.x-k8s.io/v1beta2";
pub(super) const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io/v1alpha1";

#[derive(Clone)]
pub(super) struct Object {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub name: Node,
    pub labels: Node,
    pub spec: Node,
}

impl Object {
    pub fn new(api_version: &'static str, kind: &'static str, name: impl Into<Node>, spec: Node) -> Self {
        Self { api_version, kind, name: name.into(), labels: Node::Absent, spec }
    }

    /// How Cluster API's v1beta2 refers to an object.
    fn reference(&self) -> Node {
        map! { "apiGroup": self.api_version.split('/').next(), "kind": self.kind, "name": &self.name }
    }

    /// How a ClusterClass, and a provider of an older contract, refers to it.
    pub fn versioned_reference(&self) -> Node {
        map! { "apiVersion": self.api_version, "kind": self.kind, "name": &self.name }
    }

    pub fn into_node(self) -> Node {
        let metadata = map! { "name": self.name, "labels": self.labels };
        map! { "apiVersion": self.api_version, "kind": self.kind, "metadata": metadata, "spec": self.spec }
    }
}

/// What a distribution's bootstrap and control-plane providers are given.
struct Providers {
    control_plane: Object,
    worker_config: WorkerConfig,
}

struct WorkerConfig {
    api_version: &'static str,
    kind: &'static str,
    template_kind: &'static str,
    spec: Node,
}

/// Each object comes after those that it refers to: Cluster API waits half a minute for one that it misses.
pub(super) fn all(design: &Design) -> Vec<Node> {
    let spec = templated(infrastructure::machine(design, &design.control_plane));
    let name = match &design.naming {
        Naming::ByContent => hashed(control_plane_name(design), &spec),
        Naming::Given { control_plane, .. } => control_plane.clone(),
    };
    let machines = Object::new(INFRASTRUCTURE, "PveMachineTemplate", name, spec);
    let Providers { control_plane, worker_config } = match &design.distribution {
        Distribution::Kubeadm | Distribution::Flatcar => kubeadm::providers(design, &machines),
        Distribution::K3s => k3s::providers(design, &machines),
        Distribution::Talos { version } => talos::providers(design, &machines, version),
    };
    let pve_cluster =
        Object::new(INFRASTRUCTURE, "PveCluster", &design.name, infrastructure::cluster(design));
    let spec = map! {
        "clusterNetwork": cluster_network(design),
        "infrastructureRef": pve_cluster.reference(),
        "controlPlaneRef": control_plane.reference(),
    };
    let cluster =
        Object { labels: design.labels.clone(), ..Object::new(CORE, "Cluster", &design.name, spec) };

    let mut objects = infrastructure::address_pools(design);
    objects.extend([pve_cluster, machines, control_plane, cluster]);
    objects.extend(workers(design, worker_config));
    objects.push(health_check(design, control_plane_name(design), "Exists"));
    objects.push(health_check(design, workers_name(design), "DoesNotExist"));
    objects.into_iter().map(Object::into_node).collect()
}

fn control_plane_name(design: &Design) -> String {
    format!("{}-control-plane", design.name)
}

fn workers_name(design: &Design) -> String {
    format!("{}-workers", design.name)
}

fn hashed(name: String, spec: &Node) -> Node {
    format!("{name}-{}", hex::encode(&Sha256::digest(spec.to_json().to_string())[..5])).into()
}

pub(super) fn templated(spec: Node) -> Node {
    map! { "template": map! { "spec": spec } }
}

pub(super) fn cluster_network(design: &Design) -> Node {
    map! {
        "pods": map! { "cidrBlocks": Node::list(&design.network.pods) },
        "services": map! { "cidrBlocks": Node::list(&design.network.services) },
    }
}

/// The workers' machine spec, their bootstrap config, and the group that refers to both.
fn workers(design: &Design, config: WorkerConfig) -> [Object; 3] {
    let name = workers_name(design);
    let machine = infrastructure::machine(design, &design.workers);
    let (machine_name, config_name) = match &design.naming {
        Naming::ByContent => (hashed(name.clone(), &machine), hashed(name.clone(), &config.spec)),
        Naming::Given { workers, worker_config, .. } => (workers.clone(), worker_config.clone()),
    };
    let group = map! { "clusterName": &design.name, "replicas": &design.workers.count };
    let member = |machines: &Object, config: &Object| {
        map! {
            "clusterName": &design.name,
            "version": &design.version,
            "bootstrap": map! { "configRef": config.reference() },
            "infrastructureRef": machines.reference(),
        }
    };
    match design.worker_kind {
        WorkerKind::Deployment => {
            let machines =
                Object::new(INFRASTRUCTURE, "PveMachineTemplate", machine_name, templated(machine));
            let config =
                Object::new(config.api_version, config.template_kind, config_name, templated(config.spec));
            let labels = map! { "cluster.x-k8s.io/deployment-name": &name };
            let spec = group.and(map! {
                "selector": map! { "matchLabels": &labels },
                "template": map! {
                    "metadata": map! { "labels": &labels },
                    "spec": member(&machines, &config).and(map! { "deletion": deletion() }),
                },
            });
            [machines, config, Object::new(CORE, "MachineDeployment", name, spec)]
        }
        WorkerKind::Pool => {
            // A PveMachinePool takes edits and rolls its members itself, so it keeps its name.
            let machines = Object::new(INFRASTRUCTURE, "PveMachinePool", &name, map! { "template": machine });
            let config = Object::new(config.api_version, config.kind, config_name, config.spec);
            let spec = group.and(templated(member(&machines, &config)));
            [machines, config, Object::new(CORE, "MachinePool", name, spec)]
        }
    }
}

pub(super) fn deletion() -> Node {
    let why = "The endpoint may be away for longer than the default's ten seconds, and the Node would then be left behind.";
    let stuck = "A volume on a dead host can never be detached, and would hold up the replacement for ever.";
    map! {
        "nodeDeletionTimeoutSeconds": Node::from(300).noted(why),
        "nodeVolumeDetachTimeoutSeconds": Node::from(600).noted(stuck),
    }
}

pub(super) fn checks() -> Node {
    let unreachable = map! { "type": "Ready", "status": "Unknown", "timeoutSeconds": 600 };
    map! {
        "nodeStartupTimeoutSeconds": Node::from(3600)
            .noted("Longer than the provider's own deadlines, so that it is the one to say why a machine failed."),
        "unhealthyNodeConditions": list![unreachable]
            .noted("Ready=False is left out: every Node is in that state until a CNI is installed."),
    }
}

fn health_check(design: &Design, name: String, operator: &str) -> Object {
    let role = map! { "key": "cluster.x-k8s.io/control-plane", "operator": operator };
    let spec = map! {
        "clusterName": &design.name,
        "selector": map! { "matchExpressions": list![role] },
        "checks": checks(),
    };
    Object::new(CORE, "MachineHealthCheck", name, spec)
}
