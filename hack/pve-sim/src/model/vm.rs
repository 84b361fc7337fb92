//! VMs: making, changing and removing them, with every change written to the history.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::{HaService, Property, State, digest_of, drives, family};
use crate::error::{ApiError, ApiResult, fail};
use crate::guest::{Signal, Slot};
use crate::{Actor, Change, Version, VmSpec, What};

pub(crate) type Config = BTreeMap<String, String>;

pub(crate) fn smbios_uuid(config: &Config) -> Option<&str> {
    config.get("smbios1")?.split(',').find_map(|part| part.strip_prefix("uuid="))
}

#[derive(Clone)]
pub(crate) struct Vm {
    pub vmid: u32,
    pub incarnation: u64,
    pub created_by: Actor,
    /// The incarnation of the VM whose disks this one began with.
    pub cloned_from: Option<u64>,
    pub host: String,
    pub container: bool,
    pub config: Config,
    /// `None` is a pending deletion.
    pub pending: BTreeMap<String, Option<String>>,
    /// Each snapshot's config. Its disks are the VM's own.
    pub snapshots: BTreeMap<String, Config>,
    pub running_since: Option<Instant>,
    /// QEMU's run state, while it has a process and does not run the guest: `paused`, `io-error`.
    pub halted: Option<String>,
    pub boots: u32,
    pub pool: Option<String>,
    /// The state requested of the HA manager.
    pub ha: Option<String>,
    pub ha_service: HaService,
    pub guest: Arc<Slot>,
}

impl Vm {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.config.get(key).map(String::as_str)
    }

    pub fn flag(&self, key: &str) -> bool {
        self.get(key) == Some("1")
    }

    pub fn is_template(&self) -> bool {
        self.flag("template")
    }

    pub fn snapshot(&self, name: &str) -> ApiResult<&Config> {
        let Some(config) = self.snapshots.get(name) else { fail!("snapshot '{name}' does not exist") };
        Ok(config)
    }

    pub fn is_running(&self) -> bool {
        self.running_since.is_some()
    }

    pub fn run_state(&self) -> &str {
        self.halted.as_deref().unwrap_or(if self.is_running() { "running" } else { "stopped" })
    }

    pub fn is_hibernated(&self) -> bool {
        self.get("lock") == Some("suspended")
    }

    pub fn is_ha_managed(&self) -> bool {
        self.ha.as_ref().is_some_and(|wanted| wanted != "ignored")
    }

    /// A property string's main value, which may be given with its key or without.
    pub fn main_value(&self, option: &str, key: &str) -> Option<String> {
        let mut property = Property::parse(self.get(option)?);
        Some(property.pairs.remove(key).unwrap_or(property.head))
    }

    pub fn agent_enabled(&self) -> bool {
        self.main_value("agent", "enabled").is_some_and(|on| matches!(&*on, "1" | "on" | "yes" | "true"))
    }

    pub fn memory_mib(&self) -> u64 {
        self.main_value("memory", "current").and_then(|mib| mib.parse::<u32>().ok()).map_or(512, u64::from)
    }

    pub fn cpus(&self) -> u64 {
        let count = |key| self.get(key).and_then(|n| n.parse::<u32>().ok()).map_or(1, u64::from);
        count("cores") * count("sockets")
    }

    /// In the order of their numbers.
    pub fn nics(&self) -> Vec<Property> {
        let nics = self.config.iter().filter(|(key, _)| family(key) == "net");
        let by_number: BTreeMap<_, _> = nics.map(|(key, value)| ((key.len(), key), value)).collect();
        by_number.into_values().map(|value| Property::nic(value)).collect()
    }

    /// With pending changes as if they were applied.
    pub fn effective_config(&self) -> Config {
        let mut config = self.config.clone();
        for (key, value) in &self.pending {
            match value {
                Some(value) => config.insert(key.clone(), value.clone()),
                None => config.remove(key),
            };
        }
        config
    }

    pub fn digest(&self) -> String {
        digest_of(&(&self.config, &self.pending))
    }

    pub fn check_digest(&self, digest: Option<&str>, version: Version) -> ApiResult<()> {
        if digest.is_some_and(|digest| digest != self.digest()) {
            let mismatch = if version == Version::V8Early { "missmatch" } else { "mismatch" };
            fail!("checksum {mismatch} (file change by other user?)");
        }
        Ok(())
    }

    pub fn check_unlocked(&self) -> ApiResult<()> {
        match self.get("lock") {
            Some(lock) => fail!("VM is locked ({lock})"),
            None => Ok(()),
        }
    }

    fn differences(&self, old: &Self) -> Vec<String> {
        let keys = [self, old].into_iter().flat_map(|vm| vm.config.keys().chain(vm.pending.keys()));
        let differs = |key: &&String| {
            self.config.get(*key) != old.config.get(*key) || self.pending.get(*key) != old.pending.get(*key)
        };
        let mut changed: BTreeSet<String> = keys.filter(differs).cloned().collect();
        changed.extend((self.pool != old.pool).then(|| "pool".into()));
        changed.extend((self.ha != old.ha).then(|| "ha".into()));
        changed.into_iter().collect()
    }
}

