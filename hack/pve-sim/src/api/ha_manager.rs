//! The HA manager, without rules and groups. It works on a VM in rounds, from a request or the loss of
//! its host until the VM is as wanted.

use std::time::Duration;

use tokio::time::Instant;

use super::migrate::{self, Migration};
use super::power::{self, Manner};
use crate::model::{State, Vm};
use crate::sim::{detach, pass};
use crate::tasks::{Launch, Worker};
use crate::{Actor, Sim};

/// From the loss of a host until the manager knows of it.
const NOTICED: Duration = Duration::from_secs(25);
const FENCE_DELAY: Duration = Duration::from_secs(60);
/// How long the lock of a lost manager or agent outlives it.
const LOCK_LIFE: Duration = Duration::from_secs(120);
const SHORTEST_ROUND: Duration = Duration::from_secs(1);
/// With the default `max_restart` of 1.
const STARTS_PER_HOST: u32 = 2;

enum Action {
    Done,
    Wait,
    Start,
    Stop,
    Migrate(String),
    /// Moves the config off a fenced host, and looks at no storage.
    Recover(String),
}

/// A host's `hastate`.
pub(super) fn host_state(state: &State, name: &str) -> &'static str {
    let Ok(host) = state.host(name) else { return "gone" };
    if state.vms().any(|vm| vm.host == name && vm.ha.is_some() && vm.ha_service.state == Some("fence")) {
        "fence"
    } else if host.lost_for().is_some_and(|time| time >= NOTICED) {
        "unknown"
    } else if host.in_maintenance {
        "maintenance"
    } else {
        "online"
    }
}

/// The usable host with the fewest resources, other than the VM's own.
fn other_host(state: &State, vm: &Vm) -> Option<String> {
    let usable = (state.hosts.iter()).filter(|(name, host)| {
        **name != vm.host && host.lost_for().is_none() && !host.in_maintenance && state.has_quorum(name)
    });
    let load = |name: &&String| {
        state
            .vms()
            .filter(|vm| vm.ha.is_some() && vm.ha_service.target.as_ref().unwrap_or(&vm.host) == *name)
            .count()
    };
    usable.map(|(name, _)| name).min_by_key(load).cloned()
}

/// The VM's next `hastate`, and what is to be done.
fn decide(state: &State, vm: &Vm) -> (&'static str, Action) {
    let service = &vm.ha_service;
    let is_wanted = matches!(vm.ha.as_deref(), Some("started" | "enabled"));
    let underway = if is_wanted { "started" } else { "request_stop" };
    let Ok(host) = state.host(&vm.host) else { return (underway, Action::Done) };
    if let Some(lost_for) = host.lost_for() {
        let Some(ha) = &state.ha else { return (underway, Action::Wait) };
        let fenced =
            FENCE_DELAY + if ha.master.as_ref() == Some(&vm.host) { LOCK_LIFE } else { Duration::ZERO };
        let has_expired = lost_for > fenced && (!service.was_active || lost_for > LOCK_LIFE);
        return match other_host(state, vm) {
            _ if lost_for < fenced - state.timings.ha.min(FENCE_DELAY) => (underway, Action::Wait),
            Some(other) if has_expired => (underway, Action::Recover(other)),
            _ => ("fence", Action::Wait),
        };
    }
    let elsewhere = || other_host(state, vm);
    let is_back =
        |home: &String| *home != vm.host && state.host(home).is_ok_and(|it| !it.in_maintenance && it.is_on());
    let target = (service.target.clone())
        .or_else(|| elsewhere().filter(|_| host.in_maintenance && is_wanted))
        .or_else(|| service.home.clone().filter(is_back));
    match target {
        _ if !state.has_quorum(&vm.host) => (service.state.unwrap_or(underway), Action::Wait),
        _ if service.state == Some("error") && vm.ha.as_deref() != Some("disabled") => {
            ("error", Action::Done)
        }
        Some(target) => ("migrate", Action::Migrate(target)),
        None if is_wanted && vm.is_running() => ("started", Action::Done),
        None if is_wanted => match (service.failed_starts, elsewhere()) {
            (STARTS_PER_HOST, Some(other)) => ("migrate", Action::Migrate(other)),
            (tries, _) if tries > 2 * STARTS_PER_HOST => ("error", Action::Done),
            _ => ("started", Action::Start),
        },
        None if vm.is_running() => ("request_stop", Action::Stop),
        None if vm.ha.as_deref() == Some("disabled") => ("disabled", Action::Done),
        None => ("stopped", Action::Done),
    }
}

