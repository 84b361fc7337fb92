//! Turning wakes into passes: one task for each, with a deadline, and the time of the next.

use std::{future::ready, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, channel::mpsc, future::BoxFuture, stream::FuturesUnordered};
use kube::{
    ResourceExt,
    runtime::reflector::{ObjectRef, Store},
};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span, debug, error_span, field::Empty, warn};

use super::queue::{Key, Queue};
use crate::{
    capi,
    controllers::shared::{
        Context, Error, Next, Result, WORK_TIMEOUT,
        objects::{self, Object},
    },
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
    /// Runs until shutdown, and then until the passes under way have ended.
    pub async fn drive<K: Object>(
        &self,
        store: &Store<K>,
        mut wakes: mpsc::UnboundedReceiver<ObjectRef<K>>,
        reconcile: Reconcile<K>,
    ) {
        let (mut queue, mut passes) = (Queue::new(self.concurrency), FuturesUnordered::new());
        let cached = |key: &str| {
            let (namespace, name) = key.split_once('/')?;
            store.get(&ObjectRef::new(name).within(namespace))
        };
        let wake = |queue: &mut Queue, object: Arc<K>| {
            let (namespace, cluster) =
                (object.namespace()?, capi::cluster_name(&*object).unwrap_or_default());
            queue.wake(objects::key(&*object).into(), format!("{namespace}/{cluster}").into())
        };
        loop {
            let due = queue.next_due();
            let begun: Option<Key> = tokio::select! {
                () = self.shutdown.cancelled() => break,
                Some(woken) = wakes.next() => store.get(&woken).and_then(|object| wake(&mut queue, object)),
                Some((key, until)) = passes.next() => queue.finish(key, until),
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    queue.pop_due().and_then(|key| wake(&mut queue, cached(&key)?))
                }
            };
            if let Some(key) = begun.filter(|_| !self.shutdown.is_cancelled()) {
                let pass = match cached(&key) {
                    Some(object) => self.pass(object, reconcile).map(Some).left_future(),
                    None => ready(None).right_future(),
                };
                passes.push(pass.map(|until| (key, until)));
            }
        }
        passes.count().await;
    }

    /// Gives the time of the object's next pass. Each is a task, so that passes use every core and a panic ends only one.
    fn pass<K: Object>(
        &self,
        object: Arc<K>,
        reconcile: Reconcile<K>,
    ) -> impl Future<Output = Instant> + use<K> {
        let (context, span) = (self.context.clone(), span_of(&*object));
        let work = async move {
            let started = Instant::now();
            let result =
                timeout(PASS_TIMEOUT, reconcile(&object, &context)).await.unwrap_or(Err(Error::TimedOut));
            METRICS.reconciled(&K::kind(&()), logged(&result), started.elapsed());
            result
        };
        tokio::spawn(work.instrument(span)).map(|ended| {
            let rest = match ended.map_err(Error::from).flatten() {
                Ok(next) => next.map_or(RESYNC, |rest| rest.min(RESYNC)),
                Err(error) if error.is_race() => AFTER_RACE,
                Err(_) => AFTER_ERROR,
            };
            Instant::now() + rest
        })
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
