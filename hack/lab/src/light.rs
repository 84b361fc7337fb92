//! Clusters without a control plane provider, and single machines with ready-made bootstrap data. They start no
//! process, which makes them the choice for scenarios that are not about KubeadmControlPlane or the templates.

use anyhow::Result;
use serde_json::{Value, json};

use crate::workload::{Workload, cluster_secret};
use crate::{Draft, Lab};

pub(crate) const TEMPLATE_VMID: u32 = 9000;
const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";

impl Lab {
    /// A Cluster and a PveCluster called `name`, which uses the Secret `<name>-credentials`.
    pub async fn light_cluster(&self, name: &str) -> Result<Draft> {
        let workload = Workload::shared().await?;
        let endpoint = json!({ "host": workload.endpoint().ip(), "port": workload.endpoint().port() });
        let credentials = format!("{name}-credentials");
        let mut objects = vec![
            self.pve.credentials(&credentials),
            ours(
                "PveCluster",
                name,
                json!({ "controlPlaneEndpoint": endpoint, "credentialsRef": { "name": credentials } }),
            ),
            core("Cluster", name, json!({ "infrastructureRef": reference("PveCluster", name) })),
        ];
        objects.extend(workload.access_secrets(name)?);
        self.pve.connect(workload);
        Ok(Draft::new(self, objects))
    }

    /// A Machine and a PveMachine called `name` in a light cluster, with the Secret `<cluster>-<name>` as their
    /// bootstrap data.
    pub fn machine(&self, cluster: &str, name: &str) -> Draft {
        let workload = self.pve.last_workload().expect("a machine is drafted after its cluster");
        let data = json!({ "format": "cloud-config", "value": join_data(&workload) });
        let machine = json!({
            "clusterName": cluster,
            "version": crate::template::KUBERNETES_VERSION,
            "bootstrap": { "dataSecretName": format!("{cluster}-{name}") },
            "infrastructureRef": reference("PveMachine", name),
        });
        let objects = vec![
            cluster_secret(cluster, name, data),
            ours("PveMachine", name, json!({ "source": { "template": { "vmid": TEMPLATE_VMID } } })),
            core("Machine", name, machine),
        ];
        Draft::new(self, objects)
    }
}

fn core(kind: &str, name: &str, spec: Value) -> Value {
    json!({ "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": kind, "metadata": { "name": name }, "spec": spec })
}

fn ours(kind: &str, name: &str, spec: Value) -> Value {
    json!({ "apiVersion": format!("{INFRASTRUCTURE}/v1alpha1"), "kind": kind, "metadata": { "name": name }, "spec": spec })
}

fn reference(kind: &str, name: &str) -> Value {
    json!({ "apiGroup": INFRASTRUCTURE, "kind": kind, "name": name })
}

/// In the shape of the kubeadm bootstrap provider's data for a worker.
fn join_data(workload: &Workload) -> String {
    include_str!("join.cloud-config").replace("ENDPOINT", &workload.endpoint().to_string())
}
