//! The variables of the clusterctl templates, as the shell has them: values that clusterctl cannot take, variables
//! that a flavor ignores, and the cluster that they describe. No I/O.

mod cluster;
mod flavors;

use std::collections::BTreeMap;

use serde_json::Value;
use strum::IntoEnumIterator;

use super::{Check, Finding};
use crate::blueprint::{Blueprint, Flavor, Variable};

/// The variables that are set and not empty.
#[derive(Default)]
pub(crate) struct Variables(BTreeMap<Variable, String>);

impl Variables {
    pub fn read(get: impl Fn(&str) -> Option<String>) -> Self {
        let all = Variable::all().filter_map(|variable| Some((variable, get(variable.name())?)));
        Self(all.filter(|(_, value)| !value.is_empty()).collect())
    }

    /// A sentence for each value that clusterctl's substitution would garble.
    pub fn problems(&self) -> Vec<String> {
        self.0.iter().filter_map(|(variable, value)| variable.check(value).err()).collect()
    }

    /// Compares the variables with manifests that may have been generated from them. These are only warnings, since
    /// the manifests may as well come from elsewhere.
    pub(super) fn check_against(&self, objects: &[Value]) -> Vec<Finding> {
        let flavors = flavors::resembling(objects);
        if flavors.is_empty() || self.0.is_empty() {
            return Vec::new();
        }
        let readers: Vec<_> =
            Flavor::iter().map(|flavor| (flavor, Blueprint::variables_of(flavor))).collect();
        let finding = |(variable, value): (&Variable, &String)| {
            let readers = readers.iter().filter(|(_, read)| read.contains(variable));
            let readers: Vec<_> = readers.map(|(flavor, _)| *flavor).collect();
            let message = if readers.iter().any(|flavor| flavors.contains(flavor)) {
                variable.check(value).err()?
            } else {
                let (used, others) = (names(&flavors), names(&readers));
                format!(
                    "{variable} is set, but the flavor {used} ignores it: unset it, or use --flavor {others}"
                )
            };
            Some(Finding::warning(Check::Variables, message))
        };
        self.0.iter().filter_map(finding).collect()
    }
}

fn names(flavors: &[Flavor]) -> String {
    Vec::from_iter(flavors.iter().map(Flavor::to_string)).join(" or ")
}
