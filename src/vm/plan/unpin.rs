//! Taking the seed off local storage, where it is all that keeps a VM from migrating.
//!
//! Where no shared storage takes ISOs, as on Ceph without CephFS, the seed without secrets becomes a small disk beside
//! the VM's others. The guest finds it by its label, as it found the CD, and so keeps its identity.

use std::ops::ControlFlow::Continue;

use super::{Flow, Planner, params};
use crate::{
    datacenter::Vm,
    proxmox::{Properties, Volid},
    vm::{
        Desired,
        placement::storage::Purpose,
        record::{Attempt, Boot, Op, Pin, SeedVolume, attached_seed},
        spec::{
            hardware::EMPTY_CD,
            seed_drive::{SEED_DISK_SERIAL, has_seed_disk, seed_disk_drive},
        },
    },
};

impl Planner<'_> {
    pub(super) fn unpin_seed(&self, desired: &Desired, attempt: &Attempt, boot: &Boot) -> Flow {
        let is_due = matches!(boot.pins[..], [Pin::Seed(_)])
            && boot.has_come_up(desired, self.now)
            && attempt.seeds.stays.is_none()
            && self.inventory()?.hosts.len() > 1;
        if !is_due {
            return self.note(attempt, |attempt| attempt.seeds.drop_image());
        }
        let storages = self.storages(&attempt.at.host)?;
        let is_shared = |named| storages.choose(Purpose::Seed, named).is_ok_and(|storage| storage.shared);
        let vm = self.changeable(attempt)?;
        match attached_seed(&vm.config, self.record.uuid) {
            None => Continue(()),
            Some((drive, _)) if has_seed_disk(&vm.config) => {
                self.configure(Op::Edit, vm, params([(&drive, EMPTY_CD)]))
            }
            Some(_) if is_shared(desired.seed_storage.as_deref()) => {
                self.upload_seed(desired, attempt, vm, false)
            }
            Some(_) if is_shared(None) && !desired.high_availability => {
                self.leave_seed(attempt, "seedStorage names a local storage, although a shared one would do")
            }
            Some(_) => self.make_seed_disk(desired, attempt, vm),
        }
    }

    fn make_seed_disk(&self, desired: &Desired, attempt: &Attempt, vm: &Vm) -> Flow {
        let root = vm.config.root_disk().and_then(|disk| disk.volume());
        let Some((drive, root)) = seed_disk_drive(&vm.config).zip(root) else {
            return self.leave_seed(
                attempt,
                "no shared storage takes ISOs, and no VirtIO disk can be plugged into the VM",
            );
        };
        if let Some(image) = &attempt.seeds.image {
            let disk = Properties::default()
                .with_main("file", format!("{}:0", root.storage()))
                .with("import-from", &image.volume)
                .with("serial", SEED_DISK_SERIAL)
                .with_if("backup", desired.hardware.backup.map(u8::from));
            return self.configure(Op::ImportSeed, vm, params([(&drive, &disk.to_string())]));
        }
        let Ok(storage) = self.storages(&vm.at.host)?.choose(Purpose::Image, None) else {
            let why = "no shared storage takes ISOs, and making a disk of it needs one for imports (Proxmox 8.4 or later)";
            return self.leave_seed(attempt, why);
        };
        let file = SeedVolume::image_name(self.record.uuid, vm.at.vmid, attempt.seeds.uploads + 1);
        self.upload(desired, attempt, vm, Volid::new(&storage.name, "import", &file))
    }

    fn leave_seed(&self, attempt: &Attempt, why: &str) -> Flow {
        self.note(attempt, |attempt| attempt.seeds.stays = Some(why.to_owned()))
    }
}
