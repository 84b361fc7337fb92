//! What stands in the way of an adoption, and what a person should know before one.

use serde_json::Value;

use super::{Object, Objects, Refusals, Vms, pause::UNDOING, references};
use crate::{api::ADOPTED_ANNOTATION, capi::PAUSED_ANNOTATION, datacenter::Vm, proxmox::VmConfig};

/// The control planes that go by the `cloned-from` annotations alone, and so roll no adopted machine.
const CONTROL_PLANES: [&str; 4] =
    ["KubeadmControlPlane", "KThreesControlPlane", "RKE2ControlPlane", "TalosControlPlane"];

/// How the labels and annotations start by which Flux, Argo CD, Fleet and Helm know their objects.
pub(super) const DEPLOYERS: [&str; 4] =
    ["kustomize.toolkit.fluxcd.io/", "argocd.argoproj.io/", "objectset.rio.cattle.io/", "meta.helm.sh/"];

/// What makes a cluster unfit for any step.
pub(super) fn shape(objects: &Objects) -> Refusals {
    let (cluster, mut refusals) = (&objects.cluster, Vec::new());
    if cluster["spec"]["topology"].is_object() {
        refusals.push(format!(
            "{cluster} has a ClusterClass, and Cluster API lets no class change its kinds: make a new cluster, and \
             move the workloads"
        ));
    }
    // An undo can be turned round until it has begun to remove our objects.
    let news = || ["PveCluster", "PveMachine"].into_iter().flat_map(|kind| objects.made(kind));
    let is_cluster_gone = objects.handover() == Some(UNDOING) && objects.new_cluster().is_none();
    if is_cluster_gone || news().any(Object::has_pause) {
        refusals.push("an undo is under way: run this with --undo until it is done".into());
    }
    // capve would destroy the VM when the pause ends.
    let deleted = news().filter(|new| new.is_deleting());
    refusals
        .extend(deleted.map(|new| format!("{new} is being deleted: run this with --undo, and begin again")));
    let going = objects.referrers().filter(|object| object.is_deleting());
    refusals.extend(
        going.map(|object| format!("{object} is being deleted: {}", wait_until(objects, "it is gone"))),
    );
    let strays =
        objects.own("ProxmoxMachine").filter(|old| objects.machine_of(old).is_none() && !old.has_pause());
    refusals.extend(
        strays.map(|old| format!("{old} has no Machine: {}", wait_until(objects, "it has one, or is gone"))),
    );
    refusals.extend(templates(objects));

    let namesakes = (objects.old_cluster().into_iter().map(|old| ("PveCluster", old)))
        .chain(objects.old_templates().map(|old| ("PveMachineTemplate", old)))
        .chain(objects.own("ProxmoxMachine").map(|old| ("PveMachine", old)))
        .filter_map(|(kind, old)| objects.get(kind, old.name()));
    let foreign = namesakes.filter(|new| new.annotation(ADOPTED_ANNOTATION) != Some(objects.name()));
    refusals.extend(
        foreign.map(|new| format!("the adoption needs the name of {new}: remove that, if nothing uses it")),
    );
    refusals
}

fn templates(objects: &Objects) -> Refusals {
    let mut refusals = Vec::new();
    for group in objects.groups().filter(|group| references::names_capmox(group)) {
        let name = references::template_name(group).unwrap_or_default();
        if objects.get("ProxmoxMachineTemplate", name).is_none() {
            refusals.push(format!(
                "{group} names the ProxmoxMachineTemplate {name}, which is missing: apply it again"
            ));
        }
        if group.kind() != "MachineDeployment" && !CONTROL_PLANES.contains(&group.kind()) {
            refusals.push(format!(
                "{group} may replace its machines: capve knows only {}",
                CONTROL_PLANES.join(", ")
            ));
        }
    }
    // Our templates name their cluster's pools, so no two clusters can share one.
    let is_other_cluster = |owner: &&Value| owner["kind"] == "Cluster" && !objects.cluster.is_named_by(owner);
    for old in objects.old_templates().filter(|old| objects.is_in_use(old.name())) {
        refusals.extend(
            old.owners().iter().find(is_other_cluster).and_then(|other| other["name"].as_str()).map(
                |other| {
                    format!(
                        "{old} is the cluster {other}'s too: roll this cluster to a copy of its own first"
                    )
                },
            ),
        );
    }
    refusals
}

/// The advice to wait for `event`. Nothing comes to pass during the pause.
pub(super) fn wait_until(objects: &Objects, event: &str) -> String {
    let first = if objects.handover().is_some() { "run this with --undo, and " } else { "" };
    format!("{first}wait until {event}")
}

/// The references of an adopted cluster that name CAPMOX's objects again.
pub(super) fn reverted(objects: &Objects) -> Refusals {
    let reverted = objects.referrers().filter(|object| references::names_capmox(object));
    reverted
        .map(|it| format!("{it} names an object of CAPMOX again: put capve's kind back, in Git too"))
        .collect()
}

