//! Running the controllers: watches feed caches and queues, and each queue feeds a `reconcile`.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, channel::mpsc, future::BoxFuture, stream};
use kube::{
    Client, ResourceExt,
    runtime::{
        Controller,
        controller::Action,
        reflector::{ObjectRef, Store},
    },
};
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span, debug, error_span, field::Empty, info, warn};

use super::{
    Context, Error, Next, Options, Result, Writers, census, cluster, machine,
    objects::Object,
    pool, template,
    triggers::{self, Wake},
    watch::watch,
};
use crate::{
    api::{PveCluster, PveMachine, PveMachinePool, PveMachinePoolTemplate, PveMachineTemplate},
    capi,
    metrics::METRICS,
    vm::{Environment, Waker},
};

/// Every call has its own time-out; this is for Kubernetes' client, which has none.
const PASS_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// Every object gets a pass this often, in case something was missed.
const RESYNC: Duration = Duration::from_secs(10 * 60);
const AFTER_RACE: Duration = Duration::from_millis(250);
const AFTER_ERROR: Duration = Duration::from_secs(5);

#[derive(Clone)]
struct Queues {
    clusters: mpsc::UnboundedSender<ObjectRef<PveCluster>>,
    machines: mpsc::UnboundedSender<ObjectRef<PveMachine>>,
    pools: mpsc::UnboundedSender<ObjectRef<PveMachinePool>>,
    pool_capacities: mpsc::UnboundedSender<ObjectRef<PveMachinePool>>,
    machine_templates: mpsc::UnboundedSender<ObjectRef<PveMachineTemplate>>,
    pool_templates: mpsc::UnboundedSender<ObjectRef<PveMachinePoolTemplate>>,
}

impl Queues {
    fn push(&self, wakes: impl IntoIterator<Item = Wake>) {
        for wake in wakes {
            // A closed queue means that we are shutting down.
            let _ = match wake {
                Wake::Cluster(object) => self.clusters.unbounded_send(object).is_ok(),
                Wake::Machine(object) => self.machines.unbounded_send(object).is_ok(),
                Wake::Pool(object) => self.pools.unbounded_send(object).is_ok(),
                Wake::PoolCapacity(object) => self.pool_capacities.unbounded_send(object).is_ok(),
                Wake::MachineTemplate(object) => self.machine_templates.unbounded_send(object).is_ok(),
                Wake::PoolTemplate(object) => self.pool_templates.unbounded_send(object).is_ok(),
            };
        }
    }
}

/// Runs until `shutdown` is cancelled and the passes under way have ended. `environment` is given the
/// function that wakes a machine, and `synced` is called once the caches are full.
pub async fn run(
    kube: Client,
    options: Options,
    concurrency: usize,
    environment: impl FnOnce(Waker) -> Environment,
    synced: impl FnOnce(),
    shutdown: CancellationToken,
) {
    let (clusters, cluster_queue) = mpsc::unbounded();
    let (machines, machine_queue) = mpsc::unbounded();
    let (pools, pool_queue) = mpsc::unbounded();
    let (pool_capacities, pool_capacity_queue) = mpsc::unbounded();
    let (machine_templates, machine_template_queue) = mpsc::unbounded();
    let (pool_templates, pool_template_queue) = mpsc::unbounded();
    let queues = Queues { clusters, machines, pools, pool_capacities, machine_templates, pool_templates };
    let writers = Writers::default();
    let waker = queues.clone();
    let environment = environment(Box::new(move |key| waker.push([Wake::machine(key)])));
    let context = &Arc::new(Context::new(kube, writers.caches(), options, environment));

    let Writers {
        clusters,
        machines,
        machine_pools,
        pve_clusters,
        pve_machines,
        pve_machine_pools,
        pve_machine_templates,
        pve_machine_pool_templates,
    } = writers;
    let watches = async {
        futures::join!(
            watch(context, clusters, |change| queues.push(triggers::cluster(context, change))),
            watch(context, machines, |change| queues.push(triggers::machine(context, change))),
            watch(context, machine_pools, |change| queues.push(triggers::machine_pool(context, change))),
            watch(context, pve_clusters, |change| {
                census::cluster(&change);
                queues.push(triggers::pve_cluster(context, change));
            }),
            watch(context, pve_machines, |change| {
                census::machine(&change);
                queues.push(triggers::pve_machine(context, change));
            }),
            watch(context, pve_machine_pools, |change| queues.push(triggers::pve_machine_pool(change))),
            watch(context, pve_machine_templates, |change| queues.push(template::woken(&change))),
            watch(context, pve_machine_pool_templates, |change| queues.push(template::woken(&change))),
        )
    };
    let controllers = async {
        let caches = &context.caches;
        let full = async {
            futures::join!(
                caches.clusters.wait_until_ready(),
                caches.machines.wait_until_ready(),
                caches.machine_pools.wait_until_ready(),
                caches.pve_clusters.wait_until_ready(),
                caches.pve_machines.wait_until_ready(),
                caches.pve_machine_pools.wait_until_ready(),
                caches.pve_machine_templates.wait_until_ready(),
                caches.pve_machine_pool_templates.wait_until_ready(),
            )
        };
        if shutdown.run_until_cancelled(full).await.is_none() {
            return;
        }
        info!("the caches are full, and the controllers start");
        synced();
        let driver = Driver { context, concurrency, shutdown: &shutdown };
        futures::join!(
            driver.drive(&caches.pve_clusters, cluster_queue, |it, context| cluster::reconcile(it, context)
                .boxed()),
            driver.drive(&caches.pve_machines, machine_queue, |it, context| machine::reconcile(it, context)
                .boxed()),
            driver.drive(&caches.pve_machine_pools, pool_queue, |it, context| pool::reconcile(it, context)
                .boxed()),
            driver.drive(&caches.pve_machine_pools, pool_capacity_queue, publish_capacity),
            driver.drive(&caches.pve_machine_templates, machine_template_queue, publish_capacity),
            driver.drive(&caches.pve_machine_pool_templates, pool_template_queue, publish_capacity),
        );
    };
    tokio::select! {
        _ = watches => {}
        () = controllers => {}
    }
}

