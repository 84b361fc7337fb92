//! Copies of a PveMachine and of its VM. A record proves nothing alone, and a seed that another's VM needs stays.

use capve::api::{PveMachine, RECORD_ANNOTATION};
use pve_sim::{Fault, Rule, Script, Timings, VmSpec, World};
use serde_json::json;

use super::{cluster, cluster_in};
use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_copy_in_another_namespace_is_never_ready_and_takes_nothing_along() {
    let rig = cluster();
    let vm = rig.settled("m", template()).await;
    let (record, seeds) = (rig.record("m").unwrap(), rig.seeds());
    rig.add_cluster("other/c", json!({}));
    rig.settle().await;

    rig.crash_for(secs(5));
    rig.add_machine("other/c", "other/m", template());
    let annotations = json!({RECORD_ANNOTATION: record.encode().replace("default/m", "other/m")});
    let patch =
        json!({"metadata": {"annotations": annotations}, "spec": {"providerID": record.provider_id()}});
    rig.kube.patch::<PveMachine>("other/m", patch);
    assert!(!rig.try_run_until(mins(5), |rig| rig.is_ready("other/m")).await);
    rig.says(secs(1), "other/m", "RecordInvalid", &["copy of default/m"]).await;
    assert_eq!(rig.machine("other/m").unwrap().status.unwrap().initialization, None);

    rig.delete_machine("other/m");
    rig.settle().await;
    assert_eq!((rig.vm("m"), rig.seeds()), (Some(vm.clone()), seeds));
    rig.sim.reboot_vm(vm.vmid).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_copy_whose_vm_cannot_be_read_shows_nothing_of_the_original() {
    let rig = cluster();
    rig.settled("m", template()).await;
    // The copy has no Machine, so no pass gets as far as Proxmox.
    rig.copy_machine("m", "copy", |_| {}).unwrap();
    rig.says(mins(1), "copy", "WaitingForOwner", &[]).await;
    let status = rig.machine("copy").unwrap().status.unwrap();
    assert_eq!((status.initialization, status.vm), (None, None));
}

#[tokio::test(start_paused = true)]
async fn a_stranger_s_vm_that_cannot_be_read_holds_up_no_seed() {
    let mut world = world();
    world.vms.push(VmSpec::vm(100, "pve2", "bystander", "shared"));
    let rig = cluster_in(world, json!({}));
    rig.sim.inject(Rule::on("GET", "/nodes/pve2/**"), Fault::LoseReply);
    rig.settled("m", json!({"hosts": ["pve1"]})).await;
    assert_eq!(rig.seeds().len(), 1);
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn no_edit_of_a_copied_record_reaches_the_original_s_seed() {
    let rig = cluster();
    let vm = rig.settled("m", template()).await;
    let seeds = rig.seeds();
    for edit in [json!({"destroyed": true}), json!({"vmid": 777}), json!({"stage": "Placed", "host": "pve3"})]
    {
        rig.copy_machine("m", "copy", |record| record["vm"] = merged(record["vm"].take(), &edit)).unwrap();
        rig.kube.delete::<PveMachine>("copy");
        rig.run_until(mins(1), |rig| !rig.kube.exists::<PveMachine>("copy")).await;
        assert_eq!((rig.vm("m"), rig.seeds()), (Some(vm.clone()), seeds.clone()), "{edit}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_original_that_the_inventory_does_not_list_yet_keeps_its_seed() {
    let rig = cluster_in(World { timings: Timings::instant(), ..world() }, json!({}));
    rig.set_guests(|_| Script::default().delays(secs(30), secs(30)));
    rig.add_machine("c", "m", template());
    rig.says(secs(2), "m", "WaitingForBootstrap", &[]).await;
    let seeds = rig.seeds();
    rig.copy_machine("m", "copy", |record| record["vm"]["destroyed"] = true.into()).unwrap();
    rig.kube.delete::<PveMachine>("copy");
    rig.run_until(secs(10), |rig| !rig.kube.exists::<PveMachine>("copy")).await;
    assert_eq!(rig.seeds(), seeds);
}

#[tokio::test(start_paused = true)]
async fn a_restored_or_cloned_vm_still_starts_after_the_machine_is_gone() {
    for name in ["m", "renamed"] {
        let mut world = world();
        world.vms.extend((100..200).map(|vmid| VmSpec::vm(vmid, "pve2", "bystander", "shared")));
        let rig = cluster_in(world, json!({}));
        let vm = rig.settled("m", json!({"memory": {"size": "3Gi"}})).await;
        rig.sim.restore_vm(vm.vmid, 500).unwrap();
        rig.sim.rename_vm(500, name).unwrap();
        rig.finish().await;

        rig.sim.start_vm(500).unwrap();
        assert!(rig.has_told("m", "VM 500") && rig.has_told("m", "pvesm free"), "{name}");
        assert!(rig.sim.call_count() < 250, "not every VM is read: {} calls", rig.sim.call_count());
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_at_any_write_loses_no_warning_of_what_stays() {
    for fatal_write in 1.. {
        let rig = cluster();
        let vmid = rig.settled("m", template()).await.vmid;
        rig.sim.restore_vm(vmid, 500).unwrap();
        let mut writes = None;
        rig.intercept(move |sent| match &mut writes {
            None if sent.is_write() && sent.path.ends_with(&format!("/qemu/{vmid}")) => {
                writes = Some(0);
                Some(Mishap::LoseReply)
            }
            Some(writes) if sent.is_write() => {
                *writes += 1;
                (*writes == fatal_write).then_some(Mishap::Crash)
            }
            _ => None,
        });
        rig.delete_machine("m");
        rig.run_until(mins(10), |rig| !rig.kube.exists::<PveMachine>("m")).await;
        for words in ["pvesm list", "VM 500"] {
            assert!(rig.has_told("m", words), "no {words:?} after a crash at write {fatal_write}");
        }
        if !rig.timeline().iter().any(|line| line.contains("Crash at")) {
            assert!(fatal_write > 3, "the deletion has only {fatal_write} writes");
            break;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_seed_with_secrets_that_a_copy_has_attached_is_warned_of() {
    let rig = cluster();
    rig.set_guests(|_| Script::default().delays(secs(30), secs(30)));
    rig.add_machine("c", "m", template());
    rig.says(mins(1), "m", "WaitingForBootstrap", &[]).await;
    rig.sim.clone_vm(rig.vm("m").unwrap().vmid, 500).unwrap();
    rig.settle().await;
    assert!(rig.has_told("m", "may hold secrets") && rig.seeds().len() == 2);
}
