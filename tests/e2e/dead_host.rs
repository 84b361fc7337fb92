//! Hosts that die or are cut off, and the addresses of VMs that outlive their objects.

use anyhow::{Context, Result, ensure};
use capve_lab::{Lab, Object, eventually, scenario};
use pve_sim::{Version, VmView, World};
use serde_json::{Value, json};

use crate::support::cluster;

fn pool() -> Value {
    let spec = json!({ "addresses": ["192.0.2.60-192.0.2.69"], "prefix": 24, "gateway": "192.0.2.1" });
    json!({ "metadata": { "name": "lan" }, "spec": spec })
}

/// A machine that has a static address, and is never on the host that answers for Proxmox.
fn elsewhere() -> Value {
    let pool = json!({ "apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "lan" });
    json!({ "hosts": ["pve2", "pve3"], "timeouts": { "hostDown": "1s" }, "interfaces": [{ "addressesFromPools": [pool] }] })
}

async fn addresses(lab: &Lab) -> Result<Vec<String>> {
    let mut all: Vec<_> =
        lab.list("IPAddress").await?.iter().map(|it| it.text("/spec/address").to_owned()).collect();
    all.sort();
    Ok(all)
}

fn lists(ours: &Object, vm: &VmView) -> bool {
    ours["status"]["strandedVMs"][0]["id"] == vm.vmid
}

/// Kills the host of a cluster's worker, and waits until its health check has had it replaced.
async fn lose_a_worker(lab: &Lab) -> Result<VmView> {
    let draft = lab.template("c").flavor("vm-template").workers(1).generate().await?;
    draft
        .with(lab.pve.credentials("pve"))
        .spec("PveCluster", json!({ "credentialsRef": { "name": "pve" } }))
        .patch_named(
            "PveMachineTemplate",
            "control-plane",
            json!({ "spec": { "template": { "spec": { "hosts": ["pve1"] } } } }),
        )
        .patch_named(
            "PveMachineTemplate",
            "workers",
            json!({ "spec": { "template": { "spec": elsewhere() } } }),
        )
        .create()
        .await?;
    let machines = lab.wait_running(2).await?;
    let worker =
        machines.iter().find(|machine| machine.name().contains("workers")).context("no worker")?.name();
    let vm = lab.vm_of(&lab.get("PveMachine", worker).await?)?;

    lab.pve.host_off(&vm.host)?;
    let silent =
        json!({ "type": "Ready", "status": "Unknown", "lastTransitionTime": "2026-01-01T00:00:00Z" });
    lab.workload().patch_status("Node", worker, json!({ "conditions": [silent] })).await?;
    lab.wait_gone("Machine", worker).await?;
    lab.wait_running(2).await?;
    lab.wait("PveCluster", "c", "to list the VM", |ours| lists(ours, &vm)).await?;
    assert_eq!(addresses(lab).await?, ["192.0.2.60", "192.0.2.61"]);
    Ok(vm)
}

async fn host_comes_back(lab: &Lab, vm: &VmView) -> Result<()> {
    lab.pve.host_on(&vm.host)?;
    lab.wait("PveCluster", "c", "to forget the VM", |ours| !lists(ours, vm)).await?;
    assert_eq!(lab.pve.vm(vm.vmid), None);
    eventually("its address to be free", async || {
        ensure!(addresses(lab).await? == ["192.0.2.61"], "it is not");
        Ok(())
    })
    .await
}

#[test]
fn worker_on_a_dead_host_is_replaced_and_its_vm_goes_later_on_proxmox_8() {
    scenario().proxmox(Version::V8).run(async |lab| {
        let _ipam = lab.serve_addresses(vec![pool()]);
        let vm = lose_a_worker(lab).await?;
        let screen = String::from_utf8(lab.capve(&["status", "c"]).output().await?.stdout)?;
        assert!(screen.contains(&vm.vmid.to_string()) && screen.contains("192.0.2.60"), "{screen}");
        host_comes_back(lab, &vm).await
    });
}

#[test]
fn worker_on_a_dead_host_is_replaced_and_its_vm_goes_after_a_move_on_proxmox_9() {
    scenario().run(async |here| {
        let ipam = here.serve_addresses(vec![pool()]);
        let vm = lose_a_worker(here).await?;
        drop(ipam);
        let there = here.on_second_plane().await?;
        there.start_controller(&[]).await?;
        here.clusterctl(&["move", &format!("--to-kubeconfig={}", there.plane.kubeconfig().display())])
            .await?;
        assert_eq!(addresses(&there).await?, ["192.0.2.60", "192.0.2.61"]);
        let _ipam = there.serve_addresses(vec![pool()]);
        there.wait("PveCluster", "c", "to list the VM again", |ours| lists(ours, &vm)).await?;
        host_comes_back(&there, &vm).await?;
        there.delete_clusters().await?;
        there.ensure_well_behaved()
    });
}

#[test]
fn nothing_is_let_go_from_the_side_of_a_partition_that_lacks_the_qdevice() {
    for version in [Version::V8, Version::V9] {
        scenario().world(World { qdevice: true, ..World::homelab_of(version, 2) }).run(async |lab| {
            let _ipam = lab.serve_addresses(vec![pool()]);
            cluster(lab).await?;
            lab.machine("c", "m").spec("PveMachine", elsewhere()).create().await?;
            let vm = lab.vm_of(&lab.wait_ready("PveMachine", "m").await?)?;

            lab.pve.cut_off("pve1")?;
            lab.delete("Machine", "m").await?;
            let lacks_quorum =
                |ours: &Object| ours.condition("ProxmoxAvailable").message.contains("no quorum");
            lab.wait("PveCluster", "c", "to see the partition", lacks_quorum).await?;
            let says_so = |ours: &Object| ours.condition("Ready").message.contains("no quorum");
            lab.wait("PveMachine", "m", "to see it too", says_so).await?;
            let reads = || lab.pve.calls().iter().filter(|call| call.path == "/cluster/resources").count();
            let before = reads();
            eventually("two more looks, which outlast timeouts.hostDown", async || {
                ensure!(reads() >= before + 2, "there were fewer");
                Ok(())
            })
            .await?;
            assert!(says_so(&lab.get("PveMachine", "m").await?));
            assert!(lab.get("PveCluster", "c").await?["status"]["strandedVMs"].is_null());
            assert!(lab.pve.vm(vm.vmid).is_some_and(|now| now.running));
            lab.pve.mend_network();
            Ok(())
        });
    }
}

#[test]
fn foreground_deletion_keeps_the_address_until_the_vm_is_gone() {
    scenario().run(async |lab| {
        let _ipam = lab.serve_addresses(vec![pool()]);
        cluster(lab).await?;
        lab.machine("c", "m").spec("PveMachine", elsewhere()).create().await?;
        let vm = lab.vm_of(&lab.wait_ready("PveMachine", "m").await?)?;
        lab.pve.lock_vm(vm.vmid, "backup")?;

        lab.kubectl(&["delete", "pvemachine", "m", "--cascade=foreground", "--wait=false"]).await?;
        let is_collected =
            |ours: &Object| !ours["metadata"]["finalizers"].to_string().contains("foregroundDeletion");
        lab.wait("PveMachine", "m", "to have no dependants left", is_collected).await?;
        assert!(lab.get("IPAddressClaim", "m-net0-0").await?["metadata"]["deletionTimestamp"].is_null());
        assert_eq!(addresses(lab).await?, ["192.0.2.60"]);

        lab.pve.unlock_vm(vm.vmid)?;
        lab.wait_gone("IPAddressClaim", "m-net0-0").await?;
        assert_eq!(lab.pve.vm(vm.vmid), None);
        Ok(())
    });
}
