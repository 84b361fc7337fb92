//! What the HA manager knows of VMs and hosts.

mod placement;
mod rules;

use std::time::Duration;

use tokio::time::Instant;

pub(crate) use self::placement::Choice;
use super::{State, Vm};
use crate::error::{ApiResult, fail};
use crate::{Actor, Ha, Settings, Version};

/// From the loss of a host until the manager knows of it.
const NOTICED: Duration = Duration::from_secs(25);
/// How long the lock of a lost manager or agent outlives it.
pub(crate) const LOCK_LIFE: Duration = Duration::from_secs(120);

/// What the HA manager knows of a VM.
#[derive(Clone, Default)]
pub(crate) struct HaService {
    /// `None` until the manager's first round.
    pub state: Option<&'static str>,
    /// The resource's options, but for its state.
    pub options: Settings,
    /// The time of the last request, which the manager takes a round to see.
    pub asked: Option<Instant>,
    /// It was under HA before its host was lost, so that host has a watchdog and a lock.
    pub was_active: bool,
    /// How often it was started on its present host since it last ran.
    pub starts: usize,
    /// The hosts on which it would not start.
    pub failed_hosts: Vec<String>,
    /// The host that someone has asked it to move to.
    pub requested: Option<String>,
    /// The host that it is moving to.
    pub target: Option<String>,
    /// The host that it returns to after maintenance.
    pub home: Option<String>,
    /// The manager has work to do on it.
    pub is_tended: bool,
}

impl Vm {
    pub fn is_wanted_by_ha(&self) -> bool {
        matches!(self.ha.as_deref(), Some("started" | "enabled"))
    }

    pub fn check_not_in_ha_error(&self) -> ApiResult<()> {
        if self.ha_service.state == Some("error") {
            fail!("service 'vm:{}' in error state, must be disabled and fixed first", self.vmid);
        }
        Ok(())
    }
}

impl State {
    /// HA's name for a VM or container.
    pub fn sid(&self, vmid: u32) -> String {
        format!("{}:{vmid}", if self.vm(vmid).is_ok_and(|vm| vm.container) { "ct" } else { "vm" })
    }

    /// The cluster's first resource wakes the manager.
    pub fn add_ha_resource(
        &mut self,
        vmid: u32,
        by: &Actor,
        wanted: &str,
        options: Settings,
    ) -> ApiResult<()> {
        let was_active = self.host(&self.vm(vmid)?.host)?.lost_for().is_none();
        if self.ha.is_none() {
            (self.ha, self.ha_woken) = (Some(Ha::default()), Some(Instant::now()));
        }
        self.edit(vmid, by, |vm| {
            vm.ha = Some(wanted.into());
            vm.ha_service =
                HaService { options, was_active, is_tended: vm.ha_service.is_tended, ..HaService::default() };
        })
    }

    /// Whether the manager has had its first round, and so knows the hosts.
    pub fn ha_has_run(&self) -> bool {
        self.ha.is_some() && self.ha_woken.is_none_or(|woken| woken.elapsed() >= self.timings.ha)
    }

    /// The manager's host. Another takes over when the lock of a lost one has expired.
    pub fn ha_master(&self) -> Option<&String> {
        let named = self.ha.as_ref().filter(|_| self.ha_has_run())?.master.as_ref();
        let holds_lock = |name: &&String| {
            self.host(name).is_ok_and(|host| host.lost_for().is_none_or(|time| time < LOCK_LIFE))
        };
        named.into_iter().chain(self.hosts.keys()).find(holds_lock)
    }

    /// A host's `hastate`.
    pub fn ha_state_of_host(&self, name: &str) -> &'static str {
        let Ok(host) = self.host(name) else { return "gone" };
        if self.vms().any(|vm| vm.host == name && vm.ha.is_some() && vm.ha_service.state == Some("fence")) {
            "fence"
        } else if host.lost_for().is_some_and(|time| time >= NOTICED) {
            "unknown"
        } else if host.in_maintenance {
            "maintenance"
        } else {
            "online"
        }
    }

    /// Version 9 has rules in place of groups, once no group is left.
    pub fn has_ha_rules(&self) -> bool {
        self.version.major() == 9 && self.ha_groups.is_empty()
    }

    /// Takes a VMID out of every rule, and deletes the rules that had no other. Before 9.1 it stays in them.
    pub fn purge_from_ha_rules(&mut self, vmid: u32) {
        if self.version >= Version::V9 {
            self.ha_rules.retain_mut(|rule| !rule.vmids.remove(&vmid) || !rule.vmids.is_empty());
        }
    }
}
