//! The variables of the clusterctl templates, and what each falls back to.

use super::Flavor;
use crate::blueprint::description::{Blueprint, KUBERNETES_VERSION, UBUNTU_IMAGE};

/// The Image Factory's, with the qemu-guest-agent extension.
const TALOS_IMAGE: &str = "https://factory.talos.dev/image/\
    ce4c980550dd2ab1b17bbf2b08801c7eb59418eafe8f279833297925d67c7515/v1.11.5/nocloud-amd64.qcow2";

/// Displays and parses as the variable's name, such as `TEMPLATE_VMID`.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumIter,
    strum::EnumString,
    strum::IntoStaticStr,
)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub(crate) enum Variable {
    ControlPlaneEndpointIp,
    VmSshKeys,
    KubernetesVersion,
    TalosVersion,
    ControlPlaneMachineCount,
    WorkerMachineCount,
    MachineRevision,

    NumCores,
    NumSockets,
    MemoryMib,
    BootVolumeSize,
    ControlPlaneNumCores,
    ControlPlaneMemoryMib,
    ControlPlaneBootVolumeSize,
    WorkerNumCores,
    WorkerMemoryMib,
    WorkerBootVolumeSize,

    ImageUrl,
    ImageChecksum,
    TemplateVmid,
    TemplateName,
    TemplateTags,
    AllowedNodes,
    ProxmoxStorage,
    ProxmoxFileStorage,
    ProxmoxPool,
    ProxmoxRegion,

    Bridge,
    Vlan,
    NodeIpRanges,
    IpPrefix,
    Gateway,
    NodeIpv6Ranges,
    Ipv6Prefix,
    Ipv6Gateway,
    DnsServers,
    PodCidr,
    ServiceCidr,
    PodCidrIpv6,
    ServiceCidrIpv6,
    KubeVipImage,
    VipNetworkInterface,

    AptMirror,
    KubernetesAptMirror,
    RegistryMirror,
    // Not HTTP_PROXY: the workstation's own would end up in the cluster.
    GuestHttpProxy,
    GuestNoProxy,
    ExtraCa,

    /// Not a setting: the templates' conditions need a variable that nobody sets.
    IfEmpty,
}

/// What a template does when a variable is unset or empty.
#[derive(PartialEq)]
pub(super) enum Fallback {
    Required,
    Nothing,
    Value(String),
    Variable(Variable),
}

impl Variable {
    /// Every variable that some flavor reads.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        <Self as strum::IntoEnumIterator>::iter()
    }

    pub(crate) fn name(self) -> &'static str {
        self.into()
    }

    pub(in crate::blueprint) fn read_by(template: &str) -> Vec<Self> {
        let names: Vec<_> = regex::regex!(r"\$\{#?(\w+)").captures_iter(template).collect();
        Self::all().filter(|variable| names.iter().any(|name| &name[1] == variable.name())).collect()
    }

    pub(super) fn fallback(self, flavor: Flavor) -> Fallback {
        use Variable::*;
        let usual = Blueprint::default();
        Fallback::Value(match self {
            ControlPlaneEndpointIp
            | VmSshKeys
            | NodeIpRanges
            | IpPrefix
            | Gateway
            | NodeIpv6Ranges
            | Ipv6Prefix
            | Ipv6Gateway
            | DnsServers => return Fallback::Required,
            MachineRevision | ImageChecksum | TemplateVmid | TemplateName | TemplateTags | AllowedNodes
            | ProxmoxStorage | ProxmoxFileStorage | ProxmoxPool | Vlan | AptMirror | KubernetesAptMirror
            | RegistryMirror | GuestHttpProxy | GuestNoProxy | ExtraCa | IfEmpty => return Fallback::Nothing,
            Bridge if flavor.clones() => return Fallback::Nothing,
            ControlPlaneNumCores | WorkerNumCores => return Fallback::Variable(NumCores),
            ControlPlaneMemoryMib | WorkerMemoryMib => return Fallback::Variable(MemoryMib),
            ControlPlaneBootVolumeSize | WorkerBootVolumeSize => return Fallback::Variable(BootVolumeSize),

            // People's VM templates have the version that was the default when they made them.
            KubernetesVersion if flavor.clones() || flavor == Flavor::Talos => "v1.34.3".to_owned(),
            KubernetesVersion if flavor == Flavor::K3s => format!("{KUBERNETES_VERSION}+k3s1"),
            KubernetesVersion => usual.kubernetes_version,
            TalosVersion => "v1.11".to_owned(),
            ControlPlaneMachineCount => usual.control_plane.count.to_string(),
            WorkerMachineCount => usual.workers.count.to_string(),
            NumCores => usual.workers.cores.to_string(),
            NumSockets => "1".to_owned(),
            MemoryMib => usual.workers.memory_mib.to_string(),
            BootVolumeSize => usual.workers.disk_gib.to_string(),
            ImageUrl if flavor == Flavor::Talos => TALOS_IMAGE.to_owned(),
            ImageUrl => UBUNTU_IMAGE.to_owned(),
            ProxmoxRegion => usual.proxmox.region,
            Bridge => "vmbr0".to_owned(),
            PodCidr => usual.network.pods.to_string(),
            ServiceCidr => usual.network.services.to_string(),
            PodCidrIpv6 => "fd00:10:244::/56".to_owned(),
            ServiceCidrIpv6 => "fd00:10:96::/112".to_owned(),
            KubeVipImage => usual.kube_vip.image,
            VipNetworkInterface => r#""""#.to_owned(),
        })
    }
}
