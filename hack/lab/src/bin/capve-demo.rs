//! `make demo`: a cluster with a control plane, a good worker, and a worker whose kubeadm fails.

use std::env;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};
use capve_lab::demo::{self, Door};
use capve_lab::{Lab, eventually, repository, scenario};
use clap::Parser;
use pve_sim::{KUBEADM_ERROR, Outcome, Script};
use serde_json::json;

const CLUSTER: &str = "demo";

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
        Options { down: true, .. } => demo::take_down(),
        Options { isolated: false, keep, .. } => launch(keep),
        Options { keep, .. } => tokio::runtime::Runtime::new()?.block_on(run(keep)),
    }
}

fn launch(keep: bool) -> Result<()> {
    let mut isolated = Command::new(repository().join("hack/isolate"));
    isolated.arg(env::current_exe()?).arg("--isolated").args(keep.then_some("--keep"));
    demo::launch(isolated)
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

    println!("\n$ capve status {CLUSTER} --watch");
    let mut watch = lab.capve(&["status", CLUSTER, "--watch"]).spawn()?;
    eventually("two running Machines and one that failed", async || {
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

    ensure!(watch.try_wait()?.is_none(), "capve status --watch has ended by itself");
    watch.kill().await?;

    let description = lab.clusterctl(&["describe", "cluster", CLUSTER, "--grouping=false"]).await?;
    ensure!(description.contains("BootstrapFailed"), "clusterctl does not show the failure:\n{description}");
    // The failed worker needs a person, hence the exit status.
    let screen = lab.capve_output(&["status", CLUSTER], 1).await?;
    ensure!(screen.contains(KUBEADM_ERROR), "capve status does not show the failure:\n{screen}");
    println!("\n$ capve status {CLUSTER}\n{screen}");

    let failed = lab.wait_any("PveMachine", "that failed", |machine| !machine.is("Ready")).await?;
    let report = lab.capve_output(&["diagnose", failed.name()], 1).await?;
    println!("$ capve diagnose {}\n{report}", failed.name());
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
    let door = Door::to(lab.plane.address())?;
    let kubeconfig = lab.plane.kubeconfig_through(door.address)?;
    demo::stay_up("demo", &kubeconfig, &format!("--namespace {CLUSTER} describe pvemachines")).await
}
