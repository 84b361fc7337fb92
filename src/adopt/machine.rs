//! One machine's way from CAPMOX to capve: the marker on its VM, and a PveMachine whose record says that it has booted.

use std::net::IpAddr;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Action, Found, Object, Objects, Step, Vms, capmox::SEED_TAG, check, claims, forward::manifest,
    objects::vmid_of, translate::Translator,
};
use crate::{
    api::{
        CLAIMS_ANNOTATION, CREDENTIALS_ANNOTATION, FINALIZER, GROUP, HOST_LABEL, PveMachineSpec,
        RECORD_ANNOTATION, Reason,
        network::PoolAddress,
        report::{Report, Verdict},
    },
    capi,
    vm::{
        Record,
        ownership::Marker,
        record::{Adopted, Attempt, Boot, Share, Stage, uuid_of},
        spec::{hardware::mapped_devices, network::StaticAddress},
    },
};

/// The marker that the VM of the ProxmoxMachine `old` has as ours.
pub(super) fn marker(objects: &Objects, old: &Object) -> Option<Marker> {
    let (uuid, vmid) = (uuid_of(old.text("/spec/providerID"))?, vmid_of(old)?);
    Some(Marker {
        uuid,
        vmid,
        machine: format!("{}/{}", objects.namespace(), old.name()),
        start_requested: true,
    })
}

pub(super) fn steps(
    objects: &Objects,
    vms: &Vms,
    translator: &Translator<'_>,
    machine: &Object,
    old: &Object,
) -> Result<Vec<Step>, String> {
    let mut steps = Vec::new();
    let new = match objects.get("PveMachine", old.name()) {
        Some(new) => new.clone(),
        None => {
            let marker = marker(objects, old)
                .ok_or(format!("{old} has no VM yet: {}", check::wait_until(objects, "it has")))?;
            let found = matching_vm(vms, machine, old, &marker).map_err(|why| format!("{old}: {why}"))?;
            if Marker::of(marker.vmid, &found.vm.config).is_none() {
                let notes = marker.below(found.vm.config.get("description").unwrap_or_default());
                let text = format!("Mark {} as capve's, in its notes", found.vm.at);
                steps.push(Step { text, action: Action::SetNotes(found.vm.clone(), notes) });
            }
            let new = pve_machine(objects, translator, machine, old, found, marker)?;
            steps.push(Step::create(new.clone()));
            Object(new)
        }
    };
    if new["status"]["initialization"]["provisioned"] != true {
        let text = format!("Copy the status of {old}");
        steps.push(Step { text, action: Action::PatchStatus(new, first_status(machine, old)) });
    }
    steps.extend(claims::take(objects, old));
    Ok(steps)
}

/// The VM that `old` names, if it is that machine's beyond doubt and at rest.
fn matching_vm<'a>(
    vms: &'a Vms,
    machine: &Object,
    old: &Object,
    marker: &Marker,
) -> Result<&'a Found, String> {
    let vmid = marker.vmid;
    let found = vms.get(&vmid).ok_or(format!("there is no VM {vmid}, or the token lacks VM.Audit on it"))?;
    let found = found.as_ref().map_err(|why| format!("VM {vmid} cannot be read: {why}"))?;
    let (at, config) = (&found.vm.at, &found.vm.config);
    let (name, smbios) = (config.get("name").unwrap_or_default(), config.properties("smbios1"));
    let has_seed = config.tags().iter().any(|tag| tag == SEED_TAG)
        || config
            .drives()
            .iter()
            .filter_map(|drive| drive.volume())
            .any(|it| it.file_name().starts_with("user-data-"));
    if smbios.get("uuid").and_then(|uuid| uuid.parse().ok()) != Some(marker.uuid) || config.flag("template") {
        Err(format!(
            "{at} has another SMBIOS UUID than the providerID, so it is not this machine's: replace the Machine"
        ))
    } else if uuid_of(machine.text("/spec/providerID")) != Some(marker.uuid) {
        Err(format!("{machine} has another providerID: replace it"))
    } else if name != old.name() {
        Err(format!(
            "{at} is called {name:?}: if it is this machine's, run `qm set {vmid} --name {}`",
            old.name()
        ))
    } else if let Some(other) = Marker::of(vmid, config).filter(|other| other != marker) {
        Err(format!(
            "{at} is marked as the VM of {}: if that is wrong, take the line out of its notes",
            other.machine
        ))
    } else if has_seed {
        Err(format!("{at} still has CAPMOX's seed, which holds secrets: wait until CAPMOX has removed it"))
    } else if let Some(lock) = config.get("lock") {
        Err(format!("{at} is locked ({lock}): wait until that is over"))
    } else if !found.is_running {
        Err(format!("{at} is not running: start it"))
    } else {
        Ok(found)
    }
}

