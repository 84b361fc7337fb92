//! What every call has in common: the token, limits, a time-out, failover, and Proxmox's envelope.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use backon::{ConstantBuilder, Retryable};
use bytes::Bytes;
use http::{HeaderValue, Method, header};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::ExposeSecret;
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::{Instant, timeout};
use url::Url;

use super::{
    Credentials, Error, ErrorKind, Host, Https, Limits, Result, SendError, Transport, VmRef, access,
    limits::Lane,
};

/// Proxmox gives up forwarding after 30 s, and its answer says more than our time-out would.
const WRITE_TIMEOUT: Duration = Duration::from_secs(35);
/// Shorter, so that a URL that hangs is left soon.
const READ_TIMEOUT: Duration = Duration::from_secs(15);

const PATH_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Told of every call: its method and route, its outcome (`ok` or an error's kind), and how long it took.
pub type CallObserver = Arc<dyn Fn(&Method, &'static str, &'static str, Duration) + Send + Sync>;

#[derive(Clone)]
pub struct Client {
    credentials: Arc<Credentials>,
    transport: Arc<dyn Transport>,
    limits: Arc<Limits>,
    observer: Option<CallObserver>,
    /// The index of the URL to try first.
    preferred: Arc<AtomicUsize>,
    /// The last major version that Proxmox told us, or 0. It makes the mend for a missing privilege exact.
    major: Arc<AtomicU32>,
}

/// One call. Arguments fill the route's placeholders in order, and are escaped.
#[derive(Clone)]
pub struct Request {
    pub(super) method: Method,
    pub(super) route: &'static str,
    pub(super) path: String,
    pub(super) host: Option<Host>,
    pub(super) lane: Lane,
    pub(super) params: Vec<(String, String)>,
    body: Option<(String, Bytes)>,
}

impl Request {
    pub fn new(method: Method, route: &'static str) -> Self {
        Self {
            lane: if method == Method::GET { Lane::Api } else { Lane::Urgent },
            method,
            route,
            path: route.into(),
            host: None,
            params: Vec::new(),
            body: None,
        }
    }

    pub fn get(route: &'static str) -> Self {
        Self::new(Method::GET, route)
    }

    pub fn post(route: &'static str) -> Self {
        Self::new(Method::POST, route)
    }

    pub fn arg(mut self, value: impl fmt::Display) -> Self {
        // A value cannot be taken for a later placeholder, since its braces are escaped.
        if let (Some(open), Some(close)) = (self.path.find('{'), self.path.find('}')) {
            self.path.replace_range(
                open..=close,
                &utf8_percent_encode(&value.to_string(), PATH_SEGMENT).to_string(),
            );
        }
        self
    }

    pub fn host(self, host: &Host) -> Self {
        Self { host: Some(host.clone()), ..self }.arg(host)
    }

    pub fn vm(self, vm: &VmRef) -> Self {
        self.host(&vm.host).arg(vm.vmid)
    }

    pub fn param(mut self, key: &str, value: impl fmt::Display) -> Self {
        self.params.push((key.to_owned(), value.to_string()));
        self
    }

    pub fn param_if(self, key: &str, value: Option<impl fmt::Display>) -> Self {
        value.into_iter().fold(self, |request, value| request.param(key, value))
    }

    pub(super) fn params<'a>(self, params: impl IntoIterator<Item = (&'a String, &'a String)>) -> Self {
        params.into_iter().fold(self, |request, (key, value)| request.param(key, value))
    }

    pub(super) fn body(self, content_type: impl Into<String>, body: impl Into<Bytes>) -> Self {
        Self { body: Some((content_type.into(), body.into())), ..self }
    }

    pub(super) fn lane(self, lane: Lane) -> Self {
        Self { lane, ..self }
    }

    fn is_read(&self) -> bool {
        self.method == Method::GET
    }

    fn to_http(&self, base: &Url, credentials: &Credentials) -> http::Result<http::Request<Bytes>> {
        let mut authorization = HeaderValue::try_from(format!(
            "PVEAPIToken={}={}",
            credentials.token,
            credentials.secret.expose_secret()
        ))?;
        authorization.set_sensitive(true);
        let builder =
            http::Request::builder().method(&self.method).header(header::AUTHORIZATION, authorization);
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.params).finish();
        let uri = format!("{base}{}", self.path);
        // Proxmox refuses a body on GET and DELETE.
        if self.is_read() || self.method == Method::DELETE {
            return builder
                .uri(if form.is_empty() { uri } else { format!("{uri}?{form}") })
                .body(Bytes::new());
        }
        let (content_type, body) =
            self.body.clone().unwrap_or_else(|| ("application/x-www-form-urlencoded".into(), form.into()));
        builder
            .uri(uri)
            .header(header::CONTENT_TYPE, content_type)
            .header(header::CONTENT_LENGTH, body.len())
            .body(body)
    }
}

