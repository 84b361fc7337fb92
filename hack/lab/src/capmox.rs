//! A stand-in for the IONOS provider (CAPMOX), which the lab does not build. It leaves objects and VMs like those in
//! `tests/capmox`, and like the real one destroys the VM of a ProxmoxMachine that is deleted while it looks after it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use pve_sim::{Joined, VmSpec};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::object::loose_crd;
use crate::{Kube, Lab, Object, Proxmox, eventually};

const GROUP: &str = "infrastructure.cluster.x-k8s.io";
const IPAM: &str = "ipam.cluster.x-k8s.io";

struct Capmox {
    kube: Kube,
    pve: Arc<Proxmox>,
    version: &'static str,
}

impl Lab {
    /// Installs CAPMOX's kinds in the API `version`, and looks after this namespace's until the result is dropped.
    pub async fn start_capmox(&self, version: &'static str) -> Result<AbortOnDropHandle<()>> {
        let contract = if version == "v1alpha1" { "v1beta1" } else { "v1beta2" };
        let kinds = ["ProxmoxCluster", "ProxmoxMachine", "ProxmoxMachineTemplate"];
        for kind in kinds {
            let mut crd = loose_crd(&format!("{GROUP}/{version}"), kind);
            crd["metadata"]["labels"][format!("cluster.x-k8s.io/{contract}")] = version.into();
            self.create(&crd).await?;
        }
        self.create(&loose_crd(&format!("{IPAM}/v1alpha2"), "InClusterIPPool")).await?;
        for kind in kinds.into_iter().chain(["InClusterIPPool"]) {
            eventually(&format!("the kind {kind}"), async || self.list(kind).await).await?;
        }
        let capmox = Capmox { kube: Kube::clone(self), pve: self.pve.clone(), version };
        Ok(AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                if let Err(error) = capmox.pass().await {
                    eprintln!("CAPMOX: {error:#}");
                }
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        })))
    }
}

impl Capmox {
    async fn pass(&self) -> Result<()> {
        let clusters = self.kube.list("Cluster").await?;
        if clusters.iter().any(|cluster| cluster["spec"]["paused"] == true) {
            return Ok(());
        }
        for cluster in self.looked_after("ProxmoxCluster", "Cluster").await? {
            self.tend_cluster(&cluster).await?;
        }
        for machine in self.looked_after("ProxmoxMachine", "Machine").await? {
            self.tend_machine(&machine).await?;
        }
        Ok(())
    }

    async fn looked_after(&self, kind: &str, owner: &str) -> Result<Vec<Object>> {
        let mut objects = self.kube.list(kind).await?;
        objects.retain(|object| {
            object["metadata"]["annotations"]["cluster.x-k8s.io/paused"].is_null()
                && object
                    .items("/metadata/ownerReferences")
                    .iter()
                    .any(|reference| reference["kind"] == owner)
        });
        Ok(objects)
    }

    async fn tend_cluster(&self, cluster: &Object) -> Result<()> {
        let finalizer = format!("proxmoxcluster.{GROUP}");
        if is_deleting(cluster) {
            return self.set_metadata(cluster, json!({ "finalizers": null })).await;
        }
        if cluster["status"]["ready"] == true {
            return Ok(());
        }
        self.set_metadata(cluster, json!({ "finalizers": [finalizer] })).await?;
        if let Some(name) = cluster["spec"]["credentialsRef"]["name"].as_str() {
            let held = json!({ "finalizers": [format!("{finalizer}/secret")], "ownerReferences": [reference(cluster, false)] });
            self.set_metadata(&self.kube.get("Secret", name).await?, held).await?;
        }
        for (name, config) in default_pools(cluster) {
            let annotations = json!({ "metric": config["metric"].to_string() });
            self.kube.create(&json!({
                "apiVersion": format!("{IPAM}/v1alpha2"),
                "kind": "InClusterIPPool",
                "metadata": { "name": name, "annotations": annotations, "ownerReferences": [reference(cluster, true)] },
                "spec": { "addresses": config["addresses"], "prefix": config["prefix"], "gateway": config["gateway"] },
            })).await?;
        }
        self.kube.patch_status(cluster.kind(), cluster.name(), provisioned()).await.map(drop)
    }

