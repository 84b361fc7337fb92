//! What happens to hosts and to the network between them.

use tokio::time::Instant;

use crate::Actor::Operator;
use crate::{Error, Sim};

impl Sim {
    /// Cuts a host's power: its tasks die, its VMs stop, and calls to it get 595.
    pub fn host_off(&self, host: &str) -> Result<(), Error> {
        self.change(|state| {
            state.vmids_on(host).into_iter().for_each(|vmid| state.sample(vmid));
            state.host_mut(host)?.off_since.get_or_insert(Instant::now());
            state.kill_all_on(host)
        })?;
        self.alert_ha_manager();
        Ok(())
    }

    /// Cuts a host off from the others. It runs on, and answers from its old view of the cluster.
    pub fn cut_off(&self, host: &str) -> Result<(), Error> {
        self.state().cut_off(host)?;
        self.alert_ha_manager();
        Ok(())
    }

    /// Ends every [`Self::cut_off`].
    pub fn mend_network(&self) {
        self.state().hosts.values_mut().for_each(|host| host.cut_off = None);
        self.alert_ha_manager();
    }

    /// Whether root can log in from each host to the others.
    pub fn set_ssh(&self, works: bool) {
        self.state().ssh_works = works;
    }

    /// Brings a host back, and with it those of its `onboot` VMs that can start. HA starts its own.
    pub fn host_on(&self, host: &str) -> Result<(), Error> {
        self.change(|state| {
            if state.host_mut(host)?.off_since.take().is_none() {
                return Ok(());
            }
            for vmid in state.vmids_on(host) {
                let vm = state.vm(vmid)?;
                if vm.flag("onboot")
                    && !(state.ha.is_some() && vm.is_ha_managed())
                    && state.check_start(vm).is_ok()
                {
                    state.power_on(vmid, &Operator)?;
                }
            }
            Ok::<_, Error>(())
        })?;
        self.alert_ha_manager();
        Ok(())
    }

    pub fn set_host_memory(&self, host: &str, mib: u64) -> Result<(), Error> {
        self.state().host_mut(host)?.spec.memory_mib = mib;
        Ok(())
    }

    /// As `pvecm expected`: quorum is from now on more than half of `votes`.
    pub fn expect_votes(&self, votes: usize) {
        self.state().expected_votes = Some(votes);
    }

    /// With `false` no host has quorum, although all still see each other.
    pub fn set_quorum(&self, quorate: bool) {
        self.state().quorum_withheld = !quorate;
    }

    /// Adds or removes the QDevice, whose vote goes to the hosts that are not cut off.
    pub fn set_qdevice(&self, present: bool) {
        self.state().qdevice = present;
    }

    /// Replaces a host's bridges. The VMs that run on one that is gone run on.
    pub fn set_bridges(&self, host: &str, bridges: &[&str]) -> Result<(), Error> {
        self.state().host_mut(host)?.spec.bridges = bridges.iter().map(ToString::to_string).collect();
        Ok(())
    }
}
