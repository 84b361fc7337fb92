//! From a password to an API token, in two steps. [`Args::log_in`] changes nothing and gives a [`Session`], which
//! then shows a [`Plan`] and carries it out.

mod certificate;
mod csi;
mod password;
mod plan;
mod session;
mod wanted;

use url::Url;

pub(crate) use self::{
    plan::{NewStorage, Plan},
    session::{Session, Token},
    wanted::Wanted,
};
use super::{
    ask::{Ask, Stop},
    values::Unquoted,
};
use crate::proxmox::{Credentials, Fingerprint, api_url};

#[derive(clap::Args, Debug)]
#[group(id = "access")]
pub(crate) struct Args {
    /// The Proxmox host to log in to: a name, name:port or URL
    #[arg(long, value_parser = Unquoted(host))]
    pub host: Option<Url>,
    /// The administrator to log in as
    #[arg(long, value_name = "USER", default_value = "root@pam", value_parser = account)]
    pub login: String,
    /// Trust the host if its certificate has this SHA-256 fingerprint, as `pvenode cert info` shows it there
    #[arg(long, value_name = "SHA256", value_parser = fingerprint)]
    pub fingerprint: Option<Fingerprint>,
    /// Read the password from standard input [default: PROXMOX_PASSWORD, or ask]
    #[arg(long)]
    pub password_stdin: bool,
}

impl Args {
    /// The token in the `PROXMOX_` variables, unless the flags ask for a login.
    pub fn token_from_variables(&self) -> Result<Option<Credentials>, String> {
        let is_set = std::env::var("PROXMOX_TOKEN").is_ok_and(|token| !token.trim().is_empty());
        (is_set && self.host.is_none())
            .then(Credentials::from_env)
            .transpose()
            .map_err(|error| error.to_string())
    }

    /// Asks for what the flags leave open, and logs in. No password is sent before the certificate is trusted.
    pub async fn log_in(&self, ask: Ask) -> Result<Session, Stop> {
        let url = match &self.host {
            Some(url) => url.clone(),
            None => ask.text("Proxmox host:", "--host", None, host)?,
        };
        let (gate, shown) = certificate::trust(&url, self.fingerprint, ask).await?;
        let credentials = password::log_in(&gate, &self.login, self.password_stdin, ask).await?;
        Session::open(credentials, shown).await
    }
}

/// The user of a cluster's own token. A token has all its user's rights, so clusters share no user.
pub(crate) fn cluster_user(cluster: &str) -> String {
    format!("capve-up-{cluster}@pve")
}

/// The user of a cluster's CSI plugin.
pub(crate) fn csi_user(cluster: &str) -> String {
    format!("capve-csi-{cluster}@pve")
}

fn host(text: &str) -> Result<Url, &'static str> {
    let url = api_url(text.trim()).ok().filter(|_| !text.contains(','));
    url.ok_or("must be one host, such as pve1, 192.0.2.11:8006 or https://pve1.example.com:8006")
}

/// A name without a realm is one of the host's own accounts.
fn account(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        text if text.is_empty() || text.contains(['!', ':', '/', ' ']) => {
            Err("must be a user and realm, such as root@pam, and not a token")
        }
        text if text.contains('@') => Ok(text.into()),
        text => Ok(format!("{text}@pam")),
    }
}

/// OpenSSL prints `sha256 Fingerprint=` in front.
fn fingerprint(text: &str) -> Result<Fingerprint, &'static str> {
    let digits = text.rsplit('=').next().unwrap_or(text).replace(char::is_whitespace, "");
    digits
        .parse()
        .map_err(|_| "must be a SHA-256 fingerprint: 32 pairs such as AB:CD:..., with or without colons")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_as_people_type_them() {
        for text in ["pve1", " PVE1:8006\n", "https://pve1:8006/#v1:0:18:4"] {
            assert_eq!(host(text).unwrap().as_str(), "https://pve1:8006/api2/json", "{text}");
        }
        for text in ["", "pve1,pve2", "pve 1", "http://pve1", "root:secret@pve1"] {
            assert!(host(text).is_err(), "{text}");
        }
        assert_eq!(account("root"), account("root@pam"));
        assert!(account("capve@pve!capi").is_err());

        let shown = Fingerprint::of(b"certificate");
        let bare = shown.to_string().to_lowercase().replace(':', "");
        for text in [format!("{shown}\n"), format!("sha256 Fingerprint={shown}"), bare] {
            assert_eq!(fingerprint(&text), Ok(shown), "{text}");
        }
    }
}
