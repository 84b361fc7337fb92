//! Scenarios in which nothing takes time, so that only the provider and the API server do.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use capve_lab::{Plane, eventually, figures::Figure};
use futures::{StreamExt, TryStreamExt, stream};
use pve_sim::{Script, Version, World};
use tokio::time::{Instant, sleep};

use crate::{
    load::Load,
    measure::{self, Requests, Stopwatch},
    provider,
};

/// How many machines the load is creating at any moment.
const CREATORS: usize = 8;
const SETTLE: Duration = Duration::from_secs(15);
const MINUTE: Duration = Duration::from_secs(60);

pub async fn instant(plane: &Arc<Plane>) -> Result<Vec<Figure>> {
    const MACHINES: usize = 10;
    let load = Load::start(plane, "instant", World::homelab(Version::V9)).await?;
    let memory = measure::peak_memory_mib(load.provider_pid)?;
    time_to_ready(&load, MACHINES).await?;
    Ok(vec![
        Figure::new("calls_instant", measure::calls_per_machine("instant", &load.lab.pve, MACHINES))
            .at_most(26.0),
        Figure::new("rss_idle_mib", memory).at_most(20.0),
    ])
}

/// The largest run's ready machines, and what it took to get them.
pub struct Fleet {
    load: Load,
    machines: usize,
    figures: Vec<Figure>,
}

/// A Proxmox with room for more machines than any run makes.
async fn start(plane: &Arc<Plane>, namespace: &str) -> Result<Load> {
    let mut world = World::homelab_of(Version::V9, 20);
    world.hosts.iter_mut().for_each(|host| host.memory_mib = 4 << 20);
    world.storages.iter_mut().for_each(|storage| storage.size_gib = 1 << 20);
    Load::start(plane, namespace, world).await
}

/// The runs up to a thousand share an API server, and the largest has another: every request there is of its load.
pub async fn grow(machines: usize) -> Result<Fleet> {
    let (mut figures, cpu_of_each) = up_to_a_thousand().await?;
    let load = start(&Plane::start_without_managers().await?, "largest").await?;
    let seconds = time_to_ready(&load, machines).await?;
    let cpu = measure::cpu_seconds(load.provider_pid)?;
    figures.extend([
        Figure::new(&format!("scale_{machines}_s"), seconds),
        Figure::new(&format!("scale_{machines}_provider_cpu_s"), cpu),
        Figure::new("cpu_ratio", cpu / machines as f64 / cpu_of_each).at_most(1.3),
    ]);
    Ok(Fleet { load, machines, figures })
}

/// Also gives the provider's CPU seconds for each of the thousand.
async fn up_to_a_thousand() -> Result<(Vec<Figure>, f64)> {
    let plane = &Plane::start_without_managers().await?;
    // A cold API server would slow the small run, and flatter the ratio.
    time_to_ready(&start(plane, "warm-up").await?, 20).await?;
    // The small run is short, and so at the mercy of noise. It is made on either side of the large one.
    let before = time_to_ready(&start(plane, "hundred-a").await?, 100).await?;

    let load = start(plane, "thousand").await?;
    let requests = Requests::so_far(&load.lab).await?;
    let thousand = time_to_ready(&load, 1000).await?;
    let requests = Requests::so_far(&load.lab).await?.since(requests);
    let cpu = measure::cpu_seconds(load.provider_pid)?;

    let hundred = before.midpoint(time_to_ready(&start(plane, "hundred-b").await?, 100).await?);
    let figures = vec![
        Figure::new("scale_ratio", thousand / hundred),
        Figure::new("scale_100_s", hundred),
        Figure::new("scale_1000_s", thousand),
        Figure::new("scale_1000_provider_cpu_s", cpu),
        Figure::new("scale_kube_reads_per_machine", requests.reads / 1000.0),
        Figure::new("scale_kube_writes_per_machine", requests.writes / 1000.0),
        Figure::new("rss_1000_mib", measure::peak_memory_mib(load.provider_pid)?).at_most(64.0),
    ];
    Ok((figures, cpu / 1000.0))
}

impl Fleet {
    pub async fn idle(self) -> Result<Vec<Figure>> {
        let Self { load: Load { lab, provider_pid }, machines, mut figures } = self;
        sleep(SETTLE).await;
        let (requests, calls) = (Requests::so_far(&lab).await?, lab.pve.call_count());
        let cpu = measure::cpu_seconds(provider_pid)?;
        sleep(MINUTE).await;
        let (calls, requests) = (lab.pve.call_count() - calls, Requests::so_far(&lab).await?.since(requests));
        figures.extend([
            Figure::new("idle_calls_per_min", calls as f64).at_most(6.0),
            Figure::new("idle_writes_per_min", requests.writes).at_most(0.0),
            Figure::new("idle_reads_per_min", requests.reads),
            Figure::new("idle_cpu_s_per_min", measure::cpu_seconds(provider_pid)? - cpu),
            Figure::new(&format!("rss_{machines}_mib"), measure::peak_memory_mib(provider_pid)?)
                .at_most(160.0),
        ]);
        Ok(figures)
    }
}

/// Seconds from the first creation until the last machine is Ready. It returns once the seeds are cleaned up too.
async fn time_to_ready(load: &Load, machines: usize) -> Result<f64> {
    load.guests(|_| Script::default());
    let names: Vec<_> = (0..machines).map(|n| format!("bench-workers-7c5f9-{n:05}")).collect();
    let (stopwatch, started) = (Stopwatch::until_ready(&load.lab), Instant::now());
    stream::iter(&names).map(Ok).try_for_each_concurrent(CREATORS, |name| load.create_machine(name)).await?;
    let mut last = started;
    for name in &names {
        last = last.max(stopwatch.time_of(name).await?);
    }
    cleaned_up(load).await?;
    println!("{machines} machines were Ready in {:.1?}", last - started);
    Ok((last - started).as_secs_f64())
}

/// Waits until no seed holds secrets, and the calls have ceased.
pub async fn cleaned_up(load: &Load) -> Result<()> {
    let proxmox = &load.lab.pve;
    eventually("the seeds to be cleaned up", async || {
        let calls = proxmox.call_count();
        sleep(Duration::from_secs(1)).await;
        ensure!(provider::seeds_with_secrets(proxmox) == 0, "some are left");
        ensure!(proxmox.call_count() == calls, "Proxmox is still being called");
        Ok(())
    })
    .await
}
