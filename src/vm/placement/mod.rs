//! Choosing a host for a new VM or for one that migrates, and a VMID, or saying why there is none. No I/O.
//!
//! Each allowed host is checked for what the VM needs. Among those that fit, the one with the fewest machines of the
//! same group wins, so that a group is spread over failure domains and hosts.

pub(crate) mod moving;
mod new_vm;
pub(crate) mod storage;
#[cfg(test)]
mod tests;

use std::{
    borrow::Cow,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

#[doc(hidden)]
#[deprecated]
pub use super::released::placement::{Survey, pick_vmid, place};
use super::{Desired, record::Origin};
pub use crate::datacenter::Devices;
use crate::{
    api::{Reason, State, units::show_size},
    datacenter::{Bridges, Reservations, Share, StorageFacts, Tally, Vm},
    proxmox::{Host, HostRow, Inventory, Properties, VmConfig, Vmid},
};

/// The Proxmox CSI plugin keeps its volumes under this VMID, and destroying a VM may free them.
const CSI_VMID: u32 = 9999;

/// What the Proxmox cluster has, and how much of it is taken.
#[derive(Clone, Copy)]
pub(crate) struct Resources<'a> {
    pub inventory: &'a Inventory,
    /// The candidates for the template.
    pub templates: &'a [Vm],
    pub devices: &'a Devices,
    pub reservations: &'a Reservations,
    pub storage_facts: &'a StorageFacts,
    pub bridges: &'a Bridges,
}

