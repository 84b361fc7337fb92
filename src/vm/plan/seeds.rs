//! Putting seeds on Proxmox's storage, and taking them off again.

use std::ops::ControlFlow::Continue;

use super::{Call, Flow, Planner, Query, need, or_wait, params};
use crate::{
    datacenter::{SeedSearch, Vm},
    proxmox::{Host, StorageRow, Volid},
    seed::{Identity, Seed},
    vm::{
        Desired,
        placement::storage::Purpose,
        record::{Attempt, Op, SeedVolume, attached_seed},
        spec::desired::hostname,
    },
};

/// Failed uploads are cleared away before there are more than this many.
const MAX_OLD_SEEDS: usize = 3;

impl Planner<'_> {
    /// The current seed, if the VM's host can read it.
    pub(super) fn usable_seed<'b>(&self, attempt: &'b Attempt) -> Flow<Option<&'b SeedVolume>> {
        let (inventory, host) = (self.inventory()?, &attempt.at.host);
        let is_shared = |seed: &SeedVolume| inventory.is_shared(host, seed.volume.storage());
        Continue(attempt.seeds.current.as_ref().filter(|seed| seed.host == *host || is_shared(seed)))
    }

    /// Whether the VM's host has no storage for a seed just now, or keeps losing uploads.
    pub(super) fn cannot_upload(&self, desired: &Desired, attempt: &Attempt) -> Flow<bool> {
        let named = desired.seed_storage.as_deref();
        let storage = self.storages(&attempt.at.host)?.choose(Purpose::Seed, named);
        Continue(storage.is_err() || attempt.seeds.litter.len() >= MAX_OLD_SEEDS)
    }

    fn seed_storage(&self, desired: &Desired, host: &Host) -> Flow<&StorageRow> {
        or_wait(self.storages(host)?.choose(Purpose::Seed, desired.seed_storage.as_deref()))
    }

    pub(super) fn upload_needs_ssh(&self, desired: &Desired, vm: &Vm) -> Flow<bool> {
        let storage = self.seed_storage(desired, &vm.at.host)?;
        need(self.observed.needs_ssh, || Query::NeedsSsh(vm.at.host.clone(), storage.name.clone()))
    }

    pub(super) fn upload_seed<T>(
        &self,
        desired: &Desired,
        attempt: &Attempt,
        vm: &Vm,
        secrets: bool,
    ) -> Flow<T> {
        let storage = self.seed_storage(desired, &vm.at.host)?;
        let file = SeedVolume::file_name(self.record.uuid, vm.at.vmid, attempt.seeds.uploads + 1, secrets);
        self.upload(desired, attempt, vm, Volid::new(&storage.name, "iso", &file))
    }

    pub(super) fn upload<T>(&self, desired: &Desired, attempt: &Attempt, vm: &Vm, volume: Volid) -> Flow<T> {
        if attempt.seeds.litter.len() >= MAX_OLD_SEEDS {
            self.delete_old_seeds(attempt, Some(vm))?;
        }
        let (uuid, host) = (self.record.uuid, &vm.at.host);
        let volume = SeedVolume { host: host.clone(), volume };
        let identity = Identity {
            instance_id: uuid,
            hostname: desired.hostname.clone(),
            provider_id: self.record.provider_id(),
            kubernetes_version: desired.identity.kubernetes_version.clone(),
            region: desired.region.clone(),
            zone: host.to_string(),
            failure_domain: desired.hosts.domain_of(host).map(str::to_owned),
        };
        let network = desired.network.for_guest(&vm.config, &attempt.leases);
        let seed = Seed { identity, network, install_agent: desired.install_agent };
        self.call(Op::Upload(volume.clone()), Call::Upload(volume, seed))
    }

    /// Swaps the seed for one without secrets. Ejecting it would make cloud-init forget its instance.
    pub(super) fn swap_in_clean_seed(&self, desired: &Desired, attempt: &Attempt, vm: &Vm) -> Flow {
        match (attached_seed(&vm.config, self.record.uuid), self.usable_seed(attempt)?) {
            // Someone has ejected it, as a live migration from local storage needs.
            (None, _) => self.note(attempt, |attempt| attempt.seeds.replace(None)),
            (Some((_, attached)), Some(seed)) if !seed.has_secrets() && seed.volume == attached => {
                Continue(())
            }
            (Some((drive, _)), Some(seed)) if !seed.has_secrets() => {
                self.configure(Op::Edit, vm, params([(&drive, &format!("{},media=cdrom", seed.volume))]))
            }
            (Some(_), _) => self.upload_seed(desired, attempt, vm, false),
        }
    }

    /// Deletes the seeds that are not current, but for one that `vm` still has attached. One that another VM has
    /// attached is let go instead.
    pub(super) fn delete_old_seeds(&self, attempt: &Attempt, vm: Option<&Vm>) -> Flow {
        let attached =
            vm.and_then(|vm| attached_seed(&vm.config, self.record.uuid)).map(|(_, volume)| volume);
        let Some(seed) = attempt.seeds.litter.iter().find(|seed| Some(&seed.volume) != attached.as_ref())
        else {
            return Continue(());
        };
        self.await_lost_request(attempt)?;
        // Any host can delete from a shared storage.
        let inventory = self.inventory()?;
        let mut rows =
            inventory.storages.iter().filter(|row| row.name == seed.volume.storage() && row.available);
        let host =
            rows.find(|row| row.shared && !inventory.is_online(&seed.host) && inventory.is_online(&row.host));
        let host = host.map_or(&seed.host, |row| &row.host);
        // A host that has left the cluster has taken its storage with it.
        if !inventory.hosts.contains_key(host)
            || (!seed.is_image() && self.is_used_by_another(attempt, seed, vm)?)
        {
            self.note(attempt, |attempt| attempt.seeds.litter.retain(|other| other != seed))?;
        }
        self.call(Op::DeleteSeed(seed.clone()), Call::DeleteVolume(host.clone(), seed.volume.clone()))
    }

    fn is_used_by_another(&self, attempt: &Attempt, seed: &SeedVolume, ours: Option<&Vm>) -> Flow<bool> {
        let search = SeedSearch {
            host: seed.host.clone(),
            volume: seed.volume.clone(),
            made_for: seed.made_for().filter(|vmid| ours.is_none_or(|vm| vm.at.vmid != *vmid)),
            uuid: self.record.uuid,
            name: hostname(self.record.owner.rsplit('/').next().unwrap_or_default()),
            memory: attempt.share.memory,
        };
        let known = self.observed.seed_user.as_ref().filter(|(volume, _)| *volume == seed.volume);
        Continue(need(known, || Query::SeedUser(search))?.1.is_some())
    }
}
