//! The local volumes of a VM that migrates: which of them can go along, and their move.

use super::Migration;
use crate::api::storage::base_of;
use crate::error::{ApiResult, fail};
use crate::model::{LocalVolume, NewDisk, Property, Reference, State, Vm, storage_of};
use crate::{Actor, StorageKind};

/// Proxmox makes these anew on the target, or copies them whatever the options.
fn is_generated(volume: &LocalVolume) -> bool {
    volume.drive.is_cloud_init() || volume.key == "tpmstate0"
}

fn refusal(state: &State, vm: &Vm, migration: &Migration, volume: &LocalVolume) -> Option<String> {
    let LocalVolume { drive, reference, .. } = volume;
    if vm.is_running()
        && !migration.with_local_disks
        && *reference == Reference::Attached
        && !is_generated(volume)
    {
        return Some("can't live migrate attached local disks without with-local-disks option".into());
    }
    let Some(storage) = drive.storage() else { return Some("local file/device".into()) };
    let found = state.active_storage(&vm.host, storage).and_then(|_| state.volume(&vm.host, &drive.head));
    match found.map(|volume| volume.owner) {
        Err(error) => Some(error.text()),
        Ok(_) if drive.is_cloud_init() => None,
        Ok(_) if drive.is_cdrom() => Some("local cdrom image".into()),
        Ok(Some(owner)) if owner != vm.vmid => Some(format!("owned by other VM (owner = VM {owner})")),
        Ok(_) => {
            state.has_linked_clones(&vm.host, &drive.head).then(|| "referenced by linked clone(s)".into())
        }
    }
}

/// Adds to `log` what Proxmox says of each local volume, and fails if one cannot go.
pub(super) fn scan(state: &State, vm: &Vm, migration: &Migration, log: &mut Vec<String>) -> ApiResult<()> {
    let (host_drives, volumes): (Vec<_>, Vec<_>) =
        state.local_volumes(vm).into_iter().partition(|volume| volume.drive.head == "cdrom");
    log.extend(volumes.iter().map(|volume| {
        let (kind, how) = match volume.reference {
            _ if is_generated(volume) => ("generated", "in current VM config"),
            Reference::Attached => ("local", "attached"),
            Reference::Unused => ("local", "unused"),
            Reference::Pending => ("local", "pending change"),
        };
        format!("found {kind} disk '{}' ({how})", volume.drive.head)
    }));
    let lines_before = log.len();
    log.extend(volumes.iter().filter_map(|volume| {
        Some(format!(
            "can't migrate local disk '{}': {}",
            volume.drive.head,
            refusal(state, vm, migration, volume)?
        ))
    }));
    log.extend(host_drives.iter().map(|_| "can't migrate local cdrom drive".into()));
    if log.len() > lines_before {
        fail!("can't migrate VM - check log");
    }
    for volid in volumes.iter().map(|volume| &volume.drive.head) {
        let kind = state.storage(&vm.host, storage_of(volid))?.kind;
        let base = match kind {
            // A thin volume does not depend on the one that it was cloned from.
            StorageKind::Lvmthin => None,
            _ if kind.holds_files() => base_of(volid).and_then(|base| base.rsplit('/').next()),
            _ => volid.split_once(':').and_then(|(_, name)| Some(name.split_once('/')?.0)),
        };
        if let Some(base) = base {
            fail!("can't migrate '{volid}' as it's a clone of '{base}'");
        }
    }
    Ok(())
}

/// Copies each local volume to the target. Returns the old and new ids, and leaves nothing there if one fails.
fn copy(state: &mut State, vm: &Vm, migration: &Migration) -> ApiResult<Vec<(String, String)>> {
    let (target, mut copies) = (&migration.target, Vec::new());
    let copied = state.local_volumes(vm).into_iter().try_for_each(|LocalVolume { drive, .. }| {
        let (volume, storage) = (state.volume(&vm.host, &drive.head)?.clone(), storage_of(&drive.head));
        let new_storage = migration.storage_for(storage);
        let volid = if new_storage == storage && state.volume(target, &drive.head).is_err() {
            state.put_volume(target, &drive.head, volume)?;
            drive.head.clone()
        } else {
            let disk = NewDisk { cloud_init: drive.is_cloud_init(), ..NewDisk::new(vm.vmid, volume.size) };
            state.allocate(target, new_storage, disk)?
        };
        copies.push((drive.head, volid));
        ApiResult::Ok(())
    });
    if copied.is_err() {
        copies.iter().for_each(|(_, volid)| state.free_volume(target, volid));
    }
    copied.map(|()| copies)
}

/// Moves the volumes and then the config. Returns each volume's old and new id.
pub(super) fn hand_over(
    state: &mut State,
    vm: &Vm,
    migration: &Migration,
    by: &Actor,
) -> ApiResult<Vec<(String, String)>> {
    let copies = copy(state, vm, migration).map_err(|error| error.prefixed("storage migration failed: "))?;
    copies.iter().for_each(|(old, _)| state.free_volume(&vm.host, old));
    state.edit(vm.vmid, by, |vm| {
        vm.host.clone_from(&migration.target);
        for value in vm.config.values_mut().chain(vm.pending.values_mut().flatten()) {
            let drive = Property::drive(value);
            if let Some((_, new)) = copies.iter().find(|(old, new)| *old == drive.head && old != new) {
                *value = Property { head: new.clone(), ..drive }.to_string();
            }
        }
    })?;
    Ok(copies)
}
