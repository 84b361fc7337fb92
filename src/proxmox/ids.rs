//! The names by which Proxmox knows things.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! string_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.to_owned())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

string_id!(
    /// What Proxmox calls a node.
    Host
);
string_id!(
    /// A volume, as `<storage>:<name>`.
    Volid
);
string_id!(
    /// A task.
    Upid
);

impl Host {
    /// Stands for whichever host takes the request.
    pub(super) fn answering() -> Self {
        "localhost".into()
    }
}

impl Volid {
    pub fn new(storage: &str, content: &str, file: &str) -> Self {
        Self(format!("{storage}:{content}/{file}"))
    }

    pub fn storage(&self) -> &str {
        self.0.split(':').next().unwrap_or_default()
    }

    /// The content type of a file, such as `iso`.
    pub(crate) fn content(&self) -> &str {
        self.0.split([':', '/']).nth(1).unwrap_or_default()
    }

    pub fn file_name(&self) -> &str {
        self.0.rsplit([':', '/']).next().unwrap_or_default()
    }
}

impl Upid {
    /// The host that runs the task, which need not be the one that the request named.
    pub fn host(&self) -> Host {
        self.0.split(':').nth(1).unwrap_or_default().into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Vmid(pub u32);

impl fmt::Display for Vmid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Where a VM is. It says nothing of whose it is: VMIDs are reused.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VmRef {
    pub host: Host,
    pub vmid: Vmid,
}

impl fmt::Display for VmRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "VM {} on {}", self.vmid, self.host)
    }
}
