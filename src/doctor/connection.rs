//! Checks that each URL of Proxmox answers, that its certificate is trusted, and that it accepts the token.

use std::sync::Arc;

use futures::future::join_all;
use url::Url;

use super::{Check::Connection, Finding, report::Status};
use crate::proxmox::{
    Client, Credentials, Error, ErrorKind, Fingerprint, Https, Result, Version, privileges::quote,
};

/// What came of asking one URL for its version.
struct Attempt {
    result: Result<(Client, Version)>,
    refused_certificate: Option<Fingerprint>,
}

/// Tries every URL, and returns a client for the first that works.
pub async fn check(credentials: &Credentials, findings: &mut Vec<Finding>) -> Option<(Client, Version)> {
    let attempts = join_all(credentials.urls.iter().map(|url| connect(credentials, url))).await;
    let working = attempts.iter().find_map(|attempt| attempt.result.clone().ok());
    // Each host has a certificate of its own, and the variable must list them all.
    let offered = attempts.iter().filter_map(|attempt| attempt.refused_certificate);
    let mut fingerprints: Vec<_> = credentials.trust.fingerprints.iter().copied().chain(offered).collect();
    fingerprints.dedup();

    for (url, attempt) in credentials.urls.iter().zip(attempts) {
        let origin = url.origin().ascii_serialization();
        findings.push(match attempt.result {
            Ok(_) => Finding::ok(Connection, format!("{origin} accepts the token {}", credentials.token)),
            Err(error) => {
                let status = if working.is_some() { Status::Warning } else { Status::Failed };
                let mend = mend(&error, &credentials.token, &fingerprints);
                Finding { status, ..Finding::of_error(error).mended_by(mend) }
            }
        });
    }
    if credentials.trust.insecure {
        let message = "certificates are not verified, so anyone on the way can take the token";
        findings.push(Finding::warning(Connection, message).mended_by("unset PROXMOX_INSECURE"));
    }
    working
}

async fn connect(credentials: &Credentials, url: &Url) -> Attempt {
    let https = match Https::new(&credentials.trust) {
        Ok(https) => Arc::new(https),
        Err(error) => {
            let result = Err(Error::new(ErrorKind::Unreachable, error.to_string()));
            return Attempt { result, refused_certificate: None };
        }
    };
    let client = Client::new(Credentials { urls: vec![url.clone()], ..credentials.clone() }, https.clone());
    let result = client.version().await.map(|version| (client, version));
    Attempt { result, refused_certificate: https.refused_certificate() }
}

fn mend(error: &Error, token: &str, fingerprints: &[Fingerprint]) -> String {
    match error.kind {
        ErrorKind::Untrusted => {
            let fingerprints: Vec<_> = fingerprints.iter().map(Fingerprint::to_string).collect();
            format!("export PROXMOX_FINGERPRINT={}", fingerprints.join(","))
        }
        ErrorKind::Unauthorized => {
            format!("pveum user token list {}", quote(token.split('!').next().unwrap_or_default()))
        }
        _ => "export PROXMOX_URL=https://HOST:8006    # behind a reverse proxy, :443".into(),
    }
}
