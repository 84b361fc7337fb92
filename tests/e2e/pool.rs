//! Machine pools, under Cluster API's own MachinePool controller.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use capve_lab::{Draft, Lab, Object, eventually, scenario};
use pve_sim::{Actor, KUBEADM_ERROR, Outcome, Script, What};
use serde_json::{Value, json};

use crate::support::{cluster, vms_ever_created};

const POOL: &str = "c-workers";

/// A pool in the light cluster `c`, with ready-made bootstrap data.
pub fn light_pool(lab: &Lab, replicas: u32) -> Draft {
    let draft = lab.machine("c", POOL);
    let spec =
        |kind: &str| draft.objects.iter().find(|object| object["kind"] == kind).unwrap()["spec"].clone();
    let mut machine = spec("Machine");
    machine["infrastructureRef"]["kind"] = json!("PveMachinePool");
    let ours = json!({
        "apiVersion": "infrastructure.cluster.x-k8s.io/v1alpha1",
        "kind": "PveMachinePool",
        "metadata": { "name": POOL },
        "spec": { "template": spec("PveMachine") },
    });
    let theirs = json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "MachinePool",
        "metadata": { "name": POOL },
        "spec": { "clusterName": "c", "replicas": replicas, "template": { "spec": machine } },
    });
    draft.without("Machine").without("PveMachine").with(ours).with(theirs)
}

async fn members(lab: &Lab, kind: &str) -> Result<Vec<Object>> {
    let mut objects = lab.list(kind).await?;
    objects.retain(|object| object["metadata"]["labels"]["cluster.x-k8s.io/pool-name"].is_string());
    Ok(objects)
}

fn names(objects: &[Object]) -> BTreeSet<&str> {
    objects.iter().map(Object::name).collect()
}

/// Waits until we and Cluster API agree on `count` available members that all pass `test`, and gives their PveMachines.
async fn settled(lab: &Lab, count: usize, test: impl Fn(&Object) -> bool) -> Result<Vec<Object>> {
    eventually(&format!("the pool to settle at {count}"), async || {
        let found = members(lab, "PveMachine").await?;
        ensure!(found.len() == count && found.iter().all(&test), "its members are {:?}", names(&found));
        ensure!(names(&members(lab, "Machine").await?) == names(&found), "its Machines are others");
        let theirs = lab.get("MachinePool", POOL).await?;
        let ours =
            lab.get("PveMachinePool", theirs.text("/spec/template/spec/infrastructureRef/name")).await?;
        ensure!(ours.is("Ready") && ours["status"]["ready"] == true, "{:?}", ours.condition("Ready"));
        let ids: Vec<_> = found.iter().map(|member| member["spec"]["providerID"].clone()).collect();
        ensure!(theirs.items("/spec/providerIDList") == ids, "the MachinePool lists other providerIDs");
        for field in ["replicas", "availableReplicas"] {
            ensure!(
                theirs["status"][field] == count,
                "the MachinePool's {field} is {}",
                theirs["status"][field]
            );
        }
        Ok(found)
    })
    .await
}

async fn scale(lab: &Lab, replicas: u32) -> Result<Object> {
    lab.patch("MachinePool", POOL, json!({ "spec": { "replicas": replicas } })).await
}

async fn change_template(lab: &Lab, change: Value) -> Result<Object> {
    lab.patch("PveMachinePool", POOL, json!({ "spec": { "template": change } })).await
}

fn other_than(old: &[Object]) -> impl Fn(&Object) -> bool {
    |member| !names(old).contains(member.name())
}

/// The fewest and the most VMs that there were after the first `skip` changes, if there were `start` then.
fn vm_range(lab: &Lab, skip: usize, start: i32) -> (i32, i32) {
    let (mut now, mut range) = (start, (start, start));
    for change in lab.pve.history().iter().skip(skip).filter(|change| matches!(change.by, Actor::Token(_))) {
        now += i32::from(matches!(change.what, What::Created))
            - i32::from(matches!(change.what, What::Destroyed));
        range = (range.0.min(now), range.1.max(now));
    }
    range
}

