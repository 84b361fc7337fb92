//! What our machines hold of one Proxmox cluster, including what its inventory does not show yet.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::record::{Op, Origin, Presence, Record, Seen, Share, Stage};
use crate::proxmox::{Host, VmRef, Volid};

/// Claims by machine. It is derived from the records, and so can be rebuilt.
#[derive(Clone, Debug, Default)]
pub struct Ledger {
    claims: BTreeMap<String, Claim>,
    /// The machines that wait until their host has fewer disks to copy.
    queue: BTreeMap<String, Host>,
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
    /// Where its task runs, if it has one.
    pub task_host: Option<Host>,
    /// Once it has booted: how it was last seen, and when it was proved ours.
    pub seen: Option<(Seen, Timestamp)>,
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
            task_host: vm.request.as_ref().and_then(|request| Some(request.task.as_ref()?.host())),
            seen: vm.boot.as_ref().map(|boot| (boot.seen.clone(), boot.proved_at())),
        };
        self.queue.remove(&record.owner);
        self.claims.insert(record.owner.clone(), claim);
    }

    /// Enters a record from a cache, which must not overwrite what a pass has entered.
    pub fn enter_if_unknown(&mut self, record: &Record) {
        if !self.claims.contains_key(&record.owner) {
            self.enter(record);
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
            task_host: None,
            seen: None,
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

    pub fn tasks_on(&self, host: &Host) -> usize {
        self.claims().filter(|claim| claim.task_host.as_ref() == Some(host)).count()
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

    pub fn claim_of(&self, owner: &str) -> Option<&Claim> {
        self.claims.get(owner)
    }
}
