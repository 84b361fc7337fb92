//! One VM's life, from placement to removal. It has no Kubernetes client.
//!
//! A pass ([`drive`]) asks the pure [`plan`] for one step at a time: look at something, note
//! something in the [`Record`], make a call, or rest. `docs/architecture.md` gives the reasons.

mod act;
pub mod desired;
mod drive;
pub mod hardware;
pub mod journal;
pub mod ledger;
mod memory;
pub mod network;
mod observe;
mod observed;
pub mod orphans;
pub mod ownership;
pub mod placement;
mod plan;
pub mod record;
mod site;
mod snapshot;
pub mod source;
pub mod status;
mod step;
pub mod storage;
pub mod time;
mod trouble;

pub use self::{
    desired::{Desired, Goal, Node, Supplies},
    drive::{Keeper, Outcome, Pass},
    memory::Memory,
    record::{Record, RecordError},
    site::{Connector, Environment, INVENTORY_PERIOD, Site, Sites, Waker},
    snapshot::Snapshot,
    step::Rest,
};
