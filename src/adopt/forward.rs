//! The steps of an adoption.

use serde_json::{Value, json};

use super::{
    Object, Objects, Plan, Refusals, Step, Vms, Wait,
    capmox::SECRET_FINALIZER,
    check, machine,
    pause::{self, ADOPTING},
    references::{self, Provider},
    step::Edit,
    translate::Translator,
};
use crate::{
    api::{ADOPTED_ANNOTATION, GROUP},
    capi::{CLUSTER_NAME_LABEL, PAUSED_ANNOTATION},
};

/// Parts of the keys that describe an object's own state, and not what it stands for.
const NOT_COPIED: [&str; 3] =
    [PAUSED_ANNOTATION, "kubectl.kubernetes.io/", "pve.infrastructure.cluster.x-k8s.io/"];

/// What a PveCluster has from the ProxmoxCluster, and may change.
const TRANSLATED_FIELDS: [&str; 4] = ["credentialsRef", "hosts", "nameservers", "placement"];

pub(super) fn plan(objects: &Objects, vms: &Vms) -> Result<Plan, Refusals> {
    let has_begun = objects.handover().is_some();
    if objects.is_adopted() && !has_begun {
        return afterwards(objects);
    }
    let Some(old_cluster) = objects.old_cluster() else {
        return Err(vec![format!("{} has no ProxmoxCluster, so it is not CAPMOX's", objects.cluster)]);
    };
    let mut refusals = check::shape(objects);
    refusals.extend(if has_begun { Vec::new() } else { check::rest(objects) });
    let translator = match Translator::new(objects, old_cluster) {
        Ok(translator) => translator,
        Err(refusal) => return Err([refusals, vec![refusal]].concat()),
    };

    let mut manifests = vec![manifest(objects, "PveCluster", old_cluster, json!(translator.cluster()))];
    let mut work = disarm(objects, old_cluster);
    work.extend(free_dependants(objects, old_cluster));
    for old in objects.old_templates() {
        match template(objects, vms, &translator, old) {
            Ok(new) => {
                match objects.get("PveMachineTemplate", old.name()) {
                    None => work.push(Step::create(new.clone())),
                    Some(made) if !has_begun && made["spec"] != new["spec"] => {
                        refusals.push(format!("{made} is not what {old} translates to now: delete it"));
                    }
                    Some(_) => {}
                }
                manifests.extend(objects.is_in_use(old.name()).then_some(new));
            }
            Err(refusal) => refusals.push(refusal),
        }
    }
    // An undo may have been turned round, after capve had made machines of its own.
    let is_to_adopt = |(machine, name): &(&Object, &str)| {
        references::names_capmox(machine) || objects.get("ProxmoxMachine", name).is_some()
    };
    for (machine, name) in objects.machines().filter(is_to_adopt) {
        let old =
            objects.get("ProxmoxMachine", name).ok_or(format!("{machine} has no ProxmoxMachine: replace it"));
        match old.and_then(|old| machine::steps(objects, vms, &translator, machine, old)) {
            Ok(steps) => work.extend(steps),
            Err(refusal) => refusals.push(refusal),
        }
    }
    work.extend(references::point_at(objects, Provider::Capve));
    if !refusals.is_empty() {
        return Err(refusals);
    }

    let mut steps = match has_begun {
        true => Vec::from_iter(switch_secret(objects)),
        false => try_capve(objects, &manifests[0]),
    };
    steps.extend(pause::around(objects, ADOPTING, work));
    manifests.extend(objects.old_pools().into_iter().map(pool_manifest));
    Ok(Plan { steps, manifests, remarks: check::remarks(objects, vms) })
}

/// The plan for a cluster that is adopted already. The last wait may have been cut short.
fn afterwards(objects: &Objects) -> Result<Plan, Refusals> {
    let reverted = check::reverted(objects);
    if !reverted.is_empty() {
        return Err(reverted);
    }
    let is_unproved = objects.old_cluster().is_some() && Wait::Resumption.pending(objects).is_some();
    let templates = objects.made("PveMachineTemplate").filter(|new| objects.is_in_use(new.name()));
    let news = objects.new_cluster().into_iter().chain(templates);
    let news = news.map(|new| manifest(objects, new.kind(), new, new["spec"].clone()));
    Ok(Plan {
        steps: is_unproved.then(|| Wait::Resumption.step()).into_iter().collect(),
        manifests: news.chain(objects.old_pools().into_iter().map(pool_manifest)).collect(),
        remarks: Vec::new(),
    })
}

