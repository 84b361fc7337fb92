//! Reaching the management cluster with the user's kubeconfig, as kubectl does.

use std::{env, ffi::OsString, path::PathBuf, time::Duration};

use kube::{
    Client,
    config::{Config, KubeConfigOptions, Kubeconfig},
};

use super::ask::Stop;
use crate::api::conditions::one_line;

/// How long to wait for an answer. The client has no limit of its own.
pub(super) const PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Management {
    /// The namespace [default: the context's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// The management cluster's kubeconfig [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("{0:?} is not a Kubernetes name")]
    BadName(String),
    #[error("no usable kubeconfig ({}): give the management cluster's with --kubeconfig or KUBECONFIG", one_line(.0))]
    NoKubeconfig(String),
    #[error("the management cluster refuses: {}", one_line(&.0.message))]
    Refused(Box<kube::core::Status>),
    #[error("the management cluster cannot be reached: {}", one_line(.0))]
    Unreachable(String),
    #[error("the management cluster gave no answer in {} s", PATIENCE.as_secs())]
    Silent,
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            other => {
                // The outer errors only name layers of the client.
                let causes =
                    std::iter::successors(Some(&other as &dyn std::error::Error), |error| error.source());
                Self::Unreachable(causes.last().map(ToString::to_string).unwrap_or_default())
            }
        }
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Management {
    /// The cluster of this kubeconfig, or of the usual one. `None` only if there is no such file, however broken.
    pub fn if_any(kubeconfig: Option<PathBuf>) -> Option<Self> {
        let has_usual = env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty())
            || env::home_dir().is_some_and(|home| home.join(".kube/config").exists());
        (kubeconfig.is_some() || has_usual).then_some(Self { namespace: None, kubeconfig, context: None })
    }

    /// A client whose default namespace is the one that was asked for.
    pub async fn connect(&self) -> Result<Client, Error> {
        let unusable = |error: &dyn std::error::Error| Error::NoKubeconfig(error.to_string());
        let mut config = self.config().await.map_err(|error| unusable(&*error))?;
        if let Some(namespace) = &self.namespace {
            config.default_namespace.clone_from(namespace);
        }
        check_name(&config.default_namespace)?;
        Client::try_from(config).map_err(|error| unusable(&error))
    }

    /// The namespace where there is no kubeconfig to give one.
    pub fn namespace(&self) -> Result<&str, Error> {
        check_name(self.namespace.as_deref().unwrap_or("default"))
    }

    pub fn names_namespace(&self) -> bool {
        self.namespace.is_some()
    }

    /// Whether the flags name a kubeconfig or a context.
    pub fn is_chosen(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    pub fn context(&self) -> Option<String> {
        let file = self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        self.context
            .clone()
            .or(file.ok().and_then(|file| file.current_context))
            .filter(|name| !name.is_empty())
    }

    /// The context and the server, so that a person can see which cluster is meant.
    pub async fn describe(&self) -> String {
        let context = self.context();
        let server = self.config().await.map(|config| config.cluster_url.to_string()).unwrap_or_default();
        one_line(&format!("{} at {}", context.as_deref().unwrap_or("the one"), server.trim_end_matches('/')))
    }

    /// The same choice of cluster, as clusterctl takes it.
    pub fn clusterctl_flags(&self) -> Vec<OsString> {
        let file = self.kubeconfig.iter().flat_map(|path| ["--kubeconfig".into(), path.into()]);
        file.chain(self.context.iter().map(|context| format!("--kubeconfig-context={context}").into()))
            .collect()
    }

    async fn config(&self) -> Result<Config, Box<dyn std::error::Error + Send + Sync>> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        Ok(match &self.kubeconfig {
            Some(path) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?,
            None => match Config::from_kubeconfig(&options).await {
                // In a Pod, its ServiceAccount stands in for a kubeconfig.
                Err(error) if self.context.is_none() => Config::incluster().map_err(|_| error)?,
                config => config?,
            },
        })
    }
}

pub(super) async fn ask<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    Ok(tokio::time::timeout(PATIENCE, call).await.map_err(|_| Error::Silent)??)
}

/// An object's name, from an argument that may have its kind in front as `kubectl -o name` prints it.
pub(super) fn object_name(argument: &str) -> Result<&str, Error> {
    check_name(argument.trim().rsplit('/').next().unwrap_or_default())
}

/// Names go into URLs, where any other character would change the request.
fn check_name(name: &str) -> Result<&str, Error> {
    let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte));
    if is_name { Ok(name) } else { Err(Error::BadName(name.into())) }
}
