//! The real-cluster lab: guests are system containers, in which the templates make real Nodes.
//!
//! [`enclose`] runs a program in namespaces and cgroups that are removed however it ends. There a [`Network`]
//! plays the outside world, and each [`RealLab`] is a Proxmox whose VMs boot as [`Container`]s.

mod cgroup;
mod cluster;
mod container;
mod enclosure;
mod file_server;
mod lab;
mod link;
mod managers;
mod network;
mod requirements;

use std::path::PathBuf;

use anyhow::Result;

pub use cluster::RealCluster;
pub use container::{Container, Quirk};
pub use enclosure::enclose;
pub use lab::{CLUSTER, KUBE_VIP_IMAGE, RealLab};
pub use link::Link;
pub use network::Network;

/// The machine's id of a guest's root. No account owns the ids from here on, so a guest has no rights outside.
const GUEST_ROOT_ID: u32 = 100_000;

/// The folder with the guests' disks during a run. The guests' ids may have no way into the repository's.
const DISKS: &str = "/var/lib/capve-lab";

/// A part of what `hack/cluster/setup` has assembled.
fn assembled(name: &str) -> PathBuf {
    crate::repository().join(".lab/cluster").join(name)
}

/// The steps for which the lab runs its own program again. A program that uses the lab must offer these
/// subcommands, and run them before it starts any thread.
#[derive(clap::Subcommand)]
pub enum Helper {
    #[command(hide = true)]
    Janitor,
    #[command(hide = true)]
    GuestMonitor { disk: PathBuf, cgroup: String },
    #[command(hide = true)]
    GuestInit { disk: PathBuf, hierarchies: String },
}

impl Helper {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Janitor => enclosure::clean_up_afterwards(),
            Self::GuestMonitor { disk, cgroup } => container::monitor(&disk, &serde_json::from_str(&cgroup)?),
            Self::GuestInit { disk, hierarchies } => {
                container::init(&disk, &serde_json::from_str::<Vec<_>>(&hierarchies)?)
            }
        }
    }
}
