//! The doctor's word on a cluster that `capve up` is about to make or change.

use serde_json::Value;

use super::{
    Report, findings,
    manifest::Manifest,
    report::{Check, Status},
};
use crate::proxmox::{Credentials, Inventory, StorageRow};

/// How things will differ from what Proxmox shows now.
pub(crate) struct Foreseen<'a> {
    /// A storage for seeds and images that every host is about to get.
    pub new_storage: Option<&'a str>,
    /// The cluster exists, so it holds its endpoint and the room that its machines take.
    pub is_running: bool,
}

/// Only the warnings and failures. It is an error if none of `objects` is a cluster or a machine.
pub(crate) async fn examine_plan(
    credentials: &Credentials,
    objects: &[Value],
    foreseen: &Foreseen<'_>,
) -> Result<Report, String> {
    let Manifest { clusters, findings: mut found, .. } = Manifest::read(objects)?;
    found.extend(findings(Ok(credentials.clone()), Some(&clusters), foreseen.new_storage).await);
    found.retain(|finding| match (finding.status, finding.check) {
        (Status::Ok, _) => false,
        (Status::Warning, Check::Endpoint) | (_, Check::Capacity) => !foreseen.is_running,
        _ => true,
    });
    Ok(Report::new(found))
}

pub(super) fn add_storage(inventory: &mut Inventory, name: &str) {
    let lacking = inventory.hosts.keys().filter(|host| inventory.storage(host, name).is_none());
    let rows: Vec<_> = lacking
        .map(|host| StorageRow {
            name: name.into(),
            host: host.clone(),
            shared: false,
            available: true,
            content: vec!["iso".into(), "import".into()],
            free: None,
        })
        .collect();
    inventory.storages.extend(rows);
}