/// Our object of `kind` in the place of `old`.
pub(super) fn manifest(objects: &Objects, kind: &str, old: &Object, spec: Value) -> Value {
    let is_copied = |key: &str| !NOT_COPIED.iter().chain(&check::DEPLOYERS).any(|part| key.contains(part));
    let [mut labels, mut annotations] = ["labels", "annotations"].map(|field| {
        let entries = old["metadata"][field].as_object().into_iter().flatten();
        entries.filter(|(key, _)| is_copied(key)).map(|(key, value)| (key, value.clone())).collect::<Value>()
    });
    (labels[CLUSTER_NAME_LABEL], annotations[ADOPTED_ANNOTATION]) =
        (objects.name().into(), objects.name().into());
    json!({
        "apiVersion": format!("{GROUP}/v1alpha1"),
        "kind": kind,
        "metadata": {"name": old.name(), "namespace": objects.namespace(), "labels": labels, "annotations": annotations},
        "spec": spec,
    })
}

/// The PveCluster comes before the pause, since the controller asks nothing of Proxmox for a paused one. Nothing refers
/// to it yet.
fn try_capve(objects: &Objects, wanted: &Value) -> Vec<Step> {
    let owner = objects.cluster.as_owner();
    let mut steps = match objects.new_cluster() {
        None => {
            let mut new = wanted.clone();
            new["metadata"]["ownerReferences"] = json!([owner]);
            vec![Step::create(new)]
        }
        // An earlier run has made it, or a person from the dry run's output.
        Some(new) => {
            let own = Edit::of(new)
                .owners(|_| false, Some(owner))
                .step(format!("Give {new} to {}", objects.cluster));
            let is_stale = TRANSLATED_FIELDS.iter().any(|field| new["spec"][field] != wanted["spec"][field]);
            let spec: Value =
                TRANSLATED_FIELDS.iter().map(|field| (*field, wanted["spec"][field].clone())).collect();
            let update = is_stale.then(|| Step::patch(format!("Update {new}"), new, json!({"spec": spec})));
            own.into_iter().chain(update).collect()
        }
    };
    steps.extend((!steps.is_empty() || Wait::Capve.pending(objects).is_some()).then(|| Wait::Capve.step()));
    steps
}

/// A run that goes on with an adoption may name another Secret.
fn switch_secret(objects: &Objects) -> Option<Step> {
    let (new, wanted) = (objects.new_cluster()?, json!({"name": objects.chosen_secret.as_ref()?}));
    let change = json!({"spec": {"credentialsRef": wanted}});
    (new["spec"]["credentialsRef"] != wanted).then(|| Step::patch(format!("Update {new}"), new, change))
}

/// CAPMOX ignores an object that is paused or has no owner. Without an owner, none is deleted along with its Machine.
fn disarm(objects: &Objects, old_cluster: &Object) -> Vec<Step> {
    let step = |old| {
        let edit = Edit::of(old).owners(|_| true, None).annotation(PAUSED_ANNOTATION, Some(""));
        edit.step(format!("Have CAPMOX ignore {old}"))
    };
    [old_cluster].into_iter().chain(objects.own("ProxmoxMachine")).filter_map(step).collect()
}

/// The garbage collector would take the pools and the Secret along with the ProxmoxCluster.
fn free_dependants(objects: &Objects, old_cluster: &Object) -> Vec<Step> {
    let (cluster, is_old) = (&objects.cluster, |owner: &Value| old_cluster.is_named_by(owner));
    let dependants = |kind| objects.all(kind).filter(|object| object.is_owned_by(old_cluster));
    let pool = |pool| {
        Edit::of(pool).owners(is_old, Some(cluster.as_owner())).step(format!("Give {pool} to {cluster}"))
    };
    let secret = |secret: &Object| {
        let others: Vec<_> = secret.owners().iter().filter(|owner| !is_old(owner)).collect();
        // With other owners alone, a shared Secret would go when they do.
        Edit::of(secret)
            .owners(is_old, (!others.is_empty()).then(|| cluster.as_owner()))
            .finalizer(SECRET_FINALIZER, others.iter().any(|owner| owner["kind"] == "ProxmoxCluster"))
            .step(format!("Free {secret} from {old_cluster}"))
    };
    dependants("InClusterIPPool").filter_map(pool).chain(dependants("Secret").filter_map(secret)).collect()
}

fn template(
    objects: &Objects,
    vms: &Vms,
    translator: &Translator<'_>,
    old: &Object,
) -> Result<Value, String> {
    let mut spec =
        json!({"template": {"spec": translator.machine(old, objects.sample_of(old.name(), vms))?}});
    if let Some(metadata) = old.pointer("/spec/template/metadata") {
        spec["template"]["metadata"] = metadata.clone();
    }
    Ok(manifest(objects, "PveMachineTemplate", old, spec))
}

/// CAPMOX made this pool from the ProxmoxCluster. From now on it is the user's to keep.
fn pool_manifest(pool: &Object) -> Value {
    let metadata = json!({"name": pool.name(), "namespace": pool["metadata"]["namespace"]});
    json!({"apiVersion": pool["apiVersion"], "kind": pool.kind(), "metadata": metadata, "spec": pool["spec"]})
}
