//! The checks of `capve doctor`: what would keep machines from being made?
//!
//! They only read from Proxmox, and return findings that the command prints. Specs are checked and placed by the
//! controller's own functions, so a finding has the reason and the words that a condition would have.

mod access;
mod bridges;
mod connection;
mod endpoint;
mod foresight;
mod hosts;
mod machines;
pub mod manifest;
mod models;
mod network;
mod report;
mod sizes;

use futures::{StreamExt, stream};
use serde_json::Value;

pub use self::report::Report;
use self::{
    access::Access,
    manifest::{Cluster, Group, Manifest},
    report::{Check, Finding},
};
pub(crate) use self::{
    endpoint::sign_of_life,
    foresight::{Foreseen, examine_plan},
};
use crate::{
    api::{
        PveMachineSpec, Reason, State,
        source::{Image, Source},
    },
    proxmox::{Client, Credentials, CredentialsError, Result, Version},
};

/// The first version that can import a downloaded disk image.
const IMPORTS_SINCE: Version = Version { major: 8, minor: 4 };

/// How many control-plane endpoints are tried at once. A free address takes seconds to stay silent.
const ENDPOINTS_AT_ONCE: usize = 64;

/// Checks Proxmox for what `clusters` need. With no cluster, checks for what `capve setup` is meant to allow.
pub async fn examine(credentials: Result<Credentials, CredentialsError>, clusters: &[Cluster]) -> Report {
    Report::new(findings(credentials, Some(clusters).filter(|clusters| !clusters.is_empty()), None).await)
}

/// Checks `objects` as `capve doctor -f` checks a file. It is an error if none of them is a cluster or a machine.
pub(crate) async fn examine_objects(
    credentials: Result<Credentials, CredentialsError>,
    objects: &[Value],
) -> Result<Report, String> {
    let Manifest { clusters, findings: mut found } = Manifest::read(objects)?;
    found.extend(findings(credentials, Some(&clusters), None).await);
    Ok(Report::new(found))
}

/// `clusters` is `None` for a run without manifests.
async fn findings(
    credentials: Result<Credentials, CredentialsError>,
    clusters: Option<&[Cluster]>,
    new_storage: Option<&str>,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    match credentials {
        Err(error) => {
            let state = State::new(Reason::CredentialsInvalid, error.to_string());
            findings.push(Finding::failed(Check::Connection, state));
        }
        Ok(credentials) => {
            let host = credentials.urls.first().and_then(|url| url.host_str()).unwrap_or_default();
            let host = host.trim_matches(['[', ']']);
            if let Some((client, version)) = connection::check(&credentials, &mut findings).await
                && let Err(error) =
                    examine_proxmox(&client, version, host, clusters, new_storage, &mut findings).await
            {
                findings.push(Finding::of_error(error));
            }
        }
    }
    let named: Vec<_> = clusters.into_iter().flatten().filter(|cluster| !cluster.name.is_empty()).collect();
    let checks: Vec<_> = named.iter().copied().map(endpoint::check).collect();
    let endpoints: Vec<_> = stream::iter(checks).buffered(ENDPOINTS_AT_ONCE).collect().await;
    for (cluster, endpoint) in named.into_iter().zip(endpoints) {
        findings.push(endpoint.about(&cluster.name));
        if let Some(secret) = &cluster.spec.credentials_ref {
            let message =
                format!("it uses the Secret {}, but the PROXMOX_ variables were checked", secret.name);
            findings.push(Finding::warning(Check::Connection, message).about(&cluster.name));
        }
    }
    findings
}

async fn examine_proxmox(
    client: &Client,
    version: Version,
    host: &str,
    clusters: Option<&[Cluster]>,
    new_storage: Option<&str>,
    findings: &mut Vec<Finding>,
) -> Result<()> {
    let mut inventory = client.inventory().await?;
    new_storage.into_iter().for_each(|name| foresight::add_storage(&mut inventory, name));
    let basics = [hosts::check_version(version), hosts::check_online(&inventory)];
    // Whatever else such a Proxmox answers would only repeat this.
    let is_unusable = basics.iter().any(Finding::is_failure);
    findings.extend(basics);
    if is_unusable {
        return Ok(());
    }

    let mut access = Access::new(client, version).await?;
    let usual;
    let clusters = match clusters {
        Some(clusters) => clusters,
        None => {
            findings.extend(access.assume_usual_clusters(&inventory));
            usual = [usual_cluster(version, access.only_pool())];
            &usual[..]
        }
    };
    let mut examiner = machines::Examiner::new(client, version, &inventory, &mut access);
    for cluster in clusters {
        findings.extend(examiner.examine(cluster).await?);
    }
    findings.extend(examiner.finish().await);
    let shortfall = access.check(&inventory, host).await?;
    findings.retain(|finding| !finding.hidden_without.iter().any(|name| shortfall.lacking.contains(name)));
    findings.extend(shortfall.findings);
    Ok(())
}

/// One machine from an image, as the default template makes them.
fn usual_cluster(version: Version, pool: Option<&str>) -> Cluster {
    let image = Image { url: "https://example.com/any.qcow2".into(), ..Image::default() };
    let spec =
        PveMachineSpec { source: Source { image: Some(image), template: None }, ..PveMachineSpec::default() };
    let mut cluster = Cluster::default();
    cluster.spec.resource_pool = pool.map(Into::into);
    if version >= IMPORTS_SINCE {
        cluster.groups.push(Group {
            name: "a machine of the default template".into(),
            spec,
            replicas: 1,
            is_load_balancer: false,
            kubeadm: None,
        });
    }
    cluster
}
