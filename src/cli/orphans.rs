//! `capve orphans`: what carries our marker and has no object.

use std::{collections::BTreeSet, process::ExitCode, time::Duration};

use kube::{
    Api,
    api::{ApiResource, DynamicObject},
};
use tokio::time::timeout;
use uuid::Uuid;

use super::Output;
use crate::{
    api::PveMachine,
    proxmox::{self, Client, Credentials, CredentialsError},
    vm::{orphans::Marked, record::uuid_of},
};

const KUBERNETES_TIMEOUT: Duration = Duration::from_secs(30);

const HELP: &str = "\
Proxmox is reached with PROXMOX_URL, PROXMOX_TOKEN and PROXMOX_SECRET (and PROXMOX_CA or PROXMOX_FINGERPRINT),
and the management cluster with your kubeconfig.

Examples:
  capve orphans
  KUBECONFIG=management.yaml capve orphans -o json";

/// List the VMs and seeds that carry our marker and have no PveMachine; it removes nothing
#[derive(clap::Args, Debug)]
#[command(after_help = HELP)]
pub struct Args {
    /// How to print the list
    #[arg(short, long, value_enum, ignore_case = true, default_value = "text")]
    output: Output,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Credentials(#[from] CredentialsError),
    #[error("Proxmox: {0}")]
    Proxmox(#[from] proxmox::Error),
    #[error("cannot list the PveMachines of all namespaces; is the kubeconfig the management cluster's? {0}")]
    Kube(#[from] kube::Error),
    #[error("the management cluster does not answer")]
    Silent,
}

impl Args {
    pub async fn run(self) -> ExitCode {
        match (orphans().await, self.output) {
            (Ok(orphans), Output::Text) => super::print(&render(&orphans)),
            (Ok(orphans), Output::Json) => super::print(&format!("{:#}\n", serde_json::json!(orphans))),
            (Err(error), _) => super::fail(error),
        }
    }
}

async fn orphans() -> Result<Marked, Error> {
    let proxmox = Client::connect(Credentials::from_env()?)?;
    let kube = kube::Client::try_default().await?;
    // Proxmox first: an object is there before its VM, so one made meanwhile is not taken for an orphan.
    let marked = Marked::find(&proxmox).await?;
    let known = timeout(KUBERNETES_TIMEOUT, known_machines(kube)).await.map_err(|_| Error::Silent)??;
    Ok(marked.without(&known))
}

/// Untyped, so that an object which cannot be decoded still owns its VM.
async fn known_machines(kube: kube::Client) -> kube::Result<BTreeSet<Uuid>> {
    let api = Api::<DynamicObject>::all_with(kube, &ApiResource::erase::<PveMachine>(&()));
    let machines = api.list(&Default::default()).await?;
    Ok(machines.iter().filter_map(|machine| uuid_of(machine.data["spec"]["providerID"].as_str()?)).collect())
}

fn render(Marked { vms, seeds, unchecked }: &Marked) -> String {
    let vms =
        vms.iter().map(|vm| (format!("VM {}, made for {}", vm.vmid, vm.machine), &vm.host, &vm.command));
    let seeds = seeds.iter().map(|seed| (format!("Seed {}", seed.volume), &seed.host, &seed.command));
    let mut lines: Vec<_> = vms
        .chain(seeds)
        .map(|(what, host, command)| format!("{what}\n  to remove it, on {host}: {command}"))
        .collect();
    lines.push(if lines.is_empty() {
        "No orphans found.".into()
    } else {
        "\nThe machines of another management cluster, or of one that was moved away, are listed too. Check before you remove.".into()
    });
    lines.extend(unchecked.iter().map(|what| format!("Not checked: {what}")));
    lines.join("\n") + "\n"
}
