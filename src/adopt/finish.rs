//! The steps that remove CAPMOX's objects for good, after an adoption.

use super::{
    Object, Objects, Refusals, Step, Wait,
    capmox::{CLUSTER_FINALIZER, MACHINE_FINALIZER},
    check,
};

pub(super) fn plan(objects: &Objects) -> Result<Vec<Step>, Refusals> {
    let cluster = &objects.cluster;
    if !objects.is_adopted() || objects.handover().is_some() {
        return Err(vec![format!("{cluster} is not adopted yet: run this without --finish first")]);
    }
    let Some(old_cluster) = objects.old_cluster() else { return Ok(Vec::new()) };
    let mut refusals = check::reverted(objects);
    refusals.extend(Wait::Resumption.pending(objects));
    if !objects.get("PveCluster", old_cluster.name()).is_some_and(|new| new.is("ProxmoxAvailable")) {
        refusals
            .push("capve does not reach Proxmox, and there would be no way back: see `capve status`".into());
    }
    if !refusals.is_empty() {
        return Err(refusals);
    }

    let is_only_ours = |template: &&Object| {
        let is_named = objects.old_templates().any(|named| named == *template);
        (is_named || template.is_owned_by(cluster))
            && template.owners().iter().all(|it| cluster.is_named_by(it))
    };
    let olds =
        objects.own("ProxmoxMachine").chain(objects.all("ProxmoxMachineTemplate").filter(is_only_ours));
    // The ProxmoxCluster goes last, since it shows that something is left.
    let steps = olds.flat_map(|old| Step::remove(old, MACHINE_FINALIZER));
    Ok(steps.chain(Step::remove(old_cluster, CLUSTER_FINALIZER)).collect())
}
