//! What a second `capve up` may change, and the least that it takes. No I/O.

use std::{collections::BTreeSet, mem::discriminant};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{extras::Cni, flags::Flags};
use crate::{
    api::{MADE_FOR_LABEL, RECIPE_ANNOTATION},
    blueprint::{Blueprint, Source},
    cli::values::Version,
};

/// What `capve up` remembers, in an annotation of the Cluster. Fields are only ever added, with defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Recipe {
    pub blueprint: Blueprint,
    pub cni: Cni,
    /// The range of `--services`, which later flags must keep clear of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub services: Option<String>,
    /// The blueprints that some objects may still follow, while a change is being written or after one was cut short.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<Blueprint>,
}

impl Recipe {
    /// The objects in the order to write them. The Cluster is last: it starts the work, and ends a change.
    pub fn objects(&self) -> Vec<Value> {
        let mut objects: Vec<_> =
            self.blueprint.objects().into_iter().map(|object| self.labelled(object)).collect();
        objects.sort_by_key(|object| object["kind"] == "Cluster");
        if let Some(cluster) = objects.last_mut() {
            cluster["metadata"]["annotations"][RECIPE_ANNOTATION] = json!(json!(self).to_string());
        }
        objects
    }

    pub fn labelled(&self, mut object: Value) -> Value {
        object["metadata"]["labels"][MADE_FOR_LABEL] = json!(self.blueprint.name);
        object
    }

    /// Refuses what would break a running cluster.
    pub fn check_change(&self, new: &Self) -> Result<(), String> {
        let (was, is) = (&self.blueprint, &new.blueprint);
        let fixed = [
            ("--endpoint", was.endpoint.host != is.endpoint.host),
            ("--load-balancer, or its subnet,", was.endpoint.load_balancer != is.endpoint.load_balancer),
            ("--pod-cidr", was.network.pods != is.network.pods),
            ("--service-cidr", was.network.services != is.network.services),
            ("--region", was.proxmox.region != is.proxmox.region),
            ("--pool", was.proxmox.resource_pool != is.proxmox.resource_pool),
            ("--bridge", was.network.bridge.is_some() && was.network.bridge != is.network.bridge),
            ("--vlan", was.network.vlan != is.network.vlan),
            // One manifest in place of another may be a newer release of the same CNI.
            ("--cni", self.cni != Cni::None && discriminant(&self.cni) != discriminant(&new.cni)),
        ];
        if matches!(is.source, Source::Template(_))
            && was.source == is.source
            && was.kubernetes_version != is.kubernetes_version
        {
            return Err("Kubernetes is in the VM template, so --kubernetes-version needs a --template that has that version".into());
        }
        match fixed.iter().find(|(_, has_changed)| *has_changed) {
            Some((flag, _)) => Err(format!(
                "{flag} cannot change in a running cluster: leave it out, or make another cluster"
            )),
            None => Ok(()),
        }
    }

    /// Whether Cluster API replaces machines for the change. Some settings only reach machines that are made later.
    pub fn replaces_machines(&self, new: &Self) -> bool {
        let groups = |recipe: &Self| {
            let is_group = |object: &Value| {
                ["KubeadmControlPlane", "MachineDeployment"].iter().any(|kind| object["kind"] == *kind)
            };
            let mut groups: Vec<_> = recipe.objects().into_iter().filter(is_group).collect();
            groups.iter_mut().for_each(|group| group["spec"]["replicas"] = Value::Null);
            groups
        };
        groups(self) != groups(new)
    }

