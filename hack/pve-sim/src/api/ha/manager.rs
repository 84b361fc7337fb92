//! The HA manager. It works on a VM in rounds, from a request or the loss of its host until the VM is as wanted.

use std::time::Duration;

use tokio::time::Instant;

use super::plan::{Action, plan};
use crate::api::migrate::{self, Migration};
use crate::api::power::{self, Manner};
use crate::error::ApiResult;
use crate::model::State;
use crate::sim::{detach, pass};
use crate::tasks::{Launch, Worker};
use crate::{Actor, Sim};

const SHORTEST_ROUND: Duration = Duration::from_secs(1);

/// Gives a VM to another host. If its own host is only cut off, and was not reset, it also runs on there.
fn recover(state: &mut State, vmid: u32, host: String) -> ApiResult<()> {
    state.leave_stray(vmid)?;
    state.power_off(vmid, &Actor::Operator)?;
    state.edit(vmid, &Actor::Operator, |vm| {
        vm.host = host;
        vm.config.remove("lock");
    })
}

impl Sim {
    /// Tells the manager that a VM's wanted state or place has changed.
    pub(in crate::api) fn ask_ha_manager(&self, vmid: u32) {
        if let Some(service) = self.state().ha_service(vmid) {
            service.asked = Some(Instant::now());
        }
        self.tend(vmid);
    }

    /// Tells the manager of a change that may concern any VM: to a host, a group or a rule.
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
            let (host, (service, action)) = (vm.host.clone(), plan(state, vm));
            *state.ha_service(vmid)? = service;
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
                // The host that it has left may now suit a VM that a rule kept away.
                if self.state().vm(vmid).is_ok_and(|vm| vm.host != host) {
                    self.alert_ha_manager();
                }
            }
            Action::ResetHost => self.change(|state| state.kill_all_on(&host)).ok()?,
            Action::Recover(other) => self.change(|state| recover(state, vmid, other)).ok()?,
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
                    migrate::run(&worker, &host, vmid, &Migration::with_disks_to(&target)).await
                }
                Action::Start => power::boot(&worker, &host, vmid).await,
                _ => power::halt(&worker, &host, vmid, Manner::PowerOff).await,
            }
        });
        self.await_task(&upid, Duration::from_secs(86_400)).await;
    }
}
