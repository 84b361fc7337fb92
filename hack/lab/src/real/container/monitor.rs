//! The process that makes a guest's namespaces. It starts as the machine's root, and stays outside the guest's
//! PID namespace.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs, io};

use anyhow::{Context, Result, bail};
use nix::libc::CLONE_NEWTIME;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use super::disk::{CHANGES, ROOT, WORK};
use crate::real::assembled;
use crate::real::cgroup::Cgroup;

pub(in crate::real) fn monitor(disk: &Path, cgroup: &Cgroup) -> Result<()> {
    cgroup.join()?;
    mount_root(disk)?;

    let namespaces = CloneFlags::CLONE_NEWUSER
        | CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWPID
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWUTS
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWCGROUP
        | CloneFlags::from_bits_retain(CLONE_NEWTIME);
    unshare(namespaces).context("making the guest's namespaces")?;
    // Only a process outside can map the ids and plug in the NICs.
    println!("ready");
    io::copy(&mut io::stdin(), &mut io::sink())?;
    reset_uptime()?;

    let mut init = Command::new("/proc/self/exe")
        .arg("guest-init")
        .arg(disk)
        .arg(serde_json::to_string(&cgroup.hierarchies())?)
        .uid(0)
        .gid(0)
        .stdin(Stdio::null())
        .stdout(io::stderr())
        .spawn()
        .context("starting the guest's first process")?;
    println!("{}", init.id());
    bail!("the guest's first process ended with {}", init.wait()?)
}

/// Root does this, since the guest's ids may have no way into the repository's folder.
fn mount_root(disk: &Path) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    // A colon or a comma in the repository's path would break the options, so the lower folder is `.`.
    env::set_current_dir(assembled("root"))?;
    // No disk outlasts the run, so `volatile` spares the guest every sync.
    let options = format!("volatile,lowerdir=.,upperdir={0}/{CHANGES},workdir={0}/{WORK}", disk.display());
    mount(Some("overlay"), &disk.join(ROOT), Some("overlay"), MsFlags::empty(), Some(options.as_str()))
        .context("mounting the guest's root")?;
    Ok(env::set_current_dir("/")?)
}

/// capve judges a guest by its uptime, too.
fn reset_uptime() -> Result<()> {
    let uptime = fs::read_to_string("/proc/uptime")?;
    let (seconds, _) = uptime.split_once('.').context("/proc/uptime holds no number")?;
    fs::write("/proc/self/timens_offsets", format!("boottime -{seconds} 0")).context("setting the uptime")
}
