//! A machine's IPAddressClaims. A claim cannot be renamed, and a new one would get another address, so only its
//! holder changes.

use serde::Deserialize;

use super::{Object, Objects, Step, step::Edit};
use crate::{
    api::{FINALIZER, HOLDER_ANNOTATION, network::PoolRef},
    capi::{self, Allocation, IpAddress},
};

/// A claim that has been answered.
pub(super) struct Answered<'a> {
    pub name: &'a str,
    /// The `N` of the NIC `net<N>`.
    pub nic: usize,
    pub pool: PoolRef,
    pub allocation: Allocation,
}

/// The claims of the ProxmoxMachine `old`, whichever provider holds them, in the order of their names. A restore may
/// have left one without an owner.
pub(super) fn of<'a>(objects: &'a Objects, old: &Object) -> Vec<&'a Object> {
    let is_its = |claim: &&Object| match claim.annotation(HOLDER_ANNOTATION) {
        Some(name) => name == holder(old),
        None => claim.is_owned_by(old) || (claim.owners().is_empty() && nic_of(claim, old).is_some()),
    };
    let mut claims: Vec<_> = objects.all("IPAddressClaim").filter(is_its).collect();
    claims.sort_by_key(|claim| claim.name());
    claims
}

pub(super) fn address<'a>(objects: &'a Objects, claim: &Object) -> Option<&'a Object> {
    objects.get("IPAddress", claim.text("/status/addressRef/name"))
}

pub(super) fn answered<'a>(objects: &'a Objects, old: &Object) -> Result<Vec<Answered<'a>>, String> {
    let read = |claim: &'a Object| {
        let address = address(objects, claim).filter(|_| !claim.is_deleting());
        let allocation =
            address.and_then(|address| IpAddress::deserialize(&address.0).ok()?.allocation().ok());
        let unusable = |why: &str| format!("{claim} {why}: replace the Machine of {old} first");
        Ok(Answered {
            name: claim.name(),
            nic: nic_of(claim, old).ok_or_else(|| unusable("is not named for a NIC"))?,
            pool: PoolRef::deserialize(&claim["spec"]["poolRef"]).map_err(|_| unusable("names no pool"))?,
            allocation: allocation.ok_or_else(|| unusable("has no address, or is being deleted"))?,
        })
    };
    of(objects, old).into_iter().map(read).collect()
}

/// Holds the claims as the controller holds its own: by an annotation and a finalizer, with no owner to collect them.
pub(super) fn take(objects: &Objects, old: &Object) -> Vec<Step> {
    let step = |claim| {
        Edit::of(claim)
            .owners(|owner| old.is_named_by(owner), None)
            .annotation(HOLDER_ANNOTATION, Some(&holder(old)))
            .label(capi::MOVE_HIERARCHY_LABEL, Some(""))
            .label(capi::CLUSTER_NAME_LABEL, Some(objects.name()))
            .finalizer(FINALIZER, true)
            .step(format!("Give {claim} to PveMachine {}", old.name()))
    };
    of(objects, old).into_iter().filter_map(step).collect()
}

pub(super) fn give_back(objects: &Objects, old: &Object) -> Vec<Step> {
    let step = |claim| {
        Edit::of(claim)
            .owners(|_| false, Some(old.as_controller()))
            .annotation(HOLDER_ANNOTATION, None)
            .label(capi::MOVE_HIERARCHY_LABEL, None)
            .finalizer(FINALIZER, false)
            .step(format!("Give {claim} back to {old}"))
    };
    let is_ours = |claim: &&Object| claim.annotation(HOLDER_ANNOTATION).is_some();
    of(objects, old).into_iter().filter(is_ours).filter_map(step).collect()
}

fn holder(old: &Object) -> String {
    format!("PveMachine/{}", old.name())
}

/// Names end in `-net0-00-inet`, or up to CAPMOX 0.7 in `-net0-inet` or `-net0-inet6`.
fn nic_of(claim: &Object, old: &Object) -> Option<usize> {
    let ending = claim.name().strip_prefix(old.name())?;
    regex::regex!("^-net([0-9]+)-(?:[0-9]+-)?inet6?$").captures(ending)?[1].parse().ok()
}
