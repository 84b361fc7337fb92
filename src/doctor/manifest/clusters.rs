//! Finds the clusters among the objects, and the groups of machines in each.
//!
//! It knows plain clusters, whose objects refer to one another, and clusters of the class that we ship. A spec that
//! the API server would refuse is reported and left out, so that no later check stumbles over the same mistake.

use std::collections::{BTreeMap, HashSet};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    Cluster, Group, Kubeadm, Manifest, cluster_api, escape, list,
    objects::{Id, Objects, name, title},
    refused,
    schema::Schemas,
    spelling::is_cluster_api,
    texts, variable,
};
use crate::{
    api::{PveClusterSpec, network::PoolRef},
    doctor::{
        Check, Finding,
        network::{self, Pool},
    },
    load_balancer,
};

struct Reader<'a> {
    objects: &'a Objects,
    schemas: Schemas,
    /// The objects of our kinds that the API server would refuse.
    invalid: HashSet<Id>,
    findings: Vec<Finding>,
}

/// `None` if no object describes a cluster or a machine.
pub fn read(objects: &Objects) -> Option<Manifest> {
    let mut reader =
        Reader { objects, schemas: Schemas::new(), invalid: HashSet::new(), findings: Vec::new() };
    objects.ids().for_each(|id| reader.check(id));

    let is_alone = objects.of_kind("PveCluster").count() == 1;
    let mut found: Vec<_> =
        objects.of_kind("PveCluster").map(|id| (id, reader.plain_cluster(id, is_alone))).collect();
    for id in objects.of_kind("Cluster") {
        if let Some(spec) = variable(&objects[id]["spec"]["topology"]["variables"], "pveCluster") {
            found.push((id, reader.class_cluster(&objects[id], spec)));
        }
    }
    if found.is_empty() {
        let first = objects.ids().find(|id| machine_spec(&objects[*id]).is_some())?;
        found.push((first, Some(Cluster { groups: reader.all_groups(), ..Cluster::default() })));
    }
    let clusters =
        found.into_iter().filter_map(|(id, cluster)| Some(reader.complete(id, cluster?))).collect();
    Some(Manifest { clusters, findings: reader.findings })
}

