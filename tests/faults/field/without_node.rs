//! A k0s controller has no kubelet, so no Node ever speaks for it.

use capve::capi::{Machine, REMEDIATE_ANNOTATION};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use pve_sim::{Agent, Script};
use serde_json::{Value, json};

use super::cluster;
use crate::rig::*;

const DATA: &str = "#cloud-config
runcmd:
  - /usr/local/bin/k0s install controller --force --enable-dynamic-config
  - /usr/local/bin/k0s start
  - mkdir -p /run/cluster-api && touch /run/cluster-api/bootstrap-success.complete
";

fn controller(agent: Agent, mut spec: Value) -> Rig {
    let rig = cluster();
    rig.kube.create::<Secret>("m", json!({"data": {"value": ByteString(DATA.into())}}));
    // Past the rig, so that no Node follows.
    rig.sim.set_guests(move |_| Script::default().agent(agent).delays(secs(20), secs(20)).guest());
    spec["timeouts"] = json!({"bootstrap": "5m"});
    rig.add_control_plane("c", "m", spec);
    rig
}

fn holds_secrets(rig: &Rig) -> bool {
    rig.seeds().iter().any(|seed| !seed.ends_with("-clean.iso"))
}

#[tokio::test(start_paused = true)]
async fn its_guest_makes_it_ready_and_nothing_warns_of_a_missing_node() {
    let rig = controller(Agent::Answers, template());
    rig.run_until(mins(2), |rig| rig.is_ready("m")).await;
    rig.run_for(mins(30)).await;
    assert!(rig.is_ready("m") && !holds_secrets(&rig));
    assert!(rig.events("m").iter().all(|event| event.kind != "Warning"), "{}", rig.dump());
}

#[tokio::test(start_paused = true)]
async fn unchecked_it_loses_its_secrets_after_a_whole_time_out_of_running() {
    let rig = controller(Agent::Absent, json!({"bootstrapCheck": "None"}));
    let vmid = rig.ready_vm("m").await.vmid;
    rig.sim.stop_vm(vmid).unwrap();
    rig.run_for(mins(30)).await;
    rig.sim.start_vm(vmid).unwrap();
    rig.run_for(mins(4)).await;
    assert!(holds_secrets(&rig));
    rig.run_until(mins(3), |rig| !holds_secrets(rig)).await;
}

#[tokio::test(start_paused = true)]
async fn it_is_not_replaced_because_its_guest_cannot_be_read() {
    for agent in [Agent::Absent, Agent::Blocked] {
        let rig = controller(agent, template());
        rig.says(mins(7), "m", "BootstrapTimedOut", &["no Node to go by", "bootstrapCheck"]).await;
        rig.run_for(mins(30)).await;
        assert_eq!(rig.kube.json::<Machine>("m").unwrap().annotation(REMEDIATE_ANNOTATION), None);
        assert!(!holds_secrets(&rig));
    }
}
