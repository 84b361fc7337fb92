//! Changing `onFailure`, `timeouts` and `bootstrapCheck` for a whole group, which must roll nothing.

use anyhow::{Context, Result, ensure};
use capve_lab::{Lab, Object, eventually, scenario};
use pve_sim::{Outcome, Script};
use serde_json::{Value, json};

use crate::support::{topology_cluster, vms_ever_created};

async fn edit_template(lab: &Lab, name: &str, spec: Value) -> Result<Object> {
    lab.patch("PveMachineTemplate", name, json!({ "spec": { "template": { "spec": spec } } })).await
}

async fn assert_refused(lab: &Lab, template: &str, spec: Value, words: &str) -> Result<()> {
    let refusal =
        edit_template(lab, template, spec.clone()).await.err().with_context(|| format!("{spec} passes"))?;
    ensure!(format!("{refusal:#}").contains(words), "{refusal:#}");
    Ok(())
}

/// Waits until every PveMachine has `value` at `pointer` in its spec. An empty value stands for none.
async fn all_have(lab: &Lab, pointer: &str, value: &str) -> Result<()> {
    eventually(&format!("{pointer} to be {value:?}"), async || {
        let machines = lab.list("PveMachine").await?;
        let values: Vec<_> =
            machines.iter().map(|machine| machine.text(&format!("/spec/{pointer}"))).collect();
        ensure!(values.iter().all(|has| *has == value), "they have {values:?}");
        Ok(())
    })
    .await
}

/// Waits for a worker that has failed and is kept, and shows that no other machine was made or is due.
async fn one_more_is_kept_and_nothing_rolls(lab: &Lab) -> Result<()> {
    let is_kept = |machine: &Object| machine.condition("Ready").message.contains("it is kept");
    lab.wait_any("PveMachine", "that is kept", is_kept).await?;
    eventually("Cluster API to find every Machine up to date", async || {
        let machines = lab.list("Machine").await?;
        ensure!(machines.len() == 3 && machines.iter().all(|machine| machine.is("UpToDate")), "it does not");
        Ok(())
    })
    .await?;
    assert_eq!((vms_ever_created(lab), lab.list("MachineSet").await?.len()), (3, 1));
    Ok(())
}

#[test]
fn an_edit_of_the_templates_reaches_present_and_later_machines() {
    scenario().run(async |lab| {
        lab.template("c").flavor("vm-template").workers(1).generate().await?.create().await?;
        lab.wait_running(2).await?;
        let templates = ["control-plane", "workers"].map(|role| format!("c-v1.34.3-1x2c-4096m-20g-{role}"));
        let keep =
            json!({ "onFailure": "Keep", "bootstrapCheck": "Required", "timeouts": { "bootstrap": "1h" } });
        for template in &templates {
            edit_template(lab, template, keep.clone()).await?;
        }
        for (pointer, value) in
            [("onFailure", "Keep"), ("bootstrapCheck", "Required"), ("timeouts/bootstrap", "1h")]
        {
            all_have(lab, pointer, value).await?;
        }
        for more in [
            json!({ "onFailure": "Replace", "source": { "template": { "vmid": 9001 } } }),
            json!({ "tags": ["added"] }),
            json!({ "memory": null }),
        ] {
            assert_refused(lab, &templates[1], more, "immutable, except for onFailure").await?;
        }

        lab.pve.guests(|_| Script::new(Outcome::KubeadmFails));
        lab.patch("MachineDeployment", "c-workers", json!({ "spec": { "replicas": 2 } })).await?;
        one_more_is_kept_and_nothing_rolls(lab).await?;

        for template in &templates {
            edit_template(lab, template, json!({ "timeouts": null })).await?;
        }
        all_have(lab, "timeouts/bootstrap", "").await
    });
}

#[test]
fn a_topology_is_changed_by_annotations_and_its_templates_refuse() {
    scenario().run(async |lab| {
        topology_cluster(lab).await?.create().await?;
        let machines = lab.wait_running(2).await?;
        let templates = lab.list("PveMachineTemplate").await?;
        assert_eq!(templates.len(), 3, "the class has one, and the cluster two");
        for template in &templates {
            assert_refused(lab, template.name(), json!({ "onFailure": "Keep" }), "annotate the group").await?;
        }

        let annotate = async |value: &str, replicas: u32| {
            let metadata = json!({ "annotations": { "pve.infrastructure.cluster.x-k8s.io/on-failure": value } });
            let workers = json!([{ "class": "worker", "name": "workers", "replicas": replicas, "metadata": metadata }]);
            let topology = json!({ "controlPlane": { "metadata": metadata }, "workers": { "machineDeployments": workers } });
            lab.patch("Cluster", "c", json!({ "spec": { "topology": topology } })).await
        };
        annotate("Kepe", 1).await?;
        lab.wait_event(machines[0].name(), "Unsupported value: \"Kepe\"").await?;
        annotate("Keep", 1).await?;
        all_have(lab, "onFailure", "Keep").await?;

        lab.pve.guests(|_| Script::new(Outcome::KubeadmFails));
        annotate("Keep", 2).await?;
        one_more_is_kept_and_nothing_rolls(lab).await
    });
}