impl Reader<'_> {
    fn check(&mut self, id: Id) {
        let object = &self.objects[id];
        let problems = self.schemas.check_object(object);
        if !problems.is_empty() {
            self.invalid.insert(id);
        }
        let problems = problems.into_iter().chain(cluster_api::check(object));
        self.findings.extend(problems.map(|problem| refused(&title(object), problem)));
        let absent = self.objects.absent_references(id).filter(|_| is_cluster_api(object));
        for absent in
            absent.filter(|reference| reference.starts_with("Pve") || reference.starts_with("Kubeadm"))
        {
            let message =
                format!("it uses {absent}, which is not in the file: correct the name, unless it exists");
            self.findings.push(Finding::warning(Check::Manifest, message).about(&title(object)));
        }
    }

    /// The cluster of a PveCluster. The only one in a file has all of the file's machines.
    fn plain_cluster(&mut self, id: Id, is_alone: bool) -> Option<Cluster> {
        let (objects, object) = (self.objects, &self.objects[id]);
        let spec = self.decode_object(id, &object["spec"])?;
        let owner = objects.users_of(id).find(|user| objects[*user]["kind"] == "Cluster");
        let groups = match owner {
            _ if is_alone => self.all_groups(),
            Some(owner) => self.groups_of(owner),
            None => Vec::new(),
        };
        let ranges = owner.map(|owner| network_ranges(&objects[owner])).unwrap_or_default();
        Some(Cluster { name: name(object).to_owned(), spec, groups, ranges })
    }

    /// A Cluster of the class that we ship, whose variables are our specs.
    fn class_cluster(&mut self, object: &Value, spec: &Value) -> Option<Cluster> {
        let topology = &object["spec"]["topology"];
        let workers = list(&topology["workers"]["machineDeployments"])
            .map(|machines| (machines["name"].as_str().unwrap_or_default(), "workerMachine", machines));
        let control_plane = ("control plane", "controlPlaneMachine", &topology["controlPlane"]);
        let mut groups = Vec::new();
        for (role, key, machines) in [control_plane].into_iter().chain(workers) {
            let given =
                variable(&machines["variables"]["overrides"], key).or(variable(&topology["variables"], key));
            let spec = self.decode_variable(object, "PveMachine", key, given.unwrap_or(&json!({})));
            groups.extend(spec.map(|spec| Group {
                name: format!("{} {role}", name(object)),
                spec,
                replicas: machines["replicas"].as_u64().unwrap_or(1),
                is_load_balancer: false,
                is_control_plane: key == control_plane.1,
                kubeadm: Some(Kubeadm { is_control_plane: key == control_plane.1, ..Kubeadm::default() }),
            }));
        }
        let spec = self.decode_variable(object, "PveCluster", "pveCluster", spec)?;
        Some(Cluster { name: name(object).to_owned(), spec, groups, ranges: network_ranges(object) })
    }

    /// Adds the load balancer and the address pools, and checks the cluster's addresses.
    fn complete(&mut self, id: Id, mut cluster: Cluster) -> Cluster {
        let pools = self.pools(id, &cluster.spec, &cluster.groups);
        self.findings.extend(network::check(&mut cluster, &pools));
        cluster.groups.extend(cluster.spec.load_balancer.as_ref().map(|settings| Group {
            name: format!("the load balancer of {}", cluster.name),
            spec: load_balancer::machine_spec(settings),
            replicas: 1,
            is_load_balancer: true,
            is_control_plane: false,
            kubeadm: None,
        }));
        cluster
    }

    /// The in-cluster IPAM pools in the file that the cluster takes addresses from.
    fn pools(&self, id: Id, spec: &PveClusterSpec, groups: &[Group]) -> Vec<Pool> {
        let mut claims = BTreeMap::<Id, u64>::new();
        let mut claim = |pool: &PoolRef, count: u64| {
            let found = self.objects.find(id, &pool.kind, &pool.name);
            if let Some(found) = found.filter(|_| pool.kind.ends_with("InClusterIPPool")) {
                let claimed = claims.entry(found).or_default();
                *claimed = claimed.saturating_add(count);
            }
        };
        spec.control_plane_endpoint_from_pool.iter().for_each(|pool| claim(pool, 1));
        for group in groups {
            let addresses = group.spec.settings.interfaces.iter().flat_map(|nic| &nic.addresses_from_pools);
            addresses.for_each(|address| claim(&address.pool, group.replicas));
        }
        let pool = |(id, claims): (Id, u64)| Pool {
            title: title(&self.objects[id]),
            spec: self.objects[id]["spec"].clone(),
            claims,
        };
        claims.into_iter().map(pool).collect()
    }

    /// Every machine, pool and template in the file. One that nothing refers to counts as one machine.
    fn all_groups(&mut self) -> Vec<Group> {
        let objects = self.objects;
        objects.ids().filter_map(|id| self.group(id, &Vec::from_iter(objects.users_of(id)))).collect()
    }

    /// The machines, pools and templates that a Cluster's control plane and workers use.
    fn groups_of(&mut self, cluster: Id) -> Vec<Group> {
        let mut users = BTreeMap::<Id, Vec<Id>>::new();
        for member in self.objects.members_of(cluster) {
            self.objects
                .used_by(member)
                .into_iter()
                .for_each(|used| users.entry(used).or_default().push(member));
        }
        users.into_iter().filter_map(|(id, users)| self.group(id, &users)).collect()
    }

    fn group(&mut self, id: Id, users: &[Id]) -> Option<Group> {
        let objects = self.objects;
        let users = || users.iter().map(|user| &objects[*user]);
        let replicas = users().map(|user| user["spec"]["replicas"].as_u64().unwrap_or(1));
        Some(Group {
            name: title(&objects[id]),
            spec: self.decode_object(id, machine_spec(&objects[id])?)?,
            replicas: replicas.reduce(u64::saturating_add).unwrap_or(1),
            is_load_balancer: false,
            is_control_plane: users()
                .any(|user| user["kind"].as_str().is_some_and(|kind| kind.ends_with("ControlPlane"))),
            kubeadm: users().filter_map(Kubeadm::of).max_by_key(|kubeadm| kubeadm.is_control_plane),
        })
    }

    fn decode_object<T: DeserializeOwned>(&mut self, id: Id, spec: &Value) -> Option<T> {
        if self.invalid.contains(&id) { None } else { self.decode(&self.objects[id], spec) }
    }

    fn decode_variable<T: DeserializeOwned>(
        &mut self,
        object: &Value,
        kind: &str,
        key: &str,
        spec: &Value,
    ) -> Option<T> {
        let problems = self.schemas.check_spec(kind, spec, key);
        let is_valid = problems.is_empty();
        self.findings.extend(problems.into_iter().map(|problem| refused(&title(object), problem)));
        if is_valid { self.decode(object, spec) } else { None }
    }

    /// The schema admits a few values that the controller cannot read, such as a metric beyond 32 bits.
    fn decode<T: DeserializeOwned>(&mut self, object: &Value, spec: &Value) -> Option<T> {
        let report = |error: serde_json::Error| {
            self.findings.push(refused(&title(object), escape(&error.to_string())))
        };
        T::deserialize(spec).map_err(report).ok()
    }
}

/// `None` for an object that describes no machines.
fn machine_spec(object: &Value) -> Option<&Value> {
    match object["kind"].as_str()? {
        "PveMachine" => Some(&object["spec"]),
        "PveMachinePool" => Some(&object["spec"]["template"]),
        "PveMachineTemplate" => Some(&object["spec"]["template"]["spec"]),
        _ => None,
    }
}

fn network_ranges(cluster: &Value) -> Vec<(String, String)> {
    let ranges = |what: &'static str| {
        let blocks = texts(&cluster["spec"]["clusterNetwork"][what]["cidrBlocks"]);
        blocks.map(move |block| (format!("clusterNetwork.{what}"), block.to_owned()))
    };
    ranges("pods").chain(ranges("services")).collect()
}
