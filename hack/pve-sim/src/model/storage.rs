//! Volumes. Every one takes its full size, as if nothing were thinly provisioned.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use tokio::time::Instant;

use super::{Property, State, parse_size};
use crate::Storage;
use crate::error::{ApiError, ApiResult, fail};

#[derive(Clone, Debug, Default)]
pub(crate) struct Volume {
    pub content: String,
    pub owner: Option<u32>,
    pub size: u64,
    pub bytes: Option<Bytes>,
    /// Of a download, which has no bytes.
    pub checksum: Option<String>,
    /// Of the disk in an image, if that is not the size of the file.
    pub disk_size: Option<u64>,
    pub created: i64,
}

impl Volume {
    pub fn blank(content: &str, size: u64) -> Self {
        Self { content: content.into(), size, ..Self::default() }
    }

    pub fn file(content: &str, bytes: Bytes) -> Self {
        let size = bytes.len() as u64;
        Self { bytes: Some(bytes), ..Self::blank(content, size) }
    }
}

#[derive(Default)]
pub(crate) struct NewDisk {
    pub owner: u32,
    pub size: u64,
    pub format: Option<String>,
    pub cloud_init: bool,
    /// The template's volume, for a linked clone.
    pub base: Option<String>,
}

impl NewDisk {
    pub fn new(owner: u32, size: u64) -> Self {
        Self { owner, size, ..Self::default() }
    }
}

/// A storage that does not answer.
pub(crate) struct Outage {
    pub storage: String,
    /// `None` is every host.
    pub host: Option<String>,
    /// `None` is so long ago that its last sample has expired.
    pub since: Option<Instant>,
}

/// A storage, and the host whose copy of it this is unless it is shared.
pub(super) type Place = (String, Option<String>);

#[derive(Default)]
pub(super) struct Store {
    volumes: BTreeMap<String, Volume>,
    by_owner: BTreeSet<(u32, String)>,
    used: u64,
}

pub(crate) fn storage_of(volid: &str) -> &str {
    volid.split_once(':').map_or(volid, |(storage, _)| storage)
}

impl State {
    pub fn storage(&self, host: &str, name: &str) -> ApiResult<&Storage> {
        match self.storages.get(name) {
            None => fail!("storage '{name}' does not exist"),
            Some(storage) if !storage.is_on(host) => {
                fail!("storage '{name}' is not available on node '{host}'")
            }
            Some(storage) => Ok(storage),
        }
    }

    pub fn outage(&self, host: &str, storage: &str) -> Option<&Outage> {
        self.outages
            .iter()
            .find(|it| it.storage == storage && it.host.as_ref().is_none_or(|name| name == host))
    }

    /// As [`Self::storage`], for a call that opens it.
    pub fn active_storage(&self, host: &str, name: &str) -> ApiResult<&Storage> {
        let storage = self.storage(host, name)?;
        if self.outage(host, name).is_some() {
            fail!("storage '{name}' is not online");
        }
        Ok(storage)
    }

    /// Where a volume is in a host's file system.
    pub fn path_of(&self, volid: &str) -> String {
        let (storage, name) = volid.split_once(':').unwrap_or_default();
        let mut parts = name.rsplit('/');
        let (file, folder) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        let Some(directory) =
            self.storages.get(storage).filter(|it| it.kind.holds_files()).map(Storage::directory)
        else {
            return format!("/dev/{storage}/{file}");
        };
        match folder {
            "iso" => format!("{directory}/template/iso/{file}"),
            "vztmpl" => format!("{directory}/template/cache/{file}"),
            "import" => format!("{directory}/import/{file}"),
            vmid => format!("{directory}/images/{vmid}/{file}"),
        }
    }

    /// Makes the volume of a drive that is written as Proxmox prints it, with a name and a size.
    pub(super) fn put_named_disk(&mut self, host: &str, drive: &Property) -> ApiResult<()> {
        let file = drive.head.rsplit([':', '/']).next().unwrap_or_default();
        let named = file.strip_prefix("vm-").or(file.strip_prefix("base-"));
        let owner = named.and_then(|rest| rest.split('-').next()?.parse().ok());
        if owner.is_none() || self.volume(host, &drive.head).is_ok() {
            return Ok(());
        }
        let size = drive.get("size").and_then(parse_size).unwrap_or(4 << 20);
        self.put_volume(host, &drive.head, Volume { owner, ..Volume::blank("images", size) })
    }

    fn place(&self, host: &str, storage: &str) -> ApiResult<Place> {
        Ok((storage.into(), (!self.storage(host, storage)?.shared).then(|| host.into())))
    }

    fn store(&self, host: &str, storage: &str) -> Option<&Store> {
        self.stores.get(&self.place(host, storage).ok()?)
    }

    /// Bytes used, and bytes in all.
    pub fn usage(&self, host: &str, storage: &Storage) -> (u64, u64) {
        let total = storage.size_gib.saturating_mul(1 << 30);
        (self.store(host, &storage.name).map_or(0, |store| store.used), total)
    }

    pub fn volume(&self, host: &str, volid: &str) -> ApiResult<&Volume> {
        self.storage(host, storage_of(volid))?;
        let volume = self.store(host, storage_of(volid)).and_then(|store| store.volumes.get(volid));
        volume.ok_or_else(|| ApiError::failed(format!("volume '{volid}' does not exist")))
    }

