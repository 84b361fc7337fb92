//! Each kubeadm flavor becomes a running cluster, from bootstrap data that the real kubeadm accepts.

use std::fs;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use capve_lab::{Draft, Lab, Object, command, eventually, output, pveum::set_up, scenario};
use percent_encoding::percent_decode_str;
use pve_sim::{Outcome, Script, Version, World};
use regex::Regex;
use serde_json::{Value, json};

use crate::support::{topology_cluster, vms_ever_created};

#[test]
fn the_default_needs_no_vm_template() {
    let mut world = World::homelab(Version::V8);
    world.vms.clear();
    scenario().world(world).run(async |lab| {
        let machines = runs(lab, lab.template("c").workers(1).generate().await?).await?;
        let config = lab.vm_of(&machines[0])?.config;
        assert_eq!((&*config["cores"], &*config["memory"]), ("2", "4096"));
        Ok(())
    });
}

#[test]
fn vm_template() {
    scenario().run(async |lab| {
        let template = lab.template("c").flavor("vm-template").workers(1);
        let by_tags = template.variable("TEMPLATE_VMID", "").variable("TEMPLATE_TAGS", "[k8s, v1.34]");
        runs(lab, by_tags.generate().await?).await?;
        assert_eq!(lab.pve.tasks().iter().filter(|task| task.kind == "qmclone").count(), 2);
        Ok(())
    });
}

#[test]
fn static_addresses() {
    has_addresses_from_pools("static", &["192.0.2.6"]);
}

#[test]
fn dual_stack() {
    has_addresses_from_pools("dual-stack", &["192.0.2.6", "2001:db8::6"]);
}

fn has_addresses_from_pools(flavor: &str, prefixes: &[&str]) {
    scenario().run(async |lab| {
        let template = lab.template("c").flavor(flavor).workers(1);
        let draft = (template.variable("DNS_SERVERS", "[192.0.2.53]"))
            .variable("NODE_IP_RANGES", "[192.0.2.60-192.0.2.69]")
            .variable("IP_PREFIX", 24)
            .variable("GATEWAY", "192.0.2.1")
            .variable("NODE_IPV6_RANGES", "[2001:db8::60-2001:db8::69]")
            .variable("IPV6_PREFIX", 64)
            .variable("IPV6_GATEWAY", "2001:db8::1")
            .generate()
            .await?;
        let pools = draft.objects.iter().filter(|object| object["kind"] == "InClusterIPPool");
        let _ipam = lab.serve_addresses(pools.cloned().collect());

        for machine in runs(lab, draft.without("InClusterIPPool")).await? {
            let network = seed_file(lab, &machine, "network-config")?;
            assert!(network.contains("192.0.2.53"), "{network}");
            for prefix in prefixes {
                assert!(network.contains(prefix), "{network}");
                assert!(machine["status"]["addresses"].to_string().contains(prefix), "{}", machine["status"]);
            }
        }
        Ok(())
    });
}

#[test]
fn flatcar() {
    scenario().run(async |lab| {
        lab.pve.guests(|_| Script::new(Outcome::NoCloudInit { sentinel: true }));
        runs(lab, lab.template("c").flavor("flatcar").workers(1).generate().await?).await.map(drop)
    });
}

#[test]
fn machine_pool() {
    scenario().run(async |lab| {
        runs(lab, lab.template("c").flavor("machine-pool").workers(1).generate().await?).await?;
        let lists_one = |pool: &Object| pool.items("/spec/providerIDList").len() == 1;
        lab.wait("PveMachinePool", "c-workers", "to list its member", lists_one).await.map(drop)
    });
}

#[test]
fn load_balancer() {
    scenario().world(set_up(World::homelab(Version::V9), &["--load-balancer"]).unwrap()).run(async |lab| {
        let template =
            lab.template("c").flavor("load-balancer").workers(1).variable("DNS_SERVERS", "[127.0.0.53]");
        runs(lab, template.variable("IP_PREFIX", 8).variable("GATEWAY", "127.0.0.1").generate().await?)
            .await?;
        assert!(lab.get("PveCluster", "c").await?.is("LoadBalancerReady"));
        assert_eq!(lab.pve.created_vms().len(), 3);
        Ok(())
    });
}

