//! A description of a cluster in, its objects out. `capve up` and the clusterctl templates both come from here.
//!
//! A `Blueprint` has a user's values and a `Flavor` has clusterctl's variables in their place. Either becomes a
//! `Design`, from which `objects` builds one tree, for JSON or for YAML.

mod bake;
mod description;
mod design;
mod node;
mod objects;
mod templates;
#[cfg(test)]
mod tests;
mod yaml;

pub(crate) use bake::{SEAL_LOG, SEAL_STATUS};
pub(crate) use description::*;
use serde_json::Value;
pub(crate) use templates::{Flavor, Variable};

use self::design::Design;

impl Blueprint {
    /// The cluster's objects, without nulls, each after those that it refers to. Machine and bootstrap templates
    /// are named by their content, so applying a changed blueprint rolls each affected machine once.
    pub(crate) fn objects(&self) -> Vec<Value> {
        let place = |mut object: Value| {
            object["metadata"]["namespace"] = self.namespace.as_str().into();
            object["metadata"]["labels"][objects::CLUSTER_LABEL] = self.name.as_str().into();
            object
        };
        objects::all(&Design::from(self)).iter().map(node::Node::to_json).map(place).collect()
    }

    /// The clusterctl variables that a flavor reads. It ignores the rest of `Variable::all()`.
    pub(crate) fn variables_of(flavor: Flavor) -> Vec<Variable> {
        Variable::read_by(&flavor.template())
    }
}
