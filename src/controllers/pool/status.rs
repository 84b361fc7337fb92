//! The one place where the pool controller writes status, and the Event for what changed in it.

use kube::Resource;

use super::Ending;
use crate::{
    api::{
        ConditionType, Initialization, PveMachine, PveMachinePool,
        conditions::{Conditions, find, is_ready},
        pool::{PoolFailure, PoolProgress, PoolState},
    },
    controllers::shared::{Context, Result, objects},
};

pub(super) async fn write(
    context: &Context,
    pool: &mut PveMachinePool,
    ending: &Result<Ending>,
) -> Result<()> {
    let (decision, state) = match ending {
        Ok(Ending::Gone) => return Ok(()),
        Ok(Ending::Paused) => return objects::show_paused(context, pool, |it| &mut it.conditions).await,
        Ok(Ending::Reached(decision, state)) => (Some(decision), state.clone()),
        Err(error) => match error.state() {
            // Its members are as ready as they were.
            Some(state) if pool.status.as_ref().is_some_and(|status| is_ready(&status.conditions)) => {
                (None, PoolState::Progress(PoolProgress::Ready, state.to_string()))
            }
            Some(state) => (None, PoolState::Failure(PoolFailure::KubernetesError, state.detail)),
            None => return Ok(()),
        },
    };
    let (generation, now) = (pool.metadata.generation, context.now());
    let (reason, message) = (state.reason(), state.message());
    let old = objects::update_status(&context.api(pool), pool, |status| {
        if let Some(decision) = decision {
            // Cluster API stops following a pool that is not `ready`, so that field never turns false again.
            if decision.view.owner.is_some() {
                status.ready = true;
                status.initialization = Some(Initialization { provisioned: true });
            }
            status.replicas = decision.members.iter().filter(|member| member.has_started).count() as u32;
        }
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
