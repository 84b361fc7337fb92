//! A typed client for Proxmox VE 8 and 9. It knows nothing of Kubernetes.

mod access;
mod agent;
mod client;
mod config;
mod credentials;
mod error;
mod ids;
mod inventory;
mod limits;
pub mod privileges;
mod scalar;
mod storage;
mod tasks;
mod tls;
mod transport;
mod vms;

pub use self::{
    access::{Bridge, Permissions},
    agent::{Execution, FileContent, GuestInterface},
    client::{CallObserver, Client, Request, Version},
    config::{Drive, Properties, VmConfig},
    credentials::{Credentials, CredentialsError, Fingerprint, Trust},
    error::{Error, ErrorKind, Result},
    ids::{Host, Upid, VmRef, Vmid, Volid},
    inventory::{HostRow, Inventory, PciMapping, StorageRow, VmRow},
    limits::Limits,
    storage::{Checksum, Download},
    tasks::TaskState,
    tls::install_crypto,
    transport::{Https, SendError, Transport},
    vms::{CloneOptions, Params, Power},
};
