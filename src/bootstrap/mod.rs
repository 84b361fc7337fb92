//! What did the guest make of its bootstrap data?
//!
//! [`gather`] reads files through the guest agent, and [`judge`] turns them into a report without any I/O.
//! Calling a healthy node failed gets it destroyed, so anything short of proof is `Pending` or `Unknown`.

/// A regular expression, compiled on first use.
macro_rules! regex {
    ($pattern:expr) => {{
        static COMPILED: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new($pattern).expect("the pattern is a constant"));
        &*COMPILED
    }};
}

mod agent;
mod arguments;
mod check;
mod cloud_init;
mod commands;
mod crashes;
mod diagnosis;
mod evidence;
mod finding;
mod guest;
mod hints;
mod history;
mod jinja;
mod judge;
mod kubeadm;
mod lines;
mod log;
mod payload;
mod redact;
mod secrets;
#[cfg(test)]
mod tests;
mod tracebacks;

pub use agent::Agent;
pub use check::{Invalid, check};
pub use evidence::{Depth, Evidence, Subject, Witness, gather};
pub use guest::{Guest, GuestError};
pub use judge::{Judgement, judge};
pub use payload::{Format, MAX_BYTES, Payload};

/// The command that gives Cluster API's sign of success, as bootstrap providers do.
pub(crate) const WRITE_SENTINEL: &str =
    "mkdir -p /run/cluster-api && echo success > /run/cluster-api/bootstrap-success.complete";
