//! Which hosts reach each other, which have quorum, and what one without it still sees.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::{HostState, State, Vm};
use crate::Actor;
use crate::error::{ApiResult, fail};

/// A host that runs, and reaches no other.
pub(crate) struct CutOff {
    since: Instant,
    /// The other hosts' VMs, as they were at that time.
    vms: BTreeMap<u32, Vm>,
}

impl HostState {
    fn lost_since(&self) -> Option<Instant> {
        self.off_since.into_iter().chain(self.cut_off.as_ref().map(|cut| cut.since)).min()
    }

    /// For how long the rest of the cluster has not heard of it.
    pub fn lost_for(&self) -> Option<Duration> {
        self.lost_since().map(|since| since.elapsed())
    }
}

impl State {
    pub fn cut_off(&mut self, host: &str) -> ApiResult<()> {
        let vms = self.vms().filter(|vm| vm.host != host).map(|vm| (vm.vmid, vm.clone())).collect();
        self.host_mut(host)?.cut_off.get_or_insert(CutOff { since: Instant::now(), vms });
        Ok(())
    }

    /// Notes that a VM's QEMU runs on where it is, while the rest of the cluster takes the VM away.
    pub fn leave_stray(&mut self, vmid: u32) -> ApiResult<()> {
        let vm = Vm { ha: None, ..self.vm(vmid)?.clone() };
        let host = self.host_mut(&vm.host)?;
        host.strays.extend(vm.is_running().then_some(vmid));
        if let Some(cut) = &mut host.cut_off {
            cut.vms.insert(vmid, vm);
        }
        Ok(())
    }

    /// A VM that was taken from a cut-off host, as that host still sees it.
    pub fn stray(&self, host: &str, vmid: u32) -> Option<&Vm> {
        self.hosts.get(host)?.cut_off.as_ref()?.vms.get(&vmid).filter(|vm| vm.host == host)
    }

    /// Ends every task and every QEMU process of a host.
    pub fn kill_all_on(&mut self, host: &str) -> ApiResult<()> {
        let now = self.unix_time();
        let killed = self.host_mut(host)?;
        killed.strays.clear();
        let seen = killed.cut_off.iter_mut().flat_map(|cut| cut.vms.values_mut());
        seen.filter(|vm| vm.host == host).for_each(|vm| vm.running_since = None);
        self.tasks.kill_all_on(host, now);
        self.vmids_on(host).into_iter().try_for_each(|vmid| self.power_off(vmid, &Actor::Operator))
    }

    /// For how long `viewer` has not heard of `host`.
    pub fn silence(&self, viewer: &str, host: &str) -> Option<Duration> {
        let ends = [viewer, host].into_iter().filter(|_| viewer != host);
        ends.filter_map(|name| self.hosts.get(name)?.lost_for()).max()
    }

    pub fn reaches(&self, viewer: &str, host: &str) -> bool {
        self.silence(viewer, host).is_none()
    }

    /// What ssh says if root cannot log in from one host to another.
    pub fn ssh_refusal(&self, from: &str, to: &str) -> Option<String> {
        let address = &self.hosts.get(to)?.address;
        if !self.reaches(from, to) {
            return Some(format!("ssh: connect to host {address} port 22: No route to host"));
        }
        (!self.ssh_works).then(|| format!("root@{address}: Permission denied (publickey,password)."))
    }

    /// Quorum is more than half of the votes: one for each host, and one for a QDevice.
    pub fn has_quorum(&self, host: &str) -> bool {
        let is_joined = self.hosts.get(host).is_some_and(|host| host.lost_since().is_none());
        let votes = self.hosts.keys().filter(|other| self.reaches(host, other)).count()
            + usize::from(self.qdevice && is_joined);
        let expected = self.expected_votes.unwrap_or(self.hosts.len() + usize::from(self.qdevice));
        !self.quorum_withheld && 2 * votes > expected
    }

    /// The check that a few calls make before they do anything.
    pub fn check_quorum(&self, host: &str) -> ApiResult<()> {
        if !self.has_quorum(host) {
            fail!("cluster not ready - no quorum?");
        }
        Ok(())
    }

    /// The other calls find out when they write the config, since `/etc/pve` is then read-only.
    pub fn check_writable(&self, host: &str, vmid: u32) -> ApiResult<()> {
        if !self.has_quorum(host) {
            let file = format!(
                "/etc/pve/nodes/{host}/qemu-server/{vmid}.conf.tmp.{}",
                1000 + self.tasks.all().len()
            );
            fail!("unable to open file '{file}' - Permission denied");
        }
        Ok(())
    }

    /// In the order of their ids.
    pub fn vms_seen_from(&self, host: &str) -> Vec<&Vm> {
        let Some(cut) = self.hosts.get(host).and_then(|host| host.cut_off.as_ref()) else {
            return self.vms().collect();
        };
        let mut vms: Vec<_> = cut.vms.values().chain(self.vms().filter(|vm| vm.host == host)).collect();
        vms.sort_by_key(|vm| vm.vmid);
        vms
    }
}
