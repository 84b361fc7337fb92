//! The objects that an overview is made from, and which cluster each belongs to.

use std::collections::{BTreeMap, HashMap};

use kube::{
    Resource, ResourceExt,
    api::{ApiResource, DynamicObject},
};

use crate::{
    api::{PveCluster, PveMachine, PveMachinePool},
    capi::{self, Cluster, Machine},
};

#[derive(Default)]
pub(crate) struct Objects {
    clusters: Vec<Cluster>,
    machines: Vec<Machine>,
    pve_clusters: Vec<PveCluster>,
    pve_machines: Vec<PveMachine>,
    pools: Vec<PveMachinePool>,
    unreadable: Vec<Unreadable>,
}

/// An object that cannot be decoded, such as one with a value from a later release.
pub(super) struct Unreadable {
    pub kind: String,
    pub object: DynamicObject,
    pub error: String,
}

#[derive(Default)]
pub(super) struct ClusterObjects<'a> {
    pub cluster: Option<&'a Cluster>,
    pub pve_cluster: Option<&'a PveCluster>,
    pub machines: Vec<(&'a PveMachine, Option<&'a Machine>)>,
    pub pools: Vec<&'a PveMachinePool>,
    pub unreadable: Vec<&'a Unreadable>,
}

/// A namespace and a name.
type Key = (String, String);

impl Objects {
    /// The kinds to read, ours first.
    pub fn kinds() -> [ApiResource; 5] {
        [
            ApiResource::erase::<PveCluster>(&()),
            ApiResource::erase::<PveMachine>(&()),
            ApiResource::erase::<PveMachinePool>(&()),
            ApiResource::erase::<Cluster>(&()),
            ApiResource::erase::<Machine>(&()),
        ]
    }

    /// Adds an object of one of the [`Self::kinds`].
    pub fn add(&mut self, kind: &str, object: &DynamicObject) {
        let copy = object.clone();
        let added = match kind {
            "PveCluster" => copy.try_parse().map(|it| self.pve_clusters.push(it)),
            "PveMachine" => copy.try_parse().map(|it| self.pve_machines.push(it)),
            "PveMachinePool" => copy.try_parse().map(|it| self.pools.push(it)),
            "Cluster" => copy.try_parse().map(|it| self.clusters.push(it)),
            "Machine" => copy.try_parse().map(|it| self.machines.push(it)),
            _ => Ok(()),
        };
        if let Err(error) = added {
            self.unreadable.push(Unreadable {
                kind: kind.into(),
                object: object.clone(),
                error: error.to_string(),
            });
        }
    }

    /// The clusters that run on capve. One whose Cluster or PveCluster is missing is among them.
    pub(super) fn by_cluster(&self) -> BTreeMap<Key, ClusterObjects<'_>> {
        let mut all = BTreeMap::<Key, ClusterObjects<'_>>::new();
        // Cluster API labels an object some time after it is made, so until then references say whose it is.
        let mut referrers = HashMap::new();
        for cluster in &self.clusters {
            let reference = &cluster.spec.infrastructure_ref;
            if let Some(name) = reference.name_of::<PveCluster>() {
                referrers.insert(beside(cluster, name), cluster.name_any());
                all.entry(beside(cluster, &cluster.name_any())).or_default().cluster = Some(cluster);
            }
        }
        for ours in &self.pve_clusters {
            let own = ours.name_any();
            let name = referrers.get(&beside(ours, &own)).map(String::as_str).or(capi::cluster_name(ours));
            all.entry(beside(ours, name.unwrap_or(&own))).or_default().pve_cluster = Some(ours);
        }
        let owners: HashMap<_, _> = self
            .machines
            .iter()
            .filter_map(|it| Some((beside(it, it.spec.infrastructure_ref.name_of::<PveMachine>()?), it)))
            .collect();
        for ours in &self.pve_machines {
            let owner = owners.get(&beside(ours, &ours.name_any())).copied();
            if let Some(name) = capi::cluster_name(ours).or(owner.map(|it| it.spec.cluster_name.as_str())) {
                all.entry(beside(ours, name)).or_default().machines.push((ours, owner));
            }
        }
        for pool in &self.pools {
            if let Some(name) = capi::cluster_name(pool) {
                all.entry(beside(pool, name)).or_default().pools.push(pool);
            }
        }
        for it in &self.unreadable {
            let key = beside(&it.object, capi::cluster_name(&it.object).unwrap_or(&it.object.name_any()));
            // Cluster API's own kinds may be those of another provider's cluster.
            if it.kind.starts_with("Pve") || all.contains_key(&key) {
                all.entry(key).or_default().unreadable.push(it);
            }
        }
        all
    }
}

impl ClusterObjects<'_> {
    pub fn is_deleting(&self) -> bool {
        let mut metadata =
            self.cluster.map(Resource::meta).into_iter().chain(self.pve_cluster.map(Resource::meta));
        metadata.any(|metadata| metadata.deletion_timestamp.is_some())
    }
}

fn beside(object: &impl ResourceExt, name: &str) -> Key {
    (object.namespace().unwrap_or_default(), name.to_owned())
}
