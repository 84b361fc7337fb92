//! Where the HA manager puts a VM. It counts VMs, and looks at no storage, bridge or device.

use std::collections::{BTreeMap, BTreeSet};

use super::rules::kept_together;
use crate::model::{State, Vm};
use crate::{Affinity, HaRule};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Choice {
    /// The VM's own host, unless a group, a rule or maintenance wants another.
    Settle,
    /// A host on which it has not failed to start.
    TryNext,
}

/// The VMs that a VM's resource-affinity rules name, and that HA manages.
pub(crate) struct Peers<'a> {
    pub together: Vec<&'a Vm>,
    pub apart: Vec<&'a Vm>,
}

impl Vm {
    /// The hosts on which HA counts it: none while it is stopped, and two while it moves.
    fn occupied_hosts(&self) -> impl Iterator<Item = &String> {
        let counts = self.is_ha_managed() && self.ha_service.state != Some("stopped");
        [Some(&self.host), self.ha_service.target.as_ref()].into_iter().flatten().filter(move |_| counts)
    }
}

impl State {
    pub fn is_open_to_ha(&self, name: &str) -> bool {
        self.host(name).is_ok_and(|host| host.lost_for().is_none() && !host.in_maintenance)
            && self.has_quorum(name)
    }

    pub fn ha_peers(&self, vmid: u32) -> Peers<'_> {
        let rules = self.rules_in_force();
        let together = kept_together(&rules, [vmid].into());
        let separating = rules
            .iter()
            .filter(|rule| rule.affinity == Affinity::Apart && !rule.vmids.is_disjoint(&together));
        let apart = separating.flat_map(|rule| kept_together(&rules, &rule.vmids - &together)).collect();
        let managed = |vmids: &BTreeSet<u32>| {
            let vms = vmids.iter().filter(|other| **other != vmid).filter_map(|other| self.vm(*other).ok());
            vms.filter(|vm| vm.is_ha_managed()).collect()
        };
        Peers { together: managed(&together), apart: managed(&apart) }
    }

    /// The VMs on `host` that a negative rule keeps this one away from.
    pub fn ha_blockers(&self, vmid: u32, host: &str) -> Vec<u32> {
        let is_there = |vm: &&Vm| vm.host == host && vm.ha_service.target.is_none();
        let apart = self.ha_peers(vmid).apart.into_iter().filter(is_there);
        apart.filter(|_| self.ha_state_of_host(host) == "online").map(|vm| vm.vmid).collect()
    }

    /// The usable hosts that the VM's group or rule allows, each with its priority. `None` is the lowest.
    fn allowed_hosts(&self, vm: &Vm) -> BTreeMap<&String, Option<u32>> {
        let rules = self.rules_in_force();
        let together = kept_together(&rules, [vm.vmid].into());
        let of_rule = rules.iter().find_map(|HaRule { affinity, vmids, .. }| match affinity {
            Affinity::Hosts { hosts, strict } if !vmids.is_disjoint(&together) => Some((hosts, *strict)),
            _ => None,
        });
        let group = vm.ha_service.options.get("group").and_then(|name| self.ha_groups.get(name));
        let wish = group.map(|group| (&group.hosts, group.restricted)).or(of_rule);
        (self.hosts.keys().filter(|name| self.is_open_to_ha(name)))
            .map(|name| (name, wish.and_then(|(hosts, _)| hosts.get(name).copied())))
            .filter(|(_, priority)| priority.is_some() || wish.is_none_or(|(_, is_strict)| !is_strict))
            .collect()
    }

    fn fails_back(&self, vm: &Vm) -> bool {
        let options = &vm.ha_service.options;
        let group = options.get("group").and_then(|name| self.ha_groups.get(name));
        options.get("failback") != Some("0") && group.is_none_or(|group| !group.nofailback)
    }

    /// `None` if no host will do.
    pub fn ha_host_for(&self, vm: &Vm, choice: Choice) -> Option<String> {
        let (service, allowed, peers) = (&vm.ha_service, self.allowed_hosts(vm), self.ha_peers(vm.vmid));
        let joined = Vec::from_iter(peers.together.iter().filter_map(|peer| peer.occupied_hosts().last()));
        let company = |host: &String| joined.iter().filter(|other| **other == host).count();
        let most_company =
            joined.iter().filter(|host| self.is_open_to_ha(host)).map(|host| company(host)).max();
        let suits_peers = |host: &String| {
            most_company.is_none_or(|most| company(host) == most)
                && !peers.apart.iter().any(|peer| peer.occupied_hosts().any(|other| other == host))
        };
        let settles = choice == Choice::Settle;
        if settles && !self.fails_back(vm) && allowed.contains_key(&vm.host) && suits_peers(&vm.host) {
            return Some(vm.host.clone());
        }
        let highest = allowed.values().max()?;
        let best = allowed.iter().filter(|(_, priority)| *priority == highest).map(|(host, _)| *host);
        let best = Vec::from_iter(
            best.filter(|host| suits_peers(host) && (settles || !service.failed_hosts.contains(host))),
        );
        let load = |host: &&String| self.vms().filter(|vm| vm.occupied_hosts().last() == Some(*host)).count();
        let mut familiar = service.home.iter().chain(settles.then_some(&vm.host));
        familiar.find(|host| best.contains(host)).or_else(|| best.iter().copied().min_by_key(load)).cloned()
    }
}
