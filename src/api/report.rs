//! The report on a guest's bootstrap: `status.bootstrap`, and what `capve diagnose` prints.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString, IntoStaticStr};

/// What the guest made of its bootstrap data.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    /// Succeeded and Failed are final. Failed is given only on proof from the guest.
    pub verdict: Verdict,
    /// The root cause of a failure, or the likely cause where there is no proof.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// One line, in the guest's own words where it has any.
    pub message: String,
    /// What to change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    /// What went wrong without deciding the verdict.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The telling lines of the guest's logs, redacted, at most 4 KiB.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub log: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, Serialize, Deserialize, JsonSchema)]
pub enum Verdict {
    #[default]
    Pending,
    Succeeded,
    Failed,
    Unknown,
}

impl Verdict {
    /// A final verdict is stored and never judged again.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

/// Why a bootstrap failed, hangs or cannot be judged. `docs/failures.md` explains each.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumIter,
    EnumString,
    IntoStaticStr,
)]
pub enum Cause {
    // The data never became commands.
    UserDataNotParsed,
    UserDataNotRecognized,
    UserDataRejected,
    TemplateError,
    // The image and cloud-init.
    SeedNotFound,
    CloudInitDisabled,
    CloudInitNotRun,
    CloudInitModuleFailed,
    CloudInitFailed,
    NetworkConfigInvalid,
    StaleTemplate,
    DiskFull,
    RebootedDuringBootstrap,
    // The commands.
    CommandFailed,
    NameNotResolved,
    DownloadFailed,
    PackageInstallFailed,
    SentinelMissing,
    StillRunning,
    BootstrapHung,
    KubeadmNotFound,
    KubeadmConfigInvalid,
    KubeadmTokenRejected,
    KubeadmPreflightFailed,
    KubeadmImagePullFailed,
    KubeadmEndpointUnreachable,
    KubeadmCertificatesFailed,
    KubeadmKubeletFailed,
    KubeadmControlPlaneFailed,
    KubeadmEtcdFailed,
    KubeadmFailed,
    NodeNameTaken,
    ServiceFailed,
    NodeNotJoined,
    // We cannot see.
    AgentUnreachable,
    AgentBlocked,
    AgentForbidden,
    AgentFailed,
    EvidenceLost,
    /// A cause written by a later version.
    #[serde(other)]
    Other,
}

/// An open string, so that the list can grow without a new API version.
impl JsonSchema for Cause {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Cause".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string"})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_from_a_later_version_still_decodes() {
        let report: Report = serde_json::from_str(r#"{"verdict":"Failed","cause":"SolarFlare"}"#).unwrap();
        assert_eq!((report.verdict, report.cause), (Verdict::Failed, Some(Cause::Other)));
    }
}
