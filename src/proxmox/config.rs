//! A VM's config, and the property strings in it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::{Params, Volid, scalar};

const BUSES: [&str; 4] = ["scsi", "virtio", "sata", "ide"];

/// The keys that are set; Proxmox leaves out defaults.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VmConfig(BTreeMap<String, String>);

impl VmConfig {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// The config as it will be after `changes`.
    pub(crate) fn with(&self, changes: &Params) -> Self {
        self.0.iter().chain(changes).collect()
    }

    pub fn flag(&self, key: &str) -> bool {
        self.get(key).is_some_and(scalar::is_on)
    }

    pub fn properties(&self, key: &str) -> Properties {
        Properties::parse(self.get(key).unwrap_or_default())
    }

    pub fn tags(&self) -> Vec<String> {
        scalar::split_list(self.get("tags").unwrap_or_default())
    }

    pub fn memory_bytes(&self) -> u64 {
        self.properties("memory").main("current").and_then(|mib| mib.parse::<u64>().ok()).unwrap_or(512) << 20
    }

    /// `cores` or `sockets`.
    pub fn count(&self, key: &str) -> u32 {
        self.get(key).and_then(|count| count.parse().ok()).unwrap_or(1)
    }

    /// The keys `<prefix><n>`, by `n`.
    pub fn indexed(&self, prefix: &str) -> BTreeMap<u32, Properties> {
        let index = |key: &str| key.strip_prefix(prefix)?.parse().ok();
        self.0.iter().filter_map(|(key, value)| Some((index(key)?, Properties::parse(value)))).collect()
    }

    /// Every drive, EFI and TPM state included.
    pub fn drives(&self) -> Vec<Drive> {
        let on = |bus| {
            self.indexed(bus)
                .into_iter()
                .map(move |(n, properties)| Drive { key: format!("{bus}{n}"), properties })
        };
        BUSES.into_iter().chain(["efidisk", "tpmstate"]).flat_map(on).collect()
    }

    /// The storages that the VM's disks are on.
    pub(crate) fn disk_storages(&self) -> BTreeSet<String> {
        let disks = self.drives().into_iter().filter(|drive| !drive.is_cdrom());
        disks.filter_map(|disk| Some(disk.volume()?.storage().to_owned())).collect()
    }

    /// Whether the guest's memory is saved to disk. Such a VM is off and locked, and can be started or destroyed.
    pub(crate) fn is_hibernated(&self) -> bool {
        self.get("lock") == Some("suspended")
    }

    pub fn has_agent(&self) -> bool {
        let mut parts = self.get("agent").unwrap_or_default().split(',');
        parts.any(|part| matches!(part.trim_start_matches("enabled="), "1" | "on" | "yes" | "true"))
    }

