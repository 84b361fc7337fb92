//! The objects in a YAML file, indexed once so that following a reference costs no search.

use std::{
    collections::{BTreeSet, HashMap},
    ops::{Index, Range},
    slice,
};

use serde_json::Value;

use super::escape;

const MAX_DOCUMENTS: usize = 100_000;
const MAX_VALUES: usize = 1_000_000;

/// An object's place in the file.
pub type Id = usize;

/// An object's namespace, kind and name.
type Key = [String; 3];

#[derive(Default)]
pub struct Objects {
    all: Vec<Value>,
    /// Stands in where an object has no namespace: the first that the file names.
    namespace: String,
    by_key: HashMap<Key, Id>,
    /// For each object, those whose spec refers to it.
    users: HashMap<Id, Vec<Id>>,
    /// For each Cluster, the objects that have its name as their `clusterName`.
    members: HashMap<Id, Vec<Id>>,
}

impl Objects {
    pub fn new(all: Vec<Value>) -> Self {
        let namespace = all.iter().find_map(|object| object["metadata"]["namespace"].as_str());
        let mut objects = Self { namespace: namespace.unwrap_or_default().to_owned(), ..Self::default() };
        all.into_iter().for_each(|object| objects.add(object));
        for id in objects.ids() {
            for used in objects.used_by(id) {
                objects.users.entry(used).or_default().push(id);
            }
            let cluster = objects[id]["spec"]["clusterName"].as_str();
            if let Some(cluster) = cluster.and_then(|name| objects.find(id, "Cluster", name)) {
                objects.members.entry(cluster).or_default().push(id);
            }
        }
        objects
    }

    /// An object that comes twice replaces its first version, as with `kubectl apply`.
    fn add(&mut self, object: Value) {
        let key = [self.namespace_of(&object), object["kind"].as_str().unwrap_or_default(), name(&object)];
        let next = self.all.len();
        let id = if name(&object).is_empty() {
            next
        } else {
            *self.by_key.entry(key.map(str::to_owned)).or_insert(next)
        };
        match self.all.get_mut(id) {
            Some(earlier) => *earlier = object,
            None => self.all.push(object),
        }
    }

    pub fn ids(&self) -> Range<Id> {
        0..self.all.len()
    }

    pub fn of_kind(&self, kind: &str) -> impl Iterator<Item = Id> {
        self.ids().filter(move |id| self[*id]["kind"] == kind)
    }

    /// The object that `from` means by a kind and a name: one in its own namespace, or one that has none.
    pub fn find(&self, from: Id, kind: &str, name: &str) -> Option<Id> {
        let in_namespace = |namespace| self.by_key.get(&[namespace, kind, name].map(str::to_owned)).copied();
        in_namespace(self.namespace_of(&self[from])).or_else(|| {
            in_namespace(&self.namespace).filter(|id| self[*id]["metadata"]["namespace"].is_null())
        })
    }

    pub fn users_of(&self, id: Id) -> impl Iterator<Item = Id> {
        self.users.get(&id).into_iter().flatten().copied()
    }

    /// The objects that the spec of `user` refers to.
    pub fn used_by(&self, user: Id) -> BTreeSet<Id> {
        references(&self[user]).into_iter().filter_map(|reference| self.follow(user, reference)).collect()
    }

    /// The kind and name of each object that the spec of `user` refers to, and that is not here.
    pub fn absent_references(&self, user: Id) -> impl Iterator<Item = String> {
        let absent = references(&self[user]).into_iter().filter(move |to| self.follow(user, to).is_none());
        absent.filter_map(|to| Some(escape(&format!("{} {}", to["kind"].as_str()?, to["name"].as_str()?))))
    }

    /// A Cluster's control plane, and its deployments, pools and machines.
    pub fn members_of(&self, cluster: Id) -> BTreeSet<Id> {
        let workers = self.members.get(&cluster).into_iter().flatten().copied();
        workers.chain(self.follow(cluster, &self[cluster]["spec"]["controlPlaneRef"])).collect()
    }

    fn follow(&self, from: Id, reference: &Value) -> Option<Id> {
        self.find(from, reference["kind"].as_str()?, reference["name"].as_str()?)
    }

    fn namespace_of<'a>(&'a self, object: &'a Value) -> &'a str {
        object["metadata"]["namespace"].as_str().unwrap_or(&self.namespace)
    }
}

impl Index<Id> for Objects {
    type Output = Value;

    fn index(&self, id: Id) -> &Value {
        &self.all[id]
    }
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// An object's kind and name, fit to be printed.
pub fn title(object: &Value) -> String {
    escape(&format!("{} {}", object["kind"].as_str().unwrap_or("the object"), name(object)))
}

/// Each control-plane provider has its own place for the reference to a template, so every field is looked at.
fn references(object: &Value) -> Vec<&Value> {
    let (mut found, mut fields) = (Vec::new(), vec![&object["spec"]]);
    while let Some(field) = fields.pop() {
        found.extend(field.get("kind").map(|_| field));
        fields.extend(field.as_object().into_iter().flat_map(|inner| inner.values()));
    }
    found
}

pub fn documents(yaml: &str) -> Result<Vec<Value>, String> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_documents: MAX_DOCUMENTS,
            max_nodes: MAX_VALUES,
            max_events: 2 * MAX_VALUES,
        },
    };
    serde_saphyr::from_multiple_with_options(yaml.trim_start_matches('\u{feff}'), options)
        .map_err(|error| refusal(&error))
}

/// The objects that `kubectl apply` makes of `documents`, with each `List` replaced by its items.
pub fn as_stored(documents: &[Value]) -> Vec<Value> {
    let items =
        documents.iter().flat_map(|it| it["items"].as_array().map_or(slice::from_ref(it), Vec::as_slice));
    let mut objects: Vec<_> = items.filter(|item| item.is_object()).cloned().collect();
    objects.iter_mut().for_each(normalise);
    objects
}

/// Says what is wrong with a file without quoting its lines, which may hold a Secret.
fn refusal(error: &serde_saphyr::Error) -> String {
    use serde_saphyr::Error::{AliasError, AliasExpansionLimitExceeded, AliasReplayLimitExceeded, Budget};
    match error.without_snippet() {
        AliasError { error, .. } => refusal(error),
        error @ (Budget { .. } | AliasReplayLimitExceeded { .. } | AliasExpansionLimitExceeded { .. }) => {
            let line = error.location().map(|at| format!(" by line {}", at.line())).unwrap_or_default();
            format!(
                "it has too many objects, values, aliases or levels of nesting{line}: give one cluster's manifests"
            )
        }
        error => format!("it is not valid YAML: {}", escape(&error.to_string())),
    }
}

/// Removes the fields that are null, and reads `2.0` as `2`, as kubectl and the API server do.
fn normalise(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(normalise);
        }
        Value::Array(items) => items.iter_mut().for_each(normalise),
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().filter(|number| number.fract() == 0.0) {
                *number = (whole as i64).into();
            }
        }
        _ => {}
    }
}
