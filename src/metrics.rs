//! What the process counts. `docs/monitoring.md` lists it.
//!
//! Like the log, the registry is the process's own, so that nothing is passed around for it. Every label's
//! value comes from an enum or a route, never from an object's name or Proxmox's words.

use std::{fmt, sync::LazyLock, time::Duration};

use http::Method;
use prometheus_client::{
    encoding::{EncodeLabelSet, text},
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram, info::Info},
    registry::{Metric, Registry},
};
use strum::IntoEnumIterator;

use crate::api::{Reason, report::Cause};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

const QUICK: [f64; 8] = [0.005, 0.02, 0.1, 0.5, 2.0, 5.0, 15.0, 60.0];
const SLOW: [f64; 11] = [0.1, 0.5, 2.0, 5.0, 15.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1200.0];

type Labels<const N: usize> = [(&'static str, &'static str); N];

pub struct Metrics {
    registry: Registry,
    reconciles: Family<[(&'static str, String); 2], Counter>,
    reconcile_time: Family<[(&'static str, String); 1], Histogram>,
    calls: Family<Call, Counter>,
    call_time: Family<Endpoint, Histogram>,
    step_time: Family<Labels<2>, Histogram>,
    verdicts: Family<Labels<2>, Counter>,
    recreations: Counter,
    replacements: Counter,
    machines: Family<Labels<2>, Gauge>,
    clusters: Family<Labels<2>, Gauge>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Endpoint {
    method: String,
    endpoint: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Call {
    outcome: &'static str,
    #[prometheus(flatten)]
    to: Endpoint,
}

/// How the wait for a guest's bootstrap ended.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
pub enum Ending {
    Succeeded,
    Failed,
    TimedOut,
    NodeJoined,
}

impl Metrics {
    fn new() -> Self {
        let mut registry = Registry::with_prefix("capve");
        registry.register(
            "build",
            "The running release",
            Info::new([("version", env!("CARGO_PKG_VERSION"))]),
        );
        let all = &mut registry;
        let (quick, slow): (fn() -> _, fn() -> _) = (|| Histogram::new(QUICK), || Histogram::new(SLOW));
        let metrics = Self {
            reconciles: add(all, "reconciles", "Passes over an object", Family::default()),
            reconcile_time: add(
                all,
                "reconcile_seconds",
                "Time per pass",
                Family::new_with_constructor(quick),
            ),
            calls: add(all, "proxmox_calls", "Requests sent to Proxmox", Family::default()),
            call_time: add(
                all,
                "proxmox_call_seconds",
                "Time per request",
                Family::new_with_constructor(quick),
            ),
            step_time: add(
                all,
                "step_seconds",
                "Time per step of a VM's life",
                Family::new_with_constructor(slow),
            ),
            verdicts: add(all, "bootstrap_verdicts", "How bootstraps ended", Family::default()),
            recreations: add(all, "vm_recreations", "VMs given up before first boot", Counter::default()),
            replacements: add(
                all,
                "machine_replacements",
                "Machines marked for replacement",
                Counter::default(),
            ),
            machines: add(all, "machines", "PveMachines by the reason of Ready", Family::default()),
            clusters: add(
                all,
                "clusters",
                "PveClusters by the reason of ProxmoxAvailable",
                Family::default(),
            ),
            registry,
        };
        // Prometheus sees no increase in a series that is born at 1, and would miss each first failure.
        for cause in Cause::iter().map(Some).chain([None]) {
            for ending in [Ending::Failed, Ending::TimedOut] {
                metrics.verdict_counter(ending, cause);
            }
        }
        metrics
    }

    /// Everything, in the OpenMetrics text format.
    pub fn encode(&self) -> Result<String, fmt::Error> {
        let mut page = String::new();
        text::encode(&mut page, &self.registry).map(|()| page)
    }

    pub fn reconciled(&self, kind: &str, outcome: &str, took: Duration) {
        self.reconciles.get_or_create(&[("kind", kind.into()), ("outcome", outcome.into())]).inc();
        self.reconcile_time.get_or_create(&[("kind", kind.into())]).observe(took.as_secs_f64());
    }

    pub fn called(&self, method: &Method, endpoint: &'static str, outcome: &'static str, took: Duration) {
        let to = Endpoint { method: method.to_string(), endpoint };
        self.call_time.get_or_create(&to).observe(took.as_secs_f64());
        self.calls.get_or_create(&Call { outcome, to }).inc();
    }

    pub fn stepped(&self, step: &'static str, outcome: &'static str, took: Duration) {
        self.step_time.get_or_create(&[("step", step), ("outcome", outcome)]).observe(took.as_secs_f64());
    }

    pub fn judged(&self, ending: Ending, cause: Option<Cause>, took: Duration) {
        self.verdict_counter(ending, cause).inc();
        let outcome = match ending {
            Ending::Succeeded | Ending::NodeJoined => "succeeded",
            Ending::Failed => "failed",
            Ending::TimedOut => "unknown",
        };
        self.stepped("bootstrap", outcome, took);
    }

    pub fn recreated(&self) {
        self.recreations.inc();
    }

    pub fn replaced(&self) {
        self.replacements.inc();
    }

    pub fn machines(&self, reason: Reason) -> Gauge {
        self.machines.get_or_create_owned(&by_reason(reason))
    }

    pub fn clusters(&self, reason: Reason) -> Gauge {
        self.clusters.get_or_create_owned(&by_reason(reason))
    }

    fn verdict_counter(&self, ending: Ending, cause: Option<Cause>) -> Counter {
        self.verdicts
            .get_or_create_owned(&[("verdict", ending.into()), ("cause", cause.map_or("", Into::into))])
    }
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn by_reason(reason: Reason) -> Labels<2> {
    let state = match reason {
        _ if reason.is_true() => "well",
        _ if reason.is_trouble() => "trouble",
        _ => "waiting",
    };
    [("reason", reason.into()), ("state", state)]
}
