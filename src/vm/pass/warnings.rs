//! The warnings that a step calls for. Each is published once, before the record moves past its cause.

use crate::{
    datacenter::Sighting,
    proxmox::{VmRef, Volid, privileges::quote},
    vm::{
        Record,
        plan::{Call, Observed, Step},
        record::Stage,
    },
};

pub(super) fn warnings_for(record: &Record, step: &Step, seen: &Observed) -> Vec<String> {
    let of_firewall = |record: &Record| record.vm.as_ref()?.firewall_warnings.clone();
    match step {
        Step::Note(new)
            if of_firewall(record).is_none()
                && let Some(warnings) = of_firewall(new) =>
        {
            warnings
        }
        _ => left_behind(record, step, seen).into_iter().chain(moved_by_ha(record, step, seen)).collect(),
    }
}

/// HA moves only a VM's config. A local disk stays on the old host, where the VM's destruction does not find it.
fn moved_by_ha(record: &Record, step: &Step, seen: &Observed) -> Option<String> {
    let (Step::Note(new), Some((_, Sighting::Vm(vm)))) = (step, &seen.vm) else { return None };
    let (old, inventory) = (&record.vm.as_ref()?.at, &seen.inventory.as_ref()?.inventory);
    let is_under_ha = inventory.vms.get(&old.vmid)?.ha.is_some();
    let disks =
        vm.config.drives().into_iter().filter(|drive| !drive.is_cdrom()).filter_map(|disk| disk.volume());
    let is_local =
        |volume: &Volid| inventory.storages.iter().any(|it| it.name == volume.storage() && !it.shared);
    let local: Vec<_> = disks.filter(is_local).map(|volume| volume.to_string()).collect();
    (is_under_ha && new.vm.as_ref()?.at.host != old.host && !local.is_empty()).then(|| {
        format!(
            "VM {} has gone from {} to {} under HA, which moves no local disk. If {} still has {}, remove that with \
             `pvesm free` once the VM is gone",
            old.vmid, old.host, vm.at.host, old.host, local.join(" and ")
        )
    })
}

/// The warning for a `step` that leaves something of the machine in Proxmox.
fn left_behind(record: &Record, step: &Step, seen: &Observed) -> Option<String> {
    let attempt = record.vm.as_ref()?;
    match step {
        Step::Call(_, call)
            if attempt.stray_disks && matches!(**call, Call::Destroy { strays: false, .. }) =>
        {
            let VmRef { host, vmid } = &attempt.at;
            Some(format!(
                "a storage of {host} is down, so VM {vmid} is destroyed without a search for disks that its config does \
                 not name. If `pvesm list STORAGE --vmid {vmid}` shows one there, remove it with `pvesm free`"
            ))
        }
        Step::Note(new) if new.vm.as_ref().is_some_and(|new| new.destroyed) && !attempt.destroyed => {
            let is_unseen = attempt.stage >= Stage::Made && attempt.doubt_until.is_some();
            let vmid = is_unseen.then_some(attempt.at.vmid)?;
            Some(format!(
                "VM {vmid} is gone, but an answer was lost, and with it any warning of a disk that could not be freed. If \
                 `pvesm list STORAGE --vmid {vmid}` shows one that no VM has, remove it with `pvesm free`"
            ))
        }
        Step::Note(new) => {
            let (volume, Some(user)) = seen.seed_user.as_ref()? else { return None };
            let is_let_go = attempt.seeds.knows(volume) && !new.vm.as_ref()?.seeds.knows(volume);
            is_let_go.then(|| {
                format!(
                    "the seed {volume} stays, since {user} uses it. It may hold secrets: eject it there, then \
                     run `pvesm free {}`",
                    quote(volume.as_str())
                )
            })
        }
        _ => None,
    }
}
