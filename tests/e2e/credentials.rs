//! Credentials that are wrong, change or belong to someone else, and a Proxmox that is not there.

use anyhow::Result;
use capve_lab::{Lab, Object, free_port, scenario};
use pve_sim::{TOKEN_ID, TOKEN_SECRET};
use serde_json::{Value, json};

use crate::support::{cluster, ready_machine};

const SECRET: &str = "c-credentials";

async fn cluster_with_credentials(lab: &Lab, keys: Value) -> Result<()> {
    lab.light_cluster("c").await?.patch_named("Secret", SECRET, json!({ "stringData": keys })).create().await
}

/// The PveCluster gives `reason` for the faulty keys, and recovers by itself once they are mended.
fn reported_until_mended(faulty: Value, reason: &str, telling: &str) {
    scenario().run(async |lab| {
        cluster_with_credentials(lab, faulty).await?;
        let ready = lab.wait_reason("PveCluster", "c", reason).await?.condition("Ready");
        assert!(ready.status == "False" && ready.message.contains(telling), "{ready:?}");
        lab.controller().probe().await?;

        lab.patch("Secret", SECRET, lab.pve.credentials(SECRET)).await?;
        ready_machine(lab, "m").await.map(drop)
    });
}

#[test]
fn wrong_token_secret() {
    reported_until_mended(
        json!({ "secret": "00000000-0000-0000-0000-000000000000" }),
        "CredentialsInvalid",
        "token",
    );
}

#[test]
fn missing_key() {
    reported_until_mended(json!({ "url": null }), "CredentialsInvalid", "url");
}

#[test]
fn untrusted_certificate() {
    reported_until_mended(json!({ "root_ca": null }), "CredentialsInvalid", "certificate is not trusted");
}

#[test]
fn absent_proxmox() {
    let nobody = format!("127.0.0.1:{}", free_port());
    reported_until_mended(json!({ "url": format!("https://{nobody}") }), "ProxmoxUnreachable", &nobody);
}

#[test]
fn missing_secret() {
    scenario().run(async |lab| {
        let later = json!({ "credentialsRef": { "name": "later" } });
        lab.light_cluster("c").await?.spec("PveCluster", later).create().await?;
        let ready = lab.wait_reason("PveCluster", "c", "CredentialsInvalid").await?.condition("Ready");
        assert!(ready.message.contains("later"), "{ready:?}");
        assert_eq!(lab.pve.call_count(), 0, "the install-time Secret is no fallback");

        lab.create(&lab.pve.credentials("later")).await?;
        lab.wait_ready("PveCluster", "c").await.map(drop)
    });
}

#[test]
fn token_rotation_needs_no_restart() {
    scenario().run(async |lab| {
        cluster(lab).await?;
        ready_machine(lab, "before").await?;

        let rotated = "11111111-2222-3333-4444-555555555555";
        lab.pve.rotate_token(TOKEN_ID, rotated)?;
        lab.machine("c", "after").create().await?;
        lab.wait_reason("PveMachine", "after", "CredentialsInvalid").await?;
        assert!(
            lab.get("PveCluster", "c").await?.is("Ready")
                && lab.get("PveMachine", "before").await?.is("Ready")
        );

        lab.patch("Secret", SECRET, json!({ "stringData": { "secret": rotated } })).await?;
        lab.wait_running(2).await?;
        let shown = lab.kubectl(&["get", "pveclusters,pvemachines,events", "--output=yaml"]).await?;
        let said = shown + &lab.controller().log();
        assert!(!said.contains(rotated) && !said.contains(TOKEN_SECRET));
        Ok(())
    });
}

#[test]
fn second_url_takes_over() {
    scenario().run(async |lab| {
        let first = lab.pve.serve().await?;
        cluster_with_credentials(lab, json!({ "url": format!("{}, {}", first.url(), lab.pve.url()) }))
            .await?;
        ready_machine(lab, "before").await?;

        first.stop().await;
        ready_machine(lab, "after").await.map(drop)
    });
}

#[test]
fn outage_turns_nothing_unready() {
    scenario().run(async |lab| {
        let only = lab.pve.serve().await?;
        let address = only.addr();
        cluster_with_credentials(lab, json!({ "url": only.url() })).await?;
        ready_machine(lab, "before").await?;

        only.stop().await;
        lab.machine("c", "during").create().await?;
        lab.wait_reason("PveMachine", "during", "ProxmoxUnreachable").await?;
        let reports_it = |ours: &Object| {
            ours.items("/status/conditions").iter().any(|c| c["reason"] == "ProxmoxUnreachable")
        };
        assert!(lab.wait("PveCluster", "c", "to report the outage", reports_it).await?.is("Ready"));
        assert!(lab.get("PveMachine", "before").await?.is("Ready"));

        let _back = lab.pve.serve_at(None, address).await?;
        lab.wait_running(2).await?;
        lab.delete_clusters().await
    });
}

#[test]
fn credentials_outlive_their_cluster() {
    scenario().run(async |lab| {
        cluster(lab).await?;
        ready_machine(lab, "m").await?;

        lab.delete("Secret", SECRET).await?;
        lab.delete_clusters().await?;
        lab.wait_gone("Secret", SECRET).await
    });
}

/// Or a tenant could have the operator's token sent to a URL of their choosing.
#[test]
fn install_time_keys_are_never_merged_in() {
    scenario().run(async |lab| {
        cluster_with_credentials(lab, json!({ "token": null, "secret": null })).await?;
        lab.wait_reason("PveCluster", "c", "CredentialsInvalid").await?;
        assert_eq!(lab.pve.call_count(), 0);
        Ok(())
    });
}

#[test]
fn install_time_secret_serves_only_allowed_namespaces() {
    scenario().without_controller().run(async |lab| {
        lab.start_controller(&["--default-credentials-namespaces=platform"]).await?;
        lab.light_cluster("c").await?.spec("PveCluster", json!({ "credentialsRef": null })).create().await?;
        let ready = lab.wait_reason("PveCluster", "c", "CredentialsInvalid").await?.condition("Ready");
        assert!(ready.message.contains("credentialsRef"), "{ready:?}");
        assert_eq!(lab.pve.call_count(), 0);

        lab.controller().kill();
        lab.start_controller(&[&format!("--default-credentials-namespaces=platform,{}", lab.namespace())])
            .await?;
        lab.wait_ready("PveCluster", "c").await.map(drop)
    });
}
