//! The part of the record that describes a VM after its first start.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Seen, is_default};
use crate::{
    api::report::{Report, Verdict},
    bootstrap::Witness,
};

/// What is known of a VM that has started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Boot {
    pub at: Timestamp,
    pub seen: Seen,
    /// When the VM was last proved ours after a later power-on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proved_at: Option<Timestamp>,
    /// The MAC addresses of its NICs, by which the guest's own addresses are told from a CNI's.
    #[serde(default)]
    pub macs: Vec<String>,
    /// The addresses that the guest agent reported.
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
    /// The guest gave no proof of success, and its Node was accepted as proof instead.
    #[serde(default, skip_serializing_if = "is_default")]
    pub accepted: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub timed_out: bool,
    /// The machine had a Node before it had a verdict. During a move the Machine's nodeRef is briefly empty.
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
