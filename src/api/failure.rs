//! An entry of a PveCluster's `status.recentFailures`, and its size.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    State,
    conditions::{MAX_MESSAGE_BYTES, one_line},
    report::{Report, Verdict},
};

/// How many entries the list holds.
pub(crate) const MAX_FAILURES: usize = 10;
const MAX_EARLIER_MACHINES: usize = 20;
const MAX_NAME_BYTES: usize = 253;
// A bootstrap report's log has the same limits, so it is kept whole.
const MAX_LOG_LINES: usize = 40;
const MAX_LOG_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RecentFailure {
    /// The PveMachine that last failed in this way.
    #[schemars(length(max = MAX_NAME_BYTES))]
    pub machine: String,
    /// The Machine that owned it, if that had another name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_NAME_BYTES))]
    pub owner: Option<String>,
    /// The PveMachines and Machines that failed in this way before it, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_EARLIER_MACHINES), inner(length(max = MAX_NAME_BYTES)))]
    pub earlier_machines: Vec<String>,
    /// The template or pool that it was made from.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_NAME_BYTES))]
    pub template: Option<String>,
    /// The host that it ran on.
    #[schemars(length(max = MAX_NAME_BYTES))]
    pub host: String,
    /// When it failed.
    pub time: Time,
    /// How many machines have failed in this way, each within an hour of the last.
    pub count: u32,
    /// The reason of its `Ready` condition.
    #[schemars(length(max = MAX_NAME_BYTES))]
    pub reason: String,
    /// The cause in its bootstrap report.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_NAME_BYTES))]
    pub cause: Option<String>,
    /// What went wrong, in one line.
    #[schemars(length(max = MAX_MESSAGE_BYTES))]
    pub message: String,
    /// What to change.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_MESSAGE_BYTES))]
    pub hint: Option<String>,
    /// The telling lines of the guest's logs, redacted, at most 4 KiB.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_LOG_LINES), inner(length(max = MAX_MESSAGE_BYTES)))]
    pub log: Vec<String>,
}

impl RecentFailure {
    /// A first failure. Guest text comes in only through `state` and `report`, in which it is already redacted.
    pub(crate) fn new(machine: String, state: &State, report: Option<&Report>, time: Timestamp) -> Self {
        // A bootstrap that succeeded explains no later failure.
        let report =
            report.filter(|report| report.verdict != Verdict::Succeeded).cloned().unwrap_or_default();
        Self {
            machine,
            owner: None,
            earlier_machines: Vec::new(),
            template: None,
            host: String::new(),
            time: Time(time),
            count: 1,
            reason: state.reason.to_string(),
            cause: report.cause.map(|cause| cause.to_string()),
            message: state.detail.clone(),
            hint: report.hint,
            log: report.log,
        }
    }

    /// The names of all the machines that the entry stands for, newest first.
    pub(crate) fn machines(&self) -> impl Iterator<Item = &String> {
        [&self.machine].into_iter().chain(&self.owner).chain(&self.earlier_machines)
    }

    /// The entry as printable text within the CRD's limits. An entry that the API server refused would hold up
    /// its machine's replacement, and its parts come from annotations that anyone may edit.
    pub(crate) fn bounded(&self) -> Self {
        let mut room = MAX_LOG_BYTES;
        // The end of a log is nearest to the failure, so that is what stays.
        let lines = self.log.iter().rev().take(MAX_LOG_LINES).map(|line| one_line(line));
        let fits = |line: &String| room.checked_sub(line.len() + 1).inspect(|left| room = *left).is_some();
        let mut log: Vec<_> = lines.take_while(fits).collect();
        log.reverse();
        Self {
            machine: name(&self.machine),
            owner: self.owner.as_deref().map(name),
            earlier_machines: self
                .earlier_machines
                .iter()
                .take(MAX_EARLIER_MACHINES)
                .map(|it| name(it))
                .collect(),
            template: self.template.as_deref().map(name),
            host: name(&self.host),
            time: self.time.clone(),
            count: self.count,
            reason: name(&self.reason),
            cause: self.cause.as_deref().map(name),
            message: one_line(&self.message),
            hint: self.hint.as_deref().map(one_line),
            log,
        }
    }
}

fn name(text: &str) -> String {
    let mut name = one_line(text);
    name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
    name
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::api::Reason;

    fn text_bytes(value: &Value) -> usize {
        match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(text_bytes).sum(),
            Value::Object(fields) => fields.values().map(text_bytes).sum(),
            _ => 0,
        }
    }

    #[test]
    fn an_entry_of_release_0_1_opens_whole() {
        let stored = json!({
            "machine": "w-1", "template": "workers", "host": "pve1", "time": "2026-01-01T00:00:00Z", "count": 2,
            "reason": "BootstrapFailed", "cause": "DiskFull", "message": "no space",
        });
        assert_eq!(json!(from_value::<RecentFailure>(stored.clone()).unwrap().bounded()), stored);
    }

    #[test]
    fn the_largest_entry_has_the_size_that_the_manual_states() {
        let long = "é\x1b".repeat(5000);
        let log: Vec<_> = (0..500).map(|number| format!("{number:0127}")).collect();
        let huge = json!({
            "machine": long, "owner": long, "earlierMachines": vec![&long; 99], "template": long, "host": long,
            "time": "2026-01-01T00:00:00Z", "count": 1, "reason": long, "cause": long, "message": long,
            "hint": long, "log": log,
        });
        let entry = from_value::<RecentFailure>(huge).unwrap().bounded();
        assert!((12 << 10..=13 << 10).contains(&text_bytes(&json!(entry))), "{}", text_bytes(&json!(entry)));
        assert_eq!(entry.log, log[500 - 32..]);
        assert!(!json!(entry).to_string().contains(r"\u001b"));
    }

    #[test]
    fn a_good_bootstrap_is_no_evidence_of_a_later_failure() {
        let evidence = |verdict| {
            let report =
                Report { verdict, hint: Some("mend".into()), log: vec!["line".into()], ..Report::default() };
            let entry =
                RecentFailure::new("m".into(), &Reason::VMNotFound.into(), Some(&report), Timestamp::MIN);
            (entry.hint.is_some(), entry.log.len())
        };
        assert_eq!(
            [Verdict::Failed, Verdict::Pending, Verdict::Succeeded].map(evidence),
            [(true, 1), (true, 1), (false, 0)]
        );
    }
}