#[derive(Deserialize)]
struct Envelope<T> {
    data: T,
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
        Self {
            credentials: Arc::new(credentials),
            transport,
            limits,
            observer: None,
            preferred: Arc::default(),
            major: Arc::default(),
        }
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

    /// Makes the call and decodes its `data`. A read whose reply is lost is sent once more; a write never is.
    pub async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        let body = self.fetch(&request).await?;
        serde_json::from_slice::<Envelope<T>>(&body).map(|envelope| envelope.data).map_err(|error| {
            // The error's own text would quote the reply, which may hold a guest's secrets.
            let what = format!("{:?} error at column {}", error.classify(), error.column());
            Error::new(
                ErrorKind::Lost,
                format!("the reply to {} is not what Proxmox sends ({what})", request.route),
            )
        })
    }

    async fn fetch(&self, request: &Request) -> Result<Bytes> {
        let _turn = match &request.host {
            Some(host) => self.limits.enter(host, request.lane).await,
            None => [None, None],
        };
        let is_for_guest = matches!(request.lane, Lane::Agent | Lane::SilentAgent);
        (|| self.try_each_url(request))
            .retry(ConstantBuilder::new().with_delay(Duration::from_millis(200)).with_max_times(1))
            .when(|error| request.is_read() && !is_for_guest && error.kind == ErrorKind::Lost)
            .await
    }

    async fn try_each_url(&self, request: &Request) -> Result<Bytes> {
        let urls = &self.credentials.urls;
        let first = self.preferred.load(Relaxed);
        let mut failure = Error::new(ErrorKind::Unreachable, "no URL is given");
        for index in (first..first + urls.len()).map(|index| index % urls.len()) {
            let (error, blames_url) = match self.exchange(&urls[index], request).await {
                Ok(response) if response.status().is_success() => return Ok(response.into_body()),
                Ok(response) => {
                    let error = self.refusal(request, &response);
                    // A host that has lost quorum may be cut off from a majority that another URL reaches.
                    let blames_url = matches!(error.kind, ErrorKind::NoQuorum | ErrorKind::Unreachable);
                    (error, blames_url)
                }
                Err(error) => (error, true),
            };
            if !blames_url {
                return Err(error);
            }
            self.preferred.store((index + 1) % urls.len(), Relaxed);
            if !matches!(error.kind, ErrorKind::Unreachable | ErrorKind::Untrusted) {
                return Err(error);
            }
            // Of several failures, the one that a person must mend says most.
            if failure.kind != ErrorKind::Untrusted {
                failure = error;
            }
        }
        Err(failure)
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
            (ErrorKind::Unauthorized, _) => format!(
                "Proxmox does not accept the token {} ({error}): check its ID, its secret and that it has not expired",
                self.token()
            ),
            (ErrorKind::Forbidden, _) => {
                let major = Some(self.major.load(Relaxed)).filter(|major| *major != 0);
                return access::explain(self.token(), major, request, &error.to_string());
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
        self.major.store(version.major, Relaxed);
        Ok(version)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn http(request: Request) -> http::Request<Bytes> {
        let credentials = Credentials::parse(|key| match key {
            "url" => Some("pve".into()),
            "token" | "secret" => Some("a@pve!b".into()),
            _ => None,
        })
        .unwrap();
        request.to_http(&credentials.urls[0], &credentials).unwrap()
    }

    #[test]
    fn text_stays_text_in_paths_queries_and_forms() {
        let delete = http(
            Request::new(Method::DELETE, "/a/{x}/{y}").arg("../{y}?").arg("s:iso/b.iso").param("k", "1&2"),
        );
        assert_eq!(delete.uri(), "https://pve:8006/api2/json/a/..%2F%7By%7D%3F/s%3Aiso%2Fb.iso?k=1%262");
        assert!(delete.body().is_empty());
        assert_eq!(http(Request::post("/a").param("tags", "a;b=c")).body(), "tags=a%3Bb%3Dc");
    }
}