    /// Each setting that differs, as `path: old -> new`.
    pub fn differences(&self, new: &Self) -> Vec<String> {
        fn walk(path: &str, old: &Value, new: &Value, lines: &mut Vec<String>) {
            match (old, new) {
                (Value::Object(old), Value::Object(new)) if old.keys().eq(new.keys()) => {
                    old.iter()
                        .for_each(|(key, value)| walk(&format!("{path}.{key}"), value, &new[key], lines));
                }
                _ if old == new => {}
                // A URL may hold a password, and keys are long.
                _ if path.contains("sshKeys")
                    || path.contains("extraCa")
                    || format!("{old}{new}").contains("://") =>
                {
                    lines.push(format!("{}: changed", &path[1..]))
                }
                _ => lines.push(format!("{}: {old} -> {new}", &path[1..])),
            }
        }
        let mut lines = Vec::new();
        walk("", &json!(self.blueprint), &json!(new.blueprint), &mut lines);
        lines
    }
}

/// Refuses a version that kubeadm cannot go to from each of the versions that Machines have now.
pub(super) fn check_upgrade(running: &[Version], wanted: Version) -> Result<(), String> {
    match (running.iter().min(), running.iter().max()) {
        (Some(oldest), _) if wanted.minor > oldest.minor + 1 => Err(format!(
            "--kubernetes-version {wanted} skips a minor version, since machines run {oldest}: go to v1.{} first",
            oldest.minor + 1
        )),
        (_, Some(newest)) if wanted.minor < newest.minor => Err(format!(
            "--kubernetes-version {wanted} is older than {newest}, and Kubernetes cannot go back a minor version"
        )),
        _ => Ok(()),
    }
}

/// The merge patch for `live` that brings it from any of the `old` objects to `new`, and keeps every other edit of a
/// person's or an autoscaler's. A count or version that a flag names is set even if the recipe already had it.
pub(super) fn patch(old: &[&Value], new: &Value, live: &Value, flags: &Flags) -> Option<Value> {
    let (recipe, has_version) = (
        format!("/metadata/annotations/{}", RECIPE_ANNOTATION.replace('/', "~1")),
        flags.kubernetes_version.is_some(),
    );
    let named = match new["kind"].as_str() {
        Some("KubeadmControlPlane") => {
            vec![("/spec/replicas", flags.control_planes.is_some()), ("/spec/version", has_version)]
        }
        Some("MachineDeployment") => {
            vec![("/spec/replicas", flags.workers.is_some()), ("/spec/template/spec/version", has_version)]
        }
        _ => vec![(recipe.as_str(), true)],
    };
    let mut as_found = new.clone();
    for (pointer, _) in named.into_iter().filter(|(_, is_named)| *is_named) {
        if let Some(field) = as_found.pointer_mut(pointer) {
            *field = live.pointer(pointer).cloned().unwrap_or_default();
        }
    }
    difference(&[old, &[&as_found]].concat(), new)
}

