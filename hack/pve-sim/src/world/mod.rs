//! The description of a cluster before anything has happened to it.

mod access;
mod firewall;
mod ha;
mod settings;
mod storage;

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};
use serde_json::Value;

pub(crate) use self::access::ROOT;
pub use self::access::{ROOT_PASSWORD, TOKEN_ID, TOKEN_SECRET, Token, User};
pub use self::firewall::{Firewall, IpSet, IpSetEntry, SecurityGroup, VmFirewall};
pub use self::ha::{Affinity, Ha, HaGroup, HaRule};
pub use self::settings::Settings;
pub use self::storage::{Storage, StorageKind};
use crate::{Error, Timings, Version};

/// What a world file leaves out is as in [`World::homelab`].
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct World {
    pub version: Version,
    pub hosts: Vec<Host>,
    /// The cluster has one more vote, which goes to the hosts that are not cut off.
    pub qdevice: bool,
    /// With this the HA manager also fences lost hosts, and the inventory shows its view of each host.
    pub ha: Option<Ha>,
    /// On 9 these are groups that an upgrade has not yet turned into rules, so no rule can be made.
    pub ha_groups: Vec<HaGroup>,
    pub firewall: Firewall,
    /// By id, with the API's keys: `all`, `exclude`, `vmid`, `pool`, `node`, `storage`, `schedule`.
    pub backup_jobs: BTreeMap<String, Settings>,
    pub storages: Vec<Storage>,
    pub vnets: Vec<Vnet>,
    /// The names of custom CPU models, without `custom-`.
    pub cpu_models: Vec<String>,
    pub pci_mappings: Vec<PciMapping>,
    /// The ids of the PCI mappings that are `live-migration-capable`.
    pub live_migration_mappings: Vec<String>,
    pub pools: Vec<Pool>,
    pub vms: Vec<VmSpec>,
    pub tokens: Vec<Token>,
    pub users: Vec<User>,
    /// The true checksums of downloads, by URL. Any other URL has the checksum that is asked for.
    pub downloads: BTreeMap<String, String>,
    /// The images on the web, by URL. If there are none, every URL has a stock cloud image. Otherwise
    /// other paths on these servers get 404, and other servers refuse the connection.
    pub web: BTreeMap<String, WebImage>,
    pub timings: Timings,
    /// Decides UUIDs and MAC addresses.
    pub seed: u64,
    /// The Unix time at which the simulation starts. Serving it moves it to the wall clock.
    pub epoch: u32,
}

impl Default for World {
    fn default() -> Self {
        Self::homelab(Version::V9)
    }
}

impl World {
    /// Three hosts, local and shared storage, a template, a token that may do anything, and root's password.
    pub fn homelab(version: Version) -> Self {
        Self::homelab_of(version, 3)
    }

    pub fn homelab_of(version: Version, hosts: usize) -> Self {
        Self {
            version,
            hosts: (1..=hosts).map(|n| Host::new(&format!("pve{n}"))).collect(),
            storages: vec![
                Storage::local("local", StorageKind::Dir, &["iso", "import", "vztmpl", "backup"]),
                Storage::local("local-lvm", StorageKind::Lvmthin, &["images"]),
                Storage {
                    size_gib: 65_536,
                    ..Storage::shared("shared", StorageKind::Nfs, &["images", "iso", "import"])
                },
            ],
            qdevice: false,
            ha: None,
            ha_groups: Vec::new(),
            firewall: Firewall::default(),
            backup_jobs: BTreeMap::new(),
            live_migration_mappings: Vec::new(),
            vnets: Vec::new(),
            cpu_models: Vec::new(),
            web: BTreeMap::new(),
            pci_mappings: Vec::new(),
            pools: vec![Pool::new("k8s")],
            vms: vec![VmSpec::template(9000, "pve1", "k8s-template", "shared").set("tags", "k8s;v1.34")],
            tokens: vec![Token::admin(TOKEN_ID, TOKEN_SECRET)],
            users: vec![User::new(ROOT, ROOT_PASSWORD)],
            downloads: BTreeMap::new(),
            timings: Timings::instant(),
            seed: 0,
            epoch: 1_767_225_600,
        }
    }

