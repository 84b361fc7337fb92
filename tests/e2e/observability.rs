//! What an operator sees: metrics, the log, and the example alerts.

use anyhow::{Context, Result, ensure};
use capve_lab::{Lab, Object, eventually, parse_manifests, scenario};
use pve_sim::{Fault, KUBEADM_ERROR, Outcome, Rule, Script};
use regex::Regex;
use serde_json::json;

use crate::support::{cluster, ready_machine};

/// The sum of the series whose lines hold all of `parts`.
fn sum(page: &str, parts: &[&str]) -> f64 {
    let lines =
        page.lines().filter(|line| !line.starts_with('#') && parts.iter().all(|part| line.contains(part)));
    lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
}

/// Waits until such a sum passes `test`, and gives the page.
async fn wait_metric(lab: &Lab, parts: &[&str], test: impl Fn(f64) -> bool) -> Result<String> {
    eventually(&format!("{parts:?} to have its value"), async || {
        let page = lab.controller().metrics().await?;
        ensure!(test(sum(&page, parts)), "it is {}", sum(&page, parts));
        Ok(page)
    })
    .await
}

fn log_of(lab: &Lab, machine: &str) -> Result<Vec<Object>> {
    let log = lab.controller().log();
    // The last line may be half written.
    let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let lines: Vec<Object> = whole.map(serde_json::from_str).collect::<Result<_, _>>()?;
    Ok(lines.into_iter().filter(|line| line.text("/span/machine") == machine).collect())
}

#[test]
fn metrics_count_what_happened_and_name_no_object() {
    scenario().run(async |lab| {
        lab.pve.guests(|boot| {
            Script::new(if boot.name == "unlucky" { Outcome::KubeadmFails } else { Outcome::Success })
        });
        lab.pve.inject(
            Rule::on("POST", "/nodes/*/qemu/*/clone").nth(1),
            Fault::FailTask("no space left".into()),
        );
        cluster(lab).await?;
        ready_machine(lab, "lucky").await?;
        lab.machine("c", "unlucky").create().await?;
        let failed = lab.wait_reason("PveMachine", "unlucky", "BootstrapFailed").await?;
        wait_metric(lab, &["capve_machine_replacements_total"], |count| count == 1.0).await?;
        let page = wait_metric(lab, &["capve_machines{", "BootstrapFailed", "trouble"], |count| count == 1.0)
            .await?;

        let cause = format!("cause=\"{}\"", failed.text("/status/bootstrap/cause"));
        for (parts, count) in [
            (&["capve_machines{"][..], 2.0),
            (&["capve_machines{", "\"Ready\""], 1.0),
            (&["capve_clusters{", "\"Available\""], 1.0),
            (&["capve_bootstrap_verdicts_total"], 2.0),
            (&["capve_bootstrap_verdicts_total", "verdict=\"Failed\"", &cause], 1.0),
            (&["capve_vm_recreations_total"], 1.0),
            (&["capve_proxmox_calls_total", "/nodes/{node}/qemu/{vmid}/clone", "outcome=\"ok\""], 3.0),
            (&["capve_step_seconds_count", "step=\"make\"", "\"succeeded\""], 2.0),
            (&["capve_step_seconds_count", "step=\"make\"", "\"failed\""], 1.0),
            (&["capve_step_seconds_count", "step=\"bootstrap\""], 2.0),
        ] {
            assert_eq!(sum(&page, parts), count, "{parts:?} in\n{page}");
        }
        assert!(sum(&page, &["capve_reconciles_total", "PveMachine", "\"ok\""]) >= 2.0);
        for name in ["lucky", "pve1", lab.namespace(), "no space"] {
            assert!(!page.contains(name), "{name} is in a label:\n{page}");
        }

        let alerts = parse_manifests(include_str!("../../hack/release/alerts.yaml"))?;
        let texts = alerts[0].to_string() + include_str!("../../docs/monitoring.md");
        for name in Regex::new(r"capve_[a-z_]+")?.find_iter(&texts) {
            assert!(page.contains(name.as_str()), "{} is written of, and not served", name.as_str());
        }
        assert_dashboard_fits(&page)?;

        lab.delete_clusters().await?;
        wait_metric(lab, &["capve_machines{"], |count| count == 0.0).await.map(drop)
    });
}

/// Each query of the dashboard names a series on the metrics `page`, and only labels that this series has.
fn assert_dashboard_fits(page: &str) -> Result<()> {
    let dashboard = Object(serde_json::from_str(include_str!("../../hack/release/dashboard.json"))?);
    let panels = dashboard.items("/panels").iter().cloned().map(Object);
    let queries: Vec<_> = panels.flat_map(|panel| panel.items("/targets").to_vec()).map(Object).collect();
    ensure!(!queries.is_empty(), "the dashboard has no query");
    let (series, labels) = (Regex::new(r"capve_[a-z_]+")?, Regex::new(r"by \(([^)]+)\)|\{+(\w+)")?);
    for query in queries {
        let text = format!("{} {}", query.text("/expr"), query.text("/legendFormat"));
        let name = series.find(&text).with_context(|| format!("{text} names no series"))?.as_str();
        let sample = page.lines().find(|line| line.split(['{', ' ']).next() == Some(name));
        let sample = sample.with_context(|| format!("{name} is not served"))?;
        for found in labels.captures_iter(&text) {
            for label in found.iter().skip(1).flatten().flat_map(|list| list.as_str().split(", ")) {
                ensure!(sample.contains(&format!("{label}=")), "{name} has no label {label}");
            }
        }
    }
    Ok(())
}

#[test]
fn each_log_line_names_its_machine_and_idle_passes_write_none() {
    scenario().without_controller().run(async |lab| {
        lab.pve.guests(|_| Script::new(Outcome::KubeadmFails));
        lab.start_controller(&["--log-format=json"]).await?;
        cluster(lab).await?;
        lab.machine("c", "m").create().await?;
        let vmid = lab.vm_of(&lab.wait_reason("PveMachine", "m", "BootstrapFailed").await?)?.vmid;
        let says = |log: &[Object], text: &str| {
            log.iter().filter(|line| line.text("/message").contains(text)).count()
        };
        let log = eventually("the last line", async || {
            let log = log_of(lab, "m")?;
            ensure!(
                says(&log, "for replacement") == 1 && says(&log, "deleting a seed") == 1,
                "not in {log:?}"
            );
            Ok(log)
        })
        .await?;

        let made =
            log.iter().position(|line| line.text("/message") == "making the VM").context("no clone")?;
        assert!(log[made].text("/task").contains(":qmclone:"), "{:?}", log[made]);
        for line in &log[made..] {
            assert_eq!((line.text("/span/cluster"), &line["span"]["vmid"]), ("c", &vmid.into()), "{line:?}");
        }
        assert_eq!((says(&log, "starting the VM"), says(&log, KUBEADM_ERROR)), (1, 1), "{log:?}");

        let passes = ["capve_reconciles_total", "PveMachine"];
        for n in 0..3 {
            let before = sum(&lab.controller().metrics().await?, &passes);
            lab.patch(
                "PveMachine",
                "m",
                json!({ "metadata": { "annotations": { "nudge": n.to_string() } } }),
            )
            .await?;
            wait_metric(lab, &passes, |count| count > before).await?;
        }
        assert_eq!(log_of(lab, "m")?, log);
        Ok(())
    });
}
