//! The machines that wait until their host has fewer disks to copy. They are served in their order of arrival.

use std::collections::{BTreeMap, btree_map::Entry};

use crate::proxmox::Host;

#[derive(Clone, Debug, Default)]
pub(super) struct CopyQueue {
    waiting: BTreeMap<String, Waiter>,
    arrivals: u64,
}

#[derive(Clone, Debug)]
struct Waiter {
    arrival: u64,
    host: Host,
    /// The machine has been woken, and has not had its pass yet.
    is_called: bool,
}

impl CopyQueue {
    /// Has the machine wait for `host`. One that was waiting already keeps its place, even for another host.
    pub fn join(&mut self, owner: &str, host: &Host) {
        self.arrivals += 1;
        let waiter = Waiter { arrival: self.arrivals, host: host.clone(), is_called: false };
        match self.waiting.entry(owner.to_owned()) {
            Entry::Occupied(mut old) => *old.get_mut() = Waiter { arrival: old.get().arrival, ..waiter },
            Entry::Vacant(entry) => drop(entry.insert(waiter)),
        }
    }

    /// Takes the machine out, and says whether it was waiting.
    pub fn leave(&mut self, owner: &str) -> bool {
        self.waiting.remove(owner).is_some()
    }

    /// How many machines wait for `host` and came before `owner`.
    pub fn ahead_of(&self, owner: &str, host: &Host) -> usize {
        let arrival = self.waiting.get(owner).map_or(u64::MAX, |waiter| waiter.arrival);
        self.waiting.values().filter(|other| other.host == *host && other.arrival < arrival).count()
    }

    /// For each host, the first machine that has not been called yet. The earliest of them comes first.
    pub fn call_next(&mut self) -> Vec<String> {
        let mut firsts = BTreeMap::<Host, (&String, &mut Waiter)>::new();
        for (owner, waiter) in self.waiting.iter_mut().filter(|(_, waiter)| !waiter.is_called) {
            if firsts.get(&waiter.host).is_none_or(|(_, first)| waiter.arrival < first.arrival) {
                firsts.insert(waiter.host.clone(), (owner, waiter));
            }
        }
        let mut called = BTreeMap::new();
        for (owner, waiter) in firsts.into_values() {
            waiter.is_called = true;
            called.insert(waiter.arrival, owner.clone());
        }
        called.into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queue(waiters: &[(&str, &str)]) -> CopyQueue {
        let mut queue = CopyQueue::default();
        waiters.iter().for_each(|(owner, host)| queue.join(owner, &(*host).into()));
        queue
    }

    #[test]
    fn machines_are_called_by_arrival_and_not_by_name() {
        let mut queue = queue(&[("z", "pve2"), ("m", "pve1"), ("a", "pve2"), ("b", "pve1")]);
        assert_eq!(queue.call_next(), ["z", "m"]);
        assert_eq!(queue.call_next(), ["a", "b"]);
        assert!(queue.call_next().is_empty());
    }

    #[test]
    fn a_machine_keeps_its_place_until_it_leaves() {
        let (mut queue, host) = (queue(&[("z", "pve1"), ("a", "pve2"), ("z", "pve2")]), "pve2".into());
        let ahead = |queue: &CopyQueue| ["z", "a", "new"].map(|owner| queue.ahead_of(owner, &host));
        assert_eq!(ahead(&queue), [0, 1, 2]);
        assert_eq!(queue.call_next(), ["z"]);
        assert_eq!(ahead(&queue), [0, 1, 2]);
        assert!(queue.leave("z"));
        assert_eq!(ahead(&queue), [1, 0, 1]);
    }
}
