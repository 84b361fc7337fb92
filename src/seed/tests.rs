use std::collections::BTreeMap;
use std::io::Read;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hadris_fs::sync::Volume;
use hadris_fs::{MountOptions, OpenOptions};
use hadris_iso::sync::IsoFs;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

const DATA: &[u8] = b"## template: jinja\r\n#cloud-config\r\nruncmd: [join --token abcdef.0123456789abcdef]";

fn route(to: &str, via: Option<&str>, metric: Option<u32>) -> Route {
    Route { to: to.parse().unwrap(), via: via.map(|via| via.parse().unwrap()), metric, table: None }
}

fn seed() -> Seed {
    let instance_id = uuid::Uuid::from_u128(7);
    let identity = Identity {
        instance_id,
        hostname: "worker-1".into(),
        provider_id: format!("proxmox://{instance_id}"),
        kubernetes_version: Some("v1.34.3".into()),
        region: None,
        zone: "pve2".into(),
        failure_domain: Some("no".into()),
    };
    let fixed = Interface {
        name: "eth0".into(),
        mac: "BC:24:11:00:00:01".into(),
        mtu: Some(9000),
        addresses: vec!["192.0.2.5/24".parse().unwrap(), "2001:db8::5/64".parse().unwrap()],
        routes: vec![
            route("0.0.0.0/0", Some("203.0.113.1"), Some(100)),
            route("::/0", Some("fe80::1"), None),
            route("198.51.100.7/24", None, None),
        ],
        nameservers: vec!["192.0.2.1".parse().unwrap()],
        ..Interface::default()
    };
    let leased = Interface {
        name: "on".into(),
        mac: "12:34:56:01:02:03".into(),
        dhcp4: true,
        dhcp6: true,
        ..Interface::default()
    };
    Seed {
        identity,
        network: Network { interfaces: vec![fixed, leased], vrfs: Vec::new() },
        install_agent: true,
    }
}

fn read(iso: &[u8], name: &str) -> Vec<u8> {
    let volume = Volume::new(IsoFs::mount(iso.to_vec(), MountOptions::new()).unwrap());
    let mut content = Vec::new();
    let mut file = volume.open(format!("/{name}").as_str(), OpenOptions::new().read()).unwrap();
    file.read_to_end(&mut content).unwrap();
    content
}

fn text(iso: &[u8], name: &str) -> String {
    String::from_utf8(read(iso, name)).unwrap()
}

fn yaml(iso: &[u8], name: &str) -> Value {
    serde_saphyr::from_str(&text(iso, name)).unwrap()
}

fn ignition_config(data: &Value) -> Value {
    serde_json::from_slice(&read(&seed().iso(data.to_string().as_bytes()).unwrap(), "user-data")).unwrap()
}

#[test]
fn the_label_is_cidata_and_the_bytes_are_reproducible() {
    let iso = seed().iso(DATA).unwrap();
    assert_eq!(iso[16 * 2048 + 40..][..32].trim_ascii_end(), b"cidata");
    assert!(iso == seed().iso(DATA).unwrap());
}

#[test]
fn data_goes_in_byte_for_byte() {
    let talos_json = br#"{"version": "v1alpha1", "machine": {}}"#;
    for data in [DATA, b"", b"\x1f\x8b\x08\x00\xff", talos_json, &vec![b'#'; MAX_BOOTSTRAP_DATA]] {
        assert!(read(&seed().iso(data).unwrap(), "user-data") == data);
    }
}

#[test]
fn data_past_the_limit_is_refused() {
    let error = seed().iso(&vec![b'#'; MAX_BOOTSTRAP_DATA + 1]).unwrap_err();
    assert!(matches!(error, Error::TooLarge(_)) && error.blames_bootstrap_data());
}

