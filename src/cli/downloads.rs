//! The flags for how guests reach packages and images, which `capve up` and `capve bake` share.

use std::fs;

use super::values::{self, Unquoted, trimmed};
use crate::blueprint::Downloads;

#[derive(clap::Args, Debug, Default)]
#[group(skip)]
pub(super) struct DownloadFlags {
    /// A mirror of the distribution's apt archive
    #[arg(long, help_heading = "Downloads", value_name = "URL", value_parser = Unquoted(values::url))]
    apt_mirror: Option<String>,
    /// A mirror of Kubernetes' apt archive
    #[arg(long, help_heading = "Downloads", value_name = "URL", value_parser = Unquoted(values::url))]
    kubernetes_apt_mirror: Option<String>,
    /// A mirror that containerd tries before any registry
    #[arg(long, help_heading = "Downloads", value_name = "URL", value_parser = Unquoted(values::url))]
    registry_mirror: Option<String>,
    /// A proxy for the guests' downloads
    #[arg(long, help_heading = "Downloads", value_name = "URL", value_parser = Unquoted(values::url))]
    http_proxy: Option<String>,
    /// Hosts, domains and ranges that guests reach without that proxy
    #[arg(long, help_heading = "Downloads", value_name = "NAME,...", value_delimiter = ',', value_parser = trimmed::<String>)]
    no_proxy: Vec<String>,
    /// Certificates in PEM for the guests to trust
    #[arg(long, help_heading = "Downloads", value_name = "FILE", value_parser = certificates)]
    extra_ca: Option<String>,
}

impl DownloadFlags {
    /// `old`, with what the flags name in its place.
    pub fn over(&self, old: Downloads) -> Downloads {
        Downloads {
            apt_mirror: self.apt_mirror.clone().or(old.apt_mirror),
            kubernetes_apt_mirror: self.kubernetes_apt_mirror.clone().or(old.kubernetes_apt_mirror),
            registry_mirror: self.registry_mirror.clone().or(old.registry_mirror),
            http_proxy: self.http_proxy.clone().or(old.http_proxy),
            no_proxy: if self.no_proxy.is_empty() { old.no_proxy } else { self.no_proxy.clone() },
            extra_ca: self.extra_ca.clone().or(old.extra_ca),
        }
    }
}

fn certificates(path: &str) -> Result<String, String> {
    let text = fs::read_to_string(path.trim()).map_err(|error| error.to_string())?;
    let is_public = text.contains("-----BEGIN CERTIFICATE-----") && !text.contains("PRIVATE KEY");
    is_public
        .then(|| text.replace('\r', ""))
        .ok_or("must be a file of certificates in PEM, with no private key".into())
}
