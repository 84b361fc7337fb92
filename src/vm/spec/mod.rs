//! A machine's spec, checked once and put in the terms that the planner uses. No I/O.
//!
//! [`desired`] is the whole; the other files each check one part of it, and say which Proxmox config gives a VM
//! that part.

pub(crate) mod desired;
pub(crate) mod firewall;
pub(crate) mod hardware;
mod hosts;
pub(crate) mod network;
mod routing;
pub(crate) mod seed_drive;
pub(crate) mod source;
