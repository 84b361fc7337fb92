//! A reverse proxy in front of Proxmox, whose own replies are no evidence of anything.

use capve::api::PveMachine;
use pve_sim::{Fault, Rule, Script, Timings, World};
use serde_json::json;

use super::{clones, cluster, cluster_in};
use crate::rig::*;

fn page(status: u16, forwarded: bool) -> Fault {
    Fault::ProxyPage { status, forwarded }
}

#[tokio::test(start_paused = true)]
async fn a_guest_behind_error_pages_is_not_timed_out() {
    for fault in [page(429, false), page(403, false), page(500, false), page(200, false)] {
        let rig = cluster();
        rig.set_guests(|_| Script::default().delays(secs(5), secs(5)));
        rig.sim.inject(Rule::on("*", "/nodes/*/qemu/*/agent/*"), fault.clone());
        rig.add_machine("c", "m", json!({"bootstrapCheck": "Required", "timeouts": {"bootstrap": "2m"}}));
        rig.run_for(mins(10)).await;
        let record = rig.record("m").expect("the machine is not replaced");
        assert!(!record.boot().unwrap().timed_out && record.replace_at.is_none(), "{fault:?}");
        assert_eq!(rig.reason("m"), "ProxmoxUnreachable", "{fault:?}");

        rig.sim.clear_faults();
        rig.run_until(mins(1), |rig| rig.is_ready("m")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_page_at_any_write_costs_no_second_vm() {
    let spec = json!({"hosts": ["pve2"], "storage": "local-lvm", "rootDisk": {"size": "30Gi"}});
    let faults =
        [Fault::RateLimit(secs(20)), page(404, false), page(500, true), page(500, false), page(200, true)];
    for fault in faults {
        for step in 1..=8 {
            let rig = cluster();
            let rule = rig.sim.inject(Rule::writes().nth(step), fault.clone());
            rig.add_machine("c", "m", spec.clone());
            rig.finish().await;
            assert_eq!((rig.sim.hits(rule), rig.vms_made("m")), (1, 1), "{fault:?} at write {step}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_clone_that_goes_on_behind_a_500_is_waited_for() {
    let rig =
        cluster_in(World { timings: Timings { clone: mins(3), ..world().timings }, ..world() }, json!({}));
    rig.sim.inject(clones().nth(1), page(500, true));
    rig.settled("m", template()).await;
    assert_eq!(rig.vms_made("m"), 1);
    assert!(rig.record("m").unwrap().failures.is_none());
}

#[tokio::test(start_paused = true)]
async fn nothing_is_sent_until_retry_after_has_passed() {
    let rig = cluster();
    rig.sim.inject(clones().nth(1), Fault::RateLimit(mins(2)));
    rig.add_machine("c", "m", template());
    rig.says(mins(1), "m", "ProxmoxUnreachable", &["429"]).await;
    rig.ready_vm("m").await;

    let calls = rig.sim.calls();
    let limited = calls.iter().position(|call| call.status == Some(429)).unwrap();
    assert!(calls[limited + 1].at >= calls[limited].at + mins(2));
}

#[tokio::test(start_paused = true)]
async fn a_url_that_is_rate_limited_gives_way_to_another() {
    let rig = cluster();
    rig.use_urls_of(&["pve1", "pve2"]);
    rig.sim.inject(Rule::when(|call| call.host == "pve1"), Fault::RateLimit(mins(10)));
    rig.add_machine("c", "m", template());
    rig.run_until(secs(30), |rig| rig.is_ready("m")).await;
    rig.delete_machine("m");
    rig.run_until(secs(30), |rig| !rig.kube.exists::<PveMachine>("m")).await;
}
