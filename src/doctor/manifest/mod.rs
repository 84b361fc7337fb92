//! Turns a file of manifests into the clusters and groups of machines that the doctor checks.
//!
//! It knows plain clusters, whose objects refer to one another, and clusters of the class that we ship.

mod objects;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde_json::Value;

use self::objects::{Id, Objects, name};
use crate::{
    api::{PveClusterSpec, PveMachineSpec, conditions::one_line},
    load_balancer,
};

/// A cluster, as far as Proxmox is concerned.
#[derive(Debug, Default)]
pub struct Cluster {
    pub name: String,
    pub spec: PveClusterSpec,
    pub groups: Vec<Group>,
    /// Addresses that the endpoint must avoid, as pairs of a field or pool and a CIDR, range or single address.
    pub ranges: Vec<(String, String)>,
}

/// Machines that share a spec.
#[derive(Debug)]
pub struct Group {
    pub name: String,
    pub spec: PveMachineSpec,
    pub replicas: u64,
    pub is_load_balancer: bool,
}

pub fn parse(yaml: &str) -> Result<Vec<Cluster>, String> {
    let objects = Objects::parse(yaml)?;
    let is_alone = objects.of_kind("PveCluster").count() == 1;
    let plain = objects.of_kind("PveCluster").map(|id| plain_cluster(&objects, id, is_alone));
    let of_class = objects.of_kind("Cluster").filter_map(|id| class_cluster(&objects[id]).transpose());
    let mut clusters = plain.chain(of_class).collect::<Result<Vec<_>, _>>()?;
    if clusters.is_empty() {
        let groups = all_groups(&objects)?;
        if groups.is_empty() {
            return Err(
                "it has no PveCluster or machines: give what `clusterctl generate cluster` prints".into()
            );
        }
        clusters.push(Cluster { groups, ..Cluster::default() });
    }
    for cluster in &mut clusters {
        cluster.groups.extend(load_balancer(cluster));
    }
    Ok(clusters)
}

fn load_balancer(cluster: &Cluster) -> Option<Group> {
    let spec = load_balancer::machine_spec(cluster.spec.load_balancer.as_ref()?);
    Some(Group {
        name: format!("the load balancer of {}", cluster.name),
        spec,
        replicas: 1,
        is_load_balancer: true,
    })
}

/// The cluster of a PveCluster. The only one in a file has all of the file's machines.
fn plain_cluster(objects: &Objects, id: Id, is_alone: bool) -> Result<Cluster, String> {
    let object = &objects[id];
    let owner = objects.users_of(id).find(|user| objects[*user]["kind"] == "Cluster");
    let groups = match owner {
        _ if is_alone => all_groups(objects)?,
        Some(owner) => groups_of(objects, owner)?,
        None => Vec::new(),
    };
    let spec: PveClusterSpec = decode(&format!("PveCluster {}", name(object)), &object["spec"])?;
    let mut ranges = owner.map(|owner| network_ranges(&objects[owner])).unwrap_or_default();

    let endpoint = spec.control_plane_endpoint.as_ref().and_then(|endpoint| endpoint.host());
    let interfaces = groups.iter().flat_map(|group| &group.spec.settings.interfaces);
    let pools = interfaces.flat_map(|interface| &interface.addresses_from_pools).map(|from| &from.pool);
    for (kind, name) in pools.map(|pool| (&pool.kind, &pool.name)).collect::<BTreeSet<_>>() {
        let Some(pool) = objects.find(id, kind, name).map(|pool| &objects[pool]["spec"]) else { continue };
        if !texts(&pool["excludedAddresses"]).any(|address| Some(address) == endpoint) {
            ranges
                .extend(texts(&pool["addresses"]).map(|range| (format!("{kind} {name}"), range.to_owned())));
        }
    }
    Ok(Cluster { name: name(object).to_owned(), spec, groups, ranges })
}

