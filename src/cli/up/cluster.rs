//! The cluster's objects in the management cluster: what is there, and bringing that to the new recipe.

use serde_json::{Value, json};

use super::{
    changes::{self, Recipe},
    flags::Flags,
};
use crate::{
    api::{MADE_FOR_LABEL, RECIPE_ANNOTATION},
    capi::CLUSTER_NAME_LABEL,
    cli::{
        ask::Stop,
        store::{CLUSTER, CONTROL_PLANE, DEPLOYMENT, MACHINE, Store, TEMPLATES, kind_of, name_of},
        values::Version,
    },
};

/// The recipe of the cluster called `name`, if there is such a cluster.
pub(super) async fn stored_recipe(store: &Store, name: &str) -> Result<Option<Recipe>, Stop> {
    let Some(cluster) = store.get(CLUSTER, name).await? else { return Ok(None) };
    if !cluster["metadata"]["deletionTimestamp"].is_null() {
        return Err(format!(
            "the cluster {name} is being deleted: `capve down {name}` waits for that to end"
        )
        .into());
    }
    let text = cluster["metadata"]["annotations"][RECIPE_ANNOTATION].as_str().ok_or_else(|| {
        format!("a cluster called {name} exists, and `capve up` did not make it: edit its objects, or choose another name")
    })?;
    let mut recipe: Recipe = serde_json::from_str(text).map_err(|error| {
        format!("the annotation {RECIPE_ANNOTATION} of the Cluster {name} is damaged: {error}")
    })?;
    // Anyone may copy or edit an annotation, and it must not lead to another cluster's objects.
    recipe.blueprint.name = name.into();
    recipe.blueprint.namespace = store.client.default_namespace().into();
    Ok(Some(recipe))
}

pub(super) async fn running_versions(store: &Store, name: &str) -> Result<Vec<Version>, Stop> {
    let machines = store.list(MACHINE, &format!("{CLUSTER_NAME_LABEL}={name}")).await?;
    Ok(machines.iter().filter_map(|machine| machine["spec"]["version"].as_str()?.parse().ok()).collect())
}

/// The recipe with the counts that the cluster really has, where a flag is about to set them.
pub(super) async fn with_live_counts(
    store: &Store,
    mut recipe: Recipe,
    flags: &Flags,
) -> Result<Recipe, Stop> {
    let cluster = &mut recipe.blueprint;
    for (kind, group, count, flag) in [
        (CONTROL_PLANE, "control-plane", &mut cluster.control_plane.count, flags.control_planes),
        (DEPLOYMENT, "workers", &mut cluster.workers.count, flags.workers),
    ] {
        let live = store.get(kind, &format!("{}-{group}", cluster.name)).await?.filter(|_| flag.is_some());
        *count = live.and_then(|live| live["spec"]["replicas"].as_u64()?.try_into().ok()).unwrap_or(*count);
    }
    Ok(recipe)
}

pub(super) async fn endpoints_in_use(store: &Store) -> Vec<String> {
    // Someone who may not list every namespace is left with the doctor's probe of the address.
    let clusters = store.within(None).list(CLUSTER, "").await.unwrap_or_default();
    clusters
        .iter()
        .filter_map(|cluster| Some(cluster["spec"]["controlPlaneEndpoint"]["host"].as_str()?.into()))
        .collect()
}

/// Makes the objects that are missing, and patches into the others what differs from the `old` recipe.
pub(super) async fn write(
    store: &Store,
    old: Option<&Recipe>,
    new: &Recipe,
    flags: &Flags,
) -> Result<(), Stop> {
    let blueprints: Vec<_> =
        old.iter().flat_map(|old| old.earlier.iter().chain([&old.blueprint])).cloned().collect();
    let before = blueprints.iter().map(|blueprint| Recipe { blueprint: blueprint.clone(), ..new.clone() });
    let before: Vec<_> = before.flat_map(|recipe| recipe.objects()).collect();
    // The intent is stored first, so that the next run finishes a change that is cut short.
    if let Some(cluster) = before.last().filter(|_| old.is_some_and(|old| old.blueprint != new.blueprint)) {
        let begun = json!(Recipe { earlier: blueprints, ..new.clone() }).to_string();
        store.merge(cluster, &json!({ "metadata": { "annotations": { RECIPE_ANNOTATION: begun } } })).await?;
    }
    for object in new.objects() {
        let (kind, name) = (kind_of(&object), name_of(&object));
        let was: Vec<_> =
            before.iter().filter(|other| (kind_of(other), name_of(other)) == (kind, name)).collect();
        let written = match store.get(kind, name).await?.filter(|_| !was.is_empty()) {
            None => store.apply(&object).await,
            Some(live) => match changes::patch(&was, &object, &live, flags) {
                Some(patch) => store.merge(&object, &patch).await,
                None => Ok(()),
            },
        };
        written.map_err(|error| format!("{} {name}: {error}", kind.1))?;
    }
    Ok(())
}

pub(super) async fn ensure_namespace(store: &Store) -> Result<(), Stop> {
    let name = store.client.default_namespace();
    // Someone who may not read namespaces has been given one that exists.
    if matches!(store.within(None).get(("v1", "Namespace"), name).await, Ok(None)) {
        store
            .apply(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name } }))
            .await?;
    }
    Ok(())
}

/// Deletes the templates that an earlier run made and nothing refers to. Until a rollout ends, Cluster API needs them.
pub(super) async fn prune_templates(store: &Store, name: &str) -> Result<(), Stop> {
    let label = format!("{MADE_FOR_LABEL}={name}");
    // A person may have made other groups from these templates.
    let owners = [store.list(CONTROL_PLANE, "").await?, store.list(DEPLOYMENT, "").await?].concat();
    let specs = Value::from_iter(owners.iter().map(|owner| owner["spec"].clone())).to_string();
    for kind in TEMPLATES {
        for template in store.list(kind, &label).await? {
            if !specs.contains(&json!(name_of(&template)).to_string()) {
                store.delete(kind, name_of(&template)).await?;
            }
        }
    }
    Ok(())
}
