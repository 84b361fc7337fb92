//! The one thing we ask of a guest: the content of a file.

/// A running guest, seen through its agent.
pub trait Guest: Sync {
    /// Reads a whole file. `Ok(None)` means "no such file" and nothing else, because absence can be proof.
    fn read(&self, path: &str) -> impl Future<Output = Result<Option<Vec<u8>>, GuestError>> + Send;
}

/// Why a file could not be read. None of these says anything about the bootstrap.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GuestError {
    #[error("the guest agent does not answer: {0}")]
    Silent(String),
    #[error("the guest agent refuses to read files: {0}")]
    Blocked(String),
    #[error("the API token may not read files in the guest: {0}")]
    Forbidden(String),
    #[error("the guest agent could not read a file: {0}")]
    Failed(String),
}
