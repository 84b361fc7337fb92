//! The variables of the clusterctl templates: alone, and beside manifests.

use super::*;

/// The messages of one status.
async fn messages(
    proxmox: &Proxmox,
    status: &str,
    variables: &[(&str, &str)],
    manifests: &[Value],
) -> Vec<String> {
    let findings = proxmox.findings_with(status, variables, manifests).await;
    findings.iter().map(|finding| text(finding, "message").to_owned()).collect()
}

#[tokio::test]
async fn without_manifests_the_variables_say_what_is_checked() {
    let proxmox = Proxmox::start(&World::homelab(Version::V9)).await;
    let pool = |gateway| {
        vec![
            ("NODE_IP_RANGES", "[192.0.2.20-192.0.2.29]"),
            ("IP_PREFIX", "24"),
            ("GATEWAY", gateway),
            ("DNS_SERVERS", "192.0.2.1, 192.0.2.2"),
        ]
    };
    for (variables, expected) in [
        (vec![("BRIDGE", "vmbr7")], "have no bridge vmbr7"),
        (vec![("VLAN", "0")], "vlan must be from 1 to 4094"),
        (vec![("MEMORY_MIB", "8")], "8Mi is too little"),
        (vec![("MEMORY_MIB", "8G")], "MEMORY_MIB must be a whole number"),
        (vec![("NUM_CORES", "1")], "the control plane: cpu.cores"),
        (vec![("WORKER_MACHINE_COUNT", "100")], "of 100 fit"),
        (vec![("CONTROL_PLANE_MACHINE_COUNT", "2")], "must be odd"),
        (vec![("PROXMOX_STORAGE", "tank")], "there is no storage tank"),
        (vec![("ALLOWED_NODES", "[pve8, pve9]")], "none of Proxmox's hosts"),
        (vec![("TEMPLATE_VMID", "9001")], "no template has the VMID 9001"),
        (vec![("POD_CIDR", "10.96.0.0/16")], "overlaps 10.96.0.0/16"),
        (vec![("POD_CIDR", "10.244.0.0")], "POD_CIDR must be a network"),
        (vec![("CONTROL_PLANE_ENDPOINT_IP", "10.96.0.5")], "is inside 10.96.0.0/12"),
        (vec![("VM_SSH_KEYS", "-----BEGIN OPENSSH PRIVATE KEY-----")], "VM_SSH_KEYS holds a private key"),
        (pool("192.0.3.1"), "gateway 192.0.3.1 is outside"),
        (pool(""), "GATEWAY is not set"),
    ] {
        let failed = messages(&proxmox, "failed", &variables, &[]).await;
        assert!(matches!(&failed[..], [one] if one.contains(expected)), "{variables:?}: {failed:?}");
    }
    let sound = [("BRIDGE", "\"vmbr0\""), ("NUM_CORES", "1"), ("CONTROL_PLANE_NUM_CORES", "2"), ("VLAN", "")];
    assert_eq!(messages(&proxmox, "failed", &[&sound[..], &pool("192.0.2.1")].concat(), &[]).await, [""; 0]);
}

#[tokio::test]
async fn a_variable_that_the_manifests_flavor_ignores_is_pointed_out() {
    let proxmox = Proxmox::start(&World::homelab(Version::V9)).await;
    let image = json!({ "source": { "image": { "url": "https://example.com/a.img" } } });
    for (machine, expected) in [
        (
            image,
            "TEMPLATE_VMID is set, but the flavor default ignores it: unset it, or use --flavor vm-template",
        ),
        (json!({}), "IMAGE_URL is set, but the flavor vm-template ignores it"),
    ] {
        let manifests = [cluster(json!({}), machine, 1), vec![object("Cluster", json!({}))]].concat();
        let variables =
            [("TEMPLATE_VMID", "9000"), ("IMAGE_URL", "https://example.com/a.img"), ("BRIDGE", "vmbr0")];
        let mut warnings = messages(&proxmox, "warning", &variables, &manifests).await;
        warnings.retain(|message| message.contains("ignores"));
        assert!(matches!(&warnings[..], [one] if one.starts_with(expected)), "{warnings:?}");
    }
}

#[tokio::test]
async fn a_file_that_a_variable_broke_is_refused_with_that_variable_s_name() {
    let proxmox = Proxmox::start(&World::homelab(Version::V9)).await;
    let run = proxmox.run(&["-f", "-"], &[("ALLOWED_NODES", "[pve1")], b"hosts: [[pve1]\n").await;
    assert!(run.code == Some(2) && run.stderr.contains("ALLOWED_NODES must be a list"), "{}", run.stderr);
}
