//! The VMs that were left on dead hosts. Each is destroyed when its host is back, by the same pass as any other VM, and
//! only then are its addresses freed.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use crate::{
    api::{ABANDON_ANNOTATION, PveCluster, PveMachine, State, cluster::StrandedVm, conditions::one_line},
    controllers::shared::{
        Context, Error, Next, Result,
        addresses::{self, Holder},
        nodes,
        objects::{self, annotation, record_of},
    },
    datacenter::Datacenter,
    vm::{Goal, Record, RecordStore, pass::Pass, record::Attempt, stranded::Stranded},
};

/// What a VM waits for, and when to look again.
type Wait = (String, Next);

#[derive(Default)]
pub struct Report {
    pub waiting: Vec<StrandedVm>,
    pub next: Next,
}

pub async fn reconcile(
    context: &Context,
    cluster: &mut PveCluster,
    datacenter: &Result<Arc<Datacenter>, State>,
) -> Result<Report> {
    let mut report = Report::default();
    for found in Stranded::all_of(cluster).collect::<Vec<_>>() {
        let mut stranded = match found {
            Ok(stranded) => stranded,
            Err(note) => {
                context.events.warning(cluster, "RecordInvalid", &note).await;
                continue;
            }
        };
        let wait = match (&stranded.record.vm, datacenter) {
            (None, _) => None,
            (Some(attempt), _) if is_abandoned(cluster, attempt) => {
                abandon(context, cluster, &stranded, attempt).await?
            }
            (Some(_), Err(state)) => Some((state.to_string(), None)),
            (Some(_), Ok(datacenter)) => remove(context, cluster, datacenter, &mut stranded).await?,
        };
        match wait.zip(stranded.record.vm.as_ref()) {
            Some(((message, next), attempt)) => {
                report.waiting.push(listed(&stranded, attempt, &message));
                report.next = report.next.into_iter().chain(next).min();
            }
            None => forget(context, cluster, &stranded).await?,
        }
    }
    Ok(report)
}

/// Gives `None` once nothing is left in Proxmox.
async fn remove(
    context: &Context,
    cluster: &mut PveCluster,
    datacenter: &Arc<Datacenter>,
    stranded: &mut Stranded,
) -> Result<Option<Wait>> {
    let snapshot = match datacenter.inventory().await {
        Ok(snapshot) => snapshot,
        Err(error) => return Ok(Some((State::from(error).to_string(), None))),
    };
    if let Some(attempt) = &stranded.record.vm
        && let Some(host) = attempt.dead_host(&snapshot.inventory)
    {
        let message = format!(
            "waiting for {host} to come back. If it never will, annotate the PveCluster with {ABANDON_ANNOTATION}={}",
            attempt.at.host
        );
        return Ok(Some((message, None)));
    }
    if let Some(wait) = wait_for_machine(context, cluster, stranded).await? {
        return Ok(Some(wait));
    }
    let (key, mut record) = (stranded.key(), stranded.record.clone());
    let mut poll_state = context.poll_states.lock().remove(&key).unwrap_or_default();
    let pass = Pass { datacenter, goal: Goal::Gone, record: &mut record, poll_state: &mut poll_state };
    let outcome = pass.run(&mut Store { context, cluster, stranded }).await;
    // Reservations go by the machine's name, which a new machine may have by now.
    context.datacenters().forget(&record.owner);
    (context.datacenters().environment.wake)(&record.owner);
    let Some(rest) = outcome?.rest else {
        context
            .events
            .normal(cluster, "StrandedVMRemoved", &format!("the VM of {} is gone", stranded.machine()))
            .await;
        return Ok(None);
    };
    context.poll_states.lock().insert(key, poll_state);
    Ok(Some((rest.state.map(|state| state.to_string()).unwrap_or_default(), rest.wake_in)))
}

