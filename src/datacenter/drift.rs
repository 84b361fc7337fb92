//! Noticing drift: waking the machines whose VM is no longer as they last saw it. A machine that the inventory
//! agrees with gets no pass and makes no call, but for its turn to be asked for its DHCP address.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;

use super::{Datacenter, Reservation, Reservations, Snapshot};
use crate::time::is_within;

/// The least time between two rounds of waking. A woken machine may read the inventory again, and must not wake
/// itself by that.
const WAKE_GAP: Duration = Duration::from_secs(3);

/// How often one guest of the whole fleet is asked for its addresses. With the inventory that is under six calls a minute.
const ADDRESS_TURN_EVERY: Duration = Duration::from_secs(75);

/// The machines to wake when this inventory changes. Each token has its own, since tokens may see different VMs.
#[derive(Default)]
pub(super) struct Watchers {
    /// The Clusters whose machines have been loaded.
    clusters: BTreeSet<String>,
    machines: BTreeSet<String>,
    woken_at: Timestamp,
    /// When the last turn began, and whose it was.
    last_turn: Option<(Timestamp, String)>,
    is_turn_open: bool,
}

impl Datacenter {
    /// Loads the reservations of a Cluster's machines, the first time that it is called for that Cluster. After a
    /// restart or with new credentials, they may not all have had a pass yet.
    pub(crate) fn load_cluster(
        &self,
        cluster: String,
        machines: impl FnOnce() -> Vec<(String, Reservation)>,
    ) {
        let mut watchers = self.watchers.lock();
        if watchers.clusters.insert(cluster) {
            for (owner, reservation) in machines() {
                self.reservations().set_if_unknown(&owner, reservation);
                watchers.machines.insert(owner);
            }
        }
    }

    /// Has the machine woken whenever the inventory disagrees with its reservation.
    pub(crate) fn watch(&self, owner: &str) {
        self.watchers.lock().machines.insert(owner.to_owned());
    }

    pub(super) fn wake_drifted(&self, snapshot: &Snapshot) {
        let mut watchers = self.watchers.lock();
        if is_within(watchers.woken_at, snapshot.taken_at, WAKE_GAP) {
            return;
        }
        watchers.woken_at = snapshot.taken_at;
        let reservations = self.reservations();
        watchers.machines.retain(|owner| {
            let Some(Reservation { at, seen, .. }) = reservations.get(owner) else { return false };
            if seen.as_ref().is_some_and(|(seen, proved_at)| !snapshot.agrees(at, seen, *proved_at)) {
                (self.environment.wake)(owner);
            }
            true
        });
        if let Some(owner) = watchers.next_turn(&reservations, snapshot.taken_at) {
            (self.environment.wake)(&owner);
        }
    }

    /// Whether it is the machine's turn to ask its guest for its addresses. Asking ends the turn.
    pub(crate) fn take_address_turn(&self, owner: &str) -> bool {
        let mut watchers = self.watchers.lock();
        watchers.last_turn.as_ref().is_some_and(|(_, whose)| whose == owner)
            && std::mem::take(&mut watchers.is_turn_open)
    }
}

impl Watchers {
    /// The next machine on DHCP in the order of their names, if a turn is due.
    fn next_turn(&mut self, reservations: &Reservations, now: Timestamp) -> Option<String> {
        let (began, last) = self.last_turn.get_or_insert_with(|| (now, String::new()));
        if is_within(*began, now, ADDRESS_TURN_EVERY) {
            return None;
        }
        let later = self.machines.iter().skip_while(|owner| **owner <= *last);
        let has_lease = |owner: &&String| reservations.get(owner).is_some_and(|held| held.has_lease);
        let next = later.chain(&self.machines).find(has_lease).cloned();
        (self.last_turn, self.is_turn_open) = (Some((now, next.clone().unwrap_or_default())), next.is_some());
        next
    }
}
