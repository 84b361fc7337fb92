//! The cluster's objects in the management cluster: what is there, and bringing that to the new recipe.

use serde_json::{Value, json};

use super::{
    changes::{self, Recipe},
    flags::Flags,
    values::Version,
};
use crate::{
    api::{MADE_FOR_LABEL, RECIPE_ANNOTATION},
    capi::CLUSTER_NAME_LABEL,
    cli::{
        ask::Stop,
        store::{CLUSTER, CONTROL_PLANE, DEPLOYMENT, MACHINE, Store, TEMPLATES, kind_of, name_of},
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

pub(super) async fn endpoints_in_use(store: &Store) -> Vec<String> {
    // Someone who may not list every namespace only gets a poorer proposal.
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
    let before = old.map(Recipe::objects).unwrap_or_default();
    for object in new.objects() {
        let (kind, name) = (kind_of(&object), name_of(&object));
        let was = before.iter().find(|other| (kind_of(other), name_of(other)) == (kind, name));
        let written = match was.zip(store.get(kind, name).await?) {
            None => store.apply(&object).await,
            Some((was, live)) => match changes::patch(was, &object, &live, flags) {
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
