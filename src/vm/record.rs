//! What must outlive a crash, a move and a restore: one versioned annotation on the PveMachine.
//!
//! Users have these stored. A new field needs a default, and none may be renamed or change its meaning.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::network::Lease;
use crate::{
    api::report::{Report, Verdict},
    bootstrap::Witness,
    proxmox::{Host, Upid, VmRef, Vmid, Volid},
};

const VERSION: u32 = 1;
const PROVIDER_ID_PREFIX: &str = "proxmox://";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub(super) version: u32,
    /// `namespace/name`, so that a copy of the object does not inherit its VM.
    pub owner: String,
    /// The providerID's, the SMBIOS UUID and cloud-init's instance-id. It is the same in every attempt.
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
    /// When the last one was cleaned up.
    pub at: Timestamp,
    pub message: String,
    /// Where they were, the latest last.
    pub hosts: Vec<Host>,
}

/// One try at a VM, under one VMID.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    #[serde(flatten)]
    pub at: VmRef,
    pub placed_at: Timestamp,
    /// `None` for a VM that was found by its marker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    pub share: Share,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leases: Vec<Lease>,
    /// The call under way. It is stored before the call is made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Request>,
    /// A request whose answer was lost may still take effect until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub doubt_until: Option<Timestamp>,
    /// Some request to make the VM ended in a way we did not see, so an unmarked stub may be ours.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unaccounted: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub stage: Stage,
    #[serde(default, skip_serializing_if = "is_default")]
    pub seeds: Seeds,
    /// Proxmox's words, if the last start failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_error: Option<String>,
    /// The tags that we put on the VM, as opposed to those it has from elsewhere.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot: Option<Boot>,
    /// Set once the attempt is given up. What it made is then removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub discard: Option<Discard>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shutdown_at: Option<Timestamp>,
    /// When a stop last succeeded. Under HA that only means that it is queued.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopped_at: Option<Timestamp>,
    /// A task that was making a disk died or ended unseen, and may have left one that the config does not name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stray_disks: bool,
    /// We have destroyed it, so whatever has its VMID now is another's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub destroyed: bool,
}

/// How far an attempt has come. It never goes back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Placed,
    Made,
    Configured,
    /// The seed is being attached, and every start so far has provably failed.
    StartRequested,
    /// The guest may have joined a cluster. From here only Cluster API replaces it.
    MayHaveBooted,
    Started,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Origin {
    Template(VmRef),
    Image { volume: Volid, storage: String },
}

/// What the VM takes of its host, for placing others while the inventory does not show it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Share {
    /// Machines of one group are spread over hosts.
    pub group: String,
    pub memory: u64,
    pub disk: u64,
    /// PCI mappings, once for each whole device.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub op: Op,
    pub at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<Upid>,
}

/// What a call is for, which decides what its outcome means.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "snake_case")]
pub enum Op {
    Download,
    Make,
    MoveDisk,
    Configure,
    Resize,
    /// A change of config whose effect the next read shows.
    Edit,
    Retag(Vec<String>),
    Upload(SeedVolume),
    DeleteSeed(SeedVolume),
    Start,
    Shutdown,
    Stop,
    Destroy,
}

