//! A VM whose machine was deleted while its host was dead. The PveCluster keeps what is needed to destroy it later, in
//! one annotation for each VM, since a move drops status.

use jiff::Timestamp;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::record::{Attempt, Record};
use crate::api::{PveCluster, STRANDED_ANNOTATION_PREFIX};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stranded {
    pub record: Record,
    /// The IPAddressClaims whose addresses the guest has.
    pub claims: Vec<String>,
    pub since: Timestamp,
}

/// The annotation's value. Users have these stored, so a new field needs a default.
#[derive(Serialize, Deserialize)]
struct Stored {
    record: Value,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    claims: Vec<String>,
    since: Timestamp,
}

impl Stranded {
    /// What the record says of the guest is left out. Its Node is gone, so the VM is stopped without a shutdown.
    pub fn new(record: &Record, claims: Vec<String>, since: Timestamp) -> Self {
        let vm =
            record.vm.clone().map(|attempt| Attempt { boot: None, storage_choices: Vec::new(), ..attempt });
        Self { record: Record { vm, failures: None, replace_at: None, ..record.clone() }, claims, since }
    }

    /// The names of the cluster's annotations for stranded VMs.
    pub fn keys_of(cluster: &PveCluster) -> Vec<&String> {
        cluster.annotations().keys().filter(|key| key.starts_with(STRANDED_ANNOTATION_PREFIX)).collect()
    }

    /// The cluster's stranded VMs. An annotation that cannot be used gives its key and what is wrong with it.
    pub fn all_of(cluster: &PveCluster) -> impl Iterator<Item = Result<Self, String>> {
        Self::keys_of(cluster).into_iter().map(|key| {
            let text = &cluster.annotations()[key];
            let stranded = Self::decode(text, &cluster.namespace().unwrap_or_default()).filter(|it| it.key() == *key);
            stranded.ok_or_else(|| format!("the annotation {key} is damaged or another namespace's: remove it, and see `capve orphans`"))
        })
    }

    /// Anyone who may edit a PveCluster can write this, so it opens no VM of another namespace.
    fn decode(text: &str, namespace: &str) -> Option<Self> {
        let Stored { record, claims, since } = serde_json::from_str(text).ok()?;
        let owner = record["owner"].as_str().filter(|owner| owner.split('/').next() == Some(namespace))?;
        Some(Self { record: Record::load(owner, Some(&record.to_string()), None).ok()??, claims, since })
    }

    pub fn key(&self) -> String {
        format!("{STRANDED_ANNOTATION_PREFIX}{}", self.record.uuid)
    }

    pub fn encode(&self) -> String {
        json!(Stored { record: json!(self.record), claims: self.claims.clone(), since: self.since })
            .to_string()
    }

    /// The name that its PveMachine had.
    pub fn machine(&self) -> &str {
        self.record.owner.split_once('/').map_or("", |(_, name)| name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "stranded.pve.infrastructure.cluster.x-k8s.io/6f1c1a52-6f0e-4a0b-9a43-0d5f4f1b7c11";
    /// The first format, which must open whole in every later release.
    const STORED: &str = r#"{"claims": ["m-net0-0"], "since": "2026-01-01T00:20:00Z", "record": {
        "version": 1, "owner": "ns/m", "uuid": "6f1c1a52-6f0e-4a0b-9a43-0d5f4f1b7c11",
        "vm": {"host": "pve2", "vmid": 1001, "placedAt": "2026-01-01T00:01:00Z", "stage": "Started",
            "share": {"group": "ns/c/md-0", "memory": 1, "disk": 1}, "hostDeadSince": "2026-01-01T00:10:00Z"}}}"#;

    fn open(namespace: &str, key: &str, text: &str) -> Result<Stranded, String> {
        let cluster = json!({"metadata": {"namespace": namespace, "annotations": {key: text}}, "spec": {}});
        Stranded::all_of(&serde_json::from_value(cluster).unwrap()).next().unwrap()
    }

    #[test]
    fn the_stored_form_opens_whole() {
        let json = |text: &str| serde_json::from_str::<Value>(text).unwrap();
        assert_eq!(json(&open("ns", KEY, STORED).unwrap().encode()), json(STORED));
    }

    #[test]
    fn one_that_is_damaged_or_of_another_namespace_is_refused() {
        let other_key = KEY.replace("6f1c", "0000");
        for (namespace, key, text) in
            [("other", KEY, STORED), ("ns", &other_key, STORED), ("ns", KEY, &STORED[..99])]
        {
            assert!(open(namespace, key, text).unwrap_err().contains(key));
        }
    }
}
