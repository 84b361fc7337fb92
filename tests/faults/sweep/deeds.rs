//! What people and power cuts do while a storm lasts.

use capve::{
    api::{PveMachine, PveMachinePool},
    capi::{Machine, MachinePool},
};
use pve_sim::{Actor, TaskView, VmSpec, VmView};
use serde_json::json;

use super::{
    dice::Dice,
    scene::{self, HOSTS, VMIDS},
};
use crate::rig::{Meta, Rig, mins, secs};

/// So many VMIDs are always left for us.
const SPARE_VMIDS: usize = 10;

#[derive(Clone, Copy, Debug, strum::VariantArray)]
pub enum Deed {
    CrashManager,
    LoseStatus,
    CutHostPower,
    LoseQuorum,
    Migrate,
    Stop,
    Rename,
    BackUp,
    Protect,
    PutUnderHa,
    Remove,
    RemoveAndReuseVmid,
    CloneByHand,
    RestoreByHand,
    TakeFreeVmids,
    Retag,
    AddMachine,
    ScaleDown,
    DeleteMachine,
    DeletePveMachine,
    ScalePool,
    RollPool,
    Drain,
    HaMaintenance,
    MigrateLive,
    /// The host of a VM dies for minutes, and a health check deletes that VM's Machine.
    LoseHost,
    DeleteInForeground,
}

impl Deed {
    /// `None` if there is nothing to do it to, or Proxmox refuses.
    pub async fn commit(self, rig: &Rig, dice: &Dice) -> Option<()> {
        let (sim, host, outage) = (&rig.sim, dice.pick(HOSTS), dice.up_to(mins(3)));
        let machine = dice.any(&rig.kube.all_json::<PveMachine>());
        let mut ours = sim.vms();
        ours.retain(|vm| matches!(vm.created_by, Actor::Token(_)) && is_unlocked(rig, vm));
        let vm = dice.any(&ours);
        let vmid = vm.as_ref().map(|vm| vm.vmid);
        rig.note(format!("{self:?} (host {host}, VM {vmid:?}, {outage:?})"));
        match self {
            Self::CrashManager => rig.crash_for(outage),
            Self::LoseStatus => rig.lose_status(),
            Self::CutHostPower => {
                sim.host_off(host).ok()?;
                rig.mend_after(outage, move |rig| rig.sim.host_on(host).unwrap());
            }
            Self::LoseQuorum => {
                sim.set_quorum(false);
                rig.mend_after(outage, |rig| rig.sim.set_quorum(true));
            }
            Self::Migrate => sim.migrate_vm(vm.filter(can_migrate)?.vmid, host).ok()?,
            Self::Stop => sim.stop_vm(vmid?).ok()?,
            Self::Rename => sim.rename_vm(vmid?, "renamed").ok()?,
            Self::BackUp => {
                let vm = vm?;
                sim.lock_vm(vm.vmid, "backup").ok()?;
                rig.mend_after(outage, move |rig| {
                    if rig.sim.vm(vm.vmid).is_some_and(|now| now.incarnation == vm.incarnation) {
                        rig.sim.unlock_vm(vm.vmid).ok();
                    }
                });
            }
            Self::Protect => sim.protect_vm(vmid?, true).ok()?,
            Self::PutUnderHa => sim.set_ha(vmid?, true).ok()?,
            Self::Remove | Self::RemoveAndReuseVmid => {
                // Proxmox takes no precondition on a start, a stop or a destroy. So no one could tell if a VM
                // were swapped between a look and the call that follows it, and people here do not try.
                rig.try_run_until(secs(30), Rig::is_idle).await.then_some(())?;
                let vm = vm.filter(|vm| {
                    sim.vm(vm.vmid)
                        .is_some_and(|now| now.incarnation == vm.incarnation && is_unlocked(rig, &now))
                })?;
                sim.remove_vm(vm.vmid).ok()?;
                if matches!(self, Self::RemoveAndReuseVmid) {
                    sim.add_vm(VmSpec::vm(vm.vmid, &vm.host, vm.name()?, "local-lvm")).ok()?;
                    // Its uptime, in whole seconds, is all that sets it apart in the inventory.
                    rig.run_for(secs(3)).await;
                    sim.start_vm(vm.vmid).ok()?;
                }
            }
            Self::CloneByHand => sim.clone_vm(vmid?, dice.any(&free_vmids(rig))?).ok()?,
            Self::RestoreByHand => sim.restore_vm(vmid?, dice.any(&free_vmids(rig))?).ok()?,
            Self::TakeFreeVmids => {
                let freed =
                    sim.history().into_iter().rev().find(|change| change.what == pve_sim::What::Destroyed);
                rival_takes(rig, freed.map_or_else(|| dice.roll(VMIDS), |change| change.vmid), host, dice);
            }
            Self::Retag => {
                let tags = dice.pick([json!(null), json!(["team-b"]), json!(["team-a", "gpu"])]);
                rig.kube.patch::<PveMachine>(&machine?.id(), json!({"spec": {"tags": tags}}));
            }
            Self::AddMachine if rig.kube.all_json::<PveMachine>().len() < 3 => {
                rig.add_machine("c", &format!("late{}", rig.kube.version()), scene::machine(dice));
            }
            Self::AddMachine => return None,
            Self::ScaleDown => rig.delete_machine(machine?.name().split('-').next()?),
            Self::ScalePool | Self::RollPool if !rig.kube.exists::<PveMachinePool>("p") => return None,
            Self::ScalePool => {
                rig.kube.patch::<MachinePool>("p", json!({"spec": {"replicas": dice.roll(0..=2)}}))
            }
            Self::RollPool => {
                let template = json!({"memory": {"size": format!("{}Gi", dice.roll(2..=9))}});
                rig.kube.patch::<PveMachinePool>("p", json!({"spec": {"template": template}}));
            }
            Self::Drain => {
                rig.set_maintenance(Some(vm.as_ref().map_or(host, |vm| &vm.host)), dice.percent(90));
                rig.mend_after(2 * outage, |rig| rig.set_maintenance(None, false));
            }
            Self::HaMaintenance => {
                sim.set_maintenance(host, true).ok()?;
                rig.mend_after(outage, move |rig| rig.sim.set_maintenance(host, false).unwrap());
            }
            Self::MigrateLive => drop(sim.start_migration(vmid?, host).ok()?),
            Self::LoseHost => {
                let machine = machine?.id();
                let host = rig.vm(&machine)?.host;
                match dice.percent(70) {
                    true => sim.host_off(&host).ok()?,
                    false => sim.cut_off(&host).ok()?,
                }
                rig.kube.delete::<Machine>(&machine);
                rig.mend_after(mins(1) + 2 * outage, move |rig| {
                    rig.sim.host_on(&host).unwrap();
                    rig.sim.mend_network();
                });
            }
            Self::DeleteInForeground => rig.delete_in_foreground(&machine?.id()),
            Self::DeleteMachine => rig.kube.delete::<Machine>(&machine?.id()),
            Self::DeletePveMachine => rig.kube.delete::<PveMachine>(&machine?.id()),
        }
        Some(())
    }
}

