//! Addresses from Cluster API's IPAM. A claim is held for as long as a VM may use its address.

use kube::{ResourceExt, api::ObjectMeta};
use serde_json::json;

use super::{
    Context, Result,
    caches::beside,
    objects::{self, Object, annotation, has_finalizer, is_deleting},
};
use crate::{
    api::{
        ABANDONED_VM_ANNOTATION, ConditionType, FINALIZER, PveCluster, Reason, State, conditions,
        network::PoolRef,
    },
    capi::{self, Allocation, IpAddress, IpAddressClaim, IpAddressClaimSpec},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

/// The name of the claim for the cluster's control-plane endpoint.
pub fn endpoint_claim(cluster: &PveCluster) -> String {
    capi::derived_name(cluster, "endpoint")
}

/// The address of the claim `name`, which is made if it is missing.
pub async fn claim(
    context: &Context,
    owner: &impl Object,
    name: &str,
    pool: &PoolRef,
) -> Result<Result<Allocation, State>> {
    let api = context.api::<IpAddressClaim>(owner);
    let mut claim = match api.get_opt(name).await? {
        Some(claim) => claim,
        None => api.create(&Default::default(), &new_claim(owner, name, pool)).await?,
    };
    let source = format!("{} {}", pool.kind, pool.name);
    let waiting = |why: &str| Ok(Err(State::new(Reason::WaitingForAddress, format!("from {source}: {why}"))));
    if !is_available_to(&claim, owner) {
        return waiting(&format!("an earlier IPAddressClaim {name} is still there"));
    }
    if let Some(note) = abandonment(&claim).filter(|_| !is_owned_by(&claim, owner)) {
        return waiting(&note);
    }
    hold(context, owner, &mut claim).await?;
    let status = claim.status.unwrap_or_default();
    let address = match status.address_ref.filter(|reference| !reference.name.is_empty()) {
        Some(reference) => context.api::<IpAddress>(owner).get_opt(&reference.name).await?,
        None => None,
    };
    match (address, conditions::find(&status.conditions, ConditionType::Ready)) {
        (Some(address), _) => Ok(address.allocation()),
        (None, Some(ready)) if ready.status != "True" => {
            waiting(&format!("{}: {}", ready.reason, ready.message))
        }
        (None, _) => waiting(&format!("no IPAM provider has answered the IPAddressClaim {name} yet")),
    }
}

/// Takes back a claim whose address `owner` already uses, if a restore from a backup has left it without its owner.
pub async fn adopt(context: &Context, owner: &impl Object, name: &str) -> Result<()> {
    let cached = beside(&context.caches.claims, owner, name);
    match cached.filter(|claim| is_available_to(claim, owner) && !is_owned_by(claim, owner)) {
        // The write's precondition refuses it if the cache is behind.
        Some(claim) => hold(context, owner, &mut IpAddressClaim::clone(&claim)).await,
        None => Ok(()),
    }
}

/// Makes sure that the claim has its owner, so that it moves with it, and our finalizer.
async fn hold(context: &Context, owner: &impl Object, claim: &mut IpAddressClaim) -> Result<()> {
    let api = context.api::<IpAddressClaim>(owner);
    if !is_owned_by(claim, owner) {
        let others = claim.owner_references().iter().filter(|other| other.controller != Some(true));
        let owners: Vec<_> = others.cloned().chain(reference_to(owner)).collect();
        objects::patch(&api, claim, json!({"metadata": {"ownerReferences": owners}})).await?;
        let note = format!("the IPAddressClaim {} had lost its owner, and has it again", claim.name_any());
        context.events.normal(owner, "AddressClaimAdopted", &note).await;
    }
    // The finalizer keeps a foreground deletion, or a namespace's, from freeing a live VM's address. It is added in a
    // second write, since a create that arrived after the owner had gone would leave a claim that nothing removes.
    objects::set_finalizer(&api, claim, FINALIZER, true).await
}

/// Notes on the claim that the abandoned VM `vm` may still hold its address. [`release`] then leaves it in place.
pub async fn mark_abandoned(context: &Context, owner: &impl Object, name: &str, vm: &str) -> Result<()> {
    if let Some(mut claim) = own_claim(context, owner, name).await? {
        let change = json!({"metadata": {"annotations": {ABANDONED_VM_ANNOTATION: vm}}});
        objects::patch(&context.api(owner), &mut claim, change).await?;
    }
    Ok(())
}

/// Gives the address back, once `owner` no longer uses it. The claim of an abandoned VM is left for a person.
pub async fn release(context: &Context, owner: &impl Object, name: &str) -> Result<()> {
    let api = context.api::<IpAddressClaim>(owner);
    let Some(mut claim) = own_claim(context, owner, name).await? else { return Ok(()) };
    if let Some(note) = abandonment(&claim) {
        context.events.warning(owner, "AddressLeftClaimed", &note).await;
        objects::patch(&api, &mut claim, json!({"metadata": {"ownerReferences": null}})).await?;
        return objects::set_finalizer(&api, &mut claim, FINALIZER, false).await;
    }
    // The deletion comes first, since no late request can add a finalizer to what is being deleted.
    objects::delete(&api, name).await?;
    match api.get_opt(name).await? {
        Some(mut claim) => objects::set_finalizer(&api, &mut claim, FINALIZER, false).await,
        None => Ok(()),
    }
}

async fn own_claim(context: &Context, owner: &impl Object, name: &str) -> Result<Option<IpAddressClaim>> {
    let claim = context.api::<IpAddressClaim>(owner).get_opt(name).await?;
    Ok(claim.filter(|claim| has_finalizer(claim, FINALIZER) || is_owned_by(claim, owner)))
}

fn new_claim(owner: &impl Object, name: &str, pool: &PoolRef) -> IpAddressClaim {
    let cluster_name = capi::cluster_name(owner).unwrap_or_default().to_owned();
    IpAddressClaim {
        metadata: ObjectMeta {
            name: Some(name.into()),
            labels: Some(capi::inherited_labels(owner)),
            owner_references: Some(reference_to(owner).into_iter().collect()),
            ..ObjectMeta::default()
        },
        spec: IpAddressClaimSpec { cluster_name, pool_ref: pool.clone() },
        status: None,
    }
}

fn reference_to(owner: &impl Object) -> Option<OwnerReference> {
    Some(OwnerReference { block_owner_deletion: Some(true), ..owner.controller_owner_ref(&())? })
}

fn is_available_to(claim: &IpAddressClaim, owner: &impl Object) -> bool {
    !is_deleting(claim) && capi::cluster_name(claim) == capi::cluster_name(owner)
}

fn is_owned_by(claim: &IpAddressClaim, owner: &impl Object) -> bool {
    claim.owner_references().iter().any(|reference| Some(&reference.uid) == owner.meta().uid.as_ref())
}

/// What to tell a person of a claim whose VM was abandoned.
fn abandonment(claim: &IpAddressClaim) -> Option<String> {
    let (vm, name, namespace) =
        (annotation(claim, ABANDONED_VM_ANNOTATION)?, claim.name_any(), claim.namespace()?);
    Some(format!(
        "the IPAddressClaim {name} is kept, since {vm} was abandoned and may still use its address. \
         Once that VM is gone, run `kubectl -n {namespace} delete ipaddressclaim {name}`"
    ))
}
