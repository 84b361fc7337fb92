//! The managed load balancer as its guest sees it: HAProxy's config, the data that sets up the VM, and the
//! commands that the guest agent runs there. No I/O.

mod boot;
mod command;
mod config;
mod machine;

pub use command::{Command, Reply};
pub use config::{Config, Error, MAX_ADDITIONAL_PORTS, MAX_BACKENDS};

/// The guest's half of [`Command`].
pub const SCRIPT: &str = include_str!("capve-haproxy.sh");

/// Where the guest keeps [`SCRIPT`].
pub const PROGRAM: &str = "/usr/local/sbin/capve-haproxy";
pub use machine::machine_spec;
