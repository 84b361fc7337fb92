//! Each URL, its certificate, and the token.

use futures::future::join_all;
use url::Url;

use super::{Check::Connection, Finding, report::Status};
use crate::proxmox::{
    Client, Credentials, Error, ErrorKind, Fingerprint, Result, Version, privileges::quote,
};

/// Tries every URL, and returns a client for the first that works.
pub async fn check(credentials: &Credentials, findings: &mut Vec<Finding>) -> Option<(Client, Version)> {
    let attempts = join_all(credentials.urls.iter().map(|url| connect(credentials, url))).await;
    let working = attempts.iter().find_map(|attempt| attempt.clone().ok());
    // Each host has a certificate of its own, and the variable must list them all.
    let offered = attempts.iter().filter_map(|attempt| offered_fingerprint(attempt.as_ref().err()?));
    let mut fingerprints: Vec<_> = credentials.trust.fingerprints.iter().copied().chain(offered).collect();
    fingerprints.dedup();

    for (url, attempt) in credentials.urls.iter().zip(attempts) {
        let origin = url.origin().ascii_serialization();
        findings.push(match attempt {
            Ok(_) => Finding::ok(Connection, format!("{origin} accepts the token {}", credentials.token)),
            Err(error) => {
                let status = if working.is_some() { Status::Warning } else { Status::Failed };
                let mend = mend(&error, &credentials.token, &fingerprints);
                Finding { status, ..Finding::failed(Connection, error).mended_by(mend) }
            }
        });
    }
    if credentials.trust.insecure {
        let message = "certificates are not verified, so anyone on the way can take the token";
        findings.push(Finding::warning(Connection, message).mended_by("unset PROXMOX_INSECURE"));
    }
    working
}

async fn connect(credentials: &Credentials, url: &Url) -> Result<(Client, Version)> {
    let client = Client::connect(Credentials { urls: vec![url.clone()], ..credentials.clone() })?;
    let version = client.version().await?;
    Ok((client, version))
}

/// A refusal of a certificate ends with its fingerprint.
fn offered_fingerprint(error: &Error) -> Option<Fingerprint> {
    error.message.rsplit(' ').next().filter(|_| error.kind == ErrorKind::Untrusted)?.parse().ok()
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