    pub fn volumes(&self, host: &str, storage: &str) -> impl Iterator<Item = (&String, &Volume)> {
        self.store(host, storage).into_iter().flat_map(|store| &store.volumes)
    }

    pub fn all_volumes(&self) -> impl Iterator<Item = (Option<&str>, &str, &Volume)> {
        self.stores.iter().flat_map(|((_, host), store)| {
            store.volumes.iter().map(|(volid, volume)| (host.as_deref(), volid.as_str(), volume))
        })
    }

    /// Those that `host` can see.
    pub fn volumes_owned_by(&self, host: &str, vmid: u32) -> Vec<String> {
        let stores = self.storages.keys().filter_map(|storage| self.store(host, storage));
        let owned =
            stores.flat_map(|store| store.by_owner.range((vmid, String::new())..(vmid + 1, String::new())));
        owned.map(|(_, volid)| volid.clone()).collect()
    }

    /// Overwrites a volume of that name.
    pub fn put_volume(&mut self, host: &str, volid: &str, volume: Volume) -> ApiResult<()> {
        let storage = self.active_storage(host, storage_of(volid))?;
        let (used, total) = self.usage(host, storage);
        let replaced = self.volume(host, volid).map_or(0, |old| old.size);
        if volume.size > total - (used - replaced) {
            fail!("unable to create '{volid}': No space left on device");
        }
        let (place, created) = (self.place(host, storage_of(volid))?, self.unix_time());
        self.free_volume(host, volid);
        let store = self.stores.entry(place).or_default();
        store.used += volume.size;
        store.by_owner.extend(volume.owner.map(|owner| (owner, volid.to_owned())));
        store.volumes.insert(volid.into(), Volume { created, ..volume });
        Ok(())
    }

    pub fn free_volume(&mut self, host: &str, volid: &str) {
        let Ok(place) = self.place(host, storage_of(volid)) else { return };
        let Some(store) = self.stores.get_mut(&place) else { return };
        let Some(volume) = store.volumes.remove(volid) else { return };
        store.used -= volume.size;
        if let Some(owner) = volume.owner {
            store.by_owner.remove(&(owner, volid.into()));
        }
    }

    /// Returns the new volume's id, named as that kind of storage would name it.
    pub fn allocate(&mut self, host: &str, storage: &str, disk: NewDisk) -> ApiResult<String> {
        let NewDisk { owner, size, format, cloud_init, base } = disk;
        let spec = self.storage(host, storage)?;
        if !spec.takes("images") {
            fail!("storage '{storage}' does not support vm images");
        }
        let owned = self.volumes_owned_by(host, owner);
        let taken =
            |stem: &str| owned.iter().any(|volid| storage_of(volid) == storage && has_stem(volid, stem));
        let stem = if cloud_init {
            format!("-{owner}-cloudinit")
        } else {
            (0..=owned.len())
                .map(|n| format!("-{owner}-disk-{n}"))
                .find(|stem| !taken(stem))
                .unwrap_or_default()
        };
        if taken(&stem) {
            fail!("disk image 'vm{stem}' already exists");
        }
        let name = match format.as_deref() {
            format if spec.kind.holds_files() => format!("{owner}/vm{stem}.{}", format.unwrap_or("qcow2")),
            None | Some("raw") => format!("vm{stem}"),
            Some(format) => fail!("unsupported format '{format}'"),
        };
        let volid = base.map_or_else(|| format!("{storage}:{name}"), |base| format!("{base}/{name}"));
        self.put_volume(host, &volid, Volume { owner: Some(owner), ..Volume::blank("images", size) })?;
        Ok(volid)
    }

    /// A disk for the copy of another. A format that the storage cannot hold gives way to its default.
    pub fn allocate_copy(
        &mut self,
        host: &str,
        storage: &str,
        source: &str,
        disk: NewDisk,
    ) -> ApiResult<String> {
        let holds_files = self.storage(host, storage)?.kind.holds_files();
        let size = self.volume(host, source)?.size;
        self.allocate(host, storage, NewDisk { size, format: disk.format.filter(|_| holds_files), ..disk })
    }

    pub fn has_linked_clones(&self, host: &str, base: &str) -> bool {
        let prefix = format!("{base}/");
        let next =
            self.store(host, storage_of(base)).and_then(|store| store.volumes.range(prefix.clone()..).next());
        next.is_some_and(|(volid, _)| volid.starts_with(&prefix))
    }

    pub(super) fn make_base_volume(&mut self, host: &str, volid: &str) -> ApiResult<String> {
        let volume = self.volume(host, volid)?.clone();
        let base = volid.replace(":vm-", ":base-").replace("/vm-", "/base-");
        self.free_volume(host, volid);
        self.put_volume(host, &base, volume)?;
        Ok(base)
    }

    pub fn move_local_volumes(&mut self, vmid: u32, from: &str, to: &str) -> ApiResult<()> {
        let owned = self.volumes_owned_by(from, vmid);
        owned.iter().try_for_each(|volid| self.storage(to, storage_of(volid)).map(|_| ()))?;
        for volid in owned {
            if self.place(from, storage_of(&volid))? != self.place(to, storage_of(&volid))? {
                self.put_volume(to, &volid, self.volume(from, &volid)?.clone())?;
                self.free_volume(from, &volid);
            }
        }
        Ok(())
    }
}

fn has_stem(volid: &str, stem: &str) -> bool {
    volid.ends_with(stem) || volid.rsplit_once('.').is_some_and(|(name, _)| name.ends_with(stem))
}
