//! Getting one request to one URL and back.

use std::{error::Error, iter, time::Duration};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::{Request, Response};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{Fingerprint, Trust, tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Proxmox closes a connection that has been idle for 5 s, and a write that races with that is in doubt.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);

/// A guest file of 16 MiB, Proxmox's limit, takes up to six times that in JSON.
const MAX_REPLY_BYTES: usize = 100 << 20;

/// The bytes of large replies that the whole process holds at once. Decoding one takes up to three times its size.
const BUDGET_BYTES: u32 = 32 << 20;
static BUDGET: Semaphore = Semaphore::const_new(BUDGET_BYTES as usize);
/// A reply up to this size never waits for the budget. The inventory of 5,000 VMs is within it.
const SMALL_REPLY_BYTES: usize = 4 << 20;

pub trait Transport: Send + Sync {
    fn send(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Bytes>, SendError>>;
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum SendError {
    #[error("{0}")]
    NotSent(String),
    #[error("{0}")]
    Untrusted(String),
    /// The request may have arrived.
    #[error("{0}")]
    Lost(String),
}

/// A client for any other server, which trusts the system's CAs.
pub(crate) fn web_client() -> Result<reqwest::ClientBuilder, rustls::Error> {
    let tls = tls::client_config(&Trust::default(), tls::LastRefused::default())?;
    Ok(reqwest::Client::builder().tls_backend_preconfigured(tls))
}

pub struct Https {
    client: reqwest::Client,
    last_refused: tls::LastRefused,
}

impl Https {
    pub fn new(trust: &Trust) -> Result<Self, SendError> {
        let last_refused = tls::LastRefused::default();
        let builder = reqwest::Client::builder()
            .tls_backend_preconfigured(
                tls::client_config(trust, last_refused.clone())
                    .map_err(|error| SendError::NotSent(error.to_string()))?,
            )
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(concat!("capve/", env!("CARGO_PKG_VERSION")));
        Ok(Self { client: builder.build()?, last_refused })
    }

    /// The last certificate that a host showed and that was not trusted.
    pub(crate) fn refused_certificate(&self) -> Option<Fingerprint> {
        *self.last_refused.lock()
    }
}

impl Transport for Https {
    fn send(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Bytes>, SendError>> {
        Box::pin(async { collect(self.client.execute(request.try_into()?).await?, &BUDGET).await })
    }
}

/// A reply's bytes, which hold their part of the budget until they are dropped.
struct Body {
    bytes: Vec<u8>,
    part: Option<SemaphorePermit<'static>>,
}

impl AsRef<[u8]> for Body {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

async fn collect(
    mut reply: reqwest::Response,
    budget: &'static Semaphore,
) -> Result<Response<Bytes>, SendError> {
    let mut response = Response::new(());
    *response.status_mut() = reply.status();
    *response.headers_mut() = reply.headers().clone();
    *response.extensions_mut() = reply.extensions().clone();
    // A reply that is larger than the budget, or does not tell its length, takes all of it.
    let length = reply.content_length().and_then(|length| u32::try_from(length).ok()).unwrap_or(u32::MAX);
    let mut body = Body { bytes: Vec::new(), part: None };
    while let Some(chunk) = reply.chunk().await? {
        let size = body.bytes.len() + chunk.len();
        if size > MAX_REPLY_BYTES {
            return Err(SendError::Lost(format!("the reply is larger than {} MiB", MAX_REPLY_BYTES >> 20)));
        }
        if size > SMALL_REPLY_BYTES && body.part.is_none() {
            body.part = budget.acquire_many(length.min(BUDGET_BYTES)).await.ok();
        }
        // Growing by doubling would take up to three times the reply's size.
        if let Some(whole) = Some(length as usize).filter(|whole| *whole <= MAX_REPLY_BYTES) {
            let allowed = if body.part.is_some() { whole } else { whole.min(SMALL_REPLY_BYTES) };
            body.bytes.reserve_exact(allowed.saturating_sub(body.bytes.len()));
        }
        body.bytes.extend_from_slice(&chunk);
    }
    Ok(response.map(|()| Bytes::from_owner(body)))
}

impl From<reqwest::Error> for SendError {
    fn from(error: reqwest::Error) -> Self {
        let root = iter::successors(Some(&error as &dyn Error), |error| (*error).source()).last();
        let text = root.map(ToString::to_string).unwrap_or_default();
        match text.find(tls::REFUSAL) {
            Some(start) => Self::Untrusted(text[start..].to_owned()),
            None if error.is_connect() || error.is_builder() => Self::NotSent(text),
            None => Self::Lost(text),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::poll;

    use super::*;

    #[tokio::test]
    async fn large_replies_wait_for_one_another_and_small_ones_for_none() {
        static BUDGET: Semaphore = Semaphore::const_new(BUDGET_BYTES as usize);
        let reply = |mib: usize| collect(Response::new(vec![0; mib << 20]).into(), &BUDGET);

        let (first, second) = (reply(16).await.unwrap(), reply(16).await.unwrap());
        let mut oversized = pin!(reply(40));
        assert!(poll!(&mut oversized).is_pending());
        assert_eq!(reply(2).await.unwrap().body().len(), 2 << 20);
        drop(first);
        assert!(poll!(&mut oversized).is_pending());
        drop(second);
        assert_eq!(oversized.await.unwrap().body().len(), 40 << 20);
    }
}
