//! The controller as a process: leadership, shutdown, and objects that it cannot read.

use capve_lab::{eventually, scenario};
use serde_json::json;

use crate::support::{cluster, machine_in_mid_clone, ready_machine, vms_ever_created};

#[test]
fn leader_killed_in_mid_clone_gives_one_vm() {
    scenario().without_controller().run(async |lab| {
        let elect = ["--leader-elect", "--leader-election-namespace=capve-system"];
        let leases = lab.in_namespace("capve-system");
        let leader = lab.start_controller(&elect).await?;
        let lease =
            leases.wait_any("Lease", "that is held", |l| !l.text("/spec/holderIdentity").is_empty()).await?;
        lab.start_controller(&elect).await?;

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