    /// Reads YAML or JSON.
    pub fn parse(text: &str) -> Result<Self, Error> {
        serde_saphyr::from_str(text).map_err(|error| Error::Invalid(error.to_string()))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Host {
    pub name: String,
    #[serde(default = "Host::memory_mib")]
    pub memory_mib: u64,
    #[serde(default = "Host::cpus")]
    pub cpus: u32,
    #[serde(default = "Host::bridges")]
    pub bridges: Vec<String>,
    /// What the API tells of the host's addresses, by bridge. If there are none, the first bridge has one in
    /// 192.0.2.0/24, and no gateway.
    #[serde(default)]
    pub addresses: BTreeMap<String, BridgeAddress>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BridgeAddress {
    /// An IPv4 address with its prefix: `192.0.2.11/24`.
    pub cidr: String,
    #[serde(default)]
    pub gateway: Option<String>,
}

impl Host {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            memory_mib: Self::memory_mib(),
            cpus: Self::cpus(),
            bridges: Self::bridges(),
            addresses: BTreeMap::new(),
        }
    }

    pub fn set_address(&mut self, bridge: &str, cidr: &str, gateway: Option<&str>) {
        self.addresses
            .insert(bridge.into(), BridgeAddress { cidr: cidr.into(), gateway: gateway.map(Into::into) });
    }

    fn memory_mib() -> u64 {
        65_536
    }

    fn cpus() -> u32 {
        16
    }

    fn bridges() -> Vec<String> {
        vec!["vmbr0".into()]
    }
}

/// A network of the SDN.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Vnet {
    pub name: String,
    pub zone: String,
    /// The hosts on which it has been applied.
    pub hosts: Vec<String>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WebImage {
    pub file_bytes: u64,
    pub disk_bytes: u64,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PciMapping {
    pub id: String,
    /// How many such devices each host has.
    pub devices: BTreeMap<String, u32>,
    #[serde(default)]
    pub mdev: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    pub name: String,
    #[serde(default)]
    pub storages: Vec<String>,
}

impl Pool {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), storages: Vec::new() }
    }
}

/// A template, VM or container. Drives are written as for the create call: `local-lvm:10`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VmSpec {
    pub vmid: u32,
    pub host: String,
    pub template: bool,
    pub container: bool,
    pub running: bool,
    pub pool: Option<String>,
    #[serde(deserialize_with = "scalars")]
    pub config: BTreeMap<String, String>,
}

impl VmSpec {
    fn named(vmid: u32, host: &str, name: &str) -> Self {
        Self { vmid, host: host.into(), ..Self::default() }.set("name", name)
    }

    /// Two cores, 2 GiB, a 10 GiB disk on `storage`, a NIC on `vmbr0` and the agent on.
    pub fn vm(vmid: u32, host: &str, name: &str, storage: &str) -> Self {
        Self::named(vmid, host, name)
            .set("agent", "1")
            .set("boot", "order=scsi0")
            .set("cores", "2")
            .set("memory", "2048")
            .set("net0", "virtio,bridge=vmbr0")
            .set("ostype", "l26")
            .set("scsi0", &format!("{storage}:10"))
            .set("scsihw", "virtio-scsi-pci")
    }

    /// As [`Self::vm`], with a cloud-init drive on `ide2`.
    pub fn template(vmid: u32, host: &str, name: &str, storage: &str) -> Self {
        Self { template: true, ..Self::vm(vmid, host, name, storage) }
            .set("ide2", &format!("{storage}:cloudinit"))
    }

    pub fn container(vmid: u32, host: &str, name: &str) -> Self {
        Self { container: true, ..Self::named(vmid, host, name) }
    }

    pub fn set(mut self, key: &str, value: &str) -> Self {
        self.config.insert(key.into(), value.into());
        self
    }

    pub fn unset(mut self, key: &str) -> Self {
        self.config.remove(key);
        self
    }

    pub fn running(self) -> Self {
        Self { running: true, ..self }
    }

    pub fn in_pool(self, pool: &str) -> Self {
        Self { pool: Some(pool.into()), ..self }
    }
}

/// A scalar as Perl would see it.
pub(crate) fn scalar_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Bool(flag) => u8::from(*flag).to_string(),
        other => other.to_string(),
    }
}

fn scalars<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, String>, D::Error> {
    let values = BTreeMap::<String, Value>::deserialize(deserializer)?;
    Ok(values.into_iter().map(|(key, value)| (key, scalar_text(&value))).collect())
}
