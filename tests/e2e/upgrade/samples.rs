//! Writes down what a controller has stored, as the samples in `tests/stored`.

use std::{fs, path::Path};

use anyhow::Result;
use capve_lab::Lab;
use serde_json::json;

use super::{RECORD, record};

/// Writes one line of JSON for each machine and each pool.
pub async fn write(lab: &Lab, file: &Path) -> Result<()> {
    let mut samples = Vec::new();
    for machine in lab.list("PveMachine").await? {
        let record = record(&machine);
        let uuid = record["uuid"].as_str().unwrap_or_default();
        let vm = record["vm"]["vmid"].as_u64().and_then(|vmid| lab.pve.vm(vmid.try_into().ok()?));
        let volumes = lab.pve.volumes().into_iter().map(|volume| volume.volid);
        samples.push(json!({
            "kind": machine.kind(),
            "name": format!("{}/{}", lab.namespace(), machine.name()),
            "record": machine.text(RECORD),
            "providerID": machine["spec"]["providerID"],
            "description": vm.as_ref().and_then(|vm| vm.get("description")).filter(|text| text.contains(uuid)),
            "seeds": volumes.filter(|volume| volume.contains(uuid)).collect::<Vec<_>>(),
        }));
    }
    for pool in lab.list("PveMachinePool").await? {
        samples.push(json!({ "kind": pool.kind(), "record": pool.text(RECORD) }));
    }
    Ok(fs::write(file, samples.iter().map(|sample| format!("{sample}\n")).collect::<String>())?)
}
