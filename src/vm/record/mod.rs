//! The record: what capve must remember of a machine through a crash, a move and a restore. It is stored as one
//! versioned JSON annotation on the PveMachine, and written before each call that cannot be repeated.
//!
//! Users have records stored, so a new field needs a default, and none may be renamed or change its meaning.

mod attempt;
mod boot;
mod departure;
mod pin;
mod request;
mod seeds;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use self::{
    attempt::{Adopted, Attempt, Discard, Origin, Stage},
    boot::{Boot, LostAddress},
    departure::{Departure, FailedMigration, Progress},
    pin::Pin,
    request::{Op, Request},
    seeds::{SeedVolume, Seeds, attached_seed},
};
pub use crate::datacenter::{Presence, Seen, Share};
use crate::{datacenter::Reservation, proxmox::Host};

const VERSION: u32 = 1;
const PROVIDER_ID_PREFIX: &str = "proxmox://";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub(super) version: u32,
    /// `namespace/name`, so that a copy of the object does not inherit its VM.
    pub owner: String,
    /// The UUID in the providerID, in SMBIOS and in cloud-init's instance-id. It is the same in every attempt.
    pub uuid: Uuid,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failures: Option<Failures>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vm: Option<Attempt>,
    /// The machine's failure is listed on its PveCluster, and it is to be replaced from this time on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replace_at: Option<Timestamp>,
    /// The machine had a record once. Its VM is to be found by its marker, and none is to be made.
    #[serde(skip)]
    pub lost: bool,
}

/// The attempts that were given up before first boot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failures {
    pub count: u32,
    /// When the last attempt was cleaned up.
    pub at: Timestamp,
    pub message: String,
    /// The hosts that the attempts were on, the latest last.
    pub hosts: Vec<Host>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RecordError {
    #[error("the record annotation is damaged ({0}): remove it, and the VM is found again by its marker")]
    Damaged(String),
    #[error("the record annotation has format {0}, from a later release of capve: upgrade")]
    Newer(u32),
    #[error("this is a copy of {0}: make it again without the record annotation and spec.providerID")]
    Copied(String),
    #[error(
        "spec.providerID must be left for the controller to set, and is not of the form proxmox://<uuid>"
    )]
    ForeignProviderId,
}

impl Record {
    pub fn new(owner: String, uuid: Uuid) -> Self {
        Self { version: VERSION, owner, uuid, failures: None, vm: None, replace_at: None, lost: false }
    }

    /// The record of the machine `owner`, or `None` if the machine is new. The annotation and the providerID are
    /// stored in one write, so a providerID alone means that the annotation was lost.
    pub fn load(
        owner: &str,
        annotation: Option<&str>,
        provider_id: Option<&str>,
    ) -> Result<Option<Self>, RecordError> {
        match (annotation, provider_id) {
            (Some(text), _) => Self::decode(text, owner).map(Some),
            (None, Some(id)) => {
                let uuid = uuid_of(id).ok_or(RecordError::ForeignProviderId)?;
                Ok(Some(Self { lost: true, ..Self::new(owner.to_owned(), uuid) }))
            }
            (None, None) => Ok(None),
        }
    }

    fn decode(text: &str, owner: &str) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
            owner: String,
        }
        let damaged = |error: serde_json::Error| RecordError::Damaged(error.to_string());
        match serde_json::from_str(text).map_err(damaged)? {
            Head { owner: other, .. } if other != owner => Err(RecordError::Copied(other)),
            Head { version, .. } if version > VERSION => Err(RecordError::Newer(version)),
            Head { .. } => serde_json::from_str::<Self>(text).map_err(damaged)?.checked(),
        }
    }

    /// Refuses a record that lists another's volume as a seed, since listed seeds get deleted.
    fn checked(self) -> Result<Self, RecordError> {
        let is_foreign = |seed: &&SeedVolume| SeedVolume::owner_of(&seed.volume) != Some(self.uuid);
        let foreign = self.vm.iter().flat_map(|vm| vm.seeds.all()).find(is_foreign);
        match foreign {
            Some(seed) => Err(RecordError::Damaged(format!("{} is not this machine's seed", seed.volume))),
            None => Ok(self),
        }
    }

    pub fn encode(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn provider_id(&self) -> String {
        provider_id(self.uuid)
    }

    /// What the machine holds of a host, if it has been placed.
    pub(crate) fn reservation(&self) -> Option<Reservation> {
        self.vm.as_ref().map(Attempt::reservation)
    }

    pub fn boot(&self) -> Option<&Boot> {
        self.vm.as_ref()?.boot.as_ref()
    }

    /// The number of the attempt that is under way or comes next, from 1.
    pub fn attempt_number(&self) -> u32 {
        self.failures.as_ref().map_or(0, |failures| failures.count).saturating_add(1)
    }
}

pub fn provider_id(uuid: Uuid) -> String {
    format!("{PROVIDER_ID_PREFIX}{uuid}")
}

