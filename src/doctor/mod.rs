//! The checks of `capve doctor`: what would keep machines from being made?
//!
//! They only read from Proxmox, and return findings that the command prints. Specs are checked and placed by the
//! controller's own functions, so a finding has the reason and the words that a condition would have.

mod access;
mod bridges;
mod connection;
mod endpoint;
mod firewall;
mod foresight;
mod hosts;
mod machines;
pub mod manifest;
mod models;
mod network;
mod report;
mod sizes;
mod variables;

use futures::{StreamExt, stream};
use serde_json::Value;

pub use self::report::Report;
use self::{
    access::Access,
    manifest::{Cluster, Manifest},
    report::{Check, Finding},
};
pub(crate) use self::{
    endpoint::sign_of_life,
    foresight::{Foreseen, NewStorage, examine_plan},
    variables::Variables,
};
use crate::{
    api::{Reason, State},
    datacenter::StorageFacts,
    proxmox::{Client, Credentials, CredentialsError, Result, Version},
};

/// How many control-plane endpoints are tried at once. A free address takes seconds to stay silent.
const ENDPOINTS_AT_ONCE: usize = 64;

/// Where the clusters that are checked come from.
#[derive(Clone, Copy, PartialEq)]
enum Origin<'a> {
    Manifests,
    /// `capve up`, which is about to give every host this storage for seeds and images.
    PlanWithStorage(NewStorage<'a>),
    /// They are only an example, so the token must also have what other clusters usually need.
    Variables,
}

/// Checks Proxmox for what `clusters` need. With no cluster, checks for what `capve setup` is meant to allow.
pub async fn examine(credentials: Result<Credentials, CredentialsError>, clusters: &[Cluster]) -> Report {
    if clusters.is_empty() {
        return examine_variables(credentials, &Variables::default()).await;
    }
    Report::new(findings(credentials, clusters, Origin::Manifests).await)
}

/// Checks `objects` as `capve doctor -f` checks a file. It is an error if none of them is a cluster or a machine.
pub(crate) async fn examine_objects(
    credentials: Result<Credentials, CredentialsError>,
    objects: &[Value],
    variables: &Variables,
) -> Result<Report, String> {
    let Manifest { clusters, findings: mut found } = Manifest::read(objects)?;
    found.extend(variables.check_against(objects));
    found.extend(findings(credentials, &clusters, Origin::Manifests).await);
    Ok(Report::new(found))
}

/// Checks the cluster that `variables` describe, and for what `capve setup` is meant to allow.
pub(crate) async fn examine_variables(
    credentials: Result<Credentials, CredentialsError>,
    variables: &Variables,
) -> Report {
    let Manifest { clusters, findings: mut found } = variables.manifest();
    found.extend(findings(credentials, &clusters, Origin::Variables).await);
    Report::new(found)
}

async fn findings(
    credentials: Result<Credentials, CredentialsError>,
    clusters: &[Cluster],
    origin: Origin<'_>,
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
                    examine_proxmox(&client, version, host, clusters, origin, &mut findings).await
            {
                findings.push(Finding::of_error(error));
            }
        }
    }
    let named: Vec<_> = clusters.iter().filter(|cluster| !cluster.name.is_empty()).collect();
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
    clusters: &[Cluster],
    origin: Origin<'_>,
    findings: &mut Vec<Finding>,
) -> Result<()> {
    let mut inventory = client.inventory().await?;
    if let Origin::PlanWithStorage(storage) = origin {
        foresight::add_storage(&mut inventory, storage);
    }
    let basics = [hosts::check_version(version), hosts::check_online(&inventory)];
    // Whatever else such a Proxmox answers would only repeat this.
    let is_unusable = basics.iter().any(Finding::is_failure);
    findings.extend(basics);
    if is_unusable {
        return Ok(());
    }

    findings.extend(hosts::check_ha_maintenance(&inventory));

    let mut access = Access::new(client, version).await?;
    let mut clusters = clusters.to_vec();
    if origin == Origin::Variables {
        findings.extend(access.assume_usual_clusters(&inventory, &mut clusters));
        // The version's finding has said that this Proxmox cannot import images.
        for cluster in clusters.iter_mut().filter(|_| version < Version::IMPORTS_SINCE) {
            cluster.groups.retain(|group| group.spec.source.image.is_none());
        }
    }
    let mut examiner =
        machines::Examiner::new(client, version, &inventory, &mut access, StorageFacts::read(client).await?);
    for cluster in &clusters {
        findings.extend(examiner.examine(cluster).await?);
    }
    findings.extend(examiner.finish().await);
    let shortfall = access.check(&inventory, host).await?;
    findings.retain(|finding| !finding.hidden_without.iter().any(|name| shortfall.lacking.contains(name)));
    findings.extend(shortfall.findings);
    Ok(())
}
