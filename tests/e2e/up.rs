//! `capve up` and `capve down` where no guest has to become a Node. `make test-up` has the rest.

use std::process::Output;

use anyhow::Result;
use capve_lab::{Lab, scenario};
use pve_sim::{Boot, KUBEADM_ERROR, Outcome, ROOT_PASSWORD, Script, Version, World};
use serde_json::json;
use tempfile::TempDir;

use crate::terminal::{CTRL_C, Terminal};

const TOKENS: [&str; 2] = ["capve-up-c@pve!capi", "capve-csi-c@pve!csi"];

async fn capve(lab: &Lab, arguments: &str) -> Result<Output> {
    let home = TempDir::new()?;
    std::fs::write(
        home.path().join("Extra.yaml"),
        "apiVersion: v1\r\nkind: Namespace\r\nmetadata: {name: extra}\r\n",
    )?;
    let mut capve = lab.capve(&Vec::from_iter(arguments.split_whitespace()));
    Ok(capve.current_dir(home.path()).env("PROXMOX_PASSWORD", ROOT_PASSWORD).output().await?)
}

#[track_caller]
fn assert_ends(output: &Output, status: i32, words: &[&str]) {
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(status) && words.iter().all(|words| said.contains(words)),
        "{}\n{said}",
        output.status
    );
    assert!(!format!("{output:?}").contains(ROOT_PASSWORD));
}

#[test]
fn repeated_failure_ends_up_with_the_cause_and_down_leaves_nothing() {
    scenario().run(async |lab| {
        lab.pve.guests(|_| Script::new(Outcome::KubeadmFails));
        let login = lab.pve.login_flags();
        let up = format!("up c --yes {login} --endpoint 127.9.0.1 --kubernetes-version v1.34.3");
        let output = capve(lab, &format!("{up} --csi --addon Extra.yaml --services 192.0.2.40/29")).await?;
        assert_ends(&output, 1, &["machines keep failing", KUBEADM_ERROR, "net.ipv4.ip_forward=1"]);
        assert!(String::from_utf8_lossy(&output.stdout).contains("BootstrapFailed"), "{output:?}");

        let sets = lab.list("ClusterResourceSet").await?;
        assert_eq!(
            Vec::from_iter(sets.iter().map(|set| set.name())),
            [
                "c-addon-extra",
                "c-cni-installer",
                "c-csi",
                "c-csi-installer",
                "c-services",
                "c-services-installer"
            ]
        );
        let stored =
            lab.kubectl(&["get", "--output=yaml", "clusters,clusterresourcesets,pveclusters"]).await?;
        for token in TOKENS {
            let secret = lab.pve.token(token).unwrap().secret;
            assert!(!stored.contains(&secret) && !format!("{output:?}").contains(&secret));
        }

        // What a person has changed stays, and the same command makes no second token.
        lab.patch("MachineDeployment", "c-workers", json!({ "spec": { "replicas": 0 } })).await?;
        assert_ends(
            &capve(lab, &format!("{up} --csi --worker-cores 3 --timeout 1s")).await?,
            1,
            &["workers.cores: 2 -> 3"],
        );
        assert_eq!(lab.get("MachineDeployment", "c-workers").await?["spec"]["replicas"], 0);
        assert!(TOKENS.iter().all(|token| lab.pve.token(&format!("{token}-2")).is_none()));

        for (flags, refusal) in [
            ("--kubernetes-version 1.36.0", "go to v1.35 first"),
            ("--endpoint 127.9.0.2", "--endpoint cannot change"),
            ("--addresses 192.0.2.20-192.0.2.41/24 --gateway 192.0.2.1", "--services 192.0.2.40/29 overlaps"),
        ] {
            assert_ends(&capve(lab, &format!("up c --yes {flags}")).await?, 2, &[refusal]);
        }
        let twin = format!("up twin --yes {login} --endpoint 127.9.0.1");
        assert_ends(&capve(lab, &twin).await?, 2, &["the endpoint of another cluster"]);
        assert_ends(&capve(lab, "down c").await?, 2, &["give --yes"]);
        assert_ends(&capve(lab, &format!("down c --yes {login}")).await?, 0, &["is gone"]);
        assert_eq!(
            lab.kubectl(&[
                "get",
                "--output=name",
                "clusters,clusterresourcesets,pvemachinetemplates,kubeadmconfigtemplates"
            ])
            .await?,
            ""
        );
        assert!(TOKENS.iter().all(|token| lab.pve.token(token).is_none()));
        assert_ends(&capve(lab, "down c --yes").await?, 2, &["there is no cluster"]);
        Ok(())
    });
}

