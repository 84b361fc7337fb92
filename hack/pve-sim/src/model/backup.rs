//! Backup jobs, and what a backup does to its VM. No job ever runs by itself.

use tokio::time::Instant;

use super::{State, Vm};
use crate::error::ApiResult;
use crate::{Actor, Settings};

/// QEMU's run state when it has been started for a backup, and runs no guest.
pub(crate) const PRELAUNCH: &str = "prelaunch";

fn listed_vmids(job: &Settings, key: &str) -> impl Iterator<Item = u32> {
    job.get(key).unwrap_or_default().split([',', ';', ' ']).filter_map(|vmid| vmid.parse().ok())
}

impl Vm {
    pub fn is_selected_by(&self, job: &Settings) -> bool {
        let lists = |key| listed_vmids(job, key).any(|vmid| vmid == self.vmid);
        let is_selected = match job.get("pool") {
            Some(pool) => self.pool.as_deref() == Some(pool),
            None if job.get("all") == Some("1") => !lists("exclude"),
            None => lists("vmid"),
        };
        is_selected && job.get("node").is_none_or(|host| host == self.host)
    }
}

impl State {
    /// Takes a VMID out of every job's lists. A job that had no other VM goes.
    pub fn purge_from_backup_jobs(&mut self, vmid: u32) {
        self.backup_jobs.retain(|_, job| {
            let had_list = job.get("vmid").is_some();
            for key in ["vmid", "exclude"] {
                let rest = Vec::from_iter(
                    listed_vmids(job, key).filter(|other| *other != vmid).map(|id| id.to_string()),
                );
                job.0.remove(key);
                if !rest.is_empty() {
                    job.set(key, &rest.join(","));
                }
            }
            !had_list || job.get("vmid").is_some()
        });
    }

    pub fn begin_backup(&mut self, vmid: u32) -> ApiResult<()> {
        self.vm(vmid)?.check_unlocked()?;
        self.edit(vmid, &Actor::Operator, |vm| {
            vm.config.insert("lock".into(), "backup".into());
            if !vm.is_running() && !vm.container {
                (vm.running_since, vm.halted) = (Some(Instant::now()), Some(PRELAUNCH.into()));
            }
        })
    }

    pub fn end_backup(&mut self, vmid: u32) -> ApiResult<()> {
        self.edit(vmid, &Actor::Operator, |vm| {
            vm.config.retain(|key, value| key != "lock" || value != "backup");
            if vm.run_state() == PRELAUNCH {
                (vm.running_since, vm.halted) = (None, None);
            }
        })
    }
}
