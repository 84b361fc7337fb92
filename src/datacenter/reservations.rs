//! What our machines hold of one Proxmox cluster. The inventory lags, and does not show a VM that is still being
//! made, so placement counts these as well.

use std::{
    collections::{BTreeMap, BTreeSet},
    ptr,
    sync::{Arc, Weak},
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Seen, Snapshot, Tally, queue::CopyQueue};
use crate::proxmox::{Host, Inventory, VmRef, Vmid, Volid};

/// Reservations by machine. They are derived from the records, and so are rebuilt after a restart.
#[derive(Clone, Debug, Default)]
pub struct Reservations {
    /// Boxed to save memory: a B-tree allocates about twice the room that its values fill.
    held: BTreeMap<String, Box<Reservation>>,
    /// The few of them that are being made or have a task, so that a pass need not look through thousands for those.
    busy: BTreeSet<String>,
    /// How many of them have each VMID. A stale record may name one that another machine has by now.
    vmids: BTreeMap<Vmid, usize>,
    /// Their tally with one inventory, kept current so that placing a VM need not count them all.
    tally: Option<(Weak<Snapshot>, Tally)>,
    queue: CopyQueue,
    /// A task has been seen running, so this Proxmox is not one whose tasks are over when their call returns.
    pub(crate) has_slow_tasks: bool,
    /// When each storage last failed a call, by host.
    pub(super) failed_storages: BTreeMap<(Host, String), Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reservation {
    pub at: VmRef,
    pub share: Share,
    /// The VM runs, or is about to.
    pub active: bool,
    /// The VM's disks are still being copied.
    pub making: bool,
    /// The host that copies them. For a clone that is the template's.
    pub copier: Host,
    /// The image that the VM is made from, if it is no clone.
    pub image: Option<Volid>,
    pub downloading: bool,
    /// The host that runs the machine's task, if it has one.
    pub task_host: Option<Host>,
    /// Once the VM has booted: how it was last seen, and when it was proved ours.
    pub seen: Option<(Seen, Timestamp)>,
    /// The machine is migrating off a drained host, or is being replaced for it.
    pub leaving: bool,
    /// The host that the VM is migrating to.
    pub migrating_to: Option<Host>,
    /// The guest runs, and has told an address that DHCP may change.
    pub has_lease: bool,
}

/// What a VM takes of its host. Records store this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Share {
    /// Machines of one group are spread over hosts.
    pub group: String,
    pub memory: u64,
    pub disk: u64,
    /// PCI mappings, once for each whole device.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<String>,
}

impl Reservations {
    /// Stores what the machine `owner` holds now.
    pub(crate) fn set(&mut self, owner: &str, reservation: Option<Reservation>) {
        if reservation.is_some() {
            self.queue.leave(owner);
        }
        if self.get(owner) == reservation.as_ref() {
            return;
        }
        if let Some((snapshot, tally)) = &mut self.tally
            && let Some(snapshot) = snapshot.upgrade()
        {
            self.held.get(owner).inspect(|old| tally.count(&snapshot.inventory, old, u64::saturating_sub));
            reservation.iter().for_each(|new| tally.count(&snapshot.inventory, new, u64::saturating_add));
        }
        self.busy.remove(owner);
        if let Some(old) = self.held.remove(owner) {
            let others = self.vmids.remove(&old.at.vmid).map_or(0, |count| count - 1);
            self.vmids.extend((others > 0).then_some((old.at.vmid, others)));
        }
        if let Some(new) = reservation {
            *self.vmids.entry(new.at.vmid).or_default() += 1;
            self.busy
                .extend((new.making || new.downloading || new.task_host.is_some()).then(|| owner.to_owned()));
            self.held.insert(owner.to_owned(), Box::new(new));
        }
    }

    /// Stores a reservation that comes from a cache, and so must not overwrite what a pass has stored.
    pub(crate) fn set_if_unknown(&mut self, owner: &str, reservation: Reservation) {
        if !self.held.contains_key(owner) {
            self.set(owner, Some(reservation));
        }
    }

    /// Takes over the reservations of `other`, which has turned out to be about the same Proxmox cluster.
    pub(super) fn absorb(&mut self, other: &Self) {
        other.held.iter().for_each(|(owner, reservation)| self.set_if_unknown(owner, *reservation.clone()));
    }

    /// Takes away a machine's turn at copying disks, or its place in the queue for one. Says whether it had either.
    pub fn stand_aside(&mut self, owner: &str) -> bool {
        let was_making = self.held.get_mut(owner).is_some_and(|reservation| {
            reservation.downloading = false;
            std::mem::take(&mut reservation.making)
        });
        self.queue.leave(owner) || was_making
    }

    /// Marks a download that is planned, and not yet in the record.
    pub fn enter_download(&mut self, owner: &str) {
        let reservation = self.get(owner).map(|held| Reservation { downloading: true, ..held.clone() });
        self.set(owner, reservation);
    }

    /// Reserves room for a VM that a dry run has placed.
    pub fn suppose(&mut self, at: VmRef, share: Share) {
        let reservation = Reservation {
            copier: at.host.clone(),
            at,
            share,
            active: true,
            making: false,
            image: None,
            downloading: false,
            task_host: None,
            seen: None,
            leaving: false,
            migrating_to: None,
            has_lease: false,
        };
        self.set(&reservation.at.to_string(), Some(reservation));
    }

    pub fn forget(&mut self, owner: &str) {
        self.set(owner, None);
        self.queue.leave(owner);
    }

    pub fn is_making(&self, owner: &str) -> bool {
        self.held.get(owner).is_some_and(|reservation| reservation.making)
    }

    pub fn tasks_on(&self, host: &Host) -> usize {
        self.busy().filter(|reservation| reservation.task_host.as_ref() == Some(host)).count()
    }

    pub fn enqueue(&mut self, owner: &str, host: &Host) {
        self.queue.join(owner, host);
    }

    /// How many copies on `host` are under way, or are due before that of the machine `owner`. Of those that are due,
    /// at most `most` are counted.
    pub(crate) fn copies_before(&self, owner: &str, host: &Host, most: usize) -> usize {
        let making = self.busy().filter(|other| other.making && other.copier == *host).count();
        making + self.queue.ahead_of(owner, host, most)
    }

    /// The reservations that are being made or have a task, and perhaps some that have since stood aside.
    pub(crate) fn busy(&self) -> impl Iterator<Item = &Reservation> {
        self.busy.iter().filter_map(|owner| self.get(owner))
    }

    /// The tally with `inventory`, if that is the one being kept.
    pub(crate) fn tally(&self, inventory: &Inventory) -> Option<&Tally> {
        let (snapshot, tally) = self.tally.as_ref()?;
        ptr::eq(&snapshot.upgrade()?.inventory, inventory).then_some(tally)
    }

    pub(crate) fn keep_tally(&mut self, snapshot: &Arc<Snapshot>) {
        if self.tally(&snapshot.inventory).is_none() {
            self.tally = Some((Arc::downgrade(snapshot), Tally::of(&snapshot.inventory, self.iter())));
        }
    }

    pub(crate) fn holds(&self, vmid: Vmid) -> bool {
        self.vmids.contains_key(&vmid)
    }

    /// The machines to wake when there may be room: the next in each host's queue.
    pub fn call_next(&mut self) -> Vec<String> {
        self.queue.call_next()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Reservation> {
        self.held.values().map(Box::as_ref)
    }

    pub(crate) fn get(&self, owner: &str) -> Option<&Reservation> {
        self.held.get(owner).map(Box::as_ref)
    }
}
