//! What a user says about a cluster. It is stored in an annotation, so fields are only ever added, with defaults.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::api::source::{CloneMode, TemplateSelector};

pub(crate) const KUBERNETES_VERSION: &str = "v1.36.4";
/// The default where the version is in a VM template or a Talos image, and so cannot follow the other.
pub(crate) const TEMPLATE_KUBERNETES_VERSION: &str = "v1.34.3";
pub(super) const UBUNTU_IMAGE: &str =
    "https://cloud-images.ubuntu.com/releases/noble/release/ubuntu-24.04-server-cloudimg-amd64.img";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Blueprint {
    pub name: String,
    pub namespace: String,
    /// Labels for the Cluster, by which a ClusterResourceSet can select it.
    pub labels: BTreeMap<String, String>,
    /// With its `v`.
    pub kubernetes_version: String,
    pub endpoint: Endpoint,
    pub kube_vip: KubeVip,
    pub control_plane: Group,
    /// With a count of 0, the control plane takes workloads.
    pub workers: Group,
    pub worker_kind: WorkerKind,
    pub source: Source,
    /// The template that Nodes are cloned from, which is baked from `source`.
    pub baked: Option<Baked>,
    pub proxmox: Proxmox,
    pub network: Network,
    /// Whole lines of `authorized_keys`, for root.
    pub ssh_keys: Vec<String>,
    pub downloads: Downloads,
}

impl Blueprint {
    /// One control-plane machine and no workers, from Ubuntu's image, on DHCP, with kube-vip at `endpoint`.
    pub(crate) fn new(name: &str, endpoint: &str) -> Self {
        let endpoint = Endpoint { host: endpoint.to_owned(), load_balancer: None };
        Self { name: name.to_owned(), endpoint, ..Self::default() }
    }
}

impl Default for Blueprint {
    fn default() -> Self {
        Self {
            name: String::new(),
            namespace: "default".to_owned(),
            labels: BTreeMap::new(),
            kubernetes_version: KUBERNETES_VERSION.to_owned(),
            endpoint: Endpoint::default(),
            kube_vip: KubeVip::default(),
            control_plane: Group::default(),
            workers: Group { count: 0, ..Group::default() },
            worker_kind: WorkerKind::default(),
            source: Source::default(),
            baked: None,
            proxmox: Proxmox::default(),
            network: Network::default(),
            ssh_keys: Vec::new(),
            downloads: Downloads::default(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Endpoint {
    pub host: String,
    /// The network of the HAProxy VM that holds the address. Without one, kube-vip announces it.
    pub load_balancer: Option<Subnet>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Subnet {
    pub prefix: u8,
    pub gateway: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct KubeVip {
    pub image: String,
    /// Omitted: that of the default route.
    pub interface: Option<String>,
    /// Also announce the addresses of LoadBalancer Services. Beside the load balancer, kube-vip does only this.
    pub services: bool,
}

impl Default for KubeVip {
    fn default() -> Self {
        Self { image: "ghcr.io/kube-vip/kube-vip:v1.0.1".to_owned(), interface: None, services: false }
    }
}

/// The machines of one role.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Group {
    pub count: u32,
    pub cores: u32,
    pub memory_mib: u64,
    pub disk_gib: u64,
}

impl Default for Group {
    fn default() -> Self {
        Self { count: 1, cores: 2, memory_mib: 4096, disk_gib: 20 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum WorkerKind {
    #[default]
    Deployment,
    Pool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Source {
    /// An Ubuntu or Debian cloud image, on which Kubernetes is installed at first boot.
    Image { url: String, checksum: Option<String> },
    /// A VM template that has Kubernetes installed.
    Template(TemplateSelector),
}

impl Default for Source {
    fn default() -> Self {
        Self::Image { url: UBUNTU_IMAGE.to_owned(), checksum: None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Baked {
    pub name: String,
    pub clone: CloneMode,
    /// For the VM that is baked, in a cluster with static addresses.
    pub address: Option<IpAddr>,
}

/// Where in Proxmox the VMs go. The provider chooses whatever is omitted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Proxmox {
    /// The name of a Secret for `credentialsRef`.
    pub credentials_secret: Option<String>,
    pub region: String,
    pub hosts: Vec<String>,
    pub resource_pool: Option<String>,
    /// For the VMs' disks.
    pub storage: Option<String>,
    /// For seeds and images.
    pub file_storage: Option<String>,
}

impl Default for Proxmox {
    fn default() -> Self {
        Self {
            credentials_secret: None,
            region: "pve".to_owned(),
            hosts: Vec::new(),
            resource_pool: None,
            storage: None,
            file_storage: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Network {
    /// Omitted: the VM template's, or `vmbr0` for an image.
    pub bridge: Option<String>,
    pub vlan: Option<u32>,
    /// Omitted: DHCP.
    pub addresses: Option<StaticAddresses>,
    pub dns_servers: Vec<IpAddr>,
    pub pods: IpNet,
    pub services: IpNet,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            bridge: None,
            vlan: None,
            addresses: None,
            dns_servers: Vec::new(),
            pods: IpNet::new_assert([10, 244, 0, 0].into(), 16),
            services: IpNet::new_assert([10, 96, 0, 0].into(), 12),
        }
    }
}

/// A pool of the in-cluster IPAM provider.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StaticAddresses {
    /// Each an address, `FIRST-LAST` or a CIDR.
    pub ranges: Vec<String>,
    #[serde(flatten)]
    pub subnet: Subnet,
}

/// How guests reach packages and images where the internet is not at hand.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Downloads {
    /// A URL in place of the distribution's archive.
    pub apt_mirror: Option<String>,
    /// A URL in place of `https://pkgs.k8s.io`.
    pub kubernetes_apt_mirror: Option<String>,
    /// A URL that containerd tries before any registry.
    pub registry_mirror: Option<String>,
    /// A URL, for apt, curl and containerd.
    pub http_proxy: Option<String>,
    /// Hosts, domains and ranges to reach without the proxy, beside private addresses and the cluster's own.
    pub no_proxy: Vec<String>,
    /// Certificates in PEM for the guests to trust.
    pub extra_ca: Option<String>,
}
