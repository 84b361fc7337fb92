//! A guest's process 1, before it becomes systemd. It does what a kernel and an initramfs do for a VM.

use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{pivot_root, sethostname, setsid};

use super::disk::{FOLDERS, KERNEL_FILES, ROOT};
use crate::real::cgroup::{Hierarchy, MOUNT_POINT};

const DEVICES: [&str; 6] = ["full", "null", "random", "tty", "urandom", "zero"];
/// systemd 256 and later refuse cgroup v1 without these.
const ALLOW_CGROUP_V1: [&str; 2] =
    ["systemd.unified_cgroup_hierarchy=0", "SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1"];

pub(in crate::real) fn init(disk: &Path, hierarchies: &[Hierarchy]) -> Result<()> {
    // In a session of its own, the guest cannot reach the user's terminal.
    setsid()?;
    umask(Mode::from_bits_truncate(0o022));
    sethostname("localhost")?;

    // A mount that root made cannot become this namespace's root, but a bind of it can.
    let root = disk.join(ROOT);
    bind(&root, &root)?;
    env::set_current_dir(&root)?;

    mount_new("proc", "proc", "")?;
    mount_new("sysfs", "sys", "")?;
    change("sys", MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY)?;
    mount_new("tmpfs", "run", "mode=755")?;
    mount_devices()?;
    mount_cgroups(hierarchies)?;
    for (source, target) in FOLDERS {
        fs::create_dir_all(target)?;
        bind(disk.join(source), target)?;
    }
    for (source, target) in KERNEL_FILES {
        bind(disk.join(source), target)?;
    }

    pivot_root(".", ".").context("changing the root")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    env::set_current_dir("/")?;
    // The kubelet's volumes reach containers only through shared mounts.
    change("/", MsFlags::MS_REC | MsFlags::MS_SHARED)?;

    let mut systemd = Command::new("/sbin/init");
    if !hierarchies.iter().any(Hierarchy::is_unified) {
        systemd.args(ALLOW_CGROUP_V1);
    }
    Err(systemd.env_clear().env("container", "lxc").exec()).context("starting systemd")
}

fn mount_devices() -> Result<()> {
    mount_new("tmpfs", "dev", "mode=755")?;
    for device in DEVICES.map(|name| format!("dev/{name}")) {
        fs::write(&device, "")?;
        bind(format!("/{device}"), device)?;
    }
    mount_new("devpts", "dev/pts", "newinstance,ptmxmode=0666,mode=620,gid=5")?;
    Ok(symlink("pts/ptmx", "dev/ptmx")?)
}

/// The same hierarchies as the machine has, each showing only the guest's own cgroup.
fn mount_cgroups(hierarchies: &[Hierarchy]) -> Result<()> {
    if !hierarchies.iter().any(Hierarchy::is_unified) {
        mount_new("tmpfs", MOUNT_POINT.trim_start_matches('/'), "mode=755")?;
    }
    for Hierarchy { mount_point, controllers } in hierarchies {
        let target = mount_point.strip_prefix("/")?;
        match controllers {
            Some(controllers) => mount_new("cgroup", target, controllers)?,
            None => mount_new("cgroup2", target, "")?,
        }
    }
    Ok(())
}

fn mount_new(kind: &str, target: impl AsRef<Path>, options: &str) -> Result<()> {
    let target = target.as_ref();
    fs::create_dir_all(target)?;
    mount(Some(kind), target, Some(kind), MsFlags::MS_NOSUID, Some(options))
        .with_context(|| format!("mounting {kind} at {}", target.display()))
}

fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
    let (source, target) = (source.as_ref(), target.as_ref());
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
        .with_context(|| format!("binding {} at {}", source.display(), target.display()))
}

fn change(target: &str, flags: MsFlags) -> Result<()> {
    mount(None::<&str>, target, None::<&str>, flags, None::<&str>)
        .with_context(|| format!("changing the mount {target}"))
}
