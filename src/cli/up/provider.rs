//! Installing Cluster API and capve in the management cluster, with clusterctl and the release that this binary carries.

use std::{
    env, fs,
    io::{ErrorKind, stderr},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    api::GROUP,
    cli::{
        ask::{Ask, Stop},
        management::Management,
        store::Store,
    },
};

macro_rules! repository_files {
    ($($path:literal),*) => { [$(include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/", $path))),*] };
}

const VERSION: &str = concat!("v", env!("CARGO_PKG_VERSION"));
/// The release workflow names the image that it publishes. Any other build has none.
const RELEASED_IMAGE: Option<&str> = option_env!("CAPVE_IMAGE");
const METADATA: [&str; 1] = repository_files!("hack/release/metadata.yaml");
const COMPONENTS: [&str; 10] = repository_files!(
    "crds/pveclusters.yaml",
    "crds/pveclustertemplates.yaml",
    "crds/pvemachinepools.yaml",
    "crds/pvemachinepooltemplates.yaml",
    "crds/pvemachines.yaml",
    "crds/pvemachinetemplates.yaml",
    "hack/release/manager.yaml",
    "hack/release/rbac.yaml",
    "hack/release/admission.yaml",
    "hack/release/autoscaler.yaml"
);
pub(super) const KIND_CLUSTER: &str = "capve";

/// The providers that the management cluster lacks.
#[derive(Debug, PartialEq)]
pub(super) struct Missing {
    core: bool,
    /// With the manager's image.
    capve: Option<String>,
    ipam: bool,
}

impl Missing {
    /// Without a `store`, all of them.
    pub async fn find(
        store: Option<&Store>,
        needs_ipam: bool,
        image: Option<&str>,
        ask: Ask,
    ) -> Result<Self, Stop> {
        let lacks = async |name: &str| -> Result<bool, Stop> {
            let Some(store) = store else { return Ok(true) };
            let kinds = store.client.list_api_groups().await.map_err(crate::cli::management::Error::from)?;
            let (plural, group) = name.split_once('.').unwrap_or_default();
            let versions =
                kinds.groups.iter().filter(|found| found.name == group).flat_map(|found| &found.versions);
            for version in versions {
                let served = store.client.list_api_group_resources(&version.group_version).await;
                if served.is_ok_and(|served| served.resources.iter().any(|resource| resource.name == plural))
                {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        let core = lacks("clusters.cluster.x-k8s.io").await?;
        let ipam = needs_ipam && lacks("inclusterippools.ipam.cluster.x-k8s.io").await?;
        let capve = match image.or(RELEASED_IMAGE) {
            _ if !lacks(&format!("pvemachines.{GROUP}")).await? => None,
            Some(image) => Some(image.to_owned()),
            None => Some(ask.text(
                "The image of capve's manager, from `make image`:",
                "--image",
                None,
                image_name,
            )?),
        };
        let missing = Self { core, capve, ipam };
        if !missing.names().is_empty() {
            // clusterctl would install a second Cluster API over one that it has no record of.
            if !core && lacks("providers.clusterctl.cluster.x-k8s.io").await? {
                let names = missing.names().join(" and ");
                return Err(format!("clusterctl did not install Cluster API here, so install {names} in the way that it was, and run this again").into());
            }
            run(Command::new("clusterctl").arg("--help").stdout(Stdio::null()))?;
        }
        Ok(missing)
    }

    pub fn names(&self) -> Vec<String> {
        let core = self.core.then(|| "Cluster API".to_owned());
        let capve = self.capve.as_ref().map(|image| format!("capve {VERSION} ({image})"));
        [core, capve, self.ipam.then(|| "the in-cluster IPAM provider".into())]
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn install(&self, management: &Management) -> Result<(), Stop> {
        if self.names().is_empty() {
            return Ok(());
        }
        let folder = TempDir::new().map_err(|error| format!("cannot make a temporary folder: {error}"))?;
        let config = self
            .write_repository(folder.path())
            .map_err(|error| format!("cannot write clusterctl's files: {error}"))?;
        let mut init = Command::new("clusterctl");
        init.arg("init").arg("--config").arg(config).args(management.clusterctl_flags());
        init.args(self.capve.iter().map(|_| "--infrastructure=pve"))
            .args(self.ipam.then_some("--ipam=in-cluster"));
        // Each cluster gets a Secret of its own, so neither token nor password belongs in the install.
        for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("PROXMOX_")) {
            init.env_remove(name);
        }
        // All that it prints there is advice to generate a cluster by hand.
        run(init.stdout(Stdio::null()))
    }

    /// Writes the release as a provider repository. Gives a copy of the user's clusterctl.yaml that names it.
    fn write_repository(&self, folder: &Path) -> Result<PathBuf, Box<dyn std::error::Error>> {
        let release = folder.join("infrastructure-pve").join(VERSION);
        let (components, config_file) =
            (release.join("infrastructure-components.yaml"), folder.join("clusterctl.yaml"));
        fs::create_dir_all(&release)?;
        fs::write(release.join("metadata.yaml"), METADATA[0])?;
        let image = format!("image: {}", json!(self.capve.as_deref().unwrap_or_default()));
        fs::write(&components, COMPONENTS.join("\n---\n").replace("image: CAPVE_IMAGE", &image))?;

        let mut config = users_config()?;
        let mut providers = config["providers"].as_array().cloned().unwrap_or_default();
        providers.retain(|provider| provider["name"] != "pve");
        providers.push(json!({ "name": "pve", "type": "InfrastructureProvider", "url": components }));
        config["providers"] = providers.into();
        fs::write(&config_file, config.to_string())?;
        Ok(config_file)
    }
}

/// What clusterctl would have read: it may name mirrors, or other releases of Cluster API.
fn users_config() -> Result<Value, String> {
    let home = env::home_dir().unwrap_or_default();
    let usual = [".config", "Library/Application Support", "AppData/Local"].map(|folder| home.join(folder));
    let folders = env::var_os("XDG_CONFIG_HOME").map_or(usual.into(), |folder| vec![PathBuf::from(folder)]);
    let folders =
        folders.into_iter().map(|folder| folder.join("cluster-api")).chain([home.join(".cluster-api")]);
    let Some(path) = folders.map(|folder| folder.join("clusterctl.yaml")).find(|path| path.is_file()) else {
        return Ok(json!({}));
    };
    // A parser's error would quote the file, which may hold tokens.
    let config = fs::read_to_string(&path)
        .ok()
        .and_then(|text| serde_saphyr::from_str::<Option<serde_json::Map<_, _>>>(&text).ok());
    config
        .map(|config| config.unwrap_or_default().into())
        .ok_or_else(|| format!("{} is not a YAML mapping", path.display()))
}

pub(super) fn image_name(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    let is_name =
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "._:/@-[]".contains(c));
    is_name.then(|| text.into()).ok_or("must be an image's name, such as registry.example.com/capve:v0.1.0")
}

/// kind makes the new cluster the current context of the kubeconfig.
pub(super) fn start_kind(management: &Management) -> Result<(), Stop> {
    let mut kind = Command::new("kind");
    run(kind
        .args(["create", "cluster", "--name", KIND_CLUSTER])
        .args(management.clusterctl_flags())
        .stdout(stderr()))
}

fn run(command: &mut Command) -> Result<(), Stop> {
    let program = command.get_program().to_string_lossy().into_owned();
    match command.stdin(Stdio::null()).status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => {
            Err(format!("{program} failed ({status}); mend what it says above, and run this again").into())
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(format!("{program} is needed, and is not on PATH: install it").into())
        }
        Err(error) => Err(format!("cannot run {program}: {error}").into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_binary_carries_every_crd() {
        let crds = COMPONENTS.iter().filter(|file| file.contains("kind: CustomResourceDefinition"));
        assert_eq!(crds.count(), crate::api::crds::all().len());
    }
}
