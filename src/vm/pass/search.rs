//! Reading VM after VM to find the one with a machine's marker. Among thousands that outlasts a pass, so each pass
//! reads for a while, and the next goes on from there.

use std::{collections::BTreeSet, slice, time::Duration};

use crate::{
    datacenter::{Datacenter, Vm},
    proxmox::{Result, VmRef, Vmid},
    time::after,
    vm::{Record, ownership::Marker},
};

/// How long one pass searches.
const STINT: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(super) struct Search {
    read: BTreeSet<Vmid>,
    /// The VMs read so far that are marked with the machine's name.
    marked: Vec<Vm>,
}

impl Search {
    /// Those of `suspects` that are marked with the machine's name, or `None` if the search must go on in the next
    /// pass. It ends early at the machine's own VM.
    pub async fn go_on(
        &mut self,
        datacenter: &Datacenter,
        record: &Record,
        suspects: &[VmRef],
    ) -> Result<Option<Vec<Vm>>> {
        let until = after(datacenter.environment.now(), STINT);
        for at in suspects {
            if self.read.contains(&at.vmid) {
                continue;
            }
            if datacenter.environment.now() > until {
                return Ok(None);
            }
            let vm = datacenter.live_configs(slice::from_ref(at)).await?.pop();
            self.read.insert(at.vmid);
            let Some((marker, vm)) = vm.and_then(|vm| Some((Marker::of(vm.at.vmid, &vm.config)?, vm))) else {
                continue;
            };
            if marker.machine == record.owner {
                self.marked.push(vm);
            }
            if marker.is_of(record) {
                break;
            }
        }
        Ok(Some(std::mem::take(self).marked))
    }
}
