//! Compares a recorded reply with the simulator's.

use serde_json::{Value, json};

use crate::transcript::{Exchange, Reply};
use crate::varying::{identity, mask, mask_guest_facts, mask_ha_status, regex};

/// Each side is the status, the reason and the body, without what varies or was left out.
pub struct Comparison {
    pub recorded: Value,
    pub simulated: Value,
}

fn rows(reply: &mut Value) -> Option<&mut Vec<Value>> {
    reply.pointer_mut("/body/data")?.as_array_mut()
}

fn remove(reply: &mut Value, pointer: &str, key: &str) {
    reply.pointer_mut(pointer).and_then(Value::as_object_mut).map(|fields| fields.remove(key));
}

impl Comparison {
    /// `is_older` tells the recorded tasks that are from before the scenario.
    pub fn new(exchange: &Exchange, reply: &Reply, is_older: impl Fn(&Value) -> bool) -> Self {
        let [recorded, simulated] = [&exchange.reply, reply]
            .map(|Reply { status, reason, body }| json!({"status": status, "reason": reason, "body": body}));
        let mut comparison = Self { recorded, simulated };
        if exchange.path.ends_with("/tasks") {
            rows(&mut comparison.recorded).into_iter().for_each(|tasks| tasks.retain(|task| !is_older(task)));
            comparison.both(|side| remove(side, "/body", "total"));
        }
        if exchange.path.contains("/agent/") {
            comparison
                .both(|side| side.pointer_mut("/body/data/result").into_iter().for_each(mask_guest_facts));
        }
        if exchange.path.starts_with("/cluster/ha/status/") {
            comparison.both(|side| side.pointer_mut("/body/data").into_iter().for_each(mask_ha_status));
        }
        exchange.trimmed.split(';').for_each(|clause| comparison.trim(clause.trim()));
        comparison.both(mask);
        comparison
    }

    fn both(&mut self, edit: impl Fn(&mut Value)) {
        edit(&mut self.recorded);
        edit(&mut self.simulated);
    }

    /// Leaves out of the simulator's reply what the recorder says that it left out of Proxmox's.
    fn trim(&mut self, clause: &str) {
        if clause.starts_with("only") {
            let found = regex(r#"\b(\d{3,})\b|"([^"]+)""#);
            let names = Vec::from_iter(found.find_iter(clause).map(|name| name.as_str()));
            let listed =
                Vec::from_iter(rows(&mut self.recorded).into_iter().flatten().map(|row| identity(row)));
            let is_named = |row: &Value| {
                row.as_object().into_iter().flatten().any(|(_, value)| names.contains(&&*value.to_string()))
            };
            rows(&mut self.simulated)
                .into_iter()
                .for_each(|rows| rows.retain(|row| is_named(row) || listed.contains(&identity(row))));
        } else if clause.contains("progress") {
            self.both(|side| {
                remove(side, "/body", "total");
                if let Some(lines) = rows(side) {
                    lines
                        .retain(|line| !line["t"].as_str().is_some_and(|text| text.contains("transferred ")));
                    lines.iter_mut().for_each(|line| *line = json!({"n": 0, "t": line["t"]}));
                }
            });
        } else if let Some(keys) = clause.strip_suffix(" left out") {
            keys.split([' ', ',']).for_each(|key| remove(&mut self.simulated, "/body/data", key));
        }
    }

    /// The first place where the two differ, and how.
    pub fn difference(&self) -> Option<String> {
        let at = |part: &str| difference(part.into(), self.recorded.get(part), self.simulated.get(part));
        let (theirs, ours) = (&self.recorded["reason"], &self.simulated["reason"]);
        let status =
            at("status").map(|how| format!("{how} ({} and {})", shown(Some(theirs)), shown(Some(ours))));
        status.or_else(|| at("reason")).or_else(|| at("body"))
    }
}

fn shown(value: Option<&Value>) -> String {
    const LONGEST: usize = 160;
    let text = value.map_or_else(|| "nothing".into(), Value::to_string);
    if text.chars().count() > LONGEST {
        format!("{}...", String::from_iter(text.chars().take(LONGEST)))
    } else {
        text
    }
}

fn difference(place: String, theirs: Option<&Value>, ours: Option<&Value>) -> Option<String> {
    match (theirs, ours) {
        _ if theirs == ours => None,
        (Some(Value::Object(theirs)), Some(Value::Object(ours))) => (theirs.keys().chain(ours.keys()))
            .find_map(|key| difference(format!("{place}.{key}"), theirs.get(key), ours.get(key))),
        (Some(Value::Array(theirs)), Some(Value::Array(ours))) => {
            (0..theirs.len().max(ours.len())).find_map(|index| {
                let name = theirs.get(index).and_then(identity).unwrap_or_else(|| index.to_string());
                difference(format!("{place}[{name}]"), theirs.get(index), ours.get(index))
            })
        }
        _ => Some(format!("{place} is {} on Proxmox, and {} on pve-sim", shown(theirs), shown(ours))),
    }
}
