//! A guest that shows what a real one was recorded to show.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::qga::{Qga, System};
use super::{Boot, ExecResult, Guest, network};
use crate::Error;

/// A real guest, observed through its agent a few times in one boot.
#[derive(Clone, Debug, Deserialize)]
pub struct Recording {
    /// Empty if the guest had no seed.
    #[serde(default, deserialize_with = "or_default")]
    pub user_data: String,
    #[serde(default)]
    meta_data: Option<String>,
    observations: Vec<Observation>,
    #[serde(default, deserialize_with = "or_default")]
    agent_calls: Vec<Value>,
    #[serde(skip)]
    adopts_instance_id: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Observation {
    /// Seconds since power-on.
    t: f64,
    agent: bool,
    files: BTreeMap<String, Option<String>>,
    file_errors: BTreeMap<String, Value>,
    exec: BTreeMap<String, Value>,
    cloud_init_log: Value,
}

fn or_default<'de, D: serde::Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

enum Pace {
    Timed { speed: f64 },
    Pinned(usize),
}

impl Recording {
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let name = path.as_ref().display().to_string();
        let text = std::fs::read_to_string(path).map_err(Error::io(&name))?;
        Self::parse(&text).map_err(|error| Error::Invalid(format!("{name}: {error}")))
    }

    pub fn parse(json: &str) -> Result<Self, Error> {
        serde_json::from_str(json).map_err(|error| Error::Invalid(format!("not a recording: {error}")))
    }

    /// The number of observations.
    pub fn len(&self) -> usize {
        self.observations.len()
    }

    pub fn is_empty(&self) -> bool {
        self.observations.is_empty()
    }

    /// Shows the instance-id of the VM's seed wherever the recorded guest showed its own.
    pub fn adopting_instance_id(self) -> Self {
        Self { adopts_instance_id: true, ..self }
    }

    /// Shows each observation from its time until the next, and the last for good.
    pub fn timed(&self) -> Arc<dyn Guest> {
        self.timed_at_speed(1.0)
    }

    pub fn timed_at_speed(&self, speed: f64) -> Arc<dyn Guest> {
        self.guest(Pace::Timed { speed })
    }

    /// Always shows one observation. Past the last, the agent is silent.
    pub fn pinned(&self, index: usize) -> Arc<dyn Guest> {
        self.guest(Pace::Pinned(index))
    }

    fn guest(&self, pace: Pace) -> Arc<dyn Guest> {
        Arc::new(Replayed { recording: self.clone(), pace, running: Mutex::default(), qga: Qga::default() })
    }
}

struct Replayed {
    recording: Recording,
    pace: Pace,
    running: Mutex<Option<(Arc<Boot>, Instant)>>,
    qga: Qga,
}

impl Guest for Replayed {
    fn power_on(&self, boot: &Boot) {
        *self.running.lock() = Some((Arc::new(boot.clone()), Instant::now()));
    }

    fn power_off(&self) {
        *self.running.lock() = None;
        self.qga.restart();
    }

    fn agent(&self, request: Value) -> BoxFuture<'_, Option<Value>> {
        Box::pin(async move {
            let (boot, since) = self.running.lock().clone()?;
            let all = &self.recording.observations;
            let seen = match self.pace {
                Pace::Pinned(index) => all.get(index)?,
                Pace::Timed { speed } => {
                    all.iter().rfind(|seen| seen.t <= since.elapsed().as_secs_f64() * speed)?
                }
            };
            seen.agent.then(|| self.qga.answer(&Moment { recording: &self.recording, seen, boot }, &request))
        })
    }
}

struct Moment<'a> {
    recording: &'a Recording,
    seen: &'a Observation,
    boot: Arc<Boot>,
}

impl Moment<'_> {
    /// Of cloud-init.log only the warnings and tracebacks were recorded.
    fn abridged_log(&self) -> Option<String> {
        let log = self.seen.cloud_init_log.as_object()?;
        let parts = ["warnings", "tracebacks"].into_iter().filter_map(|part| log.get(part)?.as_array());
        Some(parts.flatten().filter_map(Value::as_str).flat_map(|entry| [entry, "\n"]).collect())
    }

    /// The recorded instance-id and the seed's.
    fn instance_ids(&self) -> Option<(String, String)> {
        let recorded: Value = serde_saphyr::from_str(self.recording.meta_data.as_ref()?).ok()?;
        Some((
            recorded["instance-id"].as_str()?.into(),
            self.boot.seed_yaml("meta-data")["instance-id"].as_str()?.into(),
        ))
    }
}

impl System for Moment<'_> {
    fn is_blocked(&self) -> bool {
        self.seen.file_errors.values().any(|error| error["class"] == "CommandNotFound")
    }

    fn read(&self, path: &str) -> Result<Option<Vec<u8>>, Value> {
        if let Some(error) = self.seen.file_errors.get(path) {
            return Err(error.clone());
        }
        let text = match self.seen.files.get(path) {
            None if path == "/var/log/cloud-init.log" => self.abridged_log(),
            recorded => recorded.cloned().flatten(),
        };
        let ids = self.recording.adopts_instance_id.then(|| self.instance_ids()).flatten();
        Ok(text.map(|text| {
            ids.iter().fold(text, |text, (recorded, ours)| text.replace(recorded, ours)).into_bytes()
        }))
    }

    /// A recording cannot change.
    fn write(&self, _path: &str, _content: Vec<u8>) {}

    fn exec(&self, command: Vec<String>, _input: Vec<u8>) -> Result<Option<ExecResult>, Value> {
        let Some(recorded) = self.seen.exec.get(&command.join(" ")) else { return Ok(None) };
        match recorded.get("agent_error") {
            Some(error) => Err(error.clone()),
            None => Ok(ExecResult::deserialize(recorded).ok()),
        }
    }

    fn query(&self, command: &str) -> Option<Value> {
        let recorded = self.recording.agent_calls.iter().rfind(|call| call["execute"] == command);
        match command {
            // The recorded interfaces have another VM's MAC addresses.
            "guest-network-get-interfaces" => Some(network::report(&network::interfaces(&self.boot))),
            "guest-get-host-name" => {
                Some(json!({"host-name": self.seen.files.get("/etc/hostname")?.as_ref()?.trim()}))
            }
            _ => recorded?["reply"].get("return").cloned(),
        }
    }
}
