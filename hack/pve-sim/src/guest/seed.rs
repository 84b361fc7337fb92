//! The NoCloud seed, read from its ISO as a guest would.

use std::collections::BTreeMap;
use std::io::Read as _;

use bytes::Bytes;
use hadris_fs::{MountOptions, OpenOptions, sync::Volume};
use hadris_iso::{IsoId, sync::IsoFs};
use hadris_storage::{BlockSize, MemDevice};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Seed {
    /// Empty for Proxmox's own cloud-init drive.
    pub iso: Bytes,
    pub label: String,
    /// Those in the root directory.
    pub files: BTreeMap<String, Bytes>,
    /// The guest has it as a disk, and not as a CD.
    pub is_disk: bool,
}

impl Seed {
    /// `None` unless this is a readable ISO 9660 image labelled `cidata`, in either case.
    pub fn read(iso: Bytes) -> Option<Self> {
        let device = MemDevice::new(iso.to_vec(), BlockSize::new(2048)?);
        let image = IsoFs::mount(device, MountOptions::new()).ok()?;
        let label =
            String::from_utf8_lossy(image.info().id(IsoId::Volume)).trim_end_matches(['\0', ' ']).to_owned();
        if !label.eq_ignore_ascii_case("cidata") {
            return None;
        }
        let volume = Volume::new(image);
        let entries = volume.read_dir("/").ok()?.flatten();
        let names: Vec<_> =
            entries.map(|entry| String::from_utf8_lossy(entry.name().as_bytes()).into_owned()).collect();
        let files = names.into_iter().filter_map(|name| {
            let mut content = Vec::new();
            volume
                .open(format!("/{name}"), OpenOptions::new().read())
                .ok()?
                .read_to_end(&mut content)
                .ok()?;
            Some((name, content.into()))
        });
        Some(Self { iso, label, files: files.collect(), is_disk: false })
    }

    pub fn text(&self, name: &str) -> Option<String> {
        Some(String::from_utf8_lossy(self.files.get(name)?).into_owned())
    }
}

/// What a guest can find its seed on.
pub(crate) enum Media {
    /// The contents of its drives, each with whether that is a disk.
    Images(Vec<(Bytes, bool)>),
    CloudInitDrive {
        name: String,
    },
}

impl Media {
    pub fn seed(&self) -> Option<Seed> {
        match self {
            Self::Images(images) => images
                .iter()
                .cloned()
                .find_map(|(image, is_disk)| Some(Seed { is_disk, ..Seed::read(image)? })),
            Self::CloudInitDrive { name } => {
                let files = [
                    ("user-data", format!("#cloud-config\nhostname: {name}\nmanage_etc_hosts: true\n")),
                    ("meta-data", format!("instance-id: proxmox-{name}\n")),
                ];
                let files = files.into_iter().map(|(name, text)| (name.into(), text.into())).collect();
                Some(Seed { label: "cidata".into(), files, ..Seed::default() })
            }
        }
    }
}
