//! Getting one request to one URL and back.

use std::{error::Error, iter, time::Duration};

use bytes::{Bytes, BytesMut};
use futures::future::BoxFuture;
use http::{Request, Response};

use super::{Trust, tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Proxmox closes a connection that has been idle for 5 s, and a write that races with that is in doubt.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);

/// A guest file of 16 MiB, Proxmox's limit, takes up to six times that in JSON.
const MAX_REPLY_BYTES: usize = 100 << 20;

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

pub struct Https(reqwest::Client);

impl Https {
    pub fn new(trust: &Trust) -> Result<Self, SendError> {
        let builder = reqwest::Client::builder()
            .tls_backend_preconfigured(
                tls::client_config(trust).map_err(|error| SendError::NotSent(error.to_string()))?,
            )
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(concat!("capve/", env!("CARGO_PKG_VERSION")));
        Ok(Self(builder.build()?))
    }
}

impl Transport for Https {
    fn send(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Bytes>, SendError>> {
        Box::pin(async {
            let mut reply = self.0.execute(request.try_into()?).await?;
            let mut response = Response::new(());
            *response.status_mut() = reply.status();
            *response.extensions_mut() = reply.extensions().clone();
            let mut body = BytesMut::new();
            while let Some(chunk) = reply.chunk().await? {
                body.extend_from_slice(&chunk);
                if body.len() > MAX_REPLY_BYTES {
                    return Err(SendError::Lost(format!(
                        "the reply is larger than {} MiB",
                        MAX_REPLY_BYTES >> 20
                    )));
                }
            }
            Ok(response.map(|()| body.freeze()))
        })
    }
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
