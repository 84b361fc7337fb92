//! The controller for templates and pools' capacity. It publishes the size of the machines that an object describes,
//! so that the autoscaler can scale from zero. What the spec leaves out is read from the Proxmox template.

mod capacity;

use std::{collections::BTreeSet, time::Duration};

use kube::{
    ResourceExt,
    core::{NamespaceResourceScope, object::HasStatus},
    runtime::reflector::ObjectRef,
};

use super::shared::{
    Context, Next, Result,
    caches::in_cluster,
    credentials, in_time,
    objects::{self, Object, is_deleting},
    wake::{Change, Wake, intent},
};
use crate::{
    api::{
        PveMachinePool, PveMachinePoolStatus, PveMachinePoolTemplate, PveMachineSpec, PveMachineTemplate,
        State, template::CapacityStatus,
    },
    capi::{self, Cluster},
    proxmox::VmConfig,
    vm::{Desired, spec::source::Source},
};

/// How soon to look again for a Proxmox template that could not be read. One that could waits for the resync.
const RETRY: Duration = Duration::from_secs(30);

/// A kind that describes machines, and tells their size in its status.
pub trait Describer:
    Object<Scope = NamespaceResourceScope> + HasStatus<Status: Clone + Default + PartialEq + Send>
{
    fn machine(&self) -> &PveMachineSpec;
    fn edit_capacity(status: &mut Self::Status, edit: impl FnOnce(&mut CapacityStatus));
    fn wake(object: ObjectRef<Self>) -> Wake;
}

pub async fn reconcile<K: Describer>(cached: &K, context: &Context) -> Result<Next> {
    let api = context.api::<K>(cached);
    let Some(mut object) = api.get_opt(&cached.name_any()).await? else { return Ok(None) };
    if is_deleting(&object) || capi::is_paused(&object, context.caches.cluster_of(&object).as_deref()) {
        return Ok(None);
    }
    let desired = match Desired::new(Default::default(), object.machine(), &Default::default()) {
        Ok(desired) => desired,
        Err(state) => {
            context.events.warning(&object, "CapacityUnknown", &state.message()).await;
            return Ok(None);
        }
    };
    let read = in_time(copies(context, &object, &desired.source)).await;
    // What the spec itself says is published even after an error.
    let known = read.as_ref().ok().and_then(|copies| copies.as_deref().ok()).unwrap_or_default();
    let mut is_enough = false;
    objects::update_status(&api, &mut object, |status| {
        K::edit_capacity(status, |status| {
            capacity::write(status, &desired.hardware, known);
            is_enough = capacity::is_enough(status);
        })
    })
    .await?;
    // A ClusterClass's own templates belong to no Cluster, and may hold placeholders that patches fill in.
    match (context.events.on_error(&object, read).await?, context.caches.pve_cluster_of(&object)) {
        (Err(state), Some(_)) => {
            if !is_enough {
                let note = format!("set cpu.cores and memory.size, or mend this: {state}");
                context.events.warning(&object, "CapacityUnknown", &note).await;
            }
            Ok(Some(RETRY))
        }
        _ => Ok(None),
    }
}

/// The object, if what it describes or whom it belongs to has changed.
pub fn woken<K: Describer>(change: &Change<'_, K>) -> Option<Wake> {
    change.of(|object| (intent(object), object.machine())).map(|object| K::wake(ObjectRef::from_obj(object)))
}

/// The objects of a Cluster that has changed: it may have been paused, or not known yet.
pub fn woken_by(context: &Context, cluster: &Cluster) -> Vec<Wake> {
    fn wakes<K: Describer>(cache: &kube::runtime::reflector::Store<K>, cluster: &Cluster) -> Vec<Wake> {
        let objects = in_cluster(cache, cluster.namespace(), &cluster.name_any());
        objects.iter().map(|object| K::wake(ObjectRef::from_obj(&**object))).collect()
    }
    let caches = &context.caches;
    [
        wakes(&caches.pve_machine_templates, cluster),
        wakes(&caches.pve_machine_pool_templates, cluster),
        wakes(&caches.pve_machine_pools, cluster),
    ]
    .concat()
}

/// The credentials of the object's cluster. For one that has none, those that its whole namespace uses.
fn secret_for(context: &Context, object: &impl ResourceExt) -> Option<String> {
    if capi::cluster_name(object).is_some() {
        return context
            .caches
            .pve_cluster_of(object)
            .map(|cluster| credentials::name_in(&cluster).to_owned());
    }
    let neighbours =
        context.caches.pve_clusters.state_filter(|cluster| cluster.namespace() == object.namespace());
    let mut names: BTreeSet<_> = neighbours.iter().map(|cluster| credentials::name_in(cluster)).collect();
    (names.len() <= 1).then(|| names.pop_first().unwrap_or_default().to_owned())
}

/// The configs of the Proxmox template's copies. An image has one, which is empty.
async fn copies(
    context: &Context,
    object: &impl Object,
    source: &Source,
) -> Result<Result<Vec<VmConfig>, State>> {
    let Source::Template(selector, _) = source else { return Ok(Ok(vec![VmConfig::default()])) };
    let Some(secret) = secret_for(context, object) else {
        return Ok(Err(State::invalid("no one PveCluster says which Proxmox has the template")));
    };
    let datacenter = credentials::datacenter(context, object, &secret).await?;
    let read = async {
        let datacenter = datacenter?;
        let inventory = &datacenter.inventory().await?.inventory;
        let candidates = datacenter.configs(&selector.candidates(inventory)).await?;
        Ok(selector.copies(&candidates, inventory)?.into_iter().map(|vm| vm.config.clone()).collect())
    };
    Ok(read.await)
}

impl Describer for PveMachineTemplate {
    fn machine(&self) -> &PveMachineSpec {
        &self.spec.template.spec
    }

    fn edit_capacity(status: &mut CapacityStatus, edit: impl FnOnce(&mut CapacityStatus)) {
        edit(status);
    }

    fn wake(object: ObjectRef<Self>) -> Wake {
        Wake::MachineTemplate(object)
    }
}

impl Describer for PveMachinePoolTemplate {
    fn machine(&self) -> &PveMachineSpec {
        &self.spec.template.spec.template
    }

    fn edit_capacity(status: &mut CapacityStatus, edit: impl FnOnce(&mut CapacityStatus)) {
        edit(status);
    }

    fn wake(object: ObjectRef<Self>) -> Wake {
        Wake::PoolTemplate(object)
    }
}

/// A pool's capacity is published here, since the pool's own pass never waits for Proxmox.
impl Describer for PveMachinePool {
    fn machine(&self) -> &PveMachineSpec {
        &self.spec.template
    }

    fn edit_capacity(status: &mut PveMachinePoolStatus, edit: impl FnOnce(&mut CapacityStatus)) {
        let mut part =
            CapacityStatus { capacity: status.capacity.clone(), node_info: status.node_info.clone() };
        edit(&mut part);
        CapacityStatus { capacity: status.capacity, node_info: status.node_info } = part;
    }

    fn wake(object: ObjectRef<Self>) -> Wake {
        Wake::PoolCapacity(object)
    }
}
