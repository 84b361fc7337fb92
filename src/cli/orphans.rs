//! `capve orphans`: what carries our marker and has no object.

use std::{collections::BTreeSet, process::ExitCode, time::Duration};

use jiff::Timestamp;
use kube::{
    Api, Resource, ResourceExt,
    api::{ApiResource, DynamicObject},
};
use serde::Serialize;
use tokio::time::timeout;
use uuid::Uuid;

use super::Output;
use crate::{
    api::{PveCluster, PveMachine, conditions::one_line},
    proxmox::{self, Client, Credentials, CredentialsError, Vmid},
    vm::{orphans::Marked, record::uuid_of, stranded::Stranded},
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

#[derive(Serialize)]
struct Listing {
    #[serde(flatten)]
    orphans: Marked,
    waiting: Vec<Waiting>,
}

/// A stranded VM. It is no orphan, since its PveCluster destroys it when its host is back.
#[derive(Serialize)]
struct Waiting {
    vmid: Vmid,
    host: String,
    machine: String,
    uuid: Uuid,
    cluster: String,
    since: Timestamp,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Credentials(#[from] CredentialsError),
    #[error("Proxmox: {0}")]
    Proxmox(#[from] proxmox::Error),
    #[error(
        "cannot list the PveMachines and PveClusters of all namespaces; is the kubeconfig the management cluster's? {0}"
    )]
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

async fn orphans() -> Result<Listing, Error> {
    let proxmox = Client::connect(Credentials::from_env()?)?;
    let kube = kube::Client::try_default().await?;
    // Proxmox first: an object is there before its VM, so one made meanwhile is not taken for an orphan.
    let marked = Marked::find(&proxmox).await?;
    // The machines next: a PveCluster remembers a stranded VM before its machine goes.
    let (machines, clusters) = (list::<PveMachine>(&kube).await?, list::<PveCluster>(&kube).await?);
    Ok(Listing::of(marked, &machines, clusters))
}

/// Untyped, so that an object which cannot be decoded still owns its VM.
async fn list<K: Resource<DynamicType = ()>>(kube: &kube::Client) -> Result<Vec<DynamicObject>, Error> {
    let api = Api::<DynamicObject>::all_with(kube.clone(), &ApiResource::erase::<K>(&()));
    Ok(timeout(KUBERNETES_TIMEOUT, api.list(&Default::default())).await.map_err(|_| Error::Silent)??.items)
}

impl Listing {
    fn of(mut marked: Marked, machines: &[DynamicObject], clusters: Vec<DynamicObject>) -> Self {
        let mut known: BTreeSet<_> = machines
            .iter()
            .filter_map(|machine| uuid_of(machine.data["spec"]["providerID"].as_str()?))
            .collect();
        let mut waiting = Vec::new();
        for DynamicObject { metadata, .. } in clusters {
            let cluster = PveCluster { metadata, spec: Default::default(), status: None };
            let name =
                one_line(&format!("{}/{}", cluster.namespace().unwrap_or_default(), cluster.name_any()));
            for stranded in Stranded::all_of(&cluster) {
                match stranded {
                    Ok(Stranded { record, since, .. }) => {
                        known.insert(record.uuid);
                        waiting.extend(record.vm.map(|attempt| Waiting {
                            vmid: attempt.at.vmid,
                            host: one_line(attempt.at.host.as_str()),
                            machine: one_line(&record.owner),
                            uuid: record.uuid,
                            cluster: name.clone(),
                            since,
                        }));
                    }
                    Err(why) => marked.unchecked.push(one_line(&format!("the PveCluster {name}: {why}"))),
                }
            }
        }
        Self { orphans: marked.without(&known), waiting }
    }
}

fn render(Listing { orphans: Marked { vms, seeds, unchecked }, waiting }: &Listing) -> String {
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
    lines.extend(
        (!waiting.is_empty()).then(|| "\nWaiting, and destroyed by capve when their hosts are back:".into()),
    );
    lines.extend(waiting.iter().map(|Waiting { vmid, host, machine, since, .. }| {
        format!("  VM {vmid} on {host}, made for {machine}, since {since:.0}")
    }));
    lines.extend(unchecked.iter().map(|what| format!("Not checked: {what}")));
    lines.join("\n") + "\n"
}
