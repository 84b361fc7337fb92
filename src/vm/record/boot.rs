//! The part of the record that describes a VM after its first start.

use std::{collections::BTreeSet, net::IpAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Departure, Pin, Presence, Seen, is_default};
use crate::{
    api::{
        machine::BootstrapCheck,
        report::{Report, Verdict},
    },
    bootstrap::Witness,
    datacenter::Vm,
    proxmox::Host,
    time::after,
    vm::spec::{desired::Desired, network::macs},
};

/// What is known of a VM that has started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Boot {
    pub at: Timestamp,
    pub seen: Seen,
    /// When the VM was last proved ours after a later power-on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proved_at: Option<Timestamp>,
    /// While the VM is halted: the storages that its disks are on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub storages: Vec<String>,
    /// The MAC addresses of its NICs, by which the guest's own addresses are told from a CNI's.
    #[serde(default)]
    pub macs: Vec<String>,
    /// The addresses that the guest agent reported.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpAddr>,
    /// The guest has been restarted, and is asked for its addresses again until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readdress_until: Option<Timestamp>,
    /// The latest report. A final one is never judged again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub report: Option<Report>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub witness: Witness,
    /// The guest gave no proof of success, and its Node was accepted as proof instead.
    #[serde(default, skip_serializing_if = "is_default")]
    pub accepted: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub timed_out: bool,
    /// The machine had a Node before it had a verdict. During a move the Machine's nodeRef is briefly empty.
    #[serde(default, skip_serializing_if = "is_default")]
    pub had_node: bool,
    /// The bootstrap data is for a role that never becomes a Node, such as a k0s controller.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_no_kubelet: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lost_address: Option<LostAddress>,
    /// What kept the VM from migrating when its config was last read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pins: Vec<Pin>,
    /// The other hosts that the VM has run on, which its Node's labels may still name.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub former_hosts: BTreeSet<Host>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub departure: Option<Departure>,
}

/// The DHCP address that a control-plane machine was set up with, and no longer has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LostAddress {
    pub address: IpAddr,
    pub since: Timestamp,
    /// The address has stayed away, and Cluster API finds the machine unhealthy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_fatal: bool,
}

impl Boot {
    /// Of a VM that is first seen running at `now`.
    pub(crate) fn first(vm: &Vm, now: Timestamp) -> Self {
        Self {
            at: now,
            seen: Seen::of(vm, true),
            storages: Vec::new(),
            macs: macs(&vm.config),
            addresses: Vec::new(),
            readdress_until: None,
            report: None,
            witness: Default::default(),
            accepted: false,
            timed_out: false,
            proved_at: None,
            had_node: false,
            has_no_kubelet: false,
            lost_address: None,
            pins: Vec::new(),
            former_hosts: Default::default(),
            departure: None,
        }
    }

    /// When the VM's present run was first known to be ours.
    pub fn proved_at(&self) -> Timestamp {
        self.proved_at.unwrap_or(self.at)
    }

    /// Whether the guest may still need its bootstrap data. Once it does not, the seed's secrets leave storage.
    pub(crate) fn needs_data(&self, desired: &Desired, now: Timestamp) -> bool {
        let node_decides = self.timed_out || desired.check == BootstrapCheck::None;
        let has_read_it = desired.has_node() || self.data_expires(desired).is_some_and(|at| now >= at);
        !(self.verdict().is_final() || self.accepted || (node_decides && has_read_it))
    }

    /// Whether the bootstrap is over, and has not failed.
    pub(crate) fn has_come_up(&self, desired: &Desired, now: Timestamp) -> bool {
        !self.needs_data(desired, now) && self.verdict() != Verdict::Failed
    }

    /// No Node will show that a machine without a kubelet has read its data, so one whole time-out of running does.
    pub(crate) fn data_expires(&self, desired: &Desired) -> Option<Timestamp> {
        let is_counting = self.has_no_kubelet && self.seen.presence == Presence::Running;
        is_counting.then(|| after(self.proved_at(), desired.bootstrap_timeout))
    }

    /// The lost DHCP address, if its loss has failed the machine.
    pub(crate) fn fatally_lost_address(&self) -> Option<IpAddr> {
        self.lost_address.as_ref().filter(|lost| lost.is_fatal).map(|lost| lost.address)
    }

    pub fn verdict(&self) -> Verdict {
        self.report.as_ref().map_or(Verdict::Pending, |report| report.verdict)
    }
}
