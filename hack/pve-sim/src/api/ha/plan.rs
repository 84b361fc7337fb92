//! What the HA manager decides for one VM in one round.

use std::time::Duration;

use crate::model::{Choice, HaService, LOCK_LIFE, State, Vm};

/// From the loss of a host until the manager fences it, and until its watchdog resets it.
const FENCE_DELAY: Duration = Duration::from_secs(60);

pub(super) enum Action {
    Done,
    Wait,
    Start,
    Stop,
    Migrate(String),
    /// The watchdog of the VM's host resets it, which kills every VM there.
    ResetHost,
    /// Moves the config off a fenced host, and looks at no storage.
    Recover(String),
}

/// What the manager knows of the VM after this round, and what is to be done.
pub(super) fn plan(state: &State, vm: &Vm) -> (HaService, Action) {
    let mut vm = vm.clone();
    let (next, action) = match state.host(&vm.host).ok().and_then(|host| host.lost_for()) {
        _ if !vm.is_ha_managed() => (None, Action::Done),
        Some(lost_for) => on_lost_host(state, &vm, lost_for),
        None if !state.has_quorum(&vm.host) => (vm.ha_service.state, Action::Wait),
        None => {
            let (next, action) = on_live_host(state, &mut vm);
            (Some(next), action)
        }
    };
    let target = match &action {
        Action::Migrate(target) => Some(target.clone()),
        _ => None,
    };
    (HaService { state: next, target, is_tended: !matches!(action, Action::Done), ..vm.ha_service }, action)
}

fn on_lost_host(state: &State, vm: &Vm, lost_for: Duration) -> (Option<&'static str>, Action) {
    let service = &vm.ha_service;
    let underway = Some(if vm.is_wanted_by_ha() { "started" } else { "request_stop" });
    let Some(ha) = &state.ha else { return (underway, Action::Wait) };
    if service.was_active && vm.is_running() && lost_for >= FENCE_DELAY && !state.has_quorum(&vm.host) {
        return (service.state, Action::ResetHost);
    }
    if service.state == Some("error")
        || service.state == Some("stopped") && vm.ha.as_deref() == Some("disabled")
    {
        return (service.state, Action::Done);
    }
    if !state.hosts.iter().any(|(name, host)| host.lost_for().is_none() && state.has_quorum(name)) {
        return (service.state, Action::Wait);
    }
    let fenced = FENCE_DELAY + if ha.master.as_ref() == Some(&vm.host) { LOCK_LIFE } else { Duration::ZERO };
    if lost_for < fenced - state.timings.ha.min(FENCE_DELAY) {
        return (service.state.or(underway), Action::Wait);
    }
    if lost_for <= fenced || service.was_active && lost_for <= LOCK_LIFE {
        return (Some("fence"), Action::Wait);
    }
    match state.ha_host_for(vm, Choice::Settle) {
        Some(other) => (underway, Action::Recover(other)),
        None => (Some("recovery"), Action::Wait),
    }
}

fn on_live_host(state: &State, vm: &mut Vm) -> (&'static str, Action) {
    let (is_running, is_wanted) = (vm.is_running(), vm.is_wanted_by_ha());
    let service = &mut vm.ha_service;
    service.was_active = true;
    if service.state == Some("error") && vm.ha.as_deref() != Some("disabled") {
        return ("error", Action::Done);
    }
    if is_running || !is_wanted {
        (service.starts, service.failed_hosts) = (0, Vec::new());
    }
    if let Some(target) =
        service.requested.take().filter(|target| *target != vm.host && state.is_open_to_ha(target))
    {
        return ("migrate", Action::Migrate(target));
    }
    if !is_wanted {
        return if is_running { ("request_stop", Action::Stop) } else { ("stopped", Action::Done) };
    }
    if !state.is_open_to_ha(&vm.host) {
        service.home = Some(vm.host.clone());
    } else if service.home.as_ref() == Some(&vm.host) {
        service.home = None;
    }

    let gives_up_here = service.starts > service.options.number("max_restart").unwrap_or(1);
    if gives_up_here {
        service.starts = 0;
        service.failed_hosts.push(vm.host.clone());
        if service.failed_hosts.len() > service.options.number("max_relocate").unwrap_or(1) {
            return ("error", Action::Done);
        }
    }
    let choice = if gives_up_here {
        Some(Choice::TryNext)
    } else {
        service.failed_hosts.is_empty().then_some(Choice::Settle)
    };
    match choice.and_then(|choice| state.ha_host_for(vm, choice)).filter(|host| *host != vm.host) {
        Some(target) => ("migrate", Action::Migrate(target)),
        None if is_running => ("started", Action::Done),
        None => {
            vm.ha_service.starts += 1;
            ("started", Action::Start)
        }
    }
}
