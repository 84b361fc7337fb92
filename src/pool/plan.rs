//! Which members to remove, and how many to make.

use std::cmp::Reverse;

use super::{Member, Phase};
use crate::api::pool::Strategy;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Goal {
    pub replicas: usize,
    pub max_surge: usize,
    pub max_unavailable: usize,
}

impl Goal {
    pub fn new(replicas: u32, strategy: Option<&Strategy>) -> Self {
        let Strategy { max_surge, max_unavailable } = strategy.cloned().unwrap_or_default();
        Self {
            replicas: replicas as usize,
            max_surge: max_surge.unwrap_or(1) as usize,
            max_unavailable: max_unavailable.unwrap_or(0) as usize,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub make: usize,
    pub remove: Vec<(String, Removal)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Removal {
    Failed,
    Unhealthy,
    Outdated,
    Surplus,
}

/// `is_round_due` says whether unhealthy members have waited long enough.
///
/// Members that are leaving count towards the surge, since their VMs take room until they are gone.
pub fn plan(goal: Goal, members: &[Member], is_round_due: bool) -> Plan {
    let mut staying: Vec<_> = members.iter().filter(|member| member.phase != Phase::Leaving).collect();
    staying.sort_by_key(|member| (!member.is_marked, member.phase, Reverse((member.created, &member.name))));
    let mut roster = Roster { tally: Tally::of(&staying), staying, removed: Vec::new() };
    let floor = goal.replicas.saturating_sub(goal.max_unavailable);
    let spares_floor =
        |member: &Member, tally: Tally| member.phase != Phase::Available || tally.available > floor;

    roster.remove(Removal::Failed, |member, _| member.phase == Phase::Condemned);
    roster.remove(Removal::Unhealthy, |member, _| member.phase == Phase::Unhealthy && is_round_due);
    // The autoscaler marks the very machines that it has emptied, so those go even if others are worse.
    roster.remove(Removal::Surplus, |member, tally| {
        let is_rolling = tally.current < tally.all;
        member.is_marked && tally.all > goal.replicas && (!is_rolling || spares_floor(member, tally))
    });
    roster.remove(Removal::Surplus, |member, tally| member.is_current && tally.current > goal.replicas);
    roster.remove(Removal::Outdated, |member, _| !member.is_current && member.phase <= Phase::Pending);
    // An old member that only seems unavailable goes no sooner than one that serves.
    roster.remove(Removal::Outdated, |member, tally| {
        let may_serve = tally.all - tally.current + tally.current_available;
        !member.is_current && may_serve > floor && spares_floor(member, tally)
    });

    let missing = goal.replicas.saturating_sub(roster.tally.current);
    let room = (goal.replicas + goal.max_surge).saturating_sub(members.len());
    Plan { make: missing.min(room), remove: roster.removed }
}

struct Roster<'a> {
    staying: Vec<&'a Member>,
    tally: Tally,
    removed: Vec<(String, Removal)>,
}

impl Roster<'_> {
    /// Removes the members that `should_go`, which is told of those that are left each time.
    fn remove(&mut self, why: Removal, should_go: impl Fn(&Member, Tally) -> bool) {
        self.staying.retain(|member| {
            let goes = should_go(member, self.tally);
            if goes {
                self.tally.subtract(Tally::of(&[member]));
                self.removed.push((member.name.clone(), why));
            }
            !goes
        });
    }
}

#[derive(Clone, Copy)]
struct Tally {
    all: usize,
    available: usize,
    current: usize,
    current_available: usize,
}

impl Tally {
    fn of(members: &[&Member]) -> Self {
        let available = || members.iter().filter(|member| member.phase == Phase::Available);
        Self {
            all: members.len(),
            available: available().count(),
            current: members.iter().filter(|member| member.is_current).count(),
            current_available: available().filter(|member| member.is_current).count(),
        }
    }

    fn subtract(&mut self, other: Self) {
        self.all -= other.all;
        self.available -= other.available;
        self.current -= other.current;
        self.current_available -= other.current_available;
    }
}
