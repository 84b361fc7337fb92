//! The part of the record that describes one try at a VM, from its placement to its removal.

use std::{collections::BTreeSet, net::IpAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Boot, Departure, Op, Presence, Request, Seeds, Share, is_default};
use crate::{
    datacenter::Reservation,
    proxmox::{Host, Inventory, VmRef, Volid},
    vm::spec::network::StaticAddress,
};

/// One try at a VM, under one VMID.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    #[serde(flatten)]
    pub at: VmRef,
    pub placed_at: Timestamp,
    /// What the VM is made from. `None` for a VM that was found by its marker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    pub share: Share,
    /// The static addresses that the guest is given.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leases: Vec<StaticAddress>,
    /// The call under way. It is stored before the call is made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Request>,
    /// A request whose answer was lost may still take effect until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub doubt_until: Option<Timestamp>,
    /// Some request to make the VM ended in a way we did not see, so an unmarked stub may be ours.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unaccounted: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub stage: Stage,
    #[serde(default, skip_serializing_if = "is_default")]
    pub seeds: Seeds,
    /// Proxmox's error, if the last start failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_error: Option<String>,
    /// The tags that we put on the VM, as opposed to those it has from elsewhere.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot: Option<Boot>,
    /// Set once the attempt is given up. What it made is then removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub discard: Option<Discard>,
    /// When the guest was asked to shut down, or else when the VM was first told to stop.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shutdown_at: Option<Timestamp>,
    /// How many shutdowns were refused, or got no answer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failed_shutdowns: u8,
    /// When a stop last succeeded. Under HA that only means that it is queued.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopped_at: Option<Timestamp>,
    /// A task that was making a disk died or ended unseen, and may have left one that the config does not name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stray_disks: bool,
    /// A storage that a destroy could not open, in its search for such disks. It is empty if Proxmox did not name it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_storage: Option<String>,
    /// The root disk has been grown. The config may not show it, if an earlier resize failed to write that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub grown: bool,
    /// The VM is gone, whether we destroyed it or found it so. Whatever has its VMID now is not ours.
    #[serde(default, skip_serializing_if = "is_default")]
    pub destroyed: bool,
    /// The storages that placement chose, and why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub storage_choices: Vec<String>,
    /// The datacenter's rules on tags have refused those for the cluster and the role.
    #[serde(default, skip_serializing_if = "is_default")]
    pub own_tags_refused: bool,
    /// What the VM's firewall would cut off, and capve cannot mend. `None` until the firewall has been checked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub firewall_warnings: Option<Vec<String>>,
    /// The hosts that the spec allowed when the VM was put under HA. It is empty from before the first call for that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ha_hosts: Option<BTreeSet<Host>>,
    /// Since when a cluster with quorum has shown the VM's host as lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_dead_since: Option<Timestamp>,
    /// Set for a VM that another provider made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adopted: Option<Adopted>,
}

/// What stays as the VM's first provider had it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adopted {
    /// The addresses that its Machine lists. They may be fewer than the VM has.
    pub addresses: Vec<IpAddr>,
}

/// How far an attempt has come. It never goes back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Placed,
    Made,
    Configured,
    /// The seed is being attached, and every start so far has provably failed.
    StartRequested,
    /// The guest may have joined a cluster. From here only Cluster API replaces it.
    MayHaveBooted,
    Started,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Origin {
    Template(VmRef),
    Image { volume: Volid, storage: String },
}

impl Origin {
    /// The host that copies the disks of a VM for `target`. A clone runs where its template is.
    pub(crate) fn copier<'a>(&'a self, target: &'a Host) -> &'a Host {
        match self {
            Self::Template(template) => &template.host,
            Self::Image { .. } => target,
        }
    }
}

/// Why an attempt was given up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Discard {
    /// Another creator got the VMID first. That is no host's fault.
    VmidTaken,
    Failed(String),
}