#[test]
fn pool_goes_0_5_2_through_a_rollout_and_to_deletion() {
    scenario().run(async |lab| {
        let source = json!({ "source": { "image": null, "template": { "vmid": 9000 } } });
        let draft = lab.template("c").flavor("machine-pool").generate().await?;
        let draft = draft.spec("PveMachineTemplate", json!({ "template": { "spec": source } }));
        draft.spec("PveMachinePool", json!({ "template": source })).create().await?;
        lab.wait_running(1).await?;
        settled(lab, 0, |_| true).await?;

        scale(lab, 5).await?;
        let five = settled(lab, 5, |_| true).await?;
        assert_eq!(vms_ever_created(lab), 1 + 5);

        // The oldest would otherwise be the last to go.
        let mark = json!({ "metadata": { "annotations": { "cluster.x-k8s.io/delete-machine": "" } } });
        lab.patch("Machine", five[0].name(), mark).await?;
        scale(lab, 2).await?;
        let two = settled(lab, 2, |_| true).await?;
        assert_eq!(names(&two), names(&five[1..3]));

        let before = lab.pve.history().len();
        change_template(lab, json!({ "cpu": { "cores": 3 } })).await?;
        for member in settled(lab, 2, other_than(&two)).await? {
            assert_eq!(lab.vm_of(&member)?.get("cores"), Some("3"));
        }
        assert_eq!((vm_range(lab, before, 2), vms_ever_created(lab)), ((2, 3), 1 + 5 + 2));

        lab.delete("MachinePool", POOL).await?;
        lab.wait_gone("MachinePool", POOL).await?;
        assert_eq!(lab.pve.created_vms().len(), 1);
        assert_eq!((lab.list("PveMachinePool").await?, members(lab, "PveMachine").await?), (vec![], vec![]));
        lab.wait_running(1).await?;
        assert_eq!(lab.workload().list("Node").await?.len(), 1);
        Ok(())
    });
}

#[test]
fn member_whose_bootstrap_fails_is_reported_and_replaced() {
    scenario().run(async |lab| {
        let has_failed = AtomicBool::new(false);
        lab.pve.guests(move |_| {
            Script::new(if has_failed.swap(true, Ordering::Relaxed) {
                Outcome::Success
            } else {
                Outcome::KubeadmFails
            })
        });
        cluster(lab).await?;
        let keep = json!({ "template": { "onFailure": "Keep" } });
        light_pool(lab, 2).spec("PveMachinePool", keep).create().await?;

        let pool = lab.wait_reason("PveMachinePool", POOL, "MachinesFailedBootstrap").await?;
        let message = pool.condition("Ready").message;
        assert!(message.contains("1 of 2 BootstrapFailed: ") && message.contains(KUBEADM_ERROR), "{message}");
        assert_eq!(pool["status"]["ready"], true);
        lab.wait_event(POOL, KUBEADM_ERROR).await?;

        // There is no MachineHealthCheck, and the member that is well stays.
        change_template(lab, json!({ "onFailure": null })).await?;
        settled(lab, 2, |member| !message.contains(member.name())).await?;
        assert_eq!(vms_ever_created(lab), 3);
        Ok(())
    });
}

#[test]
fn new_version_rolls_and_new_data_or_tags_do_not() {
    scenario().run(async |lab| {
        cluster(lab).await?;
        let strategy = json!({ "strategy": { "maxSurge": 0, "maxUnavailable": 1 } });
        light_pool(lab, 2).spec("PveMachinePool", strategy).create().await?;
        let old = settled(lab, 2, |_| true).await?;

        let draft = lab.machine("c", POOL);
        let data = draft.objects[0]["stringData"]["value"].as_str().unwrap().replace("lablab.", "rotate.");
        lab.patch("Secret", &format!("c-{POOL}"), json!({ "stringData": { "value": data } })).await?;
        change_template(lab, json!({ "tags": ["blue"] })).await?;
        let is_tagged = |member: &Object| {
            lab.vm_of(member).is_ok_and(|vm| vm.get("tags").is_some_and(|tags| tags.contains("blue")))
        };
        assert_eq!(names(&settled(lab, 2, is_tagged).await?), names(&old));

        let before = lab.pve.history().len();
        lab.patch(
            "MachinePool",
            POOL,
            json!({ "spec": { "template": { "spec": { "version": "v1.34.9" } } } }),
        )
        .await?;
        for member in settled(lab, 2, other_than(&old)).await? {
            let seed = lab.pve.seed(lab.vm_of(&member)?.vmid).unwrap();
            assert!(seed.text("meta-data").unwrap().contains("1.34.9"));
        }
        assert_eq!((vm_range(lab, before, 2), vms_ever_created(lab)), ((1, 2), 4));
        Ok(())
    });
}

