//! What `capve status` and `capve diagnose` still know of machines that were replaced.

use std::{
    process::Stdio,
    sync::atomic::{AtomicU32, Ordering},
};

use anyhow::{Context, ensure};
use capve_lab::{Object, eventually, scenario};
use pve_sim::{KUBEADM_ERROR, Outcome, Script};

const HINT: &str = "net.ipv4.ip_forward=1";

#[test]
fn worker_that_is_replaced_three_times_leaves_kubeadms_line_and_the_hint() {
    scenario().run(async |lab| {
        let workers = AtomicU32::new(0);
        lab.pve.guests(move |boot| {
            let fails = boot.name.contains("workers") && workers.fetch_add(1, Ordering::Relaxed) < 3;
            Script::new(if fails { Outcome::KubeadmFails } else { Outcome::Success })
        });
        lab.template("c").flavor("vm-template").workers(1).generate().await?.create().await?;
        let watch = lab.capve(&["status", "c", "--watch"]).stdout(Stdio::piped()).spawn()?;
        let watch = tokio::spawn(watch.wait_with_output());

        let is_third = |cluster: &Object| cluster["status"]["recentFailures"][0]["count"] == 3;
        let cluster = lab.wait("PveCluster", "c", "to list three failures", is_third).await?;
        let failing = lab.capve_output(&["status", "c"], 1).await?;
        let group = cluster.text("/status/recentFailures/0/template");
        assert!(failing.contains(&format!("group/{group}: KeepsFailing")), "{failing}");

        let running = lab.wait_running(2).await?;
        let screen = lab.capve_output(&["status", "c"], 0).await?;
        for words in ["2 of 2 machines ready", "3 times", KUBEADM_ERROR, HINT] {
            assert_eq!(screen.matches(words).count(), 1, "{words} in {screen}");
        }
        for machine in &running {
            let vm = lab.vm_of(&lab.get("PveMachine", machine.name()).await?)?;
            let row = screen.lines().find(|row| row.starts_with(machine.name())).context("it has no row")?;
            let role = if machine.name().contains("workers") { "worker" } else { "control-plane" };
            assert_eq!(
                row.split_whitespace().collect::<Vec<_>>()[1..4],
                [role, &vm.host, &vm.vmid.to_string()]
            );
        }

        let failed = ["machine", "earlierMachines/0", "earlierMachines/1"]
            .map(|field| cluster.text(&format!("/status/recentFailures/0/{field}")));
        for name in failed {
            lab.wait_gone("PveMachine", name).await?;
            let report = lab.capve_output(&["diagnose", name], 1).await?;
            let (_, evidence) = report.split_once("Evidence:").context("there is no evidence")?;
            assert!(evidence.contains(KUBEADM_ERROR) && evidence.contains(HINT), "{report}");
        }

        lab.delete_clusters().await?;
        eventually("the watch to end with its cluster", async || {
            ensure!(watch.is_finished(), "it goes on");
            Ok(())
        })
        .await?;
        let timeline = String::from_utf8(watch.await??.stdout)?;
        for name in failed {
            let tells =
                |words: &str| timeline.lines().any(|line| line.contains(name) && line.contains(words));
            assert!([KUBEADM_ERROR, HINT, "Gone"].into_iter().all(tells), "{name} in {timeline}");
        }
        assert!(!timeline.contains('\x1b'));
        Ok(())
    });
}