    /// The first disk in the boot order, else the first disk.
    pub fn root_disk(&self) -> Option<Drive> {
        let boot = self.properties("boot");
        let order: Vec<_> =
            boot.get("order").or(self.get("bootdisk")).unwrap_or_default().split(';').collect();
        let disks = self.drives().into_iter().filter(|drive| !drive.is_cdrom() && drive.is_on_bus());
        disks.min_by_key(|disk| order.iter().position(|key| *key == disk.key).unwrap_or(usize::MAX))
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for VmConfig {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        Self(entries.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

impl<'de> Deserialize<'de> for VmConfig {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let values = BTreeMap::<String, Value>::deserialize(input)?;
        Ok(values.into_iter().filter_map(|(key, value)| Some((key, scalar::to_text(value)?))).collect())
    }
}

/// A string such as `local:vm-1-disk-0,size=8G`. Proxmox replaces one whole, so edit what was read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Properties {
    /// The value that has no key.
    bare: Option<String>,
    pairs: Vec<(String, String)>,
}

impl Properties {
    pub fn parse(text: &str) -> Self {
        let mut properties = Self::default();
        for item in text.split(',').filter(|item| !item.is_empty()) {
            match item.split_once('=') {
                Some((key, value)) => properties.pairs.push((key.into(), value.into())),
                None => properties.bare = Some(item.into()),
            }
        }
        properties
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.pairs().find(|(name, _)| *name == key).map(|(_, value)| value)
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.pairs.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// The value of the string's default key, which may be written with or without that key.
    pub fn main(&self, default_key: &str) -> Option<&str> {
        self.bare.as_deref().or_else(|| self.get(default_key))
    }

    pub fn with_main(self, default_key: &str, value: impl fmt::Display) -> Self {
        Self { bare: Some(value.to_string()), ..self.without(default_key) }
    }

    pub fn with(self, key: &str, value: impl fmt::Display) -> Self {
        let mut properties = self.without(key);
        properties.pairs.push((key.into(), value.to_string()));
        properties
    }

    pub fn with_if(self, key: &str, value: Option<impl fmt::Display>) -> Self {
        value.into_iter().fold(self, |properties, value| properties.with(key, value))
    }

    pub fn without(mut self, key: &str) -> Self {
        self.pairs.retain(|(name, _)| name != key);
        self
    }

    /// A NIC's model and MAC address, which Proxmox prints as `virtio=BC:24:11:00:00:01`.
    pub fn model_and_mac(&self) -> Option<(&str, &str)> {
        let (key, mac) =
            self.pairs().find(|(_, value)| value.len() == 17 && value.split(':').count() == 6)?;
        Some((if key == "macaddr" { self.main("model")? } else { key }, mac))
    }
}

impl fmt::Display for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self.pairs().map(|(key, value)| format!("{key}={value}"));
        f.write_str(&self.bare.iter().cloned().chain(pairs).collect::<Vec<_>>().join(","))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Drive {
    /// Such as `scsi0`.
    pub key: String,
    pub properties: Properties,
}

impl Drive {
    /// `None` for an empty CD drive or a host device.
    pub fn volume(&self) -> Option<Volid> {
        self.properties
            .main("file")
            .filter(|file| file.contains(':') && !file.starts_with('/'))
            .map(Volid::from)
    }

    pub fn is_cdrom(&self) -> bool {
        self.properties.get("media") == Some("cdrom") || self.is_cloud_init()
    }

    /// Whether this is Proxmox's own cloud-init drive, whose label is the same as our seed's.
    pub fn is_cloud_init(&self) -> bool {
        self.volume().is_some_and(|volume| {
            volume.file_name().split('.').next().is_some_and(|stem| stem.ends_with("cloudinit"))
        })
    }

    /// Whether the guest sees it as a drive, unlike the EFI and TPM state.
    pub(crate) fn is_on_bus(&self) -> bool {
        BUSES.iter().any(|bus| self.key.starts_with(bus))
    }

    pub fn size_bytes(&self) -> u64 {
        let size = self.properties.get("size").unwrap_or_default();
        let power = "KMGT".chars().position(|unit| size.ends_with(unit)).map_or(0, |index| index as i32 + 1);
        (size.trim_end_matches(char::is_alphabetic).parse().unwrap_or(0.0) * 1024_f64.powi(power)) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scalars_may_have_any_json_type() {
        let config: VmConfig =
            serde_json::from_str(r#"{"memory":"current=2048","cores":"4","template":true}"#).unwrap();
        assert_eq!(
            (config.memory_bytes(), config.count("cores"), config.flag("template")),
            (2 << 30, 4, true)
        );
    }

    #[test]
    fn the_root_disk_follows_the_boot_order_past_cds_and_nics() {
        let config = VmConfig::from_iter([
            ("boot", "order=ide2;net0;virtio0"),
            ("ide2", "local:9000/vm-9000-cloudinit.qcow2,media=cdrom"),
            ("efidisk0", "local:base-9000-disk-0,size=4M"),
            ("scsi0", "local:base-9000-disk-1,size=100G"),
            ("scsihw", "virtio-scsi-pci"),
            ("virtio0", "local:base-9000-disk-2,size=3584M"),
        ]);
        let root = config.root_disk().unwrap();
        assert_eq!((root.key.as_str(), root.size_bytes()), ("virtio0", 3584 << 20));
        let cloud_init: Vec<_> =
            config.drives().into_iter().filter(Drive::is_cloud_init).map(|drive| drive.key).collect();
        assert_eq!(cloud_init, ["ide2"]);
    }
}
