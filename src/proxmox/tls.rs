//! Deciding whether a Proxmox host's certificate is acceptable.

use std::sync::Arc;

use parking_lot::Mutex;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{
        CryptoProvider, WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
};

use super::{Fingerprint, Trust};

/// Starts the text of a refusal, by which the transport knows one in a chain of errors.
pub(super) const REFUSAL: &str = "its certificate is not trusted";

/// Chooses rustls's provider for the process. Call it before making any client.
pub fn install_crypto() {
    // An error means that one is installed already.
    let _ = provider().install_default();
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it is what kube builds with")]
fn provider() -> CryptoProvider {
    ring::default_provider()
}

/// Where a client notes the last certificate that it refused.
pub(super) type LastRefused = Arc<Mutex<Option<Fingerprint>>>;

pub(super) fn client_config(trust: &Trust, last_refused: LastRefused) -> Result<ClientConfig, Error> {
    let provider = Arc::new(provider());
    let mut roots = RootCertStore::empty();
    if *trust == Trust::default() {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    } else {
        roots.add_parsable_certificates(trust.roots.iter().cloned());
    }
    let verifier = Verifier {
        chain: WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider.clone()).build().ok(),
        fingerprints: trust.fingerprints.clone(),
        insecure: trust.insecure,
        has_own_roots: !trust.roots.is_empty(),
        algorithms: provider.signature_verification_algorithms,
        last_refused,
    };
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth())
}

#[derive(Debug)]
struct Verifier {
    /// `None` where there is no CA to go by.
    chain: Option<Arc<WebPkiServerVerifier>>,
    has_own_roots: bool,
    fingerprints: Vec<Fingerprint>,
    insecure: bool,
    algorithms: WebPkiSupportedAlgorithms,
    last_refused: LastRefused,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let fingerprint = Fingerprint::of(leaf);
        if self.insecure || self.fingerprints.contains(&fingerprint) {
            return Ok(ServerCertVerified::assertion());
        }
        let why = match self
            .chain
            .as_ref()
            .map(|chain| chain.verify_server_cert(leaf, intermediates, name, ocsp, now))
        {
            Some(Ok(verified)) => return Ok(verified),
            None if !self.fingerprints.is_empty() => "it has none of the given fingerprints".to_owned(),
            Some(Err(Error::InvalidCertificate(CertificateError::UnknownIssuer))) if self.has_own_roots => {
                "the given CA did not sign it; for a certificate from a public CA, give none".to_owned()
            }
            None | Some(Err(Error::InvalidCertificate(CertificateError::UnknownIssuer))) => {
                "no known CA signed it".to_owned()
            }
            Some(Err(error)) => error.to_string(),
        };
        *self.last_refused.lock() = Some(fingerprint);
        Err(Error::General(format!(
            "{REFUSAL}: {why}. Give the CA in /etc/pve/pve-root-ca.pem as root_ca (PROXMOX_CA), or, if the host \
             shows the same fingerprint, set fingerprint (PROXMOX_FINGERPRINT) to {fingerprint}"
        )))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
