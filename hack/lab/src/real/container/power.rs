//! The lab's side of one boot, from power-on to power-off.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use pve_sim::Boot;

use super::Quirk;
use super::disk::{AGENT, CHANGES, Disk};
use crate::agent::Agent;
use crate::real::cgroup::Cgroup;
use crate::real::{GUEST_ROOT_ID, network};
use crate::sandbox::log_file;

pub(super) struct Running {
    /// The guest's process 1, by the number that the lab sees.
    pub init: u32,
    pub agent: Arc<Agent>,
    pub since: Instant,
    monitor: Child,
    cgroup: Cgroup,
    log: PathBuf,
}

impl Running {
    pub fn power_on(boot: &Boot, disk: &Disk, parent: &Cgroup) -> Result<Self> {
        let since = Instant::now();
        let name = format!("guest-{}-{}-boot-{}", boot.name, boot.vmid, boot.number);
        let (cgroup, log) = (parent.child(&name), log_file(&name)?);
        disk.prepare_boot(boot.seed.as_ref())?;
        cgroup.create()?;
        cgroup.hand_to(GUEST_ROOT_ID)?;

        let mut monitor = Command::new("/proc/self/exe")
            .arg("guest-monitor")
            .arg(disk.path())
            .arg(serde_json::to_string(&cgroup)?)
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&log)?)
            .spawn()?;
        let mut lines = BufReader::new(monitor.stdout.take().context("the monitor has no output")?).lines();
        let mut next_line = || lines.next().with_context(|| fs::read_to_string(&log).unwrap_or_default());

        // The monitor speaks once it has made the namespaces, and goes on when its input ends.
        next_line()??;
        for map in ["uid_map", "gid_map"] {
            fs::write(format!("/proc/{}/{map}", monitor.id()), format!("0 {GUEST_ROOT_ID} 65536"))?;
        }
        for (index, mac) in boot.macs.iter().enumerate() {
            network::plug_in(monitor.id(), index, mac)?;
        }
        if let Some(Quirk::BusyNic { address }) = disk.quirk {
            network::ip_in(monitor.id(), "link set eth0 name ens18")?;
            network::ip_in(monitor.id(), "link set ens18 up")?;
            network::ip_in(monitor.id(), &format!("address add {address} dev ens18"))?;
        }
        drop(monitor.stdin.take());
        let init = next_line()??.parse()?;

        let agent = Arc::new(Agent::at(&disk.path().join(AGENT).join("qga.sock")));
        Ok(Self { init, agent, since, monitor, cgroup, log })
    }

    /// Pulls the plug, and keeps cloud-init's output among the lab's logs.
    pub fn power_off(mut self, disk: &Disk) -> Result<()> {
        self.cgroup.remove()?;
        self.monitor.wait()?;
        let output = disk.path().join(CHANGES).join("var/log/cloud-init-output.log");
        if output.is_file() {
            fs::copy(output, self.log.with_extension("cloud-init.log"))?;
        }
        Ok(())
    }
}
