//! Cluster API's own three managers, with their CRDs and webhooks.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::try_join_all;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::api_server::{ApiServer, listening};
use crate::object::read_manifests;
use crate::pki::Authority;
use crate::process::Process;
use crate::sandbox::{command, free_port, repository};

pub(crate) const MANAGERS: [&str; 3] = ["capi-core", "capi-bootstrap", "capi-control-plane"];
pub(crate) const FLAGS: [&str; 3] = [
    "--diagnostics-address=0",
    "--feature-gates=ClusterTopology=true,MachinePool=true,KubeadmBootstrapFormatIgnition=true",
    "--skip-crd-migration-phases=StorageVersionMigration,CleanupManagedFields",
];

fn manifests(manager: &str) -> PathBuf {
    repository().join(".lab/capi/manifests").join(manager)
}

/// The CRDs with their contract label, and with only the stored version, which needs no conversion webhook.
pub(crate) fn crds() -> Result<Vec<Value>> {
    let mut crds = Vec::new();
    for manager in MANAGERS {
        crds.extend(read_manifests(&manifests(manager).join("crds"))?);
    }
    for crd in &mut crds {
        crd["metadata"]["labels"]["cluster.x-k8s.io/v1beta2"] = json!("v1beta2");
        if let Some(versions) = crd["spec"]["versions"].as_array_mut() {
            versions.retain(|version| version["storage"] == true);
        }
    }
    Ok(crds)
}

pub(crate) struct Managers {
    pub processes: Vec<Process>,
    _certificates: TempDir,
}

impl Managers {
    pub async fn start(server: &ApiServer) -> Result<Self> {
        let (certificates, serving) = (TempDir::new()?, server.authority.server("localhost")?);
        fs::write(certificates.path().join("tls.crt"), serving.certificate)?;
        fs::write(certificates.path().join("tls.key"), serving.key)?;
        let processes =
            try_join_all(MANAGERS.map(|manager| start(server, manager, certificates.path()))).await?;
        Ok(Self { processes, _certificates: certificates })
    }
}

/// A manager's webhook configurations. `locate` turns a webhook's path into its `clientConfig`.
pub(crate) fn webhooks(manager: &str, ca: &Authority, locate: impl Fn(&str) -> Value) -> Result<Vec<Value>> {
    let mut configurations = read_manifests(&manifests(manager).join("webhooks.yaml"))?;
    for configuration in &mut configurations {
        configuration["metadata"]["name"] = json!(manager);
        for webhook in configuration["webhooks"].as_array_mut().into_iter().flatten() {
            let mut client = locate(webhook["clientConfig"]["service"]["path"].as_str().unwrap_or_default());
            client["caBundle"] = json!(BASE64_STANDARD.encode(ca.identity().certificate));
            webhook["clientConfig"] = client;
            webhook["timeoutSeconds"] = json!(30);
        }
    }
    Ok(configurations)
}

async fn start(server: &ApiServer, manager: &str, certificates: &Path) -> Result<Process> {
    let port = free_port();
    let locate = |path: &str| json!({ "url": format!("https://127.0.0.1:{port}{path}") });
    for configuration in webhooks(manager, &server.authority, locate)? {
        server.admin.create(&configuration).await?;
    }

    let process = Process::spawn(
        &format!("{}-{manager}", server.name),
        command(manager)
            .env("KUBECONFIG", server.admin_kubeconfig_file())
            .arg("--webhook-cert-dir")
            .arg(certificates)
            .args([&format!("--webhook-port={port}"), "--health-addr=0"])
            .args(FLAGS),
    )?;
    process.wait_until_serving(async || listening(port).await).await?;
    Ok(process)
}
