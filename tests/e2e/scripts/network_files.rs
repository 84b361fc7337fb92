//! The seed's network, as the real netplan and Ignition's validator take it.

use std::path::Path;
use std::process::Command;

use base64::{Engine, prelude::BASE64_STANDARD};
use capve::seed::{Identity, Interface, Network, Route, Rule, Seed, Vrf};
use serde_json::Value;

use super::Sandbox;

/// Debian's netplan.io and ignition have these. `.ci/run` installs both.
const NETPLAN: &str = "/usr/sbin/netplan";
const IGNITION_VALIDATE: &str = "/usr/bin/ignition-validate";

/// What each unit must say, whoever writes it. Each is one section of it.
const SECTIONS: [(&str, &[&str]); 7] = [
    ("eth0.network", &["[Route]", "Destination=0.0.0.0/0", "Gateway=192.0.2.2", "Table=100"]),
    ("eth0.network", &["[RoutingPolicyRule]", "From=192.0.2.0/24", "Table=100", "Priority=1000"]),
    ("eth1.network", &["[Network]", "Address=198.51.100.5/24", "VRF=blue"]),
    ("blue.netdev", &["[NetDev]", "Name=blue", "Kind=vrf"]),
    ("blue.netdev", &["[VRF]", "Table=500"]),
    ("eth1.network", &["[Route]", "Destination=203.0.113.0/24", "Gateway=198.51.100.2", "Table=500"]),
    ("blue.network", &["[RoutingPolicyRule]", "To=203.0.113.0/24", "Table=500"]),
];

fn file_of_seed(bootstrap_data: &str, file: &str) -> String {
    let route = |to: &str, via: &str, table| Route {
        to: to.parse().unwrap(),
        via: via.parse().ok(),
        metric: None,
        table,
    };
    let interface = |n: u8, address: &str| Interface {
        name: format!("eth{n}"),
        mac: format!("bc:24:11:00:00:0{n}"),
        addresses: vec![address.parse().unwrap()],
        ..Interface::default()
    };
    let first = Interface {
        routes: vec![route("0.0.0.0/0", "192.0.2.2", Some(100))],
        rules: vec![Rule { from: "192.0.2.0/24".parse().ok(), to: None, table: 100, priority: Some(1000) }],
        ..interface(0, "192.0.2.5/24")
    };
    let blue = Vrf {
        name: "blue".into(),
        table: 500,
        interfaces: vec!["eth1".into()],
        routes: vec![route("203.0.113.0/24", "198.51.100.2", Some(500))],
        rules: vec![Rule { from: None, to: "203.0.113.0/24".parse().ok(), table: 500, priority: None }],
    };
    let network = Network { interfaces: vec![first, interface(1, "198.51.100.5/24")], vrfs: vec![blue] };
    let seed = Seed { identity: identity(), network, install_agent: false };
    pve_sim::Seed::read(seed.iso(bootstrap_data.as_bytes()).unwrap().into()).unwrap().text(file).unwrap()
}

pub(super) fn identity() -> Identity {
    Identity {
        instance_id: uuid::Uuid::nil(),
        hostname: "m".into(),
        provider_id: "proxmox://m".into(),
        kubernetes_version: None,
        region: None,
        zone: "pve1".into(),
        failure_domain: None,
    }
}

fn assert_sections(unit: impl Fn(&str) -> String) {
    for (name, lines) in SECTIONS {
        let text = unit(name);
        let has_all = |section: &str| lines.iter().all(|line| section.lines().any(|other| other == *line));
        assert!(text.split("\n\n").any(has_all), "no section of {name} has {lines:?}:\n{text}");
    }
}

fn is_installed(program: &str) -> bool {
    let is_there = Path::new(program).exists();
    if !is_there {
        eprintln!("{program} is not installed, so it did not check the seed");
    }
    is_there
}

#[test]
fn netplan_generates_the_vrf_the_rules_and_the_tables() {
    if !is_installed(NETPLAN) {
        return;
    }
    let (sandbox, config) = (Sandbox::new(), file_of_seed("#cloud-config\n", "network-config"));
    // cloud-init hands the config on under this key.
    let indented: String = config.lines().map(|line| format!("  {line}\n")).collect();
    sandbox.write("/etc/netplan/50-cloud-init.yaml", &format!("network:\n{indented}"));
    sandbox.stand_in("udevadm", "");
    sandbox.stand_in("systemctl", "");
    // netplan finds its library through the cache in `/etc`.
    sandbox.output(&format!("chmod 600 /etc/netplan/*; ldconfig; {NETPLAN} generate"));
    assert_sections(|name| sandbox.read(&format!("/run/systemd/network/10-netplan-{name}")));
}

#[test]
fn an_ignition_config_has_the_same_and_is_valid() {
    let text = file_of_seed(r#"{"ignition": {"version": "3.2.0"}}"#, "user-data");
    let config: Value = serde_json::from_str(&text).unwrap();
    assert_sections(|name| {
        let mut files = config["storage"]["files"].as_array().unwrap().iter();
        let file = files.find(|file| file["path"] == format!("/etc/systemd/network/10-{name}")).unwrap();
        let encoded = file["contents"]["source"].as_str().unwrap().strip_prefix("data:;base64,").unwrap();
        String::from_utf8(BASE64_STANDARD.decode(encoded).unwrap()).unwrap()
    });
    if is_installed(IGNITION_VALIDATE) {
        let sandbox = Sandbox::new();
        sandbox.write("/config.ign", &text);
        let output = Command::new(IGNITION_VALIDATE).arg(sandbox.path("/config.ign")).output().unwrap();
        assert!(output.status.success() && output.stdout.is_empty(), "{output:?}");
    }
}
