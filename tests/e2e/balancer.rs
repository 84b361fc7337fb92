//! The managed load balancer, with Cluster API's own controllers.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::ensure;
use capve_lab::eventually;
use pve_sim::{Outcome, Script};
use serde_json::json;

use crate::support::vms_ever_created;

#[test]
fn cluster_comes_up_although_the_first_load_balancer_and_the_first_worker_time_out() {
    capve_lab::scenario().run(async |lab| {
        let has_hung = [AtomicBool::new(false), AtomicBool::new(false)];
        lab.pve.guests(move |boot| {
            match ["c-lb", "workers"].iter().position(|role| boot.name.contains(role)) {
                Some(role) if !has_hung[role].swap(true, Ordering::Relaxed) => Script::new(Outcome::Hangs),
                _ => Script::default(),
            }
        });
        let soon = json!({ "timeouts": { "bootstrap": "10s" } });
        let template = lab.template("c").flavor("load-balancer").workers(1);
        let template = template
            .variable("IP_PREFIX", 24)
            .variable("GATEWAY", "127.1.0.254")
            .variable("DNS_SERVERS", "[127.1.0.254]");
        let draft =
            template.generate().await?.spec("PveCluster", json!({ "loadBalancer": { "machine": soon } }));
        draft
            .patch_named("PveMachineTemplate", "workers", json!({ "spec": { "template": { "spec": soon } } }))
            .create()
            .await?;

        let machines = lab.wait_running(2).await?;
        lab.wait("Cluster", "c", "to be Available", |cluster| cluster.is("Available")).await?;
        let cluster =
            lab.wait("PveCluster", "c", "to serve", |cluster| cluster.is("LoadBalancerReady")).await?;
        let reasons: Vec<_> =
            cluster.items("/status/recentFailures").iter().map(|failure| &failure["reason"]).collect();
        assert_eq!(reasons, ["BootstrapTimedOut", "BootstrapTimedOut"]);
        assert_eq!((vms_ever_created(lab), lab.pve.created_vms().len()), (5, 3));

        let balancer = lab.get("PveMachine", "c-lb").await?;
        assert_eq!(
            balancer.text("/status/addresses/1/address"),
            cluster.text("/spec/controlPlaneEndpoint/host")
        );
        let control_plane = machines.iter().find(|machine| machine.name().contains("control-plane")).unwrap();
        let backend = format!("{}:6443", control_plane.text("/status/addresses/1/address"));
        let vmid = lab.vm_of(&balancer)?.vmid;
        eventually("the backend to arrive", async || {
            ensure!(lab.pve.balancers.config(vmid).contains(&backend), "{backend} is not in the config");
            Ok(())
        })
        .await
    });
}
