//! Users, roles, the access list and tickets. The privileges of users, and of tokens that the API made, are derived
//! from them after each change. A world's tokens keep the privileges that the world gave them.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use super::{State, privileges};
use crate::error::{ApiError, ApiResult, fail};
use crate::world::ROOT;
use crate::{Token, User, Version};

/// The one built-in role that is modelled.
pub(crate) const ADMINISTRATOR: &str = "Administrator";

pub(crate) struct Accounts {
    pub users: BTreeMap<String, Account>,
    pub roles: BTreeMap<String, BTreeSet<String>>,
    /// Each entry, and whether it propagates.
    pub acl: BTreeMap<Grant, bool>,
    /// The tokens that the API made, and whether their privileges are separated from their user's.
    pub made_tokens: BTreeMap<String, bool>,
    pub tickets: BTreeMap<String, Ticket>,
}

#[derive(Default)]
pub(crate) struct Account {
    /// `None` for a user without a password.
    pub login: Option<User>,
    pub disabled: bool,
    pub comment: Option<String>,
    pub(super) rights: Token,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Grant {
    pub path: String,
    /// A user's or a token's id.
    pub holder: String,
    pub role: String,
}

pub(crate) struct Ticket {
    pub user: String,
    pub csrf: String,
    pub issued: Instant,
    /// It only proves the password, and opens nothing.
    pub awaits_second_factor: bool,
}

impl Accounts {
    pub fn new(version: Version, users: Vec<User>) -> Self {
        let account = |user: User| (user.id.clone(), Account { login: Some(user), ..Account::default() });
        Self {
            users: [(ROOT.into(), Account::default())]
                .into_iter()
                .chain(users.into_iter().map(account))
                .collect(),
            roles: [(ADMINISTRATOR.into(), privileges(version).map(Into::into).collect())].into(),
            acl: BTreeMap::new(),
            made_tokens: BTreeMap::new(),
            tickets: BTreeMap::new(),
        }
    }

    pub fn user(&self, id: &str) -> ApiResult<&Account> {
        self.users.get(id).ok_or_else(|| ApiError::failed(format!("no such user ('{id}')")))
    }

    /// Whether a user, or a token's user, exists and may call.
    pub fn is_enabled(&self, id: &str) -> bool {
        self.users.get(user_of(id)).is_some_and(|account| !account.disabled)
    }

    /// What the access list gives `holder`. A path propagates if any of its entries does.
    fn listed_rights(&self, holder: &str) -> Token {
        let mut rights = Token::default();
        if holder == ROOT {
            rights.acl.insert("/".into(), self.roles[ADMINISTRATOR].clone());
            return rights;
        }
        let entries = || self.acl.iter().filter(|(grant, _)| grant.holder == holder);
        for (Grant { path, role, .. }, _) in entries() {
            rights.acl.entry(path.clone()).or_default().extend(self.roles[role].iter().cloned());
            if !entries().any(|(other, propagates)| other.path == *path && *propagates) {
                rights.not_propagated.insert(path.clone());
            }
        }
        rights
    }

    /// A token with separated privileges has those that both it and its user are granted.
    fn token_rights(&self, id: &str, is_separated: bool) -> Token {
        let user = self.listed_rights(user_of(id));
        if !is_separated {
            return user;
        }
        let own = self.listed_rights(id);
        let common = |path: &String| Some((path.clone(), own.entry_for(path)? & user.entry_for(path)?));
        Token {
            acl: own.acl.keys().chain(user.acl.keys()).filter_map(common).collect(),
            not_propagated: &own.not_propagated | &user.not_propagated,
            ..Token::default()
        }
    }
}

fn user_of(id: &str) -> &str {
    id.split_once('!').map_or(id, |(user, _)| user)
}

impl State {
    pub(super) fn derive_rights(&mut self) {
        let accounts = &mut self.accounts;
        let rights = Vec::from_iter(accounts.users.keys().map(|id| accounts.listed_rights(id)));
        accounts.users.values_mut().zip(rights).for_each(|(account, rights)| account.rights = rights);
        for (id, token) in &mut self.tokens {
            if let Some(is_separated) = accounts.made_tokens.get(id) {
                let Token { acl, not_propagated, .. } = accounts.token_rights(id, *is_separated);
                (token.acl, token.not_propagated) = (acl, not_propagated);
            }
        }
    }

    /// Changes `user.cfg` as `host` would: only with quorum, and with `what` in front of an error.
    pub fn edit_accounts<T>(
        &mut self,
        host: &str,
        what: &str,
        edit: impl FnOnce(&mut Self) -> ApiResult<T>,
    ) -> ApiResult<T> {
        if !self.has_quorum(host) {
            fail!("{what} failed: cfs-lock 'file-user_cfg' error: no quorum!");
        }
        let result = edit(self).map_err(|error| error.prefixed(&format!("{what} failed: ")));
        self.derive_rights();
        result
    }

    /// Removes a token, or a user with its tokens, and their entries in the access list.
    pub fn remove_holder(&mut self, id: &str) {
        let stays = |other: &str| other != id && user_of(other) != id;
        self.tokens.retain(|other, _| stays(other));
        self.accounts.made_tokens.retain(|other, _| stays(other));
        self.accounts.acl.retain(|grant, _| stays(&grant.holder));
        self.accounts.users.remove(id);
    }
}
