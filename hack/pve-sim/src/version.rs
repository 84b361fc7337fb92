//! The releases of Proxmox VE that the simulator tells apart.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, de::Error as _};
use serde_json::Value;

use crate::Error;
use crate::world::scalar_text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    /// 8.2: error texts are only in the reason phrase, and disk images cannot be imported.
    V8Early,
    /// 8.4.
    V8,
    /// 9.0: `file-read` has no `offset`, `count` or `decode`.
    V9Early,
    /// 9.2.
    V9,
}

impl Version {
    pub fn major(self) -> u8 {
        if self < Self::V9Early { 8 } else { 9 }
    }

    pub(crate) fn release(self) -> &'static str {
        match self {
            Self::V8Early => "8.2",
            Self::V8 => "8.4",
            Self::V9Early => "9.0",
            Self::V9 => "9.2",
        }
    }

    /// The version of pve-manager, and the start of its commit's id.
    pub(crate) fn package(self) -> (&'static str, &'static str) {
        match self {
            Self::V8Early => ("8.2.1", "00000000"),
            Self::V8 => ("8.4.21", "2606ac85"),
            Self::V9Early => ("9.0.1", "00000000"),
            Self::V9 => ("9.2.11", "14a22df3"),
        }
    }

    /// The major, minor and patch version of the hosts' QEMU.
    pub(crate) fn qemu(self) -> (u32, u32, u32) {
        match self {
            Self::V8Early => (9, 0, 2),
            Self::V8 => (9, 2, 0),
            Self::V9Early => (10, 0, 2),
            Self::V9 => (10, 0, 13),
        }
    }
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim() {
            "8.2" => Ok(Self::V8Early),
            "8" | "8.4" => Ok(Self::V8),
            "9.0" => Ok(Self::V9Early),
            "9" | "9.2" => Ok(Self::V9),
            other => Err(Error::Invalid(format!("version '{other}' is none of 8, 8.2, 8.4, 9, 9.0, 9.2"))),
        }
    }
}

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        scalar_text(&Value::deserialize(deserializer)?).parse().map_err(D::Error::custom)
    }
}