fn difference(old: &[&Value], new: &Value) -> Option<Value> {
    if !new.is_object() || !old.iter().all(|old| old.is_object()) {
        return old.iter().any(|old| *old != new).then(|| new.clone());
    }
    let keys = old.iter().chain([&new]).filter_map(|object| object.as_object()).flat_map(Map::keys);
    let change = |key: &String| {
        Some((key.clone(), difference(&Vec::from_iter(old.iter().map(|old| &old[key])), &new[key])?))
    };
    let changed: Map<_, _> = BTreeSet::from_iter(keys).into_iter().filter_map(change).collect();
    (!changed.is_empty()).then_some(changed.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recipe(edit: impl FnOnce(&mut Blueprint)) -> Recipe {
        let mut blueprint = Blueprint::new("c", "192.0.2.10");
        blueprint.workers.count = 2;
        edit(&mut blueprint);
        Recipe { blueprint, ..Recipe::default() }
    }

    fn workers(recipe: &Recipe) -> Value {
        recipe.objects().into_iter().find(|object| object["kind"] == "MachineDeployment").unwrap()
    }

    #[test]
    fn only_what_the_flags_name_is_patched() {
        let (old, mut flags) = (workers(&recipe(|_| {})), Flags::default());
        let mut scaled_by_hand = old.clone();
        scaled_by_hand["spec"]["replicas"] = json!(7);
        assert_eq!(patch(&[&old], &old, &scaled_by_hand, &flags), None);

        let larger = workers(&recipe(|cluster| cluster.workers.memory_mib = 8192));
        let template = &larger["spec"]["template"]["spec"]["infrastructureRef"]["name"];
        let expected =
            json!({ "spec": { "template": { "spec": { "infrastructureRef": { "name": template } } } } });
        assert_eq!(patch(&[&old], &larger, &scaled_by_hand, &flags), Some(expected));

        // That change was cut short, and is now taken back.
        let undone = patch(&[&old, &larger], &old, &larger, &flags).unwrap();
        assert_eq!(
            undone["spec"]["template"]["spec"]["infrastructureRef"]["name"],
            old["spec"]["template"]["spec"]["infrastructureRef"]["name"]
        );

        flags.workers = Some(2);
        assert_eq!(patch(&[&old], &old, &scaled_by_hand, &flags), Some(json!({ "spec": { "replicas": 2 } })));
    }

    #[test]
    fn the_recipe_keeps_no_url_of_a_cni() {
        let recipe = Recipe {
            cni: Cni::Manifest("https://example.com/a.yaml?token=hunter2".into()),
            ..recipe(|_| {})
        };
        let stored = recipe.objects().pop().unwrap()["metadata"]["annotations"][RECIPE_ANNOTATION].clone();
        let read: Recipe = serde_json::from_str(stored.as_str().unwrap()).unwrap();
        assert_eq!(read, Recipe { cni: Cni::Manifest(String::new()), ..recipe });
    }

    #[test]
    fn counts_and_dns_servers_replace_no_machine() {
        let old = recipe(|_| {});
        assert!(
            !old.replaces_machines(&recipe(|cluster| (cluster.workers.count, cluster.network.dns_servers) =
                (5, vec![[192, 0, 2, 1].into()])))
        );
        assert!(old.replaces_machines(&recipe(|cluster| cluster.workers.cores = 4)));
    }

    #[test]
    fn a_field_that_goes_is_patched_to_null() {
        assert_eq!(
            difference(&[&json!({ "a": { "b": 1, "c": 2 } })], &json!({ "a": { "c": 2 } })),
            Some(json!({ "a": { "b": null } }))
        );
    }

    #[test]
    fn an_upgrade_goes_one_minor_version_from_the_oldest_machine() {
        let running = ["v1.33.4", "v1.34.3"].map(|version| version.parse().unwrap());
        for (wanted, refusal) in
            [("v1.34.1", None), ("v1.35.0", Some("go to v1.34 first")), ("v1.33.4", Some("cannot go back"))]
        {
            let outcome = check_upgrade(&running, wanted.parse().unwrap()).err();
            assert_eq!(outcome.is_some(), refusal.is_some(), "{wanted}");
            assert!(outcome.unwrap_or_default().contains(refusal.unwrap_or_default()), "{wanted}");
        }
    }

    #[test]
    fn what_would_break_the_cluster_is_refused_by_its_flag() {
        let old = recipe(|_| {});
        let moved = recipe(|cluster| cluster.endpoint.host = "192.0.2.11".into());
        assert!(old.check_change(&moved).unwrap_err().starts_with("--endpoint"));
        assert!(
            old.check_change(&Recipe { cni: Cni::Cilium, ..old.clone() }).unwrap_err().starts_with("--cni")
        );

        let proxied = recipe(|cluster| {
            (cluster.workers.count, cluster.downloads.http_proxy) =
                (3, Some("http://me:hunter2@proxy".into()));
        });
        assert_eq!(old.check_change(&proxied), Ok(()));
        let mut differences = old.differences(&proxied);
        differences.sort();
        assert_eq!(differences, ["downloads.httpProxy: changed", "workers.count: 2 -> 3"]);
    }
}