#[test]
fn a_new_size_in_the_cluster_class_rolls_only_the_workers() {
    scenario().run(async |lab| {
        let before = runs(lab, topology_cluster(lab).await?).await?;

        let mut variables = lab.get("Cluster", "c").await?.items("/spec/topology/variables").to_vec();
        let worker = variables.iter_mut().find(|variable| variable["name"] == "workerMachine");
        worker.context("the class has no workerMachine")?["value"]["memory"]["size"] = json!("6Gi");
        lab.patch("Cluster", "c", json!({ "spec": { "topology": { "variables": variables } } })).await?;

        only_the_worker_rolls_to_6_gib(lab, &before).await
    });
}

#[test]
fn the_cluster_class_hands_on_keys_and_mirrors() {
    scenario().run(async |lab| {
        let mut draft = topology_cluster(lab).await?;
        let cluster =
            draft.objects.iter_mut().find(|object| object["kind"] == "Cluster").context("no Cluster")?;
        let variables = cluster["spec"]["topology"]["variables"].as_array_mut().context("no variables")?;
        let key = "ssh-rsa AAAA {{ a: #b";
        let ca = "-----BEGIN CERTIFICATE-----\nMIIB\n-----END CERTIFICATE-----\n";
        variables.retain(|variable| variable["name"] != "sshKeys");
        variables.push(json!({ "name": "sshKeys", "value": [key] }));
        variables.push(
            json!({ "name": "downloads", "value": { "aptMirror": "http://m.example", "extraCa": ca } }),
        );
        runs(lab, draft).await?;
        for config in lab.list("KubeadmConfig").await? {
            let files = config["spec"]["files"].to_string();
            let key = BASE64_STANDARD.encode(format!("{key}\n"));
            for text in
                [&key, "=http://m.example\\n", "no-proxy=10.244.0.0/16", " MIIB ", "sbin/install-kubernetes"]
            {
                assert!(files.contains(text), "{text} is not in {files}");
            }
            let commands = config.items("/spec/preKubeadmCommands").iter().filter_map(Value::as_str);
            let scripts = ["add-ssh-keys", "configure-downloads", "install-kubernetes"];
            assert_eq!(commands.zip(scripts).filter(|(command, script)| command.contains(script)).count(), 3);
        }
        Ok(())
    });
}

#[test]
fn generating_again_rolls_each_machine_once() {
    scenario().run(async |lab| {
        let keys = ("VM_SSH_KEYS", "ssh-rsa AAAA a: #b, [c]\r\nssh-rsa AAAB");
        let template = || lab.template("c").workers(1).variable(keys.0, keys.1);
        let before = runs(lab, template().generate().await?).await?;
        let endpoint = lab.get("PveCluster", "c").await?.text("/spec/controlPlaneEndpoint/host").to_owned();
        let apply = async |variables: &[(&str, &str)], how: &[&str]| {
            let again = template().variable("CONTROL_PLANE_ENDPOINT_IP", &endpoint);
            let again =
                variables.iter().fold(again, |template, (name, value)| template.variable(name, value));
            let items = again.generate_unchanged().await?.objects;
            let file = tempfile::NamedTempFile::new()?;
            fs::write(&file, json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string())?;
            lab.kubectl(&[&["apply", "-f", &file.path().to_string_lossy()], how].concat()).await
        };

        let dry_run = ["--server-side", "--force-conflicts", "--dry-run=server"];
        let refusal = apply(&[("VLAN", "5")], &dry_run).await.err().context("a template was edited")?;
        assert!(refusal.to_string().contains("immutable"), "{refusal}");
        apply(&[("VLAN", "5"), ("MACHINE_REVISION", "2")], &dry_run).await?;
        apply(&[("VLAN", "5"), ("KUBERNETES_VERSION", "v1.34.4")], &dry_run).await?;

        apply(&[("WORKER_MEMORY_MIB", "6144")], &[]).await?;
        only_the_worker_rolls_to_6_gib(lab, &before).await
    });
}

async fn only_the_worker_rolls_to_6_gib(lab: &Lab, before: &[Object]) -> Result<()> {
    eventually("the worker to be replaced", async || {
        let vms = lab.pve.created_vms();
        let mut sizes: Vec<_> = vms.iter().filter_map(|vm| vm.get("memory")).collect();
        sizes.sort_unstable();
        ensure!(sizes == ["4096", "6144"], "the VMs have {sizes:?} MiB");
        Ok(())
    })
    .await?;
    let after = lab.wait_running(2).await?;
    let kept: Vec<_> = before.iter().filter(|old| after.iter().any(|new| new.name() == old.name())).collect();
    assert!(matches!(kept[..], [machine] if is_control_plane(machine)), "{kept:?}");
    assert_eq!(vms_ever_created(lab), 3);
    Ok(())
}

