//! One reading of the inventory, and what it says of a VM that has booted.

use jiff::Timestamp;

use super::{
    record::{Presence, Seen},
    time::between,
};
use crate::proxmox::{Inventory, VmRef};

#[derive(Debug)]
pub struct Snapshot {
    pub inventory: Inventory,
    pub taken_at: Timestamp,
}

impl Snapshot {
    /// Whether the VM at `at` is listed as it was `seen`, and has not been powered on since `proved_at`.
    pub(super) fn agrees(&self, at: &VmRef, seen: &Seen, proved_at: Timestamp) -> bool {
        self.listed(at).as_ref() == Some(seen) && !self.started_after(at, proved_at)
    }

    /// A VM that has been powered on since `time` may be another, with the same VMID and name.
    pub(super) fn started_after(&self, at: &VmRef, time: Timestamp) -> bool {
        let uptime = self.inventory.vms.get(&at.vmid).and_then(|row| row.uptime);
        // Uptimes are in whole seconds.
        uptime.is_some_and(|uptime| between(time, self.taken_at).as_secs() > uptime.saturating_add(1))
    }

    /// A host that is cut off from the majority sees every other as offline. That is an outage, not a dead host.
    pub(super) fn is_down(&self, at: &VmRef) -> bool {
        let host = self.inventory.vms.get(&at.vmid).map_or(&at.host, |row| &row.at.host);
        !self.inventory.is_online(host) && self.inventory.has_majority()
    }

    /// `None` where the inventory says nothing definite.
    fn listed(&self, at: &VmRef) -> Option<Seen> {
        let Some(row) = self.inventory.vms.get(&at.vmid) else { return Some(Presence::Gone.into()) };
        if self.is_down(at) {
            return Some(Presence::HostDown.into());
        }
        let running = row.running.filter(|_| row.at == *at)?;
        Some(Seen {
            presence: Presence::of(running),
            name: row.name.clone(),
            lock: row.lock.clone(),
            ha: row.ha.clone(),
        })
    }
}
