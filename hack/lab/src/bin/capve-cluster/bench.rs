//! `make bench-cluster`: the time from power-on to a Ready Node, from the stock image and from a baked template.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use capve_lab::figures::{Figure, Figures};
use capve_lab::real::{CLUSTER, Network, RealCluster, RealLab};
use capve_lab::{Home, eventually, output};
use pve_sim::ROOT_PASSWORD;

use crate::up::{self, capve};

const MBIT_PER_SECOND: f64 = 100.0;
/// With one host there is one copy to bake.
const PLACE: &str = "--allowed-hosts pve1";
const IDENTITY: [&str; 2] =
    ["cat /etc/machine-id", "cat /etc/ssh/ssh_host_ed25519_key.pub | cut -d ' ' -f 2"];

/// Seconds from power-on to Ready.
struct Times {
    control_plane: f64,
    worker: f64,
}

pub async fn run(lab: &RealLab, network: &Network) -> Result<Figures> {
    let home = up::new_user(lab).await?;
    network.link.limit_to_mbit(MBIT_PER_SECOND);
    let (stock, _) = tokio::try_join!(time_cluster(lab, &home, ""), lab.start_installed_controller())?;
    up::down(lab, &home).await?;

    let started = Instant::now();
    let mut bake = home.command("capve", &format!("bake {} {} {PLACE}", lab.pve.login_flags(), up::VERSION));
    bake.env("PROXMOX_PASSWORD", ROOT_PASSWORD);
    lab.say(&format!("Baked {}", output(bake).await?.trim()));
    let bake_seconds = started.elapsed().as_secs_f64();

    network.link.switch_off(&["debian.lab.test", "pkgs.k8s.io"]);
    let baked = time_cluster(lab, &home, "--bake").await?;
    ensure_identities_differ(lab).await?;
    up::down(lab, &home).await?;
    lab.ensure_well_behaved()?;
    Ok(Figures(vec![
        Figure::new("baked_over_stock", baked.worker / stock.worker).at_most(0.5),
        Figure::new("stock_worker_s", stock.worker),
        Figure::new("baked_worker_s", baked.worker),
        Figure::new("stock_control_plane_s", stock.control_plane),
        Figure::new("baked_control_plane_s", baked.control_plane),
        Figure::new("bake_s", bake_seconds),
    ]))
}

/// The worker that counts joins a cluster at rest, so that it shares neither the line nor the processors.
async fn time_cluster(lab: &RealLab, home: &Home, flags: &str) -> Result<Times> {
    let first = format!("{} {} {PLACE} --workers 1 {flags}", up::new_cluster(lab), up::lab_images());
    let ((), before) = tokio::try_join!(capve(lab, home, &first), seconds_to_ready(lab, 2))?;
    let second = format!("up {CLUSTER} --workers 2");
    let ((), after) = tokio::try_join!(capve(lab, home, &second), seconds_to_ready(lab, 3))?;
    let control_plane = before.iter().find(|(name, _)| name.contains("control-plane"));
    let worker = after.iter().find(|(name, _)| !before.contains_key(*name));
    let ((_, &control_plane), (_, &worker)) = control_plane.zip(worker).context("a Node is missing")?;
    lab.say(&format!(
        "Power-on to Ready: {control_plane:.1} s for the control plane, {worker:.1} s for a worker"
    ));
    Ok(Times { control_plane, worker })
}

/// Waits for `count` Ready Nodes, and gives for each how long after its power-on it was first seen so.
async fn seconds_to_ready(lab: &RealLab, count: usize) -> Result<BTreeMap<String, f64>> {
    let (cluster, mut seconds) = (RealCluster::attach(lab).await?, BTreeMap::new());
    eventually(&format!("{count} Ready Nodes"), async || {
        for node in cluster.list("Node").await?.iter().filter(|node| node.is("Ready")) {
            let uptime = lab.guest(node.name())?.uptime()?;
            seconds.entry(node.name().to_owned()).or_insert(uptime.as_secs_f64());
        }
        ensure!(seconds.len() == count, "there are {}", seconds.len());
        Ok(())
    })
    .await?;
    Ok(seconds)
}

async fn ensure_identities_differ(lab: &RealLab) -> Result<()> {
    let nodes = RealCluster::attach(lab).await?.list("Node").await?;
    for command in IDENTITY {
        let mut found = BTreeSet::new();
        for node in &nodes {
            let value = lab.guest(node.name())?.shell(command).await?;
            ensure!(value.trim().len() >= 32, "`{command}` gives {value:?} on {}", node.name());
            ensure!(found.insert(value), "`{command}` gives the same on two Nodes");
        }
    }
    lab.say(&format!("The {} baked Nodes have machine ids and host keys of their own", nodes.len()));
    Ok(())
}
