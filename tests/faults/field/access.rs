//! Tokens that are wrong or lack a privilege, and a Proxmox that hangs.

use capve::api::PveCluster;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use pve_sim::{Fault, Rule, TOKEN_ID, TOKEN_SECRET, Token, Version, World};
use serde_json::json;

use super::{cluster, cluster_in};
use crate::rig::*;

async fn cluster_says(rig: &Rig, reason: &str, words: &str) {
    rig.run_until(mins(1), |rig| {
        let ready = rig.condition::<PveCluster>("c", "Ready");
        ready.is_some_and(|ready| ready.reason == reason && ready.message.contains(words))
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_token_that_is_wrong_or_has_no_rights_is_explained_on_the_cluster() {
    let rig = cluster_in(World { tokens: vec![Token::new(TOKEN_ID, "another")], ..world() }, json!({}));
    rig.add_machine("c", "m", template());
    cluster_says(&rig, "CredentialsInvalid", "token").await;

    rig.sim.rotate_token(TOKEN_ID, TOKEN_SECRET).unwrap();
    cluster_says(&rig, "PermissionDenied", "capve setup").await;

    rig.sim.grant(TOKEN_ID, "/", "*").unwrap();
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_missing_privilege_is_named_with_its_path_and_needs_only_to_be_granted() {
    let wanted = [
        ("VM.Clone", "/vms/9000"),
        ("VM.PowerMgmt", "/vms/"),
        ("Datastore.AllocateTemplate", "/storage/shared"),
    ];
    for version in [Version::V8Early, Version::V8, Version::V9] {
        for (privilege, path) in wanted {
            let rig = cluster_in(World { version, ..world() }, json!({}));
            rig.sim.revoke(TOKEN_ID, privilege).unwrap();
            rig.add_machine("c", "m", template());
            rig.says(mins(1), "m", "PermissionDenied", &[privilege, path]).await;

            rig.sim.grant(TOKEN_ID, "/", privilege).unwrap();
            rig.finish().await;
            assert_eq!(rig.vms_made("m"), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_proxmox_that_hangs_holds_up_no_other() {
    let rig = cluster();
    // One simulator plays both, and its certificate would give that away.
    rig.sim
        .inject(Rule::on("GET", "/nodes/*/certificates/info"), Fault::refuse(403, "Permission check failed"));
    rig.add_cluster("slow/c", json!({}));
    rig.kube.patch::<Secret>("slow/pve", json!({"data": {"url": ByteString("https://slow.test".into())}}));
    rig.add_machine("slow/c", "slow/first", template());
    rig.ready_vm("slow/first").await;

    rig.intercept(|sent| (sent.host == "slow.test").then_some(Mishap::Delay(mins(60))));
    (0..20).for_each(|n| rig.add_machine("slow/c", &format!("slow/m{n}"), template()));
    rig.run_for(secs(20)).await;
    rig.add_machine("c", "m", template());
    rig.run_until(secs(10), |rig| rig.is_ready("m")).await;
    rig.says(mins(5), "slow/m0", "ProxmoxUnreachable", &[]).await;
}
