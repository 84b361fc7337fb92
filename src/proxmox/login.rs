//! Logging in with a password. The ticket that it gives stands in a token's place in [`Credentials`].

use std::sync::Arc;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;
use url::Url;

use super::{Client, Credentials, Error, ErrorKind, Fingerprint, Https, Request, Result, Trust, scalar};

const ROUTE: &str = "/access/ticket";

/// The ticket and its CSRF token, if the credentials are a login's. Their secret holds the two with a space between,
/// which a token's secret never has.
pub(super) fn ticket(credentials: &Credentials) -> Option<(&str, &str)> {
    credentials.secret.expose_secret().split_once(' ')
}

/// The headers that say who calls. There are none before a login.
pub(super) fn headers(credentials: &Credentials) -> Vec<(&'static str, String)> {
    match (ticket(credentials), credentials.secret.expose_secret()) {
        (Some((ticket, csrf)), _) => vec![
            ("cookie", format!("PVEAuthCookie={}", utf8_percent_encode(ticket, NON_ALPHANUMERIC))),
            ("csrfpreventiontoken", csrf.to_owned()),
        ],
        (None, "") => Vec::new(),
        (None, secret) => vec![("authorization", format!("PVEAPIToken={}={secret}", credentials.token))],
    }
}

/// One Proxmox host, as someone who has not logged in sees it.
pub(crate) struct Gate {
    anonymous: Credentials,
    https: Arc<Https>,
}

/// What came of a password or a second factor.
pub(crate) enum Login {
    Accepted(Credentials),
    NeedsSecondFactor(Challenge),
    /// Proxmox gives one answer for a wrong password, an unknown user and a locked account.
    Refused,
}

/// Proof that the password was right, to be sent back with the second factor.
pub(crate) struct Challenge {
    user: String,
    ticket: SecretString,
}

#[derive(Deserialize)]
struct Reply {
    username: String,
    ticket: String,
    #[serde(rename = "CSRFPreventionToken")]
    csrf: String,
    #[serde(default, rename = "NeedTFA", deserialize_with = "scalar::flag")]
    needs_second_factor: bool,
}

impl Gate {
    pub fn new(url: &Url, trust: Trust) -> Result<Self> {
        let https =
            Https::new(&trust).map_err(|error| Error::new(ErrorKind::Unreachable, error.to_string()))?;
        let anonymous =
            Credentials { urls: vec![url.clone()], token: String::new(), secret: "".into(), trust };
        Ok(Self { anonymous, https: Arc::new(https) })
    }

    /// The fingerprint of the certificate that `url` shows. The handshake is broken off, so no request is sent.
    pub async fn certificate(url: &Url) -> Result<Fingerprint> {
        let gate = Self::new(url, Trust { fingerprints: vec![Fingerprint::of(&[])], ..Trust::default() })?;
        let knocked = gate.knock().await;
        gate.https.refused_certificate().ok_or_else(|| {
            knocked.err().unwrap_or_else(|| Error::new(ErrorKind::Untrusted, "the host shows no certificate"))
        })
    }

    /// Checks that the certificate is trusted and that Proxmox answers, with the one read that needs no login.
    pub async fn knock(&self) -> Result<()> {
        self.client().call_at::<IgnoredAny>(0, &Request::get(ROUTE)).await.map(drop)
    }

    pub async fn log_in(&self, user: &str, password: &SecretString) -> Result<Login> {
        self.post(Request::post(ROUTE).param("username", user).param("password", password.expose_secret()))
            .await
    }

    pub async fn answer(&self, challenge: &Challenge, code: &SecretString) -> Result<Login> {
        let request = Request::post(ROUTE)
            .param("username", &challenge.user)
            .param("tfa-challenge", challenge.ticket.expose_secret());
        self.post(request.param("password", challenge.response(code.expose_secret()))).await
    }

    async fn post(&self, request: Request) -> Result<Login> {
        let Reply { username, ticket, csrf, needs_second_factor } =
            match self.client().call_at(0, &request).await {
                Err(error) if error.kind == ErrorKind::Unauthorized => return Ok(Login::Refused),
                reply => reply?,
            };
        Ok(if needs_second_factor {
            Login::NeedsSecondFactor(Challenge { user: username, ticket: ticket.into() })
        } else {
            let secret = format!("{ticket} {csrf}").into();
            Login::Accepted(Credentials { token: username, secret, ..self.anonymous.clone() })
        })
    }

    fn client(&self) -> Client {
        Client::new(self.anonymous.clone(), self.https.clone())
    }
}

impl Challenge {
    /// Whether the account has a factor that can be typed. WebAuthn needs a browser.
    pub fn takes_a_code(&self) -> bool {
        ["totp", "yubico", "recovery"].iter().any(|kind| self.offers(kind))
    }

    /// The ticket is `PVE:!tfa!<JSON>:<time>::<signature>`, and the JSON has a key for each kind of factor.
    fn offers(&self, kind: &str) -> bool {
        let ticket = self.ticket.expose_secret();
        let encoded = ticket.split(':').find_map(|part| part.strip_prefix("!tfa!")).unwrap_or_default();
        match serde_json::from_str::<Value>(&percent_decode_str(encoded).decode_utf8_lossy()) {
            Ok(offered) => !matches!(offered[kind], Value::Null | Value::Bool(false)),
            // A form that we do not know must not keep a person from trying.
            Err(_) => true,
        }
    }

    /// A code with its kind in front, which its shape tells.
    fn response(&self, code: &str) -> String {
        let code = code.replace(char::is_whitespace, "");
        let kind = if code.contains('-') {
            "recovery"
        } else if self.offers("yubico") && !code.bytes().all(|byte| byte.is_ascii_digit()) {
            "yubico"
        } else {
            "totp"
        };
        format!("{kind}:{code}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn challenge(offered: &str) -> Challenge {
        let ticket = format!("PVE:!tfa!{}:6B333454::c2ln", utf8_percent_encode(offered, NON_ALPHANUMERIC));
        Challenge { user: "root@pam".into(), ticket: ticket.into() }
    }

    #[test]
    fn the_shape_of_a_code_tells_its_kind() {
        let challenge = challenge(r#"{"totp":true,"yubico":true,"recovery":[0,1]}"#);
        assert_eq!(challenge.response(" 123 456\n"), "totp:123456");
        assert_eq!(challenge.response("0a1b-2c3d-4e5f-6071"), "recovery:0a1b-2c3d-4e5f-6071");
        assert_eq!(challenge.response("ccccccbtuvnr"), "yubico:ccccccbtuvnr");
    }

    #[test]
    fn a_security_key_alone_cannot_be_typed() {
        assert!(!challenge(r#"{"totp":false,"webauthn":{"publicKey":{}}}"#).takes_a_code());
        assert!(challenge(r#"{"recovery":[3],"webauthn":{"publicKey":{}}}"#).takes_a_code());
    }
}
