//! Who the guest is: the `meta-data` file.

use uuid::Uuid;

use super::{Error, require, yaml::quote};

/// The keys of `meta-data`. Each is always there, empty when unknown, so that no template breaks on it.
/// cloud-init's jinja also offers each with underscores for hyphens: `ds.meta_data.instance_id`.
pub const META_DATA_KEYS: &[&str] = &[
    "instance-id",
    "local-hostname",
    "hostname",
    "provider-id",
    "kubernetes-version",
    "region",
    "zone",
    "failure-domain",
    // The host again, under the name that manifests for the IONOS provider use.
    "proxmox_node",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    /// The SMBIOS UUID too.
    pub instance_id: Uuid,
    pub hostname: String,
    pub provider_id: String,
    pub kubernetes_version: Option<String>,
    pub region: Option<String>,
    /// The host, as the CSI plugin needs.
    pub zone: String,
    pub failure_domain: Option<String>,
}

impl Identity {
    /// These two also go, unquoted, into files that are not YAML.
    pub(super) fn validate(&self) -> Result<(), Error> {
        let only =
            |text: &str, marks: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c));
        require(
            (1..=253).contains(&self.hostname.len()) && only(&self.hostname, "-."),
            "hostname",
            &self.hostname,
            "name the machine with 1 to 253 letters, digits, hyphens and dots",
        )?;
        require(
            only(&self.provider_id, ":/-._"),
            "providerID",
            &self.provider_id,
            "write it as proxmox://<uuid>",
        )
    }

    pub(super) fn meta_data(&self) -> String {
        let instance_id = self.instance_id.to_string();
        let values: [&str; META_DATA_KEYS.len()] = [
            &instance_id,
            &self.hostname,
            &self.hostname,
            &self.provider_id,
            self.kubernetes_version.as_deref().unwrap_or_default(),
            self.region.as_deref().unwrap_or_default(),
            &self.zone,
            self.failure_domain.as_deref().unwrap_or_default(),
            &self.zone,
        ];
        META_DATA_KEYS.iter().zip(values).map(|(key, value)| format!("{key}: {}\n", quote(value))).collect()
    }
}
