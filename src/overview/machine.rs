//! One machine's row: what it is for, where it runs, and how far it has come.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;
use serde::Serialize;
use strum::Display;

use super::need::Need;
use crate::{
    api::{
        ConditionType, PveMachine, RECORD_ANNOTATION, Reason,
        conditions::{DrainReason, find, one_line},
        machine::AddressKind,
        report::Verdict,
    },
    capi::{self, Cluster, Machine},
    load_balancer::{self, machine::is_load_balancer},
    time::between,
    vm::Record,
};

/// The step of an object that has no status.
pub(super) const NOT_REPORTED: &str = "NotReported";
pub(super) const NOT_REPORTED_MESSAGE: &str = "capve has not reported on this yet; if that lasts, check that its manager runs and watches this namespace";

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MachineView {
    pub name: String,
    pub role: Role,
    /// The template or pool that it was made from, as recent failures name it.
    #[serde(rename = "template", skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    pub created: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vmid: Option<u32>,
    pub addresses: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeState>,
    /// The reason of its `Ready` condition.
    pub step: String,
    pub since: Timestamp,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draining: Option<Draining>,
    /// What is amiss with its VM, which runs all the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remark: Option<String>,
    pub paused: bool,
    /// For its `step`. A drain has its own.
    pub needs_person: bool,
    /// It has been Ready, whatever has become of it since.
    #[serde(skip)]
    pub has_come_up: bool,
}

/// How far a machine has come in leaving a host that is drained.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Draining {
    pub step: String,
    pub message: String,
    pub needs_person: bool,
}

