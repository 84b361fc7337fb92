//! What the machine must offer, checked before anything is made.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use nix::unistd::geteuid;

use super::assembled;

/// Guests' disks are in memory, and three control-plane machines take about this much.
const MEMORY_GIB: u64 = 10;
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
    Ok(())
}

/// One of the machine's system programs, which a user's PATH may lack.
pub(super) fn tool(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    command
}
