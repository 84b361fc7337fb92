//! What a pass has read so far. `None` means "not read", which is never taken for "absent".

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{Call, Conclusion};
use crate::{
    bootstrap::Judgement,
    datacenter::{Bridges, Devices, Sighting, Snapshot, StorageFacts, Vm},
    proxmox::{Error, Firewall, GuestInterface, HaState, Host, Power, TaskState, VmRef, Volid},
    time::between,
};

/// How long the read of a VM's config counts as live.
const LIVE_FOR: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Observed {
    pub inventory: Option<Arc<Snapshot>>,
    pub storage_facts: Option<StorageFacts>,
    pub bridges: Option<Bridges>,
    pub cpu_models: Option<BTreeMap<Host, String>>,
    pub security_groups: Option<Vec<String>>,
    pub firewall: Option<Firewall>,
    pub ha: Option<HaState>,
    /// Why the VM's last migration failed, if it did.
    pub migration_error: Option<Option<Error>>,
    pub templates: Option<Vec<Vm>>,
    pub devices: Option<Devices>,
    pub suspects: Option<Vec<Vm>>,
    /// There are more suspects than this pass could read.
    pub is_searching: bool,
    /// The template's live config. The inner `None` means that it is gone.
    pub source: Option<Option<Vm>>,
    pub has_image: Option<bool>,
    pub is_free: Option<bool>,
    pub vm: Option<(Timestamp, Sighting)>,
    /// `vm` is from before the last call, whose success has shown what became of it. Its digest is out of date.
    pub is_vm_inferred: bool,
    /// What `vm` becomes if the call under way succeeds, where that follows from the call.
    pub vm_on_success: Option<(Timestamp, Sighting)>,
    pub is_running: Option<bool>,
    /// QEMU's state, if the read for `is_running` found the guest standing still.
    pub halted: Option<String>,
    pub needs_ssh: Option<bool>,
    /// A seed, and another VM that has it attached, if one does.
    pub seed_user: Option<(Volid, Option<VmRef>)>,
    /// The task's state. An error means that its host does not answer, or that an earlier token started it.
    pub task: Option<Result<TaskState, Error>>,
    /// The task has been told to end.
    pub aborted: bool,
    pub guest_reply: Option<GuestReply>,
}

/// What came of asking the guest. It is empty while the first call to it waits its turn.
#[derive(Default)]
pub struct GuestReply {
    pub interfaces: Option<Vec<GuestInterface>>,
    pub judgement: Option<Judgement>,
    pub overdue: bool,
}

impl Observed {
    /// Drops what a call may have changed.
    pub fn forget_after(&mut self, call: &Call) {
        let (vm, vm_on_success) = match (call, self.vm.take()) {
            // An upload leaves the VM alone, and the change that follows it carries the config's digest.
            (Call::Upload(..), read) => (read, None),
            (Call::Power(_, Power::Start), read) => (None, read),
            // Proxmox takes the change only if the config still has the digest, which proves as much as a read.
            (Call::AttachSeed(_, changes), Some((at, Sighting::Vm(vm))))
                if changes.contains_key("digest") =>
            {
                (None, Some((at, Sighting::Vm(Vm { config: vm.config.with(changes), ..vm }))))
            }
            _ => (None, None),
        };
        *self = Self {
            inventory: self.inventory.take(),
            guest_reply: self.guest_reply.take(),
            is_vm_inferred: self.is_vm_inferred && vm.is_some(),
            vm,
            vm_on_success,
            ..Self::default()
        };
    }

    pub fn conclude(&mut self, conclusion: &Conclusion) {
        if let Some(vm) = self.vm_on_success.take().filter(|_| *conclusion == Conclusion::Succeeded) {
            (self.vm, self.is_vm_inferred) = (Some(vm), true);
        }
    }

    /// Forgets an ownership read that is too old. The other reads stay, so that ownership is read last before the call,
    /// however slow Proxmox is.
    pub fn forget_if_old(&mut self, now: Timestamp) {
        self.vm.take_if(|(at, _)| between(*at, now) > LIVE_FOR);
    }
}
