//! From a placement to a started VM: clone or import it, move its disks, configure it, attach the seed and start it.
//! Until a start may have worked, a VM that fails is given up and made again.

use std::ops::ControlFlow::{Break, Continue};

use super::{
    Call, Flow, LATER, Last, Planner, Query, Rest, SOON, Step, locked, need, or_wait, params,
    remove::FAILED_HOSTS, request::overdue, rest, with_digest,
};
use crate::{
    api::{Reason, State, source::CloneMode},
    datacenter::Vm,
    proxmox::{CloneOptions, Error, Power, VmRef, Volid},
    time::between,
    vm::{
        BootInputs, Desired,
        ownership::{Marker, Ownership},
        record::{Attempt, Boot, Discard, Op, Origin, SeedVolume, Stage, attached_seed},
        spec::{
            firewall::{self, Review},
            hardware,
            seed_drive::seed_drive,
            source::{Image, Selector, Source},
        },
    },
};

impl<'a> Planner<'a> {
    pub(super) fn create(&self, desired: &Desired, inputs: &BootInputs, attempt: &Attempt) -> Last {
        let vm = self.made(desired, attempt)?;
        if attempt.stage >= Stage::StartRequested {
            self.notice_start(attempt, vm)?;
        }
        self.unlocked(desired, attempt, vm)?;
        if attempt.stage < Stage::Configured {
            self.unprotect(vm)?;
            self.move_disks(desired, vm)?;
            self.note(attempt, |attempt| attempt.tags = desired.all_tags(attempt.own_tags_refused))?;
            let mut changes = hardware::first_changes(desired, self.record.uuid, vm);
            changes.extend(hardware::tag_changes(&vm.config, &attempt.tags));
            return self.configure(Op::Configure, vm, changes);
        }
        self.grow_root_disk(desired, attempt, vm)?;
        self.set_firewall(desired, attempt, vm)?;
        self.attach_seed(desired, inputs, attempt, vm)?;
        self.start(desired, attempt, vm)
    }

