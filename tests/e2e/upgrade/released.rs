//! Has the released controller leave a machine at every stage, and in every kind of request.
//!
//! To leave a machine in a request, the controller is killed as that request arrives at Proxmox. The machine
//! is then paused, so that the controller, once restarted, goes on with the next machine only.

use anyhow::Result;
use capve_lab::{Lab, Object};
use pve_sim::{Fault, Gate, Rule};
use serde_json::{Value, json};

use super::{AT_REST, LOAD_BALANCER, POOL, is_scrubbed, record, set_paused, wait_finished, wait_for_member};
use crate::{pool::light_pool, support::machine_in_mid_clone};

/// A request to Proxmox: the record's name for it, its method, and a part of its path.
type Request = (&'static str, &'static str, &'static str);

const MAKE: Request = ("make", "POST", "/clone");
const MOVE_DISK: Request = ("moveDisk", "POST", "/move_disk");
const CONFIGURE: Request = ("configure", "POST", "/config");
const RESIZE: Request = ("resize", "PUT", "/resize");
const EDIT: Request = ("edit", "POST", "/config");
const RETAG: Request = ("retag", "POST", "/config");
const UPLOAD: Request = ("upload", "POST", "/upload");
const DELETE_SEED: Request = ("deleteSeed", "DELETE", "/content/");
const START: Request = ("start", "POST", "/status/start");
const SHUTDOWN: Request = ("shutdown", "POST", "/status/shutdown");
const STOP: Request = ("stop", "POST", "/status/stop");
const DESTROY: Request = ("destroy", "DELETE", "/qemu/");

pub struct Released<'a> {
    pub lab: &'a Lab,
    pub program: &'a str,
}

