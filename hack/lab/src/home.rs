//! A user's home folder, in which clusterctl finds Cluster API without a download.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::json;
use tempfile::TempDir;

use crate::object::loose_crd;
use crate::{Plane, command, repository};

pub struct Home {
    plane: Arc<Plane>,
    folder: TempDir,
}

impl Home {
    /// `core` is what clusterctl installs as Cluster API, beside its namespace. `providers` is a clusterctl.yaml that
    /// has only that list, or nothing.
    pub async fn new(plane: &Arc<Plane>, core: &str, providers: Option<&str>) -> Result<Self> {
        let home = Self { plane: plane.clone(), folder: TempDir::new()? };
        let version = fs::read_to_string(repository().join(".lab/capi/version"))?.trim().to_owned();
        let minor: u32 = version.split('.').nth(1).context("a version has dots")?.parse()?;
        let metadata = json!({
            "apiVersion": "clusterctl.cluster.x-k8s.io/v1alpha3",
            "kind": "Metadata",
            "releaseSeries": [{ "major": 1, "minor": minor, "contract": "v1beta2" }],
        });
        home.write(&format!("cluster-api/{version}/metadata.yaml"), &metadata.to_string())?;
        let components = format!("apiVersion: v1\nkind: Namespace\nmetadata: {{name: capi-system}}\n{core}");
        let core = home.write(&format!("cluster-api/{version}/core-components.yaml"), &components)?;
        let core = json!({ "name": "cluster-api", "type": "CoreProvider", "url": core });
        home.write(
            ".config/cluster-api/clusterctl.yaml",
            &format!("{}  - {core}\n", providers.unwrap_or("providers:\n")),
        )?;
        // clusterctl would download cert-manager, which we do not use, unless it can create these two kinds.
        plane
            .install_crds(["Issuer", "Certificate"].map(|kind| loose_crd("cert-manager.io/v1", kind)).into())
            .await?;
        Ok(home)
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn write(&self, name: &str, content: &str) -> Result<PathBuf> {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().context("a file has a folder")?)?;
        fs::write(&path, content)?;
        Ok(path)
    }

    /// One of the lab's programs as this user runs it, at home and with clusterctl on the PATH.
    pub fn command(&self, program: &str, arguments: &str) -> Command {
        let clusterctl = PathBuf::from(command("clusterctl").get_program());
        let mut command = command(program);
        command.current_dir(self.path()).env("HOME", self.path()).env("KUBECONFIG", self.plane.kubeconfig());
        command.env("PATH", env::join_paths(clusterctl.parent()).unwrap_or_default());
        command.args(arguments.split_whitespace());
        command
    }
}
