//! Strings whose shape the CRDs check. They end up in Proxmox's URLs and property strings, where a
//! stray comma or slash would change the meaning.

use std::{borrow::Cow, fmt};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

macro_rules! checked_string {
    ($(#[$doc:meta])* $name:ident, $max:literal, $rule:literal, $message:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(String);

        impl $name {
            /// The value without the white space around it.
            pub fn as_str(&self) -> &str {
                self.0.trim()
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.to_owned())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.as_str())
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({
                    "type": "string",
                    "maxLength": $max,
                    "x-kubernetes-validations": [{"rule": $rule, "message": $message}],
                })
            }
        }
    };
}

checked_string!(
    /// The name of a host, storage, bridge, mapping or the like.
    Name, 128,
    "self.trim().matches('^[A-Za-z0-9][A-Za-z0-9_.+-]*$')",
    "must be a name as Proxmox shows it: letters, digits and _ . + - only"
);

impl Name {
    /// Whether this names `other`. Letter case does not count.
    pub(crate) fn is(&self, other: &str) -> bool {
        self.as_str().eq_ignore_ascii_case(other.trim())
    }
}

checked_string!(
    /// A resource pool, which may be nested.
    PoolName, 128,
    "self.trim().matches('^[A-Za-z0-9_.-]+(/[A-Za-z0-9_.-]+){0,2}$')",
    "must be the name of a Proxmox resource pool, such as k8s or teams/a"
);
checked_string!(
    /// A Proxmox tag. Letter case does not count.
    Tag, 128,
    "self.trim().matches('^[A-Za-z0-9_][A-Za-z0-9_.+-]*$')",
    "must be one Proxmox tag: letters, digits and _ . + - only"
);
checked_string!(
    /// An IPv4 or IPv6 address.
    Ip, 48,
    "isIP(self.trim())",
    "must be an IP address without a prefix length, such as 192.0.2.1"
);
checked_string!(
    /// A network in CIDR notation, one address, or `default`.
    Cidr, 52,
    "isCIDR(self.trim()) || isIP(self.trim()) || self.trim().lowerAscii() in ['default', 'all']",
    "must be a network such as 198.51.100.0/24, an IP address, or default"
);
