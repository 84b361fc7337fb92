//! MachinePools: Cluster API's part in them, and what must hold of their members.

use std::sync::Arc;

use capve::{
    api::{PveMachine, PveMachinePool},
    capi::{CLUSTER_NAME_LABEL, Cluster, Machine, MachinePool, POOL_NAME_LABEL},
};
use serde_json::{Value, json};

use super::{
    Rig,
    capi::{FINALIZER, adopt, create_bootstrap_data, delete_through, is_provisioned, reference},
    json::Meta,
    store::{Kube, qualified},
};

impl Rig {
    /// A MachinePool and its PveMachinePool, whose template is `machine`.
    pub fn add_pool(&self, cluster: &str, name: &str, replicas: u32, machine: Value) {
        let infrastructure = self.kube.create::<PveMachinePool>(name, json!({"spec": {"template": machine}}));
        let cluster = cluster.rsplit('/').next();
        let spec = json!({"clusterName": cluster, "version": "v1.34.0", "infrastructureRef": reference(&infrastructure)});
        let pool = json!({
            "metadata": {"labels": {CLUSTER_NAME_LABEL: cluster}, "finalizers": [FINALIZER]},
            "spec": {"clusterName": cluster, "replicas": replicas, "template": {"spec": spec}},
        });
        self.kube.create::<MachinePool>(name, pool);
    }

    /// The names of the pool's PveMachines.
    pub fn members(&self, pool: &str) -> Vec<String> {
        members(&self.kube, &qualified(pool)).iter().map(|member| member.name().into()).collect()
    }
}

pub fn members(kube: &Kube, pool: &str) -> Vec<Arc<Value>> {
    let mut machines = kube.all_json::<PveMachine>();
    machines
        .retain(|machine| machine.label(POOL_NAME_LABEL).is_some_and(|name| machine.beside(name) == pool));
    machines
}

pub fn tend(kube: &Kube, pool: &Value) {
    let (id, cluster_name) = (pool.id(), pool["spec"]["clusterName"].text());
    if pool.is_deleting() {
        return delete_through::<PveMachinePool, MachinePool>(kube, &id);
    }
    let Some(infrastructure) = kube.json::<PveMachinePool>(&id) else { return };
    adopt::<PveMachinePool>(kube, &infrastructure, pool, cluster_name);
    let has_data = !pool["spec"]["template"]["spec"]["bootstrap"].is_null();
    if !has_data && kube.json::<Cluster>(&pool.beside(cluster_name)).is_some_and(|it| is_provisioned(&it)) {
        create_bootstrap_data(kube, pool);
        let spec = json!({"bootstrap": {"dataSecretName": pool.name()}});
        kube.patch::<MachinePool>(&id, json!({"spec": {"template": {"spec": spec}}}));
    }
    for member in members(kube, &id) {
        if !member.is_deleting() && !kube.exists::<Machine>(&member.id()) {
            let labels = json!({CLUSTER_NAME_LABEL: cluster_name, POOL_NAME_LABEL: pool.name()});
            let machine = json!({
                "metadata": {"labels": labels, "ownerReferences": [pool.as_owner()], "finalizers": [FINALIZER]},
                "spec": {
                    "clusterName": cluster_name,
                    "bootstrap": {"dataSecretName": ""},
                    "infrastructureRef": reference(&member),
                },
            });
            kube.create::<Machine>(&member.id(), machine);
        }
    }
}

/// Whether the pool has the members that it should, and lists them.
pub fn is_complete(kube: &Kube, pool: &Value) -> bool {
    let (members, infrastructure) = (members(kube, &pool.id()), kube.json::<PveMachinePool>(&pool.id()));
    let spec = infrastructure.as_ref().map_or(&Value::Null, |it| &it["spec"]);
    let is_current = |member: &Arc<Value>| {
        spec["providerIDList"].items().contains(&member["spec"]["providerID"])
            && member["spec"]["memory"] == spec["template"]["memory"]
    };
    pool["spec"]["replicas"] == members.len()
        && spec["providerIDList"].items().len() == members.len()
        && members.iter().all(is_current)
}
