//! `PveMachine`: one VM.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Initialization,
    hardware::{Cpu, DataDisk, Firmware, Memory, PciDevice, RootDisk},
    names::{Name, PoolName, Tag},
    network::{Interface, Vrf},
    report::Report,
    source::{CloneMode, Source},
    units::Span,
};

/// One Proxmox VM. Only `source` is required; omitted hardware is the template's.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "infrastructure.cluster.x-k8s.io",
    version = "v1alpha1",
    kind = "PveMachine",
    namespaced,
    status = "PveMachineStatus",
    derive = "PartialEq",
    doc = "PveMachine is a Proxmox VM that backs a Cluster API Machine.",
    printcolumn(
        name = "Cluster",
        type_ = "string",
        json_path = r".metadata.labels.cluster\.x-k8s\.io/cluster-name"
    ),
    printcolumn(name = "Host", type_ = "string", json_path = ".status.vm.host"),
    printcolumn(name = "VMID", type_ = "integer", json_path = ".status.vm.id"),
    printcolumn(
        name = "Address",
        type_ = "string",
        json_path = ".status.addresses[?(@.type=='InternalIP')].address"
    ),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].status"
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].reason"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].message",
        priority = 1
    )
)]
pub struct PveMachineSpec {
    pub source: Source,
    #[serde(flatten)]
    pub settings: Settings,
    /// `proxmox://<uuid>`. Written by the controller, once; refused in a template.
    #[serde(rename = "providerID", skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub provider_id: Option<String>,
}

// Everything about a VM but its source, which a load balancer may leave out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    /// `Full` (the default), or `Linked`, which is faster but pins the template and stays on its storage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clone: Option<CloneMode>,
    /// The hosts that the VM may run on, among the cluster's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128))]
    pub hosts: Vec<Name>,
    /// Overrides the cluster's range of VMIDs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vmid_range: Option<VmidRange>,
    /// Overrides the cluster's resource pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_pool: Option<PoolName>,
    /// The storage for the VM's disks. Omitted: the template's, or for an image a shared one that is meant for disks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage: Option<Name>,
    /// Processors. From an image: 2 cores of `x86-64-v2-AES`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cpu>,
    /// Memory. From an image: 4Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
    /// `UEFI` or `BIOS`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub firmware: Option<Firmware>,
    /// QEMU's machine type, such as `q35`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine_type: Option<Name>,
    /// The disk that the VM boots from. From an image: 20Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root_disk: Option<RootDisk>,
    /// Empty disks, attached before first boot and removed with the VM.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub data_disks: Vec<DataDisk>,
    /// Network interfaces. Omitted: the template's NICs, on DHCP.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub interfaces: Vec<Interface>,
    /// VRFs in the guest. They need netplan or Ignition.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub vrfs: Vec<Vrf>,
    /// PCI devices, by resource mapping. The VM goes to a host that has them free.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub pci_devices: Vec<PciDevice>,
    /// Put the VM under Proxmox HA once it is bootstrapped, held to its hosts and failure domain. It needs shared disks and no PCI device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub high_availability: Option<bool>,
    /// The VM's Proxmox firewall. Omitted: the template's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub firewall: Option<Firewall>,
    /// `false` keeps the VM's disks out of Proxmox's backups. Omitted: as the template has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup: Option<bool>,
    /// The VM's notes in Proxmox, above the line by which capve knows it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 4096))]
    pub notes: Option<String>,
    /// Proxmox tags, beside those for its cluster and role, and those that the VM has from its template or by hand. May change.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub tags: Vec<Tag>,
    /// Install the QEMU guest agent at first boot if it is missing. Omitted: true for an image, false for a template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub install_guest_agent: Option<bool>,
    /// Deadlines. May change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeouts: Option<Timeouts>,
    /// `Auto` (the default) asks the guest, and goes by the Node where it gives no proof. `Required` insists on the guest's word. `None` does not ask. May change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bootstrap_check: Option<BootstrapCheck>,
    /// `Replace` (the default) has a machine replaced when its bootstrap fails or times out. `Keep` keeps it for a look. May change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_failure: Option<OnFailure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.start <= self.end", "message": "start must not be above end"},
]))]
pub struct VmidRange {
    /// The lowest VMID to use.
    #[schemars(range(min = 100, max = 999_999_999))]
    pub start: u32,
    /// The highest VMID to use.
    #[schemars(range(min = 100, max = 999_999_999))]
    pub end: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Timeouts {
    /// For each attempt to make and start the VM. Omitted: 15m.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub create: Option<Span>,
    /// From the VM's start to the verdict. Omitted: 20m.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bootstrap: Option<Span>,
    /// How long the host of a deleted machine must have been dead before the machine lets go of its VM. Omitted: 10m.
    #[serde(rename = "hostDown", skip_serializing_if = "Option::is_none")]
    pub host_down: Option<Span>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Firewall {
    /// Security groups of the datacenter, which must exist. Naming one turns the VM's firewall on, which then drops what no rule admits.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub security_groups: Vec<Name>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum BootstrapCheck {
    #[default]
    Auto,
    Required,
    None,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum OnFailure {
    #[default]
    Replace,
    Keep,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PveMachineStatus {
    /// `provisioned` is set as soon as the VM runs; `Ready` waits for the verdict.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initialization: Option<Initialization>,
    /// The VM, as it was last seen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vm: Option<VmStatus>,
    /// The VM's hostname and IP addresses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<Address>,
    /// The failure domain that the VM was placed in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_domain: Option<String>,
    /// How bootstrap went. `capve diagnose -o json` prints the same object.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bootstrap: Option<Report>,
    /// `BootstrapFailed`, once the guest has given proof of it. For readers of the older contract.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_reason: Option<MachineFailure>,
    /// The message that goes with `failureReason`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_message: Option<String>,
    /// When `Ready` got its present reason. Its `lastTransitionTime` moves only when it turns true or false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason_since: Option<Time>,
    /// `Ready`, `VMProvisioned`, `Bootstrapped`, `Paused` and, on a host that is drained, `Draining`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum MachineFailure {
    BootstrapFailed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VmStatus {
    /// The VMID.
    pub id: u32,
    /// The Proxmox host.
    pub host: String,
    /// `creating`, `running`, `halted`, `stopped`, `missing` or `unknown`.
    pub state: String,
    /// The VM's name in Proxmox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The lock on the VM, such as `backup`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lock: Option<String>,
    /// The VM's state under Proxmox HA, if it is there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ha: Option<String>,
    /// The storages that were chosen for it, and why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub storage: Vec<String>,
    /// What kept it from migrating when its config was last read.
    #[serde(default, rename = "pinnedBy", skip_serializing_if = "Vec::is_empty")]
    pub pinned_by: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Address {
    /// `Hostname` or `InternalIP`.
    #[serde(rename = "type")]
    pub kind: AddressKind,
    /// The name or address.
    pub address: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum AddressKind {
    Hostname,
    #[serde(rename = "InternalIP")]
    InternalIp,
}
