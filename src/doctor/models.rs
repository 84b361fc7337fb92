//! Checks the names of virtual hardware, which Proxmox would refuse only once a VM has been made.

use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;

use super::{Check, Finding, manifest::Group};
use crate::{
    api::State,
    proxmox::{Client, Host, Request, Result},
    vm::Desired,
};

/// CPU types that Proxmox VE 8 and 9 both have. Any other is looked up on a host.
const COMMON_CPU_TYPES: [&str; 22] = [
    "host",
    "max",
    "kvm64",
    "qemu64",
    "x86-64-v2",
    "x86-64-v2-AES",
    "x86-64-v3",
    "x86-64-v4",
    "Nehalem",
    "Westmere",
    "SandyBridge",
    "IvyBridge",
    "Haswell",
    "Broadwell",
    "Skylake-Client",
    "Skylake-Server",
    "Cascadelake-Server",
    "Icelake-Server",
    "SapphireRapids",
    "EPYC",
    "EPYC-Rome",
    "EPYC-Milan",
];

const NIC_MODELS: [&str; 14] = [
    "virtio",
    "e1000",
    "e1000e",
    "vmxnet3",
    "rtl8139",
    "e1000-82540em",
    "e1000-82544gc",
    "e1000-82545em",
    "i82551",
    "i82557b",
    "i82559er",
    "ne2k_isa",
    "ne2k_pci",
    "pcnet",
];

static MACHINE_TYPE: LazyLock<Regex> = LazyLock::new(|| {
    let version = r"-\d+(\.\d+)+(\+pve\d+)?";
    Regex::new(&format!(r"^(pc|q35|virt(\+pve\d+)?|virt{version}|pc(-i440fx|-q35)?{version}(\.pxe)?)$"))
        .expect("it is valid")
});

pub fn check_devices(group: &Group, desired: &Desired) -> Vec<Finding> {
    let models = group.spec.settings.interfaces.iter().filter_map(|nic| nic.model.as_ref());
    let nics = models.filter(|model| !NIC_MODELS.contains(&model.as_str().to_ascii_lowercase().as_str()));
    let nics =
        nics.map(|model| format!("interfaces.model: {model} is none; use {}", NIC_MODELS[..5].join(", ")));
    let machine = desired.hardware.machine_type.iter().filter(|name| !MACHINE_TYPE.is_match(name));
    let machine = machine
        .map(|name| format!("machineType: {name} is none; use q35, pc, or a version such as pc-q35-9.0"));
    nics.chain(machine).map(|problem| Finding::failed(Check::Machine, State::invalid(problem))).collect()
}

/// Fails for a CPU type that `host` does not have.
pub async fn check_cpu_type(client: &Client, host: &Host, name: &str) -> Result<Option<Finding>> {
    #[derive(Deserialize)]
    struct CpuType {
        name: String,
    }
    if COMMON_CPU_TYPES.contains(&name) {
        return Ok(None);
    }
    let is_custom = name.starts_with("custom-");
    let request = Request::get("/nodes/{node}/capabilities/qemu/cpu").host(host);
    let listed: Vec<_> = match client.call::<Vec<CpuType>>(request).await {
        Ok(types) => types.into_iter().map(|cpu| cpu.name).collect(),
        Err(error) if error.is_outage() => return Err(error),
        Err(_) if is_custom => return Ok(None),
        Err(_) => COMMON_CPU_TYPES.map(Into::into).into(),
    };
    let finding = unknown_cpu_type(name, &listed);
    // Proxmox lists a custom model only to a token that has a privilege on it.
    Ok(finding.map(
        |finding| if is_custom { finding.unless_lacking(&["Mapping.Use", "Sys.Audit"]) } else { finding },
    ))
}

fn unknown_cpu_type(name: &str, listed: &[String]) -> Option<Finding> {
    if listed.iter().any(|known| known == name) {
        return None;
    }
    let is_meant = |known: &&String| known.trim_start_matches("custom-").eq_ignore_ascii_case(name);
    let mend = listed.iter().find(is_meant).map_or_else(
        || "use x86-64-v2-AES, host, or another that Proxmox offers for a VM's processor".into(),
        |known| format!("write {known}"),
    );
    Some(Finding::failed(Check::Machine, State::invalid(format!("cpu.type: {name} is unknown; {mend}"))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_type_must_be_one_that_the_host_lists() {
        let listed = ["EPYC-Turin", "custom-fast"].map(String::from);
        let message =
            |name| unknown_cpu_type(name, &listed).map(|finding| finding.message).unwrap_or_default();
        assert_eq!([message("EPYC-Turin"), message("custom-fast")], ["", ""]);
        assert!(message("epyc-turin").ends_with("write EPYC-Turin"));
        assert!(message("fast").ends_with("write custom-fast"));
        assert!(message("custom-slow").contains("use x86-64-v2-AES"));
    }
}
