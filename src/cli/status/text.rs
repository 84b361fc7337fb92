//! An overview and its timeline, for a person.

use comfy_table::{Table, presets::NOTHING};
use jiff::Timestamp;

use crate::{
    api::cluster::{RecentFailure, StrandedVm},
    overview::{ClusterView, Entry, MachineView, Notice, Overview},
    time::between,
};

/// How many objects a folded notice names.
const NAMED: usize = 3;
/// In a timeline, steps start in this column unless a name is too long for that.
const NAME_WIDTH: usize = 28;

/// `place` is where clusters were looked for.
pub(super) fn screen(overview: &Overview, place: &str, now: Timestamp) -> String {
    if overview.clusters.is_empty() {
        return format!("No cluster runs on capve in {place}.\n");
    }
    Vec::from_iter(overview.clusters.iter().map(|it| cluster(it, now))).join("\n")
}

pub(super) fn timeline_entry(entry: &Entry, is_one_cluster: bool) -> String {
    let Entry { time, namespace, cluster, object, step, message, hint, needs_person } = entry;
    let cluster = if is_one_cluster { String::new() } else { format!("{namespace}/{cluster}  ") };
    let start = format!("{}  {cluster}{object:NAME_WIDTH$}  ", time.strftime("%H:%M:%SZ"));
    let mark = if *needs_person { " (needs a person)" } else { "" };
    let message = if message.is_empty() { String::new() } else { format!(": {message}") };
    let hint = hint.as_ref().map(|hint| format!("{start}What to do: {hint}\n"));
    format!("{start}{step}{mark}{message}\n{}", hint.unwrap_or_default())
}

fn cluster(cluster: &ClusterView, now: Timestamp) -> String {
    let ClusterView { namespace, name, machines, notices, recent_failures, .. } = cluster;
    let ready = machines.iter().filter(|machine| machine.is_ready()).count();
    let mut heading = format!("Cluster {namespace}/{name}: {ready} of {} machines ready", machines.len());
    heading.extend(cluster.endpoint.as_ref().map(|endpoint| format!(", endpoint {endpoint}")));
    heading.extend(cluster.paused.then_some(", paused"));
    heading.extend(cluster.deleting.then_some(", being deleted"));

    let hosts = cluster.maintenance.iter();
    let hosts: Vec<_> =
        hosts.map(|it| format!("{} ({})", it.host, if it.drain { "draining" } else { "cordoned" })).collect();
    heading.extend((!hosts.is_empty()).then(|| format!("\nHosts in maintenance: {}", hosts.join(", "))));

    let mut parts = vec![heading + "\n"];
    parts.extend((!machines.is_empty()).then(|| table(machines, now)));
    for (title, needs_person, is_remark) in
        [("Needs a person", true, false), ("Under way", false, false), ("Remarks", false, true)]
    {
        let chosen =
            notices.iter().filter(|it| it.needs_person == needs_person && it.is_remark() == is_remark);
        parts.extend(section(title, chosen.map(|it| notice(it, cluster))));
    }
    parts.extend(section(
        "VMs that wait for a dead host",
        cluster.stranded_vms.iter().map(|it| stranded(it, now)),
    ));
    parts.extend(section("Recent failures", recent_failures.iter().map(|it| failure(it, namespace, now))));
    parts.join("\n")
}

fn section(title: &str, items: impl Iterator<Item = String>) -> Option<String> {
    let body: String = items.collect();
    (!body.is_empty()).then(|| format!("{title}:\n{body}"))
}

fn table(machines: &[MachineView], now: Timestamp) -> String {
    fn cell(value: Option<impl ToString>) -> String {
        value.map_or("-".into(), |value| value.to_string())
    }
    let mut table = Table::new();
    table
        .load_style(NOTHING)
        .set_header(["MACHINE", "ROLE", "HOST", "VMID", "ADDRESS", "NODE", "STEP", "FOR"]);
    table.add_rows(machines.iter().map(|machine| {
        [
            machine.name.clone(),
            machine.role.to_string(),
            cell(machine.host.as_ref()),
            cell(machine.vmid),
            cell(machine.addresses.first()),
            cell(machine.node),
            step(machine),
            age(machine.since, now),
        ]
    }));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt() + "\n"
}

fn step(machine: &MachineView) -> String {
    let paused = (machine.paused && machine.step != "Paused").then_some("paused");
    let aside = paused.or(machine.draining.as_ref().map(|drain| drain.step.as_str()));
    machine.step.clone() + &aside.map(|aside| format!(" ({aside})")).unwrap_or_default()
}

fn stranded(vm: &StrandedVm, now: Timestamp) -> String {
    let mut heading = format!("{}: VM {} on {}, for {}", vm.machine, vm.id, vm.host, age(vm.since.0, now));
    heading.extend((!vm.addresses.is_empty()).then(|| format!(", keeps {}", vm.addresses.join(", "))));
    item(&heading, &vm.message, None)
}

