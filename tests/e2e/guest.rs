//! Real cloud-init, kubeadm and guest agent under QEMU, through the whole controller: `make test-guest`.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use capve_lab::{Image, Lab, Object, QemuGuest, eventually, scenario};
use pve_sim::{Guest, Storage, StorageKind, World};
use serde_json::{Value, json};

const SENTINEL: &str = "/run/cluster-api/bootstrap-success.complete";

/// A guest cannot reach the lab's API servers, so a join that succeeds is a stand-in. This one keeps count, notes
/// whether the agent was there to witness it, and keeps the config that cloud-init rendered.
const STAND_IN_KUBEADM: &str = r#"#!/bin/sh
echo "join with the agent $(systemctl is-active qemu-guest-agent)" >>/var/lib/runs
cp "$3" /var/lib/join-config.yaml
"#;

const POISON_PILL: &str = r"sed -i 's/^\( *token:\).*/\1 poison/' /run/kubeadm/kubeadm-join-config.yaml";

/// The machine `m`, on a real guest, with data from Cluster API's own kubeadm bootstrap provider.
async fn create_machine(lab: &Lab, image: Image, spec: Value, mut config: Value) -> Result<Arc<QemuGuest>> {
    let guest = QemuGuest::new(image)?;
    let only_guest = guest.clone();
    lab.pve.set_guests(move |_: &_| only_guest.clone() as Arc<dyn Guest>);
    lab.light_cluster("c").await?.create().await?;

    config["joinConfiguration"] = json!({ "nodeRegistration": { "kubeletExtraArgs": [
        { "name": "provider-id", "value": "proxmox://{{ ds.meta_data.instance_id }}" },
        { "name": "node-labels", "value": "host={{ ds.meta_data.proxmox_node }},region={{ ds.meta_data.region }}" },
    ] } });
    let (group, kind) = ("bootstrap.cluster.x-k8s.io", "KubeadmConfig");
    let reference = json!({ "apiGroup": group, "kind": kind, "name": "m" });
    let api_version = format!("{group}/v1beta2");
    lab.machine("c", "m")
        .without("Secret")
        .with(json!({ "apiVersion": api_version, "kind": kind, "metadata": { "name": "m" }, "spec": config }))
        .spec("Machine", json!({ "bootstrap": { "dataSecretName": null, "configRef": reference } }))
        .spec("PveMachine", json!({ "timeouts": { "bootstrap": "1h" } }))
        .spec("PveMachine", spec)
        .create()
        .await?;
    Ok(guest)
}

async fn final_verdict(lab: &Lab) -> Result<Object> {
    let is_final = |m: &Object| matches!(m.text("/status/bootstrap/verdict"), "Succeeded" | "Failed");
    lab.wait("PveMachine", "m", "a final verdict", is_final).await
}

async fn wait_for_cloud_init(guest: &QemuGuest) -> Result<()> {
    guest.shell("until [ -e /run/cloud-init/result.json ]; do sleep 1; done").await.map(drop)
}

/// Plays an IPAM provider whose pool has one address.
async fn hand_out(lab: &Lab, pool: &str, address: &str, prefix: u8, gateway: &str) -> Result<()> {
    let claim =
        lab.wait_any("IPAddressClaim", pool, |claim| claim.text("/spec/poolRef/name") == pool).await?;
    let name = claim.name();
    let spec = json!({
        "address": address, "prefix": prefix, "gateway": gateway,
        "claimRef": { "name": name }, "poolRef": claim["spec"]["poolRef"],
    });
    let api_version = &claim["apiVersion"];
    lab.create(&json!({ "apiVersion": api_version, "kind": "IPAddress", "metadata": { "name": name }, "spec": spec }))
        .await?;
    lab.patch_status("IPAddressClaim", name, json!({ "addressRef": { "name": name } })).await.map(drop)
}

