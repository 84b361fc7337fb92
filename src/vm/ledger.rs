//! What our machines hold of one Proxmox cluster, including what its inventory does not show yet.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::record::{Boot, Op, Origin, Presence, Record, Share, Stage};
use crate::proxmox::{Host, VmRef, Volid};

/// Claims by machine. It is derived from the records, and so can be rebuilt.
#[derive(Clone, Debug, Default)]
pub struct Ledger {
    claims: BTreeMap<String, Claim>,
    /// The machines that wait until their host has fewer disks to copy.
    queue: BTreeMap<String, Host>,
    /// The Clusters whose machines have been entered from a cache.
    surveyed: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub at: VmRef,
    pub share: Share,
    /// It runs, or is about to.
    pub active: bool,
    /// Its disks are still being copied.
    pub making: bool,
    pub image: Option<Volid>,
    pub downloading: bool,
    /// When it was last known to be ours, if it runs.
    pub proved_at: Option<Timestamp>,
}

impl Ledger {
    pub fn enter(&mut self, record: &Record) {
        let Some(vm) = &record.vm else { return self.forget(&record.owner) };
        let image = match &vm.origin {
            Some(Origin::Image { volume, .. }) => Some(volume.clone()),
            _ => None,
        };
        let claim = Claim {
            at: vm.at.clone(),
            share: vm.share.clone(),
            active: vm.discard.is_none()
                && vm.boot.as_ref().is_none_or(|boot| boot.seen.presence == Presence::Running),
            making: vm.discard.is_none() && vm.stage == Stage::Placed,
            image,
            downloading: vm.request.as_ref().is_some_and(|request| request.op == Op::Download),
            proved_at: vm.boot.as_ref().and_then(Boot::running_as_of),
        };
        self.queue.remove(&record.owner);
        self.claims.insert(record.owner.clone(), claim);
    }

    /// Enters a Cluster's records from a cache, once. They must not overwrite what a pass has entered.
    pub fn survey(&mut self, cluster: String, records: impl FnOnce() -> Vec<Record>) {
        if self.surveyed.insert(cluster) {
            for record in records() {
                if !self.claims.contains_key(&record.owner) {
                    self.enter(&record);
                }
            }
        }
    }

    /// Has a machine that is held up give its turn at copying to others. Says whether it had one.
    pub fn stand_aside(&mut self, owner: &str) -> bool {
        self.claims.get_mut(owner).is_some_and(|claim| {
            claim.downloading = false;
            std::mem::take(&mut claim.making)
        })
    }

    /// Enters a download that is planned, and not yet in the record.
    pub fn enter_download(&mut self, owner: &str) {
        self.claims.get_mut(owner).into_iter().for_each(|claim| claim.downloading = true);
    }

    /// Enters a VM that a dry run has placed.
    pub fn suppose(&mut self, at: VmRef, share: Share) {
        let claim = Claim {
            at,
            share,
            active: true,
            making: false,
            image: None,
            downloading: false,
            proved_at: None,
        };
        self.claims.insert(claim.at.to_string(), claim);
    }

    pub fn forget(&mut self, owner: &str) {
        self.claims.remove(owner);
        self.queue.remove(owner);
    }

    pub fn is_making(&self, owner: &str) -> bool {
        self.claims.get(owner).is_some_and(|claim| claim.making)
    }

    pub fn enqueue(&mut self, owner: &str, host: &Host) {
        self.queue.insert(owner.to_owned(), host.clone());
    }

    /// Takes the first machine of each host out of the queue.
    pub fn call_next(&mut self) -> Vec<String> {
        let mut hosts = BTreeSet::new();
        self.queue.extract_if(.., |_, host| hosts.insert(host.clone())).map(|(owner, _)| owner).collect()
    }

    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.claims.values()
    }

    pub fn by_owner(&self) -> impl Iterator<Item = (&String, &Claim)> {
        self.claims.iter()
    }
}
