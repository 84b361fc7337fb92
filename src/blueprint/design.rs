//! What objects are built from: which features a cluster has, and the value or the variable for each setting.

use std::net::IpAddr;

use super::{
    description::{self, Blueprint, WorkerKind},
    node::{Node, list, map},
};

pub(super) struct Design {
    pub name: String,
    pub namespace: String,
    pub labels: Node,
    pub naming: Naming,
    pub version: Node,
    pub distribution: Distribution,
    pub endpoint: String,
    pub load_balancer: Option<Subnet>,
    pub kube_vip: KubeVip,
    pub control_plane: Group,
    pub workers: Group,
    pub worker_kind: WorkerKind,
    pub is_control_plane_schedulable: bool,
    pub source: Source,
    pub baked: Option<description::Baked>,
    pub proxmox: Proxmox,
    pub network: Network,
    pub ssh_keys: Option<Content>,
    pub downloads: Option<Downloads>,
}

/// How the templates of machines and of their bootstrap data get a new name when they change.
pub(super) enum Naming {
    ByContent,
    /// clusterctl cannot hash, so its names spell out the variables that people change.
    Given {
        control_plane: Node,
        workers: Node,
        worker_config: Node,
    },
}

#[derive(PartialEq)]
pub(super) enum Distribution {
    Kubeadm,
    /// kubeadm under Ignition.
    Flatcar,
    K3s,
    Talos {
        version: Node,
    },
}

pub(super) struct Subnet {
    pub prefix: Node,
    pub gateway: Node,
}

pub(super) struct KubeVip {
    pub image: Node,
    pub interface: Node,
    pub services: bool,
}

pub(super) struct Group {
    pub count: Node,
    pub cores: Node,
    pub sockets: Node,
    pub memory: Node,
    pub disk: Node,
}

pub(super) enum Source {
    Image { url: Node, checksum: Node },
    Template(Node),
}

pub(super) struct Proxmox {
    pub credentials_secret: Option<String>,
    pub region: Node,
    pub hosts: Node,
    pub resource_pool: Node,
    pub storage: Node,
    pub file_storage: Node,
}

pub(super) struct Network {
    pub bridge: Node,
    pub vlan: Node,
    pub pools: Vec<AddressPool>,
    pub nameservers: Node,
    pub pods: Vec<Node>,
    pub services: Vec<Node>,
}

pub(super) struct AddressPool {
    /// `ipv4` or `ipv6`, for the pool's name.
    pub family: &'static str,
    pub ranges: Node,
    pub excluded: Node,
    pub subnet: Subnet,
}

/// What a file in the guest holds.
#[derive(Clone)]
pub(super) enum Content {
    /// A user's text, which may hold anything.
    Literal(String),
    /// What a template's variables will make.
    Substituted(Node),
}

/// Empty text stands for a setting that is not used.
pub(super) struct Downloads {
    pub apt_mirror: String,
    pub kubernetes_apt_mirror: String,
    pub registry_mirror: String,
    pub http_proxy: String,
    pub no_proxy: Vec<String>,
    pub extra_ca: Option<Content>,
}

impl Design {
    /// The content of a file that is made of this design's settings.
    pub fn content(&self, text: String) -> Content {
        match self.naming {
            Naming::ByContent => Content::Literal(text),
            Naming::Given { .. } => Content::Substituted(text.into()),
        }
    }
}

