//! What a scenario works with.

use std::ops::Deref;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde_json::Value;

use crate::plane::{PROVIDER_ACCOUNT, PROVIDER_NAMESPACE};
use crate::sandbox::{command, output};
use crate::{Controller, Kube, Object, Plane, Proxmox, eventually};

/// A namespace in a management cluster, to which it dereferences, and a Proxmox.
pub struct Lab {
    pub plane: Arc<Plane>,
    pub pve: Arc<Proxmox>,
    kube: Kube,
    watches_all_namespaces: bool,
    controllers: Mutex<Vec<Arc<Controller>>>,
}

impl Lab {
    pub(crate) async fn new(
        plane: Arc<Plane>,
        pve: Arc<Proxmox>,
        namespace: &str,
        alone: bool,
    ) -> Result<Self> {
        let kube = plane.admin().create_namespace(namespace).await?;
        kube.in_namespace(PROVIDER_NAMESPACE).create(&pve.credentials(namespace)).await?;
        Ok(Self { plane, pve, kube, watches_all_namespaces: alone, controllers: Mutex::default() })
    }

    /// The same namespace and Proxmox in a new management cluster, with no controller yet.
    pub async fn on_second_plane(&self) -> Result<Self> {
        Self::new(Plane::start().await?, self.pve.clone(), self.namespace(), true).await
    }

    /// Starts one more `capve run`. Its install-time Secret is in `capve-system`, named after this namespace.
    pub async fn start_controller(&self, flags: &[&str]) -> Result<Arc<Controller>> {
        self.start_controller_from("capve", flags).await
    }

    /// The same with another build of capve, which `program` is the absolute path of.
    pub async fn start_controller_from(&self, program: &str, flags: &[&str]) -> Result<Arc<Controller>> {
        let namespace = self.namespace();
        let mut all = vec![format!("--default-credentials={PROVIDER_NAMESPACE}/{namespace}")];
        if !self.watches_all_namespaces {
            all.push(format!("--namespace={namespace}"));
        }
        all.extend(flags.iter().map(ToString::to_string));

        self.run_controller(program, &all).await
    }

    /// Waits for the provider's Deployment, and does what a kubelet would: runs capve with its arguments and account.
    pub async fn start_installed_controller(&self) -> Result<Arc<Controller>> {
        let system = self.in_namespace(PROVIDER_NAMESPACE);
        let deployment = system.wait("Deployment", "capve-manager", "to be installed", |_| true).await?;
        eventually("its account", async || self.plane.provider_kubeconfig().await).await?;
        // A kubelet takes seconds to start a pod, which is time enough for the account's roles to take effect.
        let account = format!("--as=system:serviceaccount:{PROVIDER_NAMESPACE}:{PROVIDER_ACCOUNT}");
        for resource in ["leases", "pvemachines"] {
            let may_get = ["auth", "can-i", "get", resource, "--namespace", PROVIDER_NAMESPACE, &account];
            eventually("its roles", async || self.kubectl(&may_get).await).await?;
        }
        let arguments =
            deployment.items("/spec/template/spec/containers/0/args").iter().filter_map(Value::as_str);
        // The lab gives each controller ports of its own.
        let flags = arguments.filter(|argument| *argument != "run" && !argument.contains("-addr="));
        let flags: Vec<_> = flags.map(|flag| flag.replace("$(POD_NAMESPACE)", PROVIDER_NAMESPACE)).collect();
        self.run_controller("capve", &flags).await
    }

    async fn run_controller(&self, program: &str, flags: &[String]) -> Result<Arc<Controller>> {
        let name =
            format!("{}-capve-{}-{}", self.plane.name(), self.namespace(), self.controllers().len() + 1);
        let controller = Arc::new(Controller::start(program, &name, &self.plane, flags).await?);
        self.controllers.lock().push(controller.clone());
        Ok(controller)
    }

    /// The controller that was started last.
    pub fn controller(&self) -> Arc<Controller> {
        self.controllers().pop().expect("a controller was started")
    }

    pub(crate) fn controllers(&self) -> Vec<Arc<Controller>> {
        self.controllers.lock().clone()
    }

    /// The API server of the workload cluster that was drafted last.
    pub fn workload(&self) -> Kube {
        self.pve.last_workload().expect("a cluster was drafted").admin().clone()
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        let mut kubectl = command("kubectl");
        kubectl
            .env("KUBECONFIG", self.plane.kubeconfig())
            .args(["--namespace", self.namespace()])
            .args(arguments);
        output(kubectl).await
    }

    /// One of capve's commands, as a user of this namespace runs it.
    pub fn capve(&self, arguments: &[&str]) -> tokio::process::Command {
        let mut capve = tokio::process::Command::from(command("capve"));
        capve.env("KUBECONFIG", self.plane.kubeconfig()).kill_on_drop(true);
        capve.args(arguments).args(["--namespace", self.namespace()]);
        capve
    }

    /// What such a command prints. It must end with the exit status `expected`.
    pub async fn capve_output(&self, arguments: &[&str], expected: i32) -> Result<String> {
        let output = self.capve(arguments).output().await?;
        let [printed, complaint] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        ensure!(
            output.status.code() == Some(expected),
            "capve ended with {}:\n{printed}{complaint}",
            output.status
        );
        Ok(printed.into_owned())
    }

    pub async fn clusterctl(&self, arguments: &[&str]) -> Result<String> {
        let mut clusterctl = self.clusterctl_command();
        clusterctl.args(arguments).args(["--namespace", self.namespace()]);
        output(clusterctl).await
    }

    pub(crate) fn clusterctl_command(&self) -> Command {
        let mut clusterctl = command("clusterctl");
        clusterctl.env("KUBECONFIG", self.plane.kubeconfig());
        clusterctl
    }

    /// Waits until there are exactly `count` Machines, all Running and Ready.
    pub async fn wait_running(&self, count: usize) -> Result<Vec<Object>> {
        eventually(&format!("{count} running Machines"), async || {
            let machines = self.list("Machine").await?;
            let running =
                machines.iter().filter(|m| m.text("/status/phase") == "Running" && m.is("Ready")).count();
            ensure!(
                running == count && machines.len() == count,
                "{running} of {} are running",
                machines.len()
            );
            Ok(machines)
        })
        .await
    }

    /// The VM that a PveMachine's status points to.
    pub fn vm_of(&self, machine: &Object) -> Result<pve_sim::VmView> {
        let vmid = machine["status"]["vm"]["id"]
            .as_u64()
            .with_context(|| format!("{} has no VM", machine.name()))?;
        self.pve.vm(vmid.try_into()?).with_context(|| format!("Proxmox has no VM {vmid}"))
    }

    /// Deletes every Cluster. Proxmox must be clean by the time the last of them goes, not some time after.
    pub async fn delete_clusters(&self) -> Result<()> {
        let clusters = self.list("Cluster").await?;
        for cluster in &clusters {
            self.delete("Cluster", cluster.name()).await?;
        }
        for cluster in &clusters {
            self.wait_gone("Cluster", cluster.name()).await?;
        }
        self.pve.ensure_nothing_left()
    }

    /// The checks that every scenario ends with, apart from deletion.
    pub fn ensure_well_behaved(&self) -> Result<()> {
        self.pve.assert_conforms();
        self.controllers().iter().try_for_each(|controller| controller.ensure_well_behaved())
    }
}

impl Deref for Lab {
    type Target = Kube;

    fn deref(&self) -> &Kube {
        &self.kube
    }
}
