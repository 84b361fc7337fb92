//! The parts of Cluster API's contract that tell a provider to keep its hands off.

use capve_lab::{Object, scenario};
use serde_json::json;

use crate::support::{cluster, ready_machine, vms_ever_created};

const WATCH_FILTER: &str = "cluster.x-k8s.io/watch-filter";

fn paused(object: &Object) -> bool {
    object.is("Paused")
}

fn untouched(object: &Object) -> bool {
    object["status"].is_null() && object.items("/metadata/finalizers").is_empty()
}

#[test]
fn paused_cluster_keeps_its_vms() {
    scenario().run(async |lab| {
        cluster(lab).await?;
        let vm = lab.vm_of(&ready_machine(lab, "m").await?)?;

        lab.patch("Cluster", "c", json!({ "spec": { "paused": true } })).await?;
        lab.wait("PveCluster", "c", "to be paused", paused).await?;
        lab.wait("PveMachine", "m", "to be paused", paused).await?;
        lab.delete("PveMachine", "m").await?;

        // By the time a later machine has come and gone, the controller has passed over the paused one.
        lab.light_cluster("other").await?.create().await?;
        lab.machine("other", "witness").create().await?;
        lab.wait_ready("PveMachine", "witness").await?;
        lab.delete("Machine", "witness").await?;
        lab.wait_gone("PveMachine", "witness").await?;
        assert!(lab.pve.vm(vm.vmid).is_some_and(|vm| vm.running));

        lab.patch("Cluster", "c", json!({ "spec": { "paused": false } })).await?;
        lab.wait_gone("PveMachine", "m").await?;
        lab.pve.ensure_nothing_left()
    });
}

#[test]
fn paused_machine_gets_no_vm() {
    scenario().run(async |lab| {
        let pause = |value| json!({ "metadata": { "annotations": { "cluster.x-k8s.io/paused": value } } });
        cluster(lab).await?;
        lab.machine("c", "m").patch("PveMachine", pause(Some(""))).create().await?;
        lab.wait("PveMachine", "m", "to be paused", paused).await?;
        ready_machine(lab, "witness").await?;
        assert_eq!(vms_ever_created(lab), 1);

        lab.patch("PveMachine", "m", pause(None)).await?;
        assert_eq!(lab.wait_ready("PveMachine", "m").await?.condition("Paused").reason, "NotPaused");
        Ok(())
    });
}

#[test]
fn watch_filter_hides_other_objects() {
    scenario().without_controller().run(async |lab| {
        lab.start_controller(&["--watch-filter=a"]).await?;
        lab.light_cluster("unlabelled").await?.create().await?;
        lab.light_cluster("b").await?.label(WATCH_FILTER, "b").create().await?;
        lab.machine("b", "b").label(WATCH_FILTER, "b").create().await?;
        lab.light_cluster("a").await?.label(WATCH_FILTER, "a").create().await?;
        lab.machine("a", "a").label(WATCH_FILTER, "a").create().await?;

        lab.wait_ready("PveMachine", "a").await?;
        for (kind, name) in [("PveCluster", "unlabelled"), ("PveCluster", "b"), ("PveMachine", "b")] {
            assert!(untouched(&lab.get(kind, name).await?), "{kind} {name}");
        }
        Ok(())
    });
}

#[test]
fn controllers_split_by_watch_filter_share_a_proxmox() {
    scenario().without_controller().run(async |lab| {
        // As many VMIDs as machines, so that the two race for them.
        let tight = json!({ "vmidRange": { "start": 100, "end": 107 } });
        for shard in ["a", "b"] {
            let cluster = lab.light_cluster(shard).await?.spec("PveCluster", tight.clone());
            cluster.label(WATCH_FILTER, shard).create().await?;
            for number in 1..=4 {
                lab.machine(shard, &format!("{shard}{number}")).label(WATCH_FILTER, shard).create().await?;
            }
        }
        lab.start_controller(&["--watch-filter=a"]).await?;
        lab.start_controller(&["--watch-filter=b"]).await?;

        for machine in lab.wait_running(8).await? {
            let vm = lab.vm_of(&lab.get("PveMachine", machine.name()).await?)?;
            assert_eq!((vm.name(), vm.boots), (Some(machine.name()), 1));
        }
        assert_eq!(vms_ever_created(lab), 8);
        Ok(())
    });
}

#[test]
fn externally_managed_cluster_is_left_to_its_manager() {
    scenario().run(async |lab| {
        let external =
            json!({ "metadata": { "annotations": { "cluster.x-k8s.io/managed-by": "terraform" } } });
        lab.light_cluster("c").await?.patch("PveCluster", external).create().await?;
        let status = json!({ "initialization": { "provisioned": true } });
        lab.patch_status("PveCluster", "c", status.clone()).await?;

        ready_machine(lab, "m").await?;
        let ours = lab.get("PveCluster", "c").await?;
        assert_eq!(ours["status"], status);
        assert!(ours.items("/metadata/finalizers").is_empty());
        Ok(())
    });
}

#[test]
fn namespace_flag_hides_other_namespaces() {
    scenario().run(async |lab| {
        let elsewhere = lab.create_namespace(&format!("{}-not", lab.namespace())).await?;
        capve_lab::Draft::new(&elsewhere, lab.light_cluster("c").await?.objects).create().await?;
        let owned = |ours: &Object| !ours.items("/metadata/ownerReferences").is_empty();
        elsewhere.wait("PveCluster", "c", "to have its owner", owned).await?;

        cluster(lab).await?;
        ready_machine(lab, "witness").await?;
        assert!(untouched(&elsewhere.get("PveCluster", "c").await?));
        elsewhere.delete("Cluster", "c").await
    });
}
