//! Making, checking and replacing the cluster's load balancer, as [`crate::load_balancer::plan`] says. Its VM is a
//! PveMachine, which the machine controller looks after like any other.

mod check;

use std::time::Duration;

use jiff::Timestamp;
use kube::{Resource, ResourceExt};
use serde_json::json;

use self::check::Checker;
use crate::{
    api::{
        ConditionType, PveCluster, PveMachine, Reason, State,
        cluster::{LoadBalancer, RecentFailure},
        conditions::find,
        machine::OnFailure,
    },
    controllers::shared::{
        Context, Next, Result,
        caches::beside,
        load_balancer::{address, backends, config},
        objects::{self, is_deleting, key, record_of},
    },
    datacenter::Datacenter,
    load_balancer::{
        Config, Health,
        endpoint::socket_address,
        health::{CHECK_AGAIN, PATIENCE},
        machine::{is_load_balancer, name, object},
        machine_spec,
        plan::{Action, Existing, TEMPLATE, plan},
    },
    time::after,
    vm::record::Stage,
};

/// What a pass has found of the load balancer.
pub struct Report {
    pub state: State,
    pub next: Next,
    pub failure: Option<Failure>,
}

impl From<State> for Report {
    fn from(state: State) -> Self {
        Self { state, next: None, failure: None }
    }
}

/// A load balancer that has been given up.
pub struct Failure {
    pub entry: RecentFailure,
    /// Entries with this machine's name from this time on are about this VM, so it is not listed twice.
    pub since: Timestamp,
    /// It is to be removed, once the failure is listed.
    pub replace: bool,
}

/// Takes the next step for the cluster's load balancer. `None` if the cluster wants none.
pub async fn reconcile(
    context: &Context,
    cluster: &PveCluster,
    datacenter: Result<&Datacenter, &State>,
) -> Result<Option<Report>> {
    let Some(settings) = &cluster.spec.load_balancer else {
        if beside(&context.caches.pve_machines, cluster, &name(cluster)).is_some() {
            remove(context, cluster).await?;
        }
        return Ok(None);
    };
    let wanted = address(context, cluster).await?.and(config(context, cluster, &backends(context, cluster)));
    Ok(Some(match wanted {
        Ok(wanted) => provide(context, cluster, settings, datacenter, &wanted).await?,
        Err(state) => state.into(),
    }))
}

pub async fn remove(context: &Context, cluster: &PveCluster) -> Result<()> {
    context.load_balancers.lock().remove(&key(cluster));
    let api = context.api::<PveMachine>(cluster);
    match api.get_opt(&name(cluster)).await? {
        Some(machine) if is_load_balancer(&machine) && !is_deleting(&machine) => {
            objects::delete(&api, &machine.name_any()).await
        }
        _ => Ok(()),
    }
}

async fn provide(
    context: &Context,
    cluster: &PveCluster,
    settings: &LoadBalancer,
    datacenter: Result<&Datacenter, &State>,
    wanted: &Config,
) -> Result<Report> {
    let (api, name) = (context.api::<PveMachine>(cluster), name(cluster));
    let mut machine = api.get_opt(&name).await?;
    if let Some(machine) = &mut machine {
        if !is_load_balancer(machine) {
            return Ok(
                State::invalid(format!("loadBalancer: another PveMachine has its name, {name}")).into()
            );
        }
        // A restore from a backup may have dropped the owner reference.
        if machine.owner_references().is_empty() {
            let change = json!({"metadata": {"ownerReferences": [cluster.controller_owner_ref(&())]}});
            objects::patch(&api, machine, change).await?;
        }
    }
    let failures = cluster.status.as_ref().map_or(&[][..], |status| &status.recent_failures);
    let action = plan(machine.as_ref().map(|machine| existing(machine, settings)), failures, context.now());
    // What is known of its health is kept only from one check to the next.
    let health = context.load_balancers.lock().remove(&key(cluster));
    Ok(match (action, machine) {
        (Action::Wait(state, next), _) => Report { next, ..state.into() },
        (Action::Create, _) | (_, None) => {
            api.create(&Default::default(), &object(cluster, settings)).await?;
            creating().into()
        }
        (Action::RemoveOutdated, _) => {
            remove(context, cluster).await?;
            State::new(Reason::LoadBalancerReplacing, "its spec has changed").into()
        }
        (Action::GiveUp(state), Some(machine)) => give_up(&machine, settings, state, context.now()),
        (Action::CheckHealth, Some(machine)) => {
            let (report, is_dead) =
                check_health(context, cluster, &machine, datacenter, wanted, health).await;
            if is_dead { give_up(&machine, settings, report.state, context.now()) } else { report }
        }
    })
}

