//! Reading the objects that an overview is made from, once or as they change.

use std::{fmt, time::Duration};

use futures::{
    FutureExt, StreamExt,
    future::join_all,
    stream::{BoxStream, SelectAll, select_all},
};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject},
    runtime::{
        reflector::{Store, reflector, store::Writer},
        watcher::{self, Event, watcher},
    },
};
use tokio::time::{sleep, timeout};

use super::Error;
use crate::{
    api::GROUP,
    cli::management::{self, ask},
    overview::Objects,
};

/// How long the API server is asked to keep a watch open. One that is silent for longer has lost its server.
const WATCH_SECONDS: u32 = 30;
/// The most events that are taken in before the objects are handed on.
const BATCH: usize = 1000;
/// How often a watch brings its times up to date.
const TICK: Duration = Duration::from_secs(1);
/// How long a watch that has lost the management cluster waits before it tries again.
const RETRY: Duration = Duration::from_secs(2);

/// The client's default namespace, or all of them.
pub(in crate::cli) struct Scope {
    client: Client,
    is_all: bool,
}

impl Scope {
    pub fn new(client: Client, is_all: bool) -> Self {
        Self { client, is_all }
    }

    pub async fn list(&self) -> Result<Objects, Error> {
        let kinds = Objects::kinds();
        let lists = kinds.iter().map(async |kind| ask(self.api(kind).list(&Default::default())).await);
        let mut objects = Objects::default();
        for (kind, list) in kinds.iter().zip(join_all(lists).await) {
            match list {
                Err(management::Error::Refused(status)) if status.code == 404 => {
                    return Err(Error::NotInstalled(if kind.group == GROUP {
                        "capve"
                    } else {
                        "Cluster API 1.11 or later"
                    }));
                }
                list => list?.iter().for_each(|object| objects.add(&kind.kind, object)),
            }
        }
        Ok(objects)
    }

    fn api(&self, kind: &ApiResource) -> Api<DynamicObject> {
        let client = self.client.clone();
        if self.is_all { Api::all_with(client, kind) } else { Api::default_namespaced_with(client, kind) }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_all {
            f.write_str("any namespace")
        } else {
            write!(f, "the namespace {}", self.client.default_namespace())
        }
    }
}

pub(in crate::cli) enum Update {
    Objects(Box<Objects>),
    /// Only time has passed.
    Tick,
    Outage(management::Error),
}

/// A watch that outlasts an outage of the API server.
pub(in crate::cli) struct Updates<'a> {
    scope: &'a Scope,
    /// `None` after an outage.
    watch: Option<Watch>,
}

impl<'a> Updates<'a> {
    pub fn start(scope: &'a Scope) -> Self {
        Self { scope, watch: Some(Watch::start(scope)) }
    }

    /// It is an error only if the user may not watch.
    pub async fn next(&mut self) -> Result<Update, management::Error> {
        if self.watch.is_none() {
            sleep(RETRY).await;
        }
        let watch = self.watch.get_or_insert_with(|| Watch::start(self.scope));
        match timeout(TICK, watch.changed()).await {
            Err(_) => Ok(Update::Tick),
            Ok(Ok(objects)) => Ok(Update::Objects(objects.into())),
            Ok(Err(management::Error::Refused(status))) if [401, 403].contains(&status.code) => {
                Err(management::Error::Refused(status))
            }
            Ok(Err(error)) => {
                self.watch = None;
                Ok(Update::Outage(error))
            }
        }
    }
}

struct Watch {
    stores: Vec<(String, Store<DynamicObject>)>,
    events:
        futures::stream::ReadyChunks<SelectAll<BoxStream<'static, watcher::Result<Event<DynamicObject>>>>>,
}

impl Watch {
    fn start(scope: &Scope) -> Self {
        let (mut stores, mut streams) = (Vec::new(), Vec::new());
        for kind in Objects::kinds() {
            let events = watcher(scope.api(&kind), watcher::Config::default().timeout(WATCH_SECONDS));
            let writer = Writer::new(kind.clone());
            stores.push((kind.kind, writer.as_reader()));
            streams.push(reflector(writer, events).boxed());
        }
        Self { stores, events: select_all(streams).ready_chunks(BATCH) }
    }

    /// All the objects, once every kind has been listed and then after each change. Cancelling it loses nothing.
    async fn changed(&mut self) -> Result<Objects, management::Error> {
        while let Some(events) = self.events.next().await {
            events.into_iter().filter_map(Result::err).try_for_each(excuse)?;
            if self.stores.iter().all(|(_, store)| store.wait_until_ready().now_or_never().is_some()) {
                let mut objects = Objects::default();
                for (kind, store) in &self.stores {
                    let mut all = store.state();
                    // A store has no order, and the API server's lists have this one.
                    all.sort_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
                    all.iter().for_each(|object| objects.add(kind, object));
                }
                return Ok(objects);
            }
        }
        Err(management::Error::Silent)
    }
}

/// Passes the errors that a watch gets over by itself.
fn excuse(error: watcher::Error) -> Result<(), management::Error> {
    use watcher::Error::*;
    match error {
        // The watch has fallen behind, and lists again.
        WatchError(status) if status.code == 410 => Ok(()),
        WatchError(status) => Err(management::Error::Refused(status)),
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => Err(error.into()),
        NoResourceVersion => Err(management::Error::Unreachable(error.to_string())),
    }
}
