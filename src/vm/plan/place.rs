//! Before there is a VMID: finding a VM that the record has lost, or placing a new one.

use std::{
    ops::ControlFlow::{Break, Continue},
    time::Duration,
};

use super::{Flow, LATER, Last, Planner, Query, Rest, SOON, Step, need, or_wait, rest};
use crate::{
    api::{Reason, State},
    datacenter::{Devices, Vm},
    proxmox::{Host, VmRef, VmRow},
    time::{after, back_off},
    vm::{
        BootInputs, Desired, Goal,
        ownership::Marker,
        placement::{self, Placement, Resources},
        record::{Attempt, Share, Stage, provider_id},
        spec::{desired::hostname, firewall, source::Source},
    },
};

const FIRST_BACK_OFF: Duration = Duration::from_secs(5);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(5 * 60);
/// How soon a search for a lost VM is repeated. Each one reads every VM's config.
const SEARCH_AGAIN: Duration = Duration::from_secs(5 * 60);
/// A machine that waits to copy its disks is woken for its turn. If that is fewer turns away than this, it also looks
/// by itself now and then. Thousands that did so would leave no time for those whose turn it is.
const NEAR_TURNS: usize = 8;

impl Planner<'_> {
    /// Adopts the VM that carries this machine's marker. There is one if the record was lost, or was
    /// restored from before its last attempt.
    pub(super) fn find_by_marker(&self) -> Flow {
        let (group, addresses) = match self.goal {
            Goal::Exist(desired, inputs) => (desired.identity.group.clone(), inputs.leases.as_deref().ok()),
            Goal::Gone => (String::new(), None),
        };
        let hostname = hostname(self.record.owner.rsplit('/').next().unwrap_or_default());
        let inventory = self.current_inventory()?;
        if !self.record.lost && !self.observed.inventory.as_ref().is_some_and(|it| it.has_vm_named(&hostname))
        {
            return Continue(());
        }
        let is_namesake =
            |row: &VmRow| row.name.as_ref() == Some(&hostname) && inventory.is_online(&row.at.host);
        let rows = inventory.vms.values().filter(|row| !row.is_container && !row.is_template);
        let mut rows: Vec<_> = rows.filter(|row| self.record.lost || is_namesake(row)).collect();
        if rows.is_empty() {
            return Continue(());
        }
        if self.observed.is_searching {
            let reason =
                if matches!(self.goal, Goal::Gone) { Reason::Deleting } else { Reason::VMOwnershipUnclear };
            let detail = "the record annotation is gone, so each VM is being read for this machine's marker";
            return rest(State::new(reason, detail), SOON);
        }
        // The VM most likely still has its name, and is not one that another machine holds.
        rows.sort_by_key(|row| {
            (!is_namesake(row), self.reservations.holds(row.at.vmid), row.running != Some(true))
        });
        let (online, offline): (Vec<VmRef>, _) =
            rows.iter().map(|row| row.at.clone()).partition(|at| inventory.is_online(&at.host));
        let suspects = need(self.observed.suspects.as_ref(), || Query::Suspects(online))?;
        let marked = || suspects.iter().filter_map(|vm| Some((vm, Marker::of(vm.at.vmid, &vm.config)?)));
        if let Some((vm, _)) = marked().find(|(_, marker)| marker.is_of(self.record)) {
            let share = Share { group, memory: vm.config.memory_bytes(), ..Share::default() };
            let attempt =
                Attempt::new(vm.at.clone(), self.now, None, share, addresses.unwrap_or_default().to_vec());
            return self.go_on_with(Attempt { stage: Stage::Made, ..attempt });
        }
        // A VM that is marked with our name and another UUID may be this machine's from before a restore, or a
        // namesake's in another management cluster.
        let twin = marked().find(|(_, marker)| marker.machine == self.record.owner);
        if let (Some((vm, marker)), Goal::Exist(..)) = (twin, self.goal) {
            let detail = format!(
                "{} is marked as this machine's, under another UUID. If this object was restored from before that VM \
                 was made, set spec.providerID to {}. Else remove that VM, or use another name",
                vm.at,
                provider_id(marker.uuid)
            );
            return rest(State::new(Reason::VMOwnershipUnclear, detail), LATER);
        }
        match offline.first() {
            Some(at) => {
                let detail = format!(
                    "the record annotation is gone, and the VM may be on {}, which is offline",
                    at.host
                );
                rest(State::new(Reason::HostUnreachable, detail), SEARCH_AGAIN)
            }
            None => Continue(()),
        }
    }

    pub(super) fn place(&self, desired: &Desired, inputs: &BootInputs) -> Last {
        if self.record.lost {
            let detail = "spec.providerID is set, but there is no record annotation and no VM has this machine's \
                          marker: delete the Machine, and never set providerID by hand";
            return rest(State::new(Reason::VMNotFound, detail), SEARCH_AGAIN);
        }
        or_wait(inputs.data.as_ref())?;
        let addresses = or_wait(inputs.leases.as_ref())?;
        self.back_off()?;

        if !desired.security_groups.is_empty() {
            let existing = need(self.observed.security_groups.as_ref(), || Query::SecurityGroups)?;
            or_wait(firewall::check_groups(desired, existing))?;
        }
        let failed = self.record.failures.as_ref().map_or(&[][..], |failures| &failures.hosts);
        let Placement { host, origin, share, storage_choices } = or_wait(self.choose_host(desired, failed)?)?;

        // Copies that run side by side contend for the storage's lock, and all get slower.
        let copier = origin.copier(&host);
        let far_back = self.creates_per_host.saturating_mul(NEAR_TURNS);
        let ahead = self.reservations.copies_before(&self.record.owner, copier, far_back);
        if ahead >= self.creates_per_host {
            let state = State::new(Reason::VMCreating, "waiting for other VMs' disks to be copied first");
            let wake_in = (ahead < far_back).then_some(4 * LATER);
            return Break(Step::Queue(
                copier.clone(),
                Rest { state: Some(state), wake_in, beyond_repair: false },
            ));
        }
        let vmid = or_wait(placement::choose_vmid(
            desired,
            self.resources(&[], &Devices::default())?,
            self.entropy,
        ))?;
        let attempt = Attempt::new(VmRef { host, vmid }, self.now, Some(origin), share, addresses.clone());
        self.go_on_with(Attempt { storage_choices, ..attempt })
    }

    /// Where a new VM would go.
    pub(super) fn choose_host(&self, desired: &Desired, failed: &[Host]) -> Flow<Result<Placement, State>> {
        let (inventory, no_devices) = (self.inventory()?, Devices::default());
        let templates = match &desired.source {
            Source::Template(selector, _) => {
                need(self.observed.templates.as_deref(), || Query::Templates(selector.candidates(inventory)))?
            }
            Source::Image(_) => &[],
        };
        let devices = match &desired.hardware.devices[..] {
            [] => &no_devices,
            wanted => need(self.observed.devices.as_ref(), || {
                Query::Devices(wanted.iter().map(|device| device.mapping.to_string()).collect())
            })?,
        };
        Continue(placement::choose_host(desired, self.resources(templates, devices)?, failed))
    }

    pub(super) fn resources<'b>(&'b self, templates: &'b [Vm], devices: &'b Devices) -> Flow<Resources<'b>> {
        let (inventory, storage_facts, bridges) = (self.inventory()?, self.storage_facts()?, self.bridges()?);
        Continue(Resources {
            inventory,
            templates,
            devices,
            reservations: self.reservations,
            storage_facts,
            bridges,
        })
    }

    fn back_off(&self) -> Flow {
        let Some(failures) = &self.record.failures else { return Continue(()) };
        let retry_at = after(failures.at, back_off(failures.count, FIRST_BACK_OFF, LONGEST_BACK_OFF));
        if retry_at <= self.now {
            return Continue(());
        }
        let place = failures.hosts.last().map(|host| format!(" on {host}")).unwrap_or_default();
        let detail =
            format!("attempt {}{place}: {}; it will be made again", failures.count, failures.message);
        rest(State::new(Reason::VMCreateFailed, detail), self.until(retry_at).min(4 * LATER))
    }
}
