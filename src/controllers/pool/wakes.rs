//! Which changes to other kinds wake a pool.

use kube::{ResourceExt, runtime::reflector::ObjectRef};

use crate::{
    api::{PveMachine, PveMachinePool, conditions::find},
    capi::{self, Cluster, Machine, MachinePool},
    controllers::shared::{
        Context,
        caches::{beside, in_cluster},
        wake::{Change, Wake, intent, reference},
    },
};

pub fn by_pve_machine(change: &Change<'_, PveMachine>) -> Option<Wake> {
    let member = change.of(|member| {
        let status = member.status.as_ref().map(|status| (&status.initialization, &status.conditions));
        (intent(member), &member.spec, status)
    })?;
    Some(Wake::Pool(reference(member, capi::owner_name::<PveMachinePool>(member)?)))
}

pub fn by_machine(context: &Context, change: &Change<'_, Machine>) -> Option<Wake> {
    let machine = change.of(|machine| {
        let status = |kind| find(machine.conditions(), kind).map(|condition| &condition.status);
        (intent(machine), ["Available", "HealthCheckSucceeded", "OwnerRemediated"].map(status))
    })?;
    pool_of(&*beside(&context.caches.machine_pools, machine, capi::owner_name::<MachinePool>(machine)?)?)
}

/// Wakes the PveMachinePool that the MachinePool referred to before, as well as the one that it refers to now.
pub fn by_machine_pool(change: &Change<'_, MachinePool>) -> Vec<Wake> {
    let changed = change.of(|owner| (intent(owner), &owner.spec));
    changed.into_iter().flat_map(|owner| change.old.into_iter().chain([owner])).filter_map(pool_of).collect()
}

pub fn by_cluster(context: &Context, cluster: &Cluster) -> Vec<Wake> {
    let pools = in_cluster(&context.caches.pve_machine_pools, cluster.namespace(), &cluster.name_any());
    pools.iter().map(|pool| Wake::Pool(ObjectRef::from_obj(pool))).collect()
}

fn pool_of(owner: &MachinePool) -> Option<Wake> {
    Some(Wake::Pool(reference(
        owner,
        owner.spec.template.spec.infrastructure_ref.name_of::<PveMachinePool>()?,
    )))
}
