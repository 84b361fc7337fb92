//! pvestatd's samples, which lag behind the truth.
//!
//! No timer takes them. A VM is sampled just before it is changed or listed, if a period has begun
//! since the last time: nothing has touched it in between, so the result is what a timer would have seen.

use std::time::Duration;

use super::{State, Vm, drives, parse_size};

const KEPT_FOR: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Sample {
    pub name: String,
    pub template: bool,
    /// QEMU's run state, or `stopped`.
    pub status: String,
    /// `None` when stopped.
    pub uptime: Option<u64>,
    pub cpus: u64,
    pub memory: u64,
    pub disk: u64,
}

impl Sample {
    pub fn of(vm: &Vm) -> Self {
        let disk = drives(&vm.config).find(|(key, drive)| !drive.is_cdrom() && *key != "efidisk0");
        Self {
            name: vm.get("name").map_or_else(|| format!("VM {}", vm.vmid), Into::into),
            template: vm.is_template(),
            status: vm.run_state().into(),
            uptime: vm.running_since.map(|since| since.elapsed().as_secs()),
            cpus: vm.cpus(),
            memory: vm.memory_mib() << 20,
            disk: disk.and_then(|(_, disk)| parse_size(disk.get("size")?)).unwrap_or(0),
        }
    }
}

#[derive(Default)]
pub(super) struct Sampled {
    period: Option<u128>,
    /// With its time. It outlives the VM, and so shows up under a reused id.
    last: Option<(Sample, Duration)>,
}

impl State {
    pub fn sample(&mut self, vmid: u32) {
        let now = self.elapsed();
        let Some(period) = now.as_nanos().checked_div(self.timings.inventory.as_nanos()) else { return };
        let sampled = self.samples.entry(vmid).or_default();
        if sampled.period.replace(period) != Some(period)
            && let Some(vm) = self.vms.get(&vmid)
            && self.hosts.get(&vm.host).is_some_and(|host| host.is_on())
        {
            sampled.last = Some((Sample::of(vm), now));
        }
    }

    /// Whether `viewer` still has the last samples of `host` and its storages.
    pub fn has_samples(&self, viewer: &str, host: &str) -> bool {
        self.silence(viewer, host).is_none_or(|time| time < KEPT_FOR && !self.timings.inventory.is_zero())
    }

    /// Whether `viewer` has a sample of a storage on `host`. That of a failed storage is kept like any other.
    pub fn has_storage_sample(&self, viewer: &str, host: &str, storage: &str) -> bool {
        let is_new = self.storages_added.get(storage).is_some_and(|at| at.elapsed() < self.timings.inventory);
        let has_expired =
            self.outage(host, storage).is_some_and(|it| it.since.is_none_or(|at| at.elapsed() >= KEPT_FOR));
        self.has_samples(viewer, host) && !is_new && !has_expired
    }

    /// Brings every sample up to date, before they are listed.
    pub fn sample_all(&mut self) {
        if !self.timings.inventory.is_zero() {
            Vec::from_iter(self.vms.keys().copied()).into_iter().for_each(|vmid| self.sample(vmid));
        }
    }

    /// What `/cluster/resources` on `viewer` knows of a VM.
    pub fn last_sample(&self, viewer: &str, vm: &Vm) -> Option<Sample> {
        if !self.has_samples(viewer, &vm.host) {
            return None;
        }
        if self.timings.inventory.is_zero() {
            return Some(Sample::of(vm));
        }
        let (sample, taken) = self.samples.get(&vm.vmid)?.last.as_ref()?;
        (self.elapsed().saturating_sub(*taken) < KEPT_FOR).then(|| sample.clone())
    }
}
