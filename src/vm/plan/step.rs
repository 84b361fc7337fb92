//! What the planner can ask for. A step is exact: whoever carries it out chooses nothing.

use std::time::Duration;

use crate::{
    api::State,
    bootstrap::Depth,
    datacenter::SeedSearch,
    proxmox::{
        CloneOptions, Download, FirewallChange, HaChange, Host, Params, Power, Upid, VmRef, Vmid, Volid,
    },
    seed::Seed,
    vm::record::{Op, Record, SeedVolume},
};

#[derive(Debug, PartialEq)]
pub enum Step {
    Look(Query),
    /// Go on with this record. It is stored before the next call, and at the end of the pass.
    Note(Box<Record>),
    Call(Op, Box<Call>),
    /// End a task that is overdue.
    Abort(Upid),
    Rest(Rest),
    /// Rest until the host has fewer disks to copy.
    Queue(Host, Rest),
    /// Nothing of the machine is left in Proxmox.
    Released,
}

/// The end of a pass: nothing more can be done for the machine now.
#[derive(Clone, Debug, PartialEq)]
pub struct Rest {
    /// What the machine waits for. `None` if its status follows from the record alone.
    pub state: Option<State>,
    /// When to look again, if nothing happens before.
    pub wake_in: Option<Duration>,
    /// The VM never came up and cannot be made again, since it may have booted.
    pub beyond_repair: bool,
}

impl Rest {
    pub fn new(state: State, wake_in: Duration) -> Self {
        Self { state: Some(state), wake_in: Some(wake_in), beyond_repair: false }
    }
}

impl Op {
    /// The operation in words, for conditions and the log.
    pub fn doing(&self) -> &'static str {
        match self {
            Op::Download => "downloading the image",
            Op::Make => "making the VM",
            Op::MoveDisk => "moving a disk to its storage",
            Op::Configure | Op::Edit => "configuring the VM",
            Op::Resize => "growing the root disk",
            Op::Retag(_) => "setting tags",
            Op::Upload(_) => "uploading the seed",
            Op::DeleteSeed(_) => "deleting a seed",
            Op::Start => "starting the VM",
            Op::Shutdown => "shutting the VM down",
            Op::Stop => "stopping the VM",
            Op::Destroy => "destroying the VM",
            Op::Migrate => "migrating the VM",
            Op::ImportSeed => "making a disk of the seed",
            Op::Ha => "configuring HA",
        }
    }
}

/// Something to read from Proxmox or a guest.
#[derive(Clone, Debug, PartialEq)]
pub enum Query {
    Inventory,
    StorageFacts,
    Bridges,
    CpuModels,
    SecurityGroups,
    /// The VM's firewall, with the rules of these security groups.
    Firewall(VmRef, Vec<String>),
    /// What HA has on the VMID, and under this name.
    Ha(Vmid, String),
    MigrationError(VmRef),
    /// The configs of these candidates for the template, which may come from a cache.
    Templates(Vec<VmRef>),
    /// The PCI mappings of these names, and who holds their devices.
    Devices(Vec<String>),
    /// The live configs of VMs that may carry our marker, the likeliest first.
    Suspects(Vec<VmRef>),
    /// The live config of the template.
    Source(VmRef),
    HasImage(Host, Volid),
    IsFree(Vmid),
    Vm(VmRef),
    IsRunning(VmRef),
    /// Whether an upload for this host and storage would go by SSH between hosts.
    NeedsSsh(Host, String),
    /// Another VM that has this seed attached.
    SeedUser(SeedSearch),
    /// With `from_list`, the host runs so many of our tasks that one list of them is cheaper than asking for each.
    Task {
        task: Upid,
        from_list: bool,
    },
    Guest(GuestQuery),
}

#[derive(Clone, Debug, PartialEq)]
pub struct GuestQuery {
    pub vm: VmRef,
    pub addresses: bool,
    /// How much evidence to gather. `None` if no verdict is wanted.
    pub depth: Option<Depth>,
    pub overdue: bool,
}

/// A change to make in Proxmox.
#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Download {
        host: Host,
        volume: Volid,
        download: Download,
    },
    Clone {
        source: VmRef,
        new: VmRef,
        options: CloneOptions,
    },
    Create(VmRef, Params),
    MoveDisk(VmRef, Params),
    Configure(VmRef, Params),
    /// Proxmox stores this change's values as they are given, so the new config is known without another read.
    AttachSeed(VmRef, Params),
    Resize {
        vm: VmRef,
        disk: String,
        bytes: u64,
        digest: Option<String>,
    },
    /// Whether the seed holds the bootstrap data is in the volume's name.
    Upload(SeedVolume, Seed),
    DeleteVolume(Host, Volid),
    Power(VmRef, Power),
    Migrate(VmRef, Host),
    Firewall(VmRef, Vec<FirewallChange>),
    Ha(HaChange),
    /// With `strays`, also the disks of that VMID which the config does not name.
    Destroy {
        vm: VmRef,
        strays: bool,
    },
}