impl Draining {
    pub(super) fn of(ours: &PveMachine) -> Option<Self> {
        let condition = find(&ours.status.as_ref()?.conditions, ConditionType::Draining)?;
        (condition.status == "True").then(|| Self {
            step: one_line(&condition.reason),
            message: detail(condition),
            needs_person: condition.reason.parse().is_ok_and(DrainReason::is_stuck),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, Serialize)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Role {
    LoadBalancer,
    ControlPlane,
    Worker,
}

#[derive(Clone, Copy, Debug, PartialEq, Display, Serialize)]
pub(crate) enum NodeState {
    Ready,
    NotReady,
}

impl MachineView {
    pub(super) fn of(
        ours: &PveMachine,
        machine: Option<&Machine>,
        cluster: Option<&Cluster>,
        now: Timestamp,
    ) -> Self {
        let status = ours.status.clone().unwrap_or_default();
        let created = ours.creation_timestamp().map_or(now, |time| time.0);
        let paused = capi::is_paused(ours, cluster);
        let (step, message, since) = match reported_step(ours, machine) {
            Some(step) => step,
            None if paused => (Reason::Paused.to_string(), String::new(), created),
            None => (NOT_REPORTED.into(), NOT_REPORTED_MESSAGE.into(), created),
        };
        let bootstrapped = find(&status.conditions, ConditionType::Bootstrapped);
        // A report explains only the guest's own steps.
        let is_guests_step = matches!(
            step.parse(),
            Ok(Reason::WaitingForBootstrap | Reason::BootstrapFailed | Reason::BootstrapTimedOut)
        );
        let report = status.bootstrap.filter(|report| is_guests_step && report.verdict != Verdict::Succeeded);
        let addresses = status.addresses.iter().filter(|address| address.kind == AddressKind::InternalIp);
        let role = role(ours, machine);
        let stays = step.parse() != Ok(Reason::Deleting);
        Self {
            name: one_line(&ours.name_any()),
            role,
            group: group(ours, machine, role).map(one_line),
            created,
            host: status.vm.as_ref().map(|vm| one_line(&vm.host)),
            vmid: status.vm.as_ref().map(|vm| vm.id),
            addresses: addresses.map(|address| one_line(&address.address)).collect(),
            node: machine.and_then(node),
            needs_person: Need::of(&step).is_due(between(since, now), failed_attempts(ours)),
            draining: Draining::of(ours).filter(|_| stays),
            remark: remark(&status.conditions, &message).filter(|_| stays),
            step,
            since,
            message,
            cause: report.as_ref().and_then(|report| report.cause).map(|cause| cause.to_string()),
            hint: report.and_then(|report| report.hint).as_deref().map(one_line),
            paused,
            has_come_up: bootstrapped.is_some_and(|condition| condition.status == "True"),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.step.parse() == Ok(Reason::Ready)
    }
}

/// The machine's step, the words that go with it, and when it began.
fn reported_step(ours: &PveMachine, machine: Option<&Machine>) -> Option<(String, String, Timestamp)> {
    let status = ours.status.as_ref();
    let ready = status.and_then(|status| find(&status.conditions, ConditionType::Ready));
    let own_deletion = ours.metadata.deletion_timestamp.as_ref();
    if let Some(deleted) =
        machine.and_then(|machine| machine.metadata.deletion_timestamp.as_ref()).or(own_deletion)
    {
        let deleting = |words: Option<&Condition>| {
            Some((Reason::Deleting.to_string(), words.map(detail).unwrap_or_default(), deleted.0))
        };
        // The PveMachine is deleted only once its Node is drained, and that moves its generation on.
        match ready
            .filter(|ready| own_deletion.is_some() && ready.observed_generation == ours.metadata.generation)
        {
            None => return deleting(machine.and_then(|machine| find(machine.conditions(), "Deleting"))),
            Some(ready) if ready.reason.parse() == Ok(Reason::Deleting) => return deleting(Some(ready)),
            Some(_) => {}
        }
    }
    let since = status?.reason_since.as_ref().unwrap_or(&ready?.last_transition_time);
    ready.map(|ready| (one_line(&ready.reason), detail(ready), since.0))
}

/// A condition's message, without the reason that it starts with.
pub(super) fn detail(condition: &Condition) -> String {
    one_line(condition.message.strip_prefix(&format!("{}: ", condition.reason)).unwrap_or(&condition.message))
}

/// What a true `VMProvisioned` says, less the parts that the machine's step has `said`.
fn remark(conditions: &[Condition], said: &str) -> Option<String> {
    let provisioned = find(conditions, ConditionType::VmProvisioned).filter(|it| it.status == "True")?;
    let message = detail(provisioned);
    let parts: Vec<_> = message.split("; ").filter(|part| !said.contains(part)).collect();
    (!parts.is_empty()).then(|| parts.join("; "))
}

fn role(ours: &PveMachine, machine: Option<&Machine>) -> Role {
    let labels = machine.map_or(ours.labels(), ResourceExt::labels);
    if is_load_balancer(ours) {
        Role::LoadBalancer
    } else if labels.contains_key(capi::CONTROL_PLANE_LABEL) {
        Role::ControlPlane
    } else {
        Role::Worker
    }
}

fn group<'a>(ours: &'a PveMachine, machine: Option<&'a Machine>, role: Role) -> Option<&'a str> {
    if role == Role::LoadBalancer {
        return Some(load_balancer::plan::TEMPLATE);
    }
    let template = ours.annotations().get(capi::CLONED_FROM_ANNOTATION);
    let pool = machine.and_then(capi::owner_name::<capi::MachinePool>);
    pool.or(template.or(ours.labels().get(capi::POOL_NAME_LABEL)).map(String::as_str))
}

fn node(machine: &Machine) -> Option<NodeState> {
    let is_ready = find(machine.conditions(), "NodeReady").is_some_and(|ready| ready.status == "True");
    machine.has_node().then_some(if is_ready { NodeState::Ready } else { NodeState::NotReady })
}

/// How many of the machine's VMs were given up before first boot.
fn failed_attempts(ours: &PveMachine) -> u32 {
    record(ours).and_then(|record| record.failures).map_or(0, |failures| failures.count)
}

pub(super) fn record(ours: &PveMachine) -> Option<Record> {
    let owner = format!("{}/{}", ours.namespace().unwrap_or_default(), ours.name_any());
    let record = Record::load(&owner, ours.annotations().get(RECORD_ANNOTATION).map(String::as_str), None);
    record.ok().flatten()
}
