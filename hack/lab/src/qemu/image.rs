//! What `hack/guest/build-image` made, and the machine that it runs on.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Result, ensure};

use crate::repository;

const QEMU: &str = "qemu-system-x86_64";
const MACHINE: &[&str] = &["-m", "1024", "-nodefaults", "-no-reboot", "-display", "none"];
const KERNEL_ARGUMENTS: &str =
    "root=/dev/vda rw console=ttyS0 quiet mitigations=off cryptomgr.notests fsck.mode=skip";

#[derive(Clone)]
pub struct Image {
    folder: PathBuf,
    accelerator: &'static str,
    stock: bool,
}

impl Image {
    /// Debian with cloud-init, the guest agent, kubeadm and HAProxy, in the release that `GUEST_SUITE` names.
    pub fn debian() -> Result<Self> {
        let suite = env::var("GUEST_SUITE").unwrap_or_else(|_| "trixie".into());
        let folder = repository().join(".lab/guest").join(&suite);
        ensure!(
            folder.join("disk.stamp").exists(),
            "there is no guest image: run hack/guest/build-image {suite}"
        );
        let accelerator = if kvm_runs(&folder.join("vmlinuz")) { "kvm" } else { "tcg" };
        Ok(Self { folder, accelerator, stock: false })
    }

    /// The same without the agent and HAProxy, like a stock cloud image. apt finds both in a local archive.
    pub fn stock(self) -> Self {
        Self { stock: true, ..self }
    }

    pub(super) fn disk(&self) -> PathBuf {
        self.folder.join(if self.stock { "stock.raw" } else { "disk.raw" })
    }

    /// QEMU with this image's kernel, and no device yet.
    pub(super) fn qemu(&self) -> Command {
        let mut qemu = Command::new(QEMU);
        qemu.args(MACHINE).args(["-accel", self.accelerator]).stdin(Stdio::null());
        qemu.arg("-kernel")
            .arg(self.folder.join("vmlinuz"))
            .arg("-initrd")
            .arg(self.folder.join("initrd.img"));
        qemu.args(["-append", KERNEL_ARGUMENTS]);
        qemu
    }
}

/// In some virtual machines /dev/kvm opens and yet runs no kernel. Where it does, a kernel without a root file
/// system panics at once, which ends QEMU.
fn kvm_runs(kernel: &Path) -> bool {
    static RUNS: OnceLock<bool> = OnceLock::new();
    *RUNS.get_or_init(|| {
        let mut trial = Command::new("timeout");
        trial
            .args(["5", QEMU, "-accel", "kvm", "-append", "panic=-1"])
            .args(MACHINE)
            .arg("-kernel")
            .arg(kernel);
        trial.output().is_ok_and(|output| output.status.success())
    })
}
