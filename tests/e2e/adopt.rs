//! `capve adopt`, under real Cluster API and its garbage collector, with a stand-in for CAPMOX.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use capve_lab::{Lab, Object, eventually, parse_manifests, repository, scenario};
use serde_json::{Value, json};

const CLUSTER_API: [&str; 5] =
    ["Cluster", "KubeadmControlPlane", "MachineDeployment", "MachineSet", "Machine"];
const CAPMOX: [&str; 3] = ["ProxmoxCluster", "ProxmoxMachineTemplate", "ProxmoxMachine"];
const IPAM: [&str; 3] = ["InClusterIPPool", "IPAddressClaim", "IPAddress"];
const CAPVE: [&str; 3] = ["PveCluster", "PveMachineTemplate", "PveMachine"];

fn recorded(file: &str, kind: &str, name: &str) -> Result<Value> {
    let objects = parse_manifests(&std::fs::read_to_string(repository().join("tests/capmox").join(file))?)?;
    let object = objects
        .into_iter()
        .find(|it| it["kind"] == kind && it["metadata"]["name"] == name)
        .context("not recorded")?;
    Ok(
        json!({ "apiVersion": object["apiVersion"], "kind": kind, "metadata": { "name": name }, "spec": object["spec"] }),
    )
}

/// The cluster `demo` with one control-plane machine and one worker, running on CAPMOX in the API `version`. The
/// result keeps the stand-ins running.
async fn capmox_cluster(lab: &Lab, version: &'static str) -> Result<impl Sized> {
    let capmox = lab.start_capmox(version).await?;
    let pools = ["demo-v4-icip", "demo-v6-icip", "storage"]
        .map(|name| recorded("ipam.yaml", "InClusterIPPool", name));
    let ipam = lab.serve_addresses(pools.into_iter().collect::<Result<_>>()?);
    for host in ["pve1", "pve2", "pve3"] {
        lab.pve.set_bridges(host, &["vmbr0", "vmbr1"])?;
    }
    let mut draft = lab.template("demo").flavor("vm-template").workers(1).generate().await?;
    for object in &mut draft.objects {
        let kind = object["kind"].as_str().unwrap_or_default().replace("Pve", "Proxmox");
        let spec = match (kind.as_str(), object["metadata"]["name"].as_str()) {
            ("ProxmoxCluster", _) => {
                let mut spec = recorded("capmox.yaml", &kind, "demo")?["spec"].take();
                spec["controlPlaneEndpoint"] =
                    json!({ "host": object["spec"]["controlPlaneEndpoint"]["host"], "port": 6443 });
                if version == "v1alpha1" {
                    json_patch::merge(&mut spec, &json!({ "credentialsRef": null }));
                }
                spec
            }
            ("ProxmoxMachineTemplate", _) if version == "v1alpha1" => {
                let network = json!({ "default": { "bridge": "vmbr0", "model": "virtio" } });
                json!({ "template": { "spec": { "sourceNode": "pve1", "templateID": 9000, "network": network } } })
            }
            ("ProxmoxMachineTemplate", name) => {
                let like = if name.is_some_and(|name| name.ends_with("workers")) {
                    "demo-routed"
                } else {
                    "demo-workers"
                };
                // The simulator's bridges take no jumbo frames.
                let spec = recorded("capmox.yaml", &kind, like)?["spec"].to_string();
                serde_json::from_str(
                    &spec.replace(r#""mtu":9000"#, r#""mtu":1500"#).replace(":8950", ":1450"),
                )?
            }
            _ => {
                *object = serde_json::from_str(
                    &object.to_string().replace(r#""kind":"Pve"#, r#""kind":"Proxmox"#),
                )?;
                continue;
            }
        };
        let api_version = format!("infrastructure.cluster.x-k8s.io/{version}");
        *object = json!({ "apiVersion": api_version, "kind": kind, "metadata": { "name": object["metadata"]["name"] }, "spec": spec });
    }
    let storage = recorded("ipam.yaml", "InClusterIPPool", "storage")?;
    draft.with(storage).with(lab.pve.credentials("proxmox")).create().await?;
    wait_until_settled(lab, 2).await?;
    Ok((capmox, ipam))
}

async fn wait_until_settled(lab: &Lab, machines: usize) -> Result<()> {
    lab.wait_running(machines).await?;
    eventually("no rollout", async || {
        ensure!(
            lab.list("Machine").await?.iter().all(|it| it.is("Available") && it.is("UpToDate")),
            "a Machine is not"
        );
        let is_busy = |group: &Object| {
            group["status"]["observedGeneration"] != group["metadata"]["generation"]
                || ["RollingOut", "ScalingUp", "ScalingDown"].iter().any(|doing| group.is(doing))
        };
        for kind in ["KubeadmControlPlane", "MachineDeployment"] {
            ensure!(!lab.list(kind).await?.iter().any(is_busy), "a {kind} is busy");
        }
        Ok(())
    })
    .await
}

/// Runs `capve adopt demo`, and gives its exit status and all that it printed.
async fn adopt(lab: &Lab, flags: &[&str]) -> Result<(i32, String)> {
    let folder = tempfile::tempdir()?;
    let output = lab.capve(&[&["adopt", "demo"], flags].concat()).current_dir(&folder).output().await?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(!text.contains(pve_sim::TOKEN_SECRET), "the token's secret was printed");
    Ok((output.status.code().context("killed")?, text))
}

async fn adopt_expecting(lab: &Lab, flags: &[&str], status: i32, words: &str) -> Result<String> {
    let (code, text) = adopt(lab, flags).await?;
    ensure!(code == status && text.contains(words), "capve adopt {flags:?} ended with {code}:\n{text}");
    Ok(text)
}

/// The objects of `kinds`, the credentials and the VMs, as far as a handover and its undoing must leave them alone.
async fn snapshot(lab: &Lab, kinds: &[&[&str]]) -> Result<BTreeMap<String, Value>> {
    let mut objects = vec![lab.get("Secret", "proxmox").await?];
    for kind in kinds.concat() {
        objects.extend(lab.list(kind).await?);
    }
    let lasting = |object: Object| {
        let metadata = ["uid", "labels", "annotations", "finalizers", "ownerReferences"]
            .map(|key| &object["metadata"][key]);
        let lasting = json!({ "metadata": metadata, "spec": object["spec"], "addresses": object["status"]["addresses"] });
        (format!("{} {}", object.kind(), object.name()), lasting)
    };
    let vms = lab
        .pve
        .vms()
        .into_iter()
        .map(|vm| (format!("VM {}", vm.vmid), json!([vm.config, vm.boots, vm.running])));
    Ok(objects.into_iter().map(lasting).chain(vms).collect())
}

fn ensure_same(before: &BTreeMap<String, Value>, after: &BTreeMap<String, Value>) -> Result<()> {
    let changed = before.keys().chain(after.keys()).find(|name| before.get(*name) != after.get(*name));
    changed.map_or(Ok(()), |name| {
        anyhow::bail!("{name} was\n{:?}\nand is\n{:?}", before.get(name), after.get(name))
    })
}

/// When each condition of the Machines last changed, but for `Paused`.
async fn transitions(lab: &Lab) -> Result<Vec<Value>> {
    let machines = lab.list("Machine").await?;
    let conditions = machines.iter().flat_map(|machine| machine.items("/status/conditions"));
    Ok(conditions
        .filter(|it| it["type"] != "Paused")
        .map(|it| json!([it["type"], it["status"], it["lastTransitionTime"]]))
        .collect())
}

#[test]
fn an_adopted_cluster_keeps_its_machines_then_scales_rolls_and_goes_without_a_trace() {
    scenario().own_plane().run(async |lab| {
        let _stand_ins = capmox_cluster(lab, "v1alpha2").await?;
        let kept = [&["Machine", "MachineSet", "IPAddress"][..]];
        let (all, before) =
            (snapshot(lab, &[&CLUSTER_API, &CAPMOX, &IPAM, &CAPVE]).await?, snapshot(lab, &kept).await?);
        let conditions = transitions(lab).await?;

        let trust = lab.get("Secret", "proxmox").await?["data"]["root_ca"].clone();
        lab.patch("Secret", "proxmox", json!({ "data": { "root_ca": null } })).await?;
        adopt_expecting(lab, &[], 2, "add the key `root_ca` or `fingerprint`").await?;
        lab.patch("Secret", "proxmox", json!({ "data": { "root_ca": trust } })).await?;
        lab.pve.rename_vm(100, "other")?;
        adopt_expecting(lab, &[], 1, r#"is called "other""#).await?;
        lab.pve.rename_vm(100, all["VM 100"][0]["name"].as_str().context("no name")?)?;
        let nic = lab.pve.vm(9000).and_then(|vm| vm.get("net0").map(str::to_owned)).context("no NIC")?;
        lab.pve.set_config(9000, "net0", &format!("{nic},tag=10"))?;
        adopt_expecting(lab, &[], 1, "would inherit VLAN 10").await?;
        lab.pve.set_config(9000, "net0", &nic)?;
        adopt_expecting(lab, &["--finish"], 1, "is not adopted yet").await?;
        let printed = parse_manifests(&adopt_expecting(lab, &["--dry-run"], 0, "# The plan:").await?)?;
        ensure_same(&all, &snapshot(lab, &[&CLUSTER_API, &CAPMOX, &IPAM, &CAPVE]).await?)?;

        let file = tempfile::NamedTempFile::new()?;
        adopt_expecting(lab, &["--save", &file.path().to_string_lossy()], 0, "runs on capve").await?;
        let saved = parse_manifests(&std::fs::read_to_string(&file)?)?;
        assert_eq!(saved.iter().filter(|it| it["kind"] == "ProxmoxMachine").count(), 2);
        assert!(saved.iter().any(|it| it["kind"] == "Secret") && saved.iter().all(|it| it["data"].is_null()));
        for object in printed.into_iter().map(Object) {
            assert_eq!(lab.get(object.kind(), object.name()).await?["spec"], object["spec"]);
        }
        lab.capve_output(&["down", "demo", "--yes"], 2).await?;
        adopt_expecting(lab, &["--finish"], 0, "has no object of CAPMOX").await?;
        wait_until_none(lab, &CAPMOX).await?;

        let mut after = snapshot(lab, &kept).await?;
        for (name, now) in &mut after {
            *now = serde_json::from_str(&now.to_string().replace(r#""kind":"Pve"#, r#""kind":"Proxmox"#))?;
            if let Some(notes) = now.pointer("/0/description").and_then(Value::as_str).map(str::to_owned) {
                let old = before[name][0]["description"].clone();
                assert!(
                    notes.starts_with(old.as_str().unwrap_or_default()) && notes.contains("capve: uuid="),
                    "{notes}"
                );
                json_patch::merge(&mut now[0], &json!({ "description": old }));
            }
        }
        after.insert("Secret proxmox".into(), before["Secret proxmox"].clone());
        ensure_same(&before, &after)?;
        let now = transitions(lab).await?;
        assert!(conditions.iter().all(|condition| now.contains(condition)), "{conditions:?}\nbecame {now:?}");

        lab.capve_output(&["drain", "pve3", "--timeout", "4m"], 0).await?;
        assert!(lab.pve.vm(101).is_some_and(|vm| vm.host != "pve3" && vm.running));
        lab.capve_output(&["uncordon", "pve3"], 0).await?;
        scale_up_and_roll(lab).await?;
        lab.delete_clusters().await?;
        wait_until_none(lab, &[&CAPVE[..], &IPAM[1..]].concat()).await?;
        assert_eq!(Vec::from_iter(lab.pve.vms().iter().map(|vm| vm.vmid)), [9000]);
        Ok(())
    });
}

async fn scale_up_and_roll(lab: &Lab) -> Result<()> {
    lab.patch("MachineDeployment", "demo-workers", json!({ "spec": { "replicas": 2 } })).await?;
    wait_until_settled(lab, 3).await?;
    let new = lab.pve.created_vms().pop().context("capve made no VM")?;
    assert!(new.get("net1").is_some_and(|nic| nic.contains("queues=4")), "{new:?}");
    let network = lab.pve.seed(new.vmid).and_then(|seed| seed.text("network-config")).context("no seed")?;
    for expected in ["192.0.2.22/24", "2001:db8::22/64", "198.51.100.21/24", "vrf-storage", "routing-policy"]
    {
        assert!(network.contains(expected), "no {expected} in:\n{network}");
    }

    let adopted: Vec<_> =
        lab.list("IPAddressClaim").await?.into_iter().filter(|it| it.name().ends_with("-inet")).collect();
    assert_eq!(adopted.len(), 5);
    let soon = jiff::Timestamp::from_second(jiff::Timestamp::now().as_second())?.to_string();
    let roll = json!({ "spec": { "rollout": { "after": soon } } });
    lab.patch("KubeadmControlPlane", "demo-control-plane", roll.clone()).await?;
    lab.patch("MachineDeployment", "demo-workers", roll).await?;
    for claim in adopted {
        lab.wait_gone("IPAddressClaim", claim.name()).await?;
    }
    assert!(lab.pve.vm(100).is_none() && lab.pve.vm(101).is_none());
    Ok(())
}

async fn wait_until_none(lab: &Lab, kinds: &[&str]) -> Result<()> {
    for kind in kinds {
        eventually(&format!("no {kind}"), async || {
            lab.list(kind).await?.is_empty().then_some(()).context("one is left")
        })
        .await?;
    }
    Ok(())
}

#[test]
fn stopped_after_each_step_it_goes_on_and_so_does_its_undoing() {
    stops_and_undoes(false);
}

#[test]
#[ignore = "takes minutes: make test-adopt"]
fn it_is_undone_from_every_step() {
    stops_and_undoes(true);
}

/// With the older API, and the credentials that capve was installed with.
fn stops_and_undoes(from_every_step: bool) {
    scenario().own_plane().run(async |lab| {
        let _stand_ins = capmox_cluster(lab, "v1alpha1").await?;
        lab.in_namespace("capve-system").create(&lab.pve.credentials("capve-credentials")).await?;
        let kinds = [&CLUSTER_API[..], &CAPMOX, &IPAM, &CAPVE];
        let before = snapshot(lab, &kinds).await?;
        let run_step_by_step = async |flags: &[&str]| {
            for runs in 1..100 {
                match adopt(lab, &[flags, &["--steps", "1"]].concat()).await? {
                    (0, _) => return Ok(runs),
                    (_, text) => ensure!(text.contains("Stopped before"), "{text}"),
                }
            }
            anyhow::bail!("it does not end")
        };

        let steps = run_step_by_step(&[]).await?;
        assert!(steps > 20 && lab.list("PveMachine").await?.iter().all(|machine| machine.is("Bootstrapped")));
        wait_until_settled(lab, 2).await?;
        run_step_by_step(&["--undo"]).await?;
        ensure_same(&before, &snapshot(lab, &kinds).await?)?;
        for count in (1..steps).filter(|_| from_every_step) {
            wait_until_settled(lab, 2).await?;
            adopt_expecting(lab, &["--steps", &count.to_string()], 1, "Stopped before").await?;
            adopt_expecting(lab, &["--undo"], 0, "runs on CAPMOX").await?;
            ensure_same(&before, &snapshot(lab, &kinds).await?)
                .with_context(|| format!("undone after {count} steps"))?;
        }
        lab.delete_clusters().await?;
        assert_eq!(lab.pve.vms().len(), 1);
        Ok(())
    });
}
