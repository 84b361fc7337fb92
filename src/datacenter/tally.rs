//! What each host carries: the VMs that the inventory shows running, and our machines that it does not show yet.

use std::collections::BTreeMap;

use super::Reservation;
use crate::proxmox::{Host, Inventory};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Tally(pub BTreeMap<Host, HostTally>);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct HostTally {
    pub memory: u64,
    pub incoming_disk: u64,
    /// How many machines of each group it has.
    pub groups: BTreeMap<String, u64>,
}

impl Tally {
    pub fn of<'a>(inventory: &Inventory, reservations: impl Iterator<Item = &'a Reservation>) -> Self {
        let mut tally = Self::default();
        for vm in inventory.vms.values().filter(|vm| vm.running == Some(true)) {
            let host = tally.0.entry(vm.at.host.clone()).or_default();
            host.memory = host.memory.saturating_add(vm.memory);
        }
        reservations.for_each(|reservation| tally.count(inventory, reservation, u64::saturating_add));
        tally
    }

    /// Adds the reservation or takes it off, as `apply` does with each number.
    pub(super) fn count(
        &mut self,
        inventory: &Inventory,
        reservation: &Reservation,
        apply: fn(u64, u64) -> u64,
    ) {
        let Reservation { at, share, active: true, migrating_to, .. } = reservation else { return };
        let host = migrating_to.as_ref().unwrap_or(&at.host);
        let tally = self.0.entry(host.clone()).or_default();
        let siblings = tally.groups.entry(share.group.clone()).or_default();
        *siblings = apply(*siblings, 1);
        let row = inventory.vms.get(&at.vmid).filter(|vm| vm.running == Some(true));
        if row.is_none_or(|vm| vm.at.host != *host) {
            tally.memory = apply(tally.memory, share.memory);
        }
        if row.is_none() {
            tally.incoming_disk = apply(tally.incoming_disk, share.disk);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use jiff::Timestamp;

    use super::*;
    use crate::{
        datacenter::{Reservations, Share, Snapshot},
        proxmox::{VmRef, Vmid},
    };

    #[test]
    fn a_kept_tally_follows_the_reservations_and_serves_only_its_own_inventory() {
        let snapshot = Arc::new(Snapshot::new(Inventory::default(), Timestamp::UNIX_EPOCH));
        let mut reservations = Reservations::default();
        let suppose = |reservations: &mut Reservations, vmid, memory| {
            let share = Share { group: "g".into(), memory, disk: 1, devices: Vec::new() };
            reservations.suppose(VmRef { host: "a".into(), vmid: Vmid(vmid) }, share);
        };
        suppose(&mut reservations, 1, 10);
        reservations.keep_tally(&snapshot);
        for (vmid, memory) in [(2, 20), (3, 30), (2, 200)] {
            suppose(&mut reservations, vmid, memory);
        }
        reservations.forget("VM 3 on a");

        let expected = HostTally { memory: 210, incoming_disk: 2, groups: [("g".into(), 2)].into() };
        assert_eq!(reservations.tally(&snapshot.inventory), Some(&Tally([("a".into(), expected)].into())));
        assert_eq!(reservations.tally(&Inventory::default()), None);
    }
}
