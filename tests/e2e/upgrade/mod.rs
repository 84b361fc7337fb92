//! An upgrade in the middle of everything: the released capve begins, and today's goes on.

mod released;
mod samples;

use std::{collections::BTreeSet, env};

use anyhow::{Context, Result, ensure};
use capve_lab::{Lab, Object, command, eventually, output, parse_manifests, scenario};
use pve_sim::{Outcome, Script, VmView, What};
use serde_json::{Value, json};

use self::released::Released;

const RECORD: &str = "/metadata/annotations/pve.infrastructure.cluster.x-k8s.io~1record";
const POOL: &str = "c-workers";
const LOAD_BALANCER: &str = "c-lb";

/// The machines that have come to rest before the upgrade, with the reason that their `Ready` keeps.
const AT_REST: [(&str, &str); 4] = [
    ("ready", "Ready"),
    ("failed", "BootstrapFailed"),
    ("timed-out", "BootstrapTimedOut"),
    ("hanging", "WaitingForBootstrap"),
];
/// The machines that are being deleted at the upgrade.
const DELETED: [&str; 3] = ["shutting-down", "stopping", "destroying"];

#[test]
#[ignore = "needs the released capve; `make test-upgrade` builds it"]
fn machines_at_every_stage_go_on_after_an_upgrade() {
    let program = env::var("RELEASED_CAPVE").expect("RELEASED_CAPVE names the released capve");
    scenario().own_plane().without_controller().run(async |lab| {
        lab.pve.guests(|boot| {
            Script::new(match boot.name.as_str() {
                "failed" => Outcome::KubeadmFails,
                "timed-out" | "hanging" => Outcome::Hangs,
                _ => Outcome::Success,
            })
        });
        let range = json!({ "addresses": ["192.0.2.50-192.0.2.59"], "prefix": 24, "gateway": "192.0.2.1" });
        let _ipam = lab.serve_addresses(vec![json!({ "metadata": { "name": "lan" }, "spec": range })]);

        install_crds_of(lab, &program).await?;
        let held_tasks = Released { lab, program: &program }.bring_machines_to_every_stage().await?;
        assert!(lab.controller().terminate().await?.success());
        let before = Before::take(lab).await?;
        if let Some(file) = env::var_os("SAMPLES") {
            samples::write(lab, file.as_ref()).await?;
        }

        install_crds_of(lab, "capve").await?;
        for machine in &before.machines {
            set_paused(lab, machine.name(), false).await?;
        }
        lab.start_controller(&[]).await?;
        held_tasks.iter().for_each(pve_sim::Gate::release);

        wait_for_the_right_ends(lab, &before).await?;
        before.assert_verdicts_and_vms_are_kept(lab).await?;
        pool_and_load_balancer_go_on(lab).await
    });
}

/// How things stood between the two controllers.
struct Before {
    machines: Vec<Object>,
    vms: Vec<VmView>,
    changes: usize,
}

impl Before {
    async fn take(lab: &Lab) -> Result<Self> {
        let (vms, changes) = (lab.pve.created_vms(), lab.pve.history().len());
        Ok(Self { machines: lab.list("PveMachine").await?, vms, changes })
    }

    fn staying(&self) -> impl Iterator<Item = &Object> {
        self.machines.iter().filter(|machine| !DELETED.contains(&machine.name()))
    }

    async fn assert_verdicts_and_vms_are_kept(&self, lab: &Lab) -> Result<()> {
        let mut kept = BTreeSet::new();
        for old in self.staying() {
            let (name, new) = (old.name(), lab.get("PveMachine", old.name()).await?);
            for field in ["/metadata/uid", "/spec/providerID", "/status/failureReason"] {
                assert_eq!(new.text(field), old.text(field), "{field} of {name}");
            }
            if ["Succeeded", "Failed"].contains(&old.text("/status/bootstrap/verdict")) {
                for field in ["/status/bootstrap/verdict", "/status/bootstrap/message", "/status/addresses"] {
                    assert_eq!(new.pointer(field), old.pointer(field), "{field} of {name}");
                }
            }
            let vm = lab.vm_of(&new)?;
            assert!(vm.running && vm.boots == 1, "the VM of {name} was not started exactly once: {vm:?}");
            kept.insert(vm.incarnation);
        }
        assert_eq!(lab.pve.created_vms().len(), kept.len(), "there is a VM without a machine");

        // A VM that was made again would have had to be destroyed first.
        let is_going = |vm: &&VmView| vm.name().is_some_and(|it| it == "given-up" || DELETED.contains(&it));
        let going: Vec<_> = self.vms.iter().filter(is_going).map(|vm| vm.incarnation).collect();
        for change in lab.pve.history_since(self.changes) {
            assert!(change.what != What::Destroyed || going.contains(&change.incarnation), "{change:?}");
        }
        Ok(())
    }
}

