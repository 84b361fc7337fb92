//! The objects around a pool, from the caches or read live.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use kube::{
    ResourceExt,
    api::ListParams,
    core::{NamespaceResourceScope, Selector, SelectorExt},
    runtime::reflector::Store,
};

use crate::{
    api::{
        PveMachine, PveMachinePool,
        conditions::find,
        pool::{MAX_MEMBERS, POOL_LABEL},
    },
    capi::{self, Cluster, Machine, MachinePool},
    controllers::shared::{
        Context, Result,
        caches::beside,
        objects::{Object, is_deleting},
    },
    pool::{Blueprint, Goal, Member},
    vm::Desired,
};

#[derive(Clone, Copy)]
pub enum Freshness {
    Cached,
    Live,
}

pub struct View {
    /// The MachinePool, unless either of the two is being deleted, or it has turned to another PveMachinePool.
    pub owner: Option<Arc<MachinePool>>,
    pub goal: Goal,
    /// What members are made from, or why none can be made. `None` without an owner.
    pub blueprint: Result<Option<Blueprint>, String>,
    /// By name, which a PveMachine shares with its Machine.
    pub pve_machines: BTreeMap<String, Arc<PveMachine>>,
    pub machines: BTreeMap<String, Arc<Machine>>,
}

impl View {
    /// `None` while the pool is paused.
    pub async fn of(context: &Context, pool: &PveMachinePool, freshness: Freshness) -> Result<Option<Self>> {
        let (reader, caches) = (Reader { context, pool, freshness }, &context.caches);
        let cluster = reader.get(&caches.clusters, capi::cluster_name(pool)).await?;
        let owner = reader.get(&caches.machine_pools, capi::owner_name::<MachinePool>(pool)).await?;
        if capi::is_paused(pool, cluster.as_deref())
            || owner.as_deref().is_some_and(|owner| capi::is_paused(owner, None))
        {
            return Ok(None);
        }
        let owner = owner.filter(|owner| {
            let wanted = owner.spec.template.spec.infrastructure_ref.name_of::<PveMachinePool>();
            wanted == Some(&pool.name_any()) && !is_deleting(&**owner) && !is_deleting(pool)
        });
        let mut view = Self {
            goal: Goal::new(
                owner.as_ref().map_or(0, |owner| owner.spec.replicas.unwrap_or(1)),
                pool.spec.strategy.as_ref(),
            ),
            blueprint: owner.as_deref().map(|owner| blueprint(pool, owner, cluster.as_deref())).transpose(),
            owner,
            pve_machines: BTreeMap::new(),
            machines: BTreeMap::new(),
        };
        // Cluster API's labels also find the members of a PveMachinePool that this one has succeeded.
        let (of_machines, of_members) = match &view.owner {
            Some(owner) => (pool_labels(owner).to_vec(), pool_labels(owner).to_vec()),
            None if is_deleting(pool) => {
                let cluster =
                    capi::cluster_name(pool).map(|name| (capi::CLUSTER_NAME_LABEL, name.to_owned()));
                (cluster.into_iter().collect(), vec![(POOL_LABEL, capi::label_value(&pool.name_any()))])
            }
            None => return Ok(Some(view)),
        };
        // Machines are listed first, since each is made after its PveMachine and counts as a stray without it.
        view.machines = reader.list(&caches.machines, of_machines).await?;
        view.pve_machines = reader.list(&caches.pve_machines, of_members).await?;
        Ok(Some(view))
    }

    pub fn blueprint(&self) -> Option<&Blueprint> {
        self.blueprint.as_ref().ok()?.as_ref()
    }

    pub fn members(&self, now: Timestamp) -> Vec<Member> {
        let member = |(name, object): (&String, &Arc<PveMachine>)| {
            Member::of(object, self.machines.get(name).map(Arc::as_ref), self.blueprint(), now)
        };
        self.pve_machines.iter().map(member).collect()
    }

    pub fn provider_ids(&self) -> Vec<String> {
        self.pve_machines.values().filter_map(|object| object.spec.provider_id.clone()).collect()
    }

    /// The pool's Machines whose PveMachine is gone or going. Cluster API would keep them for ever.
    pub fn strays(&self) -> impl Iterator<Item = &Machine> {
        self.machines.values().map(Arc::as_ref).filter(|machine| {
            let name =
                machine.spec.infrastructure_ref.name_of::<PveMachine>().filter(|_| !is_deleting(*machine));
            name.is_some_and(|name| match self.pve_machines.get(name) {
                Some(object) => is_deleting(&**object),
                None => self.owner.is_some(),
            })
        })
    }
}

/// The labels by which Cluster API finds a MachinePool's machines.
pub fn pool_labels(owner: &MachinePool) -> [(&'static str, String); 2] {
    [
        (capi::CLUSTER_NAME_LABEL, owner.spec.cluster_name.clone()),
        (capi::POOL_NAME_LABEL, capi::label_value(&owner.name_any())),
    ]
}

fn blueprint(
    pool: &PveMachinePool,
    owner: &MachinePool,
    cluster: Option<&Cluster>,
) -> Result<Blueprint, String> {
    if owner.spec.replicas.is_some_and(|replicas| replicas > MAX_MEMBERS) {
        return Err(format!("the MachinePool's replicas must not be above {MAX_MEMBERS}"));
    }
    let spec = pool.spec.template.clone();
    let desired = Desired::new(Default::default(), &spec, &Default::default())
        .map_err(|state| format!("in spec.template, {}", state.detail))?;
    let turn = cluster.and_then(|cluster| find(cluster.conditions(), "ControlPlaneInitialized"));
    let patience = desired.create_timeout.saturating_add(desired.bootstrap_timeout);
    Ok(Blueprint {
        spec,
        version: owner.spec.template.spec.version.clone().filter(|version| !version.is_empty()),
        patience: turn
            .filter(|turn| turn.status == "True")
            .map(|turn| (patience, turn.last_transition_time.0)),
    })
}

struct Reader<'a> {
    context: &'a Context,
    pool: &'a PveMachinePool,
    freshness: Freshness,
}

impl Reader<'_> {
    async fn get<K>(&self, cache: &Store<K>, name: Option<&str>) -> Result<Option<Arc<K>>>
    where
        K: Object<Scope = NamespaceResourceScope>,
    {
        Ok(match (name, self.freshness) {
            (None, _) => None,
            (Some(name), Freshness::Cached) => beside(cache, self.pool, name),
            (Some(name), Freshness::Live) => self.context.api(self.pool).get_opt(name).await?.map(Arc::new),
        })
    }

    async fn list<K>(&self, cache: &Store<K>, labels: Vec<(&str, String)>) -> Result<BTreeMap<String, Arc<K>>>
    where
        K: Object<Scope = NamespaceResourceScope>,
    {
        let selector: Selector = labels.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        let objects = match self.freshness {
            Freshness::Cached => cache.state_filter(|object| {
                object.meta().namespace == self.pool.metadata.namespace && selector.matches(object.labels())
            }),
            Freshness::Live => {
                let params = ListParams::default().labels_from(&selector);
                self.context.api::<K>(self.pool).list(&params).await?.into_iter().map(Arc::new).collect()
            }
        };
        Ok(objects.into_iter().map(|object| (object.name_any(), object)).collect())
    }
}
