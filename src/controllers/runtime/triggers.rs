//! Which change wakes which object. Our own writes of record and status wake nothing.

use kube::{ResourceExt, runtime::reflector::ObjectRef};

pub use crate::controllers::shared::wake::{Change, Wake};
use crate::{
    api::{HOLDER_ANNOTATION, PveCluster, PveMachine, PveMachinePool, PveMachineTemplate, conditions::find},
    capi::{self, Cluster, IpAddressClaim, Machine, MachinePool},
    controllers::{
        pool,
        shared::{
            Context,
            caches::in_cluster,
            load_balancer::is_backend,
            objects::{annotation, is_deleting, key},
            wake::{intent, reference},
        },
        template,
    },
    load_balancer::machine::is_load_balancer,
    vm::stranded::Stranded,
};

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
    let concerns_load_balancer = || is_load_balancer(machine) || is_backend(context, machine);
    let matters = (is_deleting(&*cluster) && change.new.is_none())
        || (cluster.spec.load_balancer.is_some() && concerns_load_balancer());
    matters.then(|| Wake::Cluster(ObjectRef::from_obj(&cluster)))
}

pub fn pve_cluster(context: &Context, change: Change<'_, PveCluster>) -> Vec<Wake> {
    let edited = change.of(|cluster| (intent(cluster), &cluster.spec));
    let machines = edited.and_then(|it| Some(machines_of(context, it, capi::cluster_name(it)?)));
    // A machine's pass hands its stranded VM over, and the cluster's pass lists it.
    let own = edited.or_else(|| change.of(Stranded::keys_of));
    own.map(|it| Wake::Cluster(ObjectRef::from_obj(it)))
        .into_iter()
        .chain(machines.unwrap_or_default())
        .collect()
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
        (
            intent(machine),
            &machine.spec,
            machine.has_node(),
            machine.is_healthy(),
            machine.boot_id(),
            bootstrap,
        )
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

/// A template wakes the machines that were cloned from it, since they follow its edits.
pub fn pve_machine_template(context: &Context, change: Change<'_, PveMachineTemplate>) -> Vec<Wake> {
    let clones = change.of(|template| &template.spec.template.spec.settings).map(|template| {
        context.caches.pve_machines.state_filter(|machine| {
            machine.metadata.namespace == template.metadata.namespace
                && annotation(machine, capi::CLONED_FROM_ANNOTATION) == template.metadata.name.as_deref()
        })
    });
    let machines = clones.into_iter().flatten().map(|machine| Wake::Machine(ObjectRef::from_obj(&machine)));
    machines.chain(template::woken(&change)).collect()
}

/// A claim wakes its owner or its holder when it is answered, loses that owner, or is deleted.
pub fn claim(change: Change<'_, IpAddressClaim>) -> Vec<Wake> {
    let changed = change.of(|claim| (claim.owner_references(), is_deleting(claim), &claim.status));
    let Some(claim) = changed else { return Vec::new() };
    let holder = |kind| annotation(claim, HOLDER_ANNOTATION)?.strip_prefix(kind);
    let machine = capi::owner_name::<PveMachine>(claim).or(holder("PveMachine/"));
    let cluster = capi::owner_name::<PveCluster>(claim).or(holder("PveCluster/"));
    // A machine's claim is named after it, so it finds its machine even after a restore has dropped the owner.
    let name = claim.name_any();
    let wake = match (machine, cluster) {
        (None, Some(cluster)) => Some(Wake::Cluster(reference(claim, cluster))),
        _ => machine
            .or_else(|| Some(name.rsplit_once("-net")?.0))
            .map(|name| Wake::Machine(reference(claim, name))),
    };
    wake.into_iter().collect()
}

fn machines_of(context: &Context, beside: &impl ResourceExt, cluster: &str) -> Vec<Wake> {
    let machines = in_cluster(&context.caches.pve_machines, beside.namespace(), cluster);
    machines.iter().map(|machine| Wake::Machine(ObjectRef::from_obj(machine))).collect()
}