async fn wait_for_the_right_ends(lab: &Lab, before: &Before) -> Result<()> {
    for name in DELETED {
        lab.wait_gone("PveMachine", name).await?;
    }
    for (name, reason) in AT_REST {
        // The new tag shows that today's controller has taken the machine up, and that its status is no leftover.
        let changed = lab.patch("PveMachine", name, json!({ "spec": { "tags": ["upgraded"] } })).await?;
        let is_seen = |machine: &Object| {
            let is_current = |it: &Value| it["observedGeneration"] == changed["metadata"]["generation"];
            let tags = lab.vm_of(machine).ok().and_then(|vm| vm.config.get("tags").cloned());
            machine.items("/status/conditions").iter().all(is_current)
                && tags.is_some_and(|tags| tags.contains("upgraded"))
                && record(machine)["vm"]["request"].is_null()
        };
        let machine = lab.wait("PveMachine", name, "to get a new tag", is_seen).await?;
        assert_eq!(machine.condition("Ready").reason, reason, "{name}");
    }
    for machine in before.staying().filter(|it| AT_REST.iter().all(|(name, _)| *name != it.name())) {
        wait_finished(lab, machine.name()).await?;
    }
    Ok(())
}

/// The pool numbers its next member after the released one's, and the load balancer takes a new backend.
async fn pool_and_load_balancer_go_on(lab: &Lab) -> Result<()> {
    lab.patch("MachinePool", POOL, json!({ "spec": { "replicas": 3 } })).await?;
    wait_for_member(lab, 4).await?;

    lab.machine("c", "control-plane").label("cluster.x-k8s.io/control-plane", "").create().await?;
    let control_plane = wait_finished(lab, "control-plane").await?;
    let backend = format!("{}:", control_plane.text("/status/addresses/1/address"));
    let vmid = lab.vm_of(&lab.get("PveMachine", LOAD_BALANCER).await?)?.vmid;
    eventually("the backend to arrive", async || {
        ensure!(lab.pve.balancers.config(vmid).contains(&backend), "{backend} is not in the config");
        Ok(())
    })
    .await
}

/// Replaces the provider's CRDs with those that a build of capve prints.
async fn install_crds_of(lab: &Lab, program: &str) -> Result<()> {
    let mut capve = command(program);
    capve.arg("crds");
    for crd in parse_manifests(&output(capve).await?)? {
        let name = crd["metadata"]["name"].as_str().context("a CRD has no name")?;
        lab.patch("CustomResourceDefinition", name, json!({ "spec": crd["spec"] })).await?;
    }
    Ok(())
}

/// The record annotation of a machine or a pool; null if there is none.
fn record(object: &Object) -> Value {
    serde_json::from_str(object.text(RECORD)).unwrap_or_default()
}

async fn set_paused(lab: &Lab, name: &str, paused: bool) -> Result<Object> {
    let annotations = json!({ "cluster.x-k8s.io/paused": paused.then_some("") });
    lab.patch("PveMachine", name, json!({ "metadata": { "annotations": annotations } })).await
}

/// Whether the machine's only seed is the one without secrets, after which it calls Proxmox no more.
fn is_scrubbed(machine: &Object) -> bool {
    let vm = Object(record(machine)["vm"].take());
    vm.text("/seeds/current/volume").ends_with("-clean.iso")
        && vm.items("/seeds/litter").is_empty()
        && vm["request"].is_null()
}

async fn wait_finished(lab: &Lab, name: &str) -> Result<Object> {
    let is_finished = |machine: &Object| machine.is("Ready") && is_scrubbed(machine);
    lab.wait("PveMachine", name, "to be Ready, with no secrets on Proxmox", is_finished).await
}

async fn wait_for_member(lab: &Lab, number: u32) -> Result<Object> {
    let has_number = |it: &Object| it.name().starts_with(POOL) && it.name().ends_with(&format!("-{number}"));
    let member = lab.wait_any("PveMachine", &format!("with the number {number}"), has_number).await?;
    wait_finished(lab, member.name()).await
}