impl Sim {
    /// Tells the manager that a VM's wanted state or place has changed.
    pub(super) fn ask_ha_manager(&self, vmid: u32) {
        if let Some(service) = self.state().ha_service(vmid) {
            service.asked = Some(Instant::now());
        }
        self.tend(vmid);
    }

    /// Tells the manager that a host is lost, or has entered or left maintenance.
    pub(crate) fn alert_ha_manager(&self) {
        let state = self.state();
        let vmids = Vec::from_iter(
            state.vms().filter(|vm| state.ha.is_some() && vm.is_ha_managed()).map(|vm| vm.vmid),
        );
        drop(state);
        vmids.into_iter().for_each(|vmid| self.tend(vmid));
    }

    fn tend(&self, vmid: u32) {
        let Ok(incarnation) = self.state().vm(vmid).map(|vm| vm.incarnation) else { return };
        if self.state().ha_service(vmid).is_none_or(|service| std::mem::replace(&mut service.is_tended, true))
        {
            return;
        }
        let sim = self.clone();
        drop(detach(async move {
            pass(sim.timings().ha).await;
            loop {
                pass(sim.time_until_request_is_seen(vmid)).await;
                if sim.ha_round(vmid, incarnation).await.is_none() {
                    return;
                }
                pass(sim.timings().ha.max(SHORTEST_ROUND)).await;
            }
        }));
    }

    fn time_until_request_is_seen(&self, vmid: u32) -> Duration {
        let state = self.state();
        let asked = state.vm(vmid).ok().and_then(|vm| vm.ha_service.asked);
        asked.map_or(Duration::ZERO, |asked| state.timings.ha.saturating_sub(asked.elapsed()))
    }

    /// `None` when nothing is left to do.
    async fn ha_round(&self, vmid: u32, incarnation: u64) -> Option<()> {
        let (host, action) = self.change(|state| {
            state.check_still(vmid, incarnation).ok()?;
            let vm = state.vm(vmid).ok()?;
            let (host, is_running) = (vm.host.clone(), vm.is_running());
            let (next, action) = match decide(state, vm) {
                _ if !vm.is_ha_managed() => (None, Action::Done),
                (next, action) => (Some(next), action),
            };
            let in_maintenance = state.host(&host).ok()?.in_maintenance;
            let service = state.ha_service(vmid)?;
            service.state = next;
            service.is_tended = !matches!(action, Action::Done);
            let is_try = matches!(action, Action::Start | Action::Migrate(_));
            service.failed_starts = if is_running { 0 } else { service.failed_starts + u32::from(is_try) };
            if let Action::Migrate(target) = &action {
                service.target = Some(target.clone());
                service.home = in_maintenance.then(|| host.clone());
            }
            Some((host, action))
        })?;
        match action {
            Action::Done => return None,
            Action::Wait => {}
            Action::Start => self.as_ha_agent(&host, "qmstart", vmid, Action::Start).await,
            Action::Stop => self.as_ha_agent(&host, "qmstop", vmid, Action::Stop).await,
            Action::Migrate(_) => {
                self.as_ha_agent(&host, "qmigrate", vmid, action).await;
                self.state().ha_service(vmid)?.target = None;
            }
            Action::Recover(other) => self
                .change(|state| {
                    state.power_off(vmid, &Actor::Operator)?;
                    state.edit(vmid, &Actor::Operator, |vm| {
                        vm.host = other;
                        vm.config.remove("lock");
                    })
                })
                .ok()?,
        }
        Some(())
    }

    /// Runs the task for an action, and waits for its end.
    async fn as_ha_agent(&self, host: &str, kind: &'static str, vmid: u32, action: Action) {
        let launch = Launch::as_root(host, kind, vmid);
        let host = host.to_owned();
        let upid = self.fork(launch, |worker: Worker| async move {
            worker.log("task started by HA resource agent");
            match action {
                Action::Migrate(target) => {
                    let migration = Migration { target, with_local_disks: true, kib_per_second: None };
                    migrate::run(&worker, &host, vmid, &migration).await
                }
                Action::Start => power::boot(&worker, &host, vmid).await,
                _ => power::halt(&worker, &host, vmid, Manner::PowerOff).await,
            }
        });
        self.await_task(&upid, Duration::from_secs(86_400)).await;
    }
}
