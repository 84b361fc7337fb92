//! The types of triggers: a [`Change`] to a watched object, and a [`Wake`] that asks for a pass.

use kube::{Resource, ResourceExt, runtime::reflector::ObjectRef};

use crate::api::{
    CREDENTIALS_ANNOTATION, HOST_LABEL, PveCluster, PveMachine, PveMachinePool, PveMachinePoolTemplate,
    PveMachineTemplate, RECORD_ANNOTATION, STRANDED_ANNOTATION_PREFIX,
};

/// An object before and after. `None`: it did not exist.
pub struct Change<'a, K> {
    pub old: Option<&'a K>,
    pub new: Option<&'a K>,
}

impl<'a, K: ResourceExt> Change<'a, K> {
    /// The object, if it came, went, or differs in what `view` shows of it.
    pub(crate) fn of<T: PartialEq>(&self, view: impl Fn(&'a K) -> T) -> Option<&'a K> {
        let view = |object: &'a K| (object.uid(), view(object));
        self.new.or(self.old).filter(|_| self.old.map(view) != self.new.map(view))
    }
}

/// An object that needs a pass.
#[derive(Clone, Debug, PartialEq)]
pub enum Wake {
    Cluster(ObjectRef<PveCluster>),
    Machine(ObjectRef<PveMachine>),
    Pool(ObjectRef<PveMachinePool>),
    // These three want their capacity published.
    PoolCapacity(ObjectRef<PveMachinePool>),
    MachineTemplate(ObjectRef<PveMachineTemplate>),
    PoolTemplate(ObjectRef<PveMachinePoolTemplate>),
}

impl Wake {
    /// The machine `namespace/name`.
    pub fn machine(key: &str) -> Self {
        let (namespace, name) = key.split_once('/').unwrap_or_default();
        Self::Machine(ObjectRef::new(name).within(namespace))
    }
}

/// The parts of an object's metadata by which others tell us what they want.
pub fn intent<K: Resource>(object: &K) -> impl PartialEq + '_ {
    let meta = object.meta();
    let is_theirs = |(key, _): &(&String, &String)| {
        ![RECORD_ANNOTATION, CREDENTIALS_ANNOTATION, HOST_LABEL].contains(&key.as_str())
            && !key.starts_with(STRANDED_ANNOTATION_PREFIX)
    };
    let keys = [&meta.labels, &meta.annotations]
        .map(|keys| keys.iter().flatten().filter(is_theirs).collect::<Vec<_>>());
    (keys, &meta.owner_references, &meta.deletion_timestamp)
}

/// The `K` called `name` in the namespace of `beside`.
pub fn reference<K: Resource<DynamicType = ()>>(beside: &impl ResourceExt, name: &str) -> ObjectRef<K> {
    ObjectRef::new(name).within(&beside.namespace().unwrap_or_default())
}
