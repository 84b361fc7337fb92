use std::io;
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, pem::PemObject as _};
use sha2::{Digest as _, Sha256};
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::TcpStream;

use super::*;

/// The whole reply, and the fingerprint of the certificate, which is verified against the CA.
async fn fetch(server: &Server, request_line: &str, rest: &str) -> io::Result<(String, String)> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(server.ca_pem().as_bytes()).unwrap()).unwrap();
    let config = rustls::ClientConfig::builder_with_provider(crate::tls::provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
    let mut stream =
        connector.connect(server.addr().ip().into(), TcpStream::connect(server.addr()).await?).await?;
    let fingerprint = hex::encode_upper(Sha256::digest(&stream.get_ref().1.peer_certificates().unwrap()[0]));
    let headers = format!("Connection: close\r\nAuthorization: PVEAPIToken={TOKEN_ID}={TOKEN_SECRET}");
    stream.write_all(format!("{request_line} HTTP/1.1\r\n{headers}\r\n{rest}\r\n").as_bytes()).await?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await?;
    Ok((reply, fingerprint))
}

#[tokio::test]
async fn errors_reach_the_wire_as_reason_phrases() {
    let server = Api::instant(Version::V8Early).sim.serve().await.unwrap();
    let (reply, fingerprint) = fetch(&server, "GET /api2/json/nodes/pve1/qemu/100/config", "").await.unwrap();
    assert!(reply.starts_with("HTTP/1.1 500 Configuration file 'nodes/pve1/"), "{reply}");
    assert_eq!(server.fingerprint().replace(':', ""), fingerprint);
    let (reply, _) =
        fetch(&server, "POST /api2/json/pools", "Transfer-Encoding: chunked\r\n\r\n0\r\n").await.unwrap();
    assert!(reply.starts_with("HTTP/1.1 501 chunked transfer encoding not supported"), "{reply}");
}

#[tokio::test]
async fn each_host_has_its_own_port_and_certificate() {
    let sim = Api::instant(Version::V9).sim;
    let any_port = "127.0.0.1:0".parse().unwrap();
    let first = sim.serve_at(Some("pve1"), any_port).await.unwrap();
    let second = sim.serve_at(Some("pve2"), any_port).await.unwrap();
    assert!(first.fingerprint() != second.fingerprint() && first.ca_pem() == second.ca_pem());
    let certificates = "GET /api2/json/nodes/pve2/certificates/info";

    sim.host_off("pve1").unwrap();
    assert!(fetch(&first, certificates, "").await.is_err());
    assert!(fetch(&second, certificates, "").await.unwrap().0.contains(second.fingerprint()));
    sim.host_on("pve1").unwrap();
    let fingerprint = first.fingerprint().to_owned();
    first.stop().await;
    let again = sim.serve_at(Some("pve1"), any_port).await.unwrap();
    assert_eq!(fetch(&again, certificates, "").await.unwrap().1, fingerprint.replace(':', ""));
}
