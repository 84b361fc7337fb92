//! A VM's processors, memory, disks and devices.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{names::Name, source::DiskFormat, units::Size};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cpu {
    /// Cores per socket.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1024))]
    pub cores: Option<u32>,
    /// Sockets. Omitted: 1 when `cores` is set, else the template's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 16))]
    pub sockets: Option<u32>,
    /// The CPU model, such as `host` or `x86-64-v3`.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub model: Option<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Memory {
    /// The VM's memory, such as `4Gi`. Units are binary, as in Proxmox: `4G` is `4Gi`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<Size>,
    /// Turns ballooning on: the host may take memory back, down to this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minimum: Option<Size>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Firmware {
    Uefi,
    Bios,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RootDisk {
    /// Which of the template's disks this is, such as `scsi1`. Omitted: the first in its boot order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<Name>,
    /// The disk is grown to this size. One that is larger already stays as it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<Size>,
    /// The disk's format on a file storage. A linked clone has its template's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<DiskFormat>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DataDisk {
    /// The disk's serial, by which the guest finds it under `/dev/disk/by-id`.
    #[schemars(length(max = 20), regex(pattern = "^[A-Za-z0-9][A-Za-z0-9_-]*$"))]
    pub name: String,
    /// The disk's size, rounded up to a whole Gi.
    pub size: Size,
    /// Omitted: the root disk's storage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage: Option<Name>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PciDevice {
    /// A PCI resource mapping of the Proxmox datacenter.
    pub mapping: Name,
    /// Attach as PCI Express, which needs the machine type q35.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcie: Option<bool>,
    /// The type of mediated device, for a share of a GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mdev: Option<Name>,
    /// What the device counts as in a template's `status.capacity`, such as `nvidia.com/gpu`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub resource_name: Option<String>,
}
