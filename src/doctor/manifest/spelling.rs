//! Finds misspelt kinds and API groups, and corrects them so that the later checks see what was meant.

use serde_json::Value;

use super::{escape, objects::title};
use crate::api::GROUP;

const OUR_VERSION: &str = "v1alpha1";

/// Each API group that a cluster's manifests use, with its kinds.
const KINDS: [(&str, &[&str]); 6] = [
    (
        GROUP,
        &[
            "PveCluster",
            "PveClusterTemplate",
            "PveMachine",
            "PveMachinePool",
            "PveMachinePoolTemplate",
            "PveMachineTemplate",
        ],
    ),
    (
        "cluster.x-k8s.io",
        &[
            "Cluster",
            "ClusterClass",
            "Machine",
            "MachineDeployment",
            "MachineHealthCheck",
            "MachinePool",
            "MachineSet",
        ],
    ),
    ("controlplane.cluster.x-k8s.io", &["KubeadmControlPlane", "KubeadmControlPlaneTemplate"]),
    ("bootstrap.cluster.x-k8s.io", &["KubeadmConfig", "KubeadmConfigTemplate"]),
    ("ipam.cluster.x-k8s.io", &["InClusterIPPool", "GlobalInClusterIPPool"]),
    ("addons.cluster.x-k8s.io", &["ClusterResourceSet"]),
];

/// The one of `known` that `given` is a slip for: the same but for letter case, or a few keys away.
pub fn nearest<'a>(given: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let given = given.to_lowercase();
    let allowed = if given.len() < 8 { 1 } else { 2 };
    let alike = known.filter(|known| known.len().abs_diff(given.len()) <= allowed);
    let distances = alike.map(|known| (strsim::osa_distance(&given, &known.to_lowercase()), known));
    distances.filter(|(distance, _)| *distance <= allowed).min().map(|(_, known)| known)
}

/// Whether an object may be Cluster API's. Other projects have kinds of the same names, such as `Cluster`.
pub fn is_cluster_api(object: &Value) -> bool {
    let is_ours = object["kind"].as_str().is_some_and(|kind| kind.to_lowercase().starts_with("pve"));
    is_ours || object["apiVersion"].as_str().is_none_or(|version| version.to_lowercase().contains("x-k8s"))
}

/// Corrects the kind of `object` and of the references in its spec. Returns each mistake, with the object's title.
pub fn correct(object: &mut Value) -> Vec<(String, String)> {
    let mut problems = Vec::new();
    if !object["kind"].is_string() {
        problems.push("kind is required".to_owned());
    } else if is_cluster_api(object) {
        problems.extend(correct_kind(object, ""));
        problems.extend(check_version(object));
        if let Some(spec) = object.get_mut("spec") {
            correct_references(spec, "spec", &mut problems);
        }
    }
    problems.into_iter().map(|problem| (title(object), problem)).collect()
}

fn correct_references(value: &mut Value, path: &str, problems: &mut Vec<String>) {
    if value["kind"].is_string() && value["name"].is_string() {
        problems.extend(correct_kind(value, &format!("{path}.")));
        let given = value["apiGroup"].as_str();
        if let Some(group) = group_of(value).filter(|group| given.is_some_and(|given| given != *group)) {
            problems.push(format!("{path}.apiGroup must be {group}"));
        }
    }
    match value {
        Value::Object(fields) => fields.iter_mut().for_each(|(field, value)| {
            correct_references(value, &format!("{path}.{}", escape(field)), problems);
        }),
        Value::Array(items) => items.iter_mut().enumerate().for_each(|(at, value)| {
            correct_references(value, &format!("{path}[{at}]"), problems);
        }),
        _ => {}
    }
}

fn correct_kind(holder: &mut Value, prefix: &str) -> Option<String> {
    let given = holder["kind"].as_str()?;
    let known = || KINDS.iter().flat_map(|(_, kinds)| kinds.iter().copied());
    // Other providers' kinds are as near to ours as a slip is: GKECluster, OCIMachine.
    let may_be_meant = |kind: &&str| {
        let start = given.get(..3).unwrap_or_default();
        kind.eq_ignore_ascii_case(given) || kind[..3].eq_ignore_ascii_case(start)
    };
    let meant = nearest(given, known().filter(may_be_meant)).filter(|meant| *meant != given)?;
    let problem = format!("{prefix}kind: {} is no kind; write {meant}", escape(given));
    holder["kind"] = meant.into();
    Some(problem)
}

fn check_version(object: &Value) -> Option<String> {
    let group = group_of(object)?;
    let given = object["apiVersion"].as_str().and_then(|text| text.split_once('/'));
    match given {
        Some((GROUP, OUR_VERSION)) if group == GROUP => None,
        _ if group == GROUP => Some(format!("apiVersion must be {GROUP}/{OUR_VERSION}")),
        Some((given, _)) if given == group => None,
        _ => Some(format!("apiVersion must start with {group}/")),
    }
}

fn group_of(holder: &Value) -> Option<&'static str> {
    let kind = holder["kind"].as_str()?;
    KINDS.iter().find(|(_, kinds)| kinds.contains(&kind)).map(|(group, _)| *group)
}
