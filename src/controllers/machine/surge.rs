//! Having Cluster API replace a healthy machine that cannot migrate, the new one first.
//!
//! No owner has a way to ask for that, so each is given what starts its own rolling replacement. The displaced value is
//! kept in an annotation, and is put back if the host is uncordoned in time.

use std::time::Duration;

use kube::ResourceExt;
use serde_json::{Value, json};

use super::owners::Owners;
use crate::{
    api::{PveMachine, REPLACING_ANNOTATION, conditions::find, names::Name},
    capi::{self, Machine, MachineDeployment},
    controllers::shared::{
        Context, Next, Result,
        caches::in_cluster,
        objects::{self, annotation, is_deleting},
    },
};

/// The control planes that roll a machine whose `cloned-from` annotations differ from their template.
const ROLLING_CONTROL_PLANES: [&str; 3] = ["KubeadmControlPlane", "KThreesControlPlane", "RKE2ControlPlane"];
const POLL_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub enum Replacer {
    /// It counts a member that has the annotation as outdated.
    Pool,
    ControlPlane,
    /// Its MachineSet makes another as soon as it no longer selects the Machine.
    Deployment,
}

impl Replacer {
    pub fn of(owners: &Owners, object: &PveMachine) -> Result<Self, &'static str> {
        let (machine, labels) = (&owners.machine, owners.machine.labels());
        let is_owned_by = |kinds: &[&str]| {
            machine.owner_references().iter().any(|owner| kinds.contains(&owner.kind.as_str()))
        };
        if owners.pool.is_some() {
            Ok(Self::Pool)
        } else if is_owned_by(&ROLLING_CONTROL_PLANES)
            && annotation(object, capi::CLONED_FROM_KIND_ANNOTATION).is_some()
        {
            Ok(Self::ControlPlane)
        } else if is_owned_by(&["MachineSet"]) && labels.contains_key(capi::DEPLOYMENT_NAME_LABEL) {
            Ok(Self::Deployment)
        } else {
            Err(
                "its owner cannot be asked for a new machine first, so delete the Machine yourself when it suits",
            )
        }
    }
}

/// Asks for the replacement, or takes the request back.
pub async fn follow(
    context: &Context,
    object: &mut PveMachine,
    owners: &Owners,
    is_wanted: bool,
) -> Result<Next> {
    let Ok(replacer) = Replacer::of(owners, object) else { return Ok(None) };
    let displaced = annotation(object, REPLACING_ANNOTATION).map(str::to_owned);
    let kind = annotation(object, capi::CLONED_FROM_KIND_ANNOTATION).unwrap_or_default();
    let annotations = match (replacer, displaced, is_wanted) {
        (Replacer::Deployment, ..) => return follow_in_deployment(context, &owners.machine, is_wanted).await,
        (Replacer::ControlPlane, Some(_), true) | (Replacer::ControlPlane, None, false) => {
            return wake_control_plane(context, &owners.machine, is_wanted).await;
        }
        (Replacer::Pool, Some(_), true) | (Replacer::Pool, None, false) => return Ok(None),
        (Replacer::Pool, ..) => json!({REPLACING_ANNOTATION: is_wanted.then_some("")}),
        (Replacer::ControlPlane, None, _) if offers_cordoned_domain(owners) => return Ok(Some(POLL_EVERY)),
        (Replacer::ControlPlane, None, _) => {
            json!({REPLACING_ANNOTATION: kind, capi::CLONED_FROM_KIND_ANNOTATION: format!("Drained{kind}")})
        }
        (Replacer::ControlPlane, Some(kind), _) => {
            json!({REPLACING_ANNOTATION: null, capi::CLONED_FROM_KIND_ANNOTATION: kind})
        }
    };
    objects::patch(&context.api(object), object, json!({"metadata": {"annotations": annotations}})).await?;
    Ok(Some(POLL_EVERY))
}

/// A control plane watches its Machines and not their infrastructure, so the Machine is touched until it is outdated.
async fn wake_control_plane(context: &Context, cached: &Machine, is_wanted: bool) -> Result<Next> {
    let is_outdated =
        find(cached.conditions(), "UpToDate").is_some_and(|condition| condition.status == "False");
    if is_deleting(cached) || (is_wanted && is_outdated) {
        return Ok(None);
    }
    // The value changes twice a minute, so that the touch which wakes this machine too does not repeat at once.
    let stamp = is_wanted.then(|| (context.now().as_second() / 30).to_string());
    if annotation(cached, REPLACING_ANNOTATION) != stamp.as_deref() {
        let change = json!({"metadata": {"annotations": {REPLACING_ANNOTATION: stamp}}});
        objects::patch(&context.api(cached), &mut cached.clone(), change).await?;
    }
    Ok(is_wanted.then_some(POLL_EVERY))
}

/// Whether the Cluster has yet to learn that a failure domain is closed. Its control plane would put the new machine there.
fn offers_cordoned_domain(owners: &Owners) -> bool {
    let spec = &owners.pve_cluster.spec;
    let is_cordoned = |host: &Name| spec.maintenance.iter().any(|entry| entry.host.is(host.as_str()));
    let closed = || spec.failure_domains.iter().filter(|domain| domain.hosts.iter().all(is_cordoned));
    let mut offered = owners.cluster.status.iter().flat_map(|status| &status.failure_domains);
    offered.any(|offer| offer.control_plane && closed().any(|domain| domain.name == offer.name))
}

async fn follow_in_deployment(context: &Context, cached: &Machine, is_wanted: bool) -> Result<Next> {
    let (api, displaced) = (context.api::<Machine>(cached), annotation(cached, REPLACING_ANNOTATION));
    let relabel = async |hash: Option<&str>, displaced: Option<&str>| {
        let change: Value = json!({"metadata": {"labels": {capi::TEMPLATE_HASH_LABEL: hash}, "annotations": {REPLACING_ANNOTATION: displaced}}});
        objects::patch(&api, &mut cached.clone(), change).await
    };
    if is_deleting(cached) || (!is_wanted && displaced.is_none()) {
        return Ok(None);
    }
    if !is_wanted {
        relabel(displaced, None).await?;
        return Ok(None);
    }
    let name = &cached.labels()[capi::DEPLOYMENT_NAME_LABEL];
    let Some(deployment) = context.api::<MachineDeployment>(cached).get_opt(name).await? else {
        return Ok(None);
    };
    let may_surge = deployment.spec.may_surge();
    if let Some(hash) = cached.labels().get(capi::TEMPLATE_HASH_LABEL).filter(|_| may_surge) {
        relabel(None, Some(hash)).await?;
        return Ok(Some(POLL_EVERY));
    }
    let serves = |other: &Machine| {
        other.labels().get(capi::DEPLOYMENT_NAME_LABEL) == Some(name)
            && other.name_any() != cached.name_any()
            && !is_deleting(other)
            && find(other.conditions(), "Available").is_some_and(|condition| condition.status == "True")
    };
    let machines = in_cluster(&context.caches.machines, cached.namespace(), &cached.spec.cluster_name);
    let others = machines.iter().filter(|other| serves(other)).count();
    if others + usize::from(!may_surge) < deployment.spec.replicas {
        return Ok(Some(POLL_EVERY));
    }
    // Cluster API drains the Node, within its disruption budgets.
    objects::delete(&api, &cached.name_any()).await?;
    Ok(None)
}
