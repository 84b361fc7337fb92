//! The steps that give a cluster back to CAPMOX, from any point of an adoption.

use serde_json::Value;

use super::{
    Action, Object, Objects, Refusals, Step, Vms,
    capmox::{CLUSTER_FINALIZER, MACHINE_FINALIZER, SECRET_FINALIZER},
    check, claims, machine,
    pause::{self, UNDOING},
    references::{self, Provider},
    step::Edit,
};
use crate::{
    api::{FINALIZER, STRANDED_ANNOTATION_PREFIX, secret_finalizer},
    capi::{MOVE_LABEL, PAUSED_ANNOTATION},
    datacenter::Vm,
    vm::ownership::Marker,
};

pub(super) fn plan(objects: &Objects, vms: &Vms) -> Result<Vec<Step>, Refusals> {
    let Some(old_cluster) = objects.old_cluster() else {
        let cluster = &objects.cluster;
        return Err(vec![format!(
            "{cluster} has no ProxmoxCluster to go back to: it never had one, or --finish removed it"
        )]);
    };
    if objects.handover().is_none() && !objects.is_adopted() {
        return Ok(remove_new_cluster(objects, old_cluster));
    }
    let refusals = refusals(objects, vms);
    if !refusals.is_empty() {
        return Err(refusals);
    }

    let mut work = references::point_at(objects, Provider::Capmox);
    let news = objects.made("PveMachine").chain(objects.made("PveMachineTemplate"));
    work.extend(news.flat_map(|new| Step::remove(new, FINALIZER)));
    for old in objects.own("ProxmoxMachine") {
        work.extend(marked_vm(objects, vms, old).map(unmark));
        work.extend(claims::give_back(objects, old));
    }
    work.extend(remove_new_cluster(objects, old_cluster));
    work.extend(give_back_dependants(objects, old_cluster));
    work.extend(rearm(old_cluster, objects.cluster.as_owner(), CLUSTER_FINALIZER));
    for old in objects.own("ProxmoxMachine") {
        match objects.machine_of(old) {
            Some(machine) => work.extend(rearm(old, machine.as_controller(), MACHINE_FINALIZER)),
            // Its machine was deleted since the adoption, and its VMID may be another VM's by now.
            None if old.has_pause() => work.extend(Step::remove(old, MACHINE_FINALIZER)),
            None => {}
        }
    }
    Ok(pause::around(objects, UNDOING, work))
}

fn refusals(objects: &Objects, vms: &Vms) -> Refusals {
    let (mut refusals, has_begun) = (Vec::new(), objects.handover().is_some());
    if !has_begun {
        refusals.extend(check::foreign_pause(objects).into_iter().chain(check::rollouts(objects)));
        let going = objects.referrers().filter(|object| object.is_deleting());
        refusals.extend(going.map(|object| format!("{object} is being deleted: wait until it is gone")));
    }
    // CAPMOX would carry the deletion out, and destroy the VM.
    let in_use = |old: &&Object| objects.machine_of(old).is_some_and(|machine| !machine.is_deleting());
    let olds = objects.old_cluster().into_iter().chain(objects.own("ProxmoxMachine").filter(in_use));
    let deleted = olds.filter(|old| old.is_deleting());
    refusals.extend(
        deleted.map(|old| format!("{old} has been deleted, so there is no way back: adopt, and --finish")),
    );
    for (machine, name) in objects.machines().filter(|(machine, _)| !references::names_capmox(machine)) {
        let has_its_vm = |old: &Object| old["spec"]["providerID"] == machine["spec"]["providerID"];
        if !objects.get("ProxmoxMachine", name).is_some_and(has_its_vm) {
            let first = if has_begun { "run this without --undo, and " } else { "" };
            refusals.push(format!(
                "{machine} has no ProxmoxMachine, so CAPMOX cannot take it: {first}scale it away"
            ));
        }
    }
    for group in objects.groups() {
        let missing =
            references::template_name(group).filter(|it| objects.get("ProxmoxMachineTemplate", it).is_none());
        refusals
            .extend(missing.map(|name| format!("{group} needs a ProxmoxMachineTemplate {name}: make it")));
    }
    let annotations = objects.new_cluster().and_then(|new| new["metadata"]["annotations"].as_object());
    if annotations.is_some_and(|all| all.keys().any(|key| key.starts_with(STRANDED_ANNOTATION_PREFIX))) {
        refusals.push(
            "a VM waits for its dead host, and CAPMOX would leave it behind: see `capve status`".into(),
        );
    }
    let unread = vms.iter().filter_map(|(vmid, found)| Some((vmid, found.as_ref().err()?)));
    refusals.extend(
        unread.map(|(vmid, why)| format!("VM {vmid} cannot be read, and may have capve's marker: {why}")),
    );
    let marked = objects.own("ProxmoxMachine").filter_map(|old| marked_vm(objects, vms, old));
    let locked = marked.filter_map(|(vm, _)| Some((&vm.at, vm.config.get("lock")?)));
    refusals.extend(locked.map(|(at, lock)| format!("{at} is locked ({lock}): wait until that is over")));
    refusals
}

