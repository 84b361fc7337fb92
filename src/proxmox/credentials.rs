//! Credentials, read as people type them. Errors never quote a value: it may be the secret in the wrong place.

use std::{fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use secrecy::{ExposeSecret, SecretString};
use sha2::{Digest, Sha256};
use url::Url;

const DEFAULT_PORT: u16 = 8006;

/// The Secret's keys, and the variables that stand for them.
pub(crate) const VARIABLES: [(&str, &str); 6] = [
    ("url", "PROXMOX_URL"),
    ("token", "PROXMOX_TOKEN"),
    ("secret", "PROXMOX_SECRET"),
    ("root_ca", "PROXMOX_CA"),
    ("fingerprint", "PROXMOX_FINGERPRINT"),
    ("insecure", "PROXMOX_INSECURE"),
];

#[derive(Clone, Debug)]
pub struct Credentials {
    /// Each ends in `/api2/json`. They are tried in turn.
    pub urls: Vec<Url>,
    /// `user@realm!name`, or for a login with a password, `user@realm`.
    pub token: String,
    pub secret: SecretString,
    pub trust: Trust,
}

/// What makes a certificate acceptable. With nothing set, the system's CAs do.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trust {
    pub roots: Vec<CertificateDer<'static>>,
    pub fingerprints: Vec<Fingerprint>,
    pub insecure: bool,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{key} {problem}")]
pub struct CredentialsError {
    pub key: &'static str,
    pub problem: &'static str,
}

impl Credentials {
    /// From the keys of a Secret.
    pub fn parse(get: impl Fn(&str) -> Option<String>) -> Result<Self, CredentialsError> {
        let field = |key| Field { key, text: get(key).unwrap_or_default() };
        Ok(Self {
            urls: field("url").parse(urls)?,
            token: field("token").parse(token)?,
            secret: field("secret").parse(secret)?,
            trust: Trust {
                roots: field("root_ca").parse(roots)?,
                fingerprints: field("fingerprint").parse(|text| items(text).map(str::parse).collect())?,
                insecure: field("insecure").parse(flag)?,
            },
        })
    }

    /// From the `PROXMOX_` variables.
    pub fn from_env() -> Result<Self, CredentialsError> {
        let variable =
            |key: &str| VARIABLES.iter().find(|(name, _)| *name == key).map_or("", |(_, variable)| *variable);
        Self::parse(|key| std::env::var(variable(key)).ok())
            .map_err(|error| CredentialsError { key: variable(error.key), ..error })
    }

    /// Equal for equal credentials, and safe to keep as a map's key.
    pub fn digest(&self) -> [u8; 32] {
        let all =
            format!("{:?} {} {} {:?}", self.url_list(), self.token, self.secret.expose_secret(), self.trust);
        Sha256::digest(all).into()
    }

    pub fn url_list(&self) -> Vec<&str> {
        self.urls.iter().map(Url::as_str).collect()
    }
}

type Parsed<T> = Result<T, &'static str>;

struct Field {
    key: &'static str,
    text: String,
}

impl Field {
    fn parse<T>(self, parse: impl FnOnce(&str) -> Parsed<T>) -> Result<T, CredentialsError> {
        let text =
            self.text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '"' | '\''));
        parse(text).map_err(|problem| CredentialsError { key: self.key, problem })
    }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

fn urls(text: &str) -> Parsed<Vec<Url>> {
    if text.is_empty() {
        return Err("is not set: give Proxmox's address, such as https://pve1.example.com:8006");
    }
    items(text).map(api_url).collect()
}

pub(crate) fn api_url(text: &str) -> Parsed<Url> {
    const NOT_A_URL: &str =
        "is not a URL: write it like https://pve1.example.com:8006, with commas between several";
    let (scheme, rest) = text.split_once("://").unwrap_or(("https", text));
    if !scheme.eq_ignore_ascii_case("https") {
        return Err("must start with https://");
    }
    let mut url = Url::parse(&format!("https://{rest}")).map_err(|_| NOT_A_URL)?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err("must not hold a user name or password: those go in the token and its secret");
    }
    // `Url` forgets a typed 443, which means a reverse proxy.
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    if url.port().is_none() && !authority.ends_with(":443") {
        url.set_port(Some(DEFAULT_PORT)).map_err(|()| NOT_A_URL)?;
    }
    let path = url.path().trim_end_matches('/');
    let prefix = path.to_ascii_lowercase().find("/api2").map_or(path, |end| &path[..end]);
    url.set_path(&format!("{prefix}/api2/json"));
    url.set_query(None);
    url.set_fragment(None);
    Ok(url)
}

fn token(text: &str) -> Parsed<String> {
    let id = text.strip_prefix("PVEAPIToken=").unwrap_or(text);
    let well_formed = id.split_once('!').is_some_and(|(user, name)| user.contains('@') && !name.is_empty());
    match id {
        "" => Err("is not set: give the API token's ID, such as capve@pve!capi (`capve setup` makes one)"),
        _ if id.contains('=') => {
            Err("must be the token's ID alone, such as capve@pve!capi: the part after = is the secret")
        }
        _ if !well_formed || !is_header_text(id) => {
            Err("must look like user@realm!name (quote it in a shell, for the !)")
        }
        _ => Ok(id.to_owned()),
    }
}

