//! Faults, and the rules that say which calls meet them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{Call, Sim};

/// The task faults strike midway: a clone's locked stub exists by then, and half of an upload.
#[derive(Clone, Debug)]
pub enum Fault {
    /// Answers with this error and does nothing.
    Refuse { status: u16, message: String },
    /// Acts, then answers 596.
    LoseReply,
    /// Waits, acts and answers. After 30 s the caller gets 596, and it still acts.
    Delay(Duration),
    /// Answers 596 at once and acts later.
    ActLate(Duration),
    /// A reverse proxy answers with a page of its own. If the call was `forwarded`, Proxmox acts on it all the same.
    ProxyPage { status: u16, forwarded: bool },
    /// A reverse proxy answers 429, with this `Retry-After`.
    RateLimit(Duration),
    /// The task ends with this error, after the clean-up that Proxmox does.
    FailTask(String),
    /// As `FailTask`, after these lines in its log.
    FailTaskAfter { output: String, error: String },
    /// The task succeeds with this warning.
    WarnTask(String),
    /// The task's process dies: no clean-up, and a config lock stays.
    KillTask,
    /// The task waits until the gate is released.
    HoldTask(Gate),
}

impl Fault {
    pub fn refuse(status: u16, message: &str) -> Self {
        Self::Refuse { status, message: message.into() }
    }
}

/// Holds tasks until it is released, and stays open from then on.
#[derive(Clone, Debug, Default)]
pub struct Gate(watch::Sender<Passage>);

#[derive(Debug, Default)]
struct Passage {
    reached: bool,
    released: bool,
}

impl Gate {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn release(&self) {
        self.0.send_modify(|passage| passage.released = true);
    }

    /// Waits until a task has come to the gate.
    pub async fn reached(&self) {
        self.until(|passage| passage.reached).await;
    }

    pub(crate) async fn released(&self) {
        self.until(|passage| passage.released).await;
    }

    pub(crate) async fn hold(&self) {
        self.0.send_modify(|passage| passage.reached = true);
        self.released().await;
    }

    async fn until(&self, condition: fn(&Passage) -> bool) {
        // Only a dropped sender is an error, and `self` is one.
        let _ = self.0.subscribe().wait_for(condition).await;
    }
}

/// Picks calls. Without `nth`, `every` or `times` it picks every call that matches.
pub struct Rule {
    matches: Box<dyn FnMut(&Call) -> bool + Send>,
    every: usize,
    times: usize,
}

impl Rule {
    pub fn when(matches: impl FnMut(&Call) -> bool + Send + 'static) -> Self {
        Self { matches: Box::new(matches), every: 1, times: usize::MAX }
    }

    pub fn any() -> Self {
        Self::when(|_| true)
    }

    pub fn writes() -> Self {
        Self::when(Call::is_write)
    }

    pub fn tasks() -> Self {
        Self::when(Call::starts_task)
    }

    /// `*` is any method or one segment of the path, and a last `**` is the rest of it.
    pub fn on(method: &str, path: &str) -> Self {
        let (method, pattern) = (method.to_ascii_uppercase(), path.to_owned());
        Self::when(move |call| (method == "*" || method == call.method) && glob(&pattern, &call.path))
    }

    /// Only the nth match, counted from 1.
    pub fn nth(self, n: usize) -> Self {
        self.every(n).times(1)
    }

    pub fn every(self, n: usize) -> Self {
        Self { every: n, ..self }
    }

    pub fn times(self, n: usize) -> Self {
        Self { times: n, ..self }
    }
}

fn glob(pattern: &str, path: &str) -> bool {
    let mut segments = path.split('/');
    for wanted in pattern.split('/') {
        if wanted == "**" {
            return true;
        }
        if !segments.next().is_some_and(|segment| wanted == "*" || wanted == segment) {
            return false;
        }
    }
    segments.next().is_none()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RuleId(usize);

type Decide = Arc<Mutex<dyn FnMut(&Call) -> Option<Fault> + Send>>;

#[derive(Default)]
pub(crate) struct Faults {
    rules: Mutex<BTreeMap<RuleId, Decide>>,
    hits: Mutex<BTreeMap<RuleId, usize>>,
    next_id: AtomicUsize,
}

impl Faults {
    /// Asks the rules in the order of their injection, until one has a fault.
    pub fn decide(&self, call: &Call) -> Option<Fault> {
        let rules = self.rules.lock().clone();
        let (id, fault) = rules.into_iter().find_map(|(id, decide)| Some((id, decide.lock()(call)?)))?;
        *self.hits.lock().entry(id).or_default() += 1;
        Some(fault)
    }
}

impl Sim {
    pub fn inject(&self, mut rule: Rule, fault: Fault) -> RuleId {
        let mut matched = 0_usize;
        self.inject_with(move |call| {
            if !(rule.matches)(call) {
                return None;
            }
            matched += 1;
            (matched.is_multiple_of(rule.every) && matched / rule.every <= rule.times).then(|| fault.clone())
        })
    }

    /// `decide` sees each call before it is served, and may use the simulator.
    pub fn inject_with(&self, decide: impl FnMut(&Call) -> Option<Fault> + Send + 'static) -> RuleId {
        let id = RuleId(self.0.faults.next_id.fetch_add(1, Relaxed));
        self.0.faults.rules.lock().insert(id, Arc::new(Mutex::new(decide)));
        id
    }

    /// How many calls have met this rule's fault.
    pub fn hits(&self, id: RuleId) -> usize {
        self.0.faults.hits.lock().get(&id).copied().unwrap_or(0)
    }

    pub fn remove_fault(&self, id: RuleId) {
        self.0.faults.rules.lock().remove(&id);
    }

    pub fn clear_faults(&self) {
        self.0.faults.rules.lock().clear();
    }
}
