//! The controller as a process: leadership, shutdown, and objects that it cannot read.

use anyhow::Result;
use capve_lab::{Controller, Kube, Lab, Object, eventually, free_port, scenario};
use serde_json::json;

use crate::support::{cluster, machine_in_mid_clone, ready_machine, vms_ever_created};

const ELECT: [&str; 2] = ["--leader-elect", "--leader-election-namespace=capve-system"];

#[test]
fn leader_killed_in_mid_clone_gives_one_vm() {
    scenario().without_controller().run(async |lab| {
        let leases = lab.in_namespace("capve-system");
        let leader = lab.start_controller(&ELECT).await?;
        let lease = lease_of(lab, &leader).await?;
        lab.start_controller(&ELECT).await?;

        cluster(lab).await?;
        let clone = machine_in_mid_clone(lab, "m").await?;
        leader.kill();
        clone.release();

        lab.wait_running(1).await?;
        assert_eq!(vms_ever_created(lab), 1);
        let holder = leases.get("Lease", lease.name()).await?["spec"]["holderIdentity"].clone();
        assert_ne!(holder, lease["spec"]["holderIdentity"]);
        Ok(())
    });
}

#[test]
fn leader_whose_lease_is_taken_exits_and_the_standby_goes_on() {
    scenario().without_controller().run(async |lab| {
        lose_the_lease(lab, async |leases, lease| {
            leases.patch("Lease", lease.name(), json!({ "spec": { "holderIdentity": "another" } })).await
        })
        .await
    });
}

#[test]
fn leader_that_cannot_renew_exits_before_the_standby_goes_on() {
    scenario().without_controller().run(async |lab| {
        // Nothing serves this webhook, so the API server fails every write that names the leader as the holder.
        lose_the_lease(lab, async |leases, lease| {
            let holder = lease.text("/spec/holderIdentity");
            let renewals = json!({
                "apiGroups": ["coordination.k8s.io"],
                "apiVersions": ["v1"],
                "resources": ["leases"],
                "operations": ["UPDATE"],
            });
            let is_leader = format!("object.spec.?holderIdentity == optional.of('{holder}')");
            let webhook = json!({
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": "ValidatingWebhookConfiguration",
                "metadata": { "name": lease.name() },
                "webhooks": [{
                    "name": "renewals.example.com",
                    "clientConfig": { "url": format!("https://127.0.0.1:{}", free_port()) },
                    "rules": [renewals],
                    "matchConditions": [{ "name": "leader", "expression": is_leader }],
                    "admissionReviewVersions": ["v1"],
                    "sideEffects": "None",
                }],
            });
            leases.create(&webhook).await
        })
        .await
    });
}

/// Lets `depose` strike a leader in mid clone. The leader must exit, and leave the machine to its standby.
async fn lose_the_lease(lab: &Lab, depose: impl AsyncFnOnce(&Kube, &Object) -> Result<Object>) -> Result<()> {
    let leases = lab.in_namespace("capve-system");
    let leader = lab.start_controller(&ELECT).await?;
    let lease = lease_of(lab, &leader).await?;
    let standby = lab.start_controller(&ELECT).await?;
    cluster(lab).await?;
    let clone = machine_in_mid_clone(lab, "m").await?;

    depose(&leases, &lease).await?;
    assert_eq!(leader.wait_exit().await?.code(), Some(1));
    assert!(!standby.log().contains("became the leader"), "there were two leaders at once");
    assert!(leader.log().contains("the Lease was lost or could not be renewed in time"));
    assert_eq!(lab.pve.write_count(), 1, "only the clone was asked for");
    clone.release();

    assert_eq!(lease_of(lab, &standby).await?.name(), lease.name());
    lab.wait_running(1).await?;
    assert_eq!(vms_ever_created(lab), 1);
    Ok(())
}

/// Waits until `controller` holds a Lease. Other scenarios have theirs in the same namespace.
async fn lease_of(lab: &Lab, controller: &Controller) -> Result<Object> {
    let process = format!("_{}_", controller.pid());
    let is_held = |lease: &Object| lease.text("/spec/holderIdentity").contains(&process);
    lab.in_namespace("capve-system").wait_any("Lease", "that the controller holds", is_held).await
}

#[test]
fn sigterm_in_mid_clone_ends_cleanly() {
    scenario().run(async |lab| {
        cluster(lab).await?;
        let clone = machine_in_mid_clone(lab, "m").await?;
        assert!(lab.controller().terminate().await?.success());
        clone.release();

        lab.start_controller(&[]).await?;
        ready_machine(lab, "next").await?;
        lab.wait_running(2).await?;
        assert_eq!(vms_ever_created(lab), 2);
        Ok(())
    });
}

/// As after a downgrade: the CRD admits a value that this build has never heard of.
#[test]
fn undecodable_object_holds_up_no_other() {
    scenario().own_plane().without_controller().run(async |lab| {
        let (kind, name) = ("CustomResourceDefinition", "pvemachines.infrastructure.cluster.x-k8s.io");
        let mut versions = lab.get(kind, name).await?["spec"]["versions"].clone();
        versions[0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["onFailure"] =
            json!({ "type": "string" });
        lab.patch(kind, name, json!({ "spec": { "versions": versions } })).await?;

        cluster(lab).await?;
        let add_undecodable = async |name| {
            let draft = lab.machine("c", name).without("Secret");
            draft.spec("PveMachine", json!({ "onFailure": "Quarantine" })).create().await
        };
        eventually("the wider CRD to take effect", async || add_undecodable("listed").await).await?;
        lab.start_controller(&[]).await?;
        add_undecodable("watched").await?;

        ready_machine(lab, "good").await?;
        assert_eq!(vms_ever_created(lab), 1);
        Ok(())
    });
}