impl Attempt {
    pub fn new(
        at: VmRef,
        placed_at: Timestamp,
        origin: Option<Origin>,
        share: Share,
        leases: Vec<StaticAddress>,
    ) -> Self {
        Self {
            at,
            placed_at,
            origin,
            share,
            leases,
            request: None,
            doubt_until: None,
            unaccounted: false,
            stage: Stage::Placed,
            seeds: Seeds::default(),
            start_error: None,
            tags: Vec::new(),
            boot: None,
            discard: None,
            shutdown_at: None,
            failed_shutdowns: 0,
            stopped_at: None,
            stray_disks: false,
            failed_storage: None,
            grown: false,
            destroyed: false,
            storage_choices: Vec::new(),
            own_tags_refused: false,
            firewall_warnings: None,
            ha_hosts: None,
            host_dead_since: None,
            adopted: None,
        }
    }

    /// The VM's static addresses, then those that only its guest knows. It has none until it has booted.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let Some(boot) = &self.boot else { return Vec::new() };
        if let Some(adopted) = self.adopted.as_ref().filter(|adopted| !adopted.addresses.is_empty()) {
            return adopted.addresses.clone();
        }
        let fixed: Vec<_> = self.leases.iter().map(|given| given.address.addr()).collect();
        fixed.iter().chain(boot.addresses.iter().filter(|ip| !fixed.contains(ip))).copied().collect()
    }

    pub(crate) fn departure(&self) -> Option<&Departure> {
        self.boot.as_ref()?.departure.as_ref()
    }

    pub(crate) fn departure_mut(&mut self) -> Option<&mut Departure> {
        self.boot.as_mut()?.departure.as_mut()
    }

    /// Follows the VM to where a live read has found it.
    pub(crate) fn move_to(&mut self, at: &VmRef) {
        let old = std::mem::replace(&mut self.at, at.clone());
        if let Some(boot) = &mut self.boot {
            boot.former_hosts.insert(old.host);
            boot.former_hosts.remove(&at.host);
        }
    }

    /// The dead host that has what is left of the attempt: its VM, or else a seed on local storage.
    pub(crate) fn dead_host<'a>(&'a self, inventory: &'a Inventory) -> Option<&'a Host> {
        let listed = inventory.vms.get(&self.at.vmid).map(|row| &row.at.host);
        let seeds = self
            .seeds
            .all()
            .filter(|seed| self.destroyed && !inventory.is_shared(&seed.host, seed.volume.storage()));
        let mut hosts = listed.filter(|_| !self.destroyed).into_iter().chain(seeds.map(|seed| &seed.host));
        hosts.find(|host| inventory.is_dead(host))
    }

    pub fn reach(&mut self, stage: Stage) {
        self.stage = self.stage.max(stage);
    }

    /// What the attempt holds of its host, for the placement of other machines.
    pub(crate) fn reservation(&self) -> Reservation {
        let (is_wanted, boot, request) = (self.discard.is_none(), self.boot.as_ref(), self.request.as_ref());
        Reservation {
            at: self.at.clone(),
            share: self.share.clone(),
            active: is_wanted
                && boot.is_none_or(|boot| matches!(boot.seen.presence, Presence::Running | Presence::Halted)),
            making: is_wanted && self.stage == Stage::Placed,
            copier: self.origin.as_ref().map_or(&self.at.host, |origin| origin.copier(&self.at.host)).clone(),
            image: match &self.origin {
                Some(Origin::Image { volume, .. }) => Some(volume.clone()),
                _ => None,
            },
            downloading: request.is_some_and(|request| request.op == Op::Download),
            task_host: request.and_then(|request| Some(request.task.as_ref()?.host())),
            seen: boot.map(|boot| (boot.seen.clone(), boot.proved_at())),
            leaving: self.departure().is_some_and(Departure::is_under_way),
            migrating_to: self.departure().and_then(Departure::target).cloned(),
            has_lease: self.leases.is_empty()
                && boot.is_some_and(|boot| {
                    boot.seen.presence == Presence::Running && !boot.addresses.is_empty()
                }),
        }
    }
}
