//! Makes sure that a run leaves nothing behind.
//!
//! Processes, mounts and links end with the namespaces of `hack/isolate`, and those end with their caller. Only
//! cgroups and disks outlast their users, so a janitor process waits for the caller's end and removes them.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::{env, io};

use anyhow::{Context, Result, bail};

use super::cgroup::Cgroup;
use super::{DISKS, GUEST_ROOT_ID, requirements};
use crate::repository;

/// Whoever holds this owns the lab's cgroup and disks.
const LOCK: &str = "/run/capve-lab.lock";
const CANNOT_RUN: &str = "the real-cluster lab cannot run here (see \"Requirements\" in docs/lab.md)";

/// Runs this program again with `arguments`, enclosed, and returns when all that it made is gone.
pub fn enclose(arguments: &[String]) -> Result<ExitStatus> {
    requirements::check().context(CANNOT_RUN)?;
    let lock = File::create(LOCK).with_context(|| format!("opening {LOCK}"))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            bail!("a real-cluster lab is already running: wait for it, or end a demo with `make demo-down`")
        }
        outcome => outcome?,
    }

    let program = env::current_exe()?;
    // In a process group of its own the janitor outlives Ctrl-C. It holds the lock until it is done.
    let mut janitor =
        Command::new(&program).arg("janitor").stdin(Stdio::piped()).stdout(lock).process_group(0).spawn()?;
    let cgroup = Cgroup::of_lab().context(CANNOT_RUN)?;
    // Something is left only if an earlier run was killed together with its janitor.
    clean_up(&cgroup)?;
    cgroup.create_as_parent().context(CANNOT_RUN)?;
    fs::create_dir(DISKS).with_context(|| format!("making {DISKS}"))?;
    fs::set_permissions(DISKS, Permissions::from_mode(0o710))?;
    chown(DISKS, None, Some(GUEST_ROOT_ID))?;

    let status = Command::new("setpriv")
        .args(["--pdeathsig", "KILL"])
        .arg(repository().join("hack/isolate"))
        .arg("--as-root")
        .arg(program)
        .args(arguments)
        .env("LAB_TIMEOUT", env::var("LAB_TIMEOUT").unwrap_or_else(|_| "480".into()))
        // Each poll that comes too early is an error, and none is worth a backtrace.
        .env("RUST_LIB_BACKTRACE", "0")
        .status()?;
    // Waiting closes the janitor's input, which sets it to work.
    let cleaned = janitor.wait()?;
    Ok(if cleaned.success() { status } else { cleaned })
}

/// The janitor. Its input ends when [`enclose`] is done, or has been killed.
pub(super) fn clean_up_afterwards() -> Result<()> {
    let cgroup = Cgroup::of_lab()?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    clean_up(&cgroup)?;
    if env::var_os("SUDO_UID").is_some() {
        // Root's logs would otherwise stand in the way of the user's `cargo clean`.
        Command::new("chown")
            .args(["-Rf", "--reference=.", "target/lab"])
            .current_dir(repository())
            .status()?;
    }
    Ok(())
}

fn clean_up(cgroup: &Cgroup) -> Result<()> {
    cgroup.remove()?;
    match fs::remove_dir_all(DISKS) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| format!("removing {DISKS}")),
    }
}
