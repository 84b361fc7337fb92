//! The NoCloud seed: the `cidata` ISO from which a guest learns who it is and what to run.

mod identity;
mod ignition;
mod iso;
mod network;
mod routing;
#[cfg(test)]
mod tests;
mod vendor;
pub(crate) mod yaml;

pub use identity::{Identity, META_DATA_KEYS};
pub use ignition::is_ignition;
pub use network::{Interface, Network};
pub use routing::{Route, Rule, Vrf};
use vendor::{Boot, vendor_data};

/// The most bootstrap data that a seed takes, which is also the most that a Secret holds.
pub const MAX_BOOTSTRAP_DATA: usize = 1 << 20;

/// Afterburn wants a YAML mapping here, and Ignition passes over a file with this header.
const NO_VENDOR_DATA: &str = "#cloud-config\n{}\n";

/// The hostname stays as the first boot left it, even if the bootstrap data chose its own.
const SPENT_CLOUD_CONFIG: &str = "#cloud-config\npreserve_hostname: true\n";

/// Ignition runs on the first boot only, but Afterburn reads the file on every boot.
const SPENT_IGNITION: &str = r#"{"ignition":{"version":"3.0.0"}}"#;

/// Afterburn insists on version 1. The real configuration is in the Ignition config's network units.
const NO_NETWORK_CONFIG: &str = "version: 1\nconfig: []\n";

/// Why there is no seed. No variant quotes the bootstrap data.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the bootstrap data is {0} bytes and the limit is 1 MiB; download large files at first boot instead"
    )]
    TooLarge(usize),
    #[error("the bootstrap data is not a usable Ignition config: {0}")]
    Ignition(&'static str),
    #[error("{field} {value:?} is not valid: {mend}")]
    Invalid { field: &'static str, value: String, mend: &'static str },
    #[error("cannot write the seed ISO: {0}")]
    Iso(String),
}

impl Error {
    /// Whether the bootstrap data is at fault, and not the machine's spec.
    pub fn blames_bootstrap_data(&self) -> bool {
        matches!(self, Self::TooLarge(_) | Self::Ignition(_))
    }
}

fn require(valid: bool, field: &'static str, value: &str, mend: &'static str) -> Result<(), Error> {
    if valid { Ok(()) } else { Err(Error::Invalid { field, value: value.chars().take(80).collect(), mend }) }
}

/// Everything in a seed but the bootstrap data. The same inputs always give the same bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Seed {
    pub identity: Identity,
    pub network: Network,
    /// Have cloud-init install the guest agent if the image lacks it.
    pub install_agent: bool,
}

impl Seed {
    /// The seed for the first boot. The data goes in byte for byte, unless it [is Ignition](is_ignition).
    pub fn iso(&self, bootstrap_data: &[u8]) -> Result<Vec<u8>, Error> {
        if bootstrap_data.len() > MAX_BOOTSTRAP_DATA {
            return Err(Error::TooLarge(bootstrap_data.len()));
        }
        self.validate()?;
        match ignition::parse(bootstrap_data) {
            Some(config) => self.write(&ignition::extend(config, self)?, NO_VENDOR_DATA, NO_NETWORK_CONFIG),
            None => self.for_cloud_init(bootstrap_data, Boot::First { install_agent: self.install_agent }),
        }
    }

    /// The seed for every later boot: the same instance on the same network, with nothing of the bootstrap.
    /// `ignition` is what [`is_ignition`] said of the first seed's data.
    pub fn iso_without_secrets(&self, ignition: bool) -> Result<Vec<u8>, Error> {
        self.validate()?;
        if ignition {
            self.write(SPENT_IGNITION.as_bytes(), NO_VENDOR_DATA, NO_NETWORK_CONFIG)
        } else {
            self.for_cloud_init(SPENT_CLOUD_CONFIG.as_bytes(), Boot::Later)
        }
    }

    fn validate(&self) -> Result<(), Error> {
        self.identity.validate()?;
        self.network.validate()
    }

    fn for_cloud_init(&self, user_data: &[u8], boot: Boot) -> Result<Vec<u8>, Error> {
        self.write(user_data, &vendor_data(&self.network.interfaces, boot), &self.network.config())
    }

    fn write(&self, user_data: &[u8], vendor_data: &str, network_config: &str) -> Result<Vec<u8>, Error> {
        iso::write(&[
            ("user-data", user_data),
            ("meta-data", self.identity.meta_data().as_bytes()),
            ("vendor-data", vendor_data.as_bytes()),
            ("network-config", network_config.as_bytes()),
        ])
    }
}