/// Until the PveMachine has gone, it may not have handed its claims over.
async fn wait_for_machine(
    context: &Context,
    cluster: &PveCluster,
    stranded: &Stranded,
) -> Result<Option<Wait>> {
    let namesake = context.api::<PveMachine>(cluster).get_opt(stranded.machine()).await?;
    let uuid_of = |machine: &PveMachine| Some(record_of(machine).ok()??.uuid);
    let is_there = namesake.as_ref().and_then(uuid_of) == Some(stranded.record.uuid);
    Ok(is_there.then(|| ("its PveMachine is still there, and looks after it".into(), None)))
}

/// A person gives up on all the cluster's stranded VMs, or on those of the hosts that the annotation lists.
fn is_abandoned(cluster: &PveCluster, attempt: &Attempt) -> bool {
    let mut values = annotation(cluster, ABANDON_ANNOTATION).into_iter().flat_map(|text| text.split(','));
    values.any(|value| {
        ["true", attempt.at.host.as_str()].iter().any(|name| value.trim().eq_ignore_ascii_case(name))
    })
}

async fn abandon(
    context: &Context,
    cluster: &PveCluster,
    stranded: &Stranded,
    attempt: &Attempt,
) -> Result<Option<Wait>> {
    if let Some(wait) = wait_for_machine(context, cluster, stranded).await? {
        return Ok(Some(wait));
    }
    let (holder, vm) = (Holder::stranded(stranded.record.uuid), attempt.at.to_string());
    for name in &stranded.claims {
        addresses::mark_abandoned(context, cluster, &holder, name, &vm).await?;
    }
    let note = format!(
        "{vm} is left behind, and its addresses stay claimed. `capve orphans` lists it if its host comes back"
    );
    context.events.warning(cluster, "Abandoned", &note).await;
    Ok(None)
}

async fn forget(context: &Context, cluster: &mut PveCluster, stranded: &Stranded) -> Result<()> {
    // A guest that started again with its host has registered its Node anew.
    if let (Some(owner), None) = (context.caches.cluster_of(cluster), &stranded.record.vm) {
        nodes::delete_by_provider_id(&context.api(cluster), &owner, &stranded.record.provider_id()).await;
    }
    for name in &stranded.claims {
        addresses::release(context, cluster, &Holder::stranded(stranded.record.uuid), name).await?;
    }
    context.poll_states.lock().remove(&stranded.key());
    annotate(context, cluster, stranded.key(), Value::Null).await
}

async fn annotate(context: &Context, cluster: &mut PveCluster, key: String, value: Value) -> Result<()> {
    Ok(objects::patch(&context.api(cluster), cluster, json!({"metadata": {"annotations": {key: value}}}))
        .await?)
}

fn listed(stranded: &Stranded, attempt: &Attempt, message: &str) -> StrandedVm {
    StrandedVm {
        machine: stranded.machine().to_owned(),
        host: attempt.at.host.to_string(),
        id: attempt.at.vmid.0,
        // The API server keeps whole seconds, and an equal status must compare equal.
        since: Time(jiff::Timestamp::from_second(stranded.since.as_second()).unwrap_or(stranded.since)),
        addresses: attempt.leases.iter().map(|given| given.address.addr().to_string()).collect(),
        message: one_line(message),
    }
}

/// Stores the record in the PveCluster's annotation.
struct Store<'a> {
    context: &'a Context,
    cluster: &'a mut PveCluster,
    stranded: &'a mut Stranded,
}

impl RecordStore for Store<'_> {
    type Error = Error;

    async fn save(&mut self, record: &Record) -> Result<()> {
        if *record != self.stranded.record {
            self.stranded.record = record.clone();
            annotate(self.context, self.cluster, self.stranded.key(), self.stranded.encode().into()).await?;
        }
        Ok(())
    }

    async fn warn(&mut self, warning: &str) {
        self.context.events.warning(self.cluster, "ProxmoxWarning", warning).await;
    }
}
