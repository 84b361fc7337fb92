//! One VM's life, from placement to removal. It has no Kubernetes client.
//!
//! `spec` checks what is wanted. A `pass` then asks the pure `plan` for one step at a time: read something, change
//! the [`Record`], make a call, or rest. [`status`] is derived from the record at the end. `docs/architecture.md`
//! gives the reasons.

#[cfg(test)]
mod fixtures;
pub mod orphans;
pub mod ownership;
pub(crate) mod pass;
pub mod placement;
mod plan;
pub mod record;
mod released;
pub(crate) mod spec;
pub mod status;
pub(crate) mod stranded;

#[doc(hidden)]
#[deprecated]
pub use self::released::paths::*;
pub use self::{
    pass::{Outcome, PollState, RecordStore},
    plan::Rest,
    record::{Record, RecordError},
    spec::desired::{BootInputs, Desired, Goal, Node},
};
