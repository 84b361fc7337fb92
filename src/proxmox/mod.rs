//! A typed client for Proxmox VE 8 and 9. It knows nothing of Kubernetes.

mod access;
mod accounts;
mod agent;
mod client;
mod config;
mod credentials;
mod error;
mod firewall;
mod ha;
mod ids;
mod inventory;
mod limits;
mod login;
mod memo;
pub mod privileges;
mod quorum;
mod request;
mod run_state;
mod scalar;
mod storage;
mod task_log;
mod tasks;
mod tls;
mod transport;
mod upload;
mod urls;
mod vms;

pub use self::{
    access::{Bridge, Permissions},
    agent::{Execution, FileContent, GuestInterface},
    client::{CallObserver, Client, Version},
    config::{Drive, Properties, VmConfig},
    credentials::{Credentials, CredentialsError, Fingerprint, Trust},
    error::{Error, ErrorKind, Result},
    ids::{Host, Upid, VmRef, Vmid, Volid},
    inventory::{HostRow, Inventory, PciMapping, StorageRow, VmRow},
    limits::Limits,
    quorum::Quorum,
    request::Request,
    run_state::RunState,
    storage::{Checksum, Download},
    tasks::TaskState,
    tls::install_crypto,
    transport::{Https, SendError, Transport},
    vms::{CloneOptions, Params, Power},
};
pub(crate) use self::{
    accounts::AclEntry,
    credentials::{VARIABLES, api_url},
    firewall::{Firewall, FirewallChange, FirewallRule},
    ha::{HaChange, HaState},
    login::{Gate, Login},
    memo::Memo,
    transport::web_client,
    upload::UploadRoute,
};
