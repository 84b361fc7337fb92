//! The doctor's word on a cluster that `capve up` is about to make or change.

use serde_json::Value;

use super::{
    Origin, Report, endpoint, findings,
    manifest::Manifest,
    report::{Check, Status},
    sizes,
};
use crate::proxmox::{Credentials, Inventory, StorageRow};

/// How things will differ from what Proxmox shows now.
pub(crate) struct Foreseen<'a> {
    pub new_storage: Option<NewStorage<'a>>,
    /// The cluster exists, so it holds its endpoint and the room that its machines take.
    pub is_running: bool,
}

/// A storage for seeds and images that every host is about to get.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct NewStorage<'a> {
    pub name: &'a str,
    pub is_shared: bool,
}

/// Only the warnings and failures. Without `credentials`, only those that the objects show by themselves.
pub(crate) async fn examine_plan(
    credentials: Option<&Credentials>,
    objects: &[Value],
    foreseen: &Foreseen<'_>,
) -> Result<Report, String> {
    let Manifest { clusters, findings: mut found, .. } = Manifest::read(objects)?;
    let origin = foreseen.new_storage.map_or(Origin::Manifests, Origin::PlanWithStorage);
    match credentials {
        Some(credentials) => found.extend(findings(Ok(credentials.clone()), &clusters, origin).await),
        None => {
            found.extend(clusters.iter().flat_map(sizes::check_without_proxmox));
            found.extend(clusters.iter().filter_map(endpoint::check_offline));
        }
    }
    let remarks = found.into_iter().filter_map(|mut finding| match (finding.status, finding.check) {
        (Status::Ok, _) => None,
        (Status::Warning, Check::Endpoint) if foreseen.is_running => None,
        (_, Check::Capacity) if foreseen.is_running => {
            finding.status = Status::Warning;
            finding.message += " (beside the machines that the cluster has now)";
            Some(finding)
        }
        _ => Some(finding),
    });
    Ok(Report::new(remarks.collect()))
}

pub(super) fn add_storage(inventory: &mut Inventory, NewStorage { name, is_shared }: NewStorage<'_>) {
    let lacking = inventory.hosts.keys().filter(|host| inventory.storage(host, name).is_none());
    let rows: Vec<_> = lacking
        .map(|host| StorageRow {
            name: name.into(),
            kind: "dir".into(),
            host: host.clone(),
            shared: is_shared,
            available: true,
            content: vec!["iso".into(), "import".into()],
            free: None,
        })
        .collect();
    inventory.storages.extend(rows);
}
