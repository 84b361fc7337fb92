//! The whole Proxmox cluster in one call. It lags by some 15 s, and omits what the token may not see.

use std::{collections::BTreeMap, fmt, time::Duration};

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, SeqAccess, Visitor},
};

use super::{
    Client, Error, ErrorKind, Host, Properties, Quorum, Request, Result, RunState, VmRef, Vmid, scalar,
};

/// How long a host that has answered is taken to be alive.
const ANSWER_TTL: Duration = Duration::from_secs(1);
/// How soon the certificate authority is asked for again, after an error too.
const AUTHORITY_TTL: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    pub hosts: BTreeMap<Host, HostRow>,
    pub vms: BTreeMap<Vmid, VmRow>,
    /// One row for each storage on each host.
    pub storages: Vec<StorageRow>,
    /// Whether the host that answered has quorum. It is asked only if there is reason to doubt that.
    pub quorum: Quorum,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostRow {
    pub online: bool,
    /// Corosync has lost the host. One that is neither online nor lost is a member that sends no samples.
    pub is_lost: bool,
    /// HA's maintenance mode, in which HA moves its own VMs away.
    pub in_maintenance: bool,
    /// Absent without `Sys.Audit`, as `cpus` is.
    pub memory: Option<u64>,
    pub cpus: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VmRow {
    pub at: VmRef,
    pub is_container: bool,
    pub is_template: bool,
    pub name: Option<String>,
    /// `None` where there is no sample: a new VM, or a dead host.
    pub running: Option<bool>,
    /// QEMU's state, if the VM is powered on and its guest stands still.
    pub halted: Option<String>,
    /// In seconds, if it is powered on.
    pub uptime: Option<u64>,
    /// A VM's size, or what a container uses: that one's size is only a limit.
    pub memory: u64,
    pub tags: Vec<String>,
    pub lock: Option<String>,
    pub ha: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StorageRow {
    pub name: String,
    /// Proxmox's type, such as `lvmthin`.
    pub kind: String,
    pub host: Host,
    pub shared: bool,
    pub available: bool,
    pub content: Vec<String>,
    /// `None` where the size is unknown.
    pub free: Option<u64>,
}

impl StorageRow {
    pub fn takes(&self, content: &str) -> bool {
        self.content.iter().any(|kind| kind == content)
    }
}

/// A PCI resource mapping, and how many devices it has on each host.
#[derive(Clone, Debug, PartialEq)]
pub struct PciMapping {
    pub id: String,
    pub devices: BTreeMap<Host, usize>,
}

#[derive(Deserialize)]
struct Certificate {
    filename: Option<String>,
    fingerprint: Option<String>,
    pem: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resource {
    #[serde(rename = "type")]
    kind: String,
    node: Option<Host>,
    status: Option<String>,
    #[serde(deserialize_with = "scalar::number")]
    vmid: Option<u64>,
    #[serde(deserialize_with = "scalar::text")]
    name: Option<String>,
    #[serde(deserialize_with = "scalar::flag")]
    template: bool,
    #[serde(deserialize_with = "scalar::text")]
    tags: Option<String>,
    #[serde(deserialize_with = "scalar::text")]
    lock: Option<String>,
    #[serde(deserialize_with = "scalar::text")]
    hastate: Option<String>,
    #[serde(deserialize_with = "scalar::number")]
    maxmem: Option<u64>,
    #[serde(deserialize_with = "scalar::number")]
    maxcpu: Option<u64>,
    #[serde(deserialize_with = "scalar::number")]
    mem: Option<u64>,
    #[serde(deserialize_with = "scalar::number")]
    uptime: Option<u64>,
    storage: Option<String>,
    plugintype: Option<String>,
    #[serde(deserialize_with = "scalar::flag")]
    shared: bool,
    content: Option<String>,
    #[serde(deserialize_with = "scalar::number")]
    disk: Option<u64>,
    #[serde(deserialize_with = "scalar::number")]
    maxdisk: Option<u64>,
}

/// Takes in the rows one at a time: a list of ten thousand would be larger than the inventory itself.
struct Rows(Inventory);

impl<'de> Deserialize<'de> for Rows {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_seq(Self(Inventory::default()))
    }
}

impl<'de> Visitor<'de> for Rows {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of resources")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut rows: A) -> Result<Self, A::Error> {
        while let Some(row) = rows.next_element()? {
            self.0.add(row);
        }
        Ok(self)
    }
}

impl Inventory {
    pub fn storage(&self, host: &Host, name: &str) -> Option<&StorageRow> {
        self.storages.iter().find(|storage| storage.host == *host && storage.name == name)
    }

    pub fn is_online(&self, host: &Host) -> bool {
        self.hosts.get(host).is_some_and(|host| host.online)
    }

    /// Whether `storage` is one that `host` shares with others.
    pub(crate) fn is_shared(&self, host: &Host, storage: &str) -> bool {
        self.storage(host, storage).is_some_and(|row| row.shared)
    }

    /// Whether a cluster that has quorum has lost `host`, or has removed it. It may still run, cut off from the others.
    pub(crate) fn is_dead(&self, host: &Host) -> bool {
        self.hosts.get(host).is_none_or(|row| row.is_lost) && self.has_majority()
    }

    /// Whether the host that answered has quorum, and so knows the cluster's state. Where Proxmox has not said, being in
    /// touch with half of the hosts counts.
    pub fn has_majority(&self) -> bool {
        match self.quorum {
            Quorum::Held => true,
            Quorum::Lost => false,
            Quorum::Unknown => 2 * self.offline().count() <= self.hosts.len(),
        }
    }

    pub(crate) fn offline(&self) -> impl Iterator<Item = &Host> {
        self.hosts.iter().filter(|(_, row)| !row.online).map(|(host, _)| host)
    }

    /// The error for an inventory that proves nothing, since its host has no quorum.
    pub(crate) fn check_quorum(&self) -> Result<()> {
        if self.has_majority() {
            return Ok(());
        }
        let offline = self.offline().map(Host::as_str).collect::<Vec<_>>().join(", ");
        let why = if offline.is_empty() { "see `pvecm status`".into() } else { format!("{offline} offline") };
        Err(Error::new(ErrorKind::NoQuorum, format!("no quorum: {why}")))
    }

    fn add(&mut self, row: Resource) -> Option<()> {
        let host = row.node?;
        let status = row.status.as_deref().filter(|status| *status != "unknown");
        match row.kind.as_str() {
            "node" => {
                let row = HostRow {
                    online: status == Some("online"),
                    is_lost: status == Some("offline"),
                    in_maintenance: row.hastate.as_deref() == Some("maintenance"),
                    memory: row.maxmem,
                    cpus: row.maxcpu,
                };
                self.hosts.insert(host, row);
            }
            "qemu" | "lxc" => {
                let vmid = Vmid(row.vmid?.try_into().ok()?);
                let state = status.map(|status| RunState::new(status, row.lock.as_deref()));
                let running = state.as_ref().map(|state| *state != RunState::Stopped);
                let vm = VmRow {
                    at: VmRef { host, vmid },
                    is_container: row.kind == "lxc",
                    is_template: row.template,
                    name: row.name,
                    running,
                    halted: state.as_ref().and_then(RunState::halted).map(str::to_owned),
                    uptime: row.uptime.filter(|_| running == Some(true)),
                    memory: if row.kind == "lxc" { row.mem } else { row.maxmem }.unwrap_or(0),
                    tags: scalar::split_list(&row.tags.unwrap_or_default()),
                    lock: row.lock,
                    ha: row.hastate,
                };
                self.vms.insert(vmid, vm);
            }
            "storage" => self.storages.push(StorageRow {
                name: row.storage?,
                kind: row.plugintype.unwrap_or_default(),
                host,
                shared: row.shared,
                available: status == Some("available"),
                content: scalar::split_list(&row.content.unwrap_or_default()),
                free: row
                    .maxdisk
                    .filter(|size| *size > 0)
                    .map(|size| size.saturating_sub(row.disk.unwrap_or(0))),
            }),
            _ => {}
        }
        Some(())
    }
}

impl Client {
    /// The inventory, from a host that has quorum if any URL leads to one.
    pub async fn inventory(&self) -> Result<Inventory> {
        let mut inventory = self.read_inventory().await?;
        let (url, is_any_host_offline) = (self.shared.urls.preferred(), inventory.offline().next().is_some());
        let quorum = self.quorum_if_in_doubt(is_any_host_offline).await?;
        if quorum != Quorum::Lost && self.shared.urls.preferred() != url {
            inventory = self.read_inventory().await?;
        }
        Ok(Inventory { quorum, ..inventory })
    }

    async fn read_inventory(&self) -> Result<Inventory> {
        self.call::<Rows>(Request::get("/cluster/resources")).await.map(|rows| rows.0)
    }

    /// The fingerprint of the cluster's own certificate authority. Every host has the same, and any token may read it.
    pub(crate) async fn authority(&self) -> Result<Option<String>> {
        let read = async { Ok(self.root_certificate().await?.and_then(|it| it.fingerprint)) };
        self.shared.authority.get((), |_| AUTHORITY_TTL, read).await
    }

    /// The certificate of the cluster's own authority, in PEM.
    pub(crate) async fn authority_pem(&self) -> Result<Option<String>> {
        Ok(self.root_certificate().await?.and_then(|it| it.pem))
    }

    async fn root_certificate(&self) -> Result<Option<Certificate>> {
        let request = Request::get("/nodes/{node}/certificates/info").host(&Host::answering());
        match self.call::<Vec<Certificate>>(request).await {
            Err(error) if error.kind == ErrorKind::Forbidden => Ok(None),
            all => Ok(all?.into_iter().find(|it| it.filename.as_deref() == Some("pve-root-ca.pem"))),
        }
    }

    /// Fails unless `host` itself answers. The inventory goes on listing a dead host as online for some seconds.
    pub(crate) async fn check_alive(&self, host: &Host) -> Result<()> {
        // Any token may read this, and the host that is named must answer it.
        let request = Request::get("/nodes/{node}/certificates/info").host(host);
        let read = async {
            match self.call::<IgnoredAny>(request).await {
                Err(error) if error.is_outage() => Err(error),
                _ => Ok(()),
            }
        };
        self.shared.answers.get(host.clone(), |_| ANSWER_TTL, read).await
    }

    /// The model of the host's processors.
    pub(crate) async fn cpu_model(&self, host: &Host) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Status {
            cpuinfo: Option<Cpu>,
        }
        #[derive(Deserialize)]
        struct Cpu {
            model: Option<String>,
        }
        let status: Status = self.call(Request::get("/nodes/{node}/status").host(host)).await?;
        Ok(status.cpuinfo.and_then(|cpu| cpu.model))
    }

    pub async fn pci_mappings(&self) -> Result<Vec<PciMapping>> {
        #[derive(Deserialize)]
        struct Mapping {
            id: String,
            #[serde(default)]
            map: Vec<String>,
        }
        let count = |mapping: Mapping| {
            let mut devices = BTreeMap::new();
            for host in
                mapping.map.iter().filter_map(|entry| Properties::parse(entry).get("node").map(Host::from))
            {
                *devices.entry(host).or_default() += 1;
            }
            PciMapping { id: mapping.id, devices }
        };
        Ok(self
            .call::<Vec<Mapping>>(Request::get("/cluster/mapping/pci"))
            .await?
            .into_iter()
            .map(count)
            .collect())
    }
}
