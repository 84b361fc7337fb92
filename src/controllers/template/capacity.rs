//! One machine's resources, from its spec and the Proxmox template.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::{
    api::{
        template::{CapacityStatus, NodeInfo},
        units::{GIB, MIB},
    },
    proxmox::VmConfig,
    vm::spec::hardware::Hardware,
};

/// `copies` are the template's, of which the smallest counts, or one empty config for an image.
/// With none, the template is out of sight, and what was inherited from it stays as it was.
pub fn write(status: &mut CapacityStatus, hardware: &Hardware, copies: &[VmConfig]) {
    let least =
        |measure: fn(&Hardware, &VmConfig) -> u64| copies.iter().map(|copy| measure(hardware, copy)).min();
    let given_cpus = hardware.cores.map(|_| hardware.cpus_with(&VmConfig::default()));
    let sizes = [
        ("cpu", least(cpus).or(given_cpus).map(|count| Quantity(count.to_string()))),
        ("memory", least(Hardware::memory_with).or(hardware.memory).map(bytes)),
        ("ephemeral-storage", least(Hardware::root_size_with).filter(|size| *size > 0).map(bytes)),
    ];
    let mut devices = BTreeMap::<_, u32>::new();
    for name in hardware.devices.iter().filter_map(|device| device.resource_name.as_deref()) {
        *devices.entry(name.trim()).or_default() += 1;
    }
    let devices = devices.into_iter().map(|(name, count)| (name, Quantity(count.to_string())));
    let sizes = sizes
        .into_iter()
        .filter_map(|(name, size)| Some((name, size.or(status.capacity.get(name).cloned())?)));
    status.capacity = devices.chain(sizes).map(|(name, amount)| (name.to_owned(), amount)).collect();
    status.node_info = copies.first().map(node_info).or(status.node_info.take());
}

/// Whether the autoscaler can scale from zero on this.
pub fn is_enough(status: &CapacityStatus) -> bool {
    ["cpu", "memory"].iter().all(|name| status.capacity.contains_key(*name))
}

/// A template may have fewer CPUs plugged in than it has cores.
fn cpus(hardware: &Hardware, template: &VmConfig) -> u64 {
    let plugged =
        template.get("vcpus").filter(|_| hardware.cores.is_none()).and_then(|count| count.parse().ok());
    plugged.unwrap_or_else(|| hardware.cpus_with(template))
}

fn bytes(size: u64) -> Quantity {
    Quantity(if size.is_multiple_of(GIB) { format!("{}Gi", size / GIB) } else { format!("{}Mi", size / MIB) })
}

fn node_info(template: &VmConfig) -> NodeInfo {
    let is_windows = template.get("ostype").is_some_and(|os| os.starts_with('w'));
    NodeInfo {
        architecture: if template.get("arch") == Some("aarch64") { "arm64" } else { "amd64" }.into(),
        operating_system: if is_windows { "windows" } else { "linux" }.into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn written(status: &mut CapacityStatus, settings: Value, copies: &[&[(&str, &str)]]) -> Value {
        let hardware = Hardware::new(&from_value(settings).unwrap(), false).unwrap();
        let copies: Vec<VmConfig> = copies.iter().map(|copy| copy.iter().copied().collect()).collect();
        write(status, &hardware, &copies);
        json!(status)
    }

    #[test]
    fn what_the_spec_omits_comes_from_the_smallest_copy() {
        let large = [
            ("cores", "4"),
            ("sockets", "2"),
            ("memory", "8192"),
            ("scsi0", "tank:base-1-disk-0,size=3584M"),
        ];
        let small = [large[0], large[1], ("vcpus", "6"), ("memory", "3000"), large[3]];
        let gpu = json!({"mapping": "gpu", "resourceName": "nvidia.com/gpu"});
        let status = written(
            &mut Default::default(),
            json!({"pciDevices": [gpu, gpu, {"mapping": "nic"}]}),
            &[&large, &small],
        );
        let capacity =
            json!({"cpu": "6", "memory": "3000Mi", "ephemeral-storage": "3584Mi", "nvidia.com/gpu": "2"});
        assert_eq!(status["capacity"], capacity);
        assert_eq!(status["nodeInfo"], json!({"architecture": "amd64", "operatingSystem": "linux"}));
    }

    #[test]
    fn an_outage_keeps_what_was_inherited_and_follows_the_spec() {
        let mut status = CapacityStatus::default();
        assert_eq!(
            written(&mut status, json!({"memory": {"size": "4G"}}), &[]),
            json!({"capacity": {"memory": "4Gi"}})
        );
        assert!(!is_enough(&status));
        let gpu = json!({"pciDevices": [{"mapping": "gpu", "resourceName": "amd.com/gpu"}]});
        written(&mut status, gpu, &[&[("cores", "2"), ("ostype", "win11"), ("arch", "aarch64")]]);
        let expected = json!({
            "capacity": {"cpu": "2", "memory": "8Gi"},
            "nodeInfo": {"architecture": "arm64", "operatingSystem": "windows"},
        });
        assert_eq!(written(&mut status, json!({"memory": {"size": "8Gi"}}), &[]), expected);
    }
}
