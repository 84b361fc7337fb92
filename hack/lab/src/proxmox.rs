//! A scenario's simulated Proxmox, whose guests join the lab's workload clusters.

use std::ops::Deref;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use pve_sim::{Actor, Boot, Joined, Script, Server, Sim, TOKEN_ID, TOKEN_SECRET, VmView, World};
use serde_json::{Value, json};

use crate::balancer::Balancers;
use crate::workload::Workload;

#[derive(Default)]
struct Workloads {
    all: Mutex<Vec<Arc<Workload>>>,
    failed_joins: Mutex<Vec<String>>,
}

/// Dereferences to the simulator, for faults and inspection.
pub struct Proxmox {
    pub balancers: Balancers,
    sim: Sim,
    server: Server,
    workloads: Arc<Workloads>,
    volumes_at_start: Vec<String>,
}

impl Proxmox {
    pub(crate) async fn start(world: World) -> Result<Self> {
        let sim = Sim::new(world)?;
        let volumes_at_start = sim.volumes().into_iter().map(|volume| volume.volid).collect();
        let proxmox = Self {
            server: sim.serve().await?,
            sim,
            balancers: Balancers::default(),
            workloads: Arc::default(),
            volumes_at_start,
        };
        proxmox.guests(|_| Script::default());
        Ok(proxmox)
    }

    pub fn url(&self) -> String {
        self.server.url().to_string()
    }

    /// The flags with which a command trusts this Proxmox, and logs in with `PROXMOX_PASSWORD`.
    pub fn login_flags(&self) -> String {
        format!("--host {} --fingerprint {}", self.server.addr(), self.server.fingerprint())
    }

    pub(crate) fn server(&self) -> &Server {
        &self.server
    }

    /// A credentials Secret for this Proxmox.
    pub fn credentials(&self, name: &str) -> Value {
        let data = json!({ "url": self.url(), "token": TOKEN_ID, "secret": TOKEN_SECRET, "root_ca": self.server.ca_pem() });
        json!({ "apiVersion": "v1", "kind": "Secret", "metadata": { "name": name }, "stringData": data })
    }

    /// Chooses how each VM's first boot goes. A guest that succeeds registers its Node, unless it is a load balancer.
    pub fn guests(&self, script: impl Fn(&Boot) -> Script + Send + Sync + 'static) {
        let workloads = Arc::downgrade(&self.workloads);
        let balancers = self.balancers.clone();
        self.sim.set_guests(move |boot: &Boot| {
            if boot.user_data().contains("capve-haproxy") {
                return balancers.script(script(boot)).guest();
            }
            let workloads = workloads.clone();
            let join = move |guest: &Joined| {
                if let Some(workloads) = workloads.upgrade() {
                    tokio::spawn(workloads.join(guest.clone()));
                }
            };
            script(boot).on_joined(join).guest()
        });
    }

    /// The VMs that exist now and were made through the API.
    pub fn created_vms(&self) -> Vec<VmView> {
        self.vms().into_iter().filter(|vm| matches!(vm.created_by, Actor::Token(_))).collect()
    }

    /// Fails if a VM made through the API, a disk without a VM, or a new ISO remains. Downloaded images may stay.
    pub fn ensure_nothing_left(&self) -> Result<()> {
        let vms =
            self.created_vms().into_iter().filter(|vm| !vm.template).map(|vm| format!("VM {}", vm.vmid));
        let volumes = self.volumes().into_iter().filter(|volume| {
            let has_vm = volume.owner.is_some_and(|vmid| self.vm(vmid).is_some());
            !has_vm && volume.content != "import" && !self.volumes_at_start.contains(&volume.volid)
        });
        let left: Vec<_> = vms.chain(volumes.map(|volume| volume.volid)).collect();
        ensure!(left.is_empty(), "left on Proxmox: {}", left.join(", "));
        Ok(())
    }

    pub(crate) fn connect(&self, workload: Arc<Workload>) {
        self.workloads.all.lock().push(workload);
    }

    /// Registers the Node of a guest that no script runs.
    pub(crate) async fn join(&self, guest: Joined) {
        self.workloads.clone().join(guest).await;
    }

    pub(crate) fn last_workload(&self) -> Option<Arc<Workload>> {
        self.workloads.all.lock().last().cloned()
    }

    pub(crate) fn failed_joins(&self) -> Vec<String> {
        self.workloads.failed_joins.lock().clone()
    }
}

impl Deref for Proxmox {
    type Target = Sim;

    fn deref(&self) -> &Sim {
        &self.sim
    }
}

impl Workloads {
    async fn join(self: Arc<Self>, guest: Joined) {
        let target = self.all.lock().iter().find(|workload| workload.is_target_of(&guest)).cloned();
        let failure = match target {
            Some(workload) => workload.register(&guest).await.err().map(|error| format!("{error:#}")),
            None => Some("its bootstrap data names no endpoint of this lab".to_owned()),
        };
        self.failed_joins.lock().extend(failure.map(|why| format!("{} has no Node: {why}", guest.name)));
    }
}
