//! The clusters that a file of manifests describes.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    api::{PveClusterSpec, PveMachineSpec},
    load_balancer,
};

/// A cluster, as far as Proxmox is concerned.
#[derive(Debug, Default)]
pub struct Cluster {
    pub name: String,
    pub spec: PveClusterSpec,
    pub groups: Vec<Group>,
    /// Addresses that are given out to others, by what they are for: CIDRs, ranges or single ones.
    pub ranges: Vec<(String, String)>,
}

/// Machines that are alike.
#[derive(Debug)]
pub struct Group {
    pub name: String,
    pub spec: PveMachineSpec,
    pub replicas: u64,
    pub is_load_balancer: bool,
}

pub fn parse(yaml: &str) -> Result<Vec<Cluster>, String> {
    let objects = objects(yaml)?;
    let of_kind = |kind| objects.iter().filter(move |object| object["kind"] == kind);
    let plain = of_kind("PveCluster").map(|object| plain_cluster(object, &objects));
    let of_class = of_kind("Cluster").filter_map(|object| class_cluster(object).transpose());
    let mut clusters = plain.chain(of_class).collect::<Result<Vec<_>, _>>()?;
    if clusters.is_empty() {
        let groups = groups(objects.iter(), &objects)?;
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

fn objects(yaml: &str) -> Result<Vec<Value>, String> {
    // The error's later lines quote the file, which may hold a Secret.
    let first_line =
        |error: serde_saphyr::Error| error.to_string().lines().next().unwrap_or_default().to_owned();
    let documents: Vec<Value> =
        serde_saphyr::from_multiple(yaml.trim_start_matches('\u{feff}')).map_err(first_line)?;
    let items = |document: Value| document["items"].as_array().cloned().unwrap_or_else(|| vec![document]);
    let mut objects: Vec<_> = documents.into_iter().flat_map(items).collect();
    objects.iter_mut().for_each(drop_nulls);
    Ok(objects)
}

/// As the API server does.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

fn plain_cluster(object: &Value, objects: &[Value]) -> Result<Cluster, String> {
    let is_owner = |other: &&Value| other["kind"] == "Cluster" && refers_to(&other["spec"], object);
    let owner = objects.iter().find(is_owner).unwrap_or(&Value::Null);
    // In a file of several clusters, a template is of the one whose control plane or workers use it.
    let is_alone = objects.iter().filter(|other| other["kind"] == "PveCluster").count() == 1;
    let is_member = |other: &&Value| {
        other["spec"]["clusterName"] == name(owner)
            || (other["kind"] == owner["spec"]["controlPlaneRef"]["kind"]
                && owner["spec"]["controlPlaneRef"]["name"] == name(other))
    };
    let is_used = |other: &&Value| {
        is_alone || objects.iter().filter(is_member).any(|user| refers_to(&user["spec"], other))
    };
    let groups = groups(objects.iter().filter(is_used), objects)?;

    let mut ranges = network_ranges(owner);
    let spec: PveClusterSpec = decode(&format!("PveCluster {}", name(object)), &object["spec"])?;
    let endpoint = spec.control_plane_endpoint.as_ref().and_then(|endpoint| endpoint.host());
    let interfaces = groups.iter().flat_map(|group| &group.spec.settings.interfaces);
    for used in interfaces.flat_map(|interface| &interface.addresses_from_pools).map(|from| &from.pool) {
        let pools = objects.iter().filter(|pool| pool["kind"] == *used.kind && name(pool) == used.name);
        for pool in
            pools.filter(|pool| !texts(&pool["spec"]["excludedAddresses"]).any(|ip| Some(ip) == endpoint))
        {
            let what = format!("{} {}", used.kind, used.name);
            ranges.extend(texts(&pool["spec"]["addresses"]).map(|range| (what.clone(), range.to_owned())));
        }
    }
    Ok(Cluster { name: name(object).to_owned(), spec, groups, ranges })
}

/// A Cluster of the class that we ship, whose variables are our specs.
fn class_cluster(object: &Value) -> Result<Option<Cluster>, String> {
    let topology = &object["spec"]["topology"];
    let Some(spec) = variable(&topology["variables"], "pveCluster") else { return Ok(None) };
    let group = |title: &str, machines: &Value, key| {
        let spec =
            variable(&machines["variables"]["overrides"], key).or(variable(&topology["variables"], key));
        let name = format!("{} {title}", name(object));
        let spec = decode(&format!("{key} of {name}"), spec.unwrap_or(&Value::Null))?;
        Ok(Group {
            name,
            spec,
            replicas: machines["replicas"].as_u64().unwrap_or(1),
            is_load_balancer: false,
        })
    };
    let mut groups = vec![group("control plane", &topology["controlPlane"], "controlPlaneMachine")];
    for workers in list(&topology["workers"]["machineDeployments"]) {
        groups.push(group(workers["name"].as_str().unwrap_or_default(), workers, "workerMachine"));
    }
    Ok(Some(Cluster {
        name: name(object).to_owned(),
        spec: decode(&format!("pveCluster of {}", name(object)), spec)?,
        groups: groups.into_iter().collect::<Result<_, String>>()?,
        ranges: network_ranges(object),
    }))
}

fn groups<'a>(candidates: impl Iterator<Item = &'a Value>, objects: &[Value]) -> Result<Vec<Group>, String> {
    let mut groups = Vec::new();
    for object in candidates {
        let (kind, spec) = match object["kind"].as_str() {
            Some(kind @ "PveMachine") => (kind, &object["spec"]),
            Some(kind @ "PveMachinePool") => (kind, &object["spec"]["template"]),
            Some(kind @ "PveMachineTemplate") => (kind, &object["spec"]["template"]["spec"]),
            _ => continue,
        };
        let users = objects.iter().filter(|user| refers_to(&user["spec"], object));
        let replicas =
            users.map(|user| user["spec"]["replicas"].as_u64().unwrap_or(1)).reduce(u64::saturating_add);
        let name = format!("{kind} {}", name(object));
        groups.push(Group {
            spec: decode(&name, spec)?,
            name,
            replicas: replicas.unwrap_or(1),
            is_load_balancer: false,
        });
    }
    Ok(groups)
}

/// Control-plane providers each have their own place for the reference, so it is looked for everywhere.
fn refers_to(value: &Value, target: &Value) -> bool {
    value.as_object().is_some_and(|fields| {
        (value["kind"] == target["kind"] && value["name"] == name(target))
            || fields.values().any(|field| refers_to(field, target))
    })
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
    T::deserialize(spec)
        .map_err(|error| format!("{what}: {error}; `kubectl apply --dry-run=server` names the field"))
}

fn variable<'a>(variables: &'a Value, name: &str) -> Option<&'a Value> {
    list(variables).find(|variable| variable["name"] == name).map(|variable| &variable["value"])
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn texts(value: &Value) -> impl Iterator<Item = &str> {
    list(value).filter_map(Value::as_str)
}
