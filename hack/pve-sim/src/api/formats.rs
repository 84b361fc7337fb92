//! The syntax of string parameters.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;

use super::params::{MISSING, UNKNOWN};
use crate::model::{NIC_MODELS, Property, is_drive, parse_size};

type Checked = Result<(), String>;

const NO_MATCH: &str = "value does not match the regex pattern";
const NO_CHOICE: &str = "value does not have a value in the enumeration";
const DRIVE_KEYS: &str = "aio backup cache detect_zeroes discard format import-from media replicate rerror \
    serial shared size snapshot volume werror";
const BOOLEAN_KEYS: &str = "backup base64 enabled firewall fstrim_cloned_disks hidden iothread link_down pcie \
    pre-enrolled-keys replicate ro rombar shared snapshot ssd x-vga";

static MACHINE_TYPE: LazyLock<Regex> = LazyLock::new(|| {
    let (version, revision) = (r"-\d+(\.\d+)+", r"(\+pve\d+)?");
    let pattern =
        format!(r"^(pc|q35|pc(-i440fx|-q35)?{version}{revision}(\.pxe)?|virt({version})?{revision})$");
    Regex::new(&pattern).expect("it is valid")
});

pub(super) fn ensure(holds: bool, detail: &str) -> Checked {
    if holds { Ok(()) } else { Err(format!("invalid format - {detail}\n")) }
}

fn ensure_key(holds: bool, key: &str, text: &str) -> Checked {
    if holds { Ok(()) } else { ensure(false, &format!("format error\n{key}: {text}")) }
}

fn matching(holds: bool) -> Checked {
    if holds { Ok(()) } else { Err(NO_MATCH.into()) }
}

fn among(words: &str, word: &str) -> bool {
    words.split(' ').any(|known| known == word)
}