    async fn tend_machine(&self, machine: &Object) -> Result<()> {
        let vmid = machine["spec"]["virtualMachineID"].as_u64().map(u32::try_from).transpose()?;
        if is_deleting(machine) {
            vmid.filter(|vmid| self.pve.vm(*vmid).is_some())
                .map(|vmid| self.pve.remove_vm(vmid))
                .transpose()?;
            return self.set_metadata(machine, json!({ "finalizers": null })).await;
        }
        let Ok(data) = self.kube.get("Secret", machine.name()).await else { return Ok(()) };
        if vmid.is_some() {
            return Ok(());
        }
        let Some(addresses) = self.addresses(machine).await? else { return Ok(()) };
        let vmid = (100..).find(|vmid| self.pve.vm(*vmid).is_none()).context("no VMID is free")?;
        let (name, host) = (machine.name(), format!("pve{}", vmid % 3 + 1));
        let mut vm = VmSpec::vm(vmid, &host, name, "shared")
            .set("ide0", "none,media=cdrom")
            .set("sockets", "2")
            .running();
        for (key, nic) in nics(machine) {
            vm = vm.set(&key, &format!("virtio,bridge={}", nic["bridge"].as_str().unwrap_or("vmbr0")));
        }
        vm = vm.set("tags", &format!("ip_net0_{};k8s", addresses[0]));
        vm.config.extend(
            machine["spec"]["description"].as_str().map(|notes| ("description".into(), notes.into())),
        );
        self.pve.add_vm(vm)?;

        let uuid =
            self.pve.vm(vmid).and_then(|vm| vm.uuid().map(str::to_owned)).context("the VM has no UUID")?;
        let spec = json!({ "virtualMachineID": vmid, "providerID": format!("proxmox://{uuid}") });
        let finalizers = json!({ "finalizers": [format!("proxmoxmachine.{GROUP}")] });
        self.kube.patch(machine.kind(), name, json!({ "metadata": finalizers, "spec": spec })).await?;
        let mut status = provisioned();
        let listed = addresses.iter().map(|address| json!({ "type": "InternalIP", "address": address }));
        status["addresses"] =
            [json!({ "type": "Hostname", "address": name })].into_iter().chain(listed).collect();
        self.kube.patch_status(machine.kind(), name, status).await?;
        let user_data = String::from_utf8(BASE64_STANDARD.decode(data.text("/data/value"))?)?;
        let addresses = addresses.iter().map(|address| address.parse()).collect::<Result<_, _>>()?;
        self.pve
            .join(Joined {
                vmid,
                name: name.into(),
                uuid,
                host,
                user_data,
                meta_data: String::new(),
                addresses,
            })
            .await;
        Ok(())
    }

    /// Claims the machine's addresses. Once all have come, it gives those of `net0`, which are all that CAPMOX lists.
    async fn addresses(&self, machine: &Object) -> Result<Option<Vec<String>>> {
        let cluster_name = &machine["metadata"]["labels"]["cluster.x-k8s.io/cluster-name"];
        let cluster = self.kube.get("ProxmoxCluster", cluster_name.as_str().unwrap_or_default()).await?;
        let (mut listed, mut is_complete) = (Vec::new(), true);
        for (key, nic) in nics(machine) {
            let defaults = default_pools(&cluster).into_iter().filter(|_| key == "net0");
            let defaults = defaults
                .map(|(name, _)| json!({ "apiGroup": IPAM, "kind": "InClusterIPPool", "name": name }));
            for (n, pool) in
                defaults.chain(nic["ipPoolRef"].as_array().cloned().unwrap_or_default()).enumerate()
            {
                let name = match self.version {
                    "v1alpha1" => format!("{}-{key}-inet{}", machine.name(), if n == 0 { "" } else { "6" }),
                    _ => format!("{}-{key}-{n:02}-inet", machine.name()),
                };
                let labels = json!({ "cluster.x-k8s.io/cluster-name": cluster_name });
                let metadata =
                    json!({ "name": name, "labels": labels, "ownerReferences": [reference(machine, true)] });
                let api_version = format!("{IPAM}/v1beta2");
                let claim = json!({ "apiVersion": api_version, "kind": "IPAddressClaim", "metadata": metadata, "spec": { "poolRef": pool } });
                if self.kube.get("IPAddressClaim", &name).await.is_err() {
                    self.kube.create(&claim).await?;
                }
                match self.kube.get("IPAddress", &name).await {
                    Ok(address) => {
                        listed.extend((key == "net0").then(|| address.text("/spec/address").to_owned()))
                    }
                    Err(_) => is_complete = false,
                }
            }
        }
        Ok(is_complete.then_some(listed))
    }

    async fn set_metadata(&self, object: &Object, metadata: Value) -> Result<()> {
        self.kube.patch(object.kind(), object.name(), json!({ "metadata": metadata })).await.map(drop)
    }
}

fn nics(machine: &Object) -> Vec<(String, Value)> {
    let network = &machine["spec"]["network"];
    let all =
        network["networkDevices"].as_array().cloned().unwrap_or_else(|| vec![network["default"].clone()]);
    all.into_iter().map(|nic| (nic["name"].as_str().unwrap_or("net0").to_owned(), nic)).collect()
}

fn default_pools(cluster: &Object) -> Vec<(String, Value)> {
    let pool = |family| {
        (format!("{}-{family}-icip", cluster.name()), cluster["spec"][format!("ip{family}Config")].clone())
    };
    ["v4", "v6"].map(pool).into_iter().filter(|(_, config)| config.is_object()).collect()
}

fn reference(owner: &Object, is_controller: bool) -> Value {
    let mut reference = json!({ "apiVersion": owner["apiVersion"], "kind": owner.kind(), "name": owner.name(), "uid": owner["metadata"]["uid"] });
    if is_controller {
        json_patch::merge(&mut reference, &json!({ "controller": true, "blockOwnerDeletion": true }));
    }
    reference
}

fn is_deleting(object: &Object) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

/// A status that says so under either contract.
fn provisioned() -> Value {
    json!({ "ready": true, "initialization": { "provisioned": true } })
}
