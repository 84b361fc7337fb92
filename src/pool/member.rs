//! One member: a PveMachine and its Machine, in the planner's terms.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;

use crate::{
    api::{
        ConditionType, PveMachine, PveMachineSpec, RECORD_ANNOTATION, REPLACING_ANNOTATION, Reason, State,
        conditions::find,
        machine::{OnFailure, Settings},
        pool::VERSION_ANNOTATION,
    },
    capi::{self, Machine},
    time::after,
    vm,
};

/// What members are made from. The bootstrap data is no part of it, since its token rotates.
#[derive(Clone, Debug)]
pub struct Blueprint {
    pub spec: PveMachineSpec,
    pub version: Option<String>,
    /// How long a member may lack a VM, and the earliest time to count from. `None` until the control plane is initialized.
    pub patience: Option<(Duration, Timestamp)>,
}

impl Blueprint {
    /// `spec` with the fields that may change on a live machine brought up to date.
    pub fn applied_to(&self, spec: &PveMachineSpec) -> PveMachineSpec {
        let Settings { tags, timeouts, bootstrap_check, on_failure, .. } = self.spec.settings.clone();
        let settings = Settings { tags, timeouts, bootstrap_check, on_failure, ..spec.settings.clone() };
        PveMachineSpec { settings, ..spec.clone() }
    }

    fn describes(&self, object: &PveMachine) -> bool {
        object.annotations().get(VERSION_ANNOTATION) == self.version.as_ref()
            && !object.annotations().contains_key(REPLACING_ANNOTATION)
            && PveMachineSpec { provider_id: None, ..self.applied_to(&object.spec) } == self.spec
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: String,
    pub created: Timestamp,
    pub phase: Phase,
    /// It is as the blueprint says, or can be made so in place.
    pub is_current: bool,
    /// Its Machine is annotated to go first.
    pub is_marked: bool,
    pub has_started: bool,
    pub trouble: Option<Trouble>,
    /// When it counts as stalled, unless its VM has started by then.
    pub deadline: Option<Timestamp>,
}

/// In the order in which members are given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Leaving,
    /// Its replacement has been asked for. The machine controller has paced that already.
    Condemned,
    /// A health check has failed it, its VM is gone, or it has stalled.
    Unhealthy,
    /// It will never serve, but is kept or waits out its pause.
    Failed,
    /// It has no VM that has started.
    Pending,
    /// It may well be serving: a move or an outage hides what is known of a healthy machine too.
    Unavailable,
    Available,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Trouble {
    /// The trouble that the PveMachine reports.
    Machine(State),
    /// The trouble that a MachineHealthCheck reports.
    Unhealthy(String),
}

impl Member {
    /// Without a `blueprint` it counts as current.
    pub fn of(
        object: &PveMachine,
        machine: Option<&Machine>,
        blueprint: Option<&Blueprint>,
        now: Timestamp,
    ) -> Self {
        let annotated = |key| machine.is_some_and(|machine| machine.annotations().contains_key(key));
        let condition = |kind: &'static str, status: &str| {
            find(machine?.conditions(), kind).filter(|condition| condition.status == status)
        };
        let created = object.creation_timestamp().map_or(now, |time| time.0);
        let has_started = has_started(object);
        let ready = state(object, ConditionType::Ready);
        let reason = ready.as_ref().map(|ready| ready.reason);
        let is_spared = annotated(capi::SKIP_REMEDIATION_ANNOTATION)
            || capi::is_paused(object, None)
            || machine.is_some_and(|machine| capi::is_paused(machine, None));
        let is_kept = object.spec.settings.on_failure == Some(OnFailure::Keep);
        let may_stall = !has_started && !is_spared && !is_kept && reason.is_some_and(another_may_do_better);
        let deadline = blueprint.and_then(|blueprint| blueprint.patience).filter(|_| may_stall);
        let deadline = deadline.map(|(patience, earliest)| after(created.max(earliest), patience));
        let failed_check = condition("HealthCheckSucceeded", "False")
            .filter(|_| condition("OwnerRemediated", "False").is_some());

        let is_deleting = object.metadata.deletion_timestamp.is_some()
            || machine.is_some_and(|machine| machine.metadata.deletion_timestamp.is_some());
        let phase = match reason {
            _ if is_deleting => Phase::Leaving,
            _ if !is_spared && annotated(capi::REMEDIATE_ANNOTATION) => Phase::Condemned,
            _ if !is_spared && failed_check.is_some() => Phase::Unhealthy,
            Some(Reason::VMNotFound) if !is_spared && !is_kept => Phase::Unhealthy,
            _ if deadline.is_some_and(|deadline| deadline <= now) => Phase::Unhealthy,
            Some(Reason::BootstrapFailed) => Phase::Failed,
            _ if !has_started => Phase::Pending,
            Some(Reason::Ready) if condition("Available", "True").is_some() => Phase::Available,
            _ => Phase::Unavailable,
        };
        // A member that is being replaced says why until it is gone.
        let bootstrapped = state(object, ConditionType::Bootstrapped).filter(|_| is_deleting);
        let trouble = ready.into_iter().chain(bootstrapped).find(|state| state.reason.is_trouble());
        Self {
            name: object.name_any(),
            created,
            phase,
            is_current: blueprint.is_none_or(|blueprint| blueprint.describes(object)),
            is_marked: annotated(capi::DELETE_MACHINE_ANNOTATION),
            has_started,
            trouble: trouble
                .map(Trouble::Machine)
                .or_else(|| failed_check.map(|check| Trouble::Unhealthy(words_of(check).to_owned()))),
            deadline: deadline.filter(|_| phase == Phase::Pending),
        }
    }
}

/// Also reads the record, since `clusterctl move` drops status and keeps annotations.
fn has_started(object: &PveMachine) -> bool {
    let status = object.status.as_ref().and_then(|status| status.initialization.as_ref());
    status.is_some_and(|status| status.provisioned) || {
        let owner = format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any());
        let text = object.annotations().get(RECORD_ANNOTATION).map(String::as_str);
        let record = vm::Record::load(&owner, text, object.spec.provider_id.as_deref());
        // A record that cannot be read may be that of a VM which runs.
        record.map_or(true, |record| record.is_some_and(|record| record.lost || record.boot().is_some()))
    }
}

/// Whether a member that has no VM for this reason can stall. An attempt has a deadline of its own,
/// and a Proxmox that is out of reach is no member's failure.
fn another_may_do_better(reason: Reason) -> bool {
    use Reason::*;
    !matches!(
        reason,
        VMCreating
            | CredentialsInvalid
            | PermissionDenied
            | ProxmoxUnreachable
            | ProxmoxError
            | HostUnreachable
    )
}

fn state(object: &PveMachine, kind: ConditionType) -> Option<State> {
    State::of(find(&object.status.as_ref()?.conditions, kind)?)
}

fn words_of(condition: &Condition) -> &str {
    if condition.message.is_empty() { &condition.reason } else { &condition.message }
}
