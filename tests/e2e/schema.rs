//! What the CRDs do for a user of kubectl.

use anyhow::Result;
use capve_lab::{Object, scenario};
use serde_json::json;

use crate::support::{cluster, ready_machine};

#[track_caller]
fn assert_refused(outcome: Result<impl std::fmt::Debug>, field: &str) {
    let refusal = format!("{:#}", outcome.expect_err(field));
    assert!(refusal.contains("is invalid") && refusal.contains(field), "{field} is not named in: {refusal}");
}

#[test]
fn bad_specs_are_refused_by_field() {
    scenario().without_controller().run(async |lab| {
        let cluster =
            async |spec| Ok::<_, anyhow::Error>(lab.light_cluster("c").await?.spec("PveCluster", spec));
        for (spec, field) in [
            (json!({ "controlPlaneEndpoint": { "port": 70000 } }), "controlPlaneEndpoint.port"),
            (json!({ "vmidRange": { "start": 2000, "end": 1000 } }), "vmidRange"),
            (json!({ "vmidRange": { "start": 1, "end": 1000 } }), "vmidRange.start"),
        ] {
            assert_refused(cluster(spec).await?.without("Secret").create().await, field);
        }

        for (spec, field) in [
            (json!({ "source": null }), "source"),
            (json!({ "source": { "template": null } }), "source"),
            (json!({ "source": { "image": { "url": "https://example.com/k8s.qcow2" } } }), "source"),
            (json!({ "source": { "template": { "name": "and-a-vmid" } } }), "source.template"),
            (json!({ "cpu": { "cores": 0 } }), "cpu.cores"),
            (json!({ "memory": { "size": "lots" } }), "memory.size"),
            (json!({ "rootDisk": { "size": "-20Gi" } }), "rootDisk.size"),
            (json!({ "interfaces": [{ "bridge": "vmbr0", "vlan": 5000 }] }), "interfaces[0].vlan"),
            (json!({ "interfaces": [{ "mtu": 2 }] }), "interfaces[0].mtu"),
            (json!({ "interfaces": [{ "routes": [{ "to": "everywhere" }] }] }), "interfaces[0].routes[0].to"),
            (json!({ "vrfs": [{ "name": "a b", "table": 5 }] }), "vrfs[0].name"),
            (json!({ "timeouts": { "create": "soon" } }), "timeouts.create"),
            (json!({ "onFailure": "Explode" }), "onFailure"),
        ] {
            assert_refused(
                lab.machine("c", "m").without("Secret").spec("PveMachine", spec).create().await,
                field,
            );
        }
        Ok(())
    });
}

#[test]
fn only_some_fields_of_a_live_machine_may_change() {
    scenario().run(async |lab| {
        cluster(lab).await?;
        ready_machine(lab, "m").await?;
        let change = async |kind, name, spec| lab.patch(kind, name, json!({ "spec": spec })).await;

        for (spec, field) in [
            (json!({ "cpu": { "cores": 8 } }), "cpu"),
            (json!({ "source": { "template": { "vmid": 9001 } } }), "source"),
            (json!({ "providerID": "proxmox://00000000-0000-0000-0000-000000000000" }), "providerID"),
            (json!({ "providerID": null }), "providerID"),
        ] {
            assert_refused(change("PveMachine", "m", spec).await, field);
        }
        let moved = json!({ "controlPlaneEndpoint": { "host": "192.0.2.99" } });
        assert_refused(change("PveCluster", "c", moved).await, "controlPlaneEndpoint");

        let allowed =
            json!({ "tags": ["team-a"], "timeouts": { "create": "1h" }, "bootstrapCheck": "None", "onFailure": "Keep" });
        change("PveMachine", "m", allowed).await.map(drop)
    });
}

#[test]
fn kubectl_get_shows_where_a_machine_is_and_how_it_does() {
    scenario().run(async |lab| {
        cluster(lab).await?;
        ready_machine(lab, "m").await?;
        let address = |ours: &Object| {
            let found =
                ours.items("/status/addresses").iter().find(|address| address["type"] == "InternalIP");
            found.and_then(|address| address["address"].as_str().map(str::to_owned))
        };
        let ours = lab.wait("PveMachine", "m", "to have an address", |ours| address(ours).is_some()).await?;
        let vm = lab.vm_of(&ours)?;

        let table = lab.kubectl(&["get", "pvemachines"]).await?;
        let (heading, row) = table.split_once('\n').expect("a heading and a row");
        let cell =
            |column| heading.find(column).and_then(|start| row[start..].split(' ').next()).map(str::to_owned);
        assert_eq!(
            ["HOST", "VMID", "ADDRESS", "READY", "REASON"].map(cell),
            [
                Some(vm.host),
                Some(vm.vmid.to_string()),
                address(&ours),
                Some("True".into()),
                Some(ours.condition("Ready").reason)
            ],
            "{table}"
        );
        Ok(())
    });
}
