//! Installs Cluster API and capve in a real cluster, as Pods.

use std::process::Command;

use anyhow::Result;
use pve_sim::{TOKEN_ID, TOKEN_SECRET};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::network::PROXMOX_HOST;
use super::{Network, RealCluster};
use crate::demo::forward;
use crate::pki::Authority;
use crate::plane::{PROVIDER_NAMESPACE, install_crds};
use crate::{capi, output, parse_manifests, repository};

const CAPI_NAMESPACE: &str = "capi-system";
const PROXMOX_PORT: u16 = 8006;

impl RealCluster<'_> {
    /// Returns when all four Deployments are available. Pods reach Proxmox until the result is dropped.
    pub async fn install_managers(&self) -> Result<AbortOnDropHandle<()>> {
        let listener = TcpListener::bind((Network::GATEWAY, PROXMOX_PORT)).await?;
        let proxmox = AbortOnDropHandle::new(tokio::spawn(forward(listener, self.lab.pve.server().addr())));

        let (ours, objects): (Vec<_>, Vec<_>) = self
            .release()
            .await?
            .into_iter()
            .partition(|object| object["kind"] == "CustomResourceDefinition");
        install_crds(self, [capi::crds()?, ours].concat()).await?;
        for object in &objects {
            self.create(object).await?;
        }
        let (system, authority) = (self.create_namespace(CAPI_NAMESPACE).await?, Authority::new("webhooks")?);
        for manager in capi::MANAGERS {
            for object in capi_manager(manager, &authority)? {
                system.create(&object).await?;
            }
        }

        let deployments = capi::MANAGERS.map(|manager| (CAPI_NAMESPACE, manager));
        for (namespace, name) in deployments.into_iter().chain([(PROVIDER_NAMESPACE, "capve-manager")]) {
            let kube = self.in_namespace(namespace);
            kube.wait("Deployment", name, "to be Available", |deployment| deployment.is("Available")).await?;
        }
        Ok(proxmox)
    }

    /// The components that `make release` writes, with their variables filled in by clusterctl.
    async fn release(&self) -> Result<Vec<Value>> {
        let dist = TempDir::new()?;
        let mut script = Command::new(repository().join("hack/release/release.sh"));
        script.env("DIST", dist.path()).env("IMAGE", "registry.lab.test/capve:lab");
        let entry: Value = serde_saphyr::from_str(&output(script).await?)?;

        let mut clusterctl = self.lab.clusterctl_command();
        clusterctl
            .args(["generate", "yaml", "--from", entry["providers"][0]["url"].as_str().unwrap_or_default()])
            .env("PROXMOX_URL", format!("https://{PROXMOX_HOST}:{PROXMOX_PORT}"))
            .env("PROXMOX_TOKEN", TOKEN_ID)
            .env("PROXMOX_SECRET", TOKEN_SECRET)
            .env("PROXMOX_CA", self.lab.pve.server().ca_pem());
        parse_manifests(&output(clusterctl).await?)
    }
}

/// One of Cluster API's managers as the cluster's admin, with a certificate from the lab in place of cert-manager's.
fn capi_manager(name: &str, authority: &Authority) -> Result<Vec<Value>> {
    let serving = authority.server(&format!("{name}.{CAPI_NAMESPACE}.svc"))?;
    let (metadata, labels) = (json!({ "name": name }), json!({ "app": name }));
    let pod = json!({
        "serviceAccountName": name,
        "tolerations": [{ "key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule" }],
        "containers": [{
            "name": "manager",
            "image": format!("registry.lab.test/{name}:lab"),
            "args": capi::FLAGS,
            "readinessProbe": { "httpGet": { "path": "/readyz", "port": 9440 }, "periodSeconds": 2 },
            "volumeMounts": [{ "name": "certificate", "mountPath": "/tmp/k8s-webhook-server/serving-certs" }],
        }],
        "volumes": [{ "name": "certificate", "secret": { "secretName": name } }],
    });
    let mut objects = vec![
        json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata }),
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": metadata,
            "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin" },
            "subjects": [{ "kind": "ServiceAccount", "name": name, "namespace": CAPI_NAMESPACE }],
        }),
        json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": metadata,
            "stringData": { "tls.crt": serving.certificate, "tls.key": serving.key },
        }),
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": metadata,
            "spec": { "selector": labels, "ports": [{ "port": 443, "targetPort": 9443 }] },
        }),
        json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": metadata,
            "spec": {
                "selector": { "matchLabels": labels },
                "template": { "metadata": { "labels": labels }, "spec": pod },
            },
        }),
    ];
    let locate =
        |path: &str| json!({ "service": { "namespace": CAPI_NAMESPACE, "name": name, "path": path } });
    objects.extend(capi::webhooks(name, authority, locate)?);
    Ok(objects)
}