impl From<&Blueprint> for Design {
    fn from(blueprint: &Blueprint) -> Self {
        let Blueprint {
            name,
            namespace,
            labels,
            kubernetes_version,
            endpoint,
            kube_vip,
            control_plane,
            workers,
            worker_kind,
            source,
            baked,
            proxmox,
            network,
            ssh_keys,
            downloads,
        } = blueprint;
        let keys = ssh_keys.iter().map(|key| format!("{}\n", key.trim())).collect();
        Self {
            name: name.clone(),
            namespace: namespace.clone(),
            labels: Node::map(labels.iter().map(|(key, value)| (key.as_str(), value.into()))),
            naming: Naming::ByContent,
            version: kubernetes_version.into(),
            distribution: Distribution::Kubeadm,
            endpoint: endpoint.host.clone(),
            load_balancer: endpoint.load_balancer.map(Subnet::from),
            kube_vip: KubeVip {
                image: (&kube_vip.image).into(),
                interface: kube_vip.interface.as_deref().unwrap_or_default().into(),
                services: kube_vip.services,
            },
            control_plane: control_plane.into(),
            workers: workers.into(),
            worker_kind: *worker_kind,
            is_control_plane_schedulable: workers.count == 0,
            source: source.into(),
            baked: baked.clone(),
            proxmox: proxmox.into(),
            network: Network::of(network, &endpoint.host),
            ssh_keys: (!ssh_keys.is_empty()).then_some(Content::Literal(keys)),
            downloads: (*downloads != description::Downloads::default()).then(|| downloads.into()),
        }
    }
}

impl From<description::Subnet> for Subnet {
    fn from(subnet: description::Subnet) -> Self {
        Self { prefix: u32::from(subnet.prefix).into(), gateway: subnet.gateway.to_string().into() }
    }
}

impl From<&description::Group> for Group {
    fn from(group: &description::Group) -> Self {
        Self {
            count: group.count.into(),
            cores: group.cores.into(),
            sockets: 1.into(),
            memory: format!("{}Mi", group.memory_mib).into(),
            disk: format!("{}Gi", group.disk_gib).into(),
        }
    }
}

impl From<&description::Source> for Source {
    fn from(source: &description::Source) -> Self {
        match source {
            description::Source::Image { url, checksum } => {
                Self::Image { url: url.into(), checksum: checksum.as_ref().into() }
            }
            description::Source::Template(template) => Self::Template(map! {
                "vmid": template.vmid,
                "name": template.name.as_ref().map(ToString::to_string),
                "tags": Node::list(template.tags.iter().map(ToString::to_string)),
            }),
        }
    }
}

impl From<&description::Proxmox> for Proxmox {
    fn from(proxmox: &description::Proxmox) -> Self {
        Self {
            credentials_secret: proxmox.credentials_secret.clone(),
            region: (&proxmox.region).into(),
            hosts: Node::list(&proxmox.hosts),
            resource_pool: proxmox.resource_pool.as_ref().into(),
            storage: proxmox.storage.as_ref().into(),
            file_storage: proxmox.file_storage.as_ref().into(),
        }
    }
}

impl Network {
    fn of(network: &description::Network, endpoint: &str) -> Self {
        let pool = network.addresses.as_ref().map(|addresses| {
            let is_ipv4 = addresses.subnet.gateway.is_ipv4();
            let could_hold_endpoint = endpoint.parse().is_ok_and(|ip: IpAddr| ip.is_ipv4() == is_ipv4);
            AddressPool {
                family: if is_ipv4 { "ipv4" } else { "ipv6" },
                ranges: Node::list(&addresses.ranges),
                excluded: list![could_hold_endpoint.then_some(endpoint)],
                subnet: addresses.subnet.into(),
            }
        });
        Self {
            bridge: network.bridge.as_ref().into(),
            vlan: network.vlan.into(),
            pools: pool.into_iter().collect(),
            nameservers: Node::list(network.dns_servers.iter().map(ToString::to_string)),
            pods: vec![network.pods.to_string().into()],
            services: vec![network.services.to_string().into()],
        }
    }
}

impl From<&description::Downloads> for Downloads {
    fn from(downloads: &description::Downloads) -> Self {
        // The guest reads one setting a line.
        let line = |text: &String| text.replace(char::is_control, "");
        let setting = |text: &Option<String>| text.as_ref().map(line).unwrap_or_default();
        Self {
            apt_mirror: setting(&downloads.apt_mirror),
            kubernetes_apt_mirror: setting(&downloads.kubernetes_apt_mirror),
            registry_mirror: setting(&downloads.registry_mirror),
            http_proxy: setting(&downloads.http_proxy),
            no_proxy: downloads.no_proxy.iter().map(line).collect(),
            extra_ca: downloads.extra_ca.clone().filter(|pem| !pem.is_empty()).map(Content::Literal),
        }
    }
}
