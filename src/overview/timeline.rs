//! What has happened between two overviews.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use serde::Serialize;

use super::{ClusterView, Overview, machine::NOT_REPORTED, notice::REMARK};

/// One thing that has happened. `capve status --watch -o json` prints these, so the names are public.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Entry {
    pub time: Timestamp,
    pub namespace: String,
    pub cluster: String,
    pub object: String,
    pub step: String,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    pub needs_person: bool,
}

/// The aspects of a cluster that change by themselves.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Aspect {
    Cluster,
    Machine,
    Node,
    Drain,
    Remark,
    Maintenance,
    StrandedVm,
    Notice,
    Failure(Timestamp),
}

/// An entry for all that `new` shows and `old` did not, and for what is gone.
pub(crate) fn entries_between(old: &Overview, new: &Overview, now: Timestamp) -> Vec<Entry> {
    let states =
        |overview: &Overview| Vec::from_iter(overview.clusters.iter().flat_map(|it| states(it, now)));
    let key = |(aspect, entry): &(Aspect, Entry)| {
        // An object may have several notices at once.
        let reason = (*aspect == Aspect::Notice).then(|| entry.step.clone());
        (*aspect, entry.namespace.clone(), entry.cluster.clone(), entry.object.clone(), reason)
    };
    let (old, new) = (states(old), states(new));
    let before: HashMap<_, _> = old.iter().map(|state| (key(state), state)).collect();
    let after: HashSet<_> = new.iter().map(key).collect();
    let ended =
        old.iter().rev().filter(|state| !after.contains(&key(state))).filter_map(|(aspect, entry)| {
            let (step, message) = match aspect {
                Aspect::Cluster | Aspect::Machine | Aspect::StrandedVm => ("Gone", String::new()),
                Aspect::Notice | Aspect::Drain | Aspect::Remark | Aspect::Maintenance => {
                    ("Cleared", entry.step.clone())
                }
                Aspect::Node | Aspect::Failure(_) => return None,
            };
            Some(Entry { step: step.into(), message, hint: None, needs_person: false, ..entry.clone() })
        });
    let changed = new.iter().filter(|state| before.get(&key(state)) != Some(state));
    ended.chain(changed.map(|(_, entry)| entry.clone())).collect()
}

/// All that can be said of a cluster now.
fn states(cluster: &ClusterView, now: Timestamp) -> Vec<(Aspect, Entry)> {
    let entry = |object: &str, step: &str, message: &str| Entry {
        time: now,
        namespace: cluster.namespace.clone(),
        cluster: cluster.name.clone(),
        object: object.into(),
        step: step.into(),
        message: message.into(),
        hint: None,
        needs_person: false,
    };
    let step = match (cluster.deleting, cluster.paused) {
        (_, true) => "Paused",
        (true, _) => "Deleting",
        _ => "Active",
    };
    let mut states = vec![(Aspect::Cluster, entry(&format!("cluster/{}", cluster.name), step, ""))];
    for cordoned in &cluster.maintenance {
        let step = if cordoned.drain { "Draining" } else { "Cordoned" };
        states.push((Aspect::Maintenance, entry(&format!("host/{}", cordoned.host), step, "")));
    }
    for vm in &cluster.stranded_vms {
        let message = format!("{} on {}: {}", vm.machine, vm.host, vm.message);
        states.push((Aspect::StrandedVm, entry(&format!("vm/{}", vm.id), "Stranded", &message)));
    }
    for failure in cluster.recent_failures.iter().rev() {
        let what = failure.cause.as_ref().unwrap_or(&failure.reason);
        let message = format!("{what} ({} so far): {}", failure.count, failure.message);
        let listed =
            Entry { hint: failure.hint.clone(), ..entry(&failure.machine, "FailureListed", &message) };
        states.push((Aspect::Failure(failure.time.0), listed));
    }
    for notice in &cluster.notices {
        // A machine's own step says the same as its notice.
        for object in notice.objects.iter().filter(|object| object.contains('/')) {
            let state = entry(object, &notice.reason, &notice.message);
            states.push((Aspect::Notice, Entry { needs_person: notice.needs_person, ..state }));
        }
    }
    // Every new machine is unreported for a moment.
    for machine in cluster.machines.iter().filter(|it| it.step != NOT_REPORTED || it.needs_person) {
        let hint = machine.hint.clone().filter(|hint| !cluster.lists_hint(hint));
        let state = entry(&machine.name, &machine.step, &machine.message);
        states.push((Aspect::Machine, Entry { hint, needs_person: machine.needs_person, ..state }));
        states.extend(
            machine.node.map(|node| (Aspect::Node, entry(&machine.name, &format!("Node{node}"), ""))),
        );
        states.extend(machine.draining.as_ref().map(|drain| {
            let state = entry(&machine.name, &drain.step, &drain.message);
            (Aspect::Drain, Entry { needs_person: drain.needs_person, ..state })
        }));
        states.extend(
            machine.remark.as_ref().map(|remark| (Aspect::Remark, entry(&machine.name, REMARK, remark))),
        );
    }
    states
}
