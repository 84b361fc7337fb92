//! How far the inventory lags varies from run to run. So a sampled field of a row agrees if the
//! simulator's inventory had the recorded value at about the recorded time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use parking_lot::Mutex;
use pve_sim::{Sim, TOKEN_ID, TOKEN_SECRET, Token};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::{session, varying};

/// pvestatd's period, and the caches between it and the API.
const SAMPLES: Duration = Duration::from_secs(15);
/// Two rounds of the HA manager and a migration; also the time that corosync takes to miss a host.
pub const LONGEST: Duration = Duration::from_secs(25);
/// These are read from the cluster's file system, and do not lag.
const LIVE: [&str; 9] = ["id", "type", "vmid", "node", "tags", "pool", "lock", "hastate", "storage"];
/// Which of these a poll meets while a VM migrates or the HA manager works on it is chance.
const PASSING: [&str; 3] = ["node", "lock", "hastate"];

/// The times at which a row began to read so, by the host that was asked and the row's id.
type History = BTreeMap<(String, String), Vec<(Duration, Value)>>;

#[derive(Clone)]
pub struct Inventories {
    sim: Sim,
    hosts: BTreeSet<String>,
    began: Instant,
    history: Arc<Mutex<History>>,
}

impl Inventories {
    pub fn watch(sim: &Sim, hosts: BTreeSet<String>, began: Instant) -> Result<Self> {
        sim.add_token(Token::admin(TOKEN_ID, TOKEN_SECRET))?;
        sim.keep_calls(false);
        let inventories = Self { sim: sim.clone(), hosts, began, history: Arc::default() };
        let watcher = inventories.clone();
        tokio::spawn(async move {
            loop {
                watcher.look().await;
                sleep(Duration::from_secs(1)).await;
            }
        });
        Ok(inventories)
    }

    pub async fn look(&self) {
        for host in &self.hosts {
            let request = http::Request::get("/api2/json/cluster/resources")
                .header("authorization", format!("PVEAPIToken={TOKEN_ID}={TOKEN_SECRET}"));
            let Ok(request) = request.body(Bytes::new()) else { continue };
            let mut body = session::reply_of(self.sim.handle_at(host, request).await).body;
            for row in body.get_mut("data").and_then(Value::as_array_mut).into_iter().flatten() {
                varying::mask_fields(row);
                let mut history = self.history.lock();
                let states = history.entry((host.clone(), row["id"].to_string())).or_default();
                if states.last().is_none_or(|(_, last)| last != row) {
                    states.push((self.began.elapsed(), row.take()));
                }
            }
        }
    }

    /// Gives each lagging field in `simulated` the recorded value, if the simulator had that around `time`.
    pub fn allow_for_lag(&self, host: &str, time: Duration, recorded: &Value, simulated: &mut Value) {
        let mut recorded_rows = Vec::new();
        let mut recorded = recorded.clone();
        for_each_row(&mut recorded, &mut |row| recorded_rows.push(row.clone()));
        let history = self.history.lock();
        for_each_row(simulated, &mut |row| {
            let theirs = recorded_rows.iter().find(|theirs| theirs["id"] == row["id"]);
            if let Some((theirs, states)) = theirs.zip(history.get(&(host.into(), row["id"].to_string()))) {
                settle(row, theirs, states, time);
            }
        });
    }
}

fn for_each_row(value: &mut Value, visit: &mut impl FnMut(&mut Value)) {
    match value {
        Value::Object(row) if row.contains_key("id") && row.contains_key("type") => visit(value),
        Value::Object(fields) => fields.values_mut().for_each(|field| for_each_row(field, visit)),
        Value::Array(items) => items.iter_mut().for_each(|item| for_each_row(item, visit)),
        _ => {}
    }
}

fn settle(ours: &mut Value, theirs: &Value, states: &[(Duration, Value)], time: Duration) {
    let around = |lag: Duration| {
        let first = states.partition_point(|(since, _)| *since + lag <= time).saturating_sub(1);
        states[first..].iter().take_while(move |(since, _)| *since <= time + lag).map(|(_, row)| row)
    };
    let is_moving =
        |row: &Value| row["type"] == "node" || !row["hastate"].is_null() || row["lock"] == "migrate";
    let is_passing = is_moving(theirs) || around(SAMPLES).any(is_moving);
    let keys = [&*ours, theirs]
        .map(|row| Vec::from_iter(row.as_object().into_iter().flatten().map(|(key, _)| key.clone())));
    for key in keys.concat() {
        let lags = !LIVE.contains(&&*key) || is_passing && PASSING.contains(&&*key);
        if lags
            && around(if is_passing { LONGEST } else { SAMPLES }).any(|row| row.get(&key) == theirs.get(&key))
            && let Some(fields) = ours.as_object_mut()
        {
            match theirs.get(&key) {
                Some(value) => fields.insert(key, value.clone()),
                None => fields.remove(&key),
            };
        }
    }
}
