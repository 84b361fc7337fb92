//! `make demo`: a cluster with a control plane, a good worker, and a worker whose kubeadm fails.
//!
//! The lab runs in a network of its own, so this program starts a copy of itself in there. That copy's standard
//! input is a socket that listens out here, through which the user's kubectl gets in.

use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use capve_lab::{Lab, eventually, repository, scenario};
use clap::Parser;
use pve_sim::{KUBEADM_ERROR, Outcome, Script};
use serde_json::json;
use tokio::net::TcpStream;

const CLUSTER: &str = "demo";
/// The last line of a demo that stays up.
const LEFT_UP: &str = "Take it down with: make demo-down";

/// Shows a cluster with one failing worker, on real Cluster API and a simulated Proxmox.
#[derive(Parser)]
struct Options {
    /// Leave the lab running, and print how to reach it
    #[arg(long)]
    keep: bool,
    /// Take down a lab that was left running
    #[arg(long, conflicts_with = "keep")]
    down: bool,
    #[arg(long, hide = true)]
    isolated: bool,
}

fn main() -> Result<()> {
    match Options::parse() {
        Options { down: true, .. } => take_down(),
        Options { isolated: false, keep, .. } => launch(keep),
        Options { keep, .. } => tokio::runtime::Runtime::new()?.block_on(run(keep)),
    }
}

/// A kept lab lives for as long as this file holds its kubeconfig.
fn kubeconfig_file() -> PathBuf {
    repository().join("target/lab/demo.kubeconfig")
}

fn take_down() -> Result<()> {
    match fs::remove_file(kubeconfig_file()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => println!("No demo is up."),
        outcome => outcome.map(|()| println!("The demo is going down."))?,
    }
    Ok(())
}

/// Relays the isolated copy's output, so that a kept lab holds on to no terminal or pipe of the user's.
fn launch(keep: bool) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    let mut isolated = Command::new(repository().join("hack/isolate"))
        .arg(env::current_exe()?)
        .arg("--isolated")
        .args(keep.then_some("--keep"))
        .stdin(OwnedFd::from(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?))
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()
        .context("starting hack/isolate")?;
    for line in BufReader::new(reader).lines() {
        let line = line?;
        println!("{line}");
        if line == LEFT_UP {
            return Ok(());
        }
    }
    ensure!(isolated.wait()?.success(), "the demo failed");
    Ok(())
}

async fn run(keep: bool) -> Result<()> {
    println!("==> Starting Kubernetes, Cluster API, a simulated Proxmox VE 9 and capve");
    let lab = scenario().own_plane().start(CLUSTER).await?;
    let outcome = async {
        show(&lab).await?;
        if keep { stay_up(&lab).await } else { clean_up(&lab).await }
    };
    let outcome = outcome.await;
    if outcome.is_err() {
        eprintln!("{}", lab.report().await);
    }
    outcome
}

async fn show(lab: &Lab) -> Result<()> {
    let workers = AtomicU32::new(0);
    lab.pve.guests(move |boot| {
        let fails = boot.name.contains("workers") && workers.fetch_add(1, Ordering::Relaxed) == 1;
        Script::new(if fails { Outcome::KubeadmFails } else { Outcome::Success })
    });

    println!(
        "==> clusterctl generate cluster {CLUSTER}: one control plane and two workers; kubeadm will fail on one"
    );
    // Without Keep the failed worker would be replaced before anyone could look at it.
    let keep_failed = json!({ "spec": { "template": { "spec": { "onFailure": "Keep" } } } });
    let cluster = lab.template(CLUSTER).flavor("vm-template").workers(2).generate().await?;
    cluster.patch_named("PveMachineTemplate", "workers", keep_failed).create().await?;

    let mut said = Vec::new();
    eventually("two running Machines and one that failed", async || {
        for machine in lab.list("PveMachine").await? {
            let reason = machine.condition("Ready").reason;
            let news = format!("    {}: {reason}", machine.name());
            if !reason.is_empty() && !said.contains(&news) {
                println!("{news}");
                said.push(news);
            }
        }
        let machines = lab.list("Machine").await?;
        let running =
            machines.iter().filter(|m| m.text("/status/phase") == "Running" && m.is("Ready")).count();
        let failed = machines.iter().map(|machine| machine.condition("InfrastructureReady"));
        let failed =
            failed.filter(|ready| ready.reason == "BootstrapFailed" && ready.message.contains(KUBEADM_ERROR));
        ensure!(
            (machines.len(), running, failed.count()) == (3, 2, 1),
            "{running} of {} run",
            machines.len()
        );
        Ok(())
    })
    .await?;

    let description = lab.clusterctl(&["describe", "cluster", CLUSTER, "--grouping=false"]).await?;
    ensure!(description.contains("BootstrapFailed"), "clusterctl does not show the failure:\n{description}");
    println!("\n$ clusterctl describe cluster {CLUSTER}\n{description}");
    for kind in ["machines", "pvemachines"] {
        println!("$ kubectl get {kind}\n{}", lab.kubectl(&["get", kind]).await?);
    }
    Ok(())
}

async fn clean_up(lab: &Lab) -> Result<()> {
    println!("==> Deleting the cluster");
    lab.delete_clusters().await?;
    lab.ensure_well_behaved()?;
    println!("==> Done: no VM, disk or seed ISO is left on Proxmox");
    Ok(())
}

async fn stay_up(lab: &Lab) -> Result<()> {
    lab.ensure_well_behaved()?;
    let door = TcpListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (file, kubeconfig) = (kubeconfig_file(), lab.plane.kubeconfig_through(door.local_addr()?)?);
    fs::OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&file)?;
    fs::write(&file, &kubeconfig)?;
    door.set_nonblocking(true)?;
    tokio::spawn(forward(tokio::net::TcpListener::from_std(door)?, lab.plane.address()));

    println!("==> The lab stays up. Look around with:");
    println!("    export KUBECONFIG={}", file.display());
    println!("    .lab/kubernetes/bin/kubectl --namespace {CLUSTER} describe pvemachines");
    println!("{LEFT_UP}");
    while fs::read_to_string(&file).is_ok_and(|now| now == kubeconfig) {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}

async fn forward(door: tokio::net::TcpListener, api_server: SocketAddr) {
    while let Ok((mut outside, _)) = door.accept().await {
        tokio::spawn(async move {
            let mut inside = TcpStream::connect(api_server).await?;
            tokio::io::copy_bidirectional(&mut outside, &mut inside).await
        });
    }
}
