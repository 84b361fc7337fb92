//! What more than one controller needs: the context, caches, credentials, addresses, events and writes to objects.
//! It knows no controller.

pub mod addresses;
pub mod caches;
mod context;
pub mod credentials;
mod error;
mod events;
pub mod load_balancer;
pub mod node_search;
pub mod nodes;
pub mod objects;
pub mod wake;

use std::time::Duration;

pub use self::{
    caches::{Caches, Writers},
    context::{Context, Options, PortProbe, SecretName},
    error::{Error, Result, WORK_TIMEOUT, in_time},
};

/// When an object wants its next pass, if nothing happens before.
pub type Next = Option<Duration>;
