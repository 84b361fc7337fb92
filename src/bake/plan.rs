//! Which hosts need a copy of a baked template, and how machines are to clone it. No I/O.

use crate::{
    api::{Reason, State, source::CloneMode},
    blueprint::Blueprint,
    datacenter::{StorageFacts, Vm},
    proxmox::{Host, Inventory, StorageRow},
    vm::placement::storage::{Purpose, Storages},
};

/// Proxmox clones a template only on the host that has it, even from shared storage. With two copies, machines can
/// still be made while either host is down.
const SHARED_COPIES: usize = 2;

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
            let storage = match inventory.is_online(host) {
                true => Storages { inventory, facts, host }.choose(Purpose::Disk, named),
                false => Err(State::new(Reason::HostUnreachable, "it is offline")),
            };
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
