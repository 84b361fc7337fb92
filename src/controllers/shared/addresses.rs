//! Addresses from Cluster API's IPAM. A claim is held for as long as a VM may use its address.
//!
//! An IPAM provider frees an address as soon as its claim is being deleted, whatever finalizers that has, and a
//! foreground deletion of an owner deletes its claims first. So a claim has an owner only until it is answered. From
//! then on an annotation names its holder, a label has `clusterctl move` take it along, and only we delete it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ObjectMeta},
};
use serde_json::json;
use uuid::Uuid;

use super::{
    Context, Result,
    caches::beside,
    objects::{self, Object, annotation, has_finalizer, is_deleting},
};
use crate::{
    api::{
        ABANDONED_VM_ANNOTATION, ConditionType, FINALIZER, HOLDER_ANNOTATION, PveCluster, Reason, State,
        conditions, network::PoolRef,
    },
    capi::{self, Allocation, IpAddress, IpAddressClaim, IpAddressClaimSpec},
};

/// Who holds a claim.
#[derive(Clone, PartialEq)]
pub struct Holder {
    /// `kind/name`.
    name: String,
    uid: Option<String>,
}

impl Holder {
    pub fn of<K: Object>(object: &K) -> Self {
        Self { name: format!("{}/{}", K::kind(&()), object.name_any()), uid: object.uid() }
    }

    /// The stranded VM of the machine `uuid`.
    pub fn stranded(uuid: Uuid) -> Self {
        Self { name: format!("VM/{uuid}"), uid: None }
    }

    fn holds(&self, claim: &IpAddressClaim) -> bool {
        match annotation(claim, HOLDER_ANNOTATION) {
            Some(name) => name == self.name,
            None => claim.owner_references().iter().any(|owner| Some(&owner.uid) == self.uid.as_ref()),
        }
    }
}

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
    if let Some(note) = abandonment(&claim).filter(|_| !Holder::of(owner).holds(&claim)) {
        return waiting(&note);
    }
    let status = claim.status.clone().unwrap_or_default();
    let address = match status.address_ref.filter(|reference| !reference.name.is_empty()) {
        Some(reference) => context.api::<IpAddress>(owner).get_opt(&reference.name).await?,
        None => None,
    };
    match (address, conditions::find(&status.conditions, ConditionType::Ready)) {
        (Some(address), _) => {
            hold(context, owner, &mut claim).await?;
            Ok(address.allocation())
        }
        (None, Some(ready)) if ready.status != "True" => {
            waiting(&format!("{}: {}", ready.reason, ready.message))
        }
        (None, _) => match size_if_exhausted(context, owner, pool).await {
            Some(size) => waiting(&format!(
                "the pool is exhausted, with all {size} addresses in use: add some to its spec.addresses"
            )),
            None => waiting(&format!("no IPAM provider has answered the IPAddressClaim {name} yet")),
        },
    }
}

/// The in-cluster IPAM provider says nothing on a claim that it cannot answer, but counts in the pool's status.
async fn size_if_exhausted(context: &Context, owner: &impl Object, pool: &PoolRef) -> Option<u64> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(&pool.api_group, "v1alpha2", &pool.kind));
    let api: Api<DynamicObject> = match pool.kind.as_str() {
        "InClusterIPPool" => Api::namespaced_with(context.kube.clone(), &owner.namespace()?, &kind),
        "GlobalInClusterIPPool" => Api::all_with(context.kube.clone(), &kind),
        _ => return None,
    };
    let counts = &api.get(&pool.name).await.ok()?.data["status"]["ipAddresses"];
    counts["total"].as_u64().filter(|_| counts["free"] == 0)
}

/// Looks after a claim whose address `owner` already uses. An earlier release, or a restore, may have left it unheld.
pub async fn adopt(context: &Context, owner: &impl Object, name: &str) -> Result<()> {
    match beside(&context.caches.claims, owner, name) {
        Some(claim) if is_deleting(&*claim) => {
            let note = format!(
                "the IPAddressClaim {name} was deleted, so its address may be given to another: replace this machine"
            );
            context.events.warning(owner, "AddressClaimDeleted", &note).await;
            Ok(())
        }
        // The write's precondition refuses it if the cache is behind.
        Some(claim) if is_available_to(&claim, owner) => {
            hold(context, owner, &mut IpAddressClaim::clone(&claim)).await
        }
        _ => Ok(()),
    }
}

/// This is a write apart from the claim's creation, since a create that arrived after its owner had gone would leave a
/// claim that nothing removes.
async fn hold(context: &Context, owner: &impl Object, claim: &mut IpAddressClaim) -> Result<()> {
    let holder = Holder::of(owner);
    let was_held = holder.holds(claim);
    if annotation(claim, HOLDER_ANNOTATION).is_none() || !has_finalizer(claim, FINALIZER) {
        set_holder(&context.api(owner), claim, &holder).await?;
    }
    if !was_held {
        let note = format!("the IPAddressClaim {} had lost its owner, and has it again", claim.name_any());
        context.events.normal(owner, "AddressClaimAdopted", &note).await;
    }
    Ok(())
}

