//! A private CA for the cluster, and a certificate for each host.

use std::collections::BTreeMap;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivatePkcs8KeyDer;
use sha2::{Digest as _, Sha256};

use crate::model::{HostState, State};
use crate::{Error, Sim};

const PRODUCT: &str = "Proxmox Virtual Environment";

#[expect(deprecated, reason = "ring has no post-quantum key exchange, which loopback does not need")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub(crate) struct Certificate {
    pub pem: String,
    pub fingerprint: String,
    pub subject: String,
    /// The names and addresses that it is valid for.
    pub names: Vec<String>,
    /// From when and until when it is valid, in Unix time.
    pub validity: (i64, i64),
}

impl Certificate {
    fn of(certificate: &rcgen::Certificate, subject: String, names: Vec<String>) -> Self {
        let defaults = CertificateParams::default();
        let validity = (defaults.not_before.unix_timestamp(), defaults.not_after.unix_timestamp());
        let pairs: Vec<_> =
            Sha256::digest(certificate.der()).iter().map(|byte| format!("{byte:02X}")).collect();
        Self { pem: certificate.pem(), fingerprint: pairs.join(":"), subject, names, validity }
    }
}

pub(crate) struct Authority {
    pub root: Certificate,
    pub hosts: BTreeMap<String, (Certificate, Arc<ServerConfig>)>,
}

impl Authority {
    fn new(state: &State) -> Result<Self, Error> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
        let cluster = uuid::Uuid::nil().to_string();
        let root = name(&mut params, [("CN", PRODUCT), ("OU", &cluster), ("O", "PVE Cluster Manager CA")]);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;

        let mut hosts = BTreeMap::new();
        for (host, HostState { address, .. }) in &state.hosts {
            let names = ["127.0.0.1", "0000:0000:0000:0000:0000:0000:0000:0001", "localhost", address, host];
            let names = Vec::from(names.map(String::from));
            let mut params = CertificateParams::new(names.clone())?;
            let subject = name(&mut params, [("OU", "PVE Cluster Node"), ("O", PRODUCT), ("CN", host)]);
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
            hosts.insert(host.clone(), (Certificate::of(&leaf, subject, names), Arc::new(config)));
        }
        Ok(Self { root: Certificate::of(issuer.as_ref(), root, Vec::new()), hosts })
    }
}

/// Sets a certificate's subject, and returns it as OpenSSL prints it.
fn name(params: &mut CertificateParams, parts: [(&str, &str); 3]) -> String {
    params.distinguished_name = rcgen::DistinguishedName::new();
    for (key, value) in parts {
        let kind = match key {
            "CN" => DnType::CommonName,
            "OU" => DnType::OrganizationalUnitName,
            _ => DnType::OrganizationName,
        };
        params.distinguished_name.push(kind, value);
    }
    parts.map(|(key, value)| format!("/{key}={value}")).concat()
}

impl Sim {
    /// Made on first use, since a simulator that is only called in process needs none.
    pub(crate) fn authority(&self, state: &State) -> Result<&Authority, Error> {
        if let Some(authority) = self.0.authority.get() {
            return Ok(authority);
        }
        let authority = Authority::new(state)?;
        Ok(self.0.authority.get_or_init(|| authority))
    }
}
