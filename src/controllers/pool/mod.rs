//! The PveMachinePool controller. It takes a `view` of the pool's members, has [`crate::pool`] plan, and makes and
//! removes PveMachines. Their VMs are the machine controller's work, so this one never waits for Proxmox.

mod members;
mod status;
mod view;
pub(super) mod wakes;

use std::{collections::HashSet, time::Duration};

use kube::ResourceExt;
use serde_json::json;

use self::view::{Freshness, View};
use super::shared::{
    Context, Next, Result, in_time,
    objects::{self, annotation, is_deleting},
};
use crate::{
    api::{
        FINALIZER, PveMachinePool, RECORD_ANNOTATION,
        pool::{PoolFailure, PoolProgress, PoolState},
    },
    pool::{Member, Phase, Plan, Record, Removal, plan, summary},
    time::between,
};

/// How soon to look again at what no watch may tell of.
const UNWATCHED: Duration = Duration::from_secs(10);

pub async fn reconcile(cached: &PveMachinePool, context: &Context) -> Result<Next> {
    let Some(mut pool) = context.api::<PveMachinePool>(cached).get_opt(&cached.name_any()).await? else {
        return Ok(None);
    };
    let ending = in_time(work(context, &mut pool)).await;
    let written = status::write(context, &mut pool, &ending).await;
    let ending = ending?;
    written?;

    // Members are removed only now that the status holds the evidence which came from them.
    let Ending::Reached(decision, state) = ending else { return Ok(None) };
    let removed = members::remove(context, &pool, &decision.view, &decision.plan.remove).await;
    context.events.on_error(&pool, removed).await?;
    let is_unwatched =
        is_deleting(&pool) || matches!(state, PoolState::Failure(PoolFailure::MachinesRefused, _));
    Ok(decision.next(context).into_iter().chain(is_unwatched.then_some(UNWATCHED)).min())
}

/// How the work of a pass ended.
enum Ending {
    Paused,
    /// The pool is cleaned up, and has no status to write.
    Gone,
    Reached(Box<Decision>, PoolState),
}

/// Everything but the status and the removal of members.
async fn work(context: &Context, pool: &mut PveMachinePool) -> Result<Ending> {
    // The caches serve for the status. Whatever cannot be taken back is decided again from live reads.
    let mut decision = Decision::of(context, pool, Freshness::Cached).await?;
    if decision.as_ref().is_some_and(|decision| decision.changes_anything(pool)) {
        decision = Decision::of(context, pool, Freshness::Live).await?;
    }
    let Some(decision) = decision.map(Box::new) else { return Ok(Ending::Paused) };
    let (api, Decision { view, members, record, plan, .. }) = (context.api(pool), &*decision);
    if is_deleting(pool) && members.is_empty() {
        objects::set_finalizer(&api, pool, FINALIZER, false).await?;
        return Ok(Ending::Gone);
    }
    if !is_deleting(pool) {
        if view.owner.is_none() {
            let detail = "no MachinePool has this as its infrastructureRef";
            return Ok(Ending::Reached(
                decision,
                PoolState::Progress(PoolProgress::WaitingForOwner, detail.into()),
            ));
        }
        objects::set_finalizer(&api, pool, FINALIZER, true).await?;
    }
    publish(context, pool, &decision).await?;
    let refusal = match members::make(context, pool, view, record, plan.make).await? {
        None => members::refresh(context, pool, view).await?,
        refusal => refusal,
    };
    let state = match (refusal, &view.blueprint) {
        (Some(words), _) => PoolState::Failure(PoolFailure::MachinesRefused, words),
        (_, Err(words)) => PoolState::Failure(PoolFailure::InvalidConfiguration, words.clone()),
        _ => match summary(view.goal.replicas, members) {
            PoolState::Progress(_, detail) if is_deleting(pool) => {
                PoolState::Progress(PoolProgress::Deleting, detail)
            }
            state => state,
        },
    };
    Ok(Ending::Reached(decision, state))
}

/// What a pass has seen, and what it means to do.
struct Decision {
    view: View,
    freshness: Freshness,
    members: Vec<Member>,
    record: Record,
    plan: Plan,
}

impl Decision {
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
        Ok(Some(Self { view, freshness, members, record, plan: Plan { make, ..plan } }))
    }

    /// Whether the pass would make, change or remove anything. Dropping a providerID counts, since Cluster API then
    /// deletes its Node.
    fn changes_anything(&self, pool: &PveMachinePool) -> bool {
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
        // Caches that lag may never show a member that comes and goes meanwhile, and then nothing wakes the pool.
        waits.chain(matches!(self.freshness, Freshness::Live).then_some(UNWATCHED)).min()
    }
}

/// Stores the record and the providerIDs. A member is listed until it is gone, so that its Node is drained first.
async fn publish(context: &Context, pool: &mut PveMachinePool, decision: &Decision) -> Result<()> {
    let ids = decision.view.provider_ids();
    if ids != pool.spec.provider_id_list
        || decision.record != Record::load(annotation(pool, RECORD_ANNOTATION))
    {
        let change = json!({
            "metadata": {"annotations": {RECORD_ANNOTATION: decision.record.encode()}},
            "spec": {"providerIDList": ids},
        });
        objects::patch(&context.api(pool), pool, change).await?;
    }
    Ok(())
}
