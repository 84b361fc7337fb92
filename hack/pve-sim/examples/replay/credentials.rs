//! What each call says of its caller. A transcript has no secrets, so those that the simulator gives out are kept.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::transcript::text;
use crate::world::SECRET;

#[derive(Clone, Copy, Default)]
pub enum Credentials {
    #[default]
    Token,
    WrongSecret,
    None,
    Cookie,
    CookieAndCsrf,
}

#[derive(Default)]
pub struct Keyring {
    /// What the next calls carry in place of the usual.
    pub next: Vec<Credentials>,
    pub usual: Credentials,
    world_token: String,
    /// The secrets of tokens that were made through the API, by id.
    secrets: BTreeMap<String, String>,
    ticket: String,
    csrf: String,
}

impl Keyring {
    pub fn new(world_token: &str) -> Self {
        Self { world_token: world_token.into(), ..Self::default() }
    }

    pub fn take_next(&mut self) -> Credentials {
        self.next.pop().unwrap_or(self.usual)
    }

    /// Keeps the ticket or the token in a reply's `data`, if it has one.
    pub fn learn(&mut self, data: &Value) {
        if let Some(ticket) = data["ticket"].as_str() {
            (self.ticket, self.csrf) = (ticket.into(), text(&data["CSRFPreventionToken"]));
        }
        if let Some(id) = data["full-tokenid"].as_str() {
            self.secrets.insert(id.into(), text(&data["value"]));
        }
    }

    /// `named` is the token that the exchange names, if it does.
    pub fn headers(&self, credentials: Credentials, named: Option<&str>) -> Vec<(&'static str, String)> {
        let id = named.unwrap_or(&self.world_token);
        let token = |secret: &str| vec![("authorization", format!("PVEAPIToken={id}={secret}"))];
        let cookie = ("cookie", format!("PVEAuthCookie={}", self.ticket));
        match (credentials, named) {
            (Credentials::None, _) => Vec::new(),
            (Credentials::WrongSecret, _) => token("wrong"),
            (Credentials::Token, _) | (_, Some(_)) => {
                token(self.secrets.get(id).map_or(SECRET, String::as_str))
            }
            (Credentials::Cookie, None) => vec![cookie],
            (Credentials::CookieAndCsrf, None) => vec![cookie, ("csrfpreventiontoken", self.csrf.clone())],
        }
    }
}
