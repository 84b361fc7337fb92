//! The managed load balancer: a small VM that runs HAProxy in front of the control plane. No I/O.
//!
//! `machine` and `endpoint` say what it should be, `plan` when it is made and replaced, and `health` what its answers
//! mean. `config`, `boot` and `command` are its guest's side: HAProxy's config, the cloud-init data that sets it up,
//! and the commands that the guest agent runs.

mod boot;
mod command;
mod config;
pub(crate) mod endpoint;
pub(crate) mod health;
pub(crate) mod machine;
pub(crate) mod plan;

pub(crate) use self::health::Health;
pub use self::{
    command::{Command, Reply},
    config::{Config, Error, MAX_ADDITIONAL_PORTS, MAX_BACKENDS},
    machine::machine_spec,
};

/// The guest's half of [`Command`].
pub const SCRIPT: &str = include_str!("capve-haproxy.sh");

/// Where the guest keeps [`SCRIPT`].
pub const PROGRAM: &str = "/usr/local/sbin/capve-haproxy";
