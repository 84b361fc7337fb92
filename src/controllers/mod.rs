//! Thin drivers: each reads its object live, has pure code decide, and writes status once.
//!
//! [`Context`] and the `reconcile` functions need no watch, so tests can call them pass by pass.

mod addresses;
mod balancer;
mod census;
pub mod cluster;
mod context;
mod credentials;
mod events;
pub mod failures;
pub mod machine;
mod objects;
pub mod pool;
mod run;
pub mod template;
pub mod triggers;
mod watch;

use std::time::Duration;

pub use self::{
    context::{Caches, Context, Options, SecretName, Writers},
    credentials::from_secret as credentials_from_secret,
    objects::key,
    run::run,
};

/// When an object wants its next pass, if nothing happens before.
pub type Next = Option<Duration>;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a pass broke off. Trouble with Proxmox or the spec is no error: it is a condition.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("Kubernetes: {0}")]
    Kube(#[from] kube::Error),
    #[error("the object changed during the pass")]
    Superseded,
    #[error("the pass took too long")]
    TimedOut,
    #[error("the pass broke off: {0}")]
    Panicked(#[from] tokio::task::JoinError),
}

impl Error {
    /// Whether it only means that someone else was quicker.
    pub fn is_race(&self) -> bool {
        match self {
            Self::Kube(error) => objects::has_code(error, 409) || objects::has_code(error, 404),
            Self::Superseded => true,
            Self::TimedOut | Self::Panicked(_) => false,
        }
    }
}
