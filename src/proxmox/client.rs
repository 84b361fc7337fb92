//! What every call has in common: the token, limits, a time-out, failover, quorum, and Proxmox's envelope.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use backon::{ConstantBuilder, Retryable};
use bytes::Bytes;
use http::Method;
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep, timeout};
use url::Url;

use super::{
    Credentials, Error, ErrorKind, Host, Https, Limits, Request, Result, SendError, Transport, access, login,
    memo::Memo, quorum::Standings, upload::Uploads, urls::Urls,
};

/// Proxmox gives up forwarding after 30 s, and its answer says more than our time-out would.
const WRITE_TIMEOUT: Duration = Duration::from_secs(35);
/// Shorter, so that a URL that hangs is left soon.
const READ_TIMEOUT: Duration = Duration::from_secs(15);

/// A pause that a reverse proxy asks for is sat out within a call if it is no longer than this.
const SHORT_PAUSE: Duration = Duration::from_secs(5);

/// Told of every call: its method and route, its outcome (`ok` or an error's kind), and how long it took.
pub type CallObserver = Arc<dyn Fn(&Method, &'static str, &'static str, Duration) + Send + Sync>;

#[derive(Clone)]
pub struct Client {
    credentials: Arc<Credentials>,
    transport: Arc<dyn Transport>,
    limits: Arc<Limits>,
    observer: Option<CallObserver>,
    pub(super) shared: Arc<Shared>,
}

/// What the clones of a client learn for each other.
pub(super) struct Shared {
    pub urls: Urls,
    pub standings: Standings,
    pub uploads: Uploads,
    /// Whether each host answered a moment ago.
    pub answers: Memo<Host, Result<()>>,
    pub authority: Memo<(), Result<Option<String>>>,
    /// The last major version that Proxmox told us, or 0. It makes the mend for a missing privilege exact.
    major: AtomicU32,
}

#[derive(Deserialize)]
#[serde(bound = "T: Deserialize<'de>")]
pub(super) struct Envelope<T> {
    /// Required even where it may be null, so that another server's JSON does not pass for a success.
    #[serde(deserialize_with = "T::deserialize")]
    pub data: T,
    /// How many rows there are in all, where `data` is one page of them.
    #[serde(default, deserialize_with = "super::scalar::number")]
    pub total: Option<u64>,
}

fn decode<T: DeserializeOwned>(request: &Request, body: &[u8]) -> Result<Envelope<T>> {
    serde_json::from_slice(body).map_err(|error| {
        // The error's own text would quote the reply, which may hold a guest's secrets.
        let what = format!("{:?} error at column {}", error.classify(), error.column());
        Error::foreign(ErrorKind::Lost, &format!("to {}: {what}", request.route))
    })
}

impl Client {
    /// A client over HTTPS, with the default limits.
    pub fn connect(credentials: Credentials) -> Result<Self> {
        let https = Https::new(&credentials.trust)
            .map_err(|error| Error::new(ErrorKind::Unreachable, error.to_string()))?;
        Ok(Self::new(credentials, Arc::new(https)))
    }

    pub fn new(credentials: Credentials, transport: Arc<dyn Transport>) -> Self {
        let limits = Arc::new(Limits::new(Limits::DEFAULT_CALLS_PER_HOST));
        let shared = Arc::new(Shared {
            urls: Urls::new(credentials.urls.len()),
            standings: Standings::default(),
            uploads: Uploads::default(),
            answers: Memo::default(),
            authority: Memo::default(),
            major: AtomicU32::default(),
        });
        Self { credentials: Arc::new(credentials), transport, limits, observer: None, shared }
    }

    pub fn with_limits(self, limits: Arc<Limits>) -> Self {
        Self { limits, ..self }
    }

    pub fn with_observer(self, observer: CallObserver) -> Self {
        Self { observer: Some(observer), ..self }
    }

    pub fn token(&self) -> &str {
        &self.credentials.token
    }

    pub(super) fn url(&self, index: usize) -> &Url {
        &self.credentials.urls[index]
    }

    pub(super) fn major(&self) -> Option<u32> {
        Some(self.shared.major.load(Relaxed)).filter(|major| *major != 0)
    }

