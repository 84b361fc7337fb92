//! A guest's interfaces, from its seed's network-config and a make-believe DHCP server.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde_json::{Value, json};

use super::Boot;

#[derive(Clone)]
pub(super) struct Interface {
    pub name: String,
    pub mac: String,
    pub addresses: Vec<(IpAddr, u8)>,
}

/// What network-config asks of one interface.
struct Wish {
    name: String,
    mac: Option<String>,
    addresses: Vec<String>,
    dhcp4: bool,
    dhcp6: bool,
}

pub(super) fn interfaces(boot: &Boot) -> Vec<Interface> {
    let config = boot.seed_yaml("network-config");
    let wishes = wishes(config.get("network").unwrap_or(&config));
    let configure = |(index, mac): (usize, &String)| {
        let default_name = format!("eth{index}");
        let is_meant = |wish: &&Wish| {
            wish.mac.as_ref().map_or(wish.name == default_name, |m| m.eq_ignore_ascii_case(mac))
        };
        let wish = wishes.iter().find(is_meant);
        // Without any wishes, cloud-init puts the first interface on DHCP.
        let dhcp4 = wish.map_or(wishes.is_empty() && index == 0, |wish| wish.dhcp4);
        let fixed = wish.into_iter().flat_map(|wish| &wish.addresses).filter_map(|cidr| parse_cidr(cidr));
        let (lease4, lease6) = leases(boot.incarnation, index);
        let leased =
            [dhcp4.then_some((lease4, 15)), wish.is_some_and(|wish| wish.dhcp6).then_some((lease6, 64))];
        Interface {
            name: wish.map_or(default_name.clone(), |wish| wish.name.clone()),
            mac: mac.clone(),
            addresses: fixed.chain(leased.into_iter().flatten()).collect(),
        }
    };
    boot.macs.iter().enumerate().map(configure).collect()
}

/// From ranges that are reserved for tests: 198.18.0.0/15 and 2001:db8::/32.
fn leases(incarnation: u64, nic: usize) -> (IpAddr, IpAddr) {
    let n = (incarnation + 16_000 * nic as u64) % 128_000;
    let offset = ((n / 250) << 8 | (n % 250 + 2)) as u32;
    let v4 = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + offset);
    (v4.into(), Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(offset)).into())
}

fn wishes(config: &Value) -> Vec<Wish> {
    let text = |value: &Value| value.as_str().map(String::from);
    let items = |value: &Value| value.as_array().cloned().unwrap_or_default();
    if config["version"] == 2 {
        let wish = |(id, nic): (&String, &Value)| Wish {
            name: text(&nic["set-name"]).unwrap_or_else(|| id.clone()),
            mac: text(&nic["match"]["macaddress"]),
            addresses: items(&nic["addresses"]).iter().filter_map(text).collect(),
            dhcp4: nic["dhcp4"] == true,
            dhcp6: nic["dhcp6"] == true,
        };
        return config["ethernets"].as_object().into_iter().flatten().map(wish).collect();
    }
    let wish = |nic: &Value| {
        let subnets = items(&nic["subnets"]);
        let has =
            |kinds: &[&str]| subnets.iter().any(|subnet| kinds.iter().any(|kind| subnet["type"] == *kind));
        Wish {
            name: text(&nic["name"]).unwrap_or_default(),
            mac: text(&nic["mac_address"]),
            addresses: subnets.iter().filter_map(subnet_cidr).collect(),
            dhcp4: has(&["dhcp", "dhcp4"]),
            dhcp6: has(&["dhcp6", "ipv6_dhcpv6-stateful", "ipv6_slaac"]),
        }
    };
    items(&config["config"]).iter().filter(|nic| nic["type"] == "physical").map(wish).collect()
}

fn subnet_cidr(subnet: &Value) -> Option<String> {
    let address = subnet["address"].as_str()?;
    Some(match subnet["netmask"].as_str().and_then(|mask| mask.parse::<Ipv4Addr>().ok()) {
        Some(mask) if !address.contains('/') => format!("{address}/{}", mask.to_bits().count_ones()),
        _ => address.into(),
    })
}

pub(super) fn parse_cidr(text: &str) -> Option<(IpAddr, u8)> {
    let (address, prefix) = text.split_once('/').unwrap_or((text, "32"));
    Some((address.parse().ok()?, prefix.parse().ok()?))
}

/// The answer to `guest-network-get-interfaces`, with loopback and link-local addresses as on Linux.
pub(super) fn report(interfaces: &[Interface]) -> Value {
    let loopback = Interface {
        name: "lo".into(),
        mac: "00:00:00:00:00:00".into(),
        addresses: vec![(Ipv4Addr::LOCALHOST.into(), 8), (Ipv6Addr::LOCALHOST.into(), 128)],
    };
    let row = |interface: &Interface| {
        let mac = u128::from_str_radix(&interface.mac.replace(':', ""), 16).ok().filter(|mac| *mac > 0);
        let link_local = mac.map(|mac| (IpAddr::from(Ipv6Addr::from_bits(0xfe80 << 112 | mac)), 64));
        let addresses = interface.addresses.iter().copied().chain(link_local).map(|(ip, prefix)| {
            json!({"ip-address": ip, "ip-address-type": if ip.is_ipv4() { "ipv4" } else { "ipv6" }, "prefix": prefix})
        });
        let counters = ["rx", "tx"]
            .map(|way| ["bytes", "dropped", "errs", "packets"].map(|what| (format!("{way}-{what}"), 0)));
        json!({
            "name": interface.name,
            "hardware-address": interface.mac,
            "ip-addresses": Vec::from_iter(addresses),
            "statistics": Value::from_iter(counters.into_iter().flatten()),
        })
    };
    std::iter::once(&loopback).chain(interfaces).map(row).collect()
}
