//! Having a failed machine replaced, as [`crate::remediation`] decides.

use std::{collections::BTreeMap, time::Duration};

use kube::ResourceExt;
use serde_json::json;

use super::{owners::Owners, record_store::AnnotationStore};
use crate::{
    api::{PveCluster, PveMachine, cluster::RecentFailure},
    capi::{self, Machine, MachineHealthCheck},
    controllers::shared::{
        Context, Result, credentials,
        objects::{self, annotation, is_externally_managed},
    },
    metrics::METRICS,
    remediation::{self, Fate, Obstacle, Schedule},
    vm::{Record, RecordStore, status::Failure},
};

/// Decides what becomes of the machine. A new failure is listed on the PveCluster, and the time of its replacement is
/// stored in the record.
pub async fn decide(
    context: &Context,
    machine: &mut PveMachine,
    owners: &Owners,
    failure: Option<&Failure>,
    record: &mut Record,
) -> Result<Fate> {
    let replace_at = match remediation::schedule(failure, record) {
        Schedule::Leave => record.replace_at,
        Schedule::Cancel => None,
        Schedule::Set(failure) => {
            let pause = list(context, machine, owners, failure, record).await?;
            Some(remediation::replacement_time(owners.is_control_plane(), pause, context.now()))
        }
    };
    if replace_at != record.replace_at {
        record.replace_at = replace_at;
        AnnotationStore::new(context, machine, credentials::name_in(&owners.pve_cluster))
            .save(record)
            .await?;
    }
    Ok(match Fate::of(failure, record, machine.spec.settings.on_failure, context.now()) {
        Fate::Replaced { wait, .. } => Fate::Replaced { wait, obstacle: obstacle(context, owners).await? },
        fate => fate,
    })
}

/// Sets or withdraws our annotations on the Machine.
pub async fn tell_cluster_api(context: &Context, owners: &Owners, fate: Fate) -> Result<()> {
    let changes = BTreeMap::from_iter(fate.annotation_changes(|key| annotation(&*owners.machine, key)));
    if changes.is_empty() {
        return Ok(());
    }
    // The patch's precondition also keeps us from acting on a cached Machine that lacks its new Node.
    let mut machine = Machine::clone(&owners.machine);
    objects::patch(&context.api(&machine), &mut machine, json!({"metadata": {"annotations": changes}}))
        .await?;
    if changes.get(capi::REMEDIATE_ANNOTATION).is_some_and(Option::is_some) {
        tracing::info!("marked the Machine for replacement");
        METRICS.replaced();
    }
    Ok(())
}

/// Lists the failure on the PveCluster, and gives the pause that follows from the list. `None` if that cluster's
/// status is not ours to write.
async fn list(
    context: &Context,
    machine: &PveMachine,
    owners: &Owners,
    failure: &Failure,
    record: &Record,
) -> Result<Option<Duration>> {
    if is_externally_managed(&owners.pve_cluster) {
        return Ok(None);
    }
    let (api, template, now) = (context.api::<PveCluster>(machine), owners.template(machine), context.now());
    let report = record.boot().and_then(|boot| boot.report.as_ref());
    let entry = RecentFailure {
        owner: Some(owners.machine.name_any()).filter(|owner| *owner != machine.name_any()),
        template: template.clone(),
        host: record.vm.as_ref().map(|vm| vm.at.host.to_string()).unwrap_or_default(),
        cause: failure.cause.clone(),
        ..RecentFailure::new(machine.name_any(), &failure.state, report, now)
    };
    let since = machine.creation_timestamp().map_or(now, |time| time.0);
    let mut cluster = api.get(&owners.pve_cluster.name_any()).await?;
    objects::update_status(&api, &mut cluster, |status| {
        remediation::list(&mut status.recent_failures, entry, since)
    })
    .await?;
    Ok(Some(remediation::pause(
        &cluster.status.unwrap_or_default().recent_failures,
        template.as_deref(),
        now,
    )))
}

/// What keeps the request for a replacement from being acted on. A pool acts by itself.
async fn obstacle(context: &Context, owners: &Owners) -> Result<Option<Obstacle>> {
    if owners.pool.is_some() {
        return Ok(None);
    }
    if owners.machine.owner_references().iter().any(|owner| owner.kind == "TalosControlPlane") {
        return Ok(Some(Obstacle::TalosControlPlane));
    }
    let checks = context.api::<MachineHealthCheck>(&*owners.machine).list(&Default::default()).await?;
    Ok((!checks.iter().any(|check| check.covers(&owners.machine))).then_some(Obstacle::NoHealthCheck))
}
