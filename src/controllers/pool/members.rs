//! Making, changing and removing a pool's members.

use std::collections::BTreeMap;

use kube::{Resource, ResourceExt, api::PostParams};
use serde_json::{Value, json};

use super::view::{View, pool_labels};
use crate::{
    api::{
        PveMachine, PveMachinePool,
        pool::{POOL_LABEL, VERSION_ANNOTATION},
    },
    capi::{self, Machine, MachinePool},
    controllers::shared::{
        Context, Result,
        objects::{self, MANAGER, has_code, is_deleting},
    },
    inheritance::{self, Update},
    pool::{Record, Removal},
};

/// The most members that one pass makes, so that it soon sees a change of the replicas. They wake the next pass.
const BATCH: usize = 100;

/// The API server's words, if it refuses a member, as a quota or an admission policy may.
type Refusal = Option<String>;

/// Makes `count` members one after the other, so that after a crash only the request for the next name is in doubt.
pub async fn make(
    context: &Context,
    pool: &PveMachinePool,
    view: &View,
    record: &Record,
    count: usize,
) -> Result<Refusal> {
    let (Some(owner), Some(blueprint)) = (&view.owner, view.blueprint()) else { return Ok(None) };
    let params = PostParams { field_manager: Some(MANAGER.into()), ..PostParams::default() };
    for name in record.next_names(&pool.name_any(), &pool.uid().unwrap_or_default()).take(count.min(BATCH)) {
        let mut member = PveMachine::new(&name, blueprint.spec.clone());
        member.metadata.labels = Some(labels(pool, owner));
        member
            .annotations_mut()
            .extend(blueprint.version.clone().map(|version| (VERSION_ANNOTATION.into(), version)));
        member.annotations_mut().extend(inheritance::annotation_for_new(&blueprint.spec.settings));
        // The pool is an owner, but not the controller: that is for the member's Machine to be.
        member.owner_references_mut().extend(pool.owner_ref(&()));
        if let Err(error) = context.api::<PveMachine>(pool).create(&params, &member).await {
            return refusal(error);
        }
    }
    Ok(None)
}

/// Brings members up to date in what may change in place.
pub async fn refresh(context: &Context, pool: &PveMachinePool, view: &View) -> Result<Refusal> {
    for (member, change) in refreshments(pool, view) {
        if let Err(error) = objects::patch(&context.api(pool), &mut member.clone(), change).await {
            return refusal(error);
        }
    }
    Ok(None)
}

/// The members that need a change in place, each with its patch.
pub fn refreshments<'a>(
    pool: &'a PveMachinePool,
    view: &'a View,
) -> impl Iterator<Item = (&'a PveMachine, Value)> {
    view.pve_machines.values().filter_map(|member| {
        let (member, owner, blueprint) = (&**member, view.owner.as_ref()?, view.blueprint()?);
        let (labels, wanted) = (labels(pool, owner), &blueprint.spec.settings);
        let update = Update::of(member, Some(wanted));
        let is_fresh = update.is_none()
            && member.spec.settings.tags == wanted.tags
            && capi::owner_name::<PveMachinePool>(member).is_some()
            && labels.iter().all(|(key, value)| member.labels().get(key) == Some(value));
        if is_fresh || is_deleting(member) || capi::is_paused(member, None) {
            return None;
        }
        let others = member.owner_references().iter().filter(|owner| owner.kind != PveMachinePool::kind(&()));
        let owners: Vec<_> = others.cloned().chain(pool.owner_ref(&())).collect();
        let mut patch = update.map(|update| update.patch()).unwrap_or_default();
        patch["metadata"]["labels"] = json!(labels);
        patch["metadata"]["ownerReferences"] = json!(owners);
        patch["spec"]["tags"] = json!(Some(&wanted.tags).filter(|tags| !tags.is_empty()));
        Some((member, patch))
    })
}

/// Deletes each member's Machine, so that its Node is drained, or the member itself if it has none.
pub async fn remove(
    context: &Context,
    pool: &PveMachinePool,
    view: &View,
    removals: &[(String, Removal)],
) -> Result<()> {
    let machines = context.api::<Machine>(pool);
    for (name, why) in removals {
        if view.machines.contains_key(name) {
            objects::delete(&machines, name).await?;
        } else {
            objects::delete(&context.api::<PveMachine>(pool), name).await?;
        }
        let why = match why {
            Removal::Failed => "it has failed",
            Removal::Unhealthy => "it is unhealthy, or has not started in time",
            Removal::Outdated => "the template or the version has changed",
            Removal::Surplus => "the pool has more machines than it needs",
        };
        context.events.normal(pool, "RemovingMachine", &format!("removing {name}: {why}")).await;
    }
    for stray in view.strays() {
        objects::delete(&machines, &stray.name_any()).await?;
    }
    Ok(())
}

fn labels(pool: &PveMachinePool, owner: &MachinePool) -> BTreeMap<String, String> {
    let ours = (POOL_LABEL, capi::label_value(&pool.name_any()));
    let own = pool_labels(owner).into_iter().chain([ours]).map(|(key, value)| (key.to_owned(), value));
    capi::inherited_labels(pool).into_iter().chain(own).collect()
}

fn refusal(error: kube::Error) -> Result<Refusal> {
    match &error {
        kube::Error::Api(status) if [400, 403, 422].iter().any(|code| has_code(&error, *code)) => {
            Ok(Some(status.message.clone()))
        }
        _ => Err(error.into()),
    }
}
