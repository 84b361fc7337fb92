//! The truth about the cluster, for a test to assert on.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use crate::model::{Vm, smbios_uuid};
use crate::{Firewall, HaGroup, HaRule, Seed, Settings, Sim, VmFirewall};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Actor {
    /// It was so from the start.
    World,
    /// One of the simulator's own methods, such as [`Sim::stop_vm`].
    Operator,
    /// An API call, or its task.
    Token(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum What {
    Created,
    /// The config keys that changed, pending ones included; or `pool`, `ha` or `firewall`.
    Changed(Vec<String>),
    Started,
    Stopped,
    Migrated,
    Destroyed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub at: Duration,
    pub vmid: u32,
    pub incarnation: u64,
    pub by: Actor,
    pub what: What,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VmView {
    pub vmid: u32,
    /// Unique, unlike a VMID, which can be used again.
    pub incarnation: u64,
    pub host: String,
    pub container: bool,
    pub template: bool,
    pub running: bool,
    pub boots: u32,
    pub ha: bool,
    pub pool: Option<String>,
    pub created_by: Actor,
    /// The active values.
    pub config: BTreeMap<String, String>,
    /// What waits for the next start; `None` is a deletion.
    pub pending: BTreeMap<String, Option<String>>,
}

impl VmView {
    fn of(vm: &Vm) -> Self {
        Self {
            vmid: vm.vmid,
            incarnation: vm.incarnation,
            host: vm.host.clone(),
            container: vm.container,
            template: vm.is_template(),
            running: vm.is_running(),
            boots: vm.boots,
            ha: vm.ha.is_some(),
            pool: vm.pool.clone(),
            created_by: vm.created_by.clone(),
            config: vm.config.clone(),
            pending: vm.pending.clone(),
        }
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.config.get(key).map(String::as_str)
    }

    pub fn name(&self) -> Option<&str> {
        self.get("name")
    }

    /// The SMBIOS UUID.
    pub fn uuid(&self) -> Option<&str> {
        smbios_uuid(&self.config)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeView {
    pub volid: String,
    /// `None` on shared storage.
    pub host: Option<String>,
    /// `images`, `iso`, `import` or `vztmpl`.
    pub content: String,
    pub owner: Option<u32>,
    pub size: u64,
    /// Of an uploaded file.
    pub bytes: Option<Bytes>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskView {
    pub upid: String,
    pub kind: String,
    pub id: String,
    pub host: String,
    /// `None` while it runs.
    pub exit_status: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HaResource {
    pub vmid: u32,
    /// The state that was asked for.
    pub wanted: String,
    /// The manager's state, which is `None` until its first round.
    pub state: Option<&'static str>,
    /// Such as `group` and `comment`.
    pub options: Settings,
}

impl Sim {
    /// The hosts that are off, or cut off from the others.
    pub fn lost_hosts(&self) -> Vec<String> {
        let state = self.state();
        state
            .hosts
            .iter()
            .filter(|(_, host)| host.lost_for().is_some())
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Templates and containers too.
    pub fn vms(&self) -> Vec<VmView> {
        self.state().vms().map(VmView::of).collect()
    }

    pub fn vm(&self, vmid: u32) -> Option<VmView> {
        self.state().vm(vmid).ok().map(VmView::of)
    }

    pub fn vm_named(&self, name: &str) -> Option<VmView> {
        self.state().vms().find(|vm| vm.get("name") == Some(name)).map(VmView::of)
    }

    pub fn ha_resources(&self) -> Vec<HaResource> {
        let resource = |vm: &Vm| {
            let (state, options) = (vm.ha_service.state, vm.ha_service.options.clone());
            Some(HaResource { vmid: vm.vmid, wanted: vm.ha.clone()?, state, options })
        };
        self.state().vms().filter_map(resource).collect()
    }

    pub fn ha_groups(&self) -> Vec<HaGroup> {
        self.state().ha_groups.values().cloned().collect()
    }

    pub fn ha_rules(&self) -> Vec<HaRule> {
        self.state().ha_rules.clone()
    }

    /// The host and VMID of each QEMU that runs on, although HA has taken its VM to another host.
    pub fn stray_vms(&self) -> Vec<(String, u32)> {
        let state = self.state();
        state
            .hosts
            .iter()
            .flat_map(|(name, host)| host.strays.iter().map(|vmid| (name.clone(), *vmid)))
            .collect()
    }

    pub fn firewall(&self) -> Firewall {
        self.state().firewall.clone()
    }

    /// It is empty if nothing was ever set.
    pub fn vm_firewall(&self, vmid: u32) -> VmFirewall {
        self.state().firewall.vms.get(&vmid).cloned().unwrap_or_default()
    }

    pub fn backup_jobs(&self) -> BTreeMap<String, Settings> {
        self.state().backup_jobs.clone()
    }

    /// A token with the privileges that it has now, whether the world gave it or the API made it.
    pub fn token(&self, id: &str) -> Option<crate::Token> {
        self.state().tokens.get(id).cloned()
    }

    pub fn volumes(&self) -> Vec<VolumeView> {
        let state = self.state();
        let views = state.all_volumes().map(|(host, volid, volume)| VolumeView {
            volid: volid.into(),
            host: host.map(Into::into),
            content: volume.content.clone(),
            owner: volume.owner,
            size: volume.size,
            bytes: volume.bytes.clone(),
        });
        views.collect()
    }

    /// The host and content of each upload that was refused after it had been read. Proxmox leaves these
    /// in `/var/tmp`, for anyone on that host to read.
    pub fn spooled_uploads(&self) -> Vec<(String, Bytes)> {
        self.state().spooled.clone()
    }

    /// The seed that the VM would boot with.
    pub fn seed(&self, vmid: u32) -> Option<Seed> {
        let state = self.state();
        state.media(state.vm(vmid).ok()?).seed()
    }

    pub fn tasks(&self) -> Vec<TaskView> {
        let state = self.state();
        let views = state.tasks.all().iter().map(|task| TaskView {
            upid: task.upid.clone(),
            kind: task.kind.into(),
            id: task.id.clone(),
            host: task.host.clone(),
            exit_status: task.ended.clone().map(|(status, _)| status),
        });
        views.collect()
    }

    pub fn running_tasks(&self) -> usize {
        self.state().tasks.running().len()
    }

    /// Every change to every VM, oldest first.
    pub fn history(&self) -> Vec<Change> {
        self.state().history.clone()
    }

    /// The history without its first `seen` changes.
    pub fn history_since(&self, seen: usize) -> Vec<Change> {
        self.state().history.iter().skip(seen).cloned().collect()
    }

    pub fn history_of(&self, vmid: u32) -> Vec<Change> {
        self.state().history.iter().filter(|change| change.vmid == vmid).cloned().collect()
    }
}