fn pve_machine(
    objects: &Objects,
    translator: &Translator<'_>,
    machine: &Object,
    old: &Object,
    found: &Found,
    marker: Marker,
) -> Result<Value, String> {
    let mut spec = translator.machine(old, Some(found))?;
    let (claims, leases) = use_claims(objects, translator, old, &mut spec)?;
    let addresses = listed_addresses(machine);
    if let Some(ip) = addresses.iter().find(|ip| leases.iter().all(|lease| lease.address.addr() != **ip)) {
        return Err(format!(
            "{old} has the address {ip} without an IPAddressClaim: replace its Machine first"
        ));
    }
    let created = old.text("/metadata/creationTimestamp").parse().unwrap_or(Timestamp::UNIX_EPOCH);
    let config = &found.vm.config;
    let share = Share {
        group: capi::group_of(objects.namespace(), objects.name(), &labels(machine)),
        memory: config.memory_bytes(),
        disk: config.root_disk().map_or(0, |disk| disk.size_bytes()),
        devices: mapped_devices(config).collect(),
    };
    // The guest's evidence went with its first reboot, so its Node stands for the verdict.
    let message = "the machine had joined before capve adopted it".into();
    let report = Report { verdict: Verdict::Succeeded, message, ..Report::default() };
    let attempt = Attempt {
        stage: Stage::Started,
        tags: spec.settings.tags.iter().map(|tag| tag.as_str().to_ascii_lowercase()).collect(),
        boot: Some(Boot { report: Some(report), had_node: true, ..Boot::first(&found.vm, created) }),
        adopted: Some(Adopted { addresses }),
        ..Attempt::new(found.vm.at.clone(), created, None, share, leases)
    };
    let mut record = Record::new(marker.machine, marker.uuid);
    record.vm = Some(attempt);
    spec.provider_id = Some(old.text("/spec/providerID").into());

    let mut new = manifest(objects, "PveMachine", old, json!(spec));
    let metadata = &mut new["metadata"];
    (metadata["ownerReferences"], metadata["finalizers"]) =
        (json!([machine.as_controller()]), json!([FINALIZER]));
    metadata["labels"][HOST_LABEL] = capi::label_value(found.vm.at.host.as_str()).into();
    let annotations = &mut metadata["annotations"];
    annotations[RECORD_ANNOTATION] = record.encode().into();
    annotations[CREDENTIALS_ANNOTATION] = objects.secret_name().unwrap_or_default().into();
    annotations[CLAIMS_ANNOTATION] = claims.join(",").into();
    // A control plane rolls a machine whose template is of another kind than its own.
    if old.annotation(capi::CLONED_FROM_KIND_ANNOTATION).is_some() {
        annotations[capi::CLONED_FROM_KIND_ANNOTATION] = format!("PveMachineTemplate.{GROUP}").into();
    }
    Ok(new)
}

/// Gives `spec` the pools that the machine has addresses from, which the cluster's may no longer be. Returns the
/// claims' names and their addresses, in the order of those pools.
fn use_claims<'a>(
    objects: &'a Objects,
    translator: &Translator<'_>,
    old: &Object,
    spec: &mut PveMachineSpec,
) -> Result<(Vec<&'a str>, Vec<StaticAddress>), String> {
    let (interfaces, mut claims) = (&mut spec.settings.interfaces, claims::answered(objects, old)?);
    interfaces.iter_mut().for_each(|interface| interface.addresses_from_pools.clear());
    claims.sort_by_key(|claim| claim.nic);
    let use_claim = |claims::Answered { name, nic, pool, allocation }| {
        let interface = interfaces.get_mut(nic);
        let interface =
            interface.ok_or(format!("{old} lists no net{nic}, but has the IPAddressClaim {name}"))?;
        let from @ PoolAddress { default_route, metric, .. } = translator.address_from(pool);
        interface.addresses_from_pools.push(from);
        let (address, gateway) = (allocation.address, allocation.gateway);
        Ok((name, StaticAddress { interface: nic, address, gateway, default_route, metric }))
    };
    claims.into_iter().map(use_claim).collect()
}

fn labels(object: &Object) -> std::collections::BTreeMap<String, String> {
    serde_json::from_value(object["metadata"]["labels"].clone()).unwrap_or_default()
}

fn listed_addresses(machine: &Object) -> Vec<IpAddr> {
    machine
        .items("/status/addresses")
        .iter()
        .filter_map(|entry| entry["address"].as_str()?.parse().ok())
        .collect()
}

/// When the pause ends, Cluster API may read the PveMachine before the controller has written its status. It must not
/// find a machine that is unready or has no address.
fn first_status(machine: &Object, old: &Object) -> Value {
    let is_known = |entry: &&Value| entry["type"] == "Hostname" || entry["type"] == "InternalIP";
    let addresses: Vec<_> = machine.items("/status/addresses").iter().filter(is_known).collect();
    let ready = json!({
        "type": "Ready", "status": "True", "reason": Reason::Ready, "message": "",
        "lastTransitionTime": old["metadata"]["creationTimestamp"],
    });
    json!({"status": {"initialization": {"provisioned": true}, "addresses": addresses, "conditions": [ready]}})
}
