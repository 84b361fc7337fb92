//! Keeping a cache current, and telling of each change in it.

use std::{collections::HashMap, pin::pin};

use futures::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    core::{DeserializeGuard, NamespaceResourceScope},
    runtime::{
        WatchStreamExt,
        reflector::{ObjectRef, store::Writer},
        watcher::{self, Event, watcher},
    },
};
use tracing::warn;

use super::trim::Trim;
use crate::{
    api::GROUP,
    capi::WATCH_FILTER_LABEL,
    controllers::shared::{Context, objects::Object, wake::Change},
};

/// Small pages keep the peak of memory low.
const PAGE_SIZE: u32 = 100;
/// How long the API server is asked to keep a watch open. One that is silent for longer has lost its server.
const WATCH_SECONDS: u32 = 20;

/// Keeps the cache behind `writer` current, and never ends. Each watch backs off by itself, so one that fails holds up no other.
pub async fn watch<K>(context: &Context, mut writer: Writer<K>, on_change: impl Fn(Change<'_, K>))
where
    K: Object<Scope = NamespaceResourceScope> + Trim,
{
    let (options, kube, store) = (&context.options, context.kube.clone(), writer.as_reader());
    let api: Api<DeserializeGuard<K>> = match &options.namespace {
        Some(namespace) => Api::namespaced(kube, namespace),
        None => Api::all(kube),
    };
    let mut config = watcher::Config::default().page_size(PAGE_SIZE).timeout(WATCH_SECONDS);
    if let Some(value) = options.watch_filter.as_ref().filter(|_| K::group(&()) == GROUP) {
        config = config.labels(&format!("{WATCH_FILTER_LABEL}={value}"));
    }
    let mut events = pin!(watcher(api, config).default_backoff());
    while let Some(event) = events.next().await {
        let event = event.inspect_err(|error| warn!(kind = %K::kind(&()), %error, "cannot watch"));
        match event.ok().and_then(decoded) {
            Some(event @ (Event::Apply(_) | Event::Delete(_))) => {
                let (Event::Apply(object) | Event::Delete(object)) = &event else { continue };
                let reference = ObjectRef::from_obj(object);
                let old = store.get(&reference);
                writer.apply_watcher_event(&event);
                on_change(Change { old: old.as_deref(), new: store.get(&reference).as_deref() });
            }
            // The cache takes a new list all at once.
            Some(Event::InitDone) => {
                let mut before: HashMap<_, _> =
                    store.state().into_iter().map(|old| (ObjectRef::from_obj(&*old), old)).collect();
                writer.apply_watcher_event(&Event::InitDone);
                for new in store.state() {
                    on_change(Change {
                        old: before.remove(&ObjectRef::from_obj(&*new)).as_deref(),
                        new: Some(&new),
                    });
                }
                before.values().for_each(|old| on_change(Change { old: Some(old), new: None }));
            }
            Some(event) => writer.apply_watcher_event(&event),
            None => {}
        }
    }
}

/// Leaves out an object that cannot be decoded, so that it holds up no other.
fn decoded<K: Object + Trim>(event: Event<DeserializeGuard<K>>) -> Option<Event<K>> {
    let open = |guard: DeserializeGuard<K>| {
        let (namespace, name) = (guard.meta().namespace.clone(), guard.name_any());
        let skip = |error| warn!(kind = %K::kind(&()), namespace, name, %error, "skipping an object that cannot be decoded");
        let mut object = guard.0.map_err(skip).ok()?;
        object.meta_mut().managed_fields = None;
        object.trim();
        Some(object)
    };
    Some(match event {
        Event::Apply(guard) => Event::Apply(open(guard)?),
        Event::Delete(guard) => Event::Delete(open(guard)?),
        Event::InitApply(guard) => Event::InitApply(open(guard)?),
        Event::Init => Event::Init,
        Event::InitDone => Event::InitDone,
    })
}