/// The VM of `old`, if it has our marker.
fn marked_vm<'a>(objects: &Objects, vms: &'a Vms, old: &Object) -> Option<(&'a Vm, Marker)> {
    let marker = machine::marker(objects, old)?;
    let vm = &vms.get(&marker.vmid)?.as_ref().ok()?.vm;
    (Marker::of(marker.vmid, &vm.config)? == marker).then_some((vm, marker))
}

fn unmark((vm, marker): (&Vm, Marker)) -> Step {
    let notes = marker.removed_from(vm.config.get("description").unwrap_or_default());
    Step { text: format!("Take capve's marker off {}", vm.at), action: Action::SetNotes(vm.clone(), notes) }
}

/// Removes the PveCluster, and what the controller has put on its Secret. That may be CAPMOX's Secret too, whose step
/// then finds it changed and is planned anew.
fn remove_new_cluster(objects: &Objects, old_cluster: &Object) -> Vec<Step> {
    let ours = secret_finalizer(old_cluster.name());
    let family = ours.trim_end_matches(|c: char| c.is_ascii_hexdigit());
    let let_go = |secret: &Object| {
        let finalizers = secret.items("/metadata/finalizers").iter().filter_map(Value::as_str);
        let holders: Vec<_> = finalizers.filter(|name| name.starts_with(family)).collect();
        let edit = Edit::of(secret).finalizer(&ours, false);
        let edit = if holders == [&ours] { edit.label(MOVE_LABEL, None) } else { edit };
        edit.step(format!("Take capve's finalizer off {secret}"))
    };
    // The Secret is found through the PveCluster, so that is deleted last.
    let mut steps: Vec<_> =
        objects.new_cluster().into_iter().flat_map(|new| Step::remove(new, FINALIZER)).collect();
    let deletion = steps.pop();
    steps.extend(objects.all("Secret").filter_map(let_go).chain(deletion));
    steps
}

fn give_back_dependants(objects: &Objects, old_cluster: &Object) -> Vec<Step> {
    let is_cluster = |owner: &Value| objects.cluster.is_named_by(owner);
    let pools = objects.old_pools().into_iter();
    let pools =
        pools.map(|pool| (pool, Edit::of(pool).owners(is_cluster, Some(old_cluster.as_controller()))));
    let secret = objects.old_secret_name().and_then(|name| objects.get("Secret", name)).map(|secret| {
        (
            secret,
            Edit::of(secret)
                .owners(is_cluster, Some(old_cluster.as_owner()))
                .finalizer(SECRET_FINALIZER, true),
        )
    });
    pools
        .chain(secret)
        .filter_map(|(object, edit)| edit.step(format!("Give {object} back to {old_cluster}")))
        .collect()
}

fn rearm(old: &Object, owner: Value, finalizer: &str) -> Option<Step> {
    let edit = Edit::of(old).owners(|_| false, Some(owner)).annotation(PAUSED_ANNOTATION, None);
    edit.finalizer(finalizer, true).step(format!("Have CAPMOX look after {old} again"))
}
