//! Installing Cluster API and capve in the management cluster, with clusterctl and the release that this binary carries.

use std::{
    env, fs,
    io::{ErrorKind, stderr},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::cli::{
    ask::{Ask, Stop},
    management::{self, Management},
    store::{Kind, Store, name_of},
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
    /// Each one's name for a person, and the flag with which clusterctl installs it.
    providers: Vec<(String, &'static str)>,
    image: String,
}

/// A provider's name for a person and for clusterctl, one of its CRDs, and the flag that installs it.
type Provider = (&'static str, &'static str, &'static str, &'static str);

const CORE: Provider = ("Cluster API", "cluster-api", "clusters.cluster.x-k8s.io", "--core=cluster-api");
const NEEDED: [Provider; 3] = [
    CORE,
    (
        "its kubeadm bootstrap provider",
        "bootstrap-kubeadm",
        "kubeadmconfigs.bootstrap.cluster.x-k8s.io",
        "--bootstrap=kubeadm",
    ),
    (
        "its kubeadm control-plane provider",
        "control-plane-kubeadm",
        "kubeadmcontrolplanes.controlplane.cluster.x-k8s.io",
        "--control-plane=kubeadm",
    ),
];
const CAPVE: Provider =
    ("capve", "infrastructure-pve", "pvemachines.infrastructure.cluster.x-k8s.io", "--infrastructure=pve");
const IPAM: Provider = (
    "the in-cluster IPAM provider",
    "ipam-in-cluster",
    "inclusterippools.ipam.cluster.x-k8s.io",
    "--ipam=in-cluster",
);
const CRD: Kind<'_> = ("apiextensions.k8s.io/v1", "CustomResourceDefinition");
/// clusterctl's record of a provider, which it writes once all of that provider is made.
const RECORD: Kind<'_> = ("clusterctl.cluster.x-k8s.io/v1alpha3", "Provider");

impl Missing {
    /// Without a `store`, all of them.
    pub async fn find(
        store: Option<&Store>,
        needs_ipam: bool,
        image: Option<&str>,
        ask: Ask,
    ) -> Result<Self, Stop> {
        let mut wanted: Vec<_> =
            NEEDED.into_iter().chain([CAPVE]).chain(needs_ipam.then_some(IPAM)).collect();
        if let Some(store) = store {
            wanted = lacking(&store.within(None), wanted).await?;
        }
        let image = match image.or(RELEASED_IMAGE) {
            _ if !wanted.contains(&CAPVE) => String::new(),
            Some(image) => image.to_owned(),
            None => {
                ask.text("The image of capve's manager, from `make image`:", "--image", None, image_name)?
            }
        };
        if !wanted.is_empty() {
            run(Command::new("clusterctl").arg("--help").stdout(Stdio::null()))?;
        }
        let named = |provider: Provider| match provider {
            CAPVE => (format!("capve {VERSION} ({image})"), provider.3),
            (name, .., flag) => (name.to_owned(), flag),
        };
        Ok(Self { providers: wanted.into_iter().map(named).collect(), image })
    }

    pub fn names(&self) -> Vec<String> {
        self.providers.iter().map(|(name, _)| name.clone()).collect()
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
        init.arg("init").arg("--config").arg(config.path()).args(management.clusterctl_flags());
        init.args(self.providers.iter().map(|(_, flag)| flag));
        // All that it prints there is advice to generate a cluster by hand.
        run(init.stdout(Stdio::null()))
    }

    /// Writes the release as a provider repository. Gives a copy of the user's clusterctl.yaml that names it.
    fn write_repository(&self, folder: &Path) -> Result<NamedTempFile, Box<dyn std::error::Error>> {
        let release = folder.join("infrastructure-pve").join(VERSION);
        let components = release.join("infrastructure-components.yaml");
        fs::create_dir_all(&release)?;
        fs::write(release.join("metadata.yaml"), METADATA[0])?;
        let image = format!("image: {}", json!(self.image));
        fs::write(&components, COMPONENTS.join("\n---\n").replace("image: CAPVE_IMAGE", &image))?;

        let mut config = users_config()?;
        let mut providers = config["providers"].as_array().cloned().unwrap_or_default();
        providers.retain(|provider| provider["name"] != "pve");
        providers.push(json!({ "name": "pve", "type": "InfrastructureProvider", "url": components }));
        config["providers"] = providers.into();
        // Only its owner can read this file, which may hold the user's tokens.
        let file = NamedTempFile::with_suffix_in(".yaml", folder)?;
        fs::write(&file, config.to_string())?;
        Ok(file)
    }
}

async fn lacking(cluster: &Store, wanted: Vec<Provider>) -> Result<Vec<Provider>, Stop> {
    let has_clusterctl = match cluster.get(CRD, "providers.clusterctl.cluster.x-k8s.io").await {
        // Someone who may not read CRDs could install none either.
        Err(management::Error::Refused(status)) if status.code == 403 => return Ok(Vec::new()),
        found => found?.is_some(),
    };
    let (records, mut lacking) = (cluster.list(RECORD, "").await?, Vec::new());
    for provider @ (_, id, crd, _) in wanted {
        let is_half_made = |crd: Value| {
            has_clusterctl
                && crd["metadata"]["labels"]["cluster.x-k8s.io/provider"] == id
                && records.iter().all(|record| name_of(record) != id)
        };
        lacking.extend(cluster.get(CRD, crd).await?.is_none_or(is_half_made).then_some(provider));
    }
    // clusterctl would install a second Cluster API over one that it has no record of.
    match lacking.first() {
        Some((name, ..)) if !has_clusterctl && !lacking.contains(&CORE) => {
            Err(format!("clusterctl did not install Cluster API here, so install {name} in the way that it was, and run this again").into())
        }
        _ => Ok(lacking),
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
    // Each cluster gets a Secret of its own, so no other program needs a token or the password.
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("PROXMOX_")) {
        command.env_remove(name);
    }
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
