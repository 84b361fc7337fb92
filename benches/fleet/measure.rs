//! Looking on from outside: a watch for times, the API server for requests, and the kernel for memory and CPU.

use std::{collections::HashMap, fs, pin::pin, time::Duration};

use anyhow::{Context, Result};
use capve_lab::{Kube, Object};
use futures::StreamExt;
use kube::{
    Api,
    core::DynamicObject,
    runtime::{WatchStreamExt, watcher},
};
use pve_sim::Sim;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::provider;

/// A run in which no machine gets any further for this long is stuck.
const PATIENCE: Duration = Duration::from_secs(300);

/// When each machine was first seen in some state.
type Times = HashMap<String, Instant>;

/// Notes when machines come to pass a test, as anyone who watches them would see it.
pub struct Stopwatch {
    times: watch::Receiver<Times>,
    _watch: AbortOnDropHandle<()>,
}

impl Stopwatch {
    pub fn until(kube: &Kube, test: fn(&Object) -> bool) -> Self {
        let api = Api::<DynamicObject>::namespaced_with(
            kube.client(),
            kube.namespace(),
            &provider::machine_resource(),
        );
        let (sender, times) = watch::channel(Times::new());
        let watch = tokio::spawn(async move {
            let mut machines = pin!(watcher(api, Default::default()).default_backoff().applied_objects());
            while let Some(machine) = machines.next().await {
                if let Ok(DynamicObject { metadata, data, .. }) = machine
                    && test(&Object(data))
                {
                    sender.send_modify(|times| {
                        times.entry(metadata.name.unwrap_or_default()).or_insert_with(Instant::now);
                    });
                }
            }
        });
        Self { times, _watch: AbortOnDropHandle::new(watch) }
    }

    pub fn until_ready(kube: &Kube) -> Self {
        Self::until(kube, |machine| machine.is("Ready"))
    }

    /// Waits for the machine `name`, and gives its time.
    pub async fn time_of(&self, name: &str) -> Result<Instant> {
        let mut times = self.times.clone();
        loop {
            if let Some(time) = times.borrow_and_update().get(name) {
                return Ok(*time);
            }
            timeout(PATIENCE, times.changed()).await.with_context(|| format!("{name} is stuck"))??;
        }
    }
}

/// Requests that the API server has answered, from anyone, leaving out Leases and watches.
#[derive(Clone, Copy, Default)]
pub struct Requests {
    pub reads: f64,
    pub writes: f64,
}

impl Requests {
    pub async fn so_far(kube: &Kube) -> Result<Self> {
        let page = kube.client().request_text(http::Request::get("/metrics").body(Vec::new())?).await?;
        let mut requests = Self::default();
        for line in page.lines().filter(|line| line.starts_with("apiserver_request_total{")) {
            let has = |label: &str, values: &[&str]| {
                values.iter().any(|v| line.contains(&format!(",{label}=\"{v}\"")))
            };
            if has("resource", &["", "leases"]) || has("verb", &["WATCH"]) {
                continue;
            }
            let sum = if has("verb", &["GET", "LIST"]) { &mut requests.reads } else { &mut requests.writes };
            *sum += line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?;
        }
        Ok(requests)
    }

    pub fn since(self, earlier: Self) -> Self {
        Self { reads: self.reads - earlier.reads, writes: self.writes - earlier.writes }
    }
}

pub fn peak_memory_mib(pid: u32) -> Result<f64> {
    memory_field(pid, "VmHWM:")
}

pub fn memory_mib(pid: u32) -> Result<f64> {
    memory_field(pid, "VmRSS:")
}

fn memory_field(pid: u32, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(kib.context("the provider has ended")?.parse::<f64>()? / 1024.0)
}

/// User and system time together.
pub fn cpu_seconds(pid: u32) -> Result<f64> {
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let ticks = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(2);
    Ok(ticks.map(str::parse::<f64>).sum::<Result<f64, _>>()? / TICKS_PER_SECOND)
}

/// All calls that Proxmox has had, per machine. It prints what they were.
pub fn calls_per_machine(scenario: &str, proxmox: &Sim, machines: usize) -> f64 {
    let each = |calls: usize| calls as f64 / machines as f64;
    println!("Proxmox calls per machine, {scenario}:");
    for (route, calls) in proxmox.call_counts() {
        println!("{:>8.1}  {route}", each(calls));
    }
    each(proxmox.call_count())
}

/// By nearest rank, so it is always one of the `values`.
pub fn percentile(mut values: Vec<f64>, percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() * percent / 100).min(values.len() - 1)]
}
