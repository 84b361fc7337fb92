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
    result: Result<Version>,
    refused_certificate: Option<Fingerprint>,
}

/// Tries every URL, and returns a client for those that work.
pub async fn check(credentials: &Credentials, findings: &mut Vec<Finding>) -> Option<(Client, Version)> {
    let attempts = join_all(credentials.urls.iter().map(|url| connect(credentials, url))).await;
    let working = credentials.urls.iter().zip(&attempts).filter(|(_, attempt)| attempt.result.is_ok());
    let urls: Vec<_> = working.map(|(url, _)| url.clone()).collect();
    // Each host has a certificate of its own, and the variable must list them all.
    let offered = attempts.iter().filter_map(|attempt| attempt.refused_certificate);
    let mut fingerprints: Vec<_> = credentials.trust.fingerprints.iter().copied().chain(offered).collect();
    fingerprints.dedup();

    for (url, attempt) in credentials.urls.iter().zip(attempts) {
        let origin = url.origin().ascii_serialization();
        findings.push(match attempt.result {
            Ok(_) => Finding::ok(Connection, format!("{origin} accepts the token {}", credentials.token)),
            Err(error) => {
                let mut finding = refusal(error, &credentials.token, &fingerprints);
                finding.status = if urls.is_empty() { Status::Failed } else { Status::Warning };
                finding
            }
        });
    }
    if credentials.trust.insecure {
        let message = "certificates are not verified, so anyone on the way can take the token";
        findings.push(Finding::warning(Connection, message).mended_by("unset PROXMOX_INSECURE"));
    }
    if urls.is_empty() {
        return None;
    }
    // The client words its refusals for the version that it was told.
    let connected = async {
        let client = Client::connect(Credentials { urls, ..credentials.clone() })?;
        client.version().await.map(|version| (client, version))
    };
    connected.await.map_err(|error| findings.push(Finding::of_error(error))).ok()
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
    Attempt { result: client.version().await, refused_certificate: https.refused_certificate() }
}

fn refusal(mut error: Error, token: &str, fingerprints: &[Fingerprint]) -> Finding {
    let command = match error.kind {
        ErrorKind::Untrusted => {
            let fingerprints: Vec<_> = fingerprints.iter().map(Fingerprint::to_string).collect();
            format!("export PROXMOX_FINGERPRINT={}", fingerprints.join(","))
        }
        ErrorKind::Unauthorized => {
            format!("pveum user token list {}", quote(token.split('!').next().unwrap_or_default()))
        }
        _ => {
            error.message +=
                ". Check PROXMOX_URL: its port is 8006 unless it names another, such as a proxy's 443";
            return Finding::of_error(error);
        }
    };
    Finding::of_error(error).mended_by(command)
}