    /// The VM, once it exists and is ours.
    fn made(&self, desired: &Desired, attempt: &Attempt) -> Flow<&'a Vm> {
        if attempt.stage == Stage::Placed && !attempt.unaccounted {
            return self.make(desired, attempt);
        }
        match self.ownership(attempt)? {
            Ownership::Ours(vm, _) => {
                if locked(vm).is_none() {
                    self.note(attempt, |attempt| attempt.reach(Stage::Made))?;
                }
                Continue(vm)
            }
            Ownership::Undetermined(state) if state.reason == Reason::HostUnreachable => rest(state, LATER),
            // The VM is an unmarked stub for as long as a clone whose answer was lost is running.
            Ownership::Undetermined(_) if attempt.stage == Stage::Placed => {
                self.await_making(desired, attempt)
            }
            Ownership::Undetermined(state) => rest(state, LATER),
            // Should the lost request still arrive, only one of the two can get the VMID.
            Ownership::Absent if attempt.stage == Stage::Placed => self.make(desired, attempt),
            Ownership::Foreign if attempt.stage == Stage::Placed => self.discard(attempt, Discard::VmidTaken),
            // Once it has its seed, a person or a host that powers on may start it unseen.
            _ if attempt.stage >= Stage::StartRequested => beyond_repair(
                Reason::VMNotFound,
                format!("{} was removed, and may have booted before", attempt.at),
            ),
            _ => self.discard(attempt, Discard::Failed("the VM was removed before it had started".into())),
        }
    }

    fn await_making<T>(&self, desired: &Desired, attempt: &Attempt) -> Flow<T> {
        if self.is_overdue(attempt, desired.create_timeout) {
            return self.discard(attempt, overdue(Op::Make.doing(), desired.create_timeout));
        }
        self.busy(attempt, Op::Make.doing(), (between(attempt.placed_at, self.now) / 10).clamp(SOON, LATER))
    }

    fn make<T>(&self, desired: &Desired, attempt: &Attempt) -> Flow<T> {
        if !self.current_inventory()?.is_online(&attempt.at.host) {
            return self.discard(attempt, Discard::Failed("the host went offline".into()));
        }
        let description = Marker::new(self.record, attempt.at.vmid, false).below(&desired.notes);
        let call = match (&desired.source, &attempt.origin) {
            (Source::Template(selector, mode), Some(Origin::Template(source))) => {
                self.check_source(attempt, selector, source)?;
                let options = self.clone_options(desired, *mode, source, &attempt.at, description)?;
                Call::Clone { source: source.clone(), new: attempt.at.clone(), options }
            }
            (Source::Image(image), Some(Origin::Image { volume, storage })) => {
                self.download(attempt, image, volume)?;
                let mut config = hardware::for_import(&desired.hardware, volume, storage);
                config.extend(params([("name", &desired.hostname), ("description", &description)]));
                config.extend(desired.resource_pool.clone().map(|pool| ("pool".to_owned(), pool)));
                Call::Create(attempt.at.clone(), config)
            }
            _ => {
                return self
                    .discard(attempt, Discard::Failed("the record does not fit the spec's source".into()));
            }
        };
        if !attempt.unaccounted && !need(self.observed.is_free, || Query::IsFree(attempt.at.vmid))? {
            return self.discard(attempt, Discard::VmidTaken);
        }
        self.call(Op::Make, call)
    }

    /// Reads the template live. Placement went by a cache, and that VMID may be someone's VM by now.
    fn check_source(&self, attempt: &Attempt, selector: &Selector, source: &VmRef) -> Flow {
        match need(self.observed.source.as_ref(), || Query::Source(source.clone()))? {
            Some(template) if selector.accepts(template) => Continue(()),
            _ => self.discard(
                attempt,
                Discard::Failed(format!("the template, {source}, is changed or out of reach")),
            ),
        }
    }

    fn clone_options(
        &self,
        desired: &Desired,
        mode: CloneMode,
        source: &VmRef,
        new: &VmRef,
        description: String,
    ) -> Flow<CloneOptions> {
        let (hardware, inventory) = (&desired.hardware, self.inventory()?);
        let full = mode == CloneMode::Full;
        // Proxmox cannot clone onto another host's local storage. Those disks are moved afterwards.
        let is_direct = |storage: &String| source.host == new.host || inventory.is_shared(&new.host, storage);
        let direct = full && hardware.storage.as_ref().is_none_or(is_direct);
        Continue(CloneOptions {
            name: desired.hostname.clone(),
            description,
            pool: desired.resource_pool.clone(),
            full,
            snapshot: desired.snapshot.clone(),
            storage: hardware.storage.clone().filter(|_| direct),
            format: hardware.root_format.filter(|_| direct).map(|format| format.to_string()),
        })
    }

    fn download(&self, attempt: &Attempt, image: &Image, volume: &Volid) -> Flow {
        let host = &attempt.at.host;
        let is_shared = self.inventory()?.is_shared(host, volume.storage());
        let mut others = self.reservations.busy().filter(|other| is_shared || other.at.host == *host);
        if others.any(|other| other.downloading && other.image.as_ref() == Some(volume)) {
            return self.busy(attempt, "waiting for another machine's download of the image", SOON);
        }
        if need(self.observed.has_image, || Query::HasImage(host.clone(), volume.clone()))? {
            return Continue(());
        }
        self.call(
            Op::Download,
            Call::Download { host: host.clone(), volume: volume.clone(), download: image.download.clone() },
        )
    }

    fn unlocked(&self, desired: &Desired, attempt: &Attempt, vm: &Vm) -> Flow {
        match locked(vm) {
            None => Continue(()),
            Some(_) if attempt.stage == Stage::Placed => self.await_making(desired, attempt),
            // A locked VM cannot be destroyed either, so giving it up would gain nothing.
            Some(state) => rest(state, LATER),
        }
    }

    fn move_disks(&self, desired: &Desired, vm: &Vm) -> Flow {
        let hardware = &desired.hardware;
        let (Source::Template(_, CloneMode::Full), Some(storage)) = (&desired.source, &hardware.storage)
        else {
            return Continue(());
        };
        let is_data = |serial: Option<&str>| {
            hardware.data_disks.iter().any(|disk| Some(disk.serial.as_str()) == serial)
        };
        let mut disks = vm
            .config
            .drives()
            .into_iter()
            .filter(|drive| !drive.is_cdrom() && !is_data(drive.properties.get("serial")));
        let Some(astray) = disks.find(|disk| disk.volume().is_some_and(|volume| volume.storage() != storage))
        else {
            return Continue(());
        };
        let mut change = params([("disk", &astray.key), ("storage", storage)]);
        let format =
            hardware.root_format.filter(|_| hardware.root_disk(&vm.config).as_ref() == Some(&astray));
        change.extend(format.map(|format| ("format".to_owned(), format.to_string())));
        self.call(Op::MoveDisk, Call::MoveDisk(vm.at.clone(), with_digest(vm, change)))
    }

    fn grow_root_disk(&self, desired: &Desired, attempt: &Attempt, vm: &Vm) -> Flow {
        match (desired.hardware.root_disk(&vm.config), desired.hardware.root_size) {
            (Some(disk), Some(bytes)) if disk.size_bytes() < bytes && !attempt.grown => {
                let digest = vm.config.get("digest").map(str::to_owned);
                self.call(Op::Resize, Call::Resize { vm: vm.at.clone(), disk: disk.key, bytes, digest })
            }
            _ => Continue(()),
        }
    }

    fn set_firewall(&self, desired: &Desired, attempt: &Attempt, vm: &Vm) -> Flow {
        if attempt.firewall_warnings.is_some() || firewall::filtered_nics(desired, &vm.config).is_empty() {
            return Continue(());
        }
        let query = || Query::Firewall(vm.at.clone(), desired.security_groups.clone());
        let found = need(self.observed.firewall.as_ref(), query)?;
        match firewall::review(desired, &vm.config, &attempt.leases, found) {
            Review { changes, warnings } if changes.is_empty() => {
                self.note(attempt, |attempt| attempt.firewall_warnings = Some(warnings))
            }
            Review { changes, .. } => self.call(Op::Edit, Call::Firewall(vm.at.clone(), changes)),
        }
    }

    /// Attaches the seed and writes "start requested" on the VM: from then on, a start by anyone may join it.
    fn attach_seed(&self, desired: &Desired, inputs: &BootInputs, attempt: &Attempt, vm: &Vm) -> Flow {
        let usable = self.usable_seed(attempt)?;
        let attached = attached_seed(&vm.config, self.record.uuid);
        let is_attached =
            |seed: &SeedVolume| attached.as_ref().is_some_and(|(_, volume)| *volume == seed.volume);
        let Some(seed) = usable.filter(|seed| seed.has_secrets() || is_attached(seed)) else {
            or_wait(inputs.data.as_ref())?;
            if attempt.stage < Stage::MayHaveBooted
                && self.is_overdue(attempt, desired.create_timeout)
                && self.cannot_upload(desired, attempt)?
            {
                return self.discard(attempt, overdue("waiting to upload the seed", desired.create_timeout));
            }
            // A failed SSH copy leaves the upload readable on a host, so a seed without secrets tests the route first.
            let is_way_safe = usable.is_some() || !self.upload_needs_ssh(desired, vm)?;
            return self.upload_seed(desired, attempt, vm, is_way_safe);
        };
        self.note(attempt, |attempt| attempt.reach(Stage::StartRequested))?;
        let is_marked = Marker::of(vm.at.vmid, &vm.config).is_some_and(|marker| marker.start_requested);
        if is_marked && vm.config.flag("onboot") && is_attached(seed) {
            return Continue(());
        }
        let drive = attached.map_or_else(|| seed_drive(&vm.config), |(drive, _)| drive);
        let description = Marker::new(self.record, vm.at.vmid, true).below(&desired.notes);
        let disc = format!("{},media=cdrom", seed.volume);
        let changes = params([(&drive, &disc), ("description", &description), ("onboot", "1")]);
        self.call(Op::Edit, Call::AttachSeed(vm.at.clone(), with_digest(vm, changes)))
    }

    /// Checks whether an earlier start has worked, whatever Proxmox answered to it.
    fn notice_start(&self, attempt: &Attempt, vm: &Vm) -> Flow {
        let was_tried = attempt.stage == Stage::MayHaveBooted || attempt.start_error.is_some();
        if attempt.stage == Stage::Started
            || vm.config.is_hibernated()
            || (was_tried && self.is_running(vm)?)
        {
            self.booted(attempt, vm)
        } else {
            Continue(())
        }
    }

    pub(super) fn booted<T>(&self, attempt: &Attempt, vm: &Vm) -> Flow<T> {
        let boot = Some(Boot::first(vm, self.now));
        self.go_on_with(Attempt {
            stage: Stage::Started,
            boot,
            start_error: None,
            discard: None,
            ..attempt.clone()
        })
    }

    fn start(&self, desired: &Desired, attempt: &Attempt, vm: &Vm) -> Last {
        match &attempt.start_error {
            Some(error)
                if attempt.stage < Stage::MayHaveBooted
                    && self.may_start_elsewhere(desired, attempt, error)? =>
            {
                self.discard(attempt, Discard::Failed(error.clone()))
            }
            Some(error)
                if attempt.stage >= Stage::MayHaveBooted
                    && self.is_overdue(attempt, desired.create_timeout) =>
            {
                beyond_repair(
                    Reason::VMCreateFailed,
                    format!("{}: {error}; an earlier start may have worked", vm.at),
                )
            }
            _ => self.call(Op::Start, Call::Power(vm.at.clone(), Power::Start)),
        }
    }

    /// Whether a new VM may start where this one failed with `error`. One host may refuse a value that another takes,
    /// so each is tried once; after that the VM is kept until someone has mended the cause.
    fn may_start_elsewhere(&self, desired: &Desired, attempt: &Attempt, error: &str) -> Flow<bool> {
        if Error::from_text(error).refused_parameter().is_none() {
            return Continue(true);
        }
        let (inventory, host) = (self.inventory()?, &attempt.at.host);
        let failed = self.record.failures.as_ref().map_or(&[][..], |failures| &failures.hosts);
        let mut others = inventory.hosts.keys().filter(|other| *other != host && !failed.contains(other));
        let is_any_left = others.any(|other| inventory.is_online(other) && desired.hosts.allow(other));
        Continue(is_any_left && !failed.contains(host) && failed.len() < FAILED_HOSTS)
    }
}

fn beyond_repair<T>(reason: Reason, detail: String) -> Flow<T> {
    Break(Step::Rest(Rest { beyond_repair: true, ..Rest::new(State::new(reason, detail), 2 * LATER) }))
}
