//! Scenarios in which Proxmox and the guests take as long as real ones might.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use capve_lab::{Plane, figures::Figure};
use futures::future::try_join_all;
use parking_lot::Mutex;
use pve_sim::{Agent, Boot, Outcome, Script, Timings, Version, VmSpec, World};
use tokio::{time::Instant, try_join};

use crate::{
    load::Load,
    measure::{self, Stopwatch, percentile},
    provider,
    scale::cleaned_up,
};

const MACHINES: usize = 10;
const SILENT_MACHINES: usize = 20;
const BOOT: Duration = Duration::from_secs(30);
const BOOTSTRAP: Duration = Duration::from_secs(90);

fn world(hosts: usize) -> World {
    World { timings: Timings::realistic(), ..World::homelab_of(Version::V9, hosts) }
}

fn guest(outcome: Outcome) -> Script {
    Script::new(outcome).delays(BOOT, BOOTSTRAP)
}

fn names(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|n| format!("{prefix}-{n}")).collect()
}

/// The least time that a machine can take: each step that it cannot do without, once, and no request's latency.
fn limit() -> Duration {
    let Timings { clone, config, resize, upload, start, .. } = Timings::realistic();
    clone + config + resize + upload + start + BOOT + BOOTSTRAP
}

async fn seconds_to_ready(load: &Load, stopwatch: &Stopwatch, name: &str) -> Result<f64> {
    let created = Instant::now();
    load.create_machine(name).await?;
    Ok((stopwatch.time_of(name).await? - created).as_secs_f64())
}

pub async fn ready(plane: &Arc<Plane>) -> Result<Vec<Figure>> {
    // A host clones four VMs at once, so with only one copy of the template most of the ten wait their turn.
    let mut with_copies = world(3);
    with_copies
        .vms
        .extend([2, 3].map(|n| VmSpec::template(9000 + n, &format!("pve{n}"), "k8s-template", "shared")));
    let ((median, calls), (with_one_copy, _)) =
        try_join!(ten_machines(plane, "realistic", with_copies), ten_machines(plane, "one-copy", world(3)))?;
    let limit = limit().as_secs_f64();
    Ok(vec![
        Figure::new("ready_over_limit", median / limit).at_most(1.02),
        Figure::new("ready_over_limit_one_copy", with_one_copy / limit),
        Figure::new("ready_median_s", median),
        Figure::new("ready_limit_s", limit),
        Figure::new("calls_realistic", calls).at_most(80.0),
    ])
}

/// The median of their seconds to Ready, and the calls for each.
async fn ten_machines(plane: &Arc<Plane>, namespace: &str, world: World) -> Result<(f64, f64)> {
    let load = Load::start(plane, namespace, world).await?;
    load.guests(|_| guest(Outcome::Success));
    let (stopwatch, names) = (Stopwatch::until_ready(&load.lab), names("good", MACHINES));
    let times = try_join_all(names.iter().map(|name| seconds_to_ready(&load, &stopwatch, name))).await?;
    cleaned_up(&load).await?;
    Ok((percentile(times, 50), measure::calls_per_machine(namespace, &load.lab.pve, MACHINES)))
}

pub async fn detect(plane: &Arc<Plane>) -> Result<Vec<Figure>> {
    let load = Load::start(plane, "detect", world(3)).await?;
    let (failed_at, names) = (Arc::new(Mutex::new(HashMap::new())), names("bad", MACHINES));
    let (noted, order) = (failed_at.clone(), names.clone());
    load.guests(move |boot| {
        // The failures are spread over 3 s, so that none of the provider's rhythms can happen to fit them all.
        let rank = order.iter().position(|name| *name == boot.name).unwrap_or_default();
        let (noted, lateness) = (noted.clone(), Duration::from_millis(300 * rank as u64));
        Script::new(Outcome::KubeadmFails).delays(BOOT, BOOTSTRAP + lateness).on_finished(
            move |boot: &Boot| {
                noted.lock().insert(boot.name.clone(), Instant::now());
            },
        )
    });
    let stopwatch = Stopwatch::until(&load.lab, provider::says_bootstrap_failed);
    let delay = async |name: &String| {
        load.create_machine(name).await?;
        let seen = stopwatch.time_of(name).await?;
        let failed =
            *failed_at.lock().get(name).with_context(|| format!("{name} was called failed too early"))?;
        anyhow::Ok((seen - failed).as_secs_f64())
    };
    let delays = try_join_all(names.iter().map(delay)).await?;
    Ok(vec![
        Figure::new("detect_p95_s", percentile(delays.clone(), 95)).at_most(3.0),
        Figure::new("detect_median_s", percentile(delays, 50)),
    ])
}

pub async fn silent(plane: &Arc<Plane>) -> Result<Vec<Figure>> {
    let (alone, crowded) = try_join!(among(plane, "alone", 0), among(plane, "crowded", SILENT_MACHINES))?;
    Ok(vec![
        Figure::new("ready_over_limit_alone", alone / limit().as_secs_f64()),
        Figure::new("silent_slowdown", crowded / alone).at_most(1.1),
    ])
}

/// A good machine's seconds to Ready, on a host where `silent` VMs without an agent boot all the while.
async fn among(plane: &Arc<Plane>, namespace: &str, silent: usize) -> Result<f64> {
    let load = Load::start(plane, namespace, world(1)).await?;
    load.guests(|boot| match boot.name.as_str() {
        "good" => guest(Outcome::Success),
        _ => guest(Outcome::Hangs).agent(Agent::Absent),
    });
    // The silent VMs are made in no time, since it is their booting that is in question, not their cloning.
    let Timings { silent_agent, inventory, .. } = Timings::realistic();
    load.lab.pve.set_timings(Timings { silent_agent, inventory, ..Timings::instant() });
    let started =
        Stopwatch::until(&load.lab, |machine| machine["status"]["initialization"]["provisioned"] == true);
    let boot = async |name: &String| {
        load.create_machine(name).await?;
        started.time_of(name).await
    };
    try_join_all(names("silent", silent).iter().map(boot)).await?;
    load.lab.pve.set_timings(Timings::realistic());
    seconds_to_ready(&load, &Stopwatch::until_ready(&load.lab), "good").await
}
