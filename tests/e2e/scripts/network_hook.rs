//! The seed's boot hook, with real links and routes.

use capve::seed::{Interface, Network, Route, Seed};
use serde_json::Value;

use super::{Sandbox, network_files::identity};

const MAC: &str = "bc:24:11:00:00:01";

/// A guest whose `/run/hook` is the one for an `eth0` with a gateway off its subnet.
fn sandbox() -> Sandbox {
    let fixed = Interface {
        name: "eth0".into(),
        mac: MAC.to_uppercase(),
        addresses: vec!["192.0.2.5/32".parse().unwrap()],
        routes: vec![Route {
            to: "0.0.0.0/0".parse().unwrap(),
            via: "203.0.113.1".parse().ok(),
            metric: Some(7),
            table: None,
        }],
        ..Interface::default()
    };
    let leased = Interface {
        name: "eth1".into(),
        mac: "bc:24:11:00:00:02".into(),
        dhcp4: true,
        ..Interface::default()
    };
    let seed = Seed {
        identity: identity(),
        network: Network { interfaces: vec![fixed, leased], vrfs: Vec::new() },
        install_agent: false,
    };
    let iso = pve_sim::Seed::read(seed.iso(b"#cloud-config\n").unwrap().into()).unwrap();
    let parts: Value = serde_saphyr::from_str(&iso.text("vendor-data").unwrap()).unwrap();

    let sandbox = Sandbox::new();
    sandbox.write("/run/hook", parts[0]["content"].as_str().unwrap());
    sandbox.stand_in("networkctl", "");
    sandbox.stand_in("systemd-networkd-wait-online", "");
    sandbox
}

/// Runs the hook where the NIC is up as `name` with `address`, and returns the addresses and routes afterwards.
fn boot(sandbox: &Sandbox, name: &str, address: &str) -> String {
    sandbox.output(&format!(
        "set -e
        ip link add {name} address {MAC} type veth peer name peer
        ip link set peer up && ip link set {name} up && ip address add {address} dev {name}
        /run/hook
        ip -brief link show up | cut -d' ' -f1; ip -4 -brief address; ip route"
    ))
}

#[test]
fn a_nic_that_the_initrd_brought_up_gets_its_name() {
    for (file, key) in [
        ("/run/systemd/network/10-netplan-eth0.network", "PermanentMACAddress"),
        ("/etc/systemd/network/10-cloud-init-eth0.network", "MACAddress"),
    ] {
        let sandbox = sandbox();
        sandbox.write(file, &format!("[Match]\n{key}={MAC}\nName=eth0\n"));
        let network = boot(&sandbox, "ens18", "198.51.100.9/24");
        assert!(network.contains("eth0@peer\n") && !network.contains("198.51.100"), "{network}");
        assert!(sandbox.read("/run/calls").contains("wait-online --interface=eth0"));
    }
}

#[test]
fn a_guest_that_needs_no_help_is_left_alone() {
    let renamed = sandbox();
    renamed.write("/run/systemd/network/10-netplan-eth0.network", &format!("PermanentMACAddress={MAC}\n"));
    // The second has no file of cloud-init's, as when its image configures the network itself.
    for (sandbox, name) in [(renamed, "eth0"), (sandbox(), "ens18")] {
        let network = boot(&sandbox, name, "192.0.2.5/32");
        assert!(network.contains(&format!("{name}@peer\n")) && network.contains("192.0.2.5/32"), "{network}");
        assert!(!network.contains("default"), "{network}");
        assert_eq!(sandbox.read("/run/calls"), "");
    }
}

#[test]
fn without_netplan_networkd_is_told_once_to_use_the_mac_address() {
    let sandbox = sandbox();
    sandbox.write("/etc/systemd/network/10-cloud-init-eth1.network", "[Network]\nDHCP=ipv4\n");
    sandbox.output("/run/hook && /run/hook");
    let drop_in = sandbox.read("/etc/systemd/network/10-cloud-init-eth1.network.d/capve.conf");
    assert_eq!(drop_in, "[DHCPv4]\nClientIdentifier=mac\n");
    assert_eq!(sandbox.read("/run/calls").matches("networkctl reload").count(), 1);
}

#[test]
fn ifupdown_reaches_a_gateway_off_the_subnet() {
    let sandbox = sandbox();
    sandbox.write("/etc/network/interfaces.d/50-cloud-init", "auto eth0\niface eth0 inet static\n");
    let network = boot(&sandbox, "eth0", "192.0.2.5/32");
    assert!(network.contains("default via 203.0.113.1 dev eth0 metric 7"), "{network}");
}
