//! Property strings (`local-lvm:vm-100-disk-0,size=10G`), sizes and indexed keys.

use std::collections::BTreeMap;
use std::fmt;

use super::Config;

pub(crate) const NIC_MODELS: &str = "virtio e1000 e1000-82540em e1000-82544gc e1000-82545em e1000e i82551 \
    i82557b i82559er ne2k_isa ne2k_pci pcnet rtl8139 vmxnet3";

/// Prints as Proxmox does: the value without a key, then the rest sorted.
#[derive(Clone, Debug, Default)]
pub(crate) struct Property {
    pub head: String,
    pub pairs: BTreeMap<String, String>,
}

impl Property {
    pub fn parse(text: &str) -> Self {
        let mut property = Self::default();
        for part in text.split(',').filter(|part| !part.trim().is_empty()) {
            match part.split_once('=') {
                Some((key, value)) => property.set(key, value),
                None => property.head = part.into(),
            }
        }
        property
    }

    /// With the volume as its head, however it was spelt.
    pub fn drive(text: &str) -> Self {
        let mut drive = Self::parse(text);
        if let Some(volume) = drive.pairs.remove("file").or_else(|| drive.pairs.remove("volume")) {
            drive.head = volume;
        }
        drive
    }

    /// With the model as its head and the address under `macaddr`, however they were spelt.
    pub fn nic(text: &str) -> Self {
        let mut nic = Self::parse(text);
        if let Some((model, mac)) = NIC_MODELS.split(' ').find_map(|model| nic.pairs.remove_entry(model)) {
            nic.head = model;
            nic.set("macaddr", &mac);
        } else if let Some(model) = nic.pairs.remove("model") {
            nic.head = model;
        }
        nic
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.pairs.get(key).map(String::as_str)
    }

    pub fn set(&mut self, key: &str, value: &str) {
        self.pairs.insert(key.into(), value.into());
    }

    pub fn storage(&self) -> Option<&str> {
        self.head.split_once(':').map(|(storage, _)| storage)
    }

    pub fn is_cdrom(&self) -> bool {
        self.get("media") == Some("cdrom")
    }

    pub fn is_cloud_init(&self) -> bool {
        let name = self.head.trim_end_matches(".qcow2").trim_end_matches(".raw");
        name.ends_with(":cloudinit") || name.ends_with("-cloudinit")
    }

    /// The bytes of `storage:GiB`, which asks for a new disk.
    pub fn size_to_allocate(&self) -> Option<u64> {
        let (_, gib) = self.head.split_once(':')?;
        parse_size(&format!("{gib}G"))
    }
}

impl fmt::Display for Property {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let head = Some(self.head.clone()).filter(|head| !head.is_empty());
        let pairs = self.pairs.iter().map(|(key, value)| format!("{key}={value}"));
        f.write_str(&head.into_iter().chain(pairs).collect::<Vec<_>>().join(","))
    }
}

/// `scsi` for `scsi0`.
pub(crate) fn family(key: &str) -> &str {
    key.trim_end_matches(|c: char| c.is_ascii_digit())
}

pub(crate) fn is_drive(key: &str) -> bool {
    matches!(family(key), "ide" | "sata" | "scsi" | "virtio" | "efidisk" | "tpmstate")
}

pub(crate) fn drives(config: &Config) -> impl Iterator<Item = (&str, Property)> {
    config.iter().filter(|(key, _)| is_drive(key)).map(|(key, value)| (key.as_str(), Property::drive(value)))
}

const UNITS: [(char, u32); 4] = [('T', 40), ('G', 30), ('M', 20), ('K', 10)];

pub(crate) fn parse_size(text: &str) -> Option<u64> {
    let with_unit = UNITS.iter().find_map(|(unit, shift)| Some((text.strip_suffix(*unit)?, *shift)));
    let (number, shift) = with_unit.unwrap_or((text, 0));
    let plain = number.split('.').all(|part| !part.is_empty() && part.bytes().all(|b| b.is_ascii_digit()));
    let number: f64 = number.parse().ok().filter(|_| plain)?;
    Some((number * (1_u64 << shift) as f64) as u64)
}

pub(crate) fn format_size(bytes: u64) -> String {
    match UNITS.iter().find(|(_, shift)| bytes > 0 && bytes.is_multiple_of(1 << shift)) {
        Some((unit, shift)) => format!("{}{unit}", bytes >> shift),
        None => bytes.to_string(),
    }
}
