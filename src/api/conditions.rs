//! The conditions that we own, and every reason they can give. `docs/failures.md` explains each.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString, IntoStaticStr};

/// Messages travel up to Machines and Events; the latter take 1 kB.
pub(super) const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter, IntoStaticStr)]
pub enum ConditionType {
    Ready,
    #[strum(serialize = "VMProvisioned")]
    VmProvisioned,
    Bootstrapped,
    ProxmoxAvailable,
    LoadBalancerReady,
    Paused,
    Draining,
}

/// The reasons of `Draining`, which a machine has for as long as it is to leave its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, EnumString, IntoStaticStr)]
pub(crate) enum DrainReason {
    WaitingToLeave,
    Migrating,
    /// It is tried again after a pause.
    MigrationFailed,
    Replacing,
    CannotLeave,
}

impl DrainReason {
    /// Whether the machine stays where it is unless a person acts.
    pub fn is_stuck(self) -> bool {
        matches!(self, Self::MigrationFailed | Self::CannotLeave)
    }
}

/// Why a machine or a cluster is in its state.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumIter,
    EnumString,
    IntoStaticStr,
)]
#[allow(clippy::upper_case_acronyms, reason = "the variants are the public names")]
pub enum Reason {
    // All is well.
    Ready,
    Available,
    VMRunning,
    BootstrapSucceeded,
    /// The guest gave no proof, but its Node exists.
    NodeJoined,
    /// `bootstrapCheck: None`.
    BootstrapNotChecked,

    Paused,
    NotPaused,
    Deleting,

    // Cluster API has not come this far.
    WaitingForOwner,
    WaitingForClusterInfrastructure,

    // The bootstrap provider, and the data it made.
    WaitingForBootstrapData,
    BootstrapProviderFailed,
    BootstrapDataInvalid,

    // Proxmox, or the spec.
    CredentialsInvalid,
    PermissionDenied,
    ProxmoxUnreachable,
    /// Proxmox answers, but refuses: no quorum, for one.
    ProxmoxError,
    HostUnreachable,
    InvalidConfiguration,
    WaitingForCapacity,
    WaitingForAddress,
    VMCreating,
    VMCreateFailed,
    VMStopped,
    VMNotFound,
    VMLocked,
    /// Something has the recorded VMID, and there is no proof of whose it is.
    VMOwnershipUnclear,
    VMDeleteFailed,
    /// The record annotation is damaged, from a later release, or another object's.
    RecordInvalid,

    // The guest, running the bootstrap data.
    WaitingForBootstrap,
    BootstrapFailed,
    BootstrapTimedOut,

    // The managed load balancer, beside the reasons of its PveMachine.
    LoadBalancerNotServing,
    LoadBalancerReplacing,
    /// The load balancer may still serve, but cannot be checked or given its backends.
    LoadBalancerUnmanageable,

    /// The management cluster's API server refused or failed a request of ours.
    KubernetesError,

    /// A person has paused the VM, or its guest sleeps.
    VMPaused,
    /// QEMU has frozen the guest, after an I/O error or a crash.
    VMHalted,
    /// DHCP has given a control-plane machine another address, on which it does not work.
    AddressChanged,
}

impl Reason {
    /// The status of a condition that gives this reason.
    pub fn is_true(self) -> bool {
        use Reason::*;
        matches!(
            self,
            Ready | Available | VMRunning | BootstrapSucceeded | NodeJoined | BootstrapNotChecked | Paused
        )
    }

    /// Whether something is wrong, as opposed to well or under way.
    pub fn is_trouble(self) -> bool {
        use Reason::*;
        !self.is_true()
            && !matches!(
                self,
                NotPaused
                    | Deleting
                    | WaitingForOwner
                    | WaitingForClusterInfrastructure
                    | WaitingForBootstrapData
                    | WaitingForAddress
                    | VMCreating
                    | WaitingForBootstrap
                    | LoadBalancerReplacing
            )
    }
}

/// A reason, and the words that go with it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{reason}: {detail}")]
pub struct State {
    pub reason: Reason,
    pub detail: String,
    /// The shell command that `detail` advises, for callers that show it apart. Conditions do not store it.
    pub command: Option<String>,
}

impl State {
    pub fn new(reason: Reason, detail: impl Into<String>) -> Self {
        Self { reason, detail: detail.into(), command: None }
    }

