//! What the machine must offer, checked before anything is made.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC, statfs};
use nix::unistd::geteuid;

use super::{DISKS, assembled};

/// What the largest scenario takes, with some room.
const MEMORY_GIB: u64 = 5;
const DISK_GIB: u64 = 10;
const PROGRAMS: [(&str, &str); 4] =
    [("dnsmasq", "dnsmasq-base"), ("ip", "iproute2"), ("nsenter", "util-linux"), ("setpriv", "util-linux")];

pub(super) fn check() -> Result<()> {
    ensure!(geteuid().is_root(), "it needs root, to give each guest its cgroups and user ids");
    for (program, package) in PROGRAMS {
        ensure!(tool(program).arg("--help").output().is_ok(), "{program} is missing: install {package}");
    }
    ensure!(assembled("root").is_dir(), "the guests' root is missing: run hack/cluster/setup");

    let trial = tool("unshare").args(["--user", "--cgroup", "--time", "--fork", "true"]).output()?;
    let refusal = String::from_utf8_lossy(&trial.stderr);
    ensure!(trial.status.success(), "it needs user, cgroup and time namespaces: {}", refusal.trim());

    let memory = fs::read_to_string("/proc/meminfo")?;
    let available = memory.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    let gib = available.unwrap_or("0").trim_end_matches("kB").trim().parse::<u64>()? >> 20;
    ensure!(gib >= MEMORY_GIB, "it needs {MEMORY_GIB} GiB of free memory, and there are {gib}");
    check_room_for_disks()
}

fn check_room_for_disks() -> Result<()> {
    let folder = Path::new(DISKS).parent().context("the disks' folder has no parent")?;
    let filesystem = statfs(folder)?;
    ensure!(
        ![OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC].contains(&filesystem.filesystem_type()),
        "it needs {} on a disk, and not in memory or on an overlay",
        folder.display()
    );
    let gib = (filesystem.blocks_available() * u64::try_from(filesystem.block_size())?) >> 30;
    ensure!(gib >= DISK_GIB, "it needs {DISK_GIB} GiB free in {}, and there are {gib}", folder.display());
    Ok(())
}

/// One of the machine's system programs, which a user's PATH may lack.
pub(super) fn tool(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    command
}
