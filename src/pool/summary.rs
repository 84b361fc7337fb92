//! A pool's `Ready` condition, which sums up its members.

use std::collections::BTreeMap;

use super::{Member, Phase, Trouble};
use crate::api::{
    Reason,
    pool::{PoolFailure, PoolProgress, PoolState},
};

/// How many of the members with one kind of trouble are named.
const NAMED: usize = 3;

pub fn summary(replicas: usize, members: &[Member]) -> PoolState {
    failure(members).unwrap_or_else(|| progress(replicas, members))
}

fn failure(members: &[Member]) -> Option<PoolState> {
    let mut kinds: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for member in members {
        let (failure, kind, detail) = match &member.trouble {
            Some(Trouble::Machine(state)) => (failure_for(state.reason), state.reason.into(), &state.detail),
            Some(Trouble::Unhealthy(detail)) => (PoolFailure::MachinesUnhealthy, "unhealthy", detail),
            None => continue,
        };
        kinds.entry((failure, kind)).or_default().push((member.name.as_str(), detail));
    }
    let (gravest, _) = *kinds.keys().next()?;
    let parts = kinds.into_iter().map(|((_, kind), mut afflicted)| {
        afflicted.sort();
        let mut names: Vec<_> = afflicted.iter().take(NAMED).map(|(name, _)| *name).collect();
        names.extend((afflicted.len() > NAMED).then_some("..."));
        format!("{} of {} {kind}: {} [{}]", afflicted.len(), members.len(), afflicted[0].1, names.join(", "))
    });
    Some(PoolState::Failure(gravest, parts.collect::<Vec<_>>().join("; ")))
}

fn failure_for(reason: Reason) -> PoolFailure {
    match reason {
        Reason::BootstrapFailed | Reason::BootstrapTimedOut => PoolFailure::MachinesFailedBootstrap,
        _ => PoolFailure::MachinesInTrouble,
    }
}

fn progress(replicas: usize, members: &[Member]) -> PoolState {
    let count = |test: fn(&Member) -> bool| members.iter().filter(|member| test(member)).count();
    let available = count(|member| member.phase == Phase::Available);
    let (outdated, leaving) =
        (count(|member| !member.is_current), count(|member| member.phase == Phase::Leaving));
    let progress = if outdated > 0 && replicas > 0 {
        PoolProgress::RollingOut
    } else if available < replicas {
        PoolProgress::WaitingForMachines
    } else if members.len() > replicas {
        PoolProgress::ScalingDown
    } else {
        PoolProgress::Ready
    };
    let others = [
        (count(|member| member.phase == Phase::Pending), "not started"),
        (outdated, "outdated"),
        (leaving, "leaving"),
    ];
    let others =
        others.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!(", {count} {what}"));
    PoolState::Progress(
        progress,
        format!("{available} of {replicas} available{}", others.collect::<String>()),
    )
}
