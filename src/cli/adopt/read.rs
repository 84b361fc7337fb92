//! Reading what a plan goes by: the objects of a cluster's namespace, and the VMs that they name.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;

use crate::{
    adopt::{Found, Object, Objects, Vms},
    api::GROUP,
    capi,
    cli::{
        ask::Stop,
        store::{CLUSTER, SECRET, Store, secret_text},
    },
    datacenter::Vm,
    proxmox::{self, Client, Credentials, GuestInterface, Inventory, VmRow, Vmid},
};

const GROUPS: [&str; 3] = [capi::GROUP, GROUP, "ipam.cluster.x-k8s.io"];
const KINDS: [&str; 14] = [
    "Machine",
    "MachineSet",
    "MachineDeployment",
    "MachineHealthCheck",
    "ProxmoxCluster",
    "ProxmoxMachine",
    "ProxmoxMachineTemplate",
    "PveCluster",
    "PveMachine",
    "PveMachineTemplate",
    "IPAddressClaim",
    "IPAddress",
    "InClusterIPPool",
    "GlobalInClusterIPPool",
];

/// Where `clusterctl init` puts the credentials that capve is installed with.
const INSTALLED_SECRET: (&str, &str) = ("capve-system", "capve-credentials");

pub(super) struct Reader {
    pub store: Store,
    cluster: String,
    chosen_secret: Option<String>,
    /// The `apiVersion` and `kind` of what is read. Either of CAPMOX's versions may be the one that is served.
    kinds: Vec<(String, String)>,
}

impl Reader {
    pub async fn new(store: Store, cluster: &str, chosen_secret: Option<String>) -> Result<Self, Stop> {
        let mut reader = Self { store, cluster: cluster.into(), chosen_secret, kinds: Vec::new() };
        let cluster = reader.cluster().await?;
        let [group, kind] =
            ["apiGroup", "kind"].map(|key| cluster.text(&format!("/spec/controlPlaneRef/{key}")));
        let served = reader.store.kinds_in(&[&GROUPS[..], &[group]].concat()).await?;
        let find = |kind: &str| served.iter().find(|(_, known)| known == kind).cloned();
        if find("PveCluster").is_none() {
            return Err("capve is not installed: run `clusterctl init --infrastructure pve`"
                .to_owned()
                .into());
        }
        reader.kinds = KINDS.into_iter().chain([kind]).filter_map(find).collect();
        Ok(reader)
    }

    pub async fn objects(&self) -> Result<Objects, Stop> {
        let (cluster, mut others) = (self.cluster().await?, Vec::new());
        for (version, kind) in &self.kinds {
            let store = if kind.starts_with("Global") { &self.store.within(None) } else { &self.store };
            others.extend(store.list((version, kind), "").await?.into_iter().map(Object));
        }
        let mut objects = Objects { cluster, others, chosen_secret: self.chosen_secret.clone() };
        let held = objects.new_cluster().and_then(|new| new["spec"]["credentialsRef"]["name"].as_str());
        let names = [objects.old_secret_name(), objects.secret_name(), held].into_iter().flatten();
        for name in BTreeSet::from_iter(names.map(str::to_owned)) {
            objects.others.extend(self.store.get(SECRET, &name).await?.map(Object));
        }
        Ok(objects)
    }

    /// The credentials that the controller will use for the cluster, and where they are.
    pub async fn credentials(&self, objects: &Objects) -> Result<(Credentials, String), Stop> {
        let (namespace, name) =
            objects.secret_name().map_or(INSTALLED_SECRET, |name| (objects.namespace(), name));
        let place = format!("the Secret {namespace}/{name}");
        let mend = format!("mend it, or name a Secret in {} with --credentials", objects.namespace());
        let secret = self.store.within(Some(namespace)).get(SECRET, name).await?;
        let secret = secret.ok_or(format!("{place} is missing: {mend}"))?;
        match Credentials::parse(|key| secret_text(&secret, key)) {
            Ok(credentials) => Ok((credentials, place)),
            Err(error) => Err(format!("in {place}, the key {error}; {mend}").into()),
        }
    }

    async fn cluster(&self) -> Result<Object, Stop> {
        let missing =
            || format!("there is no cluster {}/{}", self.store.client.default_namespace(), self.cluster);
        Ok(Object(self.store.get(CLUSTER, &self.cluster).await?.ok_or_else(missing)?))
    }
}

/// Proxmox, as the cluster's credentials open it.
pub(super) struct Proxmox {
    pub client: Client,
    pub credentials: Credentials,
    /// Each guest is asked once, since a silent one takes seconds.
    interfaces: BTreeMap<Vmid, Vec<GuestInterface>>,
}

impl Proxmox {
    pub async fn connect((credentials, place): (Credentials, String)) -> Result<Self, Stop> {
        let client = Client::connect(credentials.clone())?;
        if let Err(error) = client.version().await {
            let note = match credentials.trust == Default::default() {
                true => {
                    " Unlike CAPMOX, capve checks Proxmox's certificate unless `insecure` is true: for Proxmox's own, \
                         add the key `root_ca` or `fingerprint`."
                }
                false => "",
            };
            return Err(format!("capve cannot use {place}: {error}.{note}").into());
        }
        Ok(Self { client, credentials, interfaces: BTreeMap::new() })
    }

    pub async fn vms(&mut self, objects: &Objects, asks_guests: bool) -> Result<(Vms, Inventory), Stop> {
        let inventory = self.client.inventory().await?;
        inventory.check_quorum()?;
        let rows =
            objects.vmids().filter_map(|vmid| inventory.vms.get(&vmid)).filter(|row| !row.is_container);
        let read = async |row: &VmRow| {
            let (client, at) = (&self.client, &row.at);
            let vm = Vm { at: at.clone(), config: client.config(at).await? };
            let is_running = client.is_running(at).await?;
            let interfaces = match self.interfaces.get(&at.vmid) {
                None if asks_guests && is_running => {
                    client.guest_interfaces(at, false).await.unwrap_or_default()
                }
                known => known.cloned().unwrap_or_default(),
            };
            Ok(Found { vm, is_running, interfaces })
        };
        let message = |error: proxmox::Error| error.message;
        let vms = join_all(rows.map(async |row| (row.at.vmid, read(row).await.map_err(message)))).await;
        let answers =
            vms.iter().filter_map(|(vmid, found)| Some((*vmid, found.as_ref().ok()?.interfaces.clone())));
        self.interfaces.extend(answers);
        Ok((vms.into_iter().collect(), inventory))
    }
}