    pub fn invalid(detail: impl Into<String>) -> Self {
        Self::new(Reason::InvalidConfiguration, detail)
    }

    pub(crate) fn with_command(self, command: impl Into<Option<String>>) -> Self {
        Self { command: command.into(), ..self }
    }

    /// The state that `condition` was set from, if its reason is one of ours.
    pub fn of(condition: &Condition) -> Option<Self> {
        let detail = condition.message.strip_prefix(&format!("{}: ", condition.reason));
        Some(Self::new(condition.reason.parse().ok()?, detail.unwrap_or(&condition.message)))
    }

    /// The condition's message. Only the message travels above the Machine, so it starts with the reason.
    pub fn message(&self) -> String {
        if self.reason.is_true() || self.detail.is_empty() {
            one_line(&self.detail)
        } else {
            one_line(&self.to_string())
        }
    }
}

impl From<Reason> for State {
    fn from(reason: Reason) -> Self {
        Self::new(reason, "")
    }
}

/// `text` as one printable line that fits a condition or an Event.
pub fn one_line(text: &str) -> String {
    let mut line: String = text.trim().chars().map(|c| if c.is_control() { ' ' } else { c }).collect();
    if line.len() > MAX_MESSAGE_BYTES {
        line.truncate(line.floor_char_boundary(MAX_MESSAGE_BYTES - 3));
        line.push_str("...");
    }
    line
}

pub fn find(conditions: &[Condition], kind: impl Into<&'static str>) -> Option<&Condition> {
    let kind = kind.into();
    conditions.iter().find(|condition| condition.type_ == kind)
}

pub(crate) fn is_ready(conditions: &[Condition]) -> bool {
    find(conditions, ConditionType::Ready).is_some_and(|ready| ready.status == "True")
}

/// Updates an object's conditions, keeping each one's transition time unless it flips.
pub struct Conditions<'a> {
    pub list: &'a mut Vec<Condition>,
    pub generation: Option<i64>,
    pub now: Timestamp,
}

impl Conditions<'_> {
    pub fn set(&mut self, kind: ConditionType, state: &State) {
        self.set_raw(kind, state.reason.is_true(), state.reason.into(), state.message());
    }

    /// For reasons that are not a [`Reason`], as a pool's are not.
    pub fn set_raw(&mut self, kind: ConditionType, is_true: bool, reason: &str, message: String) {
        let status = if is_true { "True" } else { "False" };
        let unchanged = find(self.list, kind).filter(|old| old.status == status);
        // The API server keeps whole seconds, and an equal status must compare equal.
        let now = Time(Timestamp::from_second(self.now.as_second()).unwrap_or(self.now));
        let condition = Condition {
            type_: kind.to_string(),
            status: status.into(),
            reason: reason.into(),
            message,
            observed_generation: self.generation,
            last_transition_time: unchanged.map_or(now, |old| old.last_transition_time.clone()),
        };
        match self.list.iter_mut().find(|old| old.type_ == condition.type_) {
            Some(old) => *old = condition,
            None => self.list.push(condition),
        }
    }

    pub fn remove(&mut self, kind: ConditionType) {
        self.list.retain(|condition| condition.type_ != <&str>::from(kind));
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.set(ConditionType::Paused, &if paused { Reason::Paused } else { Reason::NotPaused }.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_transition_time_moves_only_when_the_status_flips() {
        let mut list = Vec::new();
        let mut set_at = |second, reason: Reason| {
            let now = Timestamp::from_second(second).unwrap();
            Conditions { list: &mut list, generation: None, now }.set(ConditionType::Ready, &reason.into());
            list[0].last_transition_time.0.as_second()
        };
        assert_eq!(set_at(1, Reason::VMCreating), 1);
        assert_eq!(set_at(2, Reason::WaitingForBootstrap), 1);
        assert_eq!(set_at(3, Reason::Ready), 3);
    }

    #[test]
    fn a_message_is_one_bounded_line_that_starts_with_the_reason() {
        let message = State::new(Reason::BootstrapFailed, format!("a\nb\x1b{}", "é".repeat(2000))).message();
        assert!(message.starts_with("BootstrapFailed: a b é"));
        assert!(message.len() <= MAX_MESSAGE_BYTES);
    }
}