impl<'a> Resources<'a> {
    pub fn storages(self, host: &'a Host) -> storage::Storages<'a, 'a> {
        storage::Storages { inventory: self.inventory, facts: self.storage_facts, host }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub host: Host,
    pub origin: Origin,
    pub share: Share,
    /// The storages that no field named, and why they were chosen.
    pub storage_choices: Vec<String>,
}

/// What a host carries: its running VMs, and our machines that are about to run.
#[derive(Clone, Default)]
struct Load {
    memory: u64,
    incoming_disk: u64,
    siblings: usize,
}

/// A host that can take the VM, and how.
struct Fit<T> {
    how: T,
    /// A storage that the VM needs there has just failed.
    is_doubtful: bool,
    /// The disks would fit at their full size, and not only because they are thin.
    roomy: bool,
}

/// The best host for a new VM. Those in `failed` come last, the latest of them last of all.
pub(crate) fn choose_host(
    desired: &Desired,
    resources: Resources<'_>,
    failed: &[Host],
) -> Result<Placement, State> {
    let copies = new_vm::template_copies(desired, resources)?;
    let loads = loads(desired, resources, None);
    best(desired, resources.inventory, &loads, failed, |host, load| {
        new_vm::fit(desired, resources, &copies, host, load)
    })
}

/// How the VM would be made on `host`, or why that host cannot take it.
pub(crate) fn try_host(desired: &Desired, resources: Resources<'_>, host: &Host) -> Result<Placement, State> {
    let load = loads(desired, resources, None).remove(host).unwrap_or_default();
    check_open(desired, resources.inventory, host)?;
    Ok(new_vm::fit(desired, resources, &new_vm::template_copies(desired, resources)?, host, &load)?.how)
}

fn best<T>(
    desired: &Desired,
    inventory: &Inventory,
    loads: &BTreeMap<Host, Load>,
    failed: &[Host],
    fit: impl Fn(&Host, &Load) -> Result<Fit<T>, State>,
) -> Result<T, State> {
    let load = |host: &Host| loads.get(host).cloned().unwrap_or_default();
    let siblings_in_domain = |host: &Host| -> usize {
        // A host that is in no failure domain counts as a domain of its own.
        let domain = desired.hosts.domain_of(host);
        let is_near =
            |other: &Host| other == host || (domain.is_some() && desired.hosts.domain_of(other) == domain);
        let others = loads.iter().filter(|(other, _)| is_near(other));
        others.map(|(_, load)| load.siblings).sum()
    };
    let (mut fits, mut refusals) = (Vec::new(), Vec::new());
    for host in inventory.hosts.keys().filter(|host| desired.hosts.allow(host)) {
        match check_open(desired, inventory, host).and_then(|()| fit(host, &load(host))) {
            Ok(fit) => fits.push((host, fit)),
            Err(why) => refusals.push((host, why)),
        }
    }
    let best = fits.into_iter().min_by_key(|(host, fit)| {
        let load = load(host);
        let free = i128::from(inventory.hosts[*host].memory.unwrap_or(0)) - i128::from(load.memory);
        (
            failed.iter().rposition(|other| other == *host),
            fit.is_doubtful,
            !fit.roomy,
            siblings_in_domain(host),
            load.siblings,
            Reverse(free),
        )
    });
    best.map(|(_, fit)| fit.how).ok_or_else(|| explain(desired, inventory, refusals))
}

/// What each host carries, apart from the VM `moving`.
fn loads(desired: &Desired, resources: Resources<'_>, moving: Option<Vmid>) -> BTreeMap<Host, Load> {
    let Resources { inventory, reservations, .. } = resources;
    let count =
        || Cow::Owned(Tally::of(inventory, reservations.iter().filter(|held| Some(held.at.vmid) != moving)));
    let tally = reservations.tally(inventory).filter(|_| moving.is_none()).map_or_else(count, Cow::Borrowed);
    let hosts = tally.0.iter().map(|(host, tally)| {
        let siblings = tally.groups.get(&desired.identity.group).map_or(0, |count| *count as usize);
        (host.clone(), Load { memory: tally.memory, incoming_disk: tally.incoming_disk, siblings })
    });
    hosts.collect()
}

/// Whether the host takes any VM at all now.
fn check_open(desired: &Desired, inventory: &Inventory, host: &Host) -> Result<(), State> {
    if !inventory.is_online(host) {
        Err(State::new(Reason::HostUnreachable, "offline"))
    } else if desired.hosts.is_cordoned(host) {
        Err(full("cordoned (the PveCluster's spec.maintenance)".into()))
    } else if inventory.hosts[host].in_maintenance {
        Err(full("in HA maintenance".into()))
    } else {
        Ok(())
    }
}

fn check_size(desired: &Desired, host: &HostRow, template: &VmConfig, load: &Load) -> Result<(), State> {
    let percent = desired.max_memory_percent;
    let (cpus, memory) = (desired.hardware.cpus_with(template), desired.hardware.memory_with(template));
    if let Some(has) = host.cpus.filter(|has| *has < cpus) {
        return Err(State::invalid(format!("cpu: {cpus} are wanted, and it has {has}")));
    }
    match host.memory {
        Some(total)
            if percent > 0 && load.memory.saturating_add(memory) > total.saturating_mul(percent) / 100 =>
        {
            let [used, memory, total] = [load.memory, memory, total].map(show_size);
            Err(full(format!(
                "{used} of memory in use + {memory} wanted is above {percent}% of {total} (placement.maxMemoryPercent)"
            )))
        }
        _ => Ok(()),
    }
}

/// Proxmox takes any name for a bridge, and fails only at the start.
fn check_bridges(nics: &BTreeMap<u32, Properties>, bridges: &Bridges, host: &Host) -> Result<(), State> {
    let Some(has) = bridges.0.get(host) else { return Ok(()) };
    match nics
        .values()
        .filter_map(|nic| nic.get("bridge"))
        .find(|bridge| !has.iter().any(|name| name == bridge))
    {
        None => Ok(()),
        Some(bridge) => Err(State::invalid(format!(
            "interfaces: there is no bridge or VNet {bridge}, or the token lacks SDN.Use on it; it sees [{}]",
            has.join(", ")
        ))),
    }
}

fn full(detail: String) -> State {
    State::new(Reason::WaitingForCapacity, detail)
}

/// One state for all `refusals`. Its reason is that of the host most likely to take the VM in time.
fn explain(desired: &Desired, inventory: &Inventory, refusals: Vec<(&Host, State)>) -> State {
    let join = |names: Vec<&str>| names.join(", ");
    if refusals.is_empty() {
        let lists = desired.hosts.lists.iter();
        let lists = lists.map(|(field, hosts)| {
            format!("{field} [{}]", join(hosts.iter().map(|host| host.as_str()).collect()))
        });
        let known = join(inventory.hosts.keys().map(Host::as_str).collect());
        return State::invalid(format!(
            "none of Proxmox's hosts [{known}] is in {}",
            lists.collect::<Vec<_>>().join(" and in ")
        ));
    }
    let mut reasons = [Reason::WaitingForCapacity, Reason::HostUnreachable].into_iter();
    let reason = reasons.find(|reason| refusals.iter().any(|(_, why)| why.reason == *reason));
    let mut hosts_by_detail = BTreeMap::<_, Vec<_>>::new();
    for (host, why) in &refusals {
        hosts_by_detail.entry(&why.detail).or_default().push(host.as_str());
    }
    let lines: BTreeSet<_> =
        hosts_by_detail.into_iter().map(|(detail, hosts)| format!("{}: {detail}", join(hosts))).collect();
    let lines = lines.into_iter().collect::<Vec<_>>().join("; ");
    State::new(reason.unwrap_or(Reason::InvalidConfiguration), format!("no host can take the VM. {lines}"))
        .with_command(refusals.into_iter().find_map(|(_, why)| why.command))
}

/// The first free VMID from a random point of the range, so that other creators seldom pick the same.
pub(crate) fn choose_vmid(desired: &Desired, resources: Resources<'_>, entropy: u64) -> Result<Vmid, State> {
    let (start, end) = (*desired.vmids.start(), *desired.vmids.end());
    let from = start + (entropy % (u64::from(end.saturating_sub(start)) + 1)) as u32;
    let is_taken = |vmid: &Vmid| {
        vmid.0 == CSI_VMID
            || resources.inventory.vms.contains_key(vmid)
            || resources.reservations.holds(*vmid)
    };
    let free = (from..=end).chain(start..from).map(Vmid).find(|vmid| !is_taken(vmid));
    free.ok_or_else(|| full(format!("every VMID from {start} to {end} is taken: widen vmidRange")))
}
