//! A private CA for the cluster, and a certificate for each host.

use std::collections::BTreeMap;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivatePkcs8KeyDer;
use sha2::{Digest as _, Sha256};

use crate::model::State;
use crate::{Error, Sim};

#[expect(deprecated, reason = "ring has no post-quantum key exchange, which loopback does not need")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub(crate) struct Certificate {
    pub pem: String,
    pub fingerprint: String,
}

impl Certificate {
    fn of(certificate: &rcgen::Certificate) -> Self {
        let pairs: Vec<_> =
            Sha256::digest(certificate.der()).iter().map(|byte| format!("{byte:02X}")).collect();
        Self { pem: certificate.pem(), fingerprint: pairs.join(":") }
    }
}

pub(crate) struct Authority {
    pub root: Certificate,
    pub hosts: BTreeMap<String, (Certificate, Arc<ServerConfig>)>,
}

impl Authority {
    fn new<'a>(names: impl Iterator<Item = &'a String>) -> Result<Self, Error> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
        params.distinguished_name.push(DnType::CommonName, "pve-sim cluster CA");
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;

        let mut hosts = BTreeMap::new();
        for name in names {
            let mut params =
                CertificateParams::new(["127.0.0.1", "::1", "localhost", name].map(String::from))?;
            params.distinguished_name.push(DnType::CommonName, name);
            params.use_authority_key_identifier_extension = true;
            let key = KeyPair::generate()?;
            let leaf = params.signed_by(&key, &issuer)?;
            let config = ServerConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(
                    vec![leaf.der().clone()],
                    PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
                )?;
            hosts.insert(name.clone(), (Certificate::of(&leaf), Arc::new(config)));
        }
        Ok(Self { root: Certificate::of(issuer.as_ref()), hosts })
    }
}

impl Sim {
    /// Made on first use, since a simulator that is only called in process needs none.
    pub(crate) fn authority(&self, state: &State) -> Result<&Authority, Error> {
        if let Some(authority) = self.0.authority.get() {
            return Ok(authority);
        }
        let authority = Authority::new(state.hosts.keys())?;
        Ok(self.0.authority.get_or_init(|| authority))
    }
}