    /// Makes the call and decodes its `data`. A read whose reply is lost is sent once more; a write never is.
    pub async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        Ok(self.call_for_page(request).await?.data)
    }

    pub(super) async fn call_for_page<T: DeserializeOwned>(&self, request: Request) -> Result<Envelope<T>> {
        // Boxed, since every caller's future would otherwise hold the whole exchange, and overflow a debug build's stack.
        decode(&request, &Box::pin(self.fetch(&request)).await?)
    }

    /// Makes the call once, to one URL, without waiting for a turn or asking for quorum.
    pub(super) async fn call_at<T: DeserializeOwned>(&self, url: usize, request: &Request) -> Result<T> {
        Ok(decode(request, &Box::pin(self.send(url, request)).await?)?.data)
    }

    async fn fetch(&self, request: &Request) -> Result<Bytes> {
        let _turn = match &request.host {
            Some(host) => self.limits.enter(host, request.lane).await,
            None => [None, None],
        };
        let is_worth_repeating = |error: &Error| match error.kind {
            ErrorKind::Lost => !request.is_for_guest(),
            ErrorKind::Unreachable => self.short_pause().is_some(),
            _ => false,
        };
        (|| self.try_each_url(request))
            .retry(ConstantBuilder::new().with_delay(Duration::from_millis(200)).with_max_times(1))
            .when(|error| request.is_read() && is_worth_repeating(error))
            .await
    }

    fn short_pause(&self) -> Option<Duration> {
        Some(self.shared.urls.shortest_pause()).filter(|pause| !pause.is_zero() && *pause <= SHORT_PAUSE)
    }

    async fn try_each_url(&self, request: &Request) -> Result<Bytes> {
        let urls = request.url.map_or_else(|| self.shared.urls.in_order(), |url| vec![url]);
        let attempt = |url| async move {
            if request.needs_quorum() {
                self.admit(url, request.host.as_ref()).await?;
            }
            match self.send(url, request).await {
                Err(error) if matches!(error.kind, ErrorKind::Unreachable | ErrorKind::Untrusted) => {
                    Err(error)
                }
                result => Ok(result),
            }
        };
        self.first_to_take(urls, attempt).await
    }

    /// Tries `urls` in turn. An `attempt` gives the outer error if its request did not reach Proxmox, and only then is
    /// the next URL tried.
    pub(super) async fn first_to_take<T, F>(
        &self,
        urls: Vec<usize>,
        attempt: impl Fn(usize) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Result<T>>>,
    {
        if let Some(pause) = self.short_pause() {
            sleep(pause).await;
        }
        // Of several failures, the one that a person must mend says most.
        let weight = |error: &Error| match error.kind {
            ErrorKind::Untrusted => Some(2),
            ErrorKind::NoQuorum => Some(1),
            ErrorKind::Unreachable => Some(0),
            _ => None,
        };
        let mut failure = Error::new(ErrorKind::Unreachable, "no URL is given");
        for url in urls {
            match attempt(url).await {
                Ok(Err(error)) if matches!(error.kind, ErrorKind::Lost | ErrorKind::NoQuorum) => {
                    self.shared.urls.pass_over(url);
                    self.forget_standing(url);
                    return Err(error);
                }
                Ok(result) => return result,
                Err(error) if weight(&error).is_none() => return Err(error),
                Err(error) => {
                    self.shared.urls.pass_over(url);
                    failure = std::cmp::max_by_key(failure, error, weight);
                }
            }
        }
        Err(failure)
    }

    async fn send(&self, url: usize, request: &Request) -> Result<Bytes> {
        let urls = &self.shared.urls;
        if !urls.pause_of(url).is_zero() {
            let origin = self.url(url).origin().ascii_serialization();
            let message =
                format!("{origin}: a reverse proxy has asked for a pause (HTTP 429, or Retry-After)");
            return Err(Error::new(ErrorKind::Unreachable, message));
        }
        let response = self.exchange(self.url(url), request).await?;
        if response.status().is_success() {
            return Ok(response.into_body());
        }
        urls.heed(url, &response);
        Err(self.refusal(request, &response))
    }

    async fn exchange(&self, url: &Url, request: &Request) -> Result<http::Response<Bytes>> {
        let started = Instant::now();
        let limit = if request.is_read() { READ_TIMEOUT } else { WRITE_TIMEOUT };
        let sent = match request.to_http(url, &self.credentials) {
            Ok(http) => timeout(limit, self.transport.send(http)).await,
            Err(error) => Ok(Err(SendError::NotSent(error.to_string()))),
        };
        let sent =
            sent.unwrap_or_else(|_| Err(SendError::Lost(format!("no answer in {} s", limit.as_secs()))));
        let result = sent.map_err(|error| {
            let kind = match error {
                SendError::NotSent(_) => ErrorKind::Unreachable,
                SendError::Untrusted(_) => ErrorKind::Untrusted,
                SendError::Lost(_) => ErrorKind::Lost,
            };
            Error::new(kind, format!("{}: {error}", url.origin().ascii_serialization()))
        });
        if let Some(observer) = &self.observer {
            let outcome = match &result {
                Ok(response) if response.status().is_success() => "ok",
                Ok(response) => Error::from_response(response).kind.into(),
                Err(error) => error.kind.into(),
            };
            observer(&request.method, request.route, outcome, started.elapsed());
        }
        result
    }

    /// Proxmox's error, with what it leaves unsaid.
    fn refusal(&self, request: &Request, response: &http::Response<Bytes>) -> Error {
        let error = Error::from_response(response);
        let message = match (error.kind, &request.host) {
            (ErrorKind::Unauthorized, _) if login::ticket(&self.credentials).is_some() => format!(
                "Proxmox no longer accepts the login of {} ({error}), which lasts two hours: run the command again",
                self.token()
            ),
            (ErrorKind::Unauthorized, _) => format!(
                "Proxmox does not accept the token {} ({error}): check its ID, its secret and that it has not expired",
                self.token()
            ),
            (ErrorKind::Forbidden, _) if login::ticket(&self.credentials).is_some() => format!(
                "{} may not {} {} ({error}): log in as an administrator, with --login",
                self.token(),
                request.method,
                request.route
            ),
            (ErrorKind::Forbidden, _) => {
                return access::explain(self.token(), self.major(), request, &error.to_string());
            }
            (ErrorKind::HostUnreachable, Some(host)) => format!("host {host} does not answer ({error})"),
            (ErrorKind::Lost, _) => {
                format!("Proxmox gave no result for {} {} ({error})", request.method, request.route)
            }
            _ => return error,
        };
        Error::new(error.kind, message)
    }

    /// The version of the host that answers.
    pub async fn version(&self) -> Result<Version> {
        #[derive(Deserialize)]
        struct Reply {
            version: String,
        }
        let reply: Reply = self.call(Request::get("/version")).await?;
        let mut numbers = reply.version.split(['.', '-', '~']).map(|part| part.parse().unwrap_or(0));
        let version = Version { major: numbers.next().unwrap_or(0), minor: numbers.next().unwrap_or(0) };
        self.shared.major.store(version.major, Relaxed);
        Ok(version)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl Version {
    /// The first version that can import a downloaded disk image.
    pub(crate) const IMPORTS_SINCE: Self = Self { major: 8, minor: 4 };
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}
