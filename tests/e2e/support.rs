//! Steps that several scenarios take.

use anyhow::{Context, Result};
use capve_lab::{Draft, Lab, Object, eventually, parse_manifests, repository};
use futures::FutureExt;
use pve_sim::{Actor, Fault, Gate, Rule, What};

/// A light cluster called `c`.
pub async fn cluster(lab: &Lab) -> Result<()> {
    lab.light_cluster("c").await?.create().await
}

/// The ClusterClass, and a cluster `c` of it with one worker.
pub async fn topology_cluster(lab: &Lab) -> Result<Draft> {
    let mut draft = lab.template("c").flavor("topology").workers(1).generate().await?;
    let class = std::fs::read_to_string(repository().join("templates/clusterclass-pve.yaml"))?;
    draft.objects.extend(parse_manifests(&class)?);
    Ok(draft)
}

/// Adds a machine to `c`, and returns its PveMachine once that is Ready.
pub async fn ready_machine(lab: &Lab, name: &str) -> Result<Object> {
    lab.machine("c", name).create().await?;
    lab.wait_ready("PveMachine", name).await
}

/// Adds a machine to `c`, and returns while its clone is half done. The gate lets the clone finish.
pub async fn machine_in_mid_clone(lab: &Lab, name: &str) -> Result<Gate> {
    let gate = Gate::new();
    lab.pve.inject(Rule::on("POST", "/nodes/*/qemu/*/clone").nth(1), Fault::HoldTask(gate.clone()));
    lab.machine("c", name).create().await?;
    eventually("the clone to begin", async || gate.reached().now_or_never().context("it has not")).await?;
    Ok(gate)
}

/// How many VMs were made through the API, whether or not they still exist.
pub fn vms_ever_created(lab: &Lab) -> usize {
    let history = lab.pve.history();
    history
        .iter()
        .filter(|change| matches!((&change.what, &change.by), (What::Created, Actor::Token(_))))
        .count()
}
