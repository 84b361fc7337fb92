//! What a person with root on the hosts, or a power cut, can do. It takes no time.

use bytes::Bytes;
use tokio::time::Instant;

use crate::Actor::Operator;
use crate::model::{Config, Property, State, Volume, drives};
use crate::tasks::Launch;
use crate::{Error, Sim, Timings, Token, VmSpec};

/// A VM's config and the shape of its disks.
#[derive(Clone, Debug)]
pub struct Backup(VmSpec);

impl Sim {
    /// Cuts a host's power: its tasks die, its VMs stop, and calls to it get 595.
    pub fn host_off(&self, host: &str) -> Result<(), Error> {
        self.change(|state| {
            let (vmids, now) = (state.vmids_on(host), state.unix_time());
            vmids.iter().for_each(|vmid| state.sample(*vmid));
            state.host_mut(host)?.off_since.get_or_insert(Instant::now());
            state.tasks.kill_all_on(host, now);
            vmids.into_iter().try_for_each(|vmid| state.power_off(vmid, &Operator))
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
    }

    /// Whether root can log in from each host to the others.
    pub fn set_ssh(&self, works: bool) {
        self.state().ssh_works = works;
    }

    /// Whether a storage's server answers.
    pub fn set_storage_online(&self, storage: &str, online: bool) {
        let off = &mut self.state().storages_off;
        _ = if online { off.remove(storage) } else { off.insert(storage.into()) };
    }

    /// HA's maintenance mode.
    pub fn set_maintenance(&self, host: &str, on: bool) -> Result<(), Error> {
        let mut state = self.state();
        state.host_mut(host)?.in_maintenance = on;
        state.ha.get_or_insert_default();
        drop(state);
        self.alert_ha_manager();
        Ok(())
    }

    /// Puts a running VM's QEMU in a state such as `paused`, `io-error` or, again, `running`.
    pub fn set_run_state(&self, vmid: u32, run_state: &str) -> Result<(), Error> {
        let mut state = self.state();
        if !state.vm(vmid)?.is_running() {
            return Err(Error::Invalid(format!("VM {vmid} not running")));
        }
        Ok(state
            .edit(vmid, &Operator, |vm| vm.halted = (run_state != "running").then(|| run_state.into()))?)
    }

    /// Runs a task as root that does nothing, and returns its UPID.
    pub fn add_task(&self, host: &str, kind: &'static str, vmid: u32) -> String {
        self.fork(Launch::as_root(host, kind, vmid), |_| async { Ok(()) })
    }

    /// Brings a host back, and with it those of its `onboot` VMs that can start.
    pub fn host_on(&self, host: &str) -> Result<(), Error> {
        self.change(|state| {
            if state.host_mut(host)?.off_since.take().is_none() {
                return Ok(());
            }
            for vmid in state.vmids_on(host) {
                let vm = state.vm(vmid)?;
                if vm.flag("onboot") && state.check_start(vm).is_ok() {
                    state.power_on(vmid, &Operator)?;
                }
            }
            Ok(())
        })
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

    pub fn set_timings(&self, timings: Timings) {
        self.state().timings = timings;
    }

    pub fn start_vm(&self, vmid: u32) -> Result<(), Error> {
        self.change(|state| {
            state.check_start(state.vm(vmid)?)?;
            Ok(state.power_on(vmid, &Operator)?)
        })
    }

    pub fn stop_vm(&self, vmid: u32) -> Result<(), Error> {
        Ok(self.change(|state| state.power_off(vmid, &Operator))?)
    }

    /// A cold boot.
    pub fn reboot_vm(&self, vmid: u32) -> Result<(), Error> {
        self.stop_vm(vmid)?;
        self.start_vm(vmid)
    }

    /// A live migration with local disks. An ISO on local storage stays behind.
    pub fn migrate_vm(&self, vmid: u32, host: &str) -> Result<(), Error> {
        self.change(|state| {
            if !state.host(host)?.is_on() {
                return Err(Error::Invalid(format!("cannot migrate VM {vmid}: host '{host}' is off")));
            }
            state.vm(vmid)?.check_unlocked()?;
            let from = state.vm(vmid)?.host.clone();
            state.move_local_volumes(vmid, &from, host)?;
            Ok(state.edit(vmid, &Operator, |vm| vm.host = host.into())?)
        })
    }

    pub fn rename_vm(&self, vmid: u32, name: &str) -> Result<(), Error> {
        self.set_config(vmid, "name", name)
    }

    pub fn lock_vm(&self, vmid: u32, lock: &str) -> Result<(), Error> {
        self.set_config(vmid, "lock", lock)
    }

    pub fn unlock_vm(&self, vmid: u32) -> Result<(), Error> {
        self.unset_config(vmid, "lock")
    }

    pub fn protect_vm(&self, vmid: u32, protect: bool) -> Result<(), Error> {
        self.set_config(vmid, "protection", if protect { "1" } else { "0" })
    }

    pub fn set_ha(&self, vmid: u32, managed: bool) -> Result<(), Error> {
        self.set_ha_state(vmid, managed.then_some("started"))
    }

    /// Makes a VM an HA resource that the manager takes to be in this state already.
    pub fn set_ha_state(&self, vmid: u32, wanted: Option<&str>) -> Result<(), Error> {
        Ok(self.state().edit(vmid, &Operator, |vm| {
            vm.ha = wanted.map(Into::into);
            vm.ha_service.state =
                wanted.map(|wanted| if wanted == "started" { "started" } else { "stopped" });
            vm.ha_service.was_active = true;
        })?)
    }

    /// Stops and destroys a VM with its disks, locked or not. ISOs stay.
    pub fn remove_vm(&self, vmid: u32) -> Result<(), Error> {
        self.change(|state| {
            state.power_off(vmid, &Operator)?;
            Ok(state.destroy(vmid, &Operator, true)?)
        })
    }

    pub fn set_config(&self, vmid: u32, key: &str, value: &str) -> Result<(), Error> {
        Ok(self.change(|state| state.set_option(vmid, &Operator, key, value))?)
    }

    pub fn unset_config(&self, vmid: u32, key: &str) -> Result<(), Error> {
        Ok(self.change(|state| state.delete_option(vmid, &Operator, key, false))?)
    }

    pub fn add_vm(&self, spec: VmSpec) -> Result<(), Error> {
        Ok(self.change(|state| state.add(spec, &Operator))?)
    }

    /// A full clone: the same description and tags under a new name, UUID and MAC addresses.
    pub fn clone_vm(&self, vmid: u32, newid: u32) -> Result<(), Error> {
        let Backup(spec) = self.backup_vm(vmid)?;
        let config = self.state().config_for_clone(vmid, &spec.config);
        self.add_vm(VmSpec { vmid: newid, config, ..spec })
    }

    /// Restores a backup made just now: the same config, UUID included.
    pub fn restore_vm(&self, vmid: u32, newid: u32) -> Result<(), Error> {
        self.restore_backup(&self.backup_vm(vmid)?, newid)
    }

    pub fn backup_vm(&self, vmid: u32) -> Result<Backup, Error> {
        let state = self.state();
        let vm = state.vm(vmid)?;
        let config = with_disks_to_allocate(&state, &vm.host, &vm.config);
        Ok(Backup(VmSpec { host: vm.host.clone(), container: vm.container, config, ..VmSpec::default() }))
    }

    pub fn restore_backup(&self, backup: &Backup, vmid: u32) -> Result<(), Error> {
        self.add_vm(VmSpec { vmid, ..backup.0.clone() })
    }

    /// Puts a file such as `local:iso/seed.iso` on a storage.
    pub fn add_file(&self, host: &str, volid: &str, bytes: impl Into<Bytes>) -> Result<(), Error> {
        let content = volid.split_once(':').and_then(|(_, name)| name.split_once('/'));
        let (content, _) = content
            .ok_or_else(|| Error::Invalid(format!("'{volid}' is not of the form storage:content/name")))?;
        Ok(self.state().put_volume(host, volid, Volume::file(content, bytes.into()))?)
    }

    pub fn remove_volume(&self, host: &str, volid: &str) -> Result<(), Error> {
        let mut state = self.state();
        state.volume(host, volid)?;
        state.free_volume(host, volid);
        Ok(())
    }

    /// Adds a token, or replaces the one with its id.
    pub fn add_token(&self, token: Token) -> Result<(), Error> {
        self.state().add_token(token)
    }

    pub fn rotate_token(&self, id: &str, secret: &str) -> Result<(), Error> {
        self.edit_token(id, |token| token.secret = secret.into())
    }

    pub fn grant(&self, id: &str, path: &str, privilege: &str) -> Result<(), Error> {
        self.edit_token(id, |token| *token = token.clone().grant(path, &[privilege]))
    }

    /// Takes a privilege away on every path.
    pub fn revoke(&self, id: &str, privilege: &str) -> Result<(), Error> {
        self.state().check_privilege_exists(privilege)?;
        self.edit_token(id, |token| token.acl.values_mut().for_each(|held| held.retain(|p| p != privilege)))
    }

    fn edit_token(&self, id: &str, edit: impl FnOnce(&mut Token)) -> Result<(), Error> {
        let mut state = self.state();
        let mut token =
            state.tokens.get(id).cloned().ok_or_else(|| Error::Invalid(format!("no such token '{id}'")))?;
        edit(&mut token);
        state.add_token(token)
    }
}

/// The config with each disk spelt as a request for a new one like it.
fn with_disks_to_allocate(state: &State, host: &str, config: &Config) -> Config {
    let mut copy = config.clone();
    copy.retain(|key, _| !key.starts_with("unused") && key != "template" && key != "lock");
    for (key, drive) in drives(config).filter(|(_, drive)| drive.is_cloud_init() || !drive.is_cdrom()) {
        let gib = state.volume(host, &drive.head).map_or(1.0, |disk| disk.size as f64 / f64::from(1 << 30));
        let name = if drive.is_cloud_init() { "cloudinit".into() } else { gib.to_string() };
        let head = format!("{}:{name}", drive.storage().unwrap_or_default());
        copy.insert(key.into(), Property { head, ..drive }.to_string());
    }
    copy
}
