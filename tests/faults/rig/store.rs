//! Kubernetes' storage: versions, generations, finalizers and watches, over plain JSON.

use std::{collections::BTreeMap, sync::Arc};

use kube::Resource;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::Instant};

use super::{clock::Clock, json::Meta};

pub trait Kind: Resource<DynamicType = ()> + DeserializeOwned + Clone + Send + Sync + 'static {}

impl<K: Resource<DynamicType = ()> + DeserializeOwned + Clone + Send + Sync + 'static> Kind for K {}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub plural: String,
    /// `namespace/name`.
    pub id: String,
}

impl Key {
    pub fn of<K: Kind>(name: &str) -> Self {
        Self { plural: K::plural(&()).into(), id: qualified(name) }
    }

    pub fn is<K: Kind>(&self) -> bool {
        self.plural == K::plural(&())
    }
}

/// `name` as `namespace/name`.
pub fn qualified(name: &str) -> String {
    if name.contains('/') { name.into() } else { format!("default/{name}") }
}

/// What a watch tells.
#[derive(Clone)]
pub struct Revision {
    pub at: Instant,
    pub key: Key,
    pub object: Arc<Value>,
    pub is_gone: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Refusal {
    NotFound,
    AlreadyExists,
    Conflict,
    Invalid,
}

#[derive(Clone)]
pub struct Kube(Arc<Mutex<State>>);

struct State {
    clock: Clock,
    objects: BTreeMap<Key, Arc<Value>>,
    version: u64,
    watches: Vec<mpsc::UnboundedSender<Revision>>,
}

impl State {
    fn commit(&mut self, key: &Key, mut object: Value) -> Arc<Value> {
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        let is_gone = object.is_deleting() && object.finalizers().is_empty();
        let object = Arc::new(object);
        if is_gone {
            self.objects.remove(key);
        } else {
            self.objects.insert(key.clone(), object.clone());
        }
        let revision = Revision { at: Instant::now(), key: key.clone(), object: object.clone(), is_gone };
        self.watches.retain(|watch| watch.send(revision.clone()).is_ok());
        object
    }
}

/// What the API server does with a request.
impl Kube {
    pub fn new(clock: Clock) -> Self {
        Self(Arc::new(Mutex::new(State { clock, objects: BTreeMap::new(), version: 0, watches: Vec::new() })))
    }

    pub fn watch(&self) -> mpsc::UnboundedReceiver<Revision> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.0.lock().watches.push(sender);
        receiver
    }

    pub fn version(&self) -> u64 {
        self.0.lock().version
    }

    pub fn read(&self, key: &Key) -> Option<Arc<Value>> {
        self.0.lock().objects.get(key).cloned()
    }

    pub fn list(&self, plural: &str) -> Vec<Arc<Value>> {
        let state = self.0.lock();
        let from = state.objects.range(Key { plural: plural.into(), id: String::new() }..);
        from.take_while(|(key, _)| key.plural == plural).map(|(_, object)| object.clone()).collect()
    }

    pub fn everything(&self) -> Vec<(Key, Arc<Value>)> {
        self.0.lock().objects.clone().into_iter().collect()
    }

    pub fn insert(&self, key: &Key, mut object: Value) -> Result<Arc<Value>, Refusal> {
        let mut state = self.0.lock();
        if state.objects.contains_key(key) {
            return Err(Refusal::AlreadyExists);
        }
        let (namespace, name) = key.id.split_once('/').ok_or(Refusal::Invalid)?;
        let identity = json!({"metadata": {
            "namespace": namespace,
            "name": name,
            "uid": format!("uid-{}", state.version),
            "generation": 1,
            "creationTimestamp": state.clock.stamp(),
        }});
        json_patch::merge(&mut object, &identity);
        Ok(state.commit(key, object))
    }

    /// `edit` may set a uid or a resourceVersion, which are then preconditions.
    pub fn update(&self, key: &Key, edit: impl FnOnce(&mut Value)) -> Result<Arc<Value>, Refusal> {
        let mut state = self.0.lock();
        let old = state.objects.get(key).ok_or(Refusal::NotFound)?;
        let mut new = Value::clone(old);
        edit(&mut new);
        if ["uid", "resourceVersion"].iter().any(|field| new["metadata"][field] != old["metadata"][field]) {
            return Err(Refusal::Conflict);
        }
        if old.is_deleting() && new.finalizers().iter().any(|name| !old.finalizers().contains(name)) {
            return Err(Refusal::Invalid);
        }
        if new == **old {
            return Ok(old.clone());
        }
        if new["spec"] != old["spec"] || new.is_deleting() != old.is_deleting() {
            new["metadata"]["generation"] = (old["metadata"]["generation"].as_u64().unwrap_or(0) + 1).into();
        }
        Ok(state.commit(key, new))
    }

    pub fn remove(&self, key: &Key, preconditions: &Value) -> Result<Arc<Value>, Refusal> {
        let now = self.0.lock().clock.stamp();
        self.update(key, |object| {
            if !object.is_deleting() {
                object["metadata"]["deletionTimestamp"] = now.into();
            }
            if preconditions.is_object() {
                json_patch::merge(&mut object["metadata"], preconditions);
            }
        })
    }
}

/// What a test does with `kubectl`.
impl Kube {
    pub fn json<K: Kind>(&self, name: &str) -> Option<Arc<Value>> {
        self.read(&Key::of::<K>(name))
    }

    pub fn all_json<K: Kind>(&self) -> Vec<Arc<Value>> {
        self.list(&K::plural(&()))
    }

    pub fn exists<K: Kind>(&self, name: &str) -> bool {
        self.json::<K>(name).is_some()
    }

    pub fn get<K: Kind>(&self, name: &str) -> Option<K> {
        self.json::<K>(name).map(|object| decode(&object))
    }

    pub fn all<K: Kind>(&self) -> Vec<K> {
        self.all_json::<K>().iter().map(|object| decode(object)).collect()
    }

    pub fn create<K: Kind>(&self, name: &str, mut object: Value) -> Arc<Value> {
        json_patch::merge(&mut object, &json!({"apiVersion": K::api_version(&()), "kind": K::kind(&())}));
        self.insert(&Key::of::<K>(name), object).unwrap_or_else(|why| panic!("creating {name}: {why}"))
    }

    /// A merge patch, which may reach into the status.
    pub fn patch<K: Kind>(&self, name: &str, patch: Value) {
        let patched = self.update(&Key::of::<K>(name), |object| json_patch::merge(object, &patch));
        patched.unwrap_or_else(|why| panic!("patching {name}: {why}"));
    }

    /// Does nothing if there is no such object.
    pub fn delete<K: Kind>(&self, name: &str) {
        if self.json::<K>(name).is_some_and(|object| !object.is_deleting()) {
            self.remove(&Key::of::<K>(name), &Value::Null).expect("it exists");
        }
    }
}

pub fn decode<K: Kind>(object: &Value) -> K {
    K::deserialize(object).unwrap_or_else(|error| panic!("{error} in {object}"))
}
