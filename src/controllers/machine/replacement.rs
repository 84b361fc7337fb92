//! Having a machine replaced that failed after boot. It may have joined, so only Cluster API may do that.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::{keeper::RecordKeeper, lineage::Lineage};
use crate::{
    api::{PveCluster, PveMachine, cluster::RecentFailure, conditions::one_line, machine::OnFailure},
    capi::{self, Machine, MachineHealthCheck},
    controllers::{
        Context, Next, Result,
        cluster::is_externally_managed,
        credentials, failures,
        objects::{self, annotation},
    },
    metrics::METRICS,
    vm::{
        Keeper, Record,
        status::{Failure, Situation},
        time::{LONGEST_PAUSE, after, between},
    },
};

/// The value of the annotations that we set, so that we never remove a person's.
const OURS: &str = "capve";
/// MachineHealthChecks are not watched.
const RECHECK: Duration = Duration::from_secs(60);

/// Writes the machine's status, and sees to its replacement if it has failed.
pub async fn report(
    context: &Context,
    machine: &mut PveMachine,
    lineage: &Lineage,
    situation: Situation<'_>,
) -> Result<Next> {
    let (failure, mut record) = (situation.failure(), situation.record.clone());
    if schedule(context, machine, lineage, failure.as_ref(), &mut record).await? {
        RecordKeeper::new(context, machine, credentials::name_in(&lineage.pve_cluster)).save(&record).await?;
    }
    let fate = Fate::of(context, machine, lineage, failure.as_ref(), &record).await?;
    // The evidence is written first: a health check may delete the machine the moment it is asked to.
    let next = super::report::write(context, machine, &situation, fate.remark()).await?;
    fate.tell_cluster_api(context, lineage).await?;
    Ok(next.into_iter().chain(fate.next()).min())
}

/// Lists a new failure on the PveCluster, and sets the time of replacement. Says whether the record changed.
async fn schedule(
    context: &Context,
    machine: &PveMachine,
    lineage: &Lineage,
    failure: Option<&Failure>,
    record: &mut Record,
) -> Result<bool> {
    let Some(failure) = failure else {
        // A machine that never booted shows no failure while Proxmox is out of sight, without being mended.
        return Ok(record.boot().is_some() && record.replace_at.take().is_some());
    };
    if record.replace_at.is_some() {
        return Ok(false);
    }
    let now = context.now();
    let pause = if is_externally_managed(&lineage.pve_cluster) {
        // There is no list to count in, so every failure is taken for a repeat.
        LONGEST_PAUSE / 3
    } else {
        list(context, machine, lineage, failure, record, now).await?
    };
    // A cluster that lacks a control-plane machine cannot afford to wait.
    record.replace_at = Some(if lineage.is_control_plane() { now } else { after(now, pause) });
    Ok(true)
}

async fn list(
    context: &Context,
    machine: &PveMachine,
    lineage: &Lineage,
    failure: &Failure,
    record: &Record,
    now: Timestamp,
) -> Result<Duration> {
    let (api, template) = (context.api::<PveCluster>(machine), lineage.template(machine));
    let entry = RecentFailure {
        machine: machine.name_any(),
        template: template.clone(),
        host: record.vm.as_ref().map(|vm| vm.at.host.to_string()).unwrap_or_default(),
        time: Time(now),
        count: 1,
        reason: failure.state.reason.to_string(),
        cause: failure.cause.clone(),
        message: one_line(&failure.state.detail),
    };
    let since = machine.creation_timestamp().map_or(now, |time| time.0);
    let mut cluster = api.get(&lineage.pve_cluster.name_any()).await?;
    objects::update_status(&api, &mut cluster, |status| {
        failures::list(&mut status.recent_failures, entry, since)
    })
    .await?;
    Ok(failures::pause(&cluster.status.unwrap_or_default().recent_failures, template.as_deref(), now))
}

/// What becomes of a machine.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Lives,
    Spared,
    Kept,
    Replaced { wait: Duration, covered: bool },
}

impl Fate {
    async fn of(
        context: &Context,
        machine: &PveMachine,
        lineage: &Lineage,
        failure: Option<&Failure>,
        record: &Record,
    ) -> Result<Self> {
        Ok(match (failure, record.replace_at) {
            (_, None) => Self::Lives,
            _ if machine.spec.settings.on_failure == Some(OnFailure::Keep) => Self::Kept,
            (Some(Failure { spared: true, .. }), _) => Self::Spared,
            (_, Some(at)) => Self::Replaced {
                wait: between(context.now(), at),
                covered: is_covered(context, lineage).await?,
            },
        })
    }

    fn remark(self) -> Option<&'static str> {
        match self {
            Self::Spared => Some("it has a Node, so it is not replaced"),
            Self::Kept => Some("it is kept, as onFailure says"),
            Self::Replaced { covered: false, .. } => Some(
                "no MachineHealthCheck covers the Machine, so nothing replaces it: add one, or delete the Machine",
            ),
            Self::Replaced { wait, .. } if !wait.is_zero() => {
                Some("others like it failed before, so it is replaced after a pause")
            }
            Self::Replaced { .. } | Self::Lives => None,
        }
    }

    fn next(self) -> Next {
        match self {
            Self::Replaced { wait, .. } if !wait.is_zero() => Some(wait.min(RECHECK)),
            Self::Replaced { covered: false, .. } => Some(RECHECK),
            _ => None,
        }
    }

    /// Sets or withdraws our annotations on the Machine.
    async fn tell_cluster_api(self, context: &Context, lineage: &Lineage) -> Result<()> {
        let wanted = [
            (capi::REMEDIATE_ANNOTATION, matches!(self, Self::Replaced { wait: Duration::ZERO, .. })),
            (capi::SKIP_REMEDIATION_ANNOTATION, self == Self::Kept),
        ];
        let change = |(key, wanted): (&str, bool)| match (annotation(&*lineage.machine, key), wanted) {
            (None, true) => Some((key.to_owned(), Value::from(OURS))),
            (Some(OURS), false) => Some((key.to_owned(), Value::Null)),
            _ => None,
        };
        let changes: Map<_, _> = wanted.into_iter().filter_map(change).collect();
        if !changes.is_empty() {
            let condemns = changes.get(capi::REMEDIATE_ANNOTATION).is_some_and(Value::is_string);
            // The precondition also keeps us from acting on a cached Machine that lacks its new Node.
            let mut machine = Machine::clone(&lineage.machine);
            objects::patch(
                &context.api(&machine),
                &mut machine,
                json!({"metadata": {"annotations": changes}}),
            )
            .await?;
            if condemns {
                tracing::info!("marked the Machine for replacement");
                METRICS.replaced();
            }
        }
        Ok(())
    }
}

/// Whether something acts on the request for replacement. A pool does so by itself.
async fn is_covered(context: &Context, lineage: &Lineage) -> Result<bool> {
    if lineage.pool.is_some() {
        return Ok(true);
    }
    let checks = context.api::<MachineHealthCheck>(&*lineage.machine).list(&Default::default()).await?;
    Ok(checks.iter().any(|check| check.covers(&lineage.machine)))
}
