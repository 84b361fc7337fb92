//! Objects that lose their status and UID while their VMs live on.

use anyhow::{Result, ensure};
use capve_lab::{Lab, eventually, scenario};
use pve_sim::{KUBEADM_ERROR, Outcome, Script};
use serde_json::json;

use crate::support::cluster;

#[test]
fn clusterctl_move_there_and_back_disturbs_no_vm() {
    scenario().run(async |here| {
        let draft = here.template("c").flavor("vm-template").workers(1).generate().await?;
        let own_credentials = json!({ "credentialsRef": { "name": "pve" } });
        draft.with(here.pve.credentials("pve")).spec("PveCluster", own_credentials).create().await?;
        here.wait_running(2).await?;
        seeds_are_swapped(here).await?;
        let writes = here.pve.write_count();

        let there = here.on_second_plane().await?;
        there.start_controller(&[]).await?;
        // A verdict that was judged again, and not carried over, would now have nothing to go on.
        here.pve.inject(
            pve_sim::Rule::on("*", "/nodes/*/qemu/*/agent/file-read"),
            pve_sim::Fault::refuse(500, "no"),
        );
        move_cluster(here, &there).await?;
        move_cluster(&there, here).await?;

        assert_eq!(here.pve.write_count(), writes);
        there.ensure_well_behaved()
    });
}

#[test]
fn backup_to_a_directory_is_restored_on_another_management_cluster() {
    scenario().run(async |here| {
        let draft = here.template("c").flavor("vm-template").workers(1).generate().await?;
        let own_credentials = json!({ "credentialsRef": { "name": "pve" } });
        draft.with(here.pve.credentials("pve")).spec("PveCluster", own_credentials).create().await?;
        here.wait_running(2).await?;
        seeds_are_swapped(here).await?;
        let (backup, writes) = (tempfile::tempdir()?, here.pve.write_count());
        here.clusterctl(&["move", &format!("--to-directory={}", backup.path().display())]).await?;
        here.patch("Cluster", "c", json!({ "spec": { "paused": true } })).await?;

        let there = here.on_second_plane().await?;
        there.start_controller(&[]).await?;
        there.clusterctl(&["move", &format!("--from-directory={}", backup.path().display())]).await?;
        there.wait_running(2).await?;
        assert_eq!(here.pve.write_count(), writes);
        there.delete_clusters().await?;
        here.patch("Cluster", "c", json!({ "spec": { "paused": false } })).await?;
        there.ensure_well_behaved()
    });
}

async fn move_cluster(from: &Lab, to: &Lab) -> Result<()> {
    from.clusterctl(&["move", &format!("--to-kubeconfig={}", to.plane.kubeconfig().display())]).await?;
    assert_eq!(from.list("PveMachine").await?, []);

    for machine in to.wait_running(2).await? {
        let ours = to.get("PveMachine", machine.text("/spec/infrastructureRef/name")).await?;
        assert_eq!(ours.text("/status/bootstrap/verdict"), "Succeeded");
        assert_eq!(to.vm_of(&ours)?.boots, 1);
    }
    to.get("Secret", "pve").await?;
    to.wait("Cluster", "c", "to be Available", |cluster| cluster.is("Available")).await.map(drop)
}

/// The last thing that the controller does to a VM that has come up.
async fn seeds_are_swapped(lab: &Lab) -> Result<()> {
    eventually("bootstrap data to leave Proxmox", async || {
        let isos = lab.pve.volumes().into_iter().filter_map(|volume| volume.bytes);
        let mut user_data = isos.filter_map(pve_sim::Seed::read).filter_map(|seed| seed.text("user-data"));
        ensure!(!user_data.any(|data| data.contains("kubeadm")), "an ISO still has some");
        Ok(())
    })
    .await
}

#[test]
fn restore_without_status_keeps_a_failed_verdict() {
    scenario().run(async |lab| {
        lab.pve.guests(|_| Script::new(Outcome::KubeadmFails));
        cluster(lab).await?;
        lab.machine("c", "m").create().await?;
        let before = lab.wait_reason("PveMachine", "m", "BootstrapFailed").await?;

        lab.controller().kill();
        lab.pve.stop_vm(lab.vm_of(&before)?.vmid)?;
        lab.patch_status("PveMachine", "m", json!(null)).await?;
        lab.start_controller(&[]).await?;

        let after = lab.wait_reason("PveMachine", "m", "BootstrapFailed").await?;
        assert!(after.condition("Ready").message.contains(KUBEADM_ERROR));
        assert_eq!(after["status"]["bootstrap"]["cause"], before["status"]["bootstrap"]["cause"]);
        assert_eq!(after["status"]["vm"]["id"], before["status"]["vm"]["id"]);
        Ok(())
    });
}
