//! The simulator on a loopback HTTPS port.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, header::CONNECTION};
use http_body_util::{BodyExt as _, Full, Limited};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

use crate::{Error, Sim};

const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const REQUESTS_PER_CONNECTION: usize = 100;
/// Proxmox has no such limit, but the simulator keeps uploads in memory.
const LARGEST_BODY: usize = 256 << 20;

/// A listener. Dropping it closes the port and its connections.
pub struct Server {
    addr: SocketAddr,
    ca_pem: String,
    fingerprint: String,
    accepting: JoinHandle<()>,
}

impl Server {
    /// Without `/api2/json`.
    pub fn url(&self) -> String {
        format!("https://{}", self.addr)
    }

    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    pub fn ca_pem(&self) -> &str {
        &self.ca_pem
    }

    /// Of this listener's certificate: SHA-256, in colon-separated pairs.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// Returns when the port is free again.
    pub async fn stop(mut self) {
        self.accepting.abort();
        let _cancelled = (&mut self.accepting).await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}

impl Sim {
    /// Listens on a free loopback port, and answers as long as any host is on.
    pub async fn serve(&self) -> Result<Server, Error> {
        self.serve_at(None, (Ipv4Addr::LOCALHOST, 0).into()).await
    }

    /// With a host, this is that host's own port, and drops connections while the host is off.
    pub async fn serve_at(&self, host: Option<&str>, addr: SocketAddr) -> Result<Server, Error> {
        if !addr.ip().is_loopback() {
            return Err(Error::Invalid(format!("{addr} is not a loopback address; use 127.0.0.1 or [::1]")));
        }
        let authority = self.authority(&self.state())?;
        let (_, (leaf, tls)) =
            (authority.hosts.iter().find(|(name, _)| host.is_none_or(|host| host == *name)))
                .ok_or_else(|| Error::Invalid(format!("no such host '{}'", host.unwrap_or_default())))?;
        let listener =
            TcpListener::bind(addr).await.map_err(Error::io(format!("cannot listen on {addr}")))?;
        self.state().follow_wall_clock();
        let port = Port { sim: self.clone(), host: host.map(Into::into), tls: tls.clone().into() };
        Ok(Server {
            addr: listener.local_addr().map_err(Error::io("cannot tell the listener's address"))?,
            ca_pem: authority.root.pem.clone(),
            fingerprint: leaf.fingerprint.clone(),
            accepting: tokio::spawn(port.accept(listener)),
        })
    }
}

#[derive(Clone)]
struct Port {
    sim: Sim,
    host: Option<String>,
    tls: TlsAcceptor,
}

impl Port {
    async fn accept(self, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            match listener.accept().await {
                Ok((stream, _)) => _ = connections.spawn(self.clone().converse(stream)),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
            while connections.try_join_next().is_some() {}
        }
    }

    fn answering_host(&self) -> io::Result<String> {
        let host = match self.host.clone() {
            Some(name) => self.sim.state().host(&name).is_ok_and(|host| host.is_on()).then_some(name),
            None => self.sim.first_host_on(),
        };
        host.ok_or_else(|| io::ErrorKind::HostUnreachable.into())
    }

    async fn converse(self, stream: TcpStream) -> io::Result<()> {
        self.answering_host()?;
        stream.set_nodelay(true)?;
        let stream = tokio::time::timeout(IDLE_TIMEOUT, self.tls.accept(stream)).await??;
        let served = AtomicUsize::new(0);
        let service = service_fn(|request| self.answer(request, served.fetch_add(1, Relaxed) + 1));
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_headers(63);
        http.serve_connection(TokioIo::new(stream), service).await.map_err(io::Error::other)
    }

    async fn answer(
        &self,
        request: http::Request<Incoming>,
        nth: usize,
    ) -> io::Result<http::Response<Full<Bytes>>> {
        let (head, body) = request.into_parts();
        let last = nth >= REQUESTS_PER_CONNECTION || head.uri.path().ends_with("/upload");
        let body = Limited::new(body, LARGEST_BODY).collect().await.map_err(io::Error::other)?.to_bytes();
        let mut response =
            self.sim.handle_at(&self.answering_host()?, http::Request::from_parts(head, body)).await;
        if last {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response.map(Full::new))
    }
}
