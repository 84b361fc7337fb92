//! Which hosts need a copy of a baked template, and how machines are to clone it. No I/O.

use std::sync::Arc;

use crate::{
    api::{
        Reason, State,
        source::CloneMode,
        units::{GIB, show_size},
    },
    blueprint::Blueprint,
    datacenter::{StorageFacts, Vm},
    proxmox::{Host, HostRow, Inventory, Permissions, StorageRow},
    vm::placement::storage::{Purpose, Storages},
};

/// Proxmox clones a template only on the host that has it, even from shared storage. With two copies, machines can
/// still be made while either host is down.
const SHARED_COPIES: usize = 2;
pub(super) const BUILDER_MEMORY: u64 = 2 * GIB;

#[derive(Debug, PartialEq)]
pub(crate) struct Plan {
    pub name: String,
    /// The hosts that have a copy.
    pub existing: Vec<Host>,
    /// The hosts to bake on.
    pub hosts: Vec<Host>,
    /// The hosts that need a copy and cannot have one now.
    pub skipped: Vec<(Host, State)>,
    pub clone: CloneMode,
}

impl Plan {
    pub(super) fn new(
        name: String,
        cluster: &Blueprint,
        copies: &[&Vm],
        inventory: &Inventory,
        facts: &StorageFacts,
    ) -> Result<Self, State> {
        let (allowed, named) = (&cluster.proxmox.hosts, cluster.proxmox.storage.as_deref());
        let is_allowed = |host: &&Host| {
            allowed.is_empty() || allowed.iter().any(|name| name.eq_ignore_ascii_case(host.as_str()))
        };
        let storage_of =
            |copy: &&Vm| inventory.storage(&copy.at.host, copy.config.root_disk()?.volume()?.storage());
        let existing: Vec<_> = copies.iter().map(|copy| copy.at.host.clone()).collect();
        // Where each copy is, or is going to be.
        let mut storages: Vec<_> = copies.iter().filter_map(storage_of).collect();
        let (mut hosts, mut skipped) = (Vec::new(), Vec::new());
        for host in inventory.hosts.keys().filter(is_allowed).filter(|host| !existing.contains(host)) {
            let in_reach = storages.iter().filter(|row| inventory.is_shared(host, &row.name)).count();
            let storage = check_room(inventory, host)
                .and_then(|()| Storages { inventory, facts, host }.choose(Purpose::Disk, named));
            match storage {
                Ok(storage) if in_reach < SHARED_COPIES => {
                    hosts.push(host.clone());
                    storages.push(storage);
                }
                Err(why) => skipped.push((host.clone(), why)),
                Ok(_) => {}
            }
        }
        skipped.retain(|(host, _)| !storages.iter().any(|row| inventory.is_shared(host, &row.name)));
        if storages.is_empty() {
            return Err(no_host(inventory, skipped));
        }
        let is_fit = |row: &&StorageRow| named.is_none_or(|name| name == row.name) && links_freely(row);
        let clone = if storages.iter().all(is_fit) { CloneMode::Linked } else { CloneMode::Full };
        Ok(Self { name, existing, hosts, skipped, clone })
    }
}

/// Placement checks this too, but by then it is too late to give a shared copy to another host.
fn check_room(inventory: &Inventory, host: &Host) -> Result<(), State> {
    let running = inventory.vms.values().filter(|vm| vm.at.host == *host && vm.running == Some(true));
    let wanted = running.map(|vm| vm.memory).sum::<u64>() + BUILDER_MEMORY;
    match &inventory.hosts[host] {
        HostRow { online: false, .. } => Err(State::new(Reason::HostUnreachable, "it is offline")),
        HostRow { in_maintenance: true, .. } => {
            Err(State::new(Reason::WaitingForCapacity, "it is in HA maintenance"))
        }
        HostRow { memory: Some(total), .. } if *total < wanted => Err(State::new(
            Reason::WaitingForCapacity,
            format!("it has no {} of memory free", show_size(BUILDER_MEMORY)),
        )),
        _ => Ok(()),
    }
}

/// A token that is confined to some templates could bake one, and then make no machine of it.
pub(super) fn check_clone_right(cluster: &Blueprint, facts: &StorageFacts) -> Result<(), State> {
    let path = cluster.proxmox.resource_pool.as_ref().map_or("/vms".into(), |pool| format!("/pool/{pool}"));
    let may_clone =
        |granted: &Arc<Permissions>| ["/vms", &path].iter().any(|path| granted.grants(path, "VM.Clone"));
    facts.permissions.as_ref().is_none_or(may_clone).then_some(()).ok_or_else(|| {
        let mend = "run `capve setup` again for its user, without --template";
        State::new(
            Reason::PermissionDenied,
            format!("the token lacks VM.Clone on {path}, and could not clone a baked template: {mend}"),
        )
    })
}

/// Whether `storage` has linked clones that can leave their host as freely as full ones. On LVM-thin they do not
/// depend on the template. On other local storage they do, and Proxmox then refuses to migrate them.
fn links_freely(storage: &StorageRow) -> bool {
    match storage.kind.as_str() {
        "lvmthin" => true,
        "rbd" | "nfs" | "cifs" | "dir" | "glusterfs" | "zfs" => storage.shared,
        _ => false,
    }
}

fn no_host(inventory: &Inventory, skipped: Vec<(Host, State)>) -> State {
    let known: Vec<_> = inventory.hosts.keys().map(Host::as_str).collect();
    match skipped.into_iter().next() {
        Some((host, why)) => State::new(why.reason, format!("no host can bake. {host}: {}", why.detail)),
        None => {
            State::invalid(format!("--allowed-hosts names none of Proxmox's hosts [{}]", known.join(", ")))
        }
    }
}
