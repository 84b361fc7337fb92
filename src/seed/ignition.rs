//! Ignition reads neither `meta-data` nor `network-config`, so what they say goes into its config as files.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ipnet::IpNet;
use serde_json::{Map, Value, json};

use super::{Error, Seed};

type Object = Map<String, Value>;

/// Whether bootstrap data is an Ignition config. Not every provider sets the Secret's `format`.
pub fn is_ignition(bootstrap_data: &[u8]) -> bool {
    parse(bootstrap_data).is_some()
}

pub(super) fn parse(data: &[u8]) -> Option<Object> {
    serde_json::from_slice(data).ok().filter(|config: &Object| config.contains_key("ignition"))
}

/// Adds our files. Where the config has the same path, its own wins: Ignition refuses duplicates.
pub(super) fn extend(mut config: Object, seed: &Seed) -> Result<Vec<u8>, Error> {
    let version = config["ignition"]["version"].as_str().and_then(|version| version.split('.').next());
    let (key, value) = match version {
        Some("2") => ("filesystem", json!("root")),
        Some("3") => ("overwrite", json!(true)),
        _ => return Err(Error::Ignition("ignition.version must be 2.x or 3.x")),
    };
    // Ignition drops all of a config that names a replacement, our files included. RKE2's gzipped data does.
    if let Some(sources) = config["ignition"].get_mut("config").and_then(Value::as_object_mut)
        && sources.get("replace").is_some_and(|other| other["source"].is_string())
    {
        let other = sources.remove("replace");
        sources.insert(if key == "overwrite" { "merge" } else { "append" }.into(), json!([other]));
    }
    let storage = member(&mut config, "storage", json!({}))
        .as_object_mut()
        .ok_or(Error::Ignition("storage must be an object"))?;
    let taken: Vec<Value> = ["files", "links"]
        .into_iter()
        .filter_map(|kind| storage.get(kind)?.as_array())
        .flatten()
        .map(|entry| entry["path"].clone())
        .collect();
    let entries = member(storage, "files", json!([]))
        .as_array_mut()
        .ok_or(Error::Ignition("storage.files must be a list"))?;
    for (path, text) in files(seed) {
        if !taken.iter().any(|taken| *taken == path) {
            let source = format!("data:;base64,{}", STANDARD.encode(text));
            entries.push(json!({"path": path, "mode": 0o644, "contents": {"source": source}, key: value}));
        }
    }
    Ok(Value::Object(config).to_string().into_bytes())
}

/// Go writes an empty section as `null`.
fn member<'a>(object: &'a mut Object, key: &str, empty: Value) -> &'a mut Value {
    let value = object.entry(key).or_insert(Value::Null);
    if value.is_null() {
        *value = empty;
    }
    value
}

fn files(seed: &Seed) -> Vec<(String, String)> {
    let mut files = vec![
        ("/etc/hostname".into(), format!("{}\n", seed.identity.hostname)),
        ("/etc/proxmox-env".into(), environment(seed)),
    ];
    let units = seed.network.networkd_units().into_iter();
    files.extend(units.map(|(name, text)| (format!("/etc/systemd/network/{name}"), text)));
    files
}

/// The variables that Flatcar manifests for the IONOS provider load. The addresses keep their prefix length.
fn environment(Seed { identity, network, .. }: &Seed) -> String {
    let first_address = |ipv4: bool| {
        let mut addresses = network.interfaces.iter().flat_map(|interface| &interface.addresses);
        addresses.find(|address| address.addr().is_ipv4() == ipv4).map(IpNet::to_string).unwrap_or_default()
    };
    [
        ("HOSTNAME", identity.hostname.clone()),
        ("INSTANCE_ID", identity.instance_id.to_string()),
        ("PROVIDER_ID", identity.provider_id.clone()),
        ("PRIVATE_IPV4", first_address(true)),
        ("PRIVATE_IPV6", first_address(false)),
    ]
    .map(|(name, value)| format!("COREOS_CUSTOM_{name}={value}\n"))
    .concat()
}
