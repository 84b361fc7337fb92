//! A machine from creation to deletion, and whose fault it is when it does not come up.

use anyhow::{Result, ensure};
use capve_lab::{Lab, Object, eventually};
use pve_sim::{KUBEADM_ERROR, Outcome, Script};
use serde_json::json;

use crate::support::{cluster, machine_in_mid_clone, ready_machine, vms_ever_created};

on_proxmox_8_and_9!(
    template_cluster_comes_up,
    kubeadm_fails,
    kubeadm_fails_and_a_later_command_succeeds,
    bootstrap_provider_gives_no_data,
    bootstrap_data_is_empty,
    controller_restarts_in_mid_clone,
    deletion_leaves_nothing,
    deletion_in_mid_clone_leaves_nothing,
);

async fn template_cluster_comes_up(lab: &Lab) -> Result<()> {
    let template = lab.template("c").flavor("vm-template").workers(1);
    template.variable("NUM_CORES", 3).variable("MEMORY_MIB", 3072).generate().await?.create().await?;

    for machine in lab.wait_running(2).await? {
        let ours = lab.get("PveMachine", machine.text("/spec/infrastructureRef/name")).await?;
        let vm = lab.vm_of(&ours)?;
        assert!(vm.running);
        assert_eq!((vm.get("cores"), vm.get("memory")), (Some("3"), Some("3072")));
        assert!(vm.get("scsi0").is_some_and(|disk| disk.contains("size=20G")), "{:?}", vm.config);
        assert_eq!(machine.text("/spec/providerID").strip_prefix("proxmox://"), vm.uuid());
        assert_eq!(ours.text("/status/vm/host"), vm.host);
        assert_eq!(ours.text("/status/bootstrap/verdict"), "Succeeded");

        let node = lab.workload().get("Node", machine.text("/status/nodeRef/name")).await?;
        let address = &node["status"]["addresses"][0];
        let has_address = |machine: &Object| machine.items("/status/addresses").contains(address);
        lab.wait("Machine", machine.name(), "to have its guest's address", has_address).await?;

        eventually("the bootstrap data to leave Proxmox", async || {
            let user_data = lab.pve.seed(vm.vmid).and_then(|seed| seed.text("user-data"));
            ensure!(!user_data.is_some_and(|data| data.contains("kubeadm")), "the seed still has it");
            Ok(())
        })
        .await?;
    }
    lab.wait("Cluster", "c", "to be Available", |cluster| cluster.is("Available")).await?;
    assert_eq!(vms_ever_created(lab), 2);
    Ok(())
}

async fn kubeadm_fails(lab: &Lab) -> Result<()> {
    blames_the_guest(lab, Outcome::KubeadmFails).await
}

async fn kubeadm_fails_and_a_later_command_succeeds(lab: &Lab) -> Result<()> {
    blames_the_guest(lab, Outcome::KubeadmFailureMasked).await
}

async fn blames_the_guest(lab: &Lab, outcome: Outcome) -> Result<()> {
    let script = Script::new(outcome);
    lab.pve.guests(move |_| script.clone());
    cluster(lab).await?;
    lab.machine("c", "m").create().await?;

    let ours = lab.wait_reason("PveMachine", "m", "BootstrapFailed").await?;
    let ready = ours.condition("Ready");
    assert!(
        ready.message.starts_with("BootstrapFailed: ") && ready.message.contains(KUBEADM_ERROR),
        "{ready:?}"
    );
    assert_eq!(ready.status, "False");
    assert_eq!(ours.text("/status/failureReason"), "BootstrapFailed");
    assert_eq!(ours.text("/status/bootstrap/verdict"), "Failed");
    assert!(ours.is("VMProvisioned") && lab.vm_of(&ours)?.running);

    let mirrored = |machine: &Object| machine.condition("InfrastructureReady").reason == "BootstrapFailed";
    let machine = lab.wait("Machine", "m", "to show the failure", mirrored).await?;
    assert!(machine.is("BootstrapConfigReady"), "the bootstrap provider is not to blame");
    assert!(machine.condition("Ready").message.contains(KUBEADM_ERROR));
    assert_eq!(lab.wait_event("m", "BootstrapFailed").await?.text("/type"), "Warning");
    Ok(())
}