fn notice(notice: &Notice, cluster: &ClusterView) -> String {
    let (named, more) = notice.objects.split_at(notice.objects.len().min(NAMED));
    let more = if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
    let hint = notice.hint.as_ref().filter(|hint| !cluster.lists_hint(hint));
    let reason = if notice.is_remark() { String::new() } else { format!(": {}", notice.reason) };
    item(&format!("{}{more}{reason}", named.join(", ")), &notice.message, hint)
}

fn failure(failure: &RecentFailure, namespace: &str, now: Timestamp) -> String {
    let RecentFailure { machine, count, .. } = failure;
    let mut heading = failure
        .cause
        .as_ref()
        .map_or(failure.reason.clone(), |cause| format!("{} ({cause})", failure.reason));
    heading += &if *count > 1 { format!(", {count} times, last {machine}") } else { format!(", {machine}") };
    heading.extend((!failure.host.is_empty()).then(|| format!(" on {}", failure.host)));
    heading += &format!(", {} ago", age(failure.time.0, now));
    let evidence =
        (!failure.log.is_empty()).then(|| format!("    Evidence: capve diagnose {machine} -n {namespace}\n"));
    item(&heading, &failure.message, failure.hint.as_ref()) + &evidence.unwrap_or_default()
}

fn item(heading: &str, message: &str, hint: Option<&String>) -> String {
    let message = (!message.is_empty()).then(|| format!("    {message}\n"));
    let hint = hint.map(|hint| format!("    What to do: {hint}\n"));
    format!("  {heading}\n{}{}", message.unwrap_or_default(), hint.unwrap_or_default())
}

/// The time since `start` in its two largest units.
fn age(start: Timestamp, now: Timestamp) -> String {
    match between(start, now).as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds % 86_400 / 3600),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::overview::tests::{
        at, cluster_in_maintenance, draining, failure, machine_with_node, overview, pve_cluster, with,
        worker, worker_with,
    };

    #[test]
    fn the_screen_has_the_machines_then_the_notices_then_the_failures() {
        let unplaced = json!({"status": {"vm": null, "addresses": null}});
        let mut objects =
            vec![pve_cluster(&[failure("w-0", 3)]), worker("w-1", "Ready", ""), machine_with_node("w-1")];
        objects.extend(
            (2..6).map(|n| {
                with(worker(&format!("w-{n}"), "WaitingForAddress", "from a pool"), unplaced.clone())
            }),
        );
        let expected = "\
Cluster ns/c: 1 of 5 machines ready, endpoint 192.0.2.10:6443

MACHINE  ROLE    HOST  VMID  ADDRESS    NODE   STEP               FOR
w-1      worker  pve1  1001  192.0.2.5  Ready  Ready              1m05s
w-2      worker  -     -     -          -      WaitingForAddress  1m05s
w-3      worker  -     -     -          -      WaitingForAddress  1m05s
w-4      worker  -     -     -          -      WaitingForAddress  1m05s
w-5      worker  -     -     -          -      WaitingForAddress  1m05s

Needs a person:
  group/workers: KeepsFailing
    3 of its machines have failed, and none has come up since; see the recent failures

Under way:
  w-2, w-3, w-4 and 1 more: WaitingForAddress
    from a pool

Recent failures:
  BootstrapFailed (DiskFull), 3 times, last w-0 on pve2, 1m05s ago
    no space
    What to do: Raise rootDisk.size.
    Evidence: capve diagnose w-0 -n ns
";
        assert_eq!(screen(&overview(&objects, 165), "", at(165)), expected);
    }

    #[test]
    fn ages_have_two_units_and_are_never_negative() {
        let ages = [-5, 59, 60, 3599, 3600, 90_000].map(|now| age(at(0), at(now)));
        assert_eq!(ages, ["0s", "59s", "1m00s", "59m59s", "1h00m", "1d01h"]);
    }

    #[test]
    fn the_screen_has_maintenance_drains_remarks_and_stranded_vms() {
        let objects = [
            cluster_in_maintenance(),
            draining("w-1", "CannotLeave", "no room"),
            worker_with("w-2", "VMProvisioned", "VMRunning", "the firewall drops"),
        ];
        let expected = "\
Cluster ns/c: 2 of 2 machines ready, endpoint 192.0.2.10:6443
Hosts in maintenance: pve1 (draining), pve3 (cordoned)

MACHINE  ROLE    HOST  VMID  ADDRESS    NODE  STEP                 FOR
w-1      worker  pve1  1001  192.0.2.5  -     Ready (CannotLeave)  1m05s
w-2      worker  pve1  1001  192.0.2.5  -     Ready                1m05s

Needs a person:
  w-1: CannotLeave
    no room

Remarks:
  w-2
    the firewall drops

VMs that wait for a dead host:
  w-0: VM 1000 on pve2, for 1m05s, keeps 192.0.2.4
    waiting for pve2
";
        assert_eq!(screen(&overview(&objects, 165), "", at(165)), expected);
    }
}
