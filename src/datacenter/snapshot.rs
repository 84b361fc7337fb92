//! One reading of the inventory, and whether it agrees with how a VM was last seen.

use std::{collections::HashSet, sync::OnceLock};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Vm;
use crate::{
    proxmox::{Inventory, VmRef},
    time::between,
};

/// A VM as it was last seen. Records store this, so that status holds through a restart or an outage.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seen {
    pub presence: Presence,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lock: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ha: Option<String>,
    /// QEMU's state, if the VM is halted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub halted: Option<String>,
}

impl Seen {
    pub(crate) fn of(vm: &Vm, is_running: bool) -> Self {
        let text = |key| vm.config.get(key).map(str::to_owned);
        Self { name: text("name"), lock: text("lock"), ..Presence::of(is_running).into() }
    }
}

impl From<Presence> for Seen {
    fn from(presence: Presence) -> Self {
        Self { presence, name: None, lock: None, ha: None, halted: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Presence {
    Running,
    Stopped,
    HostDown,
    Gone,
    /// The VM is powered on, and its guest stands still: it is paused, has crashed or cannot write.
    Halted,
}

impl Presence {
    pub fn of(running: bool) -> Self {
        if running { Self::Running } else { Self::Stopped }
    }

    /// Whether the VM is there, on a host that answers.
    pub(crate) fn is_within_reach(self) -> bool {
        matches!(self, Self::Running | Self::Stopped | Self::Halted)
    }
}

#[derive(Debug)]
pub struct Snapshot {
    pub inventory: Inventory,
    pub taken_at: Timestamp,
    /// The VMs' names, once they have been asked for.
    pub names: OnceLock<HashSet<String>>,
}

impl Snapshot {
    pub(crate) fn new(inventory: Inventory, taken_at: Timestamp) -> Self {
        Self { inventory, taken_at, names: OnceLock::new() }
    }

    pub(crate) fn has_vm_named(&self, name: &str) -> bool {
        self.names
            .get_or_init(|| self.inventory.vms.values().filter_map(|row| row.name.clone()).collect())
            .contains(name)
    }

    /// Whether the VM at `at` is listed as it was `seen`, and has not been powered on since `proved_at`.
    pub(crate) fn agrees(&self, at: &VmRef, seen: &Seen, proved_at: Timestamp) -> bool {
        self.listed(at).as_ref() == Some(seen) && !self.started_after(at, proved_at)
    }

    /// Whether the VM has been powered on since `time`. It may then be another VM with the same VMID and name.
    pub(crate) fn started_after(&self, at: &VmRef, time: Timestamp) -> bool {
        let uptime = self.inventory.vms.get(&at.vmid).and_then(|row| row.uptime);
        // Uptimes are in whole seconds.
        uptime.is_some_and(|uptime| between(time, self.taken_at).as_secs() > uptime.saturating_add(1))
    }

    /// Whether the VM's host is dead. A host that has lost quorum may list every other as offline, which
    /// is an outage and proves nothing.
    pub(crate) fn is_down(&self, at: &VmRef) -> bool {
        let host = self.inventory.vms.get(&at.vmid).map_or(&at.host, |row| &row.at.host);
        !self.inventory.is_online(host) && self.inventory.has_majority()
    }

    /// How the inventory lists the VM, or `None` if it says nothing definite.
    fn listed(&self, at: &VmRef) -> Option<Seen> {
        let Some(row) = self.inventory.vms.get(&at.vmid) else { return Some(Presence::Gone.into()) };
        if self.is_down(at) {
            return Some(Presence::HostDown.into());
        }
        let running = row.running.filter(|_| row.at == *at)?;
        Some(Seen {
            presence: if row.halted.is_some() { Presence::Halted } else { Presence::of(running) },
            name: row.name.clone(),
            lock: row.lock.clone(),
            ha: row.ha.clone(),
            halted: row.halted.clone(),
        })
    }
}