/// The real kubeadm bootstrap provider, asked for a file from a Secret that does not exist yet.
async fn bootstrap_provider_gives_no_data(lab: &Lab) -> Result<()> {
    cluster(lab).await?;
    let config = json!({
        "apiVersion": "bootstrap.cluster.x-k8s.io/v1beta2",
        "kind": "KubeadmConfig",
        "metadata": { "name": "m" },
        "spec": { "files": [{ "path": "/etc/motd", "contentFrom": { "secret": { "name": "motd", "key": "text" } } }] },
    });
    let config_ref =
        json!({ "apiGroup": "bootstrap.cluster.x-k8s.io", "kind": "KubeadmConfig", "name": "m" });
    let bootstrap = json!({ "bootstrap": { "dataSecretName": null, "configRef": config_ref } });
    lab.machine("c", "m").without("Secret").with(config).spec("Machine", bootstrap).create().await?;

    let ours = lab.wait_reason("PveMachine", "m", "BootstrapProviderFailed").await?;
    assert!(ours["status"]["failureReason"].is_null());
    assert_eq!(lab.pve.write_count(), 0);

    let motd = json!({ "apiVersion": "v1", "kind": "Secret", "metadata": { "name": "motd" }, "stringData": { "text": "hi" } });
    lab.create(&motd).await?;
    lab.wait_ready("PveMachine", "m").await?;
    Ok(())
}

async fn bootstrap_data_is_empty(lab: &Lab) -> Result<()> {
    cluster(lab).await?;
    lab.machine("c", "m").patch("Secret", json!({ "stringData": { "value": "" } })).create().await?;

    lab.wait_reason("PveMachine", "m", "BootstrapDataInvalid").await?;
    assert_eq!(lab.pve.write_count(), 0);
    Ok(())
}

async fn controller_restarts_in_mid_clone(lab: &Lab) -> Result<()> {
    cluster(lab).await?;
    let clone = machine_in_mid_clone(lab, "m").await?;
    lab.controller().kill();

    let calls_before = lab.pve.call_count();
    lab.start_controller(&[]).await?;
    eventually("the new controller to meet the unfinished clone", async || {
        ensure!(
            lab.pve.calls()[calls_before..]
                .iter()
                .any(|call| call.vmid().is_some() || call.path.contains("qmclone")),
            "it asked about neither the VM nor its task"
        );
        Ok(())
    })
    .await?;
    clone.release();

    lab.wait_running(1).await?;
    assert_eq!(vms_ever_created(lab), 1);
    Ok(())
}

async fn deletion_leaves_nothing(lab: &Lab) -> Result<()> {
    cluster(lab).await?;
    let going = lab.vm_of(&ready_machine(lab, "going").await?)?;
    let staying = lab.vm_of(&ready_machine(lab, "staying").await?)?;
    let disks_of_going =
        || lab.pve.volumes().iter().filter(|volume| volume.owner == Some(going.vmid)).count();
    assert!(disks_of_going() > 0);

    lab.delete("Machine", "going").await?;
    lab.wait_gone("PveMachine", "going").await?;
    let left: Vec<_> = lab.pve.created_vms().iter().map(|vm| (vm.vmid, vm.running)).collect();
    assert_eq!(left, [(staying.vmid, true)]);
    assert_eq!(disks_of_going(), 0);

    lab.delete("Machine", "staying").await?;
    lab.wait_gone("PveMachine", "staying").await?;
    lab.pve.ensure_nothing_left()
}

async fn deletion_in_mid_clone_leaves_nothing(lab: &Lab) -> Result<()> {
    cluster(lab).await?;
    let clone = machine_in_mid_clone(lab, "m").await?;

    lab.delete("Machine", "m").await?;
    lab.wait_reason("PveMachine", "m", "Deleting").await?;
    clone.release();

    lab.wait_gone("PveMachine", "m").await?;
    lab.pve.ensure_nothing_left()
}
