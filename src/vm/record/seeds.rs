//! The part of the record that lists the machine's seed ISOs, and the names that they are stored under.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::is_default;
use crate::proxmox::{Host, VmConfig, Vmid, Volid};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Seeds {
    /// The seed that the VM should have attached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub current: Option<SeedVolume>,
    /// Every other seed that may exist, from before its upload until after its deletion.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub litter: Vec<SeedVolume>,
    /// Each upload gets a new name, so that a late one cannot overwrite a seed in use.
    pub uploads: u32,
    /// The bootstrap data is for Ignition. The seed without secrets depends on that, and is made when the data
    /// may be gone.
    #[serde(skip_serializing_if = "is_default")]
    pub ignition: bool,
    /// The seed without secrets as a disk image, from its upload until it has been imported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<SeedVolume>,
    /// Why the seed cannot leave local storage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stays: Option<String>,
}

impl Seeds {
    /// Makes `seed` the current one, and lists the one before it for deletion.
    pub fn replace(&mut self, seed: Option<SeedVolume>) {
        self.litter.retain(|old| Some(old) != seed.as_ref());
        self.litter.extend(std::mem::replace(&mut self.current, seed));
    }

    /// A seed that may still be on storage and holds the bootstrap data.
    pub(crate) fn with_secrets(&self) -> Option<&SeedVolume> {
        self.current.iter().chain(&self.litter).find(|seed| seed.has_secrets())
    }

    /// Lists the disk image for deletion.
    pub(crate) fn drop_image(&mut self) {
        self.litter.extend(self.image.take());
    }

    /// Takes note of an upload that has ended well.
    pub(crate) fn uploaded(&mut self, seed: SeedVolume) {
        if seed.is_image() {
            self.litter.retain(|other| *other != seed);
            self.image = Some(seed);
        } else {
            self.replace(Some(seed));
        }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &SeedVolume> {
        self.current.iter().chain(&self.image).chain(&self.litter)
    }

    pub fn knows(&self, volume: &Volid) -> bool {
        self.all().any(|seed| seed.volume == *volume)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SeedVolume {
    pub host: Host,
    pub volume: Volid,
}

impl SeedVolume {
    const CLEAN: &str = "-clean.iso";
    const IMAGE: &str = "-clean.raw";

    /// The name of the seed without secrets as a disk image. It holds the same bytes as the ISO.
    pub(crate) fn image_name(uuid: Uuid, vmid: Vmid, upload: u32) -> String {
        format!("capve-{uuid}-{vmid}-{upload}{}", Self::IMAGE)
    }

    pub(crate) fn is_image(&self) -> bool {
        self.volume.as_str().ends_with(Self::IMAGE)
    }

    pub fn file_name(uuid: Uuid, vmid: Vmid, upload: u32, secrets: bool) -> String {
        format!("capve-{uuid}-{vmid}-{upload}{}", if secrets { ".iso" } else { Self::CLEAN })
    }

    /// The machine that `volume` is a seed of, if it is one.
    pub fn owner_of(volume: &Volid) -> Option<Uuid> {
        volume.file_name().strip_prefix("capve-")?.get(..uuid::fmt::Hyphenated::LENGTH)?.parse().ok()
    }

    /// The VMID in the seed's name.
    pub(crate) fn made_for(&self) -> Option<Vmid> {
        let rest = self.volume.file_name().strip_prefix("capve-")?.get(uuid::fmt::Hyphenated::LENGTH..)?;
        rest.split('-').nth(1)?.parse().ok().map(Vmid)
    }

    pub fn has_secrets(&self) -> bool {
        !self.volume.as_str().ends_with(Self::CLEAN) && !self.is_image()
    }
}

/// The drive that holds a seed of the machine `uuid`, and that seed.
pub fn attached_seed(config: &VmConfig, uuid: Uuid) -> Option<(String, Volid)> {
    let volumes = config.drives().into_iter().filter_map(|drive| Some((drive.key.clone(), drive.volume()?)));
    volumes.into_iter().find(|(_, volume)| SeedVolume::owner_of(volume) == Some(uuid))
}
