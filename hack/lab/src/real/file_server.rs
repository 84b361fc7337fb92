//! Serves the apt archives and image registries, which are plain files in a folder for each host.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::future::try_join_all;
use futures::stream::{self, BoxStream, StreamExt};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, HOST};
use http::{Request, Response, StatusCode};
use http_body_util::StreamBody;
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::{Link, Network, assembled};
use crate::repository;

const IMAGE_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const CHUNK_BYTES: usize = 64 << 10;

type Body = StreamBody<BoxStream<'static, Result<Frame<Bytes>, Infallible>>>;

/// Serves HTTP and HTTPS until the results are dropped.
pub(super) async fn start(address: Ipv4Addr, link: &Arc<Link>) -> Result<[AbortOnDropHandle<()>; 2]> {
    let tls = tls().context("reading the file server's certificate")?;
    let plain = accept(TcpListener::bind((address, 80)).await?, None, link.clone());
    let secure = accept(TcpListener::bind((address, 443)).await?, Some(tls), link.clone());
    Ok([plain, secure].map(|server| AbortOnDropHandle::new(tokio::spawn(server))))
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, which the lab does not need")]
fn tls() -> Result<TlsAcceptor> {
    let certificate = CertificateDer::from_pem_file(assembled("tls/server.crt"))?;
    let config = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], PrivateKeyDer::from_pem_file(assembled("tls/server.key"))?)?;
    Ok(Arc::new(config).into())
}

async fn accept(listener: TcpListener, tls: Option<TlsAcceptor>, link: Arc<Link>) {
    while let Ok((stream, _)) = listener.accept().await {
        let (tls, link) = (tls.clone(), link.clone());
        tokio::spawn(async move {
            match tls {
                Some(tls) => converse(tls.accept(stream).await?, link).await,
                None => converse(stream, link).await,
            }
        });
    }
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, link: Arc<Link>) -> Result<()> {
    let service = service_fn(move |request| answer(request, link.clone()));
    Ok(http1::Builder::new().serve_connection(TokioIo::new(stream), service).await?)
}

async fn answer(request: Request<Incoming>, link: Arc<Link>) -> http::Result<Response<Body>> {
    let host = request.headers().get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    let path = request.uri().path();
    let content = match file_for(host, path).filter(|_| link.reaches(host)) {
        _ if path == "/cni.yaml" => manifests(&["cni.yaml"]).await,
        _ if path.ends_with("/kube-flannel.yml") => manifests(&["cni.yaml", "flannel-config.yaml"]).await,
        Some(file) => tokio::fs::read(assembled("www").join(file)).await.ok(),
        None => None,
    };
    let status = if content.is_some() { StatusCode::OK } else { StatusCode::NOT_FOUND };
    let content = Bytes::from(content.unwrap_or_default());
    let mut response = Response::builder().status(status).header(CONTENT_LENGTH, content.len());
    if path.contains("/manifests/") {
        response = response.header(CONTENT_TYPE, IMAGE_MANIFEST);
    }
    let chunks: Vec<_> = content.chunks(CHUNK_BYTES).map(|chunk| content.slice_ref(chunk)).collect();
    let carry = move |chunk: Bytes| {
        let link = link.clone();
        async move {
            link.carry(chunk.len()).await;
            Ok(Frame::data(chunk))
        }
    };
    response.body(StreamBody::new(stream::iter(chunks).then(carry).boxed()))
}

/// Some of the manifests in `hack/cluster`, as one.
async fn manifests(names: &[&str]) -> Option<Vec<u8>> {
    let files = names.iter().map(|name| tokio::fs::read(repository().join("hack/cluster").join(name)));
    Some(try_join_all(files).await.ok()?.join(&b"---\n"[..]))
}

/// `None` for a path that would leave the served folder.
fn file_for(host: &str, path: &str) -> Option<PathBuf> {
    let file = format!("{host}{}", percent_decode_str(path).decode_utf8().ok()?);
    let parts = Path::new(&file).components().skip((host == Network::MIRROR).into());
    parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_decoded_and_stay_in_the_folder() {
        assert_eq!(file_for("apt", "/core%3a//./a%2b1.deb"), Some("apt/core:/a+1.deb".into()));
        assert_eq!(file_for("apt", "/%2e%2e/tls/server.key"), None);
        assert_eq!(file_for("", "/etc/hostname"), None);
    }
}
