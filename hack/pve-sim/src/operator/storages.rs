//! What happens to storages and their volumes.

use bytes::Bytes;
use tokio::time::Instant;

use crate::Actor::Operator;
use crate::model::{Outage, Volume};
use crate::{Error, Sim};

/// The VMID under which the Proxmox CSI plugin keeps its volumes.
const CSI_VMID: u32 = 9999;

impl Sim {
    /// Whether a storage's server answers. The inventory shows it at once, as if the outage were an old one.
    pub fn set_storage_online(&self, storage: &str, online: bool) {
        let outages = &mut self.state().outages;
        outages.retain(|outage| outage.storage != storage);
        outages.extend((!online).then(|| Outage { storage: storage.into(), host: None, since: None }));
    }

    /// A storage fails now, on one host or on all, and the inventory calls it `available` for five more minutes.
    /// [`Self::set_storage_online`] mends it.
    pub fn fail_storage(&self, storage: &str, host: Option<&str>) {
        let since = Some(Instant::now());
        self.state().outages.push(Outage { storage: storage.into(), host: host.map(Into::into), since });
    }

    /// Makes a volume of VMID 9999 and attaches it as the drive `key`, as the Proxmox CSI plugin does.
    /// Returns its id. [`Self::unset_config`] detaches it.
    pub fn attach_csi_volume(&self, vmid: u32, key: &str, storage: &str, gib: u32) -> Result<String, Error> {
        self.change(|state| {
            let (host, name) =
                (state.vm(vmid)?.host.clone(), format!("vm-{CSI_VMID}-pvc-{}", state.new_uuid()));
            let volid = if state.storage(&host, storage)?.kind.holds_files() {
                format!("{storage}:{CSI_VMID}/{name}.raw")
            } else {
                format!("{storage}:{name}")
            };
            let volume = Volume { owner: Some(CSI_VMID), ..Volume::blank("images", u64::from(gib) << 30) };
            state.put_volume(&host, &volid, volume)?;
            state.set_option(vmid, &Operator, key, &format!("{volid},backup=0"))?;
            Ok(volid)
        })
    }

    /// Puts a file such as `local:iso/seed.iso` on a storage.
    pub fn add_file(&self, host: &str, volid: &str, bytes: impl Into<Bytes>) -> Result<(), Error> {
        let content = volid.split_once(':').and_then(|(_, name)| name.split_once('/'));
        let (content, _) = content
            .ok_or_else(|| Error::Invalid(format!("'{volid}' is not of the form storage:content/name")))?;
        Ok(self.state().put_volume(host, volid, Volume::file(content, bytes.into()))?)
    }

    pub fn remove_volume(&self, host: &str, volid: &str) -> Result<(), Error> {
        let mut state = self.state();
        state.volume(host, volid)?;
        state.free_volume(host, volid);
        Ok(())
    }
}
