//! A stateful simulator of the Proxmox VE 8 and 9 API.
//!
//! Describe a cluster as a [`World`], make a [`Sim`] of it, and send it requests in process with
//! [`Sim::handle`] or over HTTPS with [`Sim::serve`]. The manual is `docs/pve-sim.md`.

mod api;
mod calls;
mod conformance;
mod error;
mod faults;
mod guest;
mod inspect;
mod locks;
mod model;
mod operator;
mod server;
mod sim;
mod tasks;
#[cfg(test)]
mod tests;
mod timings;
mod tls;
mod version;
mod world;

pub use calls::Call;
pub use conformance::{Conformance, check_conformance};
pub use error::Error;
pub use faults::{Fault, Gate, Rule, RuleId};
pub use guest::{
    Agent, Boot, Exec, ExecResult, Guest, Joined, KUBEADM_ERROR, Outcome, Recording, Script, Seed,
};
pub use inspect::{Actor, Change, HaResource, TaskView, VmView, VolumeView, What};
pub use operator::Backup;
pub use server::Server;
pub use sim::Sim;
pub use timings::Timings;
pub use version::Version;
pub use world::{
    Affinity, BridgeAddress, Firewall, Ha, HaGroup, HaRule, Host, IpSet, IpSetEntry, PciMapping, Pool,
    ROOT_PASSWORD, SecurityGroup, Settings, Storage, StorageKind, TOKEN_ID, TOKEN_SECRET, Token, User,
    VmFirewall, VmSpec, Vnet, WebImage, World,
};
