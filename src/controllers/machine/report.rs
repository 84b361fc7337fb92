//! Writing a machine's status, and telling of what changed in it.

use crate::{
    api::{
        ConditionType, PveMachine, PveMachineStatus, Reason, State, conditions::Conditions, machine::VmStatus,
    },
    controllers::{Context, Next, Result, objects},
    vm::{RecordError, status::Situation},
};

pub async fn write(
    context: &Context,
    machine: &mut PveMachine,
    situation: &Situation<'_>,
    remark: Option<&str>,
) -> Result<Next> {
    if situation.rest.state.as_ref().is_some_and(|state| state.reason != Reason::VMCreating) {
        context.sites.stand_aside(&situation.record.owner);
    }
    let generation = machine.metadata.generation;
    update(context, machine, |status| situation.write(status, generation, remark)).await?;
    Ok(situation.rest.wake_in)
}

/// Reports a record that cannot be used. Nothing is done until a person has mended it.
pub async fn unreadable(context: &Context, machine: &mut PveMachine, error: &RecordError) -> Result<Next> {
    let (generation, now) = (machine.metadata.generation, context.now());
    let state = State::new(Reason::RecordInvalid, error.to_string());
    update(context, machine, |status| {
        Conditions { list: &mut status.conditions, generation, now }.set(ConditionType::Ready, &state)
    })
    .await?;
    // Changes to the record alone wake no one.
    Ok(Some(super::UNWATCHED))
}

async fn update(
    context: &Context,
    machine: &mut PveMachine,
    edit: impl FnOnce(&mut PveMachineStatus),
) -> Result<()> {
    let old = objects::update_status(&context.api(machine), machine, edit).await?;
    let (machine, events) = (&*machine, &context.events);
    let Some(new) = &machine.status else { return Ok(()) };
    events.condition(machine, ConditionType::Ready, &old.conditions, &new.conditions).await;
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

/// What was done to a running VM by hand, where that does not show in `Ready`.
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
