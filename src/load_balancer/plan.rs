//! When the load balancer's VM is made, checked, given up and replaced.

use std::time::Duration;

use jiff::Timestamp;

use crate::{
    api::{Reason, State, cluster::RecentFailure},
    remediation,
    time::{after, between},
    vm::record::Stage,
};

/// The name that a load balancer's failures are listed and paced under, where a machine has its template's.
pub(crate) const TEMPLATE: &str = "load-balancer";

/// What is known of the load balancer's PveMachine.
#[derive(Clone, Debug)]
pub(crate) struct Existing {
    /// Its `Ready` condition.
    pub ready: State,
    pub stage: Stage,
    pub has_booted: bool,
    pub is_deleting: bool,
    /// Its spec is what the PveCluster asks for now.
    pub is_current: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Action {
    Create,
    /// Show this state, and look again after the given time if nothing happens before.
    Wait(State, Option<Duration>),
    /// Remove it, so that it is made again from the new spec.
    RemoveOutdated,
    /// Ask it whether it serves, and give it its backends.
    CheckHealth,
    /// List this failure, and replace it.
    GiveUp(State),
}

/// The next action. `failures` are the PveCluster's recent ones.
pub(crate) fn plan(existing: Option<Existing>, failures: &[RecentFailure], now: Timestamp) -> Action {
    let Some(Existing { ready, stage, has_booted, is_deleting, is_current }) = existing else {
        return back_off(failures, now).unwrap_or(Action::Create);
    };
    match ready.reason {
        reason if is_deleting && reason.is_trouble() => Action::Wait(ready, None),
        _ if is_deleting => {
            let detail = format!("the last one is being removed; {}", ready.detail);
            Action::Wait(State::new(Reason::LoadBalancerReplacing, detail), None)
        }
        // A corrected spec must reach a VM that is stuck, but is no reason to cut off a running cluster's API.
        _ if !has_booted && !is_current => Action::RemoveOutdated,
        Reason::BootstrapFailed | Reason::BootstrapTimedOut | Reason::VMNotFound => Action::GiveUp(ready),
        // Before that stage the machine's own controller makes the VM again.
        Reason::VMCreateFailed if stage >= Stage::MayHaveBooted => Action::GiveUp(ready),
        Reason::Ready | Reason::VMStopped | Reason::VMPaused | Reason::VMHalted if has_booted => {
            Action::CheckHealth
        }
        _ => Action::Wait(ready, None),
    }
}

fn back_off(failures: &[RecentFailure], now: Timestamp) -> Option<Action> {
    let last = failures.iter().find(|failure| failure.template.as_deref() == Some(TEMPLATE))?;
    let wait = between(now, after(last.time.0, remediation::pause(failures, Some(TEMPLATE), last.time.0)));
    let detail =
        format!("it is made again after a pause; the last one ended as {}: {}", last.reason, last.message);
    (!wait.is_zero()).then(|| Action::Wait(State::new(Reason::LoadBalancerReplacing, detail), Some(wait)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn summary(action: Action) -> String {
        match action {
            Action::Wait(state, None) => format!("wait as {}", state.reason),
            Action::Wait(state, Some(time)) => format!("wait {time:?} as {}", state.reason),
            Action::GiveUp(state) => format!("give up as {}", state.reason),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn what_is_done_with_one_that_exists() {
        use Reason::*;
        use Stage::*;
        let machine = |reason: Reason, stage| Existing {
            ready: reason.into(),
            stage,
            has_booted: stage == Started,
            is_deleting: false,
            is_current: true,
        };
        let outdated = |existing| Existing { is_current: false, ..existing };
        let deleting = |existing| Existing { is_deleting: true, ..existing };
        for (existing, expected) in [
            (machine(VMCreating, Placed), "wait as VMCreating"),
            (machine(VMCreateFailed, Configured), "wait as VMCreateFailed"),
            (machine(VMCreateFailed, MayHaveBooted), "give up as VMCreateFailed"),
            (machine(WaitingForBootstrap, Started), "wait as WaitingForBootstrap"),
            (machine(BootstrapFailed, Started), "give up as BootstrapFailed"),
            (machine(BootstrapTimedOut, Started), "give up as BootstrapTimedOut"),
            (machine(VMNotFound, Started), "give up as VMNotFound"),
            (machine(HostUnreachable, Started), "wait as HostUnreachable"),
            (machine(Ready, Started), "CheckHealth"),
            (machine(VMStopped, Started), "CheckHealth"),
            (outdated(machine(InvalidConfiguration, Placed)), "RemoveOutdated"),
            (outdated(machine(Ready, Started)), "CheckHealth"),
            (deleting(machine(Deleting, Started)), "wait as LoadBalancerReplacing"),
            (deleting(machine(VMLocked, Started)), "wait as VMLocked"),
            (deleting(outdated(machine(Deleting, Placed))), "wait as LoadBalancerReplacing"),
        ] {
            assert_eq!(summary(plan(Some(existing.clone()), &[], at(0))), expected, "{existing:?}");
        }
    }

    #[test]
    fn a_new_one_waits_only_for_repeated_failures_of_its_own() {
        for (template, count, now, expected) in [
            (TEMPLATE, 1, 100, "Create"),
            (TEMPLATE, 3, 110, "wait 20s as LoadBalancerReplacing"),
            (TEMPLATE, 3, 130, "Create"),
            ("md-0", 9, 100, "Create"),
        ] {
            let failure = RecentFailure {
                template: Some(template.into()),
                count,
                ..RecentFailure::new("c-lb".into(), &Reason::BootstrapFailed.into(), None, at(100))
            };
            assert_eq!(summary(plan(None, &[failure], at(now))), expected, "{template} {count} {now}");
        }
    }
}
