//! Notes the privileges that a group of machines takes, as the dry run learns where they would go.

use super::{Case, Examiner};
use crate::{
    doctor::manifest::Group,
    proxmox::{
        Version, VmConfig,
        privileges::{Feature, Scope},
    },
    vm::{
        Desired,
        placement::{Placement, storage::Purpose},
        record::Origin,
        spec::source::Source,
    },
};

/// The first version in which a custom CPU model takes a privilege.
const CPU_MODELS_GUARDED_SINCE: Version = Version { major: 9, minor: 2 };

impl Examiner<'_, '_> {
    /// Notes the privileges that the spec needs on any host. Lacking them may be why placement fails.
    pub(super) fn note_needs(&mut self, group: &Group, desired: &Desired) {
        let image = match &desired.source {
            Source::Image(image) => Some(image),
            Source::Template(..) => None,
        };
        let wanted = [(Feature::Images, image.is_some()), (Feature::LoadBalancer, group.is_load_balancer)];
        let features: Vec<_> =
            wanted.into_iter().filter_map(|(feature, wanted)| wanted.then_some(feature)).collect();
        self.access.need_for_vms(&features, desired.resource_pool.as_deref());
        if desired.high_availability {
            self.access.need_high_availability();
        }
        for device in &desired.hardware.devices {
            self.access.need(Scope::Mappings, &[Feature::PciDevices], device.mapping.as_str());
        }
        self.note_cpu(desired.hardware.cpu_model.as_deref());
        let data_disks = desired.hardware.data_disks.iter().map(|disk| &disk.storage);
        for name in data_disks.chain([&desired.hardware.storage]).flatten() {
            self.access.need(Scope::DiskStorage, &[], name);
        }
        for host in self.hosts(desired) {
            self.access.need(Scope::Hosts, &features, host.as_str());
            let image = image.map(|image| (Purpose::Image, &image.storage));
            for (purpose, named) in image.into_iter().chain([(Purpose::Seed, &desired.seed_storage)]) {
                match named {
                    Some(name) => self.access.need(Scope::FileStorage, &[], name),
                    None => {
                        let chosen = self.choose(host, purpose, None);
                        self.access.need_file_storage(chosen.as_deref());
                    }
                }
            }
            if desired.hardware.storage.is_none() && self.choose(host, Purpose::Disk, None).is_none() {
                self.access.need_unseen_disk_storage();
            }
        }
    }

    fn note_cpu(&mut self, model: Option<&str>) {
        let custom = model.and_then(|model| model.strip_prefix("custom-"));
        if let Some(name) = custom.filter(|_| self.version >= CPU_MODELS_GUARDED_SINCE) {
            self.access.need(Scope::CpuModels, &[Feature::CustomCpus], name);
        }
    }

    /// Notes the privileges that a placement calls for, and returns the config that the VM starts with.
    pub(super) fn note_origin(&mut self, case: &Case, placement: &Placement) -> VmConfig {
        let at = match &placement.origin {
            Origin::Template(at) => at,
            Origin::Image { storage, .. } => {
                self.access.need(Scope::DiskStorage, &[], storage);
                self.note_migration(&case.desired, storage);
                return VmConfig::default();
            }
        };
        self.access.need(Scope::Templates, &[], &at.vmid.to_string());
        let config =
            case.templates.iter().find(|vm| vm.at == *at).map(|vm| vm.config.clone()).unwrap_or_default();
        self.note_cpu(config.properties("cpu").main("cputype"));
        if let Some(volume) = config.root_disk().and_then(|disk| disk.volume()) {
            let named = case.desired.hardware.storage.as_deref();
            self.access.need(Scope::DiskStorage, &[], named.unwrap_or(volume.storage()));
            self.note_migration(&case.desired, named.unwrap_or(volume.storage()));
            // For another host's local storage, the clone is made beside the template and then moved.
            let is_local =
                |name| self.inventory.storage(&placement.host, name).is_some_and(|row| !row.shared);
            if at.host != placement.host && named.is_some_and(is_local) {
                self.access.need(Scope::DiskStorage, &[], volume.storage());
            }
        }
        config
    }

    /// A drain migrates only a VM that has no PCI device, and whose `disks` another of its hosts shares.
    fn note_migration(&mut self, desired: &Desired, disks: &str) {
        let sharing = self.hosts(desired).into_iter().filter(|host| self.inventory.is_shared(host, disks));
        if sharing.count() > 1 && desired.hardware.devices.is_empty() {
            self.access.want_migration(desired.resource_pool.as_deref());
        }
    }
}
