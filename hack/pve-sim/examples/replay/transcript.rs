//! A transcript, as it is in its file.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Deserialize)]
pub struct Transcript {
    /// Of pve-manager.
    pub version: String,
    pub world: Scene,
    pub exchanges: Vec<Step>,
}

/// The cluster at the start. The values that are plain strings are sentences.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Scene {
    pub hosts: Vec<String>,
    pub bridges: Vec<String>,
    pub storages: BTreeMap<String, Storage>,
    pub vms: BTreeMap<u32, Vm>,
    /// Volume ids by host, or under a key that is no host's name if every host has them.
    pub files: BTreeMap<String, Vec<String>>,
    pub passwords: BTreeMap<String, String>,
    pub token: String,
    pub privileges: BTreeMap<String, String>,
    pub not_propagated: Vec<String>,
    pub pools: Vec<String>,
    pub cpu_models: Vec<String>,
    pub guests: BTreeMap<u32, String>,
    pub pci_mappings: BTreeMap<String, String>,
    pub tasks: BTreeMap<String, String>,
    pub vnets: BTreeMap<String, String>,
    pub web: BTreeMap<String, String>,
    pub qdevice: Option<Value>,
    pub ha: Option<Value>,
    pub ha_master: Option<String>,
    pub ha_resources: BTreeMap<String, String>,
    pub security_groups: BTreeMap<String, String>,
    pub backup_jobs: BTreeMap<String, String>,
}

#[derive(Deserialize)]
pub struct Storage {
    #[serde(rename = "type")]
    pub kind: pve_sim::StorageKind,
    pub content: String,
    #[serde(default)]
    pub shared: bool,
    #[serde(default)]
    pub nodes: Value,
}

#[derive(Deserialize)]
pub struct Vm {
    pub host: String,
    pub status: String,
    pub pool: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub config: Map<String, Value>,
}

#[derive(Deserialize)]
pub struct Step {
    #[serde(default)]
    t: f64,
    #[serde(flatten)]
    pub what: What,
}

impl Step {
    pub fn time(&self) -> Duration {
        Duration::from_secs_f64(self.t.clamp(0.0, 86_400.0))
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum What {
    Call(Box<Exchange>),
    Note { note: String },
}

#[derive(Deserialize)]
pub struct Exchange {
    pub host: String,
    pub method: String,
    pub path: String,
    #[serde(default)]
    pub params: Map<String, Value>,
    pub encoding: Option<String>,
    pub file: Option<Upload>,
    /// Another token than the world's.
    #[serde(rename = "as")]
    pub token: Option<String>,
    #[serde(default)]
    pub trimmed: String,
    #[serde(flatten)]
    pub reply: Reply,
}

#[derive(Deserialize)]
pub struct Upload {
    pub name: String,
    pub bytes: usize,
}

#[derive(Clone, Deserialize)]
pub struct Reply {
    /// `None` if no reply came.
    pub status: Option<u16>,
    #[serde(default)]
    pub reason: String,
    /// A string if it is not JSON.
    #[serde(default)]
    pub body: Value,
}

impl Transcript {
    pub fn calls(&self) -> impl Iterator<Item = (&Step, &Exchange)> {
        self.exchanges.iter().filter_map(|step| match &step.what {
            What::Call(exchange) => Some((step, &**exchange)),
            What::Note { .. } => None,
        })
    }

    /// The true checksum and the one that was sent, wherever Proxmox found that they differ.
    pub fn wrong_checksums(&self) -> Vec<(String, String)> {
        let mismatch = crate::varying::regex(r"got '(\w+)' != expect '(\w+)'");
        let bodies = String::from_iter(self.calls().map(|(_, call)| call.reply.body.to_string()));
        mismatch.captures_iter(&bodies).map(|found| (found[1].into(), found[2].into())).collect()
    }

    /// The Unix time at which the scenario began, going by the first task that it started.
    pub fn began(&self) -> Option<u64> {
        self.calls().find_map(|(step, call)| {
            let upid = call.reply.body["data"].as_str()?.strip_prefix("UPID:")?;
            u64::from_str_radix(upid.split(':').nth(3)?, 16).ok()?.checked_sub(step.time().as_secs() + 1)
        })
    }
}

/// A scalar as a form carries it.
pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Bool(flag) => u8::from(*flag).to_string(),
        other => other.to_string(),
    }
}
