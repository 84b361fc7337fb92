//! Machines that are made, fail and are deleted without end.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use capve_lab::{Object, Plane, figures::Figure};
use futures::future::try_join_all;
use pve_sim::{Agent, Fault, Outcome, Rule, Script, Version, World};
use tokio::{
    time::{Instant, interval, sleep},
    try_join,
};

use crate::{
    load::Load,
    measure::{self, percentile},
    provider::{self, MACHINE_KIND},
};

/// How many machines there are at once.
const SLOTS: usize = 6;
/// How long each one stays, once it has come as far as it will.
const STAY: Duration = Duration::from_secs(3);

/// The lives that machines take turns at: the start of the name, and how far it comes.
const LIVES: [(&str, Reached); 4] = [
    ("good", |machine| machine.is("Ready")),
    ("failing", provider::says_bootstrap_failed),
    ("silent", |machine| machine["status"]["initialization"]["provisioned"] == true),
    ("rushed", |_| true),
];

type Reached = fn(&Object) -> bool;

pub async fn run(plane: &Arc<Plane>, length: Duration) -> Result<Vec<Figure>> {
    let load = Load::start(plane, "churn", World::homelab(Version::V9)).await?;
    load.guests(|boot| match boot.name.split('-').next() {
        Some("good") => Script::default(),
        Some("failing") => Script::new(Outcome::KubeadmFails),
        _ => Script::new(Outcome::Hangs).agent(Agent::Absent),
    });
    let proxmox = &load.lab.pve;
    proxmox
        .inject(Rule::on("POST", "/nodes/*/qemu/*/clone").every(10), Fault::FailTask("no space left".into()));
    proxmox.inject(Rule::on("POST", "/nodes/*/qemu/*/status/start").every(15), Fault::LoseReply);

    let end = Instant::now() + length;
    let slots = try_join_all((0..SLOTS).map(|slot| live_until(&load, slot, end)));
    let (machines, memory) = try_join!(slots, sample_memory(load.provider_pid, end))?;
    proxmox.ensure_nothing_left()?;
    load.lab.ensure_well_behaved()?;

    // The first fifths are warm-up: Events are remembered for six minutes.
    let fifths: Vec<_> =
        memory.chunks(memory.len().div_ceil(5)).map(|fifth| percentile(fifth.to_vec(), 50)).collect();
    println!("Memory in MiB, the median of each fifth of the churn: {fifths:.1?}");
    Ok(vec![
        Figure::new("churn_machines", machines.iter().sum::<usize>() as f64),
        Figure::new("churn_rss_mib", fifths[4]),
        Figure::new("churn_rss_growth_mib", fifths[4] - fifths[2]).at_most(1.0),
    ])
}

/// Gives the number of machines that came and went.
async fn live_until(load: &Load, slot: usize, end: Instant) -> Result<usize> {
    let mut count = 0;
    while Instant::now() < end {
        let (life, reached) = LIVES[(slot + count) % LIVES.len()];
        let name = format!("{life}-{slot}-{count}");
        load.create_machine(&name).await?;
        load.lab.wait(MACHINE_KIND, &name, "to come as far as it will", reached).await?;
        if life != "rushed" {
            sleep(STAY).await;
        }
        load.delete_machine(&name).await?;
        count += 1;
    }
    Ok(count)
}

async fn sample_memory(pid: u32, end: Instant) -> Result<Vec<f64>> {
    let (mut ticks, mut samples) = (interval(Duration::from_secs(1)), Vec::new());
    while ticks.tick().await < end {
        samples.push(measure::memory_mib(pid)?);
    }
    Ok(samples)
}
