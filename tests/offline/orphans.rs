//! `capve orphans` and `capve down` where a VM waits for its dead host.

use std::process::Stdio;

use pve_sim::{TOKEN_ID, TOKEN_SECRET, Version, VmSpec, World};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{
    diagnose::assert_says,
    management::{Management, object},
    setup::Proxmox,
    status::read_until,
};

const UUID: &str = "6f1c1a52-6f0e-4a0b-9a43-0d5f4f1b7c11";

#[tokio::test]
async fn a_stranded_vm_and_its_seed_wait_and_are_no_orphans() {
    let mut world = World::homelab(Version::V9);
    let marker = format!("capve: uuid={UUID} vmid=1001 machine=demo/w-1");
    world.vms.push(VmSpec::vm(1001, "pve2", "w-1", "shared").set("description", &marker));
    let proxmox = Proxmox::start(world).await;
    proxmox.sim.add_file("pve1", &format!("shared:iso/capve-{UUID}-1001-1.iso"), "seed").unwrap();
    let run = async |stranded: &str, args: &[&str]| {
        let mut cluster = object("PveCluster", "c", json!({"hosts": "from a later release"}), json!({}));
        let key = format!("stranded.pve.infrastructure.cluster.x-k8s.io/{UUID}");
        cluster["metadata"]["annotations"] = json!({ key: stranded });
        let management = Management::with([cluster]).await;
        let mut capve = management.capve(args);
        capve.env("PROXMOX_URL", proxmox.server.url()).env("PROXMOX_CA", proxmox.server.ca_pem());
        capve.env("PROXMOX_TOKEN", TOKEN_ID).env("PROXMOX_SECRET", TOKEN_SECRET).output().await.unwrap()
    };
    let since = "2026-01-01T00:20:00Z";
    let vm = json!({
        "host": "pve2", "vmid": 1001, "placedAt": since, "stage": "Started",
        "share": {"group": "g", "memory": 1, "disk": 1},
    });
    let record = json!({"version": 1, "owner": "demo/w-1", "uuid": UUID, "vm": vm});
    let stranded = json!({"since": since, "record": record}).to_string();

    let text = run(&stranded, &["orphans"]).await;
    assert_says(&text, 0, "No orphans found.\n\nWaiting");
    assert_says(&text, 0, &format!("  VM 1001 on pve2, made for demo/w-1, since {since}\n"));
    let counts = async |stranded: &str| {
        let listing: Value =
            serde_json::from_slice(&run(stranded, &["orphans", "-o", "json"]).await.stdout).unwrap();
        ["vms", "seeds", "waiting", "unchecked"].map(|field| listing[field].as_array().unwrap().len())
    };
    assert_eq!(counts(&stranded).await, [0, 0, 1, 0]);
    assert_eq!(counts("{damaged").await, [1, 1, 0, 1]);
}

#[tokio::test]
async fn a_deletion_names_the_stranded_vms_that_hold_it_up() {
    let since = "2026-01-01T00:20:00Z";
    let stranded =
        json!({"machine": "w-1", "host": "pve2", "id": 1001, "since": since, "message": "waiting"});
    let mut ours = object("PveCluster", "c", json!({}), json!({"strandedVMs": [stranded]}));
    ours["metadata"]["deletionTimestamp"] = since.into();
    let reference = json!({"apiGroup": capve::api::GROUP, "kind": "PveCluster", "name": "c"});
    let cluster = object("Cluster", "c", json!({"infrastructureRef": reference}), json!({}));
    let management = Management::with([cluster, ours]).await;
    let mut down = management.capve(&["down", "c", "-n", "demo", "--yes"]);
    let mut down = down.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let said =
        read_until(&mut BufReader::new(down.stdout.take().unwrap()).lines(), "WaitingForDeadHost").await;
    assert!(
        said.contains("VM 1001 on pve2") && said.contains("kubectl annotate pvecluster c -n demo"),
        "{said}"
    );
}