impl Released<'_> {
    /// Gives the gates of the tasks that are still running in Proxmox.
    pub async fn bring_machines_to_every_stage(&self) -> Result<[Gate; 2]> {
        self.lab.start_controller_from(self.program, &[]).await?;
        self.leave_at_rest().await?;
        self.leave_in_creation().await?;
        self.leave_after_creation().await?;
        self.leave_in_tasks().await
    }

    /// A cluster with a load balancer, a pool that has replaced a member, and a machine with each verdict.
    async fn leave_at_rest(&self) -> Result<()> {
        let lab = self.lab;
        let machine = json!({ "source": { "template": { "vmid": 9000 } } });
        let load_balancer = json!({ "prefix": 8, "gateway": "127.255.0.254", "machine": machine });
        let cluster = lab.light_cluster("c").await?;
        cluster.spec("PveCluster", json!({ "loadBalancer": load_balancer })).create().await?;
        light_pool(lab, 2).create().await?;

        let lan = json!({ "apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "lan" });
        self.create("ready", json!({ "interfaces": [{ "bridge": "vmbr0", "addressesFromPools": [lan] }] }))
            .await?;
        self.create("failed", json!({})).await?;
        self.create("timed-out", json!({ "timeouts": { "bootstrap": "1s" } })).await?;
        self.create("hanging", json!({})).await?;

        for (name, reason) in AT_REST {
            lab.wait_reason("PveMachine", name, reason).await?;
        }
        for name in [LOAD_BALANCER, "ready", "failed"] {
            lab.wait("PveMachine", name, "to have no secrets on Proxmox", is_scrubbed).await?;
        }
        let lost = wait_for_member(lab, 1).await?;
        wait_for_member(lab, 2).await?;
        lab.pve.remove_vm(lab.vm_of(&lost)?.vmid)?;
        wait_for_member(lab, 3).await?;
        lab.wait_gone("PveMachine", lost.name()).await?;
        lab.wait_ready("PveMachinePool", POOL).await.map(drop)
    }

    async fn leave_in_creation(&self) -> Result<()> {
        let every_call = json!({
            "hosts": ["pve2"],
            "storage": "local-lvm",
            "rootDisk": { "size": "30Gi" },
            "tags": ["team-a"],
        });
        for (name, stage, request, nth) in [
            ("making", "Placed", MAKE, 1),
            ("moving-disk", "Made", MOVE_DISK, 1),
            ("configuring", "Made", CONFIGURE, 1),
            ("resizing", "Configured", RESIZE, 1),
            ("uploading", "Configured", UPLOAD, 1),
            ("attaching-seed", "StartRequested", EDIT, 2),
            ("starting", "StartRequested", START, 1),
            ("scrubbing", "Started", UPLOAD, 2),
            ("deleting-seed", "Started", DELETE_SEED, 1),
        ] {
            self.interrupt(name, stage, request, nth, self.create(name, every_call.clone())).await?;
        }

        let first_clone = Rule::on("POST", "/nodes/*/qemu/*/clone").nth(1);
        self.lab.pve.inject(first_clone, Fault::FailTask("No space left on device".into()));
        self.interrupt("retrying", "Made", CONFIGURE, 1, self.create("retrying", json!({}))).await?;

        let first_start = || Rule::on("POST", "/nodes/*/qemu/*/status/start").nth(1);
        self.lab.pve.inject(first_start(), Fault::refuse(596, "Connection timed out"));
        self.interrupt("unsure", "MayHaveBooted", START, 1, self.create("unsure", json!({}))).await?;

        self.lab.pve.inject(first_start(), Fault::FailTask("start failed: QEMU exited with code 1".into()));
        self.interrupt("given-up", "StartRequested", DESTROY, 1, self.create("given-up", json!({}))).await
    }

    async fn leave_after_creation(&self) -> Result<()> {
        let lab = self.lab;
        let names = ["retagging", "shutting-down", "destroying"];
        for name in names {
            self.create(name, json!({})).await?;
        }
        for name in names {
            wait_finished(lab, name).await?;
        }
        let retag = lab.patch("PveMachine", "retagging", json!({ "spec": { "tags": ["team-b"] } }));
        self.interrupt("retagging", "Started", RETAG, 1, retag).await?;
        self.interrupt("shutting-down", "Started", SHUTDOWN, 1, lab.delete("Machine", "shutting-down"))
            .await?;
        self.interrupt("destroying", "Started", DESTROY, 1, lab.delete("Machine", "destroying")).await?;

        // A VM that was never seen to boot is stopped with no shutdown first.
        self.interrupt("stopping", "StartRequested", START, 1, self.create("stopping", json!({}))).await?;
        lab.delete("Machine", "stopping").await?;
        let is_deleting = |machine: &Object| machine["metadata"]["deletionTimestamp"].is_string();
        lab.wait("PveMachine", "stopping", "to be deleted", is_deleting).await?;
        self.interrupt("stopping", "MayHaveBooted", STOP, 1, set_paused(lab, "stopping", false)).await
    }

    /// Two machines whose records name a task that runs on through the upgrade.
    async fn leave_in_tasks(&self) -> Result<[Gate; 2]> {
        let download = Gate::new();
        let downloads = Rule::on("POST", "/nodes/*/storage/*/download-url").nth(1);
        self.lab.pve.inject(downloads, Fault::HoldTask(download.clone()));
        let image = json!({ "template": null, "image": { "url": "https://images.example.com/k8s.qcow2" } });
        self.create("downloading", json!({ "source": image })).await?;
        let clone = machine_in_mid_clone(self.lab, "cloning").await?;

        for name in ["downloading", "cloning"] {
            let has_task = |machine: &Object| record(machine)["vm"]["request"]["task"].is_string();
            self.lab.wait("PveMachine", name, "to record its task", has_task).await?;
        }
        Ok([download, clone])
    }

    async fn create(&self, name: &str, spec: Value) -> Result<()> {
        self.lab.machine("c", name).spec("PveMachine", spec).create().await
    }

    /// Does `cause`, and leaves the machine `name` at `stage`, in the `nth` such request from now.
    async fn interrupt<T>(
        &self,
        name: &str,
        stage: &str,
        (op, method, path): Request,
        nth: usize,
        cause: impl Future<Output = Result<T>>,
    ) -> Result<()> {
        let (controller, mut seen) = (self.lab.controller(), 0);
        let rule = self.lab.pve.inject_with(move |call| {
            seen += usize::from(call.method == method && call.path.contains(path));
            if seen == nth {
                controller.kill();
            }
            None
        });
        cause.await?;
        self.lab.controller().wait_exit().await?;
        self.lab.pve.remove_fault(rule);

        let record = record(&set_paused(self.lab, name, true).await?);
        let (found, request) = (record["vm"]["stage"].as_str(), &record["vm"]["request"]["op"]);
        let is_in_request = request == op || request.get(op).is_some();
        assert!(found.unwrap_or("Placed") == stage && is_in_request, "{name} was left at {record}");
        self.lab.start_controller_from(self.program, &[]).await.map(drop)
    }
}
