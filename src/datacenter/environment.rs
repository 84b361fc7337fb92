//! What capve takes from the world around it: the time, randomness, connections, and a way to wake a machine.

use jiff::Timestamp;

use crate::proxmox::{Client, Credentials, Result};

pub type Connector = Box<dyn Fn(Credentials) -> Result<Client> + Send + Sync>;
/// Asks for a pass over the machine `namespace/name`.
pub type Waker = Box<dyn Fn(&str) + Send + Sync>;

/// The outside world, which tests replace.
pub struct Environment {
    pub clock: Box<dyn Fn() -> Timestamp + Send + Sync>,
    pub entropy: Box<dyn Fn() -> u64 + Send + Sync>,
    pub connect: Connector,
    pub wake: Waker,
    pub calls_per_host: usize,
    /// How many VMs may have their disks copied at once on one host.
    pub creates_per_host: usize,
}

impl Environment {
    pub fn now(&self) -> Timestamp {
        (self.clock)()
    }
}
