//! What varies from run to run, or from one installation to another. It is masked in both replies, so
//! that it must still be there, and be of the same type.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use parking_lot::Mutex;
use regex::Regex;
use serde_json::Value;

const FIGURES: &str = "avail cgroup-mode cpu ctime disk diskread diskwrite endtime mem memhost netin netout \
    next-run notafter notbefore pid pstart starttime timestamp total uptime used used_fraction";
/// A transcript's world does not give the size of its hosts and storages.
const CAPACITIES: &str = "maxcpu maxdisk maxmem";
const TEXTS: &str = "CSRFPreventionToken clustername digest fingerprint pem running-machine running-qemu \
    runningcpu runningmachine ssl_fingerprint ticket uid";
/// Objects of counters, by device.
const COUNTERS: &str = "blockstat nics";

static PATTERNS: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| {
    let patterns = [
        (r"(UPID:[^:]+):\w+:\w+:\w+:", "$1:*:"),
        (r"(?i)\b[0-9a-f]{2}(:[0-9a-f]{2}){5}\b", "MAC"),
        (r"(?i)\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", "UUID"),
        (r"\b[0-9a-f]{32,}\b", "HASH"),
        (r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d)?", "TIME"),
        (r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}", "TIME"),
        (r"duration \d\d:\d\d:\d\d", "duration *"),
        (r"(ctime|creation-qemu)=[\d.]+", "$1=*"),
        (r"(\.tmp(_dwnl)?)\.\d+", "$1.*"),
        (r"\([\d.]+ [KMG]?B/s\)", "(SPEED)"),
        (r"(average migration speed): .*", "$1"),
        (r"^ *\d+K [ .]*100% .*", "PROGRESS"),
        (r"(failed to get address info for: [^:]+): .*", "$1"),
    ];
    patterns.into_iter().map(|(pattern, mask)| (regex(pattern), mask)).collect()
});

/// Each pattern is compiled once, which is most of the work in a debug build.
pub fn regex(pattern: &str) -> Regex {
    static COMPILED: Mutex<BTreeMap<String, Regex>> = Mutex::new(BTreeMap::new());
    let compile = || Regex::new(pattern).expect("the replay's own patterns are valid");
    COMPILED.lock().entry(pattern.into()).or_insert_with(compile).clone()
}

fn among(words: &str, word: &str) -> bool {
    words.split(' ').any(|known| known == word)
}

/// Masks the fields of one object, going by their names.
pub fn mask_fields(row: &mut Value) {
    let kind = row["type"].as_str().unwrap_or_default().to_owned();
    let (is_reply, is_token) = (row.get("data").is_some(), row.get("full-tokenid").is_some());
    for (key, value) in row.as_object_mut().into_iter().flatten() {
        let is_figure = among(FIGURES, key) && !is_reply
            || key.starts_with("pressure")
            || among(CAPACITIES, key) && among("node storage", &kind);
        match value {
            Value::Number(_) if is_figure => *value = 0.into(),
            Value::String(_)
                if among(TEXTS, key) || key == "name" && kind == "cluster" || key == "value" && is_token =>
            {
                *value = "*".into()
            }
            Value::Object(devices) if among(COUNTERS, key) => {
                devices.values_mut().for_each(|it| _ = it.take())
            }
            Value::String(words) if key == "content" && !kind.is_empty() => {
                let mut sorted = Vec::from_iter(words.split(','));
                sorted.sort_unstable();
                *words = sorted.join(",");
            }
            // QEMU is in these states for a moment of each migration.
            Value::String(state)
                if key == "status" && among("inmigrate finish-migrate postmigrate", state) =>
            {
                *state = "running".into();
            }
            // The world does not give the descriptions of its networks.
            _ if key == "comments" => *value = Value::Null,
            _ => {}
        }
    }
}

pub fn mask(value: &mut Value) {
    mask_fields(value);
    match value {
        Value::String(text) => {
            for (pattern, mask) in PATTERNS.iter() {
                *text = pattern.replace_all(text, *mask).into_owned();
            }
        }
        Value::Object(fields) => fields.values_mut().for_each(mask),
        Value::Array(items) => {
            items.iter_mut().for_each(mask);
            // Only logs and task lists have an order.
            if items.iter().all(|item| item.get("n").or(item.get("upid")).is_none()) {
                items.sort_by_cached_key(|item| (identity(item), item.to_string()));
            }
        }
        _ => {}
    }
}

/// What names a row in its list.
pub fn identity(row: &Value) -> Option<String> {
    let keys =
        ["id", "volid", "vmid", "storage", "iface", "filename", "sid", "poolid", "name", "pos", "rule"];
    keys.iter().find_map(|key| row.get(key)).map(Value::to_string)
}

/// Leaves only the names and types of what a guest says of itself, which the world does not give.
pub fn mask_guest_facts(value: &mut Value) {
    match value {
        Value::String(text) => text.clear(),
        Value::Number(_) => *value = 0.into(),
        Value::Array(items) => items.iter_mut().for_each(mask_guest_facts),
        Value::Object(fields) => fields.values_mut().for_each(mask_guest_facts),
        _ => {}
    }
}

/// Masks what HA's status owes to chance or to the time before the scenario: which host is the master, which
/// agents still hold their locks, their last results, and whether a start has been confirmed yet.
pub fn mask_ha_status(status: &mut Value) {
    for row in status.as_array_mut().into_iter().flatten() {
        let mut text = row["status"].as_str().unwrap_or_default().to_owned();
        if row["type"] == "master" || row["type"] == "fencing" {
            text = text.replace(row["node"].take().as_str().unwrap_or_default(), "");
        }
        if row["state"] == "starting" {
            row["state"] = "started".into();
        }
        row["status"] = text
            .replace("idle, watchdog standby", "active, watchdog active")
            .replace("starting", "started")
            .into();
    }
    status.pointer_mut("/manager_status/master_node").map(Value::take);
    let agents = status.get_mut("lrm_status").and_then(Value::as_object_mut);
    agents.into_iter().flatten().for_each(|(_, agent)| _ = agent["results"].take());
}
