//! The clusterctl templates that a release has, and the design of each.

use super::{
    Variable::{self, *},
    substitution::{self, if_set},
    variables::Fallback,
};
use crate::blueprint::{
    description::WorkerKind,
    design::{
        AddressPool, Content, Design, Distribution, Downloads, Group, KubeVip, Naming, Network, Proxmox,
        Source, Subnet,
    },
    node::{Node, list, map},
};

const CLUSTER_NAME: &str = "${CLUSTER_NAME}";

/// A role's variables for cores, memory and disk.
type Sizes = [Variable; 3];

const CONTROL_PLANE_SIZES: Sizes = [ControlPlaneNumCores, ControlPlaneMemoryMib, ControlPlaneBootVolumeSize];
const WORKER_SIZES: Sizes = [WorkerNumCores, WorkerMemoryMib, WorkerBootVolumeSize];

/// Displays and parses as clusterctl's `--flavor` takes it, and as `default`.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumIter, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Flavor {
    Default,
    Static,
    DualStack,
    MachinePool,
    LoadBalancer,
    VmTemplate,
    Flatcar,
    #[strum(serialize = "k3s")]
    K3s,
    Talos,
    Topology,
}

impl Flavor {
    pub(super) fn clones(self) -> bool {
        matches!(self, Self::VmTemplate | Self::Flatcar)
    }

    pub(super) fn design(self) -> Design {
        let distribution = match self {
            Self::Flatcar => Distribution::Flatcar,
            Self::K3s => Distribution::K3s,
            Self::Talos => Distribution::Talos { version: self.bare(TalosVersion) },
            _ => Distribution::Kubeadm,
        };
        Design {
            name: CLUSTER_NAME.to_owned(),
            namespace: "${NAMESPACE}".to_owned(),
            labels: Node::Absent,
            naming: Naming::Given {
                control_plane: self.template_name("control-plane", CONTROL_PLANE_SIZES),
                workers: self.template_name("workers", WORKER_SIZES),
                worker_config: format!("{CLUSTER_NAME}{}-workers", revision()).into(),
            },
            version: self.bare(KubernetesVersion),
            downloads: (distribution == Distribution::Kubeadm).then(|| self.downloads()),
            distribution,
            endpoint: self.text(ControlPlaneEndpointIp),
            load_balancer: (self == Self::LoadBalancer).then(|| self.subnet(IpPrefix, Gateway)),
            kube_vip: KubeVip {
                image: self.bare(KubeVipImage),
                interface: self.bare(VipNetworkInterface),
                services: false,
            },
            control_plane: self.group(ControlPlaneMachineCount, CONTROL_PLANE_SIZES),
            workers: self.group(WorkerMachineCount, WORKER_SIZES),
            worker_kind: if self == Self::MachinePool { WorkerKind::Pool } else { WorkerKind::Deployment },
            is_control_plane_schedulable: false,
            source: self.source(),
            baked: None,
            proxmox: Proxmox {
                credentials_secret: None,
                region: self.text(ProxmoxRegion).into(),
                hosts: self.list(AllowedNodes),
                resource_pool: self.name(ProxmoxPool),
                storage: self.name(ProxmoxStorage),
                file_storage: self.name(ProxmoxFileStorage),
            },
            network: self.network(),
            ssh_keys: Some(Content::Substituted(substitution::lines_as_text(VmSshKeys))),
        }
    }

    /// Such as `demo-v1.36.4-1x2c-4096m-20g-workers`.
    fn template_name(self, role: &str, sizes: Sizes) -> Node {
        let [cores, memory, disk] = sizes.map(|size| self.text(size));
        let parts = [
            format!("{CLUSTER_NAME}{}", revision()),
            substitution::version_in_name(self),
            format!("{}x{cores}c", self.text(NumSockets)),
            format!("{memory}m"),
            format!("{disk}g-{role}"),
        ];
        Node::Verbatim(format!("\"{}\"", parts.join("\\\n  -")))
            .noted("A machine template cannot be edited, so a new version, size or MACHINE_REVISION gives a new name.")
    }

    fn group(self, count: Variable, [cores, memory, disk]: Sizes) -> Group {
        Group {
            count: self.bare(count),
            cores: self.bare(cores),
            sockets: self.bare(NumSockets),
            memory: Node::Verbatim(format!("{}Mi", self.text(memory))),
            disk: Node::Verbatim(format!("{}Gi", self.text(disk))),
        }
    }

    fn source(self) -> Source {
        if !self.clones() {
            return Source::Image { url: self.text(ImageUrl).into(), checksum: self.name(ImageChecksum) };
        }
        let selector = map! { "vmid": self.bare(TemplateVmid), "name": self.name(TemplateName), "tags": self.list(TemplateTags) };
        Source::Template(selector.noted("Exactly one of the three."))
    }

    fn network(self) -> Network {
        let mut network = Network {
            bridge: self.name(Bridge),
            vlan: self.bare(Vlan),
            pools: Vec::new(),
            nameservers: Node::Absent,
            pods: vec![self.bare(PodCidr)],
            services: vec![self.bare(ServiceCidr)],
        };
        if matches!(self, Self::Static | Self::DualStack | Self::LoadBalancer) {
            network.nameservers = self.list(DnsServers);
        }
        if matches!(self, Self::Static | Self::DualStack) {
            network.pools.push(AddressPool {
                family: "ipv4",
                ranges: self.list(NodeIpRanges),
                excluded: list![self.text(ControlPlaneEndpointIp)],
                subnet: self.subnet(IpPrefix, Gateway),
            });
        }
        if self == Self::DualStack {
            network.pools.push(AddressPool {
                family: "ipv6",
                ranges: self.list(NodeIpv6Ranges),
                excluded: Node::Absent,
                subnet: self.subnet(Ipv6Prefix, Ipv6Gateway),
            });
            network.pods.push(self.text(PodCidrIpv6).into());
            network.services.push(self.text(ServiceCidrIpv6).into());
        }
        network
    }

    fn subnet(self, prefix: Variable, gateway: Variable) -> Subnet {
        Subnet { prefix: self.bare(prefix), gateway: self.text(gateway).into() }
    }

    fn downloads(self) -> Downloads {
        Downloads {
            apt_mirror: self.text(AptMirror),
            kubernetes_apt_mirror: self.text(KubernetesAptMirror),
            registry_mirror: self.text(RegistryMirror),
            http_proxy: self.text(GuestHttpProxy),
            no_proxy: vec![self.text(GuestNoProxy)],
            extra_ca: Some(Content::Substituted(substitution::folded_pem(ExtraCa))),
        }
    }

    fn text(self, variable: Variable) -> String {
        substitution::value(self, variable)
    }

    /// A value whose type YAML tells.
    fn bare(self, variable: Variable) -> Node {
        self.field(variable, Node::Verbatim(self.text(variable)))
    }

    /// A string, even if it looks like a number, and whether or not the user has quoted it.
    fn name(self, variable: Variable) -> Node {
        self.field(variable, Node::Verbatim(format!("!!str {}", self.text(variable))))
    }

    fn list(self, variable: Variable) -> Node {
        self.field(variable, substitution::list(variable))
    }

    fn field(self, variable: Variable, node: Node) -> Node {
        if variable.fallback(self) == Fallback::Nothing { if_set(variable, node) } else { node }
    }
}

fn revision() -> String {
    substitution::suffix(MachineRevision, "-")
}
