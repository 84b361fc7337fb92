//! Trusting a host's certificate: first for the password, then for as long as the token lives.

use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use url::Url;

use crate::{
    cli::ask::{Ask, Stop, say},
    proxmox::{self, Client, ErrorKind, Fingerprint, Gate, Trust},
};

const WHERE_SHOWN: &str = "`pvenode cert info` on the host";

/// What the token's users are to trust the host by.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Pin {
    /// The Proxmox cluster's own CA, as PEM in base64.
    Authority(String),
    /// The system's CAs.
    Public,
    /// The one certificate, since no CA that we know vouches for it under this name.
    Certificate(Fingerprint),
}

/// Shows the host's fingerprint, and gives a way to it once a flag, a CA or the person has vouched for it.
pub(super) async fn trust(
    url: &Url,
    vouched: Option<Fingerprint>,
    ask: Ask,
) -> Result<(Gate, Fingerprint), Stop> {
    let origin = url.origin().ascii_serialization();
    let unreachable =
        |error| format!("cannot reach Proxmox ({error}): check --host, which has port 8006 unless told");
    let shown = Gate::certificate(url).await.map_err(unreachable)?;
    say(format_args!("{origin} shows a certificate with the SHA-256 fingerprint\n  {shown}"));

    let refusal = match vouched {
        Some(vouched) if vouched == shown => None,
        Some(_) => {
            Some(format!("that is not the certificate that --fingerprint names: compare with {WHERE_SHOWN}"))
        }
        None if accepts(url, Trust::default()).await.map_err(unreachable)? => {
            say("A CA that this system trusts has signed it.");
            return Ok((Gate::new(url, Trust::default())?, shown));
        }
        None if !ask.is_interactive() => Some(format!(
            "no known CA signed it: if {WHERE_SHOWN} shows the same, give --fingerprint {shown}"
        )),
        None => {
            say(format_args!(
                "Compare it with {WHERE_SHOWN}, or System > Certificates in the web interface."
            ));
            (!ask.confirm("Is it the same?", false)?).then(|| "the certificate is not trusted".to_owned())
        }
    };
    if let Some(why) = refusal {
        return Err(format!("no password was sent, since {why}").into());
    }
    let gate = Gate::new(url, Trust { fingerprints: vec![shown], ..Trust::default() })?;
    gate.knock().await.map_err(unreachable)?;
    Ok((gate, shown))
}

/// The longest-lived trust that a handshake proves to work. `client` must already trust the host, which is what
/// makes the CA that it fetches genuine.
pub(super) async fn pin(client: &Client, url: &Url, shown: Fingerprint) -> proxmox::Result<Pin> {
    if let Some(pem) = client.authority_pem().await?
        && let Ok(root) = CertificateDer::from_pem_slice(pem.as_bytes())
        && accepts(url, Trust { roots: vec![root], ..Trust::default() }).await?
    {
        return Ok(Pin::Authority(BASE64_STANDARD.encode(pem)));
    }
    Ok(if accepts(url, Trust::default()).await? { Pin::Public } else { Pin::Certificate(shown) })
}

async fn accepts(url: &Url, trust: Trust) -> proxmox::Result<bool> {
    match Gate::new(url, trust)?.knock().await {
        Err(error) if error.kind == ErrorKind::Untrusted => Ok(false),
        result => result.map(|()| true),
    }
}
