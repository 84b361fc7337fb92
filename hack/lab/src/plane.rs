//! A management cluster.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::api_server::ApiServer;
use crate::object::read_manifests;
use crate::process::Process;
use crate::sandbox::{command, repository};
use crate::{Kube, Object, capi, eventually};

pub(crate) const PROVIDER_NAMESPACE: &str = "capve-system";
pub(crate) const PROVIDER_ACCOUNT: &str = "capve-manager";

pub struct Plane {
    managers: Option<capi::Managers>,
    controller_manager: Process,
    server: ApiServer,
}

impl Plane {
    /// The one that scenarios share, each in a namespace.
    pub(crate) async fn shared() -> Result<Arc<Self>> {
        static SHARED: OnceCell<Arc<Plane>> = OnceCell::const_new();
        SHARED.get_or_try_init(Self::start).await.cloned()
    }

    /// Kubernetes, the provider's CRDs, RBAC and admission policy, and Cluster API at work.
    pub async fn start() -> Result<Arc<Self>> {
        let server = with_provider().await?;
        let managers = Some(capi::Managers::start(&server).await?);
        Self::around(server, managers)
    }

    /// The same without Cluster API's managers and webhooks, for callers that play their part.
    pub async fn start_without_managers() -> Result<Arc<Self>> {
        Self::around(with_provider().await?, None)
    }

    /// Kubernetes and Cluster API at work, and nothing of the provider but its empty namespace.
    pub async fn start_without_provider() -> Result<Arc<Self>> {
        let server = api_server().await?;
        server.admin.create_namespace(PROVIDER_NAMESPACE).await?;
        install_crds(&server.admin, capi::crds()?).await?;
        let managers = Some(capi::Managers::start(&server).await?);
        Self::around(server, managers)
    }

    /// Kubernetes alone, for callers that install the rest.
    pub async fn start_bare() -> Result<Arc<Self>> {
        Self::around(api_server().await?, None)
    }

    /// The controller manager comes last, because its garbage collector looks for new kinds only every 30 s.
    fn around(server: ApiServer, managers: Option<capi::Managers>) -> Result<Arc<Self>> {
        let controller_manager = Process::spawn(
            &format!("{}-controller-manager", server.name),
            command("kube-controller-manager").arg("--kubeconfig").arg(server.admin_kubeconfig_file()).args(
                [
                    "--controllers=garbagecollector,namespace,clusterrole-aggregation",
                    "--leader-elect=false",
                    "--secure-port=0",
                    "--kube-api-qps=200",
                    "--kube-api-burst=400",
                ],
            ),
        )?;
        Ok(Arc::new(Self { managers, controller_manager, server }))
    }

    pub fn admin(&self) -> &Kube {
        &self.server.admin
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    /// The file with the admin's kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.server.admin_kubeconfig_file()
    }

    /// The admin's kubeconfig for someone whose connections to `address` are forwarded here.
    pub fn kubeconfig_through(&self, address: SocketAddr) -> Result<String> {
        self.server.admin_kubeconfig(address)
    }

    /// A kubeconfig with the rights that a release gives the provider, and no more.
    pub async fn provider_kubeconfig(&self) -> Result<String> {
        let token = self.admin().in_namespace(PROVIDER_NAMESPACE).token(PROVIDER_ACCOUNT).await?;
        Ok(self.server.token_kubeconfig(&token))
    }

    /// Creates CRDs and waits until they are served.
    pub async fn install_crds(&self, crds: Vec<Value>) -> Result<()> {
        install_crds(self.admin(), crds).await
    }

    pub(crate) fn name(&self) -> &str {
        &self.server.name
    }

    pub(crate) fn processes(&self) -> impl Iterator<Item = &Process> {
        let managers = self.managers.iter().flat_map(|managers| &managers.processes);
        [&self.server.process, &self.controller_manager].into_iter().chain(managers)
    }
}

async fn api_server() -> Result<ApiServer> {
    // Some distributions turn this on, and it asks more of whoever sets an owner reference.
    ApiServer::start("management", &["--enable-admission-plugins=OwnerReferencesPermissionEnforcement"]).await
}

async fn with_provider() -> Result<ApiServer> {
    let capi_crds = tokio::task::spawn_blocking(capi::crds);
    let server = api_server().await?;
    server.admin.create_namespace(PROVIDER_NAMESPACE).await?;
    install_crds(&server.admin, [read_manifests(&repository().join("crds"))?, capi_crds.await??].concat())
        .await?;
    for file in ["rbac.yaml", "admission.yaml"] {
        for object in read_manifests(&repository().join("hack/release").join(file))? {
            server.admin.create(&object).await?;
        }
    }
    Ok(server)
}

pub(crate) async fn install_crds(admin: &Kube, crds: Vec<Value>) -> Result<()> {
    let mut kinds = Vec::new();
    for mut crd in crds {
        // `clusterctl init` would add this label, and `clusterctl move` leaves kinds without it behind.
        crd["metadata"]["labels"]["clusterctl.cluster.x-k8s.io"] = json!("");
        admin.create(&crd).await?;
        kinds.push(Object(crd).text("/spec/names/kind").to_owned());
    }
    for kind in &kinds {
        eventually(&format!("{kind} to be served"), async || admin.list(kind).await).await?;
    }
    Ok(())
}
