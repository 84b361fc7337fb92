//! The folder that stands for a guest's disk and CD.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use anyhow::{Result, ensure};
use pve_sim::Seed;
use tempfile::TempDir;

use super::Quirk;
use crate::real::requirements::tool;
use crate::real::{DISKS, GUEST_ROOT_ID};

/// What the guest has changed in the shared root, the overlay's own folder, and where the two are mounted.
pub(super) const CHANGES: &str = "changes";
pub(super) const WORK: &str = "work";
pub(super) const ROOT: &str = "root";
/// The folder with the agent's socket.
pub(super) const AGENT: &str = "agent";
const SEED: &str = "seed";

/// Folders that appear in the guest, and where. containerd's and the kubelet's hold overlays, which do not nest.
pub(super) const FOLDERS: [(&str, &str); 4] = [
    (AGENT, "run/lab-agent"),
    (SEED, "var/lib/cloud/seed/nocloud"),
    ("containerd", "var/lib/containerd"),
    ("kubelet", "var/lib/kubelet"),
];

/// Files that hide the machine's own, since capve and the kubelet tell one boot from the next by them.
pub(super) const KERNEL_FILES: [(&str, &str); 2] =
    [("boot_id", "proc/sys/kernel/random/boot_id"), ("cmdline", "proc/cmdline")];

pub(super) struct Disk {
    folder: TempDir,
    pub quirk: Option<Quirk>,
}

impl Disk {
    pub fn new(quirk: Option<Quirk>) -> Result<Self> {
        let disk = Self { folder: TempDir::new_in(DISKS)?, quirk };
        for folder in ["", CHANGES, WORK, ROOT].into_iter().chain(FOLDERS.map(|(folder, _)| folder)) {
            disk.create_folder(Path::new(folder))?;
        }
        if let Some(Quirk::File { path, content }) = quirk {
            disk.write(&Path::new(CHANGES).join(path.trim_start_matches('/')), content.as_bytes())?;
        }
        Ok(disk)
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Takes over all that lasts of `source`, whose guest must be off.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        let folders = [CHANGES, "containerd", "kubelet"].map(|folder| source.path().join(folder));
        ensure!(tool("cp").arg("--archive").args(folders).arg(self.path()).status()?.success(), "cp failed");
        Ok(())
    }

    /// Writes what differs from boot to boot.
    pub fn prepare_boot(&self, seed: Option<&Seed>) -> Result<()> {
        // A volatile overlay leaves a mark here that refuses the next mount, in case the machine has crashed since.
        fs::remove_dir_all(self.path().join(WORK))?;
        self.create_folder(Path::new(WORK))?;
        self.write(Path::new("boot_id"), &fs::read("/proc/sys/kernel/random/uuid")?)?;
        self.write(Path::new("cmdline"), b"root=/dev/vda rw\n")?;
        self.insert(seed)
    }

    /// Swaps the CD. A container cannot mount one, so cloud-init finds its files in the seed folder.
    pub fn insert(&self, seed: Option<&Seed>) -> Result<()> {
        for file in fs::read_dir(self.path().join(SEED))? {
            fs::remove_file(file?.path())?;
        }
        let mut files = seed.into_iter().flat_map(|seed| &seed.files);
        files.try_for_each(|(name, content)| self.write(&Path::new(SEED).join(name), content))
    }

    fn write(&self, file: &Path, content: &[u8]) -> Result<()> {
        file.ancestors().skip(1).try_for_each(|folder| self.create_folder(folder))?;
        fs::write(self.path().join(file), content)?;
        self.give_to_guest(file, 0o644)
    }

    fn create_folder(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(self.path().join(folder))?;
        self.give_to_guest(folder, 0o755)
    }

    fn give_to_guest(&self, path: &Path, mode: u32) -> Result<()> {
        let path = self.path().join(path);
        fs::set_permissions(&path, Permissions::from_mode(mode))?;
        Ok(chown(path, Some(GUEST_ROOT_ID), Some(GUEST_ROOT_ID))?)
    }
}
