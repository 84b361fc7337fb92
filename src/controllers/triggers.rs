//! Which change wakes which object. Our own writes of record and status wake nothing.

use kube::{Resource, ResourceExt, runtime::reflector::ObjectRef};

use super::{Context, balancer::spec, context::in_cluster, key, objects::is_deleting, pool, template};
use crate::{
    api::{
        CREDENTIALS_ANNOTATION, PveCluster, PveMachine, PveMachinePool, PveMachinePoolTemplate,
        PveMachineTemplate, RECORD_ANNOTATION, conditions::find,
    },
    capi::{self, Cluster, Machine, MachinePool},
};

/// An object before and after. `None`: it did not exist.
pub struct Change<'a, K> {
    pub old: Option<&'a K>,
    pub new: Option<&'a K>,
}

impl<'a, K: ResourceExt> Change<'a, K> {
    /// The object, if it came, went, or differs in what `view` shows of it.
    pub(super) fn of<T: PartialEq>(&self, view: impl Fn(&'a K) -> T) -> Option<&'a K> {
        let view = |object: &'a K| (object.uid(), view(object));
        self.new.or(self.old).filter(|_| self.old.map(view) != self.new.map(view))
    }
}

/// An object that needs a pass.
#[derive(Clone, Debug, PartialEq)]
pub enum Wake {
    Cluster(ObjectRef<PveCluster>),
    Machine(ObjectRef<PveMachine>),
    Pool(ObjectRef<PveMachinePool>),
    // These three want their capacity published.
    PoolCapacity(ObjectRef<PveMachinePool>),
    MachineTemplate(ObjectRef<PveMachineTemplate>),
    PoolTemplate(ObjectRef<PveMachinePoolTemplate>),
}

impl Wake {
    /// The machine `namespace/name`.
    pub fn machine(key: &str) -> Self {
        let (namespace, name) = key.split_once('/').unwrap_or_default();
        Self::Machine(ObjectRef::new(name).within(namespace))
    }
}

pub fn pve_machine(context: &Context, change: Change<'_, PveMachine>) -> Vec<Wake> {
    let own = match change.of(|machine| (intent(machine), &machine.spec.settings)) {
        Some(machine) if change.new.is_none() => {
            context.forget_machine(&key(machine));
            None
        }
        changed => changed.map(|machine| Wake::Machine(ObjectRef::from_obj(machine))),
    };
    own.into_iter()
        .chain(cluster_of_machine(context, &change))
        .chain(pool::wakes::by_pve_machine(&change))
        .collect()
}

/// A PveCluster follows its load balancer and that one's backends, and waits for its last machine to go.
fn cluster_of_machine(context: &Context, change: &Change<'_, PveMachine>) -> Option<Wake> {
    let machine = change.of(|machine| (is_deleting(machine), &machine.status))?;
    let cluster = context.caches.pve_cluster_of(machine)?;
    let concerns_balancer = || spec::is_balancer(machine) || spec::is_backend(context, machine);
    let matters = (is_deleting(&*cluster) && change.new.is_none())
        || (cluster.spec.load_balancer.is_some() && concerns_balancer());
    matters.then(|| Wake::Cluster(ObjectRef::from_obj(&cluster)))
}

pub fn pve_cluster(context: &Context, change: Change<'_, PveCluster>) -> Vec<Wake> {
    let Some(cluster) = change.of(|cluster| (intent(cluster), &cluster.spec)) else { return Vec::new() };
    let machines =
        capi::cluster_name(cluster).map(|name| machines_of(context, cluster, name)).unwrap_or_default();
    [Wake::Cluster(ObjectRef::from_obj(cluster))].into_iter().chain(machines).collect()
}

pub fn cluster(context: &Context, change: Change<'_, Cluster>) -> Vec<Wake> {
    let Some(cluster) = change.of(|cluster| (&cluster.spec, cluster.initialization())) else {
        return Vec::new();
    };
    let ours = cluster
        .spec
        .infrastructure_ref
        .name_of::<PveCluster>()
        .map(|name| Wake::Cluster(reference(cluster, name)));
    let (pools, templates) =
        (pool::wakes::by_cluster(context, cluster), template::woken_by(context, cluster));
    ours.into_iter()
        .chain(machines_of(context, cluster, &cluster.name_any()))
        .chain(pools)
        .chain(templates)
        .collect()
}

pub fn machine(context: &Context, change: Change<'_, Machine>) -> Vec<Wake> {
    let changed = change.of(|machine| {
        let bootstrap = find(machine.conditions(), "BootstrapConfigReady");
        (intent(machine), &machine.spec, machine.has_node(), bootstrap)
    });
    let ours = changed.and_then(|machine| {
        Some(reference(machine, machine.spec.infrastructure_ref.name_of::<PveMachine>()?))
    });
    ours.map(Wake::Machine).into_iter().chain(pool::wakes::by_machine(context, &change)).collect()
}

pub fn machine_pool(context: &Context, change: Change<'_, MachinePool>) -> Vec<Wake> {
    let changed = change.of(|pool| &pool.spec.template);
    let machines =
        changed.map(|pool| machines_of(context, pool, &pool.spec.cluster_name)).unwrap_or_default();
    [machines, pool::wakes::by_machine_pool(&change)].concat()
}

pub fn pve_machine_pool(change: Change<'_, PveMachinePool>) -> Vec<Wake> {
    let pool = change.of(|pool| (intent(pool), &pool.spec)).map(|pool| Wake::Pool(ObjectRef::from_obj(pool)));
    pool.into_iter().chain(template::woken(&change)).collect()
}

/// The parts of an object's metadata by which others tell us what they want.
pub(super) fn intent<K: Resource>(object: &K) -> impl PartialEq + '_ {
    let meta = object.meta();
    let is_theirs =
        |(key, _): &(&String, &String)| ![RECORD_ANNOTATION, CREDENTIALS_ANNOTATION].contains(&key.as_str());
    let annotations: Vec<_> = meta.annotations.iter().flatten().filter(is_theirs).collect();
    (&meta.labels, annotations, &meta.owner_references, &meta.deletion_timestamp)
}

fn machines_of(context: &Context, beside: &impl ResourceExt, cluster: &str) -> Vec<Wake> {
    let machines = in_cluster(&context.caches.pve_machines, beside.namespace(), cluster);
    machines.iter().map(|machine| Wake::Machine(ObjectRef::from_obj(machine))).collect()
}

pub(super) fn reference<K: Resource<DynamicType = ()>>(
    beside: &impl ResourceExt,
    name: &str,
) -> ObjectRef<K> {
    ObjectRef::new(name).within(&beside.namespace().unwrap_or_default())
}