impl State {
    pub fn vms(&self) -> impl Iterator<Item = &Vm> {
        self.vms.values()
    }

    pub fn vmids_on(&self, host: &str) -> Vec<u32> {
        self.vms().filter(|vm| vm.host == host).map(|vm| vm.vmid).collect()
    }

    /// Wherever it is.
    pub fn vm(&self, vmid: u32) -> ApiResult<&Vm> {
        self.vms.get(&vmid).ok_or_else(|| ApiError::failed(format!("no such VM ('{vmid}')")))
    }

    /// For what the history does not record.
    pub fn ha_service(&mut self, vmid: u32) -> Option<&mut HaService> {
        self.vms.get_mut(&vmid).map(|vm| &mut vm.ha_service)
    }

    fn qemu_on(&self, host: &str, vmid: u32) -> Option<&Vm> {
        self.vms.get(&vmid).filter(|vm| vm.host == host && !vm.container)
    }

    /// Fails as Proxmox does where it reads the config.
    pub fn load(&self, host: &str, vmid: u32) -> ApiResult<&Vm> {
        match self.qemu_on(host, vmid) {
            Some(vm) => Ok(vm),
            None => fail!("Configuration file 'nodes/{host}/qemu-server/{vmid}.conf' does not exist"),
        }
    }

    /// Fails as Proxmox does where it first asks whether the VM runs.
    pub fn locate(&self, host: &str, vmid: u32) -> ApiResult<&Vm> {
        match self.qemu_on(host, vmid) {
            Some(vm) => Ok(vm),
            None => fail!("unable to find configuration file for VM {vmid} on node '{host}'"),
        }
    }

    fn check_unused(&self, vmid: u32) -> ApiResult<()> {
        match self.vms.get(&vmid) {
            Some(Vm { container: true, host, .. }) => fail!("CT {vmid} already exists on node '{host}'"),
            Some(Vm { host, .. }) => fail!("VM {vmid} already exists on node '{host}'"),
            None => Ok(()),
        }
    }

    /// Takes a free id, and returns the new VM's incarnation.
    pub fn claim(&mut self, vmid: u32, host: &str, config: Config, by: &Actor) -> ApiResult<u64> {
        self.check_unused(vmid)?;
        self.sample(vmid);
        self.incarnations += 1;
        let vm = Vm {
            vmid,
            incarnation: self.incarnations,
            created_by: by.clone(),
            cloned_from: None,
            host: host.into(),
            container: false,
            config,
            pending: BTreeMap::new(),
            snapshots: BTreeMap::new(),
            running_since: None,
            halted: None,
            ha_service: HaService::default(),
            boots: 0,
            pool: None,
            ha: None,
            guest: Arc::default(),
        };
        self.record(&vm, by, What::Created);
        self.vms.insert(vmid, vm);
        Ok(self.incarnations)
    }

    /// That the VM which a task began with is still the one under its id.
    pub fn check_still(&self, vmid: u32, incarnation: u64) -> ApiResult<()> {
        match self.vms.get(&vmid) {
            Some(vm) if vm.incarnation == incarnation => Ok(()),
            _ => fail!("the configuration file of VM {vmid} was removed"),
        }
    }

    pub fn edit(&mut self, vmid: u32, by: &Actor, edit: impl FnOnce(&mut Vm)) -> ApiResult<()> {
        self.sample(vmid);
        let old = self.vm(vmid)?;
        let mut vm = old.clone();
        edit(&mut vm);
        let keys = vm.differences(old);
        let changes = [
            (!keys.is_empty(), What::Changed(keys)),
            (vm.host != old.host, What::Migrated),
            (vm.is_running() && !old.is_running(), What::Started),
            (!vm.is_running() && old.is_running(), What::Stopped),
        ];
        for (_, what) in changes.into_iter().filter(|(happened, _)| *happened) {
            self.record(&vm, by, what);
        }
        self.vms.insert(vmid, vm);
        Ok(())
    }

