//! How a pass can break off, and what its object's status then says.

use std::time::Duration;

use tokio::time::timeout;

use crate::api::{Reason, State};

/// How long a pass may work before it is cut off. Every call has a time-out of its own, but may queue or be
/// sent again.
pub const WORK_TIMEOUT: Duration = Duration::from_secs(5 * 60);

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a pass broke off. Trouble with Proxmox or the spec is no error: it is a condition.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("Kubernetes: {0}")]
    Kube(#[from] kube::Error),
    #[error("the object changed during the pass")]
    Superseded,
    #[error("the pass took too long")]
    TimedOut,
    #[error("the pass broke off: {0}")]
    Panicked(#[from] tokio::task::JoinError),
}

impl Error {
    /// Whether it only means that someone else was quicker to change or delete an object.
    pub fn is_race(&self) -> bool {
        match self {
            // A kind that is not installed is "not found" too, and that does not pass by itself.
            Self::Kube(kube::Error::Api(status)) if status.code == 404 => {
                status.reason == "NotFound"
                    && !status.message.contains("could not find the requested resource")
            }
            Self::Kube(kube::Error::Api(status)) => status.code == 409,
            Self::Superseded => true,
            Self::Kube(_) | Self::TimedOut | Self::Panicked(_) => false,
        }
    }

    /// What status says of the error. A race is not shown: the next pass follows at once and sees what happened.
    pub(crate) fn state(&self) -> Option<State> {
        let detail = match self {
            _ if self.is_race() => return None,
            Self::Kube(kube::Error::Api(status)) => {
                let mend = match status.code {
                    403 => "; check the manager's RBAC, the namespace's quotas and admission policies",
                    404 => "; check that all of Cluster API's CRDs are installed",
                    _ => "",
                };
                format!("the management cluster answered {}: {}{mend}", status.code, status.message.trim())
            }
            Self::Kube(error) => format!("a request to the management cluster failed: {error}"),
            Self::TimedOut => {
                format!("{self}, and is tried again; Proxmox or the management cluster is slow")
            }
            other => format!("{other}, and is tried again"),
        };
        Some(State::new(Reason::KubernetesError, detail))
    }
}

/// Cuts `work` off at its deadline, so that the pass can still write status.
pub async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(WORK_TIMEOUT, work).await.unwrap_or(Err(Error::TimedOut))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_what_passes_by_itself_is_a_race() {
        for (code, reason, message, is_race) in [
            (409, "Conflict", "the object has been modified", true),
            (404, "NotFound", r#"pvemachines "m" not found"#, true),
            (404, "NotFound", "the server could not find the requested resource", false),
            (404, "Failed to parse error data", "404 page not found", false),
            (403, "Forbidden", "secrets is forbidden", false),
        ] {
            let status = from_value(json!({"code": code, "reason": reason, "message": message})).unwrap();
            let error = Error::Kube(kube::Error::Api(status));
            assert_eq!((error.is_race(), error.state().is_none()), (is_race, is_race), "{message}");
        }
    }
}
