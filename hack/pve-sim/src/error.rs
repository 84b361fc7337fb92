//! Errors for users of the library, and errors as the API reports them.

use std::collections::BTreeMap;

/// A world, an operator's action or a listener that cannot be.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{context}: {cause}")]
    Io { context: String, cause: std::io::Error },
    #[error("cannot make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
}

impl Error {
    pub(crate) fn io(context: impl Into<String>) -> impl FnOnce(std::io::Error) -> Self {
        |cause| Self::Io { context: context.into(), cause }
    }
}

impl From<ApiError> for Error {
    fn from(error: ApiError) -> Self {
        Self::Invalid(error.text())
    }
}

pub(crate) type ApiResult<T> = Result<T, ApiError>;

/// Which layer refuses decides what the reply's body holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layer {
    /// JSON.
    Handler,
    /// Plain text.
    Http,
    /// Nothing: authentication and forwarding.
    Front,
    /// HTML: a reverse proxy, and not Proxmox.
    Proxy { retry_after: Option<u64> },
}

#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    pub status: u16,
    pub message: String,
    pub parameters: BTreeMap<String, String>,
    pub layer: Layer,
    /// What a task prints before it ends with this error.
    pub output: Vec<String>,
}

impl ApiError {
    pub fn new(layer: Layer, status: u16, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), parameters: BTreeMap::new(), layer, output: Vec::new() }
    }

    /// Any failure of a handler, "not found" and "already exists" included.
    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(Layer::Handler, 500, message)
    }

    pub fn denied(detail: &str) -> Self {
        Self::new(Layer::Handler, 403, format!("Permission check failed ({detail})"))
    }

    pub fn parameter(name: &str, text: impl Into<String>) -> Self {
        Self::parameters(BTreeMap::from([(name.to_owned(), text.into())]))
    }

    pub fn parameters(parameters: BTreeMap<String, String>) -> Self {
        Self { parameters, ..Self::new(Layer::Handler, 400, "Parameter verification failed.") }
    }

    pub fn after(self, output: impl IntoIterator<Item = String>) -> Self {
        Self { output: output.into_iter().collect(), ..self }
    }

    /// The error of a task that failed for this cause.
    pub fn prefixed(self, prefix: &str) -> Self {
        Self::failed(format!("{prefix}{}", self.text())).after(self.output)
    }

    pub fn of_proxy(status: u16, retry_after: Option<u64>) -> Self {
        Self::new(Layer::Proxy { retry_after }, status, "")
    }

    pub fn no_route_to_host() -> Self {
        Self::new(Layer::Front, 595, "No route to host")
    }

    pub fn timed_out() -> Self {
        Self::new(Layer::Front, 596, "Connection timed out")
    }

    /// The whole error on one line, as a task's exit status has it.
    pub fn text(&self) -> String {
        let details = self.parameters.iter().map(|(name, text)| format!(" {name}: {text}"));
        let status = if self.status == 500 { String::new() } else { format!("{} ", self.status) };
        (status + &self.message + &details.collect::<String>()).trim_end().replace('\n', " ")
    }
}

/// Returns a 500 with a formatted text.
macro_rules! fail {
    ($($text:tt)*) => {
        return Err($crate::error::ApiError::failed(format!($($text)*)))
    };
}
pub(crate) use fail;
