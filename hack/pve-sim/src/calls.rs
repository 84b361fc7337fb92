//! The request log.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Sim;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Call {
    /// Counted from 0.
    pub seq: usize,
    /// Since the simulation began.
    pub at: Duration,
    /// The host that took it.
    pub host: String,
    pub method: String,
    /// As sent, without `/api2/json` and the query.
    pub path: String,
    /// The path as the API's documentation spells it, if the simulator serves it.
    pub route: Option<&'static str>,
    /// From the query and the body. JSON booleans read `0` or `1`.
    pub params: BTreeMap<String, Vec<String>>,
    /// The token's id. A call with a ticket has none.
    pub token: Option<String>,
    /// `None` until the caller has its answer.
    pub status: Option<u16>,
}

impl Call {
    pub fn is_write(&self) -> bool {
        self.method != "GET" && !self.path.ends_with("/agent/ping")
    }

    pub fn starts_task(&self) -> bool {
        let synchronous = self.method == "PUT" && self.path.ends_with("/config");
        let route = self.route.unwrap_or_default();
        self.is_write()
            && !synchronous
            && (route.contains("/qemu") || route.contains("/storage/"))
            && !route.contains("/agent/")
    }

    pub fn param(&self, name: &str) -> Option<&str> {
        self.params.get(name)?.first().map(String::as_str)
    }

    /// The VM in the path; for a clone that is the source.
    pub fn vmid(&self) -> Option<u32> {
        self.path.split('/').skip_while(|segment| *segment != "qemu").nth(1)?.parse().ok()
    }
}

#[derive(Default)]
pub(crate) struct CallLog {
    calls: BTreeMap<usize, Call>,
    counts: BTreeMap<String, usize>,
    total: usize,
    writes: usize,
    counts_only: bool,
}

impl CallLog {
    pub fn record(&mut self, call: &mut Call) {
        call.seq = self.total;
        self.total += 1;
        self.writes += usize::from(call.is_write());
        *self.counts.entry(format!("{} {}", call.method, call.route.unwrap_or(&call.path))).or_default() += 1;
        if !self.counts_only {
            self.calls.insert(call.seq, call.clone());
        }
    }

    pub fn answered(&mut self, seq: usize, status: u16) {
        if let Some(call) = self.calls.get_mut(&seq) {
            call.status = Some(status);
        }
    }
}

impl Sim {
    pub fn calls(&self) -> Vec<Call> {
        self.0.calls.lock().calls.values().cloned().collect()
    }

    pub fn call_count(&self) -> usize {
        self.0.calls.lock().total
    }

    pub fn write_count(&self) -> usize {
        self.0.calls.lock().writes
    }

    /// By method and route: `GET /cluster/resources`.
    pub fn call_counts(&self) -> BTreeMap<String, usize> {
        self.0.calls.lock().counts.clone()
    }

    /// With `false`, later calls are counted but not kept.
    pub fn keep_calls(&self, keep: bool) {
        self.0.calls.lock().counts_only = !keep;
    }
}
