//! The way that a seed takes to its storage, and what a refused one leaves in a host's temporary folder.

use pve_sim::{TOKEN_ID, TOKEN_SECRET, Token, World};
use serde_json::json;

use super::cluster_in;
use crate::rig::*;

/// The host that took each upload, and the one in its path.
fn uploads(rig: &Rig) -> Vec<String> {
    let calls = rig.sim.calls().into_iter().filter(|call| call.path.ends_with("/upload"));
    calls.map(|call| format!("{} for {}", call.host, call.path.split('/').nth(2).unwrap())).collect()
}

fn has_spooled_secrets(rig: &Rig) -> bool {
    rig.sim.spooled_uploads().iter().any(|(_, bytes)| String::from_utf8_lossy(bytes).contains(JOIN_TOKEN))
}

#[tokio::test(start_paused = true)]
async fn a_seed_for_shared_storage_needs_no_ssh() {
    let rig = cluster_in(world(), json!({"hosts": ["pve2"], "seedStorage": "shared"}));
    rig.sim.set_ssh(false);
    rig.settled("m", template()).await;
    assert_eq!(uploads(&rig), ["pve1 for localhost"; 2]);
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_seed_for_local_storage_goes_to_its_host_s_own_url() {
    let paths = ["/vms", "/nodes", "/storage", "/sdn"];
    let narrow =
        paths.iter().fold(Token::new(TOKEN_ID, TOKEN_SECRET), |token, path| token.grant(path, &["*"]));
    for token in [Token::admin(TOKEN_ID, TOKEN_SECRET), narrow] {
        let spec = json!({"hosts": ["pve3"], "seedStorage": "local"});
        let rig = cluster_in(World { tokens: vec![token], ..world() }, spec);
        rig.use_urls_of(&["pve1", "pve2", "pve3"]);
        rig.sim.set_ssh(false);
        rig.settled("m", template()).await;
        assert_eq!(uploads(&rig), ["pve3 for pve3"; 2]);
        rig.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn ssh_that_fails_is_named_and_is_given_no_secret() {
    let rig = cluster_in(world(), json!({"hosts": ["pve2"], "seedStorage": "local"}));
    rig.sim.set_ssh(false);
    rig.add_machine("c", "m", template());
    rig.says(mins(1), "m", "VMCreateFailed", &["root's SSH to pve2", "own URL"]).await;
    rig.run_for(mins(5)).await;
    assert!(!rig.sim.spooled_uploads().is_empty() && !has_spooled_secrets(&rig));

    rig.sim.set_ssh(true);
    rig.finish().await;
}

#[tokio::test(start_paused = true)]
async fn no_secret_is_sent_without_the_right_or_to_a_storage_that_is_down() {
    let rig = cluster_in(world(), json!({"hosts": ["pve1"], "seedStorage": "local"}));
    rig.sim.revoke(TOKEN_ID, "Datastore.AllocateTemplate").unwrap();
    rig.add_machine("c", "m", template());
    rig.says(mins(1), "m", "PermissionDenied", &["Datastore.AllocateTemplate on /storage/local"]).await;
    assert!(uploads(&rig).is_empty());

    // The storage fails after the inventory has listed it.
    let sim = rig.sim.clone();
    rig.sim.inject_with(move |call| {
        sim.set_storage_online("local", call.path == "/cluster/resources");
        None
    });
    rig.sim.grant(TOKEN_ID, "/", "Datastore.AllocateTemplate").unwrap();
    rig.says(mins(1), "m", "VMCreateFailed", &["'local' is not online"]).await;
    assert!(uploads(&rig).is_empty());
}