fn secret(text: &str) -> Parsed<SecretString> {
    match text {
        "" => Err("is not set: give the value that Proxmox showed when the token was made"),
        _ if !is_header_text(text) => {
            Err("must be one word: the UUID that Proxmox showed when the token was made")
        }
        _ => Ok(text.into()),
    }
}

fn is_header_text(text: &str) -> bool {
    text.len() <= 256 && text.bytes().all(|byte| byte.is_ascii_graphic())
}

fn roots(text: &str) -> Parsed<Vec<CertificateDer<'static>>> {
    const NOT_PEM: &str =
        "must be a certificate in PEM, or that in base64: see /etc/pve/pve-root-ca.pem on a host";
    if text.is_empty() {
        return Ok(Vec::new());
    }
    let decoded = BASE64_STANDARD.decode(text.replace(char::is_whitespace, "")).ok();
    let pem = decoded.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_else(|| text.to_owned());
    // A variable or a YAML scalar may have indented the lines, or folded them into one.
    let pem =
        pem.replace("\\n", "\n").replace("-----BEGIN", "\n-----BEGIN").replace("-----END", "\n-----END");
    let pem = pem.replace("CERTIFICATE-----", "CERTIFICATE-----\n");
    let pem = pem.lines().map(str::trim).collect::<Vec<_>>().join("\n");
    let roots: Vec<_> =
        CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>().map_err(|_| NOT_PEM)?;
    let (usable, _) = rustls::RootCertStore::empty().add_parsable_certificates(roots.clone());
    if usable == 0 { Err(NOT_PEM) } else { Ok(roots) }
}

fn flag(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "" | "0" | "false" | "no" | "off" => Ok(false),
        on if super::scalar::is_on(on) => Ok(true),
        _ => Err("must be true or false"),
    }
}

/// The SHA-256 of a certificate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fingerprint([u8; 32]);

impl Fingerprint {
    pub fn of(certificate: &[u8]) -> Self {
        Self(Sha256::digest(certificate).into())
    }
}

impl FromStr for Fingerprint {
    type Err = &'static str;

    fn from_str(text: &str) -> Parsed<Self> {
        let digits = text.to_ascii_lowercase().trim_start_matches("sha256").replace([':', '='], "");
        let mut bytes = [0; 32];
        hex::decode_to_slice(digits, &mut bytes).map_err(
            |_| "must be a SHA-256 fingerprint, 32 pairs such as AB:CD:..., with commas between several",
        )?;
        Ok(Self(bytes))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02X}")).join(":"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(key: &str, value: &str) -> Result<Credentials, CredentialsError> {
        let fields = [(key, value), ("url", "pve1"), ("token", "a@pve!b\n"), ("secret", " hunter2\r\n")];
        Credentials::parse(|wanted| {
            fields.iter().find(|(key, _)| *key == wanted).map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn urls_as_people_type_them() {
        for text in [
            "pve1",
            "https://pve1",
            "HTTPS://PVE1:8006/\n",
            "https://pve1:8006/api2/json/",
            "pve1:8006/api2",
            "https://pve1:8006/#v1:0:18:4",
        ] {
            assert_eq!(with("url", text).unwrap().url_list(), ["https://pve1:8006/api2/json"], "{text}");
        }
        assert_eq!(
            with("url", "https://proxy:443/pve, [::1],\r\n").unwrap().url_list(),
            ["https://proxy/pve/api2/json", "https://[::1]:8006/api2/json"]
        );
    }

    #[test]
    fn fingerprints_in_either_case_with_or_without_colons() {
        let fingerprint = Fingerprint::of(b"certificate");
        let text = format!("{fingerprint}, {}\n", fingerprint.to_string().to_lowercase().replace(':', ""));
        assert_eq!(with("fingerprint", &text).unwrap().trust.fingerprints, [fingerprint; 2]);
    }

    #[test]
    fn tls_is_verified_unless_told_otherwise() {
        assert_eq!(with("insecure", "").unwrap().trust, Trust::default());
        assert!(!with("insecure", "False").unwrap().trust.insecure);
        assert!(with("insecure", "TRUE\n").unwrap().trust.insecure);
    }

    #[test]
    fn an_error_names_the_key_and_never_the_value() {
        for (key, value) in [
            ("url", "https://root:hunter2@pve1"),
            ("url", "http://hunter2"),
            ("token", "a@pve!b=hunter2"),
            ("token", "hunter2"),
            ("secret", "hunter2\nX-Header: 1"),
            ("root_ca", "hunter2"),
            ("fingerprint", "hunter2"),
            ("insecure", "hunter2"),
        ] {
            let error = with(key, value).unwrap_err().to_string();
            assert!(error.starts_with(key) && !error.contains("hunter2"), "{error}");
        }
        assert!(!format!("{:?}", with("url", "pve1").unwrap()).contains("hunter2"));
    }
}