async fn set_holder(api: &Api<IpAddressClaim>, claim: &mut IpAddressClaim, holder: &Holder) -> Result<()> {
    let others = claim.finalizers().iter().map(String::as_str).filter(|name| *name != FINALIZER);
    let owners: Vec<_> =
        claim.owner_references().iter().filter(|other| other.controller != Some(true)).collect();
    let change = json!({"metadata": {
        "ownerReferences": (!owners.is_empty()).then_some(owners),
        "annotations": {HOLDER_ANNOTATION: holder.name},
        "labels": {capi::MOVE_HIERARCHY_LABEL: ""},
        "finalizers": others.chain([FINALIZER]).collect::<Vec<_>>(),
    }});
    Ok(objects::patch(api, claim, change).await?)
}

/// Passes the claim on from `owner`, which is going, to its VM, which stays.
pub async fn hand_over(context: &Context, owner: &impl Object, name: &str, to: &Holder) -> Result<()> {
    let api = context.api::<IpAddressClaim>(owner);
    match held(&api, &Holder::of(owner), name).await? {
        Some(mut claim) if !is_deleting(&claim) => set_holder(&api, &mut claim, to).await,
        _ => Ok(()),
    }
}

/// Notes on the claim that the abandoned VM `vm` may still hold its address. [`release`] then leaves it in place.
pub async fn mark_abandoned(
    context: &Context,
    beside: &impl Object,
    holder: &Holder,
    name: &str,
    vm: &str,
) -> Result<()> {
    let api = context.api::<IpAddressClaim>(beside);
    if let Some(mut claim) = held(&api, holder, name).await? {
        objects::patch(&api, &mut claim, json!({"metadata": {"annotations": {ABANDONED_VM_ANNOTATION: vm}}}))
            .await?;
    }
    Ok(())
}

/// Gives the address back, once `holder` no longer uses it. The claim of an abandoned VM is left for a person.
pub async fn release(context: &Context, beside: &impl Object, holder: &Holder, name: &str) -> Result<()> {
    let api = context.api::<IpAddressClaim>(beside);
    let Some(mut claim) = held(&api, holder, name).await? else { return Ok(()) };
    if let Some(note) = abandonment(&claim) {
        context.events.warning(beside, "AddressLeftClaimed", &note).await;
        let change = json!({"metadata": {"ownerReferences": null, "annotations": {HOLDER_ANNOTATION: null}}});
        objects::patch(&api, &mut claim, change).await?;
        return objects::set_finalizer(&api, &mut claim, FINALIZER, false).await;
    }
    // The deletion comes first, since no late request can add a finalizer to what is being deleted.
    objects::delete(&api, name).await?;
    match api.get_opt(name).await? {
        Some(mut claim) => objects::set_finalizer(&api, &mut claim, FINALIZER, false).await,
        None => Ok(()),
    }
}

/// The claim, if `holder` has it. One with our finalizer and no holder is from a restore that dropped its owner.
async fn held(api: &Api<IpAddressClaim>, holder: &Holder, name: &str) -> Result<Option<IpAddressClaim>> {
    let is_ownerless = |claim: &IpAddressClaim| {
        has_finalizer(claim, FINALIZER)
            && annotation(claim, HOLDER_ANNOTATION).is_none()
            && (holder.uid.is_some() || abandonment(claim).is_some())
    };
    Ok(api.get_opt(name).await?.filter(|claim| holder.holds(claim) || is_ownerless(claim)))
}

fn new_claim(owner: &impl Object, name: &str, pool: &PoolRef) -> IpAddressClaim {
    let cluster_name = capi::cluster_name(owner).unwrap_or_default().to_owned();
    let reference =
        owner.controller_owner_ref(&()).map(|it| OwnerReference { block_owner_deletion: Some(true), ..it });
    IpAddressClaim {
        metadata: ObjectMeta {
            name: Some(name.into()),
            labels: Some(capi::inherited_labels(owner)),
            owner_references: Some(reference.into_iter().collect()),
            ..ObjectMeta::default()
        },
        spec: IpAddressClaimSpec { cluster_name, pool_ref: pool.clone() },
        status: None,
    }
}

fn is_available_to(claim: &IpAddressClaim, owner: &impl Object) -> bool {
    !is_deleting(claim)
        && capi::cluster_name(claim) == capi::cluster_name(owner)
        && annotation(claim, HOLDER_ANNOTATION).is_none_or(|name| name == Holder::of(owner).name)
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
