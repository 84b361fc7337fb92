//! Addresses from Cluster API's IPAM.

use std::net::IpAddr;

use ipnet::IpNet;
use kube::{ResourceExt, api::ObjectMeta};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    Context, Result,
    objects::{self, Object},
};
use crate::{
    api::{ConditionType, Reason, State, conditions, network::PoolRef},
    capi::{self, IpAddress, IpAddressClaim, IpAddressClaimSpec},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allocation {
    pub address: IpNet,
    pub gateway: Option<IpAddr>,
}

/// The name of `owner`'s claim for `purpose`. It is derived, so that a move or a restore finds the claim again.
pub fn claim_name(owner: &impl ResourceExt, purpose: &str) -> String {
    const MAX_OWNER: usize = 200;
    let mut name = owner.name_any();
    if name.len() > MAX_OWNER {
        name = format!("{}{}", &name[..MAX_OWNER], hex::encode(&Sha256::digest(&name)[..6]));
    }
    format!("{name}-{purpose}")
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
    if objects::is_deleting(&claim) || capi::cluster_name(&claim) != capi::cluster_name(owner) {
        return waiting(&format!("an earlier IPAddressClaim {name} is still there"));
    }
    // Deleting the owner in the foreground, or the namespace, must not free the address of a live VM. The claim is not
    // made with this, or a request that arrived after its owner had gone would leave one that nothing removes.
    objects::set_finalizer(&api, &mut claim, crate::api::FINALIZER, true).await?;
    let status = claim.status.unwrap_or_default();
    let address = match status.address_ref.filter(|reference| !reference.name.is_empty()) {
        Some(reference) => context.api::<IpAddress>(owner).get_opt(&reference.name).await?,
        None => None,
    };
    match (address, conditions::find(&status.conditions, ConditionType::Ready)) {
        (Some(address), _) => Ok(allocation(&address)),
        (None, Some(ready)) if ready.status != "True" => {
            waiting(&format!("{}: {}", ready.reason, ready.message))
        }
        (None, _) => waiting(&format!("no IPAM provider has answered the IPAddressClaim {name} yet")),
    }
}

fn new_claim(owner: &impl Object, name: &str, pool: &PoolRef) -> IpAddressClaim {
    let cluster_name = capi::cluster_name(owner).unwrap_or_default().to_owned();
    let mut reference = owner.controller_owner_ref(&());
    reference.iter_mut().for_each(|reference| reference.block_owner_deletion = Some(true));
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

fn allocation(address: &IpAddress) -> Result<Allocation, State> {
    let spec = &address.spec;
    let invalid = || {
        State::invalid(format!(
            "the IPAddress {} does not hold a valid address, prefix and gateway",
            address.name_any()
        ))
    };
    let ip = spec.address.trim().parse().map_err(|_| invalid())?;
    let gateway = spec.gateway.as_deref().map(str::trim).filter(|gateway| !gateway.is_empty());
    Ok(Allocation {
        address: IpNet::new(ip, spec.prefix).map_err(|_| invalid())?,
        gateway: gateway.map(str::parse).transpose().map_err(|_| invalid())?,
    })
}

/// Gives the address back. Call it only once nothing holds that address any more.
pub async fn release(context: &Context, owner: &impl Object, name: &str) -> Result<()> {
    let api = context.api::<IpAddressClaim>(owner);
    if own_claim(context, owner, name).await?.is_some() {
        // In this order, since no late request can add a finalizer to what is being deleted.
        objects::delete(&api, name).await?;
        if let Some(mut claim) = api.get_opt(name).await? {
            objects::set_finalizer(&api, &mut claim, crate::api::FINALIZER, false).await?;
        }
    }
    Ok(())
}

/// Has the claim outlive `owner`, whose VM may come back with the address. A person deletes it later.
pub async fn orphan(context: &Context, owner: &impl Object, name: &str) -> Result<()> {
    let api = context.api::<IpAddressClaim>(owner);
    if let Some(mut claim) = own_claim(context, owner, name).await? {
        objects::patch(&api, &mut claim, json!({"metadata": {"ownerReferences": null}})).await?;
        objects::set_finalizer(&api, &mut claim, crate::api::FINALIZER, false).await?;
    }
    Ok(())
}

async fn own_claim(context: &Context, owner: &impl Object, name: &str) -> Result<Option<IpAddressClaim>> {
    let claim = context.api::<IpAddressClaim>(owner).get_opt(name).await?;
    Ok(claim.filter(|claim| {
        claim.finalizers().iter().any(|name| name == crate::api::FINALIZER)
            || claim
                .owner_references()
                .iter()
                .any(|reference| Some(&reference.uid) == owner.meta().uid.as_ref())
    }))
}
