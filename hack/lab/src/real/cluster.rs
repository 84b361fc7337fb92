//! A workload cluster with real Nodes, and what must hold for every such cluster.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::ops::Deref;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{CLUSTER, RealLab};
use crate::{Kube, Object, command, eventually, output, repository};

/// Prints the cgroup of each running container: in the memory hierarchy, or in the only one.
const CONTAINER_CGROUPS: &str = r#"
for pid in $(ctr --namespace k8s.io tasks list | awk '$3 == "RUNNING" { print $2 }'); do
  grep -sE -m 1 ':memory:|^0::' "/proc/$pid/cgroup" || true
done"#;

/// Dereferences to the cluster's API, as its admin.
pub struct RealCluster<'a> {
    pub lab: &'a RealLab,
    /// The namespace that holds the cluster's Machines.
    pub management: Kube,
    /// The number of failed machines that the scenario has caused on purpose.
    pub expected_failures: u64,
    kube: Kube,
    kubeconfig: NamedTempFile,
}

impl<'a> RealCluster<'a> {
    /// A cluster that has a CNI of its own.
    pub async fn attach(lab: &'a RealLab) -> Result<Self> {
        let name = format!("{CLUSTER}-kubeconfig");
        let secret = lab.wait("Secret", &name, "to be made", |_| true).await?;
        let text = String::from_utf8(BASE64_STANDARD.decode(secret.text("/data/value"))?)?;
        let kubeconfig = NamedTempFile::new()?;
        fs::write(&kubeconfig, &text)?;
        let (management, kube) = (Kube::clone(lab), Kube::connect(&text).await?);
        Ok(Self { lab, management, expected_failures: 0, kube, kubeconfig })
    }

    /// Waits until the cluster's API answers at its endpoint, and installs the CNI.
    pub async fn connect(lab: &'a RealLab) -> Result<Self> {
        let cluster = Self::attach(lab).await?;
        let initialized = async || {
            let object = lab.get("Cluster", CLUSTER).await?;
            ensure!(object.is("ControlPlaneInitialized"), "kubeadm init is not done");
            Ok(())
        };
        cluster.wait_unless_broken("the control plane", initialized).await?;
        let cni = repository().join("hack/cluster/cni.yaml").display().to_string();
        eventually("the CNI to be taken", async || cluster.kubectl(&["apply", "-f", &cni]).await).await?;
        lab.say("The control plane answers at its endpoint");
        Ok(cluster)
    }

    pub fn kubeconfig(&self) -> &Path {
        self.kubeconfig.path()
    }

    /// The admin's kubeconfig for someone whose connections to `address` are forwarded to the endpoint.
    pub fn kubeconfig_through(&self, address: SocketAddr) -> Result<String> {
        let mut config: Value = serde_saphyr::from_str(&fs::read_to_string(self.kubeconfig())?)?;
        config["clusters"][0]["cluster"]["server"] = json!(format!("https://{address}"));
        config["clusters"][0]["cluster"]["tls-server-name"] = json!("kubernetes");
        Ok(format!("{config:#}\n"))
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        let mut kubectl = command("kubectl");
        kubectl.env("KUBECONFIG", self.kubeconfig()).args(arguments);
        output(kubectl).await
    }

    /// Waits until there are `count` Machines, each Ready and up to date with a Ready Node, and no other Node.
    pub async fn wait_nodes(&self, count: usize) -> Result<Vec<Object>> {
        self.wait_nodes_that(count, "are Ready", |_| true).await
    }

    /// The same, and every Node passes `test`, which `what` describes.
    pub async fn wait_nodes_that(
        &self,
        count: usize,
        what: &str,
        test: impl Fn(&Object) -> bool,
    ) -> Result<Vec<Object>> {
        let settled = async || {
            let machines = self.management.list("Machine").await?;
            ensure!(machines.len() == count, "there are {} Machines", machines.len());
            for machine in &machines {
                let ready = machine.condition("Ready");
                ensure!(machine.is("Ready"), "the Machine {} says: {}", machine.name(), ready.message);
            }
            let nodes = self.list("Node").await?;
            let expected: BTreeSet<_> = machines.iter().map(|m| m.text("/status/nodeRef/name")).collect();
            let found: BTreeSet<_> = nodes.iter().map(Object::name).collect();
            ensure!(found == expected, "the Nodes are {found:?}, but the Machines' are {expected:?}");
            let lagging = nodes.iter().find(|node| !node.is("Ready") || !test(node));
            lagging.map_or(Ok(()), |node| Err(anyhow!("the Node {} does not", node.name())))?;
            Ok(nodes)
        };
        let nodes = self.wait_unless_broken(&format!("{count} Nodes that {what}"), settled).await?;
        for node in &nodes {
            self.ensure_containers_are_in_their_pods(node.name()).await?;
        }
        self.lab.say(&format!("All Nodes {what}, and each of the {count} has its Machine"));
        Ok(nodes)
    }

    /// Like [`eventually`], but gives up as soon as something is wrong that time will not mend.
    async fn wait_unless_broken<T>(&self, what: &str, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        eventually(what, async || match self.breakage().await {
            Some(breakage) => Ok(Err(anyhow!(breakage))),
            None => attempt().await.map(Ok),
        })
        .await?
    }

    async fn breakage(&self) -> Option<String> {
        let infrastructure = self.management.get("PveCluster", CLUSTER).await.ok()?;
        let failures = infrastructure.items("/status/recentFailures");
        if failures.iter().filter_map(|failure| failure["count"].as_u64()).sum::<u64>()
            > self.expected_failures
        {
            return Some(format!("a machine failed: {}", failures[0]));
        }
        self.management.get("Cluster", CLUSTER).await.ok().filter(|c| c.is("ControlPlaneInitialized"))?;
        self.list("Node").await.ok()?.iter().find_map(|node| {
            let expected = format!("proxmox://{}", self.lab.pve.vm_named(node.name())?.uuid()?);
            let found = node.text("/spec/providerID");
            (found != expected)
                .then(|| format!("{} has the provider ID {found:?}, not {expected}", node.name()))
        })
    }

    /// If containerd and the kubelet differ in their cgroup driver, Pods may run but escape their limits.
    async fn ensure_containers_are_in_their_pods(&self, node: &str) -> Result<()> {
        // After a reboot a Node is Ready before its Pods run again.
        let cgroups = eventually(&format!("{node} to run a container"), async || {
            let cgroups = self.lab.guest(node)?.shell(CONTAINER_CGROUPS).await?;
            Some(cgroups).filter(|cgroups| !cgroups.is_empty()).context("it runs none")
        })
        .await?;
        match cgroups.lines().find(|line| !line.contains(":/kubepods.slice/")) {
            Some(line) => {
                Err(anyhow!("{node} has the wrong cgroup driver: a container is outside its Pod, in {line}"))
            }
            None => Ok(()),
        }
    }
}

impl Deref for RealCluster<'_> {
    type Target = Kube;

    fn deref(&self) -> &Kube {
        &self.kube
    }
}
