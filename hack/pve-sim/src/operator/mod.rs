//! What a person with root on the hosts, or a power cut, can do. It takes no time, unless it starts a task.

mod ha;
mod hosts;
mod storages;

use crate::Actor::Operator;
use crate::model::{Config, Property, State, Vm, drives};
use crate::tasks::Launch;
use crate::{Error, Firewall, Sim, Timings, Token, VmFirewall, VmSpec};

/// A VM's config and the shape of its disks.
#[derive(Clone, Debug)]
pub struct Backup(VmSpec);

impl Sim {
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

    pub fn set_timings(&self, timings: Timings) {
        self.state().timings = timings;
    }

    pub fn start_vm(&self, vmid: u32) -> Result<(), Error> {
        self.change(|state| {
            state.check_start(state.vm(vmid)?)?;
            Ok(state.power_on(vmid, &Operator)?)
        })
    }

    /// As if the guest had powered itself off. So an HA manager that wants the VM started starts it again.
    pub fn stop_vm(&self, vmid: u32) -> Result<(), Error> {
        self.change(|state| state.power_off(vmid, &Operator))?;
        self.alert_ha_manager();
        Ok(())
    }

    /// A cold boot.
    pub fn reboot_vm(&self, vmid: u32) -> Result<(), Error> {
        self.change(|state| state.power_off(vmid, &Operator))?;
        self.start_vm(vmid)
    }

    /// A backup takes the VM's lock until [`Self::end_backup`]. A stopped VM gets a QEMU in `prelaunch`.
    pub fn begin_backup(&self, vmid: u32) -> Result<(), Error> {
        Ok(self.state().begin_backup(vmid)?)
    }

    pub fn end_backup(&self, vmid: u32) -> Result<(), Error> {
        Ok(self.state().end_backup(vmid)?)
    }

    /// Replaces a VM's firewall options, rules and IP sets.
    pub fn set_vm_firewall(&self, vmid: u32, firewall: VmFirewall) {
        let mut state = self.state();
        state.firewall.vms.insert(vmid, firewall);
        state.record_change(vmid, &Operator, "firewall");
    }

    /// Replaces the cluster's firewall options and security groups, and the firewall of every VM.
    pub fn set_firewall(&self, firewall: Firewall) {
        self.state().firewall = firewall;
    }

    /// Moves a VM and its local disks at once, whatever would hold it. An ISO on local storage stays behind.
    /// [`Self::start_migration`] is the way that Proxmox has.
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

    /// Keeps the VM's present config as a snapshot. Proxmox's API takes none of a template, so there this stands for
    /// an edit of the config file.
    pub fn snapshot_vm(&self, vmid: u32, name: &str) -> Result<(), Error> {
        let take = |vm: &mut Vm| _ = vm.snapshots.insert(name.into(), vm.config.clone());
        Ok(self.change(|state| state.edit(vmid, &Operator, take))?)
    }

    pub fn add_vm(&self, spec: VmSpec) -> Result<(), Error> {
        Ok(self.change(|state| state.add(spec, &Operator))?)
    }

    /// A full clone: the same description and tags under a new name, UUID and MAC addresses.
    pub fn clone_vm(&self, vmid: u32, newid: u32) -> Result<(), Error> {
        let Backup(spec) = self.backup_vm(vmid)?;
        let config = self.state().config_for_clone(vmid, &spec.config);
        self.add_vm(VmSpec { vmid: newid, config, ..spec })?;
        self.state().copy_firewall(vmid, newid);
        Ok(())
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