#[test]
fn meta_data_has_every_key_even_when_unknown() {
    insta::assert_snapshot!(text(&seed().iso(DATA).unwrap(), "meta-data"), @r#"
    instance-id: "00000000-0000-0000-0000-000000000007"
    local-hostname: "worker-1"
    hostname: "worker-1"
    provider-id: "proxmox://00000000-0000-0000-0000-000000000007"
    kubernetes-version: "v1.34.3"
    region: ""
    zone: "pve2"
    failure-domain: "no"
    proxmox_node: "pve2"
    "#);
}

#[test]
fn network_config_is_in_the_dialect_that_talos_reads_too() {
    insta::assert_snapshot!(text(&seed().iso(DATA).unwrap(), "network-config"), @r#"
    version: 2
    ethernets:
      "eth0":
        match: {macaddress: "bc:24:11:00:00:01"}
        set-name: "eth0"
        dhcp4: false
        dhcp6: false
        mtu: 9000
        addresses: ["192.0.2.5/24", "2001:db8::5/64"]
        nameservers: {addresses: ["192.0.2.1"]}
        routes:
          - to: "203.0.113.1/32"
            via: "0.0.0.0"
          - to: "0.0.0.0/0"
            via: "203.0.113.1"
            metric: 100
            on-link: true
          - to: "::/0"
            via: "fe80::1"
          - to: "198.51.100.0/24"
            via: "0.0.0.0"
      "on":
        match: {macaddress: "12:34:56:01:02:03"}
        set-name: "on"
        dhcp4: true
        dhcp6: true
        dhcp-identifier: mac
    "#);
}

#[test]
fn the_agent_is_installed_only_on_request() {
    let installs = |iso: Vec<u8>| text(&iso, "vendor-data").contains("qemu-guest-agent");
    assert!(installs(seed().iso(DATA).unwrap()));
    assert!(!installs(Seed { install_agent: false, ..seed() }.iso(DATA).unwrap()));
    assert!(!installs(seed().iso_without_secrets(false).unwrap()));
}

#[test]
fn the_boot_hook_covers_each_interface_and_changes_no_lease_after_the_first_boot() {
    let calls = |iso: Vec<u8>| {
        let hook = yaml(&iso, "vendor-data")[0].clone();
        assert_eq!(hook["type"], "text/cloud-boothook");
        hook["content"].as_str().unwrap().rsplit("}\n\n").next().unwrap().to_owned()
    };
    let first = calls(seed().iso(DATA).unwrap());
    insta::assert_snapshot!(first, @r"
    rename eth0 bc:24:11:00:00:01
    add_route eth0 203.0.113.1/32
    add_route eth0 0.0.0.0/0 via 203.0.113.1 metric 100
    add_route eth0 ::/0 via fe80::1
    add_route eth0 198.51.100.0/24
    rename on 12:34:56:01:02:03
    identify_by_mac on
    exit 0
    ");
    assert_eq!(calls(seed().iso_without_secrets(false).unwrap()), first.replace("identify_by_mac on\n", ""));
}

#[test]
fn the_seed_without_secrets_is_the_same_instance_on_the_same_network() {
    for data in [DATA, br#"{"ignition": {"version": "2.3.0"}}"#] {
        let first = seed().iso(data).unwrap();
        let later = seed().iso_without_secrets(is_ignition(data)).unwrap();
        for name in ["meta-data", "network-config"] {
            assert_eq!(text(&first, name), text(&later, name));
        }
        assert_eq!(is_ignition(&read(&later, "user-data")), is_ignition(data));
    }
}

#[test]
fn ignition_gets_hostname_network_and_environment_as_files() {
    let units = json!({"units": [{"name": "kubeadm.service", "enabled": true}]});
    let config =
        ignition_config(&json!({"ignition": {"version": "2.3.0"}, "storage": null, "systemd": units}));
    assert_eq!(config["systemd"], units);
    let mut files = String::new();
    for file in config["storage"]["files"].as_array().unwrap() {
        assert_eq!((&file["filesystem"], &file["mode"]), (&json!("root"), &json!(420)));
        let encoded = file["contents"]["source"].as_str().unwrap().strip_prefix("data:;base64,").unwrap();
        files +=
            &format!("# {}\n{}", file["path"], String::from_utf8(STANDARD.decode(encoded).unwrap()).unwrap());
    }
    insta::assert_snapshot!(files, @r#"
    # "/etc/hostname"
    worker-1
    # "/etc/proxmox-env"
    COREOS_CUSTOM_HOSTNAME=worker-1
    COREOS_CUSTOM_INSTANCE_ID=00000000-0000-0000-0000-000000000007
    COREOS_CUSTOM_PROVIDER_ID=proxmox://00000000-0000-0000-0000-000000000007
    COREOS_CUSTOM_PRIVATE_IPV4=192.0.2.5/24
    COREOS_CUSTOM_PRIVATE_IPV6=2001:db8::5/64
    # "/etc/systemd/network/10-eth0.network"
    [Match]
    MACAddress=bc:24:11:00:00:01
    Type=ether

    [Link]
    MTUBytes=9000

    [Network]
    DHCP=no
    Address=192.0.2.5/24
    Address=2001:db8::5/64
    DNS=192.0.2.1

    [Route]
    Destination=0.0.0.0/0
    Gateway=203.0.113.1
    Metric=100
    GatewayOnLink=yes

    [Route]
    Destination=::/0
    Gateway=fe80::1

    [Route]
    Destination=198.51.100.0/24
    # "/etc/systemd/network/10-on.network"
    [Match]
    MACAddress=12:34:56:01:02:03
    Type=ether

    [Network]
    DHCP=yes

    [DHCPv4]
    ClientIdentifier=mac

    [DHCPv6]
    DUIDType=link-layer
    "#);
}

#[test]
fn an_ignition_config_keeps_its_own_files() {
    let own = json!({"path": "/etc/hostname", "contents": {"source": "data:,mine"}});
    let storage = json!({"files": [own], "links": [{"path": "/etc/proxmox-env", "target": "/dev/null"}]});
    let config = ignition_config(&json!({"ignition": {"version": "3.4.0"}, "storage": storage}));
    let [first, ours @ ..] = &config["storage"]["files"].as_array().unwrap()[..] else { panic!("{config}") };
    assert_eq!((first, ours.len()), (&own, 2));
    assert!(ours.iter().all(|file| file["overwrite"] == true && file.get("filesystem").is_none()));
}

#[test]
fn afterburn_finds_the_files_it_insists_on() {
    let iso = seed().iso(b"\n {\"ignition\": {\"version\": \"3.0.0\"}}\r\n").unwrap();
    assert_eq!(yaml(&iso, "network-config"), json!({"version": 1, "config": []}));
    assert_eq!(yaml(&iso, "vendor-data"), json!({}));
    assert_eq!(yaml(&seed().iso_without_secrets(true).unwrap(), "vendor-data"), json!({}));
    assert!(yaml(&iso, "meta-data")["instance-id"].is_string());
}

#[test]
fn a_misshapen_ignition_config_is_the_fault_of_the_data() {
    for (config, field) in [
        (json!({"ignition": 3}), "ignition.version"),
        (json!({"ignition": {"version": "4.0.0"}}), "ignition.version"),
        (json!({"ignition": {"version": "3.0.0"}, "storage": []}), "storage must"),
        (json!({"ignition": {"version": "3.0.0"}, "storage": {"files": 1}}), "storage.files"),
    ] {
        let error = seed().iso(config.to_string().as_bytes()).unwrap_err();
        assert!(error.blames_bootstrap_data() && error.to_string().contains(field), "{error}");
    }
}

#[test]
fn what_would_break_a_guest_is_refused_by_name() {
    let refused = |field: &str, spoil: fn(&mut Seed)| {
        let mut seed = seed();
        spoil(&mut seed);
        let error = seed.iso(DATA).unwrap_err();
        assert!(!error.blames_bootstrap_data() && error.to_string().starts_with(field), "{error}");
    };
    refused("hostname", |seed| seed.identity.hostname = "a\nb".into());
    refused("providerID", |seed| seed.identity.provider_id = "a b".into());
    refused("interfaces[].name", |seed| seed.network.interfaces[0].name = "eth/0".into());
    refused("interfaces[].name", |seed| seed.network.interfaces[1].name = "eth0".into());
    refused("MAC", |seed| seed.network.interfaces[0].mac = "bc:24:11".into());
    refused("MAC", |seed| seed.network.interfaces[1].mac = "bc:24:11:00:00:01".into());
    refused("interfaces[].routes", |seed| seed.network.interfaces[0].routes[0].via = "::1".parse().ok());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_text_stays_text(region in "(?s).{0,30}") {
        let identity = Identity { region: Some(region.clone()), ..seed().identity };
        let read: BTreeMap<String, String> = serde_saphyr::from_str(&identity.meta_data()).unwrap();
        prop_assert_eq!(read.len(), META_DATA_KEYS.len());
        prop_assert_eq!(&read["region"], &region);
    }
}
