//! Thin views of CAPMOX's specs. Each has the fields of both API versions, and refuses any other, since that one would
//! be lost. A field whose name starts with `_` needs nothing in its place.

use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use serde_json::Value;

use super::Object;
use crate::api::{
    cluster::Endpoint,
    machine::VmidRange,
    names::{Ip, Name, PoolName, Tag},
    network::PoolRef,
    source::DiskFormat,
};

pub(super) const CLUSTER_FINALIZER: &str = "proxmoxcluster.infrastructure.cluster.x-k8s.io";
pub(super) const SECRET_FINALIZER: &str = "proxmoxcluster.infrastructure.cluster.x-k8s.io/secret";
pub(super) const MACHINE_FINALIZER: &str = "proxmoxmachine.infrastructure.cluster.x-k8s.io";

/// On a VM, for as long as CAPMOX's seed is attached.
pub(super) const SEED_TAG: &str = "go-proxmox+cloud-init";

/// On a pool: the metric of its default route. The first that is there counts.
pub(super) const METRIC_ANNOTATIONS: [&str; 2] = ["ipam.capmox.cluster.x-k8s.io/gateway-metric", "metric"];

/// The spec of a ProxmoxCluster, a ProxmoxMachine, or the machines of a ProxmoxMachineTemplate.
pub(super) fn spec_of<T: DeserializeOwned>(object: &Object) -> Result<T, String> {
    let spec = object.pointer("/spec/template/spec").unwrap_or(&object["spec"]);
    T::deserialize(without_blanks(spec)).map_err(|error| {
        let error = error.to_string();
        let problem = error.split(", expected one of").next().unwrap_or_default();
        format!("{object} has a field that would be lost ({problem}): take it out, or use a later capve")
    })
}

