//! The flags for what goes into the cluster, and fetching the manifests that they name.

use std::{fs::File, io::Read, net::Ipv4Addr, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use serde_saphyr::granit_parser::Parser;

use crate::{
    addons::{self, Addon, Csi, MAX_MANIFEST_BYTES},
    blueprint::Blueprint,
    cli::{
        access::Token,
        values::{self, ServiceRange},
    },
    proxmox,
};

const DOWNLOAD_PATIENCE: Duration = Duration::from_secs(60);
const MAX_ADDON_NAME: usize = 30;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Cni {
    #[default]
    Flannel,
    Cilium,
    None,
    /// A file or URL. A URL may hold a token, so it is not stored.
    Manifest(#[serde(skip)] String),
}

#[derive(clap::Args, Debug)]
#[group(skip)]
pub(super) struct Extras {
    /// The pod network [default: flannel]
    #[arg(long, help_heading = "Add-ons", value_name = "flannel|cilium|none|FILE|URL", value_parser = cni)]
    pub cni: Option<Cni>,
    /// A manifest to apply to the cluster; repeat it for more. A later one of the same file name replaces it
    #[arg(long, help_heading = "Add-ons", value_name = "FILE|URL", value_parser = values::trimmed::<String>)]
    addon: Vec<String>,
    /// Addresses for LoadBalancer Services, such as 192.0.2.40-192.0.2.49
    #[arg(long, help_heading = "Add-ons", value_name = "RANGE", value_parser = values::service_range)]
    pub services: Option<ServiceRange>,
    /// Install the Proxmox CSI plugin, with a token of its own and a default StorageClass; needs the password
    #[arg(long, help_heading = "Add-ons")]
    pub csi: bool,
}

impl Extras {
    /// All but the CSI plugin, which needs its token first. `cni` is `None` where the cluster keeps the one it has.
    pub async fn addons(&self, cluster: &Blueprint, cni: Option<&Cni>) -> Result<Vec<Addon>, String> {
        let mut all = match cni {
            None | Some(Cni::None) => Vec::new(),
            Some(Cni::Flannel) => vec![addons::flannel(cluster)],
            Some(Cni::Cilium) => vec![addons::cilium(cluster)],
            Some(Cni::Manifest(source)) => vec![Addon::new("cni", manifest("--cni", source).await?)],
        };
        if let Some(range) = &self.services {
            all.extend(addons::services(cluster, &range.text));
        }
        for source in &self.addon {
            let name = addon_name(source);
            if all.iter().any(|other| other.name == name) {
                return Err(format!(
                    "two --addon manifests would both be called {name}: rename one of the files"
                ));
            }
            all.push(Addon::new(&name, manifest("--addon", source).await?));
        }
        Ok(all)
    }
}

pub(super) fn csi_addons(cluster: &Blueprint, token: &Token, storage: &str) -> [Addon; 2] {
    let ca = token.ca.as_ref().and_then(|ca| String::from_utf8(BASE64_STANDARD.decode(ca).ok()?).ok());
    addons::csi(
        cluster,
        &Csi { url: &token.url, token: &token.id, secret: token.secret.expose_secret(), ca, storage },
    )
}

fn cni(text: &str) -> Result<Cni, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "flannel" => Ok(Cni::Flannel),
        "cilium" => Ok(Cni::Cilium),
        "none" => Ok(Cni::None),
        _ if text.contains(['/', '.']) => Ok(Cni::Manifest(text.trim().into())),
        _ => Err("must be flannel, cilium, none, or the file or URL of a manifest"),
    }
}

