//! A stand-in for Cluster API's core, a bootstrap provider and Kubernetes' garbage collector.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use capve::{
    api::{GROUP, PveCluster, PveMachine},
    capi::{
        CLONED_FROM_ANNOTATION, CLUSTER_NAME_LABEL, CONTROL_PLANE_LABEL, Cluster, Machine,
        MachineHealthCheck, MachinePool, REMEDIATE_ANNOTATION, SET_NAME_LABEL, SKIP_REMEDIATION_ANNOTATION,
    },
};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    Rig, ipam,
    json::Meta,
    pools,
    store::{Kind, Kube},
};

/// The secret in every machine's bootstrap data.
pub const JOIN_TOKEN: &str = "k3x9qa.7hd02mzp4w8vb61c";
pub const FINALIZER: &str = "cluster.x-k8s.io/stand-in";
const REACTION: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Core {
    /// By the id of their first Machine.
    pub sets: BTreeMap<String, Set>,
    /// When each Node joined, by its providerID.
    pub nodes: BTreeMap<String, Instant>,
}

/// A MachineSet of one.
pub struct Set {
    pub cluster: String,
    pub spec: Value,
    pub is_control_plane: bool,
    pub made: u32,
}

pub async fn run(rig: Rig) {
    let mut revisions = rig.kube.watch();
    loop {
        tokio::select! {
            biased;
            _ = revisions.recv() => {}
            () = rig.node_joined.notified() => {}
        }
        sleep(REACTION).await;
        while revisions.try_recv().is_ok() {}
        let (kube, mut core) = (&rig.kube, rig.core.lock());
        kube.all_json::<Cluster>().iter().for_each(|cluster| tend_cluster(kube, cluster));
        kube.all_json::<MachinePool>().iter().for_each(|pool| pools::tend(kube, pool));
        kube.all_json::<Machine>().iter().for_each(|machine| core.tend_machine(kube, machine));
        core.fill_sets(kube);
        ipam::serve(kube);
        collect_garbage(kube);
    }
}

pub fn create_cluster(kube: &Kube, id: &str, spec: Value) {
    let infrastructure = kube.create::<PveCluster>(id, json!({"spec": spec}));
    let cluster = json!({"metadata": {"finalizers": [FINALIZER]}, "spec": {"infrastructureRef": reference(&infrastructure)}});
    let cluster = kube.create::<Cluster>(id, cluster);
    let check = json!({
        "metadata": {"ownerReferences": [cluster.as_owner()]},
        "spec": {"clusterName": cluster.name(), "selector": {}},
    });
    kube.create::<MachineHealthCheck>(id, check);
}

fn tend_cluster(kube: &Kube, cluster: &Value) {
    let id = cluster.id();
    if cluster["spec"]["paused"] == true {
        return;
    }
    if cluster.is_deleting() {
        if delete_all::<MachinePool>(kube, &id) + delete_all::<Machine>(kube, &id) == 0 {
            delete_through::<PveCluster, Cluster>(kube, &id);
        }
        return;
    }
    let Some(infrastructure) = kube.json::<PveCluster>(&id) else { return };
    adopt::<PveCluster>(kube, &infrastructure, cluster, cluster.name());
    if infrastructure["status"]["initialization"]["provisioned"] == true && !is_provisioned(cluster) {
        let provisioned = json!({
            "spec": {"controlPlaneEndpoint": infrastructure["spec"]["controlPlaneEndpoint"]},
            "status": {"initialization": {"infrastructureProvisioned": true}},
        });
        kube.patch::<Cluster>(&id, provisioned);
    }
}

/// Deletes the cluster's `K`s, and says how many there still are.
fn delete_all<K: Kind>(kube: &Kube, cluster: &str) -> usize {
    let mut objects = kube.all_json::<K>();
    objects.retain(|object| object.beside(object["spec"]["clusterName"].text()) == cluster);
    objects.iter().for_each(|object| kube.delete::<K>(&object.id()));
    objects.len()
}

pub fn is_provisioned(cluster: &Value) -> bool {
    cluster["status"]["initialization"]["infrastructureProvisioned"] == true
}

impl Core {
    pub fn fill_sets(&mut self, kube: &Kube) {
        self.sets.retain(|_, set| kube.json::<Cluster>(&set.cluster).is_some_and(|it| !it.is_deleting()));
        for (first, set) in &mut self.sets {
            if set.made == 0 || !kube.exists::<Machine>(&Set::machine(first, set.made)) {
                set.made += 1;
                set.create_machine(kube, &Set::machine(first, set.made));
            }
        }
    }

