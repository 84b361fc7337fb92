//! Calls on VMs.

use std::collections::BTreeMap;

use http::Method;
use serde::{Deserialize, de::IgnoredAny};

use super::{
    Client, Error, ErrorKind, Host, Request, Result, RunState, TaskState, Upid, VmConfig, VmRef, Vmid,
    limits::Lane, scalar,
};

/// Config keys and their values, as Proxmox takes them.
pub type Params = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq)]
pub struct CloneOptions {
    pub name: String,
    pub description: String,
    pub pool: Option<String>,
    pub full: bool,
    pub snapshot: Option<String>,
    pub storage: Option<String>,
    pub format: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Power {
    Start,
    /// Asks the guest, and pulls the plug after this many seconds.
    Shutdown(u64),
    Stop,
}

impl Client {
    pub async fn config(&self, vm: &VmRef) -> Result<VmConfig> {
        self.call(Request::get("/nodes/{node}/qemu/{vmid}/config").vm(vm)).await
    }

    /// Whether the VM is powered on, even if its guest stands still.
    pub async fn is_running(&self, vm: &VmRef) -> Result<bool> {
        Ok(self.run_state(vm).await? != RunState::Stopped)
    }

    pub(crate) async fn run_state(&self, vm: &VmRef) -> Result<RunState> {
        #[derive(Deserialize)]
        struct Status {
            status: String,
            qmpstatus: Option<String>,
            #[serde(default, deserialize_with = "scalar::text")]
            lock: Option<String>,
        }
        let request = Request::get("/nodes/{node}/qemu/{vmid}/status/current").vm(vm).lane(Lane::Urgent);
        let Status { status, qmpstatus, lock } = self.call(request).await?;
        Ok(RunState::new(&qmpstatus.unwrap_or(status), lock.as_deref()))
    }

    /// The one way to tell an absent VM from one that the token may not see. It reserves nothing.
    pub async fn is_free(&self, vmid: Vmid) -> Result<bool> {
        match self.call::<IgnoredAny>(Request::get("/cluster/nextid").param("vmid", vmid).for_proof()).await {
            Err(error) if error.kind == ErrorKind::VmidTaken => Ok(false),
            reply => reply.map(|_| true),
        }
    }

    pub async fn clone_vm(&self, source: &VmRef, new: &VmRef, options: &CloneOptions) -> Result<Upid> {
        let CloneOptions { name, description, pool, full, snapshot, storage, format } = options;
        let request = Request::post("/nodes/{node}/qemu/{vmid}/clone")
            .vm(source)
            .param("newid", new.vmid)
            .param("name", name)
            .param("description", description)
            .param("full", u8::from(*full))
            .param_if("target", Some(&new.host).filter(|target| **target != source.host))
            .param_if("pool", pool.as_ref())
            .param_if("snapname", snapshot.as_ref())
            .param_if("storage", storage.as_ref())
            .param_if("format", format.as_ref());
        self.call(request).await
    }

    pub async fn create_vm(&self, vm: &VmRef, params: &Params) -> Result<Upid> {
        self.call(Request::post("/nodes/{node}/qemu").host(&vm.host).param("vmid", vm.vmid).params(params))
            .await
    }

    /// Gives a task only if the change takes more than a moment.
    pub async fn configure(&self, vm: &VmRef, params: &Params) -> Result<Option<Upid>> {
        let request = Request::post("/nodes/{node}/qemu/{vmid}/config").vm(vm);
        self.call(request.params(params).param("background_delay", 2)).await
    }

    /// The size is absolute, so that the call can be repeated.
    pub async fn resize(
        &self,
        vm: &VmRef,
        disk: &str,
        bytes: u64,
        digest: Option<&str>,
    ) -> Result<Option<Upid>> {
        let request =
            Request::new(Method::PUT, "/nodes/{node}/qemu/{vmid}/resize").vm(vm).param("disk", disk);
        self.call(request.param("size", format!("{}M", bytes >> 20)).param_if("digest", digest)).await
    }

    /// `params` are `disk`, `storage` and optionally `format` and `digest`. The old volume is freed.
    pub async fn move_disk(&self, vm: &VmRef, params: &Params) -> Result<Upid> {
        self.call(
            Request::post("/nodes/{node}/qemu/{vmid}/move_disk").vm(vm).params(params).param("delete", 1),
        )
        .await
    }

    pub async fn power(&self, vm: &VmRef, power: Power) -> Result<Upid> {
        let request = match power {
            Power::Start => Request::post("/nodes/{node}/qemu/{vmid}/status/start"),
            Power::Stop => Request::post("/nodes/{node}/qemu/{vmid}/status/stop"),
            Power::Shutdown(seconds) => Request::post("/nodes/{node}/qemu/{vmid}/status/shutdown")
                .param("timeout", seconds)
                .param("forceStop", 1),
        };
        self.call(request.vm(vm)).await
    }

    /// Makes a template of a VM that is off. That cannot be undone.
    pub(crate) async fn make_template(&self, vm: &VmRef) -> Result<Option<Upid>> {
        self.call(Request::post("/nodes/{node}/qemu/{vmid}/template").vm(vm)).await
    }

    /// Migrates the VM, live if it runs. Under HA the task ends as soon as the request is queued.
    pub(crate) async fn migrate(&self, vm: &VmRef, target: &Host) -> Result<Upid> {
        let request = Request::post("/nodes/{node}/qemu/{vmid}/migrate").vm(vm);
        self.call(request.param("target", target).param("online", 1)).await
    }

    /// Why the VM's last migration from its host failed, if it did. That may have been one of HA's.
    pub(crate) async fn last_migration_error(&self, vm: &VmRef) -> Result<Option<Error>> {
        #[derive(Deserialize)]
        struct Task {
            upid: Upid,
        }
        let request = Request::get("/nodes/{node}/tasks").host(&vm.host).param("vmid", vm.vmid);
        let tasks: Vec<Task> = self.call(request.param("typefilter", "qmigrate").param("limit", 1)).await?;
        let Some(last) = tasks.first() else { return Ok(None) };
        Ok(match self.task(&last.upid).await? {
            TaskState::Failed(error) => Some(error),
            _ => None,
        })
    }

    /// Also takes the VM out of HA and backup jobs. Disks that the config does not name go only with `strays`:
    /// they may be what an earlier holder of the VMID chose to keep.
    pub async fn destroy(&self, vm: &VmRef, strays: bool) -> Result<Upid> {
        let request = Request::new(Method::DELETE, "/nodes/{node}/qemu/{vmid}").vm(vm).param("purge", 1);
        self.call(request.param("destroy-unreferenced-disks", u8::from(strays))).await
    }
}