/// Another creator makes a VM or a container, if the VMID is free.
pub fn rival_takes(rig: &Rig, vmid: u32, host: &str, dice: &Dice) {
    if free_vmids(rig).contains(&vmid) {
        let vm = VmSpec::vm(vmid, host, "rival", "local-lvm");
        rig.sim.add_vm(dice.pick([vm.clone(), vm.running(), VmSpec::container(vmid, host, "rival")])).ok();
    }
}

/// The VMIDs that others may take.
fn free_vmids(rig: &Rig) -> Vec<u32> {
    let vms = rig.sim.vms();
    let theirs =
        vms.iter().filter(|vm| VMIDS.contains(&vm.vmid) && !matches!(vm.created_by, Actor::Token(_)));
    let is_room = theirs.count() + SPARE_VMIDS < VMIDS.count();
    VMIDS.filter(|vmid| is_room && vms.iter().all(|vm| vm.vmid != *vmid)).collect()
}

/// A task holds its VM's config file, so that even root waits for it.
fn is_unlocked(rig: &Rig, vm: &VmView) -> bool {
    let is_at_work = |task: &TaskView| task.exit_status.is_none() && task.id == vm.vmid.to_string();
    vm.get("lock").is_none() && !rig.sim.tasks().iter().any(is_at_work)
}

/// Proxmox does not migrate a VM that has an ISO on local storage.
fn can_migrate(vm: &VmView) -> bool {
    !vm.config.values().any(|value| value.starts_with("local:iso/"))
}
