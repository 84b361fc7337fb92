//! The machines that wait until their host has fewer disks to copy. They are served in their order of arrival.

use std::collections::BTreeMap;

use crate::proxmox::Host;

#[derive(Clone, Debug, Default)]
pub(super) struct CopyQueue {
    /// Each machine's host, and the number of its arrival.
    places: BTreeMap<String, (Host, u64)>,
    lines: BTreeMap<Host, BTreeMap<u64, Waiter>>,
    arrivals: u64,
}

#[derive(Clone, Debug)]
struct Waiter {
    owner: String,
    /// The machine has been woken, and has not had its pass yet.
    is_called: bool,
}

impl CopyQueue {
    /// Has the machine wait for `host`. One that was waiting already keeps its place, even for another host.
    pub fn join(&mut self, owner: &str, host: &Host) {
        self.arrivals += 1;
        let arrival = self.places.get(owner).map_or(self.arrivals, |(_, arrival)| *arrival);
        self.leave(owner);
        self.places.insert(owner.to_owned(), (host.clone(), arrival));
        let waiter = Waiter { owner: owner.to_owned(), is_called: false };
        self.lines.entry(host.clone()).or_default().insert(arrival, waiter);
    }

    /// Takes the machine out, and says whether it was waiting.
    pub fn leave(&mut self, owner: &str) -> bool {
        let place = self.places.remove(owner);
        place.and_then(|(host, arrival)| self.lines.get_mut(&host)?.remove(&arrival)).is_some()
    }

    /// How many machines wait for `host` and came before `owner`, counted up to `most`.
    pub fn ahead_of(&self, owner: &str, host: &Host, most: usize) -> usize {
        let arrival = self.places.get(owner).map_or(u64::MAX, |(_, arrival)| *arrival);
        self.lines.get(host).map_or(0, |line| line.range(..arrival).take(most).count())
    }

    /// For each host, the first machine that has not been called yet. The earliest of them comes first.
    pub fn call_next(&mut self) -> Vec<String> {
        let mut called = BTreeMap::new();
        for line in self.lines.values_mut() {
            if let Some((arrival, waiter)) = line.iter_mut().find(|(_, waiter)| !waiter.is_called) {
                waiter.is_called = true;
                called.insert(*arrival, waiter.owner.clone());
            }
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
        let ahead = |queue: &CopyQueue| ["z", "a", "new"].map(|owner| queue.ahead_of(owner, &host, 9));
        assert_eq!(ahead(&queue), [0, 1, 2]);
        assert_eq!(queue.call_next(), ["z"]);
        assert_eq!(ahead(&queue), [0, 1, 2]);
        assert!(queue.leave("z"));
        assert_eq!(ahead(&queue), [1, 0, 1]);
    }
}