fn made_of(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// Checks the keys and the booleans. `main` is the key of a value given without one.
fn properties(text: &str, main: Option<&str>, is_known: impl Fn(&str) -> bool) -> Checked {
    let mut seen = BTreeSet::new();
    for part in text.split(',').filter(|part| !part.trim().is_empty()) {
        let Some((key, value)) = part.split_once('=').or(main.map(|main| (main, part))) else {
            return ensure(false, "value without key, but schema does not define a default key");
        };
        ensure(!value.is_empty(), "missing key in comma-separated list property")?;
        ensure(seen.insert(key), &format!("duplicate key in comma-separated list property: {key}"))?;
        ensure_key(Some(key) == main || is_known(key), key, UNKNOWN)?;
        let well_typed =
            !among(BOOLEAN_KEYS, key) || among("0 1 on off yes no true false", &value.to_lowercase());
        ensure_key(well_typed, key, "type check ('boolean') failed")?;
    }
    Ok(())
}

fn one_of(property: &Property, key: &str, choices: &str) -> Checked {
    ensure_key(property.get(key).is_none_or(|value| among(choices, value)), key, NO_CHOICE)
}

fn within(key: &str, value: Option<&str>, minimum: u32, maximum: u32) -> Checked {
    let holds = value.is_none_or(|value| value.parse().is_ok_and(|n: u32| (minimum..=maximum).contains(&n)));
    ensure_key(holds, key, &format!("value must be an integer from {minimum} to {maximum}"))
}

pub(super) fn dns_name(text: &str) -> Checked {
    let is_label = |label: &str| made_of(label, "-") && !label.starts_with('-') && !label.ends_with('-');
    ensure(text.split('.').all(is_label), "value does not look like a valid DNS name")
}

pub(super) fn vmid(text: &str) -> Checked {
    let holds = (3..=9).contains(&text.len()) && text.starts_with(|c| ('1'..='9').contains(&c));
    ensure(holds, "value does not look like a valid VM ID")
}

pub(super) fn pool_id(text: &str) -> Checked {
    let holds = text.split('/').count() <= 3 && text.split('/').all(|level| made_of(level, "._-"));
    ensure(holds, &format!("pool name '{text}' contains invalid characters"))
}

pub(super) fn role_id(text: &str) -> Checked {
    ensure(made_of(text, "._-"), &format!("role name '{text}' contains invalid characters"))
}

pub(super) fn user_id(text: &str) -> Checked {
    let holds = text.rsplit_once('@').is_some_and(|(name, realm)| {
        !name.is_empty() && !name.contains([' ', ':', '/']) && token_name(realm).is_ok()
    });
    ensure(holds, &format!("value '{text}' does not look like a valid user name"))
}

/// The name of an HA group or rule.
pub(super) fn config_id(text: &str) -> Checked {
    let holds = text.len() > 1 && text.starts_with(|c: char| c.is_ascii_alphabetic()) && made_of(text, "_-");
    ensure(holds, &format!("invalid configuration ID '{text}'"))
}

/// The name of a security group, an IP set or an alias.
pub(super) fn firewall_name(text: &str) -> Checked {
    matching(config_id(text).is_ok())
}

/// A realm's name has the same syntax.
pub(super) fn token_name(text: &str) -> Checked {
    matching(text.len() > 1 && text.starts_with(|c: char| c.is_ascii_alphabetic()) && made_of(text, "._-"))
}

pub(super) fn tags(text: &str) -> Checked {
    let is_tag = |tag: &str| made_of(tag, "_+.-") && !tag.starts_with(['+', '.', '-']);
    ensure(text.split([';', ',', ' ']).all(|tag| tag.is_empty() || is_tag(tag)), "invalid characters in tag")
}

pub(super) fn new_size(text: &str) -> Checked {
    matching(parse_size(text.strip_prefix('+').unwrap_or(text)).is_some())
}

pub(super) fn url(text: &str) -> Checked {
    matching(text.starts_with("http://") || text.starts_with("https://"))
}

pub(super) fn drive_name(text: &str) -> Checked {
    if is_drive(text) && super::vm_options::find(text).is_some() { Ok(()) } else { Err(NO_CHOICE.into()) }
}

/// `own_keys` are those that only this kind of drive has.
pub(super) fn drive(text: &str, own_keys: &str) -> Checked {
    let is_limit = |key: &str| ["bps", "iops", "mbps"].iter().any(|limit| key.starts_with(limit));
    properties(text, Some("file"), |key| among(DRIVE_KEYS, key) || among(own_keys, key) || is_limit(key))?;
    let drive = Property::drive(text);
    ensure_key(!drive.head.is_empty(), "file", MISSING)?;
    ensure_key(drive.get("size").is_none_or(|size| parse_size(size).is_some()), "size", "invalid format")?;
    let serial_fits = drive.get("serial").is_none_or(|serial| serial.len() <= 60);
    ensure_key(serial_fits, "serial", "value may only be 60 characters long")?;
    one_of(&drive, "media", "cdrom disk")?;
    one_of(&drive, "discard", "ignore on")?;
    one_of(&drive, "efitype", "2m 4m")?;
    one_of(&drive, "format", "raw qcow qed qcow2 vmdk cloop")
}

pub(super) fn net(text: &str) -> Checked {
    let keys = "bridge firewall link_down macaddr mtu queues rate tag trunks";
    properties(text, Some("model"), |key| among(keys, key) || among(NIC_MODELS, key))?;
    let nic = Property::nic(text);
    ensure_key(among(NIC_MODELS, &nic.head), "model", NO_CHOICE)?;
    let is_unicast = |mac: &str| {
        let bytes: Option<Vec<u8>> = mac.split(':').map(|pair| u8::from_str_radix(pair, 16).ok()).collect();
        mac.len() == 17 && bytes.is_some_and(|bytes| bytes.len() == 6 && bytes[0] & 1 == 0)
    };
    let text = "value does not look like a valid unicast MAC address";
    ensure_key(nic.get("macaddr").is_none_or(is_unicast), "macaddr", text)?;
    ensure_key(nic.get("bridge").is_none_or(|bridge| made_of(bridge, "-_.")), "bridge", NO_MATCH)?;
    within("tag", nic.get("tag"), 1, 4094)?;
    within("mtu", nic.get("mtu"), 1, 65_520)?;
    within("queues", nic.get("queues"), 0, 64)
}

pub(super) fn smbios(text: &str) -> Checked {
    properties(text, None, |key| among("base64 family manufacturer product serial sku uuid version", key))?;
    Property::parse(text).pairs.iter().try_for_each(|(key, value)| {
        let holds = match key.as_str() {
            "uuid" => value.len() == 36 && uuid::Uuid::try_parse(value).is_ok(),
            _ => made_of(value.trim_end_matches('='), "+/") && !value.ends_with("==="),
        };
        ensure_key(holds, key, NO_MATCH)
    })
}

pub(super) fn agent(text: &str) -> Checked {
    let keys = "freeze-fs freeze-fs-on-backup fstrim_cloned_disks guest-fsfreeze type";
    properties(text, Some("enabled"), |key| among(keys, key))
}

pub(super) fn hostpci(text: &str) -> Checked {
    let keys = "device-id driver legacy-igd mapping mdev pcie rombar romfile sub-device-id sub-vendor-id \
        vendor-id x-vga";
    properties(text, Some("host"), |key| among(keys, key))
}

pub(super) fn cpu(text: &str) -> Checked {
    let keys = "flags guest-phys-bits hidden hv-vendor-id phys-bits reported-model";
    properties(text, Some("cputype"), |key| among(keys, key))
}

pub(super) fn memory(text: &str) -> Checked {
    within("current", Some(text.trim_start_matches("current=")), 16, u32::MAX)
}

pub(super) fn boot(text: &str) -> Checked {
    properties(text, Some("legacy"), |key| key == "order")
}

pub(super) fn machine(text: &str) -> Checked {
    properties(text, Some("type"), |key| among("aw-bits enable-s3 enable-s4 viommu", key))?;
    let machine = Property::parse(text);
    let kind = machine.get("type").unwrap_or(&machine.head);
    ensure_key(kind.is_empty() || MACHINE_TYPE.is_match(kind), "type", NO_MATCH)
}
