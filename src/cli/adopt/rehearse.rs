//! The checks before the first step that only Kubernetes and Proxmox can answer.

use serde_json::Value;

use super::{
    act,
    read::{Proxmox, Reader},
};
use crate::{
    adopt::{Objects, Plan, Refusals, Vms, dropped_vlan},
    api::Reason,
    cli::ask::Stop,
    datacenter::Vm,
    doctor::{self, Variables},
    proxmox::{Inventory, VmRow, Vmid},
};

/// The API server tries each write without storing it, which shows a missing right, a webhook or an old CRD.
pub(super) async fn writes(reader: &Reader, plan: &Plan) -> Refusals {
    let mut refusals = Vec::new();
    for step in &plan.steps {
        let refusal = act::write(&reader.store, &step.action, true).await.err();
        refusals.extend(refusal.map(|error| format!("\"{}\" would fail, since {error}", step.text)));
    }
    refusals
}

/// Whether capve could make machines from the new templates. What CAPMOX could not do either is only a remark.
pub(super) async fn new_machines(
    proxmox: &Proxmox,
    inventory: &Inventory,
    plan: &mut Plan,
) -> Result<Refusals, Stop> {
    let mut manifests = plan.manifests.clone();
    // The endpoint is in use and the pools are partly taken, as they should be.
    manifests.retain(|manifest| manifest["kind"] != "InClusterIPPool");
    for spec in manifests.iter_mut().filter_map(|manifest| manifest["spec"].as_object_mut()) {
        spec.remove("controlPlaneEndpoint");
    }
    let mut refusals: Vec<_> =
        manifests.iter().filter_map(|manifest| plain_vm_as_source(manifest, inventory)).collect();
    let report =
        doctor::examine_objects(Ok(proxmox.credentials.clone()), &manifests, &Variables::default()).await?;
    for finding in report.findings.into_iter().filter(|finding| finding.is_failure()) {
        let mend = finding.mend.map(|command| format!("; run: {command}")).unwrap_or_default();
        match finding.reason {
            Some(Reason::PermissionDenied | Reason::CredentialsInvalid) => {
                refusals.push(format!("{}{mend}", finding.message))
            }
            _ => plan.remarks.push(format!("A new machine could not be made now: {}{mend}", finding.message)),
        }
    }
    Ok(refusals)
}

/// The machine templates whose VMs would come up on another VLAN than those that CAPMOX has made.
pub(super) async fn vlans(
    proxmox: &Proxmox,
    inventory: &Inventory,
    (objects, vms): (&Objects, &Vms),
    plan: &Plan,
) -> Result<Refusals, Stop> {
    let mut refusals = Vec::new();
    for manifest in plan.manifests.iter().filter(|manifest| manifest["kind"] == "PveMachineTemplate") {
        let (name, spec) = (
            manifest["metadata"]["name"].as_str().unwrap_or_default(),
            &manifest["spec"]["template"]["spec"],
        );
        let Some(sample) = objects.sample_of(name, vms) else { continue };
        for row in inventory
            .vms
            .values()
            .filter(|row| row.is_template && is_selected(&spec["source"]["template"], row))
        {
            let source = Vm::read(&proxmox.client, &row.at).await?;
            let problem = source.and_then(|source| dropped_vlan(spec, &source, &sample.vm.config));
            refusals.extend(problem.map(|problem| format!("ProxmoxMachineTemplate {name}: {problem}")));
        }
    }
    Ok(refusals)
}

fn is_selected(selector: &Value, row: &VmRow) -> bool {
    let has = |tag: &Value| {
        row.tags.iter().any(|own| tag.as_str().is_some_and(|tag| own.eq_ignore_ascii_case(tag)))
    };
    selector["vmid"] == row.at.vmid.0 || selector["tags"].as_array().is_some_and(|tags| tags.iter().all(has))
}

/// CAPMOX clones any VM, or a snapshot of one, and capve only templates.
fn plain_vm_as_source(manifest: &Value, inventory: &Inventory) -> Option<String> {
    let source = manifest.pointer("/spec/template/spec/source/template")?;
    let vmid = Vmid(source["vmid"].as_u64()?.try_into().ok()?);
    inventory.vms.get(&vmid).filter(|row| !row.is_template)?;
    let snapshot = source["snapshot"].as_str().map(|name| format!(" --snapname {name}")).unwrap_or_default();
    Some(format!(
        "ProxmoxMachineTemplate {} clones VM {vmid}, which is no template: make one with `qm clone {vmid} NEW --full\
         {snapshot}` and `qm template NEW`, and set templateID to it, without snapName",
        manifest["metadata"]["name"].as_str()?
    ))
}
