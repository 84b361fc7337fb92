//! Writes down the record during the requests that the upgrade test does not make, as samples in `tests/stored`.

use std::{collections::BTreeMap, env, fs};

use capve::api::RECORD_ANNOTATION;
use serde_json::{Value, json};

use super::cluster_in;
use crate::rig::*;

#[tokio::test(start_paused = true)]
#[ignore = "writes the file that SAMPLES names"]
async fn write_samples() {
    let rig = cluster_in(ceph_world(), json!({}));
    let mut revisions = rig.kube.watch();
    let vm = rig.settled("m", json!({"highAvailability": true})).await;
    rig.set_maintenance(Some(&vm.host), true);
    rig.drains("m", "Migrating", "").await;

    let mut by_request = BTreeMap::new();
    while let Ok(revision) = revisions.try_recv() {
        let Some(text) = revision.object.annotation(RECORD_ANNOTATION) else { continue };
        let op = serde_json::from_str::<Value>(text).unwrap()["vm"]["request"]["op"].text().to_owned();
        let provider_id = &revision.object["spec"]["providerID"];
        by_request.insert(op, json!({"kind": "PveMachine", "name": "default/m", "record": text, "providerID": provider_id, "seeds": []}));
    }
    let lines = ["importSeed", "ha", "migrate"].map(|op| format!("{}\n", by_request[op]));
    fs::write(env::var("SAMPLES").expect("SAMPLES names the file to write"), lines.concat()).unwrap();
}
