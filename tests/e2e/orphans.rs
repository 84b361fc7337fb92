//! `capve orphans`.

use capve_lab::{command, output, scenario};
use serde_json::{Value, json};

use crate::support::{cluster, ready_machine};

#[test]
fn lists_what_has_our_marker_and_no_object_and_removes_nothing() {
    scenario().run(async |lab| {
        cluster(lab).await?;
        let kept = lab.vm_of(&ready_machine(lab, "kept").await?)?;
        let lost = lab.vm_of(&ready_machine(lab, "lost").await?)?;
        lab.pve.clone_vm(kept.vmid, 200)?;
        lab.controller().kill();
        lab.patch("PveMachine", "lost", json!({ "metadata": { "finalizers": null } })).await?;
        lab.delete("PveMachine", "lost").await?;

        let writes = lab.pve.write_count();
        let secret = &lab.pve.credentials("")["stringData"];
        let mut orphans = command(env!("CARGO_BIN_EXE_capve"));
        orphans.args(["orphans", "-o", "json"]).env("KUBECONFIG", lab.plane.kubeconfig());
        for (variable, key) in [("URL", "url"), ("TOKEN", "token"), ("SECRET", "secret"), ("CA", "root_ca")] {
            orphans.env(format!("PROXMOX_{variable}"), secret[key].as_str().unwrap());
        }
        let found: Value = serde_json::from_str(&output(orphans).await?)?;

        assert_eq!(lab.pve.write_count(), writes);
        let (vms, seeds) = (found["vms"].as_array().unwrap(), found["seeds"].as_array().unwrap());
        assert_eq!(vms.iter().map(|vm| &vm["vmid"]).collect::<Vec<_>>(), [lost.vmid]);
        assert_eq!(vms[0]["command"], format!("qm stop {0} && qm destroy {0} --purge", lost.vmid));
        assert!(
            !seeds.is_empty() && seeds.iter().all(|seed| seed["uuid"] == lost.uuid().unwrap()),
            "{seeds:?}"
        );

        // The seed of `kept` would stay for as long as a copy has it attached.
        lab.pve.remove_vm(200)?;
        // Doing as it says leaves nothing, which the scenario checks at its end.
        lab.pve.remove_vm(lost.vmid)?;
        for seed in seeds {
            lab.pve.remove_volume(seed["host"].as_str().unwrap(), seed["volume"].as_str().unwrap())?;
        }
        lab.start_controller(&[]).await.map(drop)
    });
}
