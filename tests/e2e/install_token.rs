//! The controller works with exactly what `capve setup` grants.

use anyhow::Result;
use capve_lab::{Lab, Object, pveum::set_up, scenario};
use pve_sim::{PciMapping, Version, World};
use serde_json::{Value, json};

#[test]
fn the_usual_token_is_enough_on_8() {
    is_enough(Version::V8, "", json!({}), json!({}));
}

#[test]
fn the_usual_token_is_enough_on_9() {
    is_enough(Version::V9, "", json!({}), json!({}));
}

#[test]
fn the_narrowest_token_is_enough_on_8() {
    the_narrowest_is_enough(Version::V8);
}

#[test]
fn the_narrowest_token_is_enough_on_9() {
    the_narrowest_is_enough(Version::V9);
}

fn the_narrowest_is_enough(version: Version) {
    let setup = "--pool k8s --template 9000 --storage shared,local-lvm --bridge vmbr0 --pci gpu";
    is_enough(
        version,
        setup,
        json!({ "resourcePool": "k8s" }),
        json!({ "pciDevices": [{ "mapping": "gpu" }] }),
    );
}

/// Makes a machine from each kind of source, with much of the hardware that there is, and deletes them.
fn is_enough(version: Version, setup: &str, cluster: Value, machine: Value) {
    let mut world = World::homelab(version);
    let devices = world.hosts.iter().map(|host| (host.name.clone(), 1)).collect();
    world.pci_mappings.push(PciMapping { id: "gpu".into(), devices, mdev: false });
    let world = set_up(world, &Vec::from_iter(setup.split_whitespace())).unwrap();
    let hardware = json!({
        "storage": "local-lvm",
        "firmware": "UEFI",
        "cpu": { "cores": 4 },
        "memory": { "size": "4Gi", "minimum": "2Gi" },
        "rootDisk": { "size": "30Gi" },
        "dataDisks": [{ "name": "data", "size": "10Gi" }],
        "interfaces": [{ "bridge": "vmbr0", "vlan": 20 }],
        "tags": ["team-a"],
    });
    // The clone is on another host than its template, so its disk is moved as well.
    let clone = json!({ "hosts": ["pve2"] });
    let image = json!({ "hosts": ["pve3"], "source": { "template": null, "image": { "url": "https://example.com/a.img" } } });

    scenario().world(world).run(async |lab| {
        lab.light_cluster("c").await?.spec("PveCluster", cluster).create().await?;
        for (name, source) in [("clone", clone), ("image", image)] {
            let draft = lab.machine("c", name).spec("PveMachine", source);
            draft.spec("PveMachine", hardware.clone()).spec("PveMachine", machine.clone()).create().await?;
        }
        for name in ["clone", "image"] {
            let ready = lab.wait_ready("PveMachine", name).await?;
            assert_eq!(ready["status"]["bootstrap"]["verdict"], "Succeeded");
        }
        lab.delete_clusters().await
    });
}

#[test]
fn a_condition_and_the_doctor_give_the_same_mend() {
    scenario().world(set_up(World::homelab(Version::V9), &[]).unwrap()).run(async |lab| {
        lab.pve.revoke(pve_sim::TOKEN_ID, "VM.Clone")?;
        lab.light_cluster("c").await?.create().await?;
        lab.machine("c", "m").create().await?;
        let condition = lab.wait_reason("PveMachine", "m", "PermissionDenied").await?.condition("Ready");

        let report = doctor(lab, &lab.get("PveMachine", "m").await?).await?;
        let findings = report["findings"].as_array().into_iter().flatten();
        let failed: Vec<_> = findings.filter(|finding| finding["status"] == "failed").collect();
        assert_eq!(failed.len(), 1, "{report}");
        for words in ["reason", "message", "mend"] {
            assert!(condition.message.contains(failed[0][words].as_str().unwrap()), "{condition:?} {report}");
        }

        lab.pve.grant(pve_sim::TOKEN_ID, "/vms", "VM.Clone")?;
        lab.wait_ready("PveMachine", "m").await.map(drop)
    });
}

async fn doctor(lab: &Lab, manifest: &Object) -> Result<Value> {
    let secret = lab.pve.credentials("unused");
    let credentials =
        capve::proxmox::Credentials::parse(|key| secret["stringData"][key].as_str().map(Into::into));
    let clusters = capve::doctor::manifest::parse(&manifest.to_string()).map_err(anyhow::Error::msg)?;
    Ok(json!(capve::doctor::examine(credentials, &clusters).await))
}
