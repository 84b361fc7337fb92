//! Running the controllers: watches fill the caches, `triggers` turn each change into the objects that need a pass,
//! and the `driver` gives each its `reconcile`. This is the only place that knows all the controllers.

mod driver;
mod gauges;
mod queue;
pub mod triggers;
mod trim;
mod watch;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures::{FutureExt, channel::mpsc, future::BoxFuture};
use kube::{Client, runtime::reflector::ObjectRef};
use tokio::{net::TcpStream, time::timeout};
use tokio_util::sync::CancellationToken;
use tracing::info;

use self::{driver::Driver, watch::watch};
use super::{
    cluster, machine, pool,
    shared::{Context, Next, Options, Result, Writers, wake::Wake},
    template,
};
use crate::{
    api::{PveCluster, PveMachine, PveMachinePool, PveMachinePoolTemplate, PveMachineTemplate},
    datacenter::{Environment, Waker},
};

const PORT_TIMEOUT: Duration = Duration::from_secs(3);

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
    let context = Context::new(kube, writers.caches(), options, environment);
    let context = &Arc::new(context.with_port_probe(Box::new(|address| is_port_open(address).boxed())));

    let Writers {
        clusters,
        machines,
        machine_pools,
        pve_clusters,
        pve_machines,
        pve_machine_pools,
        pve_machine_templates,
        pve_machine_pool_templates,
        claims,
    } = writers;
    let watches = async {
        futures::join!(
            watch(context, clusters, |change| queues.push(triggers::cluster(context, change))),
            watch(context, machines, |change| queues.push(triggers::machine(context, change))),
            watch(context, machine_pools, |change| queues.push(triggers::machine_pool(context, change))),
            watch(context, pve_clusters, |change| {
                gauges::cluster(&change);
                queues.push(triggers::pve_cluster(context, change));
            }),
            watch(context, pve_machines, |change| {
                gauges::machine(&change);
                queues.push(triggers::pve_machine(context, change));
            }),
            watch(context, pve_machine_pools, |change| queues.push(triggers::pve_machine_pool(change))),
            watch(context, claims, |change| queues.push(triggers::claim(change))),
            watch(context, pve_machine_templates, |change| {
                queues.push(triggers::pve_machine_template(context, change));
            }),
            watch(context, pve_machine_pool_templates, |change| queues.push(template::woken(&change))),
        )
    };
    let controllers = async {
        let caches = &context.caches;
        // The cache of claims is not waited for. As it fills, each claim wakes its machine.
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

fn publish_capacity<'a, K: template::Describer>(
    object: &'a K,
    context: &'a Context,
) -> BoxFuture<'a, Result<Next>> {
    template::reconcile(object, context).boxed()
}

/// Whether something accepts a TCP connection at `address`.
async fn is_port_open(address: SocketAddr) -> bool {
    timeout(PORT_TIMEOUT, TcpStream::connect(address)).await.is_ok_and(|connected| connected.is_ok())
}