/// CAPMOX takes an empty string for no value, and its conversion between versions writes some.
fn without_blanks(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(without_blanks).collect(),
        Value::Object(fields) => {
            let given = fields.iter().filter(|(_, value)| !value.is_null() && *value != "");
            given.map(|(key, value)| (key, without_blanks(value))).collect()
        }
        scalar => scalar.clone(),
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct ClusterSpec {
    pub control_plane_endpoint: Option<Endpoint>,
    pub allowed_nodes: Vec<Name>,
    pub scheduler_hints: SchedulerHints,
    pub ipv4_config: Option<IgnoredAny>,
    pub ipv6_config: Option<IgnoredAny>,
    pub dns_servers: Vec<Ip>,
    pub zone_config: Vec<Zone>,
    #[serde(rename = "credentialsRef")]
    _credentials_ref: IgnoredAny,
    #[serde(rename = "externalManagedControlPlane")]
    _external_managed_control_plane: IgnoredAny,
    #[serde(rename = "cloneSpec")]
    _clone_spec: IgnoredAny,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct SchedulerHints {
    pub memory_adjustment: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Zone {
    pub zone: String,
    pub ipv4_config: Option<IgnoredAny>,
    pub ipv6_config: Option<IgnoredAny>,
    #[serde(rename = "dnsServers")]
    _dns_servers: IgnoredAny,
}

impl ClusterSpec {
    /// The names of the IPv4 and IPv6 pools that CAPMOX makes for the ProxmoxCluster `name`, or for a zone of it.
    /// `None` if there is no such zone.
    pub fn pools(&self, name: &str, zone: Option<&str>) -> Option<[Option<String>; 2]> {
        let (prefix, ipv4, ipv6) =
            match self.zone_config.iter().find(|known| Some(known.zone.as_str()) == zone) {
                Some(zone) => (format!("{name}-{}", zone.zone), zone.ipv4_config, zone.ipv6_config),
                None if zone.is_none_or(|zone| zone == "default") => {
                    (name.to_owned(), self.ipv4_config, self.ipv6_config)
                }
                None => return None,
            };
        Some([ipv4.map(|_| format!("{prefix}-v4-icip")), ipv6.map(|_| format!("{prefix}-v6-icip"))])
    }

    pub fn all_pools(&self, name: &str) -> Vec<String> {
        let zones = self.zone_config.iter().map(|zone| Some(zone.zone.as_str()));
        [None]
            .into_iter()
            .chain(zones)
            .filter_map(|zone| self.pools(name, zone))
            .flatten()
            .flatten()
            .collect()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct MachineSpec {
    #[serde(rename = "templateID")]
    pub template_id: Option<u32>,
    pub template_selector: Option<TemplateSelector>,
    pub snap_name: Option<Name>,
    pub description: Option<String>,
    pub format: Option<DiskFormat>,
    pub full: Option<bool>,
    pub pool: Option<PoolName>,
    pub storage: Option<Name>,
    pub num_sockets: Option<u32>,
    pub num_cores: Option<u32>,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: Option<u32>,
    pub disks: Disks,
    pub network: Network,
    #[serde(rename = "vmIDRange")]
    pub vmid_range: Option<VmidRange>,
    pub checks: Checks,
    pub allowed_nodes: Vec<Name>,
    /// The one host, in `v1alpha1`. It comes before any `allowedNodes`.
    pub target: Option<Name>,
    pub tags: Vec<Tag>,
    #[serde(rename = "providerID")]
    _provider_id: IgnoredAny,
    #[serde(rename = "virtualMachineID")]
    _virtual_machine_id: IgnoredAny,
    #[serde(rename = "sourceNode")]
    _source_node: IgnoredAny,
    #[serde(rename = "metadataSettings")]
    _metadata_settings: IgnoredAny,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct TemplateSelector {
    pub match_tags: Vec<Tag>,
    pub match_policy: MatchPolicy,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum MatchPolicy {
    #[default]
    Exact,
    UniqueSubset,
    BestSubset,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Disks {
    pub boot_volume: Option<BootVolume>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct BootVolume {
    pub disk: Name,
    pub size_gb: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Checks {
    pub skip_qemu_guest_agent: bool,
    #[serde(rename = "skipCloudInitStatus")]
    _skip_cloud_init_status: IgnoredAny,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Network {
    pub zone: Option<String>,
    pub vrfs: Vec<Vrf>,
    network_devices: Vec<Nic>,
    /// `net0` and the others, in `v1alpha1`.
    default: Option<Nic>,
    additional_devices: Vec<Nic>,
}

impl Network {
    /// The NICs in the order in which CAPMOX calls them `eth0`, `eth1` and so on. One has the cluster's IPv4 pool and
    /// one its IPv6 pool, unless `v1alpha1` names others in their place.
    pub fn nics(&self) -> Vec<Nic> {
        let (mut nics, first) = (self.network_devices.clone(), self.default.clone().unwrap_or_default());
        if nics.is_empty() {
            nics = [first.clone()].into_iter().chain(self.additional_devices.clone()).collect();
        }
        nics[0].default_ipv4 |= first.ipv4_pool_ref.is_none() && !nics.iter().any(|nic| nic.default_ipv4);
        nics[0].default_ipv6 |= first.ipv6_pool_ref.is_none() && !nics.iter().any(|nic| nic.default_ipv6);
        nics
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Nic {
    name: Option<String>,
    pub bridge: Option<Name>,
    pub model: Option<Name>,
    pub vlan: Option<u32>,
    pub mtu: Option<u32>,
    pub link_mtu: Option<u32>,
    pub queues: Option<u32>,
    #[serde(rename = "defaultIPv4")]
    pub default_ipv4: bool,
    #[serde(rename = "defaultIPv6")]
    pub default_ipv6: bool,
    pub ipv4_pool_ref: Option<PoolRef>,
    pub ipv6_pool_ref: Option<PoolRef>,
    pub ip_pool_ref: Vec<PoolRef>,
    pub dns_servers: Vec<Ip>,
    pub routes: Vec<Route>,
    pub routing_policy: Vec<Rule>,
}

impl Nic {
    /// Its key in the VM's config.
    pub fn key(&self) -> &str {
        self.name.as_deref().unwrap_or("net0")
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Vrf {
    pub name: String,
    pub table: u32,
    /// Each is `net<N>` or `eth<N>`.
    pub interfaces: Vec<String>,
    pub routes: Vec<Route>,
    pub routing_policy: Vec<Rule>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Route {
    pub to: Option<String>,
    pub via: Option<Ip>,
    pub metric: Option<u32>,
    pub table: Option<u32>,
    /// The IP family of `default` or `all`.
    pub is6: Option<bool>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Rule {
    pub from: Option<String>,
    pub to: Option<String>,
    pub table: Option<u32>,
    pub priority: Option<u32>,
    pub is6: Option<bool>,
}
