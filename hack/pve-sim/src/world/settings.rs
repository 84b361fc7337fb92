//! The keys and values of a firewall rule, a backup job or the like.

use std::collections::BTreeMap;

use serde::Deserialize;

/// Keys and values as the API takes them: `Settings::from([("type", "in"), ("action", "ACCEPT")])`.
#[derive(Clone, Debug, Default, Deserialize, Hash, PartialEq, Eq)]
pub struct Settings(#[serde(deserialize_with = "super::scalars")] pub BTreeMap<String, String>);

impl Settings {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn set(&mut self, key: &str, value: &str) {
        self.0.insert(key.into(), value.into());
    }

    pub(crate) fn number(&self, key: &str) -> Option<usize> {
        self.get(key)?.parse().ok()
    }
}

impl<const N: usize> From<[(&str, &str); N]> for Settings {
    fn from(pairs: [(&str, &str); N]) -> Self {
        Self(pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}
