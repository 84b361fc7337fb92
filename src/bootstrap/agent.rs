//! A guest as Proxmox's API shows it.

use std::sync::OnceLock;

use super::{Guest, GuestError, evidence::File};
use crate::proxmox::{self, Client, ErrorKind, FileContent, VmRef};

/// A guest, read through its agent. It remembers the first outage, so each round of evidence takes a new one.
pub struct Agent<'a> {
    client: &'a Client,
    vm: &'a VmRef,
    outage: OnceLock<proxmox::Error>,
}

impl<'a> Agent<'a> {
    pub fn new(client: &'a Client, vm: &'a VmRef) -> Self {
        Self { client, vm, outage: OnceLock::new() }
    }

    /// Set if it was Proxmox that failed us. Such a look says nothing of the guest, not even that it is silent.
    pub fn outage(&self) -> Option<&proxmox::Error> {
        self.outage.get()
    }
}

impl Guest for Agent<'_> {
    async fn read(&self, path: &str) -> Result<Option<Vec<u8>>, GuestError> {
        match self.client.read_file(self.vm, path).await {
            Ok(Some(FileContent { mut bytes, truncated: true })) => {
                // Half a line may hold half a secret, and the last whole one is not the last that was printed.
                bytes.truncate(bytes.iter().rposition(|byte| *byte == b'\n').unwrap_or(0));
                bytes.extend(b"\n(the log goes on past the 16 MiB that Proxmox reads)\n");
                Ok(Some(bytes))
            }
            Ok(content) => Ok(content.map(|content| content.bytes)),
            // A log can be too long for Proxmox to read in time. The verdict does not wait for it.
            Err(error) if error.kind == ErrorKind::Lost && File::is_log(path) => {
                Err(GuestError::Failed(error.message))
            }
            Err(error) if error.is_outage() || error.kind == ErrorKind::NotOnHost => {
                Err(GuestError::Silent(self.outage.get_or_init(|| error).to_string()))
            }
            Err(error) => Err(error.into()),
        }
    }
}

impl From<proxmox::Error> for GuestError {
    fn from(error: proxmox::Error) -> Self {
        match error.kind {
            ErrorKind::AgentSilent => Self::Silent(error.message),
            ErrorKind::AgentBlocked => Self::Blocked(error.message),
            ErrorKind::Forbidden => Self::Forbidden(error.message),
            _ => Self::Failed(error.message),
        }
    }
}
