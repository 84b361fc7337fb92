//! A description of a cluster in, its objects out. `capve up` and the clusterctl templates both come from here.

mod description;
mod flavor;
mod variables;

pub(crate) use description::*;
pub(crate) use flavor::Flavor;
pub(crate) use variables::Variable;

impl Blueprint {
    /// The cluster's objects, without nulls, each after those that it refers to.
    pub(crate) fn objects(&self) -> Vec<serde_json::Value> {
        todo!()
    }

    /// The clusterctl variables that a flavor reads. It ignores the rest of `Variable::all()`.
    pub(crate) fn variables_of(flavor: Flavor) -> Vec<Variable> {
        todo!("{flavor}")
    }
}