type Reconcile<K> = for<'a> fn(&'a K, &'a Context) -> BoxFuture<'a, Result<Next>>;

fn publish_capacity<'a, K: template::Describer>(
    object: &'a K,
    context: &'a Context,
) -> BoxFuture<'a, Result<Next>> {
    template::reconcile(object, context).boxed()
}

struct Driver<'a> {
    context: &'a Arc<Context>,
    concurrency: usize,
    shutdown: &'a CancellationToken,
}

impl Driver<'_> {
    async fn drive<K: Object>(
        &self,
        store: &Store<K>,
        queue: mpsc::UnboundedReceiver<ObjectRef<K>>,
        reconcile: Reconcile<K>,
    ) {
        let turns = Turns { width: self.concurrency, by_cluster: Mutex::default() };
        let pass = |object: Arc<K>, context: Arc<Context>| {
            let (namespace, cluster) =
                (object.namespace().unwrap_or_default(), capi::cluster_name(&*object).unwrap_or_default());
            let span = span_of(&*object);
            let (turn, shutdown) = (turns.of(format!("{namespace}/{cluster}")), self.shutdown.clone());
            // A task of its own, so that passes use every core and a panic ends only one of them.
            let task = tokio::spawn(
                async move {
                    let Some(_turn) = shutdown.run_until_cancelled(turn.acquire()).await else {
                        return Ok(None);
                    };
                    let started = Instant::now();
                    let result = timeout(PASS_TIMEOUT, reconcile(&object, &context))
                        .await
                        .unwrap_or(Err(Error::TimedOut));
                    METRICS.reconciled(&K::kind(&()), logged(&result), started.elapsed());
                    result
                }
                .instrument(span),
            );
            async { task.await?.map(|next| Action::requeue(next.unwrap_or(RESYNC))) }
        };
        let after_error =
            |_, error: &Error, _| Action::requeue(if error.is_race() { AFTER_RACE } else { AFTER_ERROR });
        Controller::for_stream(stream::pending(), store.clone())
            .reconcile_on(queue)
            .graceful_shutdown_on(self.shutdown.clone().cancelled_owned())
            .run(pass, after_error, self.context.clone())
            .for_each(|_| async {})
            .await;
    }
}

/// What every line of a pass says. Its level is the highest, so that no filter strips a warning of it.
fn span_of<K: Object>(object: &K) -> Span {
    let (kind, name) = (K::kind(&()), object.name_any());
    let (machine, other) =
        if kind == "PveMachine" { (Some(name), None) } else { (None, Some(format!("{kind}/{name}"))) };
    let (namespace, cluster) = (object.namespace(), capi::cluster_name(object));
    error_span!("pass", namespace, cluster, machine, object = other, vmid = Empty)
}

/// Logs a pass that broke off, and names its outcome.
fn logged(result: &Result<Next>) -> &'static str {
    match result {
        Ok(_) => "ok",
        Err(error) if error.is_race() => {
            debug!(%error, "trying again");
            "conflict"
        }
        Err(error) => {
            warn!(%error, "the pass failed");
            "error"
        }
    }
}

/// Limits the passes under way for each Cluster by itself, so that a slow Proxmox holds up only its own.
struct Turns {
    width: usize,
    by_cluster: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl Turns {
    fn of(&self, cluster: String) -> Arc<Semaphore> {
        let mut turns = self.by_cluster.lock();
        turns.retain(|_, turn| Arc::strong_count(turn) > 1);
        turns.entry(cluster).or_insert_with(|| Arc::new(Semaphore::new(self.width))).clone()
    }
}
