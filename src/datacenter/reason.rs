//! The reason under which each kind of Proxmox error is reported in a condition.

use crate::{
    api::{Reason, State},
    proxmox::{Error, ErrorKind},
};

impl From<Error> for State {
    fn from(error: Error) -> Self {
        let reason = match error.kind {
            ErrorKind::Unauthorized | ErrorKind::Untrusted => Reason::CredentialsInvalid,
            ErrorKind::Forbidden => Reason::PermissionDenied,
            ErrorKind::Unreachable | ErrorKind::Lost => Reason::ProxmoxUnreachable,
            ErrorKind::HostUnreachable => Reason::HostUnreachable,
            ErrorKind::Locked => Reason::VMLocked,
            _ => Reason::ProxmoxError,
        };
        Self::new(reason, error.message)
    }
}
