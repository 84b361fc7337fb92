//! What becomes of a machine that has failed after it booted. No I/O.
//!
//! Such a machine may have joined its cluster, so only Cluster API may replace it. capve lists the failure on the
//! PveCluster, sets a time for the replacement, and then asks the Machine's health check for it by an annotation.

mod history;
#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::Timestamp;

pub(crate) use self::history::gist;
pub use self::history::{LONGEST_PAUSE, RUN, list, pause, replacement_pause};
use crate::{
    api::machine::OnFailure,
    capi::{REMEDIATE_ANNOTATION, SKIP_REMEDIATION_ANNOTATION},
    time::{after, between},
    vm::{Record, status::Failure},
};

/// The value of the annotations that we set, so that we never remove a person's.
const OURS: &str = "capve";
/// How often to look for a MachineHealthCheck while it matters, since they are not watched.
const RECHECK: Duration = Duration::from_secs(60);
/// The pause before a replacement in an externally managed cluster, which has no list of failures to count.
const UNCOUNTED_PAUSE: Duration = Duration::from_secs(5 * 60);

/// What to do about the record's time of replacement.
#[derive(Debug, PartialEq)]
pub(crate) enum Schedule<'a> {
    Leave,
    /// The failure is new: list it, and set the time.
    Set(&'a Failure),
    /// The machine has recovered.
    Cancel,
}

pub(crate) fn schedule<'a>(failure: Option<&'a Failure>, record: &Record) -> Schedule<'a> {
    match (failure, record.replace_at) {
        (Some(failure), None) => Schedule::Set(failure),
        // A machine that never booted shows no failure during an outage of Proxmox, without having recovered.
        (None, Some(_)) if record.boot().is_some() => Schedule::Cancel,
        _ => Schedule::Leave,
    }
}

/// When a machine that fails `now` is replaced. `pause` is `None` if there is no list of failures to go by.
pub(crate) fn replacement_time(is_control_plane: bool, pause: Option<Duration>, now: Timestamp) -> Timestamp {
    // A cluster that lacks a control-plane machine cannot afford to wait.
    if is_control_plane { now } else { after(now, pause.unwrap_or(UNCOUNTED_PAUSE)) }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fate {
    /// The machine has not failed.
    Lives,
    /// The bootstrap timed out, but the machine has a Node, so it is not replaced.
    Spared,
    /// The bootstrap timed out, but the machine is to have no Node and may be healthy, so it is not replaced.
    Unjudged,
    /// The machine stays for a person to look at, as `onFailure: Keep` asks.
    Kept,
    /// A replacement is asked for after `wait`.
    Replaced { wait: Duration, obstacle: Option<Obstacle> },
}

/// Why nothing acts on the request for a replacement.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Obstacle {
    NoHealthCheck,
    /// A health check leaves the replacing to the Machine's owner, and Talos's control plane does none.
    TalosControlPlane,
}

impl Fate {
    /// A machine to be replaced is taken to meet no obstacle; the caller corrects that.
    pub fn of(
        failure: Option<&Failure>,
        record: &Record,
        on_failure: Option<OnFailure>,
        now: Timestamp,
    ) -> Self {
        match (failure, record.replace_at) {
            (_, None) => Self::Lives,
            _ if on_failure == Some(OnFailure::Keep) => Self::Kept,
            (Some(Failure { spared: true, .. }), _)
                if record.boot().is_some_and(|boot| boot.has_no_kubelet) =>
            {
                Self::Unjudged
            }
            (Some(Failure { spared: true, .. }), _) => Self::Spared,
            (_, Some(at)) => Self::Replaced { wait: between(now, at), obstacle: None },
        }
    }

    /// What `Ready` adds to its message.
    pub fn remark(self) -> Option<&'static str> {
        match self {
            Self::Spared => Some("it has a Node, so it is not replaced"),
            Self::Kept => Some("it is kept, as onFailure says"),
            Self::Unjudged => Some(
                "its role has no Node to go by, so it is not replaced: if it works, set bootstrapCheck to None, and if not, delete the Machine",
            ),
            Self::Replaced { obstacle: Some(Obstacle::TalosControlPlane), .. } => {
                Some("a Talos control plane does not remediate, so nothing replaces it: delete the Machine")
            }
            Self::Replaced { obstacle: Some(Obstacle::NoHealthCheck), .. } => Some(
                "no MachineHealthCheck covers the Machine, so nothing replaces it: add one, or delete the Machine",
            ),
            Self::Replaced { wait, .. } if !wait.is_zero() => {
                Some("others like it failed before, so it is replaced after a pause")
            }
            Self::Replaced { .. } | Self::Lives => None,
        }
    }

    /// When the fate may change without anything telling us.
    pub fn recheck_in(self) -> Option<Duration> {
        match self {
            Self::Replaced { wait, .. } if !wait.is_zero() => Some(wait.min(RECHECK)),
            Self::Replaced { obstacle: Some(Obstacle::NoHealthCheck), .. } => Some(RECHECK),
            _ => None,
        }
    }

    /// The Machine's annotations to set, and with `None` to remove, given its `current` ones.
    pub fn annotation_changes<'a>(
        self,
        current: impl Fn(&str) -> Option<&'a str>,
    ) -> Vec<(&'static str, Option<&'static str>)> {
        let wanted = [
            (REMEDIATE_ANNOTATION, matches!(self, Self::Replaced { wait: Duration::ZERO, .. })),
            (SKIP_REMEDIATION_ANNOTATION, self == Self::Kept),
        ];
        let change = |(key, is_wanted)| match (current(key), is_wanted) {
            (None, true) => Some((key, Some(OURS))),
            (Some(OURS), false) => Some((key, None)),
            _ => None,
        };
        wanted.into_iter().filter_map(change).collect()
    }
}