#[test]
fn a_baked_template_is_cloned_and_is_baked_again_for_an_upgrade() {
    scenario().run(async |lab| {
        let login = lab.pve.login_flags();
        let up = format!("up c --yes {login} --endpoint 127.9.0.3 --kubernetes-version v1.34.3 --timeout 1s");
        lab.pve.guests(|_| Script::new(Outcome::KubeadmFails));
        assert_ends(
            &capve(lab, &format!("{up} --bake")).await?,
            1,
            &[KUBEADM_ERROR, "The cluster is as it was"],
        );
        assert!(lab.pve.created_vms().is_empty() && lab.list("Cluster").await?.is_empty());

        lab.pve.set_guests(|boot: &Boot| match boot.cloned_from {
            None => Script { files: [("/run/capve-sealed".into(), "0".into())].into(), ..Script::default() }
                .guest(),
            Some(_) => Script::new(Outcome::Hangs).guest(),
        });
        assert_ends(
            &capve(lab, &format!("{up} --bake")).await?,
            1,
            &["in linked clones", "baked on pve1, pve2"],
        );
        let machine = lab.wait_any("PveMachine", "to run", |machine| machine.is("VMProvisioned")).await?;
        assert!(lab.vm_of(&machine)?.get("scsi0").unwrap().contains("base-"));
        assert_eq!(machine["status"]["vm"]["pinnedBy"], json!(null));

        let again = async |flags: &str| capve(lab, &format!("up c --yes --timeout 1s {flags}")).await;
        assert_ends(&again("--bake").await?, 1, &["stay as they are", "baked already"]);
        assert_ends(
            &again("--kubernetes-version v1.35.1").await?,
            1,
            &["Baking the template capve-v1.35.1-"],
        );
        assert_eq!(lab.pve.created_vms().iter().filter(|vm| vm.template).count(), 4);
        assert_ends(&again("--no-bake").await?, 1, &["} -> null"]);
        assert_ends(&capve(lab, &format!("down c --yes {login}")).await?, 0, &["is gone"]);
        Ok(())
    });
}

#[test]
fn nothing_is_made_for_a_cluster_that_cannot_work_or_is_anothers() {
    scenario().run(async |lab| {
        lab.light_cluster("theirs").await?.create().await?;
        let up = |flags: &str| format!("up {flags} --yes {}", lab.pve.login_flags());
        for (flags, status, words) in [
            ("c", 2, "give --endpoint"),
            ("c --endpoint 192.0.2.10 --control-plane-cores 1", 1, "FAILED"),
            ("c --endpoint 192.0.2.10 --bridge vmbr9", 1, "vmbr9"),
            ("c --endpoint 192.0.2.10 --addon missing.yaml", 2, "--addon missing.yaml"),
            ("theirs", 2, "`capve up` did not make it"),
        ] {
            assert_ends(&capve(lab, &up(flags)).await?, status, &[words]);
        }
        assert!(lab.pve.token(TOKENS[0]).is_none() && lab.list("Cluster").await?.len() == 1);
        Ok(())
    });
}

#[test]
fn a_person_is_asked_and_may_stop_at_any_question() {
    let mut world = World::homelab(Version::V9);
    world.hosts[0].set_address("vmbr0", "192.0.2.11/24", Some("192.0.2.1"));
    scenario().world(world).run(async |lab| {
        lab.pve.guests(|_| Script::new(Outcome::Hangs));
        let start = || {
            Terminal::start(lab.capve(&["up", "c", "--bridge", "vmbr0", "--storage", "local-lvm"]).as_std())
        };
        let mut terminal = start();
        terminal.answer("Proxmox host:", &lab.pve.url()).await;
        terminal.answer("Is it the same?", "n").await;
        terminal.expect("no password was sent").await;
        assert_eq!(terminal.finish().await.code(), Some(2));

        for last_key in [CTRL_C, "\r"] {
            let mut terminal = start();
            terminal.answer("Proxmox host:", &lab.pve.url()).await;
            terminal.answer("Is it the same?", "y").await;
            terminal.answer("Password of root@pam:", "hunter2").await;
            terminal.expect("refused the password").await;
            terminal.answer("Password of root@pam:", ROOT_PASSWORD).await;
            terminal.answer("(192.0.2.250)", "").await;
            terminal.answer("A public SSH key", "").await;
            terminal.expect("endpoint: 192.0.2.250").await;
            terminal.expect("Go on?").await;
            assert!(lab.pve.token(TOKENS[0]).is_none() && lab.list("Cluster").await?.is_empty());
            terminal.press(last_key).await;
            if last_key == CTRL_C {
                assert_eq!(terminal.finish().await.code(), Some(130));
            } else {
                terminal.expect("WaitingForBootstrap ").await;
            }
        }
        // The command has been killed while it followed the cluster. The next run needs no password to go on.
        let mut terminal = Terminal::start(lab.capve(&["up", "c"]).as_std());
        terminal.answer("Go on?", "").await;
        terminal.expect("WaitingForBootstrap ").await;
        assert_eq!(lab.list("PveMachineTemplate").await?.len(), 2);
        Ok(())
    });
}