/// All that a cold boot must leave as it is.
async fn identity(guest: &QemuGuest) -> Result<String> {
    wait_for_cloud_init(guest).await?;
    let script = "echo hostname=$(hostname) instance=$(cat /var/lib/cloud/data/instance-id)
        for nic in eth0 storage lease; do
          echo $nic mtu $(cat /sys/class/net/$nic/mtu) $(ip -br address show $nic scope global | cut -c32-)
        done
        ip route; ip -6 route show default; resolvectl dns eth0
        grep -h ClientIdentifier /run/systemd/network/*lease.network
        cat /etc/ssh/ssh_host_ed25519_key.pub /var/lib/runs";
    guest.shell(script).await
}

async fn assert_cloud_init_is_content(guest: &QemuGuest) -> Result<()> {
    let complaints =
        guest.shell(r"grep -E '\[(WARNING|ERROR|CRITICAL)\]' /var/log/cloud-init.log || [ $? = 1 ]");
    assert_eq!(complaints.await?, "");
    Ok(())
}

#[test]
#[ignore = "boots a real guest: make test-guest"]
fn a_stock_image_bootstraps_and_is_the_same_after_a_cold_boot() {
    is_the_same_after_a_cold_boot(World::default(), false);
}

#[test]
#[ignore = "boots a real guest: make test-guest"]
fn on_ceph_without_cephfs_a_guest_is_the_same_after_a_migration_and_a_cold_boot() {
    let mut world = World::default();
    world.storages[2] = Storage::shared("shared", StorageKind::Rbd, &["images"]);
    is_the_same_after_a_cold_boot(world, true);
}

fn is_the_same_after_a_cold_boot(world: World, is_seed_a_disk: bool) {
    scenario().world(world).run(async |lab| {
        let pool = |name| json!({ "apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": name });
        let mut side_pool = pool("storage");
        side_pool["defaultRoute"] = false.into();
        let interfaces = json!([
            { "bridge": "vmbr0", "addressesFromPools": [pool("lan4"), pool("lan6")], "nameservers": ["192.0.2.53"] },
            {
                "name": "storage", "bridge": "vmbr0", "mtu": 1400, "addressesFromPools": [side_pool],
                "routes": [{ "to": "203.0.113.0/24", "via": "198.51.100.1", "metric": 50 }],
            },
            { "name": "lease", "bridge": "vmbr0" },
        ]);
        // Its own bootcmd and runcmd would displace those of vendor-data in cloud-config form.
        let config = json!({
            "bootCommands": ["echo bootcmd >>/var/lib/runs"],
            "files": [{ "path": "/usr/local/bin/kubeadm", "permissions": "0755", "content": STAND_IN_KUBEADM }],
        });
        let spec = json!({ "installGuestAgent": true, "interfaces": interfaces });
        let guest = create_machine(lab, Image::debian()?.stock(), spec, config).await?;
        tokio::try_join!(
            hand_out(lab, "lan4", "192.0.2.5", 24, "192.0.2.1"),
            hand_out(lab, "lan6", "2001:db8::5", 64, "2001:db8::1"),
            hand_out(lab, "storage", "198.51.100.5", 24, "198.51.100.1"),
        )?;

        let machine = final_verdict(lab).await?;
        assert_eq!(machine["status"]["bootstrap"]["verdict"], "Succeeded");
        lab.wait_ready("PveMachine", "m").await?;
        let vm = lab.vm_of(&machine)?;
        let uuid = vm.uuid().context("the VM has no UUID")?;
        assert_eq!(guest.shell(&format!("cat {SENTINEL}")).await?, "success\n");
        let join_config = guest.shell("cat /var/lib/join-config.yaml").await?;
        assert!(join_config.contains(machine.text("/spec/providerID")), "{join_config}");
        assert!(join_config.contains(&format!("host={},region=\n", vm.host)), "{join_config}");

        let before = identity(&guest).await?;
        for expected in [
            &format!("hostname=m instance={uuid}\n"),
            "eth0 mtu 1500 192.0.2.5/24 2001:db8::5/64\n",
            "storage mtu 1400 198.51.100.5/24\n",
            "default via 192.0.2.1 dev eth0 ",
            "default via 2001:db8::1 dev eth0 ",
            "203.0.113.0/24 via 198.51.100.1 dev storage proto static metric 50",
            "(eth0): 192.0.2.53\n",
            "ClientIdentifier=mac\n",
            "\nbootcmd\njoin with the agent active\n",
        ] {
            assert!(before.contains(expected), "no {expected:?} in:\n{before}");
        }
        assert!(!before.contains("default via 198.51.100.1"), "{before}");
        assert_cloud_init_is_content(&guest).await?;

        let token = join_config.lines().find_map(|line| line.trim().strip_prefix("token: ")).context("no token")?;
        eventually("the token to leave Proxmox's storage", async || {
            let mut images = lab.pve.volumes().into_iter().filter_map(|volume| volume.bytes);
            ensure!(images.all(|image| !String::from_utf8_lossy(&image).contains(token)), "a seed still has it");
            let has_local_iso = lab.pve.volumes().iter().any(|volume| volume.volid.starts_with("local:iso/"));
            let seed = lab.pve.seed(vm.vmid).filter(|seed| seed.is_disk == is_seed_a_disk && !has_local_iso);
            seed.map(drop).context("the last seed is not attached")
        })
        .await?;
        let other = if vm.host == "pve2" { "pve3" } else { "pve2" };
        lab.pve.start_migration(vm.vmid, other)?;
        let has_moved = |ours: &Object| ours["status"]["vm"]["host"] == other && ours["status"]["vm"]["lock"].is_null();
        lab.wait("PveMachine", "m", "to migrate", has_moved).await?;
        guest.shell("sync").await?;
        lab.pve.stop_vm(vm.vmid)?;
        lab.pve.start_vm(vm.vmid)?;

        assert_eq!(identity(&guest).await?, before);
        guest.shell(&format!("test ! -e {SENTINEL}")).await?;
        assert_cloud_init_is_content(&guest).await?;
        let machine = lab.wait_ready("PveMachine", "m").await?;
        assert_eq!(machine["status"]["bootstrap"]["verdict"], "Succeeded");
        Ok(())
    });
}

#[test]
#[ignore = "boots a real guest: make test-guest"]
fn a_guest_has_its_vrf_its_routing_rules_and_its_route_tables() {
    scenario().run(async |lab| {
        let pool =
            |name| json!([{ "apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": name }]);
        let spec = json!({
            "interfaces": [
                {
                    "mtu": 1, "addressesFromPools": pool("lan"),
                    "routes": [{ "to": "default", "via": "192.0.2.2", "table": 100 }],
                    "routingPolicy": [{ "from": "192.0.2.0/24", "table": 100, "priority": 1000 }],
                },
                { "mtu": 1500, "guestMtu": 1450, "queues": 2, "addressesFromPools": pool("storage") },
            ],
            "vrfs": [{
                "name": "blue", "table": 500, "interfaces": ["eth1"],
                "routes": [{ "to": "203.0.113.128/25", "via": "198.51.100.2" }],
                "routingPolicy": [{ "to": "203.0.113.128/25", "priority": 900 }],
            }],
        });
        let kubeadm =
            json!({ "path": "/usr/local/bin/kubeadm", "permissions": "0755", "content": STAND_IN_KUBEADM });
        let guest = create_machine(lab, Image::debian()?, spec, json!({ "files": [kubeadm] })).await?;
        tokio::try_join!(
            hand_out(lab, "lan", "192.0.2.5", 24, "192.0.2.1"),
            hand_out(lab, "storage", "198.51.100.5", 24, "198.51.100.1"),
        )?;
        assert_eq!(final_verdict(lab).await?["status"]["bootstrap"]["verdict"], "Succeeded");

        let shown = guest.shell("ip rule; ip -4 route show table all; ip link show eth1").await?;
        for expected in [
            "900:\tfrom all to 203.0.113.128/25 lookup 500",
            "1000:\tfrom 192.0.2.0/24 lookup 100",
            "default via 192.0.2.1 dev eth0 proto static",
            "default via 192.0.2.2 dev eth0 table 100",
            "default via 198.51.100.1 dev eth1 table 500",
            "203.0.113.128/25 via 198.51.100.2 dev eth1 table 500",
            "mtu 1450",
            "master blue",
        ] {
            assert!(shown.contains(expected), "no {expected:?} in:\n{shown}");
        }
        assert_cloud_init_is_content(&guest).await
    });
}

/// Checks the report of a poisoned kubeadm, and returns the errors that cloud-init itself noticed.
async fn poisoned(lab: &Lab, config: Value) -> Result<Vec<Value>> {
    let guest = create_machine(lab, Image::debian()?, json!({ "onFailure": "Keep" }), config).await?;
    let report = final_verdict(lab).await?["status"]["bootstrap"].clone();
    assert_eq!(report["verdict"], "Failed");
    let machine = lab.wait_reason("PveMachine", "m", "BootstrapFailed").await?;

    let kubeadms_words = "the bootstrap token is invalid";
    guest
        .shell(&format!("grep '{kubeadms_words}' /var/log/cloud-init-output.log; test ! -e {SENTINEL}"))
        .await?;
    assert!(machine.condition("Ready").message.contains(kubeadms_words), "{report:#}");
    assert!(report["cause"].as_str().is_some_and(|cause| cause.starts_with("Kubeadm")), "{report:#}");
    lab.wait_event("m", kubeadms_words).await?;

    let result: Value = serde_json::from_str(&guest.shell("cat /run/cloud-init/result.json").await?)?;
    result["v1"]["errors"].as_array().cloned().context("result.json lists no errors")
}

#[test]
#[ignore = "boots a real guest: make test-guest"]
fn a_poison_pill_ends_in_bootstrap_failed_with_kubeadms_line() {
    scenario().run(async |lab| {
        let noticed = poisoned(lab, json!({ "preKubeadmCommands": [POISON_PILL] })).await?;
        assert!(!noticed.is_empty());
        Ok(())
    });
}

#[test]
#[ignore = "boots a real guest: make test-guest"]
fn a_failure_that_a_later_command_hides_from_cloud_init_is_found() {
    scenario().run(async |lab| {
        let config =
            json!({ "preKubeadmCommands": [POISON_PILL], "postKubeadmCommands": ["echo all is well"] });
        assert_eq!(poisoned(lab, config).await?, Vec::<Value>::new());
        Ok(())
    });
}