fn is_control_plane(machine: &Object) -> bool {
    machine["metadata"]["labels"].get("cluster.x-k8s.io/control-plane").is_some()
}

/// Brings one control-plane machine and one worker to Running, checks what they were given, and returns
/// their PveMachines.
async fn runs(lab: &Lab, draft: Draft) -> Result<Vec<Object>> {
    draft.create().await?;
    let mut machines = Vec::new();
    for machine in lab.wait_running(2).await? {
        // Cluster API hands no deletion setting on to the Machines of a pool.
        if machine["metadata"]["labels"]["cluster.x-k8s.io/pool-name"].is_null() {
            assert_eq!(machine["spec"]["deletion"]["nodeDeletionTimeoutSeconds"], 300, "{}", machine.name());
        }
        machines.push(lab.get("PveMachine", machine.text("/spec/infrastructureRef/name")).await?);
    }
    eventually("a health check to watch each Machine", async || {
        let checks = lab.list("MachineHealthCheck").await?;
        let watched: Vec<_> = checks.iter().map(|check| check.items("/status/targets").len()).collect();
        ensure!(watched == [1, 1], "they watch {watched:?}");
        Ok(())
    })
    .await?;

    let meta_data: Value = serde_saphyr::from_str(&seed_file(lab, &machines[0], "meta-data")?)?;
    let configs = lab.list("KubeadmConfig").await?;
    assert_eq!(configs.len(), 2);
    for config in configs {
        let secret = lab.get("Secret", config.text("/status/dataSecretName")).await?;
        let data = String::from_utf8(BASE64_STANDARD.decode(secret.text("/data/value"))?)?;
        check_files(&files(&fill_in(&data, &meta_data))?).await?;
    }
    Ok(machines)
}

fn seed_file(lab: &Lab, machine: &Object, name: &str) -> Result<String> {
    let seed = lab.pve.seed(lab.vm_of(machine)?.vmid);
    seed.and_then(|seed| seed.text(name)).with_context(|| format!("{} has no {name}", machine.name()))
}

/// Does what cloud-init's jinja does, and insists that the seed has a value for each key.
fn fill_in(data: &str, meta_data: &Value) -> String {
    let key = Regex::new(r"\{\{\s*ds\.meta_data\.(\w+)\s*\}\}").unwrap();
    let filled = key.replace_all(data, |found: &regex::Captures| {
        let value = meta_data[found[1].replace('_', "-")].as_str().filter(|value| !value.is_empty());
        value.unwrap_or_else(|| panic!("the seed has no {}", &found[1])).to_owned()
    });
    assert!(
        ["{{", "{%", "{#"].iter().all(|jinja| !filled.contains(jinja)),
        "stray jinja in the bootstrap data"
    );
    filled.into_owned()
}

/// The paths and contents of the files that a cloud-config or an Ignition config writes.
fn files(data: &str) -> Result<Vec<(String, String)>> {
    let config = Object(serde_saphyr::from_str(data)?);
    let files =
        config.items("/write_files").iter().chain(config.items("/storage/files")).cloned().map(Object);
    let content = |file: &Object| match file.text("/contents/source").strip_prefix("data:,") {
        Some(encoded) => percent_decode_str(encoded).decode_utf8_lossy().into_owned(),
        None => file.text("/content").to_owned(),
    };
    Ok(files.map(|file| (file.text("/path").to_owned(), content(&file))).collect())
}

async fn check_files(files: &[(String, String)]) -> Result<()> {
    let mut kubeadm_configs = 0;
    for (path, content) in files {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, content)?;
        let mut check = if content.contains("apiVersion: kubeadm.k8s.io/") {
            kubeadm_configs += 1;
            let mut kubeadm = command("kubeadm");
            kubeadm.args(["config", "validate", "--config"]);
            kubeadm
        } else if content.starts_with("#!/bin/sh") {
            let mut shell = std::process::Command::new("sh");
            shell.arg("-n");
            shell
        } else {
            continue;
        };
        check.arg(file.path());
        output(check).await.with_context(|| format!("checking {path}"))?;
    }
    ensure!(kubeadm_configs == 1, "the data writes {kubeadm_configs} kubeadm configs");
    Ok(())
}