    fn tend_machine(&self, kube: &Kube, machine: &Value) {
        let (id, cluster_name) = (machine.id(), machine["spec"]["clusterName"].text());
        let cluster = kube.json::<Cluster>(&machine.beside(cluster_name)).unwrap_or_default();
        if cluster["spec"]["paused"] == true {
            return;
        }
        if machine.is_deleting() {
            return delete_through::<PveMachine, Machine>(kube, &id);
        }
        let Some(infrastructure) = kube.json::<PveMachine>(&id) else {
            // As a health check has it done. A pool must see to its own.
            if machine.label(SET_NAME_LABEL).is_some() {
                kube.delete::<Machine>(&id);
            }
            return;
        };
        adopt::<PveMachine>(kube, &infrastructure, machine, cluster_name);
        if machine["spec"]["bootstrap"]["dataSecretName"].is_null() && is_provisioned(&cluster) {
            create_bootstrap_data(kube, machine);
            kube.patch::<Machine>(&id, json!({"spec": {"bootstrap": {"dataSecretName": machine.name()}}}));
        }
        let has_node = infrastructure["status"]["initialization"]["provisioned"] == true
            && self.nodes.contains_key(infrastructure["spec"]["providerID"].text());
        if has_node && machine["status"]["nodeRef"].is_null() {
            let since = &machine["metadata"]["creationTimestamp"];
            let available = json!({"type": "Available", "status": "True", "reason": "Available", "message": "", "lastTransitionTime": since});
            kube.patch::<Machine>(
                &id,
                json!({"status": {"nodeRef": {"name": machine.name()}, "conditions": [available]}}),
            );
        }
        if machine.annotation(REMEDIATE_ANNOTATION).is_some()
            && machine.annotation(SKIP_REMEDIATION_ANNOTATION).is_none()
            && machine.label(SET_NAME_LABEL).is_some()
            && kube.exists::<MachineHealthCheck>(&cluster.id())
        {
            kube.delete::<Machine>(&id);
        }
    }
}

impl Set {
    /// The name of a set's Machine, counted from 1.
    pub fn machine(first: &str, number: u32) -> String {
        if number == 1 { first.into() } else { format!("{first}-r{}", number - 1) }
    }

    fn create_machine(&self, kube: &Kube, id: &str) {
        let cluster = self.cluster.rsplit('/').next().unwrap_or_default();
        let role = if self.is_control_plane { "control-plane" } else { "workers" };
        let mut labels = json!({CLUSTER_NAME_LABEL: cluster, SET_NAME_LABEL: role});
        if self.is_control_plane {
            labels[CONTROL_PLANE_LABEL] = "".into();
        }
        let metadata = json!({"labels": labels, "annotations": {CLONED_FROM_ANNOTATION: role}});
        let infrastructure = kube.create::<PveMachine>(id, json!({"metadata": metadata, "spec": self.spec}));
        let machine = json!({
            "metadata": {"labels": labels, "finalizers": [FINALIZER]},
            "spec": {"clusterName": cluster, "version": "v1.34.0", "infrastructureRef": reference(&infrastructure)},
        });
        kube.create::<Machine>(id, machine);
    }
}

pub fn create_bootstrap_data(kube: &Kube, owner: &Value) {
    let data = format!(
        "#cloud-config\nruncmd:\n  - kubeadm join --token {JOIN_TOKEN} && \
         echo success > /run/cluster-api/bootstrap-success.complete\n"
    );
    let secret = json!({"metadata": {"ownerReferences": [owner.as_owner()]}, "data": {"value": ByteString(data.into())}});
    // A test may have brought its own.
    if !kube.exists::<Secret>(&owner.id()) {
        kube.create::<Secret>(&owner.id(), secret);
    }
}

pub fn reference(object: &Value) -> Value {
    json!({"apiGroup": GROUP, "kind": object["kind"], "name": object.name()})
}

pub fn adopt<K: Kind>(kube: &Kube, object: &Value, owner: &Value, cluster: &str) {
    if !object.owners().iter().any(|known| known["uid"] == owner["metadata"]["uid"]) {
        let owners = [object.owners(), &[owner.as_owner()]].concat();
        let change =
            json!({"metadata": {"ownerReferences": owners, "labels": {CLUSTER_NAME_LABEL: cluster}}});
        kube.patch::<K>(&object.id(), change);
    }
}

/// Deletes the infrastructure, and lets its owner of the same name go once it is gone.
pub fn delete_through<Infrastructure: Kind, Owner: Kind>(kube: &Kube, id: &str) {
    kube.delete::<Infrastructure>(id);
    if !kube.exists::<Infrastructure>(id) {
        kube.patch::<Owner>(id, json!({"metadata": {"finalizers": null}}));
    }
}

fn collect_garbage(kube: &Kube) {
    let objects = kube.everything();
    let uids: BTreeSet<_> = objects.iter().map(|(_, object)| object["metadata"]["uid"].text()).collect();
    for (key, object) in &objects {
        let owners = object.owners();
        if !owners.is_empty() && !owners.iter().any(|owner| uids.contains(owner["uid"].text())) {
            kube.remove(key, &Value::Null).expect("it exists");
        }
    }
}
