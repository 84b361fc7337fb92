//! The one place where a machine's status is written, and the Events for what changed in it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use uuid::Uuid;

use super::{Findings, UNWATCHED};
use crate::{
    api::{
        ConditionType, PveMachine, PveMachineStatus, Reason, State,
        conditions::{Conditions, DrainReason, find},
        machine::VmStatus,
    },
    controllers::shared::{
        Context, Next, Result,
        objects::{self, is_deleting, key, record_of},
    },
    vm::{Desired, Record, RecordError, Rest, status::Situation},
};

/// How the work of a pass ended.
pub enum Ending {
    Paused,
    /// The record cannot be used, and nothing is done until a person has mended it.
    RecordInvalid(RecordError),
    Resting(Rest),
    /// The machine is cleaned up, and has no status to write.
    Gone,
}

impl Ending {
    pub fn wake_in(&self) -> Next {
        match self {
            Self::Resting(rest) => rest.wake_in,
            // A change to the record alone wakes no one.
            Self::RecordInvalid(_) => Some(UNWATCHED),
            Self::Paused | Self::Gone => None,
        }
    }
}

pub(super) async fn write(
    context: &Context,
    machine: &mut PveMachine,
    ending: &Result<Ending>,
    findings: &Findings,
) -> Result<()> {
    let generation = machine.metadata.generation;
    let rest = match ending {
        Ok(Ending::Gone) => return Ok(()),
        Ok(Ending::Paused) => return objects::show_paused(context, machine, |it| &mut it.conditions).await,
        Ok(Ending::RecordInvalid(error)) => {
            return show_only(context, machine, &State::new(Reason::RecordInvalid, error.to_string())).await;
        }
        Ok(Ending::Resting(rest)) => rest.clone(),
        Err(error) => match error.state() {
            Some(state) => Rest::new(state, UNWATCHED),
            None => return Ok(()),
        },
    };
    // Status goes by the record that is stored. After an error, the pass's own may be ahead of it.
    let record = record_of(machine).ok().flatten().unwrap_or_else(|| Record::new(key(machine), Uuid::nil()));
    if let Some(state) = rest.state.as_ref().filter(|_| may_be_copy(context, machine, &record)) {
        return show_only(context, machine, state).await;
    }
    let situation = situation(context, machine, &record, findings.desired.as_ref(), &rest);
    let remark = findings.node.as_ref().and_then(|(_, fate)| fate.remark());
    let (secrets_left, before) = (situation.secrets_left(), provisioned_message(machine));
    update(context, machine, |status| situation.write(status, generation, remark)).await?;
    if let Some(note) = secrets_left.filter(|_| provisioned_message(machine) != before) {
        context.events.warning(machine, "SeedNotRemoved", &note).await;
    }
    Ok(())
}

/// Whether only the record says that the machine has a VM which has booted. Anyone can copy a record.
fn may_be_copy(context: &Context, machine: &PveMachine, record: &Record) -> bool {
    let was_provisioned = machine.status.as_ref().is_some_and(|status| status.initialization.is_some());
    let is_proved =
        || context.poll_states.lock().get(&key(machine)).is_some_and(|it| it.pace.has_proved(record));
    record.boot().is_some() && !was_provisioned && !is_deleting(machine) && !is_proved()
}

/// Shows `state` as `Ready`, and nothing of the record.
async fn show_only(context: &Context, machine: &mut PveMachine, state: &State) -> Result<()> {
    let (generation, now) = (machine.metadata.generation, context.now());
    let edit = |status: &mut PveMachineStatus| {
        Conditions { list: &mut status.conditions, generation, now }.set(ConditionType::Ready, state);
    };
    update(context, machine, edit).await
}

fn provisioned_message(machine: &PveMachine) -> Option<String> {
    Some(find(&machine.status.as_ref()?.conditions, ConditionType::VmProvisioned)?.message.clone())
}

pub fn situation<'a>(
    context: &Context,
    machine: &PveMachine,
    record: &'a Record,
    desired: Option<&'a Desired>,
    rest: &'a Rest,
) -> Situation<'a> {
    let check = machine.spec.settings.bootstrap_check.unwrap_or_default();
    Situation { record, desired, check, rest, deleting: is_deleting(machine), now: context.now() }
}

async fn update(
    context: &Context,
    machine: &mut PveMachine,
    edit: impl FnOnce(&mut PveMachineStatus),
) -> Result<()> {
    let reason =
        |status: &PveMachineStatus| Some(find(&status.conditions, ConditionType::Ready)?.reason.clone());
    let edit_and_time = |status: &mut PveMachineStatus| {
        let before = reason(status);
        edit(status);
        if reason(status) != before {
            status.reason_since = Some(Time(context.now()));
        }
    };
    let old = objects::update_status(&context.api(machine), machine, edit_and_time).await?;
    let (machine, events) = (&*machine, &context.events);
    let Some(new) = &machine.status else { return Ok(()) };
    events.condition(machine, ConditionType::Ready, &old.conditions, &new.conditions).await;
    let draining = |status: &PveMachineStatus| {
        find(&status.conditions, ConditionType::Draining).map(|it| (it.reason.clone(), it.message.clone()))
    };
    if let Some((reason, message)) = draining(new).filter(|now| draining(&old).as_ref() != Some(now)) {
        match reason.parse().is_ok_and(DrainReason::is_stuck) {
            true => events.warning(machine, &reason, &message).await,
            false => events.normal(machine, &reason, &message).await,
        }
    }
    let known = old.bootstrap.map(|report| report.warnings).unwrap_or_default();
    for warning in
        new.bootstrap.iter().flat_map(|report| &report.warnings).filter(|warning| !known.contains(warning))
    {
        events.warning(machine, "BootstrapWarning", warning).await;
    }
    if let Some(note) = old.vm.zip(new.vm.as_ref()).and_then(|(old, new)| drift(&old, new)) {
        events.normal(machine, "VMChanged", &note).await;
    }
    Ok(())
}

/// What has been done to a running VM by hand, where that does not show in `Ready`.
fn drift(old: &VmStatus, new: &VmStatus) -> Option<String> {
    let changed = |what: &str, old: &Option<String>, new: &Option<String>| {
        (old != new).then(|| format!("its {what} is now {}", new.as_deref().unwrap_or("unset")))
    };
    let changes = [
        (old.host != new.host).then(|| format!("it moved from {} to {}", old.host, new.host)),
        changed("name", &old.name, &new.name),
        changed("lock", &old.lock, &new.lock),
        changed("HA state", &old.ha, &new.ha),
    ];
    let changes: Vec<_> = changes.into_iter().flatten().collect();
    (old.name.is_some() && new.name.is_some() && !changes.is_empty())
        .then(|| format!("VM {}: {}", new.id, changes.join(", ")))
}