pub(super) fn check_services(cluster: &Blueprint, range: &ServiceRange) -> Result<(), String> {
    let machines = cluster
        .network
        .addresses
        .iter()
        .flat_map(|pool| &pool.ranges)
        .filter_map(|range| values::first_and_last(range));
    let subnet =
        cluster.network.addresses.as_ref().map(|pool| pool.subnet).or(cluster.endpoint.load_balancer);
    let singles =
        subnet.map(|subnet| subnet.gateway.to_string()).into_iter().chain([cluster.endpoint.host.clone()]);
    let singles = singles.filter_map(|text| text.parse().ok()).map(|address: Ipv4Addr| (address, address));
    let overlaps = |(first, last): &(Ipv4Addr, Ipv4Addr)| {
        first <= range.addresses.end() && range.addresses.start() <= last
    };
    let inner =
        [cluster.network.pods, cluster.network.services].into_iter().filter_map(|range| match range {
            IpNet::V4(range) => Some((range.network(), range.broadcast())),
            IpNet::V6(_) => None,
        });
    match machines.chain(singles).chain(inner).find(overlaps) {
        Some((first, _)) => Err(format!(
            "--services {} overlaps the cluster's own addresses, at {first}: choose another range",
            range.text
        )),
        None => Ok(()),
    }
}

/// A name from the file's own, so that a newer version of it replaces the older.
fn addon_name(source: &str) -> String {
    let file = values::file_name(source).to_lowercase();
    let stem = file.rsplit_once('.').map_or(&*file, |(stem, _)| stem);
    let words: Vec<_> =
        stem.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let name: String = ["addon"]
        .into_iter()
        .chain(words)
        .collect::<Vec<_>>()
        .join("-")
        .chars()
        .take(MAX_ADDON_NAME)
        .collect();
    name.trim_end_matches('-').into()
}

/// A URL may hold a token, so an error names the flag and the file's name alone.
async fn manifest(flag: &str, source: &str) -> Result<String, String> {
    let read = async || -> Result<String, Box<dyn std::error::Error>> {
        let mut bytes = Vec::new();
        if let Ok(url) = values::url(source) {
            let client = proxmox::web_client()?.timeout(DOWNLOAD_PATIENCE).build()?;
            let mut reply = client
                .get(url)
                .send()
                .await
                .and_then(reqwest::Response::error_for_status)
                .map_err(reqwest::Error::without_url)?;
            while let Some(chunk) = reply
                .chunk()
                .await
                .map_err(reqwest::Error::without_url)?
                .filter(|_| bytes.len() <= MAX_MANIFEST_BYTES)
            {
                bytes.extend(chunk);
            }
        } else {
            File::open(source)?.take(MAX_MANIFEST_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        }
        if bytes.len() > MAX_MANIFEST_BYTES {
            return Err(
                "it is larger than the 1 MiB that a Secret holds: split it, or apply it with kubectl".into(),
            );
        }
        let text = String::from_utf8(bytes)?.trim_start_matches('\u{feff}').to_owned();
        if let Some(error) = Parser::new_from_str(&text).find_map(Result::err) {
            return Err(format!("it is not YAML: line {}: {}", error.marker().line(), error.info()).into());
        }
        if !text.contains("apiVersion") {
            return Err("it is not a manifest: YAML documents that each have an apiVersion and a kind".into());
        }
        Ok(text)
    };
    read().await.map_err(|error| {
        let causes: Vec<_> =
            std::iter::successors(Some(&*error), |error| error.source()).map(ToString::to_string).collect();
        format!("{flag} {}: {}", values::file_name(source), causes.join(": "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_addon_is_named_after_its_file() {
        for source in [
            "Metrics_Server.yaml",
            "https://example.com/v2/metrics-server.yml?token=x",
            r"C:\k8s\metrics server.yaml",
        ] {
            assert_eq!(addon_name(source), "addon-metrics-server", "{source}");
        }
    }

    #[test]
    fn services_keep_off_the_endpoint() {
        let cluster = Blueprint::new("c", "192.0.2.41");
        assert!(
            check_services(&cluster, &values::service_range("192.0.2.40/29").unwrap())
                .unwrap_err()
                .contains("192.0.2.41")
        );
        assert_eq!(
            check_services(&cluster, &values::service_range("192.0.2.42-192.0.2.49").unwrap()),
            Ok(())
        );
    }
}
