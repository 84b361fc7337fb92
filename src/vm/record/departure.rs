//! The part of the record that follows a VM off a host that is drained.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::proxmox::Host;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Departure {
    pub from: Host,
    pub progress: Progress,
    /// The last migration from this host that failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed: Option<FailedMigration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Progress {
    /// For what the text names, which ends by itself.
    Waiting(String),
    /// `sent_at` is `None` until the request is made.
    Migrating { to: Host, sent_at: Option<Timestamp> },
    /// Waiting out the pause after a migration that failed.
    Failed,
    /// Cluster API is to replace the machine. `why` says what keeps it from migrating.
    Replacing { why: String, since: Timestamp },
    /// It can neither migrate nor be replaced, for this reason.
    Blocked(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailedMigration {
    pub count: u32,
    pub at: Timestamp,
    pub to: Host,
    pub message: String,
}

impl Departure {
    /// Whether the machine has its group's turn to leave.
    pub(crate) fn is_under_way(&self) -> bool {
        matches!(self.progress, Progress::Migrating { .. } | Progress::Replacing { .. })
    }

    pub(crate) fn target(&self) -> Option<&Host> {
        match &self.progress {
            Progress::Migrating { to, .. } => Some(to),
            _ => None,
        }
    }

    pub(crate) fn set_sent_at(&mut self, time: Option<Timestamp>) {
        if let Progress::Migrating { sent_at, .. } = &mut self.progress {
            *sent_at = time;
        }
    }

    /// Ends the migration under way as a failure.
    pub(crate) fn fail(&mut self, message: String, now: Timestamp) {
        let Some(to) = self.target().cloned() else { return };
        let count = self.failed.as_ref().map_or(0, |failed| failed.count).saturating_add(1);
        (self.progress, self.failed) =
            (Progress::Failed, Some(FailedMigration { count, at: now, to, message }));
    }
}