/// A Cluster of the class that we ship, whose variables are our specs.
fn class_cluster(object: &Value) -> Result<Option<Cluster>, String> {
    let topology = &object["spec"]["topology"];
    let Some(spec) = variable(&topology["variables"], "pveCluster") else { return Ok(None) };
    let [control_plane, worker] =
        ["controlPlaneMachine", "workerMachine"].map(|key| (key, variable(&topology["variables"], key)));
    let group = |title: &str, machines: &Value, (key, default): (&str, Option<&Value>)| {
        let spec = variable(&machines["variables"]["overrides"], key).or(default);
        let name = format!("{} {title}", name(object));
        let spec = decode(&format!("{key} of {name}"), spec.unwrap_or(&Value::Null))?;
        Ok(Group {
            name,
            spec,
            replicas: machines["replicas"].as_u64().unwrap_or(1),
            is_load_balancer: false,
        })
    };
    let mut groups = vec![group("control plane", &topology["controlPlane"], control_plane)];
    for workers in list(&topology["workers"]["machineDeployments"]) {
        groups.push(group(workers["name"].as_str().unwrap_or_default(), workers, worker));
    }
    Ok(Some(Cluster {
        name: name(object).to_owned(),
        spec: decode(&format!("pveCluster of {}", name(object)), spec)?,
        groups: groups.into_iter().collect::<Result<_, String>>()?,
        ranges: network_ranges(object),
    }))
}

/// Every machine, pool and template in the file. One that nothing refers to counts as one machine.
fn all_groups(objects: &Objects) -> Result<Vec<Group>, String> {
    let group = |id| {
        let replicas = objects.users_of(id).map(|user| replicas(&objects[user])).reduce(u64::saturating_add);
        group(&objects[id], replicas.unwrap_or(1))
    };
    objects.ids().filter_map(group).collect()
}

/// The machines, pools and templates that a Cluster's control plane and workers use.
fn groups_of(objects: &Objects, cluster: Id) -> Result<Vec<Group>, String> {
    let mut counts = BTreeMap::<Id, u64>::new();
    for member in objects.members_of(cluster) {
        for used in objects.used_by(member) {
            let count = counts.entry(used).or_default();
            *count = count.saturating_add(replicas(&objects[member]));
        }
    }
    counts.into_iter().filter_map(|(id, replicas)| group(&objects[id], replicas)).collect()
}

/// `None` for an object that describes no machines.
fn group(object: &Value, replicas: u64) -> Option<Result<Group, String>> {
    let kind = object["kind"].as_str()?;
    let spec = match kind {
        "PveMachine" => &object["spec"],
        "PveMachinePool" => &object["spec"]["template"],
        "PveMachineTemplate" => &object["spec"]["template"]["spec"],
        _ => return None,
    };
    let name = format!("{kind} {}", name(object));
    Some(decode(&name, spec).map(|spec| Group { name, spec, replicas, is_load_balancer: false }))
}

fn replicas(user: &Value) -> u64 {
    user["spec"]["replicas"].as_u64().unwrap_or(1)
}

fn network_ranges(cluster: &Value) -> Vec<(String, String)> {
    let ranges = |what: &'static str| {
        let blocks = texts(&cluster["spec"]["clusterNetwork"][what]["cidrBlocks"]);
        blocks.map(move |block| (format!("clusterNetwork.{what}"), block.to_owned()))
    };
    ranges("pods").chain(ranges("services")).collect()
}

fn decode<T: DeserializeOwned>(what: &str, spec: &Value) -> Result<T, String> {
    let spec = if spec.is_null() { &Value::Object(Default::default()) } else { spec };
    T::deserialize(spec).map_err(|error| {
        let [what, error] = [what, &error.to_string()].map(escape);
        format!("{what}: {error}; `kubectl apply --dry-run=server` names the field")
    })
}

/// Text from the file as one short line, with escapes for the characters that a terminal would act on.
fn escape(text: &str) -> String {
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