impl Op {
    pub fn doing(&self) -> &'static str {
        match self {
            Op::Download => "downloading the image",
            Op::Make => "making the VM",
            Op::MoveDisk => "moving a disk to its storage",
            Op::Configure | Op::Edit => "configuring the VM",
            Op::Resize => "growing the root disk",
            Op::Retag(_) => "setting tags",
            Op::Upload(_) => "uploading the seed",
            Op::DeleteSeed(_) => "deleting a seed",
            Op::Start => "starting the VM",
            Op::Shutdown => "shutting the VM down",
            Op::Stop => "stopping the VM",
            Op::Destroy => "destroying the VM",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Seeds {
    /// The seed that the VM should have attached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub current: Option<SeedVolume>,
    /// Every other seed that may exist, from before its upload until after its deletion.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub litter: Vec<SeedVolume>,
    /// Each upload gets a new name, so that a late one cannot overwrite a seed in use.
    pub uploads: u32,
    /// The guest takes Ignition. Its seed without secrets is made when the data may be gone.
    #[serde(skip_serializing_if = "is_default")]
    pub ignition: bool,
}

impl Seeds {
    pub fn replace(&mut self, seed: Option<SeedVolume>) {
        self.litter.retain(|old| Some(old) != seed.as_ref());
        self.litter.extend(std::mem::replace(&mut self.current, seed));
    }

    pub fn knows(&self, volume: &Volid) -> bool {
        self.current.iter().chain(&self.litter).any(|seed| seed.volume == *volume)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SeedVolume {
    pub host: Host,
    pub volume: Volid,
}

impl SeedVolume {
    const CLEAN: &str = "-clean.iso";

    pub fn file_name(uuid: Uuid, vmid: Vmid, upload: u32, secrets: bool) -> String {
        format!("capve-{uuid}-{vmid}-{upload}{}", if secrets { ".iso" } else { Self::CLEAN })
    }

    /// The machine that `volume` is a seed of, if it is one.
    pub fn owner_of(volume: &Volid) -> Option<Uuid> {
        volume.file_name().strip_prefix("capve-")?.get(..uuid::fmt::Hyphenated::LENGTH)?.parse().ok()
    }

    pub fn has_secrets(&self) -> bool {
        !self.volume.as_str().ends_with(Self::CLEAN)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Discard {
    /// Another creator got the VMID first. That is no host's fault.
    VmidTaken,
    Failed(String),
}

/// What is known of a VM that has started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Boot {
    pub at: Timestamp,
    pub seen: Seen,
    /// When it was last proved ours after a later power-on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proved_at: Option<Timestamp>,
    /// The MAC addresses of its NICs, by which the guest's own addresses are told from a CNI's.
    #[serde(default)]
    pub macs: Vec<String>,
    /// What the guest agent reported.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpAddr>,
    /// The guest has been restarted, and is asked for its addresses again until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readdress_until: Option<Timestamp>,
    /// The latest report. A final one is never judged again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub report: Option<Report>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub witness: Witness,
    /// The guest gave no proof, and its Node was taken instead.
    #[serde(default, skip_serializing_if = "is_default")]
    pub accepted: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub timed_out: bool,
    /// It had a Node before it had a verdict. The Machine forgets that for a moment in a move.
    #[serde(default, skip_serializing_if = "is_default")]
    pub had_node: bool,
}

impl Boot {
    /// When the VM's present run was first known to be ours.
    pub fn proved_at(&self) -> Timestamp {
        self.proved_at.unwrap_or(self.at)
    }

    pub fn verdict(&self) -> Verdict {
        self.report.as_ref().map_or(Verdict::Pending, |report| report.verdict)
    }
}

/// The VM as it was last seen, so that status holds through a restart or an outage.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seen {
    pub presence: Presence,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lock: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ha: Option<String>,
}

impl From<Presence> for Seen {
    fn from(presence: Presence) -> Self {
        Self { presence, name: None, lock: None, ha: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Presence {
    Running,
    Stopped,
    HostDown,
    Gone,
}

impl Presence {
    pub fn of(running: bool) -> Self {
        if running { Self::Running } else { Self::Stopped }
    }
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

    /// The record of the machine `owner`, or `None` if it is new. The two are stored in one write.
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

    /// What the record lists as seeds gets deleted, so it must list nothing else.
    fn checked(self) -> Result<Self, RecordError> {
        let mut seeds = self.vm.iter().flat_map(|vm| vm.seeds.current.iter().chain(&vm.seeds.litter));
        match seeds.find(|seed| SeedVolume::owner_of(&seed.volume) != Some(self.uuid)) {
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

impl Attempt {
    pub fn new(
        at: VmRef,
        placed_at: Timestamp,
        origin: Option<Origin>,
        share: Share,
        leases: Vec<Lease>,
    ) -> Self {
        Self {
            at,
            placed_at,
            origin,
            share,
            leases,
            request: None,
            doubt_until: None,
            unaccounted: false,
            stage: Stage::Placed,
            seeds: Seeds::default(),
            start_error: None,
            tags: Vec::new(),
            boot: None,
            discard: None,
            shutdown_at: None,
            stopped_at: None,
            stray_disks: false,
            destroyed: false,
        }
    }

    /// Its static addresses, then those that only the guest knows. It has none until it has booted.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let Some(boot) = &self.boot else { return Vec::new() };
        let leased: Vec<_> = self.leases.iter().map(|lease| lease.address.addr()).collect();
        leased.iter().chain(boot.addresses.iter().filter(|ip| !leased.contains(ip))).copied().collect()
    }

    pub fn reach(&mut self, stage: Stage) {
        self.stage = self.stage.max(stage);
    }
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
            "seeds": {"current": {"host": "pve2", "volume": "local:iso/capve-6f1c1a52-6f0e-4a0b-9a43-0d5f4f1b7c11-1001-1.iso"}, "litter": [{"host": "pve2", "volume": "local:iso/capve-6f1c1a52-6f0e-4a0b-9a43-0d5f4f1b7c11-1001-2-clean.iso"}], "uploads": 2, "ignition": true},
            "startError": "no memory", "tags": ["a"],
            "boot": {
                "at": "2026-01-01T00:02:00Z", "seen": {"presence": "Running", "name": "m", "lock": "backup", "ha": "started"},
                "macs": ["bc:24:11:00:00:01"], "addresses": ["192.0.2.5"], "readdressUntil": "2026-01-01T00:09:00Z",
                "report": {"verdict": "Succeeded", "message": "done"}, "accepted": true, "timedOut": true,
                "provedAt": "2026-01-01T00:02:30Z", "hadNode": true, "witness": {"bootId": "b", "troubled": true}
            },
            "discard": {"failed": "why"}, "shutdownAt": "2026-01-01T00:04:00Z",
            "stoppedAt": "2026-01-01T00:05:00Z", "strayDisks": true, "destroyed": true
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
