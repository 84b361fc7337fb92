//! The replay of one transcript, on a paused clock that follows the recorded times.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context as _, Result};
use bytes::Bytes;
use hyper::ext::ReasonPhrase;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use pve_sim::{Sim, Token};
use serde_json::{Map, Value};
use sha2::{Digest as _, Sha224, Sha256, Sha384, Sha512};
use tokio::time::{Instant, sleep, sleep_until};

use crate::compare::Comparison;
use crate::credentials::{Credentials, Keyring};
use crate::lag::{self, Inventories};
use crate::transcript::{Exchange, Reply, Step, Transcript, What, text};
use crate::{guests, notes, world};

/// By how much a task or the HA manager may be faster or slower than in the recording.
const SLACK: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(250);
const IN_PATH: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'%').add(b'?').add(b'<').add(b'>').add(b'`');

pub enum Outcome {
    Agrees,
    Differs(String),
    /// The simulator lacks the route.
    Unserved,
    /// The world cannot be built, or a note cannot be carried out.
    Ends(String),
    /// It comes after the end.
    NotReached,
}

pub struct Session<'a> {
    transcript: &'a Transcript,
    pub sim: Sim,
    pub token: Token,
    pub booted: guests::Booted,
    pub keyring: Keyring,
    /// The simulator's UPIDs, digests and pids, by the recorded ones.
    aliases: BTreeMap<String, String>,
    inventories: Inventories,
    began: Instant,
    /// The last change that Proxmox made on a route that the simulator lacks.
    missed_write: Option<String>,
}

/// An exchange that has been made, and is judged once the inventory's later states are known too.
struct Made<'a> {
    index: usize,
    recorded: &'a Exchange,
    time: Duration,
    reply: Reply,
    missed_write: Option<String>,
}

/// The outcome of each step that has one, with its index.
pub async fn replay(transcript: &Transcript) -> Vec<(usize, Outcome)> {
    let mut outcomes = Vec::new();
    let end = match Session::begin(transcript).await {
        Ok(session) => session.run(&mut outcomes).await.err(),
        Err(error) => Some((0, error.context("the world cannot be built"))),
    };
    if let Some((end, error)) = end {
        outcomes.push((end, Outcome::Ends(format!("{error:#}"))));
        for (index, step) in transcript.exchanges.iter().enumerate().skip(end) {
            if let What::Call(call) = &step.what {
                outcomes.push((index, if is_served(call) { Outcome::NotReached } else { Outcome::Unserved }));
            }
        }
    }
    outcomes
}

/// A call to a route that Proxmox lacks too is compared like any other.
fn is_served(call: &Exchange) -> bool {
    call.reply.status == Some(501) || Sim::serves(&call.method, &call.path)
}

impl<'a> Session<'a> {
    async fn begin(transcript: &'a Transcript) -> Result<Self> {
        let (scene, sim) = (&transcript.world, world::build(transcript)?);
        let booted = guests::install(&sim, scene);
        world::populate(&sim, scene)?;
        let mut aliases = BTreeMap::new();
        for upid in scene.tasks.keys() {
            let parts = Vec::from_iter(upid.split(':'));
            let ["UPID", host, _, _, _, kind, id, ..] = parts[..] else {
                anyhow::bail!("'{upid}' is no UPID")
            };
            aliases.insert(upid.clone(), sim.add_task(host, kind.to_owned().leak(), id.parse()?));
        }
        // The world is older than the scenario, so the inventory knows all of it.
        sleep(2 * sim.timings().inventory).await;
        let (token, began) = (world::token(scene), Instant::now());
        let lags =
            |path: &str| ["/cluster/resources", "/nodes"].contains(&path) || path.starts_with("/pools");
        let asked =
            transcript.calls().filter(|(_, call)| lags(&call.path)).map(|(_, call)| call.host.clone());
        let inventories = Inventories::watch(&sim, asked.collect(), began)?;
        Ok(Self {
            transcript,
            sim,
            token,
            booted,
            keyring: Keyring::new(&scene.token),
            aliases,
            inventories,
            began,
            missed_write: None,
        })
    }

