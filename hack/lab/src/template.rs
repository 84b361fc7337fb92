//! Clusters made as a user makes them: from `templates/`, by `clusterctl generate cluster`.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use crate::light::TEMPLATE_VMID;
use crate::sandbox::{output, repository};
use crate::workload::Workload;
use crate::{Draft, Lab, parse_manifests};

pub(crate) const KUBERNETES_VERSION: &str = "v1.34.3";

#[must_use = "nothing is made until `generate` is called"]
pub struct Template<'a> {
    lab: &'a Lab,
    cluster: String,
    file: String,
    variables: BTreeMap<String, String>,
}

impl Lab {
    /// A cluster with one control-plane machine and no workers, from the default template.
    pub fn template(&self, cluster: &str) -> Template<'_> {
        let file = "cluster-template.yaml".to_owned();
        Template { lab: self, cluster: cluster.to_owned(), file, variables: BTreeMap::new() }
            .variable("KUBERNETES_VERSION", KUBERNETES_VERSION)
            .variable("TEMPLATE_VMID", TEMPLATE_VMID)
            .variable("VM_SSH_KEYS", "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAILab lab@example.com")
    }
}

impl Template<'_> {
    pub fn flavor(self, flavor: &str) -> Self {
        Self { file: format!("cluster-template-{flavor}.yaml"), ..self }
    }

    pub fn control_planes(self, count: u32) -> Self {
        self.variable("CONTROL_PLANE_MACHINE_COUNT", count)
    }

    pub fn workers(self, count: u32) -> Self {
        self.variable("WORKER_MACHINE_COUNT", count)
    }

    pub fn variable(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.insert(name.to_owned(), value.to_string());
        self
    }

    /// Starts an API server for the cluster to be, and drafts its objects.
    pub async fn generate(self) -> Result<Draft> {
        let workload = Workload::start().await?;
        let template = self.variable("CONTROL_PLANE_ENDPOINT_IP", workload.endpoint().ip());
        let mut objects = template.render().await?;
        objects.extend(workload.access_secrets(&template.cluster)?);
        objects.extend(workload.etcd_secrets(&template.cluster)?);
        template.lab.pve.connect(workload);
        Ok(Draft::new(template.lab, objects))
    }

    /// Drafts exactly what clusterctl prints, for guests that really run kubeadm.
    pub async fn generate_unchanged(self) -> Result<Draft> {
        Ok(Draft::unchanged(self.lab, self.render().await?))
    }

    async fn render(&self) -> Result<Vec<Value>> {
        let mut clusterctl = self.lab.clusterctl_command();
        clusterctl
            .args(["generate", "cluster", &self.cluster, "--target-namespace", self.lab.namespace()])
            .arg("--from")
            .arg(repository().join("templates").join(&self.file))
            .envs(&self.variables);
        parse_manifests(&output(clusterctl).await?)
    }
}

/// KubeadmControlPlane reaches etcd and the API server's certificate by forwarding a Pod's port, which takes a
/// kubelet. Told that etcd is external and when the certificate expires, it does neither.
pub(crate) fn do_without_kubelet(object: &mut Value) {
    let spec = match object["kind"].as_str() {
        Some("KubeadmControlPlane") => &mut object["spec"],
        Some("KubeadmControlPlaneTemplate") => &mut object["spec"]["template"]["spec"],
        _ => return,
    };
    spec["machineTemplate"]["metadata"]["annotations"]["machine.cluster.x-k8s.io/certificates-expiry"] =
        json!("2099-01-01T00:00:00Z");
    spec["kubeadmConfigSpec"]["clusterConfiguration"]["etcd"] = json!({ "external": {
        "endpoints": ["https://127.0.0.1:2379"],
        "caFile": "/etc/kubernetes/pki/etcd/ca.crt",
        "certFile": "/etc/kubernetes/pki/apiserver-etcd-client.crt",
        "keyFile": "/etc/kubernetes/pki/apiserver-etcd-client.key",
    }});
}
