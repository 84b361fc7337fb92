//! One run of the manager: the real controllers and triggers, with a queue that keeps to a fixed order.
//!
//! There is no resync. An object gets a pass only when something asks for one, so a forgotten wake-up
//! leaves it stuck.

use std::{
    collections::BTreeMap,
    future::{pending, ready},
    panic::AssertUnwindSafe,
    sync::Arc,
    time::Duration,
};

use capve::{
    controllers::{
        Context, Next, Options, Result, Writers, cluster, machine, pool, template,
        triggers::{self, Change, Wake},
    },
    datacenter::Environment,
    proxmox::{Client, Limits},
};
use futures::FutureExt;
use kube::runtime::{
    reflector::{ObjectRef, store::Writer},
    watcher::Event,
};
use rand::Rng;
use tokio::{
    sync::{Notify, mpsc},
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use super::{
    Rig, secs,
    store::{Kind, decode},
    wire::Wire,
};

const AFTER_RACE: Duration = Duration::from_millis(250);
const AFTER_ERROR: Duration = secs(5);

type Queue = mpsc::UnboundedSender<Wake>;

/// Dropping it is a crash.
pub struct Manager {
    wire: Wire,
    queue: Queue,
    context: Arc<Context>,
    tasks: JoinSet<()>,
}

impl Manager {
    pub fn start(rig: &Rig) -> Self {
        let (wire, writers) = (Wire::new(rig.clone()), Writers::default());
        let (queue, wakes) = mpsc::unbounded_channel();
        let environment = environment(rig.clone(), wire.clone(), queue.clone());
        let network = rig.clone();
        let context = Context::new(wire.kubernetes(), writers.caches(), Options::default(), environment)
            .with_port_probe(Box::new(move |address| ready(network.is_listening(address)).boxed()));
        let context = Arc::new(context);
        let mut manager = Self { wire, queue, context: context.clone(), tasks: JoinSet::new() };

        let Writers {
            clusters,
            machines,
            machine_pools,
            pve_clusters,
            pve_machines,
            pve_machine_pools,
            pve_machine_templates,
            claims,
            ..
        } = writers;
        manager.watch(rig, clusters, triggers::cluster);
        manager.watch(rig, machines, triggers::machine);
        manager.watch(rig, machine_pools, triggers::machine_pool);
        manager.watch(rig, pve_clusters, triggers::pve_cluster);
        manager.watch(rig, pve_machines, triggers::pve_machine);
        manager.watch(rig, pve_machine_pools, |_, change| triggers::pve_machine_pool(change));
        manager.watch(rig, pve_machine_templates, triggers::pve_machine_template);
        manager.watch(rig, claims, |_, change| triggers::claim(change));
        manager.tasks.spawn(dispatch(rig.clone(), context, wakes));
        manager
    }

    /// Gives every object a pass.
    pub fn resync(&self) {
        let caches = &self.context.caches;
        let clusters =
            caches.pve_clusters.state().into_iter().map(|it| Wake::Cluster(ObjectRef::from_obj(&it)));
        let machines =
            caches.pve_machines.state().into_iter().map(|it| Wake::Machine(ObjectRef::from_obj(&it)));
        let pools =
            caches.pve_machine_pools.state().into_iter().map(|it| Wake::Pool(ObjectRef::from_obj(&it)));
        push(&self.queue, clusters.chain(machines).chain(pools).collect());
    }

    /// Fills a cache now, and keeps it as current as the rig's staleness allows.
    fn watch<K: Kind>(
        &mut self,
        rig: &Rig,
        mut cache: Writer<K>,
        trigger: fn(&Context, Change<'_, K>) -> Vec<Wake>,
    ) {
        let (context, queue, store) = (self.context.clone(), self.queue.clone(), cache.as_reader());
        let mut apply = move |object: K, is_gone: bool| {
            let reference = ObjectRef::from_obj(&object);
            let old = store.get(&reference);
            cache.apply_watcher_event(&if is_gone { Event::Delete(object) } else { Event::Apply(object) });
            push(
                &queue,
                trigger(&context, Change { old: old.as_deref(), new: store.get(&reference).as_deref() }),
            );
        };
        rig.kube.all().into_iter().for_each(|object| apply(object, false));

        let (rig, mut revisions) = (rig.clone(), rig.kube.watch());
        self.tasks.spawn(async move {
            while let Some(first) = revisions.recv().await {
                if !first.key.is::<K>() {
                    continue;
                }
                let (lag, stale_until) = {
                    let staleness = rig.staleness.lock();
                    (staleness.lag, staleness.until)
                };
                let mut batch = vec![first];
                if stale_until > Instant::now() {
                    // A watch that was broken lists again, and learns only how each object has ended up.
                    sleep_until(stale_until).await;
                    batch.extend(
                        std::iter::from_fn(|| revisions.try_recv().ok()).filter(|it| it.key.is::<K>()),
                    );
                    let latest: BTreeMap<_, _> = batch.into_iter().map(|it| (it.key.clone(), it)).collect();
                    batch = latest.into_values().collect();
                }
                for revision in batch {
                    sleep_until(revision.at + lag).await;
                    apply(decode(&revision.object), revision.is_gone);
                }
            }
        });
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        self.wire.cut();
    }
}

fn environment(rig: Rig, wire: Wire, queue: Queue) -> Environment {
    let clock = rig.clock;
    Environment {
        clock: Box::new(move || clock.now()),
        entropy: Box::new(move || rig.entropy.lock().next_u64()),
        connect: Box::new(move |credentials| Ok(Client::new(credentials, Arc::new(wire.clone())))),
        wake: Box::new(move |key| push(&queue, vec![Wake::machine(key)])),
        calls_per_host: Limits::DEFAULT_CALLS_PER_HOST,
        creates_per_host: 4,
    }
}

/// A cache lists its objects in an order that differs from run to run.
fn push(queue: &Queue, mut wakes: Vec<Wake>) {
    wakes.sort_by_cached_key(subject);
    for wake in wakes {
        // It is closed if the manager has crashed.
        let _ = queue.send(wake);
    }
}

fn subject(wake: &Wake) -> String {
    match wake {
        Wake::Cluster(object) => object.to_string(),
        Wake::Machine(object) => object.to_string(),
        Wake::Pool(object) => object.to_string(),
        Wake::PoolCapacity(object) => format!("the capacity of {object}"),
        Wake::MachineTemplate(object) => object.to_string(),
        Wake::PoolTemplate(object) => object.to_string(),
    }
}

async fn reconcile(wake: &Wake, context: &Context) -> Option<Result<Next>> {
    let caches = &context.caches;
    Some(match wake {
        Wake::Cluster(object) => cluster::reconcile(&*caches.pve_clusters.get(object)?, context).await,
        Wake::Machine(object) => machine::reconcile(&*caches.pve_machines.get(object)?, context).await,
        Wake::Pool(object) => pool::reconcile(&*caches.pve_machine_pools.get(object)?, context).await,
        Wake::PoolCapacity(object) => {
            template::reconcile(&*caches.pve_machine_pools.get(object)?, context).await
        }
        Wake::MachineTemplate(object) => {
            template::reconcile(&*caches.pve_machine_templates.get(object)?, context).await
        }
        Wake::PoolTemplate(_) => unreachable!("the rig watches no templates of pools"),
    })
}

/// Gives each object a worker, so that its passes follow one another and overlap with those of others.
async fn dispatch(rig: Rig, context: Arc<Context>, mut wakes: mpsc::UnboundedReceiver<Wake>) {
    let (mut bells, mut workers) = (BTreeMap::new(), JoinSet::new());
    while let Some(wake) = wakes.recv().await {
        let bell = bells.entry(subject(&wake)).or_insert_with(|| {
            let bell = Arc::new(Notify::new());
            workers.spawn(work(rig.clone(), context.clone(), wake, bell.clone()));
            bell
        });
        bell.notify_one();
    }
}

async fn work(rig: Rig, context: Arc<Context>, wake: Wake, bell: Arc<Notify>) {
    let mut next = None;
    loop {
        let due = async {
            match next {
                Some(wait) => sleep(wait).await,
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            () = bell.notified() => {}
            () = due => {}
        }
        let _under_way = rig.activity.clone();
        next = match AssertUnwindSafe(reconcile(&wake, &context)).catch_unwind().await {
            Ok(None) => None,
            Ok(Some(Ok(next))) => next,
            Ok(Some(Err(error))) => Some(if error.is_race() { AFTER_RACE } else { AFTER_ERROR }),
            Err(_) => {
                return rig.referee.lock().object(format!("no panic: a pass over {} did", subject(&wake)));
            }
        };
    }
}
