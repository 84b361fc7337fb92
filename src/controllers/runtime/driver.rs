//! Turning a queue of objects into passes: one task for each, a limit for each Cluster, a deadline, and a requeue.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{StreamExt, channel::mpsc, future::BoxFuture, stream};
use kube::{
    ResourceExt,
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
use tracing::{Instrument, Span, debug, error_span, field::Empty, warn};

use crate::{
    capi,
    controllers::shared::{Context, Error, Next, Result, WORK_TIMEOUT, objects::Object},
    metrics::METRICS,
};

/// The deadline of a whole pass: its work, and a minute to write status.
const PASS_TIMEOUT: Duration = WORK_TIMEOUT.saturating_add(Duration::from_secs(60));
/// Every object gets a pass this often, in case something was missed.
const RESYNC: Duration = Duration::from_secs(10 * 60);
const AFTER_RACE: Duration = Duration::from_millis(250);
const AFTER_ERROR: Duration = Duration::from_secs(5);

type Reconcile<K> = for<'a> fn(&'a K, &'a Context) -> BoxFuture<'a, Result<Next>>;

pub struct Driver<'a> {
    pub context: &'a Arc<Context>,
    pub concurrency: usize,
    pub shutdown: &'a CancellationToken,
}

impl Driver<'_> {
    pub async fn drive<K: Object>(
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
            // Each pass is a task of its own, so that passes use every core and a panic ends only one of them.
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

/// The fields on every log line of a pass. The span has the highest level, so that no filter strips them off.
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