pub(super) fn rollouts(objects: &Objects) -> impl Iterator<Item = String> {
    objects.groups().filter_map(|group| {
        let doing =
            ["RollingOut", "ScalingUp", "ScalingDown", "Remediating"].into_iter().find(|it| group.is(it));
        let observed = &group["status"]["observedGeneration"];
        let is_behind = !observed.is_null() && *observed != group["metadata"]["generation"];
        let doing = doing.or(is_behind.then_some("its spec has just changed"))?;
        Some(format!("{group} has a rollout under way ({doing}): wait until it is over"))
    })
}

/// What keeps a handover from beginning. Once one has, conditions stand still and say nothing new.
pub(super) fn rest(objects: &Objects) -> Refusals {
    let mut refusals: Vec<_> = foreign_pause(objects).into_iter().chain(rollouts(objects)).collect();
    for (machine, _) in objects.machines() {
        if !machine.is("Available") {
            refusals.push(format!("{machine} is not Available: wait until it is, or replace it"));
        } else if machine.condition("UpToDate").is_some_and(|it| it["status"] == "False") {
            refusals.push(format!("{machine} awaits a rollout: wait until that is over"));
        }
    }
    for old in objects.old_cluster().into_iter().chain(objects.own("ProxmoxMachine")) {
        refusals.extend(old.is_deleting().then(|| format!("{old} is being deleted: wait until it is gone")));
        refusals.extend(
            old.has_pause().then(|| format!("{old} is paused: take off its annotation {PAUSED_ANNOTATION}")),
        );
    }
    let elsewhere = objects.old_cluster().filter(|old| old["spec"]["credentialsRef"].is_object());
    if let Some(old) = elsewhere.filter(|_| objects.secret_name().is_none()) {
        refusals.push(format!(
            "the credentials of {old} are in another namespace, where capve does not look: copy the Secret to {}, \
             and name the copy with --credentials",
            objects.namespace()
        ));
    }
    refusals
}

/// A pause that is someone else's is not ours to end.
pub(super) fn foreign_pause(objects: &Objects) -> Option<String> {
    let is_paused = |object: &&Object| object["spec"]["paused"] == true || object.has_pause();
    objects.referrers().find(is_paused).map(|object| format!("{object} is paused: unpause it first"))
}

pub(super) fn remarks(objects: &Objects, vms: &Vms) -> Vec<String> {
    let (cluster, mut remarks) = (&objects.cluster, Vec::new());
    let keys = ["labels", "annotations"].into_iter().filter_map(|it| cluster["metadata"][it].as_object());
    if let Some(key) =
        keys.flat_map(|all| all.keys()).find(|key| DEPLOYERS.iter().any(|it| key.starts_with(it)))
    {
        remarks.push(format!(
            "{cluster} is deployed by a tool ({key}). Keep that suspended until its source has the new objects and \
             references, or it will put the old ones back and roll the machines"
        ));
    }
    if vms.values().flatten().any(|found| found.interfaces.is_empty()) {
        remarks.push(
            "Not every guest agent has told its NICs' names. Where they are unknown, new machines call them eth0, eth1 \
             and so on: check that kube-vip and the CNI expect no other"
                .into(),
        );
    }
    let in_use = objects.old_templates().filter(|old| objects.is_in_use(old.name()));
    remarks.extend(in_use.filter(|old| objects.sample_of(old.name(), vms).is_none()).map(|old| {
        format!(
            "{old} has no VM to learn from. New machines call their NICs eth0, eth1 and so on, and have one socket if it \
             gives only numCores"
        )
    }));
    remarks.extend(objects.groups().filter_map(|group| {
        let domain = group.pointer("/spec/template/spec/failureDomain")?.as_str().filter(|it| !it.is_empty())?;
        Some(format!(
            "{group} names the failure domain {domain}, which CAPMOX ignores. capve places no new machine of it until the \
             PveCluster's spec.failureDomains has that name and its hosts"
        ))
    }));
    remarks
}

/// CAPMOX drops a Proxmox template's VLAN whenever it rewrites a NIC, and capve keeps it on the same bridge. `spec` is
/// the new machine's, `source` the config of the VM that it clones, and `sample` that of a VM which CAPMOX has made.
pub(crate) fn dropped_vlan(spec: &Value, source: &Vm, sample: &VmConfig) -> Option<String> {
    spec["interfaces"].as_array()?.iter().enumerate().find_map(|(index, nic)| {
        let key = format!("net{index}");
        let inherited = source.config.properties(&key);
        let is_kept = nic["vlan"].is_null() && nic["bridge"].as_str() == inherited.get("bridge");
        let tag = inherited.get("tag").filter(|_| is_kept && sample.properties(&key).get("tag").is_none())?;
        Some(format!(
            "new machines would inherit VLAN {tag} from {key} of the template {}, and CAPMOX's have none: take it off there",
            source.at
        ))
    })
}
