//! The part of the record that names the call under way, so that its outcome is not lost in a crash.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::SeedVolume;
use crate::proxmox::Upid;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub op: Op,
    pub at: Timestamp,
    /// The task that Proxmox answered with. `None` until that answer is recorded.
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
    Migrate,
    /// Making a disk of the seed.
    ImportSeed,
    /// A change to the VM's HA resource, or to its group or rule.
    Ha,
}
