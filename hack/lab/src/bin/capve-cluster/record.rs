//! `make recordings`: lets a real machine fail, checks what capve says, and writes the guest's files to `tests/corpus`.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use capve_lab::real::{Container, RealLab};
use capve_lab::repository;
use serde_json::{Value, json};

use crate::faults::Fault;

const FILES: [&str; 12] = [
    "/run/cloud-init/status.json",
    "/run/cloud-init/result.json",
    "/run/cluster-api/bootstrap-success.complete",
    "/run/cluster-api/placeholder",
    "/run/capve-crash-report.log",
    "/var/lib/cloud/data/instance-id",
    "/var/lib/cloud/instance/boot-finished",
    "/var/lib/cloud/instance/sem/config_scripts_user",
    "/var/log/cloud-init-output.log",
    "/etc/hostname",
    "/proc/uptime",
    "/proc/sys/kernel/random/boot_id",
];
/// In place of kubeadm's four minutes.
const PATIENCE_SECONDS: u32 = 40;

pub async fn record(lab: &RealLab, fault: &Fault) -> Result<()> {
    let mut draft = lab.cluster_template().generate_unchanged().await?;
    for plane in draft.objects.iter_mut().filter(|object| object["kind"] == "KubeadmControlPlane") {
        let config = &mut plane["spec"]["kubeadmConfigSpec"];
        for part in ["initConfiguration", "joinConfiguration"] {
            config[part]["timeouts"] = json!({
                "controlPlaneComponentHealthCheckSeconds": PATIENCE_SECONDS,
                "kubeletHealthCheckSeconds": PATIENCE_SECONDS,
            });
        }
        (fault.plant)(config);
    }
    draft
        .spec("PveMachineTemplate", json!({ "template": { "spec": { "onFailure": "Keep" } } }))
        .create()
        .await?;

    let has_verdict = |machine: &capve_lab::Object| {
        ["Failed", "Succeeded"].contains(&machine.text("/status/bootstrap/verdict"))
    };
    let machine = lab.wait_any("PveMachine", "to have a verdict", has_verdict).await?;
    let [cause, message, hint] =
        ["cause", "message", "hint"].map(|key| machine.text(&format!("/status/bootstrap/{key}")));
    lab.say(&format!("{cause}: {message}\n         {hint}"));

    let path = repository().join(format!("tests/corpus/{}.debian-13.json", fault.name));
    let recording = observe(&*lab.guest(machine.name())?, fault).await?;
    fs::write(&path, format!("{recording:#}\n")).with_context(|| format!("writing {}", path.display()))?;
    ensure!(
        cause == fault.cause && message.contains(fault.evidence),
        "the failure is not put down to {} and {:?}",
        fault.cause,
        fault.evidence
    );
    lab.delete_clusters().await
}

async fn observe(guest: &Container, fault: &Fault) -> Result<Value> {
    let mut files = BTreeMap::new();
    for path in FILES {
        files.insert(path, guest.shell(&format!("cat {path}")).await.ok());
    }
    let uptime = files["/proc/uptime"].as_deref().and_then(|text| text.split(' ').next());
    let uptime: f64 = uptime.context("the guest has no uptime")?.parse()?;
    let (user_data, secrets) = without_keys(&guest.shell("cat /var/lib/cloud/instance/user-data.txt").await?);
    Ok(json!({
        "scenario": fault.name,
        "setup": fault.setup,
        "user_data": user_data,
        "truth": { "bootstrapped": false, "cause": fault.name, "evidence": fault.evidence },
        "secrets": secrets,
        "observations": [{ "t": uptime, "agent": true, "files": files }],
    }))
}

/// The data with one made-up word in place of each PEM block's content, and those words.
fn without_keys(data: &str) -> (String, Vec<String>) {
    let (mut kept, mut words, mut in_block) = (String::new(), Vec::new(), false);
    for line in data.lines() {
        in_block &= !line.contains("-----END ");
        if !in_block {
            kept.extend([line, "\n"]);
        }
        if let Some((indent, _)) = line.split_once("-----BEGIN ") {
            let word = format!("made-up-pem-block-{:04}", words.len());
            kept.extend([indent, &word, "\n"]);
            words.push(word);
            in_block = true;
        }
    }
    (kept, words)
}
