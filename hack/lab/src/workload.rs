//! A real API server that stands for a workload cluster, and what kubeadm and the kubelet would write to it.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use pve_sim::Joined;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::Kube;
use crate::api_server::ApiServer;
use crate::pki::Identity;

pub(crate) struct Workload {
    server: ApiServer,
    shared: bool,
}

impl Workload {
    /// For clusters without a control plane provider. Cluster API finds their Nodes by providerID and minds no
    /// others, so they can all use one server.
    pub async fn shared() -> Result<Arc<Self>> {
        static SHARED: OnceCell<Arc<Workload>> = OnceCell::const_new();
        let start = async || Ok(Arc::new(Self { server: api_server().await?, shared: true }));
        SHARED.get_or_try_init(start).await.cloned()
    }

    pub async fn start() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { server: api_server().await?, shared: false }))
    }

    pub fn admin(&self) -> &Kube {
        &self.server.admin
    }

    pub fn endpoint(&self) -> SocketAddr {
        self.server.address
    }

    /// This server's CA, and a kubeconfig. KubeadmControlPlane would make the latter, but only after Cluster API
    /// has missed it once and settled down to wait 30 s.
    pub fn access_secrets(&self, cluster: &str) -> Result<[Value; 2]> {
        let Identity { certificate, key } = self.server.authority.identity();
        let kubeconfig = self.server.admin_kubeconfig(self.endpoint())?;
        Ok([
            cluster_secret(cluster, "ca", json!({ "tls.crt": certificate, "tls.key": key })),
            cluster_secret(cluster, "kubeconfig", json!({ "value": kubeconfig })),
        ])
    }

    /// What KubeadmControlPlane wants of a cluster whose etcd is external. It never connects with them.
    pub fn etcd_secrets(&self, cluster: &str) -> Result<[Value; 2]> {
        let (ca, client) = (self.server.authority.identity(), self.server.authority.admin()?);
        let client = json!({ "tls.crt": client.certificate, "tls.key": client.key });
        Ok([
            cluster_secret(cluster, "etcd", json!({ "tls.crt": ca.certificate })),
            cluster_secret(cluster, "apiserver-etcd-client", client),
        ])
    }

    /// Whether a guest's bootstrap data points it at this cluster.
    pub fn is_target_of(&self, guest: &Joined) -> bool {
        guest.user_data.contains(&self.endpoint().ip().to_string())
    }

    pub async fn register(&self, guest: &Joined) -> Result<()> {
        let name = if self.shared { format!("{}-{}", guest.name, guest.uuid) } else { guest.name.clone() };
        // In an Ignition config, files are URLs.
        let data = guest.user_data.replace("%20", " ").replace("%3A", ":");
        let is_first = data.contains("kubeadm init");
        let is_control_plane = is_first || data.contains("controlPlane:");
        let system = self.admin().in_namespace("kube-system");

        if is_control_plane {
            for component in ["kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
                let pod = system.create(&static_pod(component, &name)).await?;
                let running =
                    json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] });
                system.patch_status("Pod", pod.name(), running).await?;
            }
        }
        if is_first {
            system.create(&kubeadm_config()).await?;
        }
        system.create(&node(&name, guest, is_control_plane)).await?;
        Ok(())
    }
}

async fn api_server() -> Result<ApiServer> {
    // No controller manager runs here to make ServiceAccounts or to lift the taint of a new Node.
    ApiServer::start("workload", &["--disable-admission-plugins=ServiceAccount,TaintNodesByCondition"]).await
}

/// Cluster API sees only Secrets that carry their cluster's label.
pub(crate) fn cluster_secret(cluster: &str, purpose: &str, data: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "type": "cluster.x-k8s.io/secret",
        "metadata": { "name": format!("{cluster}-{purpose}"), "labels": { "cluster.x-k8s.io/cluster-name": cluster } },
        "stringData": data,
    })
}

fn node(name: &str, guest: &Joined, is_control_plane: bool) -> Value {
    let now = jiff::Timestamp::now().to_string();
    let conditions =
        [("Ready", "True"), ("MemoryPressure", "False"), ("DiskPressure", "False"), ("PIDPressure", "False")]
            .map(|(type_, status)| json!({ "type": type_, "status": status, "lastTransitionTime": now }));
    let addresses: Vec<_> =
        guest.addresses.iter().map(|address| json!({ "type": "InternalIP", "address": address })).collect();
    let mut node = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": { "name": name },
        "status": { "conditions": conditions, "addresses": addresses, "nodeInfo": { "systemUUID": guest.uuid } },
    });
    if guest.user_data.contains("provider-id") {
        node["spec"]["providerID"] = json!(format!("proxmox://{}", guest.uuid));
    }
    if is_control_plane {
        node["metadata"]["labels"]["node-role.kubernetes.io/control-plane"] = json!("");
        node["spec"]["taints"] =
            json!([{ "key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule" }]);
    }
    node
}

fn static_pod(component: &str, node: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": format!("{component}-{node}"),
            "labels": { "tier": "control-plane", "component": component },
            "annotations": { "kubernetes.io/config.mirror": component },
        },
        "spec": { "nodeName": node, "containers": [{ "name": component, "image": component }] },
    })
}

/// KubeadmControlPlane calls a cluster initialised once this exists.
fn kubeadm_config() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": { "name": "kubeadm-config" },
        "data": { "ClusterConfiguration": "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n" },
    })
}