/// The report of a check, and whether the load balancer has not served for too long.
async fn check_health(
    context: &Context,
    cluster: &PveCluster,
    machine: &PveMachine,
    datacenter: Result<&Datacenter, &State>,
    wanted: &Config,
    health: Option<Health>,
) -> (Report, bool) {
    let (Ok(Some(record)), Ok(endpoint)) = (record_of(machine), socket_address(&cluster.spec)) else {
        return (creating().into(), false);
    };
    let mut health = health.filter(|health| health.uuid == record.uuid).unwrap_or(Health::new(record.uuid));
    let checked = match datacenter {
        Ok(datacenter) => {
            let checker = Checker { context, datacenter, record: &record, endpoint, wanted };
            checker.check(&mut health).await.map_err(State::from)
        }
        Err(state) => Err(state.clone()),
    };
    let (state, next) = match checked {
        Ok(()) => (health.state(), health.next_in(wanted, context.now())),
        Err(trouble) => (health.note_outage(trouble), CHECK_AGAIN),
    };
    let timeouts = machine.spec.settings.timeouts.as_ref();
    let bootstrap = timeouts.and_then(|timeouts| timeouts.bootstrap.as_ref()?.duration().ok());
    let is_dead = health.is_dead(bootstrap.unwrap_or(PATIENCE).min(PATIENCE));
    context.load_balancers.lock().insert(key(cluster), health);
    (Report { next: Some(next), ..state.into() }, is_dead)
}

fn existing(machine: &PveMachine, settings: &LoadBalancer) -> Existing {
    let ready = machine.status.as_ref().and_then(|status| find(&status.conditions, ConditionType::Ready));
    let (attempt, wanted) =
        (record_of(machine).ok().flatten().and_then(|record| record.vm), machine_spec(settings));
    Existing {
        ready: ready.and_then(State::of).unwrap_or_else(creating),
        stage: attempt.as_ref().map_or(Stage::Placed, |attempt| attempt.stage),
        has_booted: attempt.is_some_and(|attempt| attempt.boot.is_some()),
        is_deleting: is_deleting(machine),
        is_current: (&machine.spec.source, &machine.spec.settings) == (&wanted.source, &wanted.settings),
    }
}

fn give_up(machine: &PveMachine, settings: &LoadBalancer, state: State, now: Timestamp) -> Report {
    let status = machine.status.clone().unwrap_or_default();
    let entry = RecentFailure {
        template: Some(TEMPLATE.into()),
        host: status.vm.map(|vm| vm.host).unwrap_or_default(),
        ..RecentFailure::new(machine.name_any(), &state, status.bootstrap.as_ref(), now)
    };
    // Times are stored in whole seconds, and the last load balancer may have been listed in the second that this
    // one was made in.
    let since =
        after(machine.creation_timestamp().map_or(now, |time| time.0), Duration::from_secs(1)).min(now);
    let replace =
        settings.machine.as_ref().and_then(|machine| machine.settings.on_failure) != Some(OnFailure::Keep);
    Report { failure: Some(Failure { entry, since, replace }), ..state.into() }
}

fn creating() -> State {
    State::new(Reason::VMCreating, "the load balancer's VM")
}
