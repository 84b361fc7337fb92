//! Turns manifests into the clusters and groups of machines that the doctor checks, and finds the mistakes that
//! show without asking Proxmox. No I/O.

mod cluster_api;
mod clusters;
mod objects;
mod schema;
mod spelling;
#[cfg(test)]
mod tests;

use serde_json::Value;

pub use self::cluster_api::Kubeadm;
use self::objects::Objects;
pub(crate) use self::objects::documents;
use super::{Check, Finding};
use crate::api::{PveClusterSpec, PveMachineSpec, State, conditions::one_line};

/// A cluster, as far as Proxmox is concerned.
#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub name: String,
    pub spec: PveClusterSpec,
    pub groups: Vec<Group>,
    /// Addresses that the endpoint must avoid, as pairs of a field or pool and a CIDR, range or single address.
    pub ranges: Vec<(String, String)>,
}

/// Machines that share a spec.
#[derive(Clone, Debug)]
pub struct Group {
    pub name: String,
    pub spec: PveMachineSpec,
    pub replicas: u64,
    pub is_load_balancer: bool,
    pub(crate) is_control_plane: bool,
    /// `None` for another bootstrap provider, or where the manifests do not say.
    pub kubeadm: Option<Kubeadm>,
}

/// The clusters that can be checked further, and what is wrong with the objects themselves.
#[derive(Debug)]
pub(super) struct Manifest {
    pub clusters: Vec<Cluster>,
    pub findings: Vec<Finding>,
}

impl Manifest {
    pub fn read(documents: &[Value]) -> Result<Self, String> {
        let mut objects = objects::as_stored(documents);
        let misspelt: Vec<_> = objects.iter_mut().flat_map(spelling::correct).collect();
        let mut manifest = clusters::read(&Objects::new(objects))
            .ok_or("it has no PveCluster or machines: give what `clusterctl generate cluster` prints")?;
        manifest.findings.splice(..0, misspelt.into_iter().map(|(title, problem)| refused(&title, problem)));
        Ok(manifest)
    }
}

/// The clusters in `yaml`, or the first reason why it could not be applied or could not work.
pub fn parse(yaml: &str) -> Result<Vec<Cluster>, String> {
    let Manifest { clusters, findings } = Manifest::read(&documents(yaml)?)?;
    let report = super::Report::new(findings);
    let failure = report.findings.into_iter().find(Finding::is_failure);
    failure.map_or(Ok(clusters), |finding| Err(finding.message))
}

/// The API server or Cluster API would not take the object called `title`.
fn refused(title: &str, problem: String) -> Finding {
    Finding::failed(Check::Manifest, State::invalid(problem)).about(title)
}

/// Text from the file as one short line, with escapes for the characters that a terminal would act on.
pub(super) fn escape(text: &str) -> String {
    let escape = |c: char| if c.is_ascii_graphic() { c.to_string() } else { c.escape_debug().to_string() };
    one_line(&text.chars().map(escape).collect::<String>())
}

fn variable<'a>(variables: &'a Value, name: &str) -> Option<&'a Value> {
    list(variables).find(|variable| variable["name"] == name).map(|variable| &variable["value"])
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn texts(value: &Value) -> impl Iterator<Item = &str> {
    list(value).filter_map(Value::as_str)
}
