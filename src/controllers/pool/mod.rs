//! The PveMachinePool controller: it makes and removes PveMachines as [`crate::pool`] plans.

mod members;
mod view;
pub(super) mod wakes;

use std::{collections::HashSet, time::Duration};

use kube::{Resource, ResourceExt};
use serde_json::json;

use self::view::{Freshness, View};
use super::{
    Context, Next, Result,
    objects::{self, annotation, is_deleting},
};
use crate::{
    api::{
        ConditionType, FINALIZER, Initialization, PveMachine, PveMachinePool, RECORD_ANNOTATION,
        conditions::{Conditions, find},
        pool::{PoolFailure, PoolProgress, PoolState},
    },
    pool::{Member, Phase, Plan, Record, Removal, plan, summary},
    vm::time::between,
};

/// How soon to look again at what no watch may tell of.
const UNWATCHED: Duration = Duration::from_secs(10);

pub async fn reconcile(cached: &PveMachinePool, context: &Context) -> Result<Next> {
    let api = context.api::<PveMachinePool>(cached);
    let Some(mut pool) = api.get_opt(&cached.name_any()).await? else { return Ok(None) };
    // The caches serve for the status. Whatever cannot be taken back is decided again from live reads.
    let mut course = Course::of(context, &pool, Freshness::Cached).await?;
    if course.as_ref().is_some_and(|course| course.is_grave(&pool)) {
        course = Course::of(context, &pool, Freshness::Live).await?;
    }
    let Some(course) = course else {
        let (generation, now) = (pool.metadata.generation, context.now());
        objects::update_status(&api, &mut pool, |status| {
            Conditions { list: &mut status.conditions, generation, now }.set_paused(true)
        })
        .await?;
        return Ok(None);
    };
    let Course { view, members, plan, .. } = &course;
    if is_deleting(&pool) && members.is_empty() {
        objects::set_finalizer(&api, &mut pool, FINALIZER, false).await?;
        return Ok(None);
    }
    if view.owner.is_none() && !is_deleting(&pool) {
        let detail = "no MachinePool has this as its infrastructureRef";
        report(
            context,
            &mut pool,
            &course,
            PoolState::Progress(PoolProgress::WaitingForOwner, detail.into()),
        )
        .await?;
        return Ok(None);
    }

    if !is_deleting(&pool) {
        objects::set_finalizer(&api, &mut pool, FINALIZER, true).await?;
    }
    publish(context, &mut pool, &course).await?;
    let refusal = match members::make(context, &pool, view, &course.record, plan.make).await? {
        None => members::refresh(context, &pool, view).await?,
        refusal => refusal,
    };
    let is_unwatched = refusal.is_some() || is_deleting(&pool);
    let state = match (refusal, &view.blueprint) {
        (Some(words), _) => PoolState::Failure(PoolFailure::MachinesRefused, words),
        (_, Err(words)) => PoolState::Failure(PoolFailure::InvalidConfiguration, words.clone()),
        _ => match summary(view.goal.replicas, members) {
            PoolState::Progress(_, detail) if is_deleting(&pool) => {
                PoolState::Progress(PoolProgress::Deleting, detail)
            }
            state => state,
        },
    };
    // The evidence is written before the members that it comes from are removed.
    report(context, &mut pool, &course, state).await?;
    members::remove(context, &pool, view, &plan.remove).await?;
    Ok(course.next(context).into_iter().chain(is_unwatched.then_some(UNWATCHED)).min())
}

/// What a pass has seen, and what it means to do.
struct Course {
    view: View,
    members: Vec<Member>,
    record: Record,
    plan: Plan,
}

impl Course {
    /// `None` while the pool is paused.
    async fn of(context: &Context, pool: &PveMachinePool, freshness: Freshness) -> Result<Option<Self>> {
        let Some(view) = View::of(context, pool, freshness).await? else { return Ok(None) };
        let now = context.now();
        let members = view.members(now);
        let mut record = Record::load(annotation(pool, RECORD_ANNOTATION));
        record.note_members(&members);
        let plan = plan(view.goal, &members, record.pause(now).is_zero());
        if plan.remove.iter().any(|(_, why)| *why == Removal::Unhealthy) {
            record.note_round(now);
        }
        let make = if view.blueprint().is_some() { plan.make } else { 0 };
        Ok(Some(Self { view, members, record, plan: Plan { make, ..plan } }))
    }

    /// Whether it makes, changes or removes anything. Cluster API deletes the Node of a providerID that we drop.
    fn is_grave(&self, pool: &PveMachinePool) -> bool {
        let listed: HashSet<_> = self.view.provider_ids().into_iter().collect();
        self.plan != Plan::default()
            || (is_deleting(pool) && self.members.is_empty())
            || !pool.spec.provider_id_list.iter().all(|id| listed.contains(id))
            || self.view.strays().next().is_some()
            || members::refreshments(pool, &self.view).next().is_some()
    }

    fn next(&self, context: &Context) -> Next {
        let now = context.now();
        let waits = self.members.iter().filter_map(|member| match member.phase {
            Phase::Unhealthy => Some(self.record.pause(now)),
            _ => member.deadline.map(|deadline| between(now, deadline)),
        });
        waits.min()
    }
}

/// Stores the record and the providerIDs. A member is listed until it is gone, so that its Node is drained first.
async fn publish(context: &Context, pool: &mut PveMachinePool, course: &Course) -> Result<()> {
    let ids = course.view.provider_ids();
    if ids != pool.spec.provider_id_list || course.record != Record::load(annotation(pool, RECORD_ANNOTATION))
    {
        let change = json!({
            "metadata": {"annotations": {RECORD_ANNOTATION: course.record.encode()}},
            "spec": {"providerIDList": ids},
        });
        objects::patch(&context.api(pool), pool, change).await?;
    }
    Ok(())
}

async fn report(
    context: &Context,
    pool: &mut PveMachinePool,
    course: &Course,
    state: PoolState,
) -> Result<()> {
    let (generation, now) = (pool.metadata.generation, context.now());
    let (reason, message) = (state.reason(), state.message());
    let old = objects::update_status(&context.api(pool), pool, |status| {
        // Cluster API stops following a pool that is not `ready`, so it never turns back.
        if course.view.owner.is_some() {
            status.ready = true;
            status.initialization = Some(Initialization { provisioned: true });
        }
        status.replicas = course.members.iter().filter(|member| member.has_started).count() as u32;
        status.infrastructure_machine_kind = Some(PveMachine::kind(&()).into());
        let mut conditions = Conditions { list: &mut status.conditions, generation, now };
        conditions.set_raw(ConditionType::Ready, state.is_ready(), reason, message.clone());
        conditions.set_paused(false);
    })
    .await?;
    let old = find(&old.conditions, ConditionType::Ready);
    match state {
        PoolState::Failure(..) if old.is_none_or(|old| old.message != message) => {
            context.events.warning(&*pool, reason, &message).await;
        }
        PoolState::Progress(..) if old.is_none_or(|old| old.reason != reason) => {
            context.events.normal(&*pool, reason, &message).await;
        }
        _ => {}
    }
    Ok(())
}
