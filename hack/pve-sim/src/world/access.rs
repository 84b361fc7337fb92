//! Who may call, before anything has happened.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

/// The token of [`World::homelab`](crate::World::homelab).
pub const TOKEN_ID: &str = "capi@pve!sim";
pub const TOKEN_SECRET: &str = "00000000-5151-4151-8151-000000000000";
/// The password of `root@pam` in [`World::homelab`](crate::World::homelab).
pub const ROOT_PASSWORD: &str = "made-up root password";

pub(crate) const ROOT: &str = "root@pam";

/// An account that can log in. `root@pam` has every privilege, and others have what the API grants them.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct User {
    /// `name@realm`.
    pub id: String,
    pub password: String,
    /// With this a login takes a second factor, and this is the one code that is always right.
    #[serde(default)]
    pub totp: Option<String>,
    /// Each stands in for the second factor once.
    #[serde(default)]
    pub recovery_keys: Vec<String>,
}

impl User {
    pub fn new(id: &str, password: &str) -> Self {
        Self { id: id.into(), password: password.into(), ..Self::default() }
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Token {
    /// `user@realm!name`.
    pub id: String,
    pub secret: String,
    /// Privileges by path; `*` is all of them. They propagate, and a deeper path replaces a shallower one.
    #[serde(default)]
    pub acl: BTreeMap<String, BTreeSet<String>>,
    /// The paths in `acl` whose privileges do not propagate.
    #[serde(default)]
    pub not_propagated: BTreeSet<String>,
}

impl Token {
    /// A token without rights.
    pub fn new(id: &str, secret: &str) -> Self {
        Self { id: id.into(), secret: secret.into(), acl: BTreeMap::new(), not_propagated: BTreeSet::new() }
    }

    pub fn admin(id: &str, secret: &str) -> Self {
        Self::new(id, secret).grant("/", &["*"])
    }

    pub fn grant(mut self, path: &str, privileges: &[&str]) -> Self {
        self.acl.entry(path.into()).or_default().extend(privileges.iter().map(ToString::to_string));
        self
    }
}
