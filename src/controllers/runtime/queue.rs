//! Which object has its pass next. No I/O.
//!
//! An object has one pass at a time, and wakes that come meanwhile are one more. Each Cluster has its own line and its
//! own limit on passes under way, so that a slow Proxmox holds up only its own. A waiting object costs only its key.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    sync::Arc,
};

use tokio::time::Instant;

/// `namespace/name`, of an object or of its Cluster.
pub(super) type Key = Arc<str>;

pub(super) struct Queue {
    width: usize,
    objects: HashMap<Key, State>,
    lines: HashMap<Key, Line>,
    timers: BTreeSet<(Instant, Key)>,
}

enum State {
    Waiting,
    Running { cluster: Key, is_woken: bool },
    Resting { until: Instant },
}

#[derive(Default)]
struct Line {
    waiting: VecDeque<Key>,
    running: usize,
}

impl Queue {
    pub fn new(width: usize) -> Self {
        Self { width, objects: HashMap::new(), lines: HashMap::new(), timers: BTreeSet::new() }
    }

    /// Asks for a pass over `object`. Gives the object whose pass is to begin now, if there is one.
    pub fn wake(&mut self, object: Key, cluster: Key) -> Option<Key> {
        match self.objects.get_mut(&object) {
            Some(State::Waiting) => return None,
            Some(State::Running { is_woken, .. }) => {
                *is_woken = true;
                return None;
            }
            Some(State::Resting { until }) => drop(self.timers.remove(&(*until, object.clone()))),
            None => {}
        }
        self.line_up(object, &cluster);
        self.begin_next(cluster)
    }

    /// Ends the pass over `object`, which is due again at `until`. Gives the object that takes its turn.
    pub fn finish(&mut self, object: Key, until: Option<Instant>) -> Option<Key> {
        let Some(State::Running { cluster, is_woken }) = self.objects.remove(&object) else { return None };
        self.lines.get_mut(&cluster)?.running -= 1;
        if is_woken {
            self.line_up(object, &cluster);
        } else if let Some(until) = until {
            self.timers.insert((until, object.clone()));
            self.objects.insert(object, State::Resting { until });
        }
        self.begin_next(cluster)
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.timers.first().map(|(until, _)| *until)
    }

    /// Forgets the object whose rest ends first. It is to be woken, if it still exists.
    pub fn pop_due(&mut self) -> Option<Key> {
        let (_, object) = self.timers.pop_first()?;
        self.objects.remove(&object);
        Some(object)
    }

    fn line_up(&mut self, object: Key, cluster: &Key) {
        self.lines.entry(cluster.clone()).or_default().waiting.push_back(object.clone());
        self.objects.insert(object, State::Waiting);
    }

    fn begin_next(&mut self, cluster: Key) -> Option<Key> {
        let line = self.lines.get_mut(&cluster).filter(|line| line.running < self.width)?;
        let Some(next) = line.waiting.pop_front() else {
            if line.running == 0 {
                self.lines.remove(&cluster);
            }
            return None;
        };
        line.running += 1;
        self.objects.insert(next.clone(), State::Running { cluster, is_woken: false });
        Some(next)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn wake(queue: &mut Queue, object: &str) -> String {
        queue.wake(object.into(), object[..1].into()).as_deref().unwrap_or_default().to_owned()
    }

    fn finish(queue: &mut Queue, object: &str, until: Option<Instant>) -> String {
        queue.finish(object.into(), until).as_deref().unwrap_or_default().to_owned()
    }

    #[test]
    fn a_cluster_at_its_limit_holds_up_only_its_own() {
        let queue = &mut Queue::new(2);
        assert_eq!(
            ["a1", "a2", "a4", "a3", "a4", "b1"].map(|it| wake(queue, it)),
            ["a1", "a2", "", "", "", "b1"]
        );
        assert_eq!(
            ["b1", "a2", "a1", "a4", "a3"].map(|it| finish(queue, it, None)),
            ["", "a4", "a3", "", ""]
        );
        assert!(queue.objects.is_empty() && queue.lines.is_empty());
    }

    #[test]
    fn wakes_during_a_pass_are_one_more_pass_behind_those_that_wait() {
        let (queue, later) = (&mut Queue::new(1), Some(Instant::now()));
        assert_eq!(["a1", "a1", "a2", "a1"].map(|it| wake(queue, it)), ["a1", "", "", ""]);
        assert_eq!(finish(queue, "a1", later), "a2");
        assert_eq!(queue.next_due(), None);
        assert_eq!(["a2", "a1"].map(|it| finish(queue, it, None)), ["a1", ""]);
    }

    #[test]
    fn a_wake_ends_a_rest_and_its_timer() {
        let (queue, now) = (&mut Queue::new(9), Instant::now());
        for (object, seconds) in [("a1", 3), ("a2", 1), ("a3", 2)] {
            wake(queue, object);
            finish(queue, object, Some(now + Duration::from_secs(seconds)));
        }
        assert_eq!(wake(queue, "a2"), "a2");
        assert_eq!(queue.next_due(), Some(now + Duration::from_secs(2)));
        assert_eq!([(); 3].map(|()| queue.pop_due()), [Some("a3".into()), Some("a1".into()), None]);
    }
}