    /// Frees the disks that the VM owns and, if asked, those that only bear its id.
    pub fn destroy(&mut self, vmid: u32, by: &Actor, unreferenced: bool) -> ApiResult<()> {
        self.destroy_but(vmid, by, unreferenced, &[])
    }

    /// As [`Self::destroy`], but the volumes in `kept` stay.
    pub fn destroy_but(
        &mut self,
        vmid: u32,
        by: &Actor,
        unreferenced: bool,
        kept: &[String],
    ) -> ApiResult<()> {
        self.sample(vmid);
        let vm = self.vm(vmid)?.clone();
        let mut doomed = self.volumes_owned_by(&vm.host, vmid);
        if !unreferenced {
            let values = vm.config.values().chain(vm.pending.values().flatten());
            let referenced: BTreeSet<_> = values.map(|value| Property::drive(value).head).collect();
            doomed.retain(|volid| referenced.contains(volid));
        }
        doomed
            .iter()
            .filter(|volid| !kept.contains(volid))
            .for_each(|volid| self.free_volume(&vm.host, volid));
        let path = format!("/vms/{vmid}");
        self.tokens.values_mut().for_each(|token| _ = token.acl.remove(&path));
        self.accounts.acl.retain(|grant, _| grant.path != path);
        self.derive_rights();
        self.record(&vm, by, What::Destroyed);
        self.vms.remove(&vmid);
        self.firewall.vms.remove(&vmid);
        self.signals.push(Signal::Discard(vm.guest));
        Ok(())
    }

    /// Makes a whole VM at once.
    pub fn add(&mut self, spec: VmSpec, by: &Actor) -> ApiResult<()> {
        let VmSpec { vmid, host, template, container, running, pool, config } = spec;
        if !(100..=999_999_999).contains(&vmid) {
            fail!("a VMID is a number from 100 to 999999999");
        }
        if let Some(pool) = pool.as_ref().filter(|pool| !self.pools.contains_key(*pool)) {
            fail!("pool '{pool}' does not exist");
        }
        self.host(&host)?;
        self.check_unused(vmid)?;
        for (_, disk) in drives(&config) {
            self.put_named_disk(&host, &disk)?;
        }
        let config = if container { config } else { self.build_config(&host, vmid, config)? };
        self.claim(vmid, &host, config, by)?;
        self.edit(vmid, by, |vm| (vm.container, vm.pool) = (container, pool))?;
        if template {
            self.make_template(vmid, by)?;
        }
        if running {
            self.check_start(self.vm(vmid)?)?;
            self.power_on(vmid, by)?;
        }
        Ok(())
    }

    pub fn make_template(&mut self, vmid: u32, by: &Actor) -> ApiResult<()> {
        let Vm { host, mut config, .. } = self.vm(vmid)?.clone();
        for (key, mut disk) in drives(&config.clone()).filter(|(_, drive)| !drive.is_cdrom()) {
            disk.head = self.make_base_volume(&host, &disk.head)?;
            config.insert(key.into(), disk.to_string());
        }
        config.insert("template".into(), "1".into());
        self.edit(vmid, by, |vm| vm.config = config)
    }

    /// Gives `newid` the firewall of `source`, in place of any that an earlier VM left under that id.
    pub fn copy_firewall(&mut self, source: u32, newid: u32) {
        match self.firewall.vms.get(&source).cloned() {
            Some(firewall) => self.firewall.vms.insert(newid, firewall),
            None => self.firewall.vms.remove(&newid),
        };
    }

    /// Writes to the history a change to something that is kept beside the VM's config.
    pub fn record_change(&mut self, vmid: u32, by: &Actor, key: &str) {
        if let Some(vm) = self.vms.get(&vmid).cloned() {
            self.record(&vm, by, What::Changed(vec![key.into()]));
        }
    }

    fn record(&mut self, vm: &Vm, by: &Actor, what: What) {
        let (at, vmid, incarnation) = (self.elapsed(), vm.vmid, vm.incarnation);
        self.history.push(Change { at, vmid, incarnation, by: by.clone(), what });
    }
}
