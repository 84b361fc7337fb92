//! What a stock image is given to become a baked template, and the name of the result.

use sha2::{Digest, Sha256};

use super::{
    description::Blueprint,
    design::Design,
    node::{Node, list, map},
    objects::guest::{self, Setup},
    yaml,
};
use crate::bootstrap::WRITE_SENTINEL;

const SEAL: &str = "/usr/local/sbin/capve-seal";
/// Where the guest leaves the exit status of its sealing, and what that printed.
pub(crate) const SEAL_STATUS: &str = "/run/capve-sealed";
pub(crate) const SEAL_LOG: &str = "/run/capve-seal.log";

impl Blueprint {
    /// The cloud-config that installs Kubernetes as this cluster's machines would, and then seals the guest.
    pub(crate) fn bake_data(&self) -> String {
        // Nothing else of the cluster gets in, so that clusters share their templates.
        let design = Design::from(&Self { downloads: self.downloads.clone(), ..Self::default() });
        let version = &self.kubernetes_version;
        let pull = format!("kubeadm config images pull --kubernetes-version {version} || exit 1");
        let finish = Setup {
            commands: vec![
                pull.into(),
                format!("systemd-run --quiet --no-block {SEAL} || exit 1").into(),
                WRITE_SENTINEL.into(),
            ],
            ..Setup::script(SEAL, include_str!("scripts/seal.sh"), "")
        };
        let Setup { files, commands } =
            guest::downloads(&design).then(guest::install_kubernetes(version)).then(finish);
        let config = map! {
            // Without a list of users, cloud-init would add the image's default one, which machines do not have.
            "users": list![map! { "name": "root" }],
            "write_files": Node::list(files),
            "runcmd": Node::list(commands),
        };
        format!("#cloud-config\n{}", yaml::document(&config))
    }

    /// The name of the template for this cluster. It changes with all that goes into the template, and with the
    /// resource pool, since a token that is confined to a pool can clone only what is in it.
    pub(crate) fn baked_name(&self) -> String {
        let inputs = serde_json::json!([self.source, self.bake_data(), self.proxmox.resource_pool]);
        let digest = Sha256::digest(inputs.to_string());
        format!("capve-{}-{}", self.kubernetes_version, hex::encode(&digest[..4]))
    }
}