    /// An error has the index of the step at which the replay ended.
    async fn run(mut self, outcomes: &mut Vec<(usize, Outcome)>) -> Result<(), (usize, anyhow::Error)> {
        let (mut made, mut result) = (Vec::new(), Ok(()));
        for (index, step) in self.transcript.exchanges.iter().enumerate() {
            self.inventories.look().await;
            let done = match &step.what {
                What::Note { note } => {
                    sleep_until(self.began + step.time()).await;
                    notes::carry_out(&mut self, note)
                        .with_context(|| format!("cannot carry out the note {note:?}"))
                }
                What::Call(call) if !is_served(call) => {
                    self.keyring.take_next();
                    if call.method != "GET" && call.reply.status == Some(200) {
                        self.missed_write = Some(format!("{} {}", call.method, call.path));
                    }
                    outcomes.push((index, Outcome::Unserved));
                    Ok(())
                }
                What::Call(recorded) => self.exchange(step, recorded).await.map(|reply| {
                    made.push(Made {
                        index,
                        recorded,
                        time: step.time(),
                        reply,
                        missed_write: self.missed_write.clone(),
                    });
                }),
            };
            if let Err(error) = done {
                result = Err((index, error));
                break;
            }
        }
        sleep(lag::LONGEST).await;
        outcomes.extend(made.into_iter().map(|made| (made.index, self.judge(made))));
        result
    }

    fn compare(&self, recorded: &Exchange, reply: &Reply) -> Comparison {
        let is_older = |task: &Value| {
            let is_known =
                task["upid"].as_str().is_some_and(|upid| self.transcript.world.tasks.contains_key(upid));
            !is_known && self.transcript.began().is_none_or(|began| task["starttime"].as_u64() < Some(began))
        };
        Comparison::new(recorded, reply, is_older)
    }

    fn judge(&self, Made { recorded, time, reply, missed_write, .. }: Made) -> Outcome {
        let mut comparison = self.compare(recorded, &reply);
        self.inventories.allow_for_lag(&recorded.host, time, &comparison.recorded, &mut comparison.simulated);
        let Some(difference) = comparison.difference() else { return Outcome::Agrees };
        let cause =
            missed_write.map(|call| format!(" (after {call}, which pve-sim lacks)")).unwrap_or_default();
        Outcome::Differs(format!("{} {}: {difference}{cause}", recorded.method, recorded.path))
    }

    /// Makes the call at its recorded time. A status is polled around that time, while it can still change.
    async fn exchange(&mut self, step: &Step, recorded: &Exchange) -> Result<Reply> {
        let is_poll = recorded.method == "GET"
            && ["/status", "/status/current"].iter().any(|end| recorded.path.ends_with(end))
            && recorded.path.starts_with("/nodes/");
        let due = self.began + step.time();
        sleep_until(if is_poll { self.began + step.time().saturating_sub(SLACK) } else { due }).await;
        let credentials = self.keyring.take_next();
        let reply = loop {
            let is_changing = self.sim.running_tasks() > 0 || self.sim.vms().iter().any(|vm| vm.ha);
            let is_last =
                !is_poll || Instant::now() >= due + if is_changing { SLACK } else { Duration::ZERO };
            let reply = self.call(recorded, credentials).await?;
            if is_last || self.compare(recorded, &reply).difference().is_none() {
                break reply;
            }
            sleep(POLL).await;
        };
        self.learn_aliases(&recorded.reply.body["data"], &reply.body["data"]);
        self.keyring.learn(&reply.body["data"]);
        Ok(reply)
    }

    fn learn_aliases(&mut self, recorded: &Value, simulated: &Value) {
        match (recorded, simulated) {
            (Value::String(theirs), Value::String(ours)) if theirs.starts_with("UPID:") => {
                self.aliases.entry(theirs.clone()).or_insert_with(|| ours.clone());
            }
            (Value::Array(theirs), Value::Array(ours)) => {
                for (theirs, ours) in theirs.iter().zip(ours) {
                    self.learn_aliases(&theirs["upid"], &ours["upid"]);
                    let digests = theirs.get("digest").zip(ours.get("digest"));
                    self.aliases.extend(digests.map(|(theirs, ours)| (text(theirs), text(ours))));
                }
            }
            (Value::Object(theirs), Value::Object(ours)) => {
                let pairs =
                    ["digest", "pid"].into_iter().filter_map(|key| theirs.get(key).zip(ours.get(key)));
                self.aliases.extend(pairs.map(|(theirs, ours)| (text(theirs), text(ours))));
            }
            _ => {}
        }
    }