pub fn uuid_of(provider_id: &str) -> Option<Uuid> {
    provider_id.strip_prefix(PROVIDER_ID_PREFIX)?.parse().ok()
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Format 1, with every field. It must open whole in every later release: add to it, never edit it.
    const FORMAT_1: &str = r#"{
        "version": 1, "owner": "ns/m", "uuid": "6f1c1a52-6f0e-4a0b-9a43-0d5f4f1b7c11",
        "replaceAt": "2026-01-01T00:05:00Z",
        "failures": {"count": 2, "at": "2026-01-01T00:00:00Z", "message": "no space", "hosts": ["pve1"]},
        "vm": {
            "host": "pve2", "vmid": 1001, "placedAt": "2026-01-01T00:01:00Z",
            "origin": {"template": {"host": "pve1", "vmid": 9000}},
            "share": {"group": "ns/c/md-0", "memory": 4294967296, "disk": 1, "devices": ["gpu"]},
            "leases": [{"interface": 0, "address": "192.0.2.5/24", "gateway": "192.0.2.1", "defaultRoute": true, "metric": 9}],
            "request": {"op": {"upload": {"host": "pve2", "volume": "local:iso/capve-6f1c1a52-6f0e-4a0b-9a43-0d5f4f1b7c11-1001-2-clean.iso"}}, "at": "2026-01-01T00:02:00Z", "task": "UPID:pve1:"},
            "doubtUntil": "2026-01-01T00:03:00Z", "unaccounted": true, "stage": "MayHaveBooted",
            "seeds": {"current": {"host": "pve2", "volume": "local:iso/capve-6f1c1a52-6f0e-4a0b-9a43-0d5f4f1b7c11-1001-1.iso"}, "litter": [{"host": "pve2", "volume": "local:iso/capve-6f1c1a52-6f0e-4a0b-9a43-0d5f4f1b7c11-1001-2-clean.iso"}], "uploads": 2, "ignition": true,
                "image": {"host": "pve2", "volume": "local:import/capve-6f1c1a52-6f0e-4a0b-9a43-0d5f4f1b7c11-1001-3-clean.raw"}, "stays": "no room"},
            "storageChoices": ["disks on tank"], "ownTagsRefused": true, "firewallWarnings": ["w"],
            "haHosts": ["pve1", "pve2"], "hostDeadSince": "2026-01-01T00:06:00Z", "adopted": {"addresses": ["192.0.2.5"]},
            "startError": "no memory", "tags": ["a"],
            "boot": {
                "at": "2026-01-01T00:02:00Z", "seen": {"presence": "Running", "name": "m", "lock": "backup", "ha": "started", "halted": "io-error"},
                "storages": ["tank"],
                "macs": ["bc:24:11:00:00:01"], "addresses": ["192.0.2.5"], "readdressUntil": "2026-01-01T00:09:00Z",
                "report": {"verdict": "Succeeded", "message": "done"}, "accepted": true, "timedOut": true,
                "provedAt": "2026-01-01T00:02:30Z", "hadNode": true, "witness": {"bootId": "b", "troubled": true},
                "pins": [{"seed": "local:iso/a.iso"}, {"volume": {"drive": "scsi1", "file": "local:d"}}, {"device": "usb0"}],
                "formerHosts": ["pve3"],
                "departure": {"from": "pve2", "progress": {"migrating": {"to": "pve1", "sentAt": "2026-01-01T00:07:00Z"}},
                    "failed": {"count": 1, "at": "2026-01-01T00:06:00Z", "to": "pve3", "message": "m"}},
                "lostAddress": {"address": "192.0.2.4", "since": "2026-01-01T00:03:30Z", "isFatal": true}
            },
            "discard": {"failed": "why"}, "shutdownAt": "2026-01-01T00:04:00Z",
            "stoppedAt": "2026-01-01T00:05:00Z", "strayDisks": true, "destroyed": true,
            "failedShutdowns": 1, "failedStorage": "nas", "grown": true
        }
    }"#;

    fn load(owner: &str, text: &str) -> Result<Option<Record>, RecordError> {
        Record::load(owner, Some(text), None)
    }

    #[test]
    fn format_1_opens_whole() {
        let encoded = load("ns/m", FORMAT_1).unwrap().unwrap().encode();
        let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(json(&encoded), json(FORMAT_1));
    }

    #[test]
    fn a_record_that_cannot_be_trusted_is_refused() {
        assert_eq!(load("ns/copy", FORMAT_1), Err(RecordError::Copied("ns/m".into())));
        assert_eq!(load("ns/m", r#"{"version": 2, "owner": "ns/m"}"#), Err(RecordError::Newer(2)));
        assert!(matches!(load("ns/m", &FORMAT_1[..200]), Err(RecordError::Damaged(_))));
        assert!(matches!(
            load("ns/m", &FORMAT_1.replace("iso/capve-", "iso/")),
            Err(RecordError::Damaged(_))
        ));
    }

    #[test]
    fn a_provider_id_without_a_record_means_that_it_was_lost() {
        let id = "proxmox://6f1c1a52-6f0e-4a0b-9a43-0d5f4f1b7c11";
        let record = Record::load("ns/m", None, Some(id)).unwrap().unwrap();
        assert_eq!((record.lost, record.provider_id().as_str()), (true, id));
        assert_eq!(
            Record::load("ns/m", None, Some("proxmox://home/100")),
            Err(RecordError::ForeignProviderId)
        );
    }
}