#[test]
fn member_that_is_unhealthy_or_deleted_by_hand_is_replaced() {
    scenario().run(async |lab| {
        cluster(lab).await?;
        let checks = json!({ "unhealthyNodeConditions": [{ "type": "Ready", "status": "Unknown", "timeoutSeconds": 1 }] });
        let health_check = json!({
            "apiVersion": "cluster.x-k8s.io/v1beta2",
            "kind": "MachineHealthCheck",
            "metadata": { "name": POOL },
            "spec": { "clusterName": "c", "checks": checks, "selector": { "matchLabels": { "cluster.x-k8s.io/pool-name": POOL } } },
        });
        light_pool(lab, 1).with(health_check).create().await?;
        let first = settled(lab, 1, |_| true).await?;

        let machine = lab.get("Machine", first[0].name()).await?;
        let silent = json!({ "conditions": [{ "type": "Ready", "status": "Unknown", "lastTransitionTime": "2020-01-01T00:00:00Z" }] });
        lab.workload().patch_status("Node", machine.text("/status/nodeRef/name"), silent).await?;
        lab.wait_event(POOL, "1 of 1 unhealthy").await?;
        let second = settled(lab, 1, other_than(&first)).await?;

        lab.delete("PveMachine", second[0].name()).await?;
        settled(lab, 1, other_than(&second)).await?;
        assert_eq!(vms_ever_created(lab), 3);
        Ok(())
    });
}

#[test]
fn members_that_never_get_a_machine_are_replaced_and_removed() {
    scenario().run(async |lab| {
        // Without a way into the workload cluster, Cluster API makes no Machines for a pool.
        let mut draft = lab.light_cluster("c").await?;
        draft.objects.retain(|object| object["type"] != "cluster.x-k8s.io/secret");
        draft.create().await?;
        light_pool(lab, 1).create().await?;
        let first = lab
            .wait_any("PveMachine", "that waits", |it| it.condition("Ready").reason == "WaitingForOwner")
            .await?;

        change_template(lab, json!({ "timeouts": { "create": "1s", "bootstrap": "1s" } })).await?;
        lab.wait_gone("PveMachine", first.name()).await?;
        lab.wait_any("PveMachine", "in its place", |_| true).await?;

        lab.delete("MachinePool", POOL).await?;
        lab.wait_gone("MachinePool", POOL).await?;
        assert_eq!((lab.list("PveMachine").await?, vms_ever_created(lab)), (vec![], 0));
        Ok(())
    });
}

#[test]
fn paused_pool_waits_and_a_successor_takes_its_members_over() {
    scenario().without_controller().run(async |lab| {
        let filter = "cluster.x-k8s.io/watch-filter";
        lab.start_controller(&["--watch-filter=a"]).await?;
        lab.light_cluster("c").await?.label(filter, "a").create().await?;
        light_pool(lab, 1).label(filter, "a").create().await?;
        let old = settled(lab, 1, |_| true).await?;

        let pause =
            |value: Value| json!({ "metadata": { "annotations": { "cluster.x-k8s.io/paused": value } } });
        lab.patch("PveMachinePool", POOL, pause(json!(""))).await?;
        scale(lab, 2).await?;
        change_template(lab, json!({ "tags": ["blue"] })).await?;
        let has_seen_all = |pool: &Object| {
            let mut conditions = pool.items("/status/conditions").iter();
            pool.is("Paused")
                && conditions.any(|it| it["observedGeneration"] == pool["metadata"]["generation"])
        };
        lab.wait("PveMachinePool", POOL, "to be paused", has_seen_all).await?;
        assert_eq!(names(&lab.list("PveMachine").await?), names(&old));
        lab.patch("PveMachinePool", POOL, pause(Value::Null)).await?;
        let two = settled(lab, 2, |_| true).await?;

        let successor = light_pool(lab, 2).without("MachinePool").without("Secret").label(filter, "a");
        successor.patch("PveMachinePool", json!({ "metadata": { "name": "next" } })).create().await?;
        let turn = json!({ "spec": { "template": { "spec": { "infrastructureRef": { "name": "next" } } } } });
        lab.patch("MachinePool", POOL, turn).await?;
        settled(lab, 2, |member| {
            member.items("/metadata/ownerReferences").iter().any(|it| it["name"] == "next")
        })
        .await?;
        lab.delete("PveMachinePool", POOL).await?;
        lab.wait_gone("PveMachinePool", POOL).await?;
        assert_eq!(names(&settled(lab, 2, |_| true).await?), names(&two));
        Ok(())
    });
}

#[test]
fn clusterctl_move_keeps_the_members() {
    scenario().run(async |here| {
        here.template("c").flavor("machine-pool").workers(2).generate().await?.create().await?;
        here.wait_running(3).await?;
        let before = settled(here, 2, |_| true).await?;

        let there = here.on_second_plane().await?;
        there.start_controller(&[]).await?;
        here.clusterctl(&["move", &format!("--to-kubeconfig={}", there.plane.kubeconfig().display())])
            .await?;
        assert_eq!(here.list("PveMachine").await?, []);
        assert_eq!(names(&settled(&there, 2, |_| true).await?), names(&before));

        scale(&there, 3).await?;
        settled(&there, 3, |_| true).await?;
        assert_eq!(vms_ever_created(here), 1 + 3);
        there.delete_clusters().await?;
        there.ensure_well_behaved()
    });
}