    async fn call(&self, recorded: &Exchange, credentials: Credentials) -> Result<Reply> {
        let alias = |theirs: &str| self.aliases.get(theirs).cloned().unwrap_or_else(|| theirs.into());
        let segments = recorded
            .path
            .split('/')
            .map(|part| if part.starts_with("UPID:") { alias(part) } else { part.into() });
        let mut uri =
            format!("/api2/json{}", utf8_percent_encode(&Vec::from_iter(segments).join("/"), IN_PATH));
        let mut params = recorded.params.clone();
        for (_, value) in params.iter_mut().filter(|(name, _)| matches!(name.as_str(), "digest" | "pid")) {
            *value = alias(&text(value)).into();
        }
        let (content_type, body) = match recorded.encoding.as_deref() {
            Some("json") => ("application/json", Value::from(params).to_string().into()),
            Some("multipart") => ("multipart/form-data; boundary=edge", self.multipart(recorded)),
            _ if matches!(&*recorded.method, "GET" | "DELETE") => {
                uri = format!("{uri}?{}", form(&params));
                ("", Bytes::new())
            }
            _ => ("application/x-www-form-urlencoded", form(&params).into()),
        };
        let mut request =
            http::Request::builder().method(&*recorded.method).uri(uri).header("content-type", content_type);
        for (name, value) in self.keyring.headers(credentials, recorded.token.as_deref()) {
            request = request.header(name, value);
        }
        Ok(reply_of(self.sim.handle_at(&recorded.host, request.body(body)?).await))
    }

    /// The file's content was not recorded. It is made of zeros, and a checksum that was right is made right.
    fn multipart(&self, recorded: &Exchange) -> Bytes {
        let (name, file) =
            recorded.file.as_ref().map_or(("", Vec::new()), |file| (&file.name, vec![0; file.bytes]));
        let mut fields = recorded.params.clone();
        let algorithm = fields.get("checksum-algorithm").map(text).unwrap_or_default();
        let wrong = self.transcript.wrong_checksums();
        if let Some(checksum) =
            fields.get_mut("checksum").filter(|sent| wrong.iter().all(|(_, wrong)| *sent != wrong))
        {
            *checksum = match &*algorithm {
                "sha224" => hex::encode(Sha224::digest(&file)),
                "sha384" => hex::encode(Sha384::digest(&file)),
                "sha512" => hex::encode(Sha512::digest(&file)),
                _ => hex::encode(Sha256::digest(&file)),
            }
            .into();
        }
        let part = |name: &str| format!("--edge\r\nContent-Disposition: form-data; name=\"{name}\"");
        let plain = ["content", "checksum-algorithm", "checksum"]
            .into_iter()
            .filter_map(|name| Some(format!("{}\r\n\r\n{}\r\n", part(name), text(fields.get(name)?))));
        let head = format!("{}{}; filename=\"{name}\"\r\n\r\n", String::from_iter(plain), part("filename"));
        [head.as_bytes(), &file, b"\r\n--edge--\r\n"].concat().into()
    }
}

fn form(params: &Map<String, Value>) -> String {
    let mut form = form_urlencoded::Serializer::new(String::new());
    for (name, value) in params {
        for item in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            form.append_pair(name, &text(item));
        }
    }
    form.finish()
}

pub fn reply_of(response: http::Response<Bytes>) -> Reply {
    let (head, body) = response.into_parts();
    let phrase =
        head.extensions.get::<ReasonPhrase>().map(|phrase| String::from_utf8_lossy(phrase.as_bytes()));
    Reply {
        status: Some(head.status.as_u16()),
        reason: phrase.as_deref().or(head.status.canonical_reason()).unwrap_or_default().into(),
        body: serde_json::from_slice(&body).unwrap_or_else(|_| String::from_utf8_lossy(&body).into()),
    }
}
