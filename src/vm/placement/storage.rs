//! Choosing a host's storage for seeds, images and disks.

use std::cmp::Reverse;

use crate::{
    api::{Reason, State, units::GIB},
    datacenter::StorageFacts,
    proxmox::{Host, Inventory, StorageRow, privileges::FILE_STORAGE},
};

/// A storage with less room than one default disk comes after all others.
const NEARLY_FULL: u64 = 20 * GIB;

/// What a storage is wanted for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Seed,
    Image,
    Disk,
}

impl Purpose {
    /// Proxmox's content type, and the field that names the storage.
    fn content_and_field(self) -> (&'static str, &'static str) {
        match self {
            Self::Seed => ("iso", "seedStorage"),
            Self::Image => ("import", "source.image.storage"),
            Self::Disk => ("images", "storage"),
        }
    }

    fn privileges(self) -> &'static [&'static str] {
        match self {
            Self::Seed | Self::Image => &["Datastore.AllocateTemplate", "Datastore.Allocate"],
            Self::Disk => &["Datastore.AllocateSpace"],
        }
    }
}

/// The storages of one host, as a token can use them now.
#[derive(Clone, Copy)]
pub(crate) struct Storages<'a, 'b> {
    pub inventory: &'a Inventory,
    pub facts: &'b StorageFacts,
    pub host: &'b Host,
}

impl<'a> Storages<'a, '_> {
    /// The `named` storage if it serves, else the best for `purpose`.
    pub fn choose(self, purpose: Purpose, named: Option<&str>) -> Result<&'a StorageRow, State> {
        let (content, field) = purpose.content_and_field();
        let here = || self.inventory.storages.iter().filter(|storage| storage.host == *self.host);
        let serving = || here().filter(|storage| storage.takes(content));
        let others = || serving().map(|storage| storage.name.as_str()).collect::<Vec<_>>().join(", ");
        let chosen = match named {
            Some(name) => here().find(|storage| storage.name == name),
            None => serving().min_by_key(|storage| self.rank(storage, purpose)),
        };
        match (chosen, named) {
            (Some(storage), _) if !storage.takes(content) => {
                let problem = format!("{field}: storage {} does not take {content}", storage.name);
                Err(match could_take(storage, purpose) {
                    true => advise_enabling(&problem, storage, content),
                    false => State::invalid(format!("{problem}; name one that does, of [{}]", others())),
                })
            }
            (Some(storage), _) if !storage.available => {
                Err(State::new(Reason::WaitingForCapacity, format!("storage {} is not active", storage.name)))
            }
            (Some(storage), _) => Ok(storage),
            (None, Some(name)) => Err(State::invalid(format!(
                "{field}: there is no storage {name}, or the token lacks Datastore.Audit on it; for {content} it sees [{}]",
                others()
            ))),
            (None, None) => {
                let files = here().filter(|storage| purpose != Purpose::Disk && could_take(storage, purpose));
                let files = files.min_by_key(|storage| (storage.name != FILE_STORAGE, &storage.name));
                let problem = format!("{field}: the token sees no storage that takes {content}");
                Err(match files {
                    Some(storage) => advise_enabling(&problem, storage, content),
                    None => {
                        State::invalid(format!("{problem}; add one, or give the token Datastore.Audit on it"))
                    }
                })
            }
        }
    }

    /// The lower, the better. What can be used comes first, and then what lets the VM move.
    fn rank(self, storage: &StorageRow, purpose: Purpose) -> impl Ord {
        let is_open = self.facts.grants(storage, purpose.privileges());
        // Raw iSCSI lists its LUNs as images, and can make none.
        let is_raw = ["iscsi", "iscsidirect"].contains(&storage.kind.as_str());
        let is_unusable = (is_raw, !storage.available, !is_open, self.facts.has_failed(storage));
        let (is_local, is_not_ours) = (!storage.shared, storage.name != FILE_STORAGE);
        let (flaws, free) = match purpose {
            Purpose::Seed if is_open => ([is_local, is_not_ours, false, false], None),
            // The mend for a missing privilege opens the whole storage, so it is to name ours and not a backup NAS.
            Purpose::Seed | Purpose::Image => ([is_not_ours, is_local, false, false], None),
            Purpose::Disk => {
                let is_full = storage.free.is_some_and(|free| free < NEARLY_FULL);
                ([is_full, is_local, !is_for_disks(storage), storage.takes("backup")], storage.free)
            }
        };
        (is_unusable, flaws, Reverse(free), storage.name.clone())
    }
}

fn is_for_disks(storage: &StorageRow) -> bool {
    storage.content.iter().all(|content| content == "images" || content == "rootdir")
}

/// Why `storage` was chosen for `purpose`, where no field named one.
pub(crate) fn explain_choice(storage: &StorageRow, purpose: Purpose) -> String {
    let why = match (purpose, storage.shared) {
        (Purpose::Disk, true) if is_for_disks(storage) => "which is shared and meant for disks",
        (_, true) => "which is shared",
        (Purpose::Disk, false) => "since no shared storage with room takes them",
        (_, false) => "since the token can put it on no shared storage",
    };
    let what = if purpose == Purpose::Disk { "disks" } else { "seed" };
    format!("{what} on {}, {why}", storage.name)
}

/// Whether what `storage` takes now proves that its type can serve `purpose`. RBD, LVM and ZFS hold no files, a backup
/// server only backups, an ESXi source only imports, and CephFS, which is always shared, no disks.
fn could_take(storage: &StorageRow, purpose: Purpose) -> bool {
    let holds_files = ["iso", "vztmpl", "snippets"].iter().any(|content| storage.takes(content))
        || (storage.content.len() > 1 && (storage.takes("backup") || storage.takes("import")));
    match purpose {
        Purpose::Seed | Purpose::Image => holds_files,
        Purpose::Disk => storage.takes("rootdir") || (holds_files && !storage.shared),
    }
}

/// `problem`, with the command that makes `storage` take `content`.
fn advise_enabling(problem: &str, storage: &StorageRow, content: &str) -> State {
    let since = if content == "import" { " on Proxmox 8.4 or later" } else { "" };
    let command = format!("pvesm set {} --content {},{content}", storage.name, storage.content.join(","));
    State::invalid(format!("{problem}; run `{command}`{since}, or name another")).with_command(command)
}
