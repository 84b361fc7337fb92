//! The cluster's way into Proxmox: a token from an earlier run, from the variables, or made with a password.

use secrecy::{ExposeSecret, SecretString};
use serde_json::{Map, Value, json};

use crate::{
    api::{OWN_TOKEN_ANNOTATION, source::TemplateSelector},
    blueprint::{Blueprint, Source},
    cli::{
        access::{self, Plan, Session, Token, Wanted},
        ask::{Ask, Stop},
        store::{SECRET, Store, name_of, secret_text},
    },
    proxmox::{Credentials, VARIABLES},
};

pub(super) enum Access {
    /// The cluster uses the token that capve was installed with, which this user may be unable to read.
    Installed,
    /// The cluster's Secret has a token.
    Stored(Credentials),
    Variables(Credentials),
    Password(Session),
}

pub(super) fn secret_name(cluster: &str) -> String {
    format!("{cluster}-proxmox")
}

/// The token that the cluster's Secret has by now.
pub(super) async fn stored(store: &Store, cluster: &str) -> Result<Credentials, Stop> {
    let name = secret_name(cluster);
    Ok(credentials_in(&store.get(SECRET, &name).await?.ok_or(format!("the Secret {name} is gone"))?)?)
}

fn credentials_in(secret: &Value) -> Result<Credentials, String> {
    Credentials::parse(|key| secret_text(secret, key))
        .map_err(|error| format!("the Secret {}: {error}", name_of(secret)))
}

impl Access {
    /// A token that an earlier run has stored is kept, whatever the flags and this shell's variables say.
    pub async fn find(
        store: Option<&Store>,
        name: &str,
        old: Option<&Blueprint>,
        login: &access::Args,
        ask: Ask,
    ) -> Result<Self, Stop> {
        let secret = secret_name(name);
        let stored = match store {
            _ if old.is_some_and(|old| old.proxmox.credentials_secret.is_none()) => {
                return Ok(Self::Installed);
            }
            Some(store) => store.get(SECRET, &secret).await?,
            None => None,
        };
        match stored {
            Some(stored) => Ok(Self::Stored(credentials_in(&stored)?)),
            None => match login.token_from_variables()? {
                Some(credentials) => Ok(Self::Variables(credentials)),
                None => login.log_in(ask).await.map(Self::Password),
            },
        }
    }

    pub fn credentials(&self) -> Option<&Credentials> {
        match self {
            Self::Installed => None,
            Self::Stored(credentials) | Self::Variables(credentials) => Some(credentials),
            Self::Password(session) => Some(session.credentials()),
        }
    }

    /// What must be made in Proxmox for the cluster to have a token.
    pub async fn plan(&self, cluster: &Blueprint) -> Result<Option<Plan>, Stop> {
        let Self::Password(session) = self else { return Ok(None) };
        // With a pool, only the templates in it could be cloned.
        let template = match (&cluster.source, &cluster.proxmox.resource_pool) {
            (Source::Template(TemplateSelector { name: Some(name), .. }), Some(_)) => {
                session.templates_named(&name.to_string()).await?
            }
            (Source::Template(template), Some(_)) => Vec::from_iter(template.vmid),
            _ => Vec::new(),
        };
        let wanted = Wanted {
            user: access::cluster_user(&cluster.name),
            pool: cluster.proxmox.resource_pool.clone(),
            file_storage: cluster.proxmox.file_storage.clone(),
            load_balancer: cluster.endpoint.load_balancer.is_some(),
            template,
            ..Wanted::default()
        };
        session.plan(&wanted).await.map(Some)
    }

    /// Makes the token if one is planned. Gives the cluster's Secret, unless that is there already.
    pub async fn secret(&self, cluster: &Blueprint, plan: Option<&Plan>) -> Result<Option<Value>, Stop> {
        Ok(match (self, plan) {
            (Self::Password(session), Some(plan)) => {
                let token = session.make_token(plan).await?;
                let value = |name: &str| {
                    token.variables().into_iter().find(|(other, _)| *other == name).map(|(_, value)| value)
                };
                Some(with_own_token(secret(cluster, value), &token))
            }
            (Self::Variables(_), _) => Some(secret(cluster, |name| std::env::var(name).ok().map(Into::into))),
            _ => None,
        })
    }
}

fn secret(cluster: &Blueprint, variable: impl Fn(&str) -> Option<SecretString>) -> Value {
    let entry = |(key, name): (&str, &str)| {
        (key.to_owned(), json!(variable(name).unwrap_or_default().expose_secret()))
    };
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": { "name": secret_name(&cluster.name), "namespace": cluster.namespace },
        "stringData": Map::from_iter(VARIABLES.map(entry)),
    })
}

/// Notes on a Secret that its token was made for this cluster alone, so that `capve down` can remove it.
pub(super) fn with_own_token(mut secret: Value, token: &Token) -> Value {
    secret["metadata"]["annotations"][OWN_TOKEN_ANNOTATION] = json!(token.id);
    secret
}
