//! The add-ons that `capve up` knows by name, each pinned to one release. The docs name the versions.

use serde_json::{Value, json};

use super::{
    Addon,
    installer::{Step, job},
};
use crate::blueprint::Blueprint;

const FLANNEL: &str = "https://github.com/flannel-io/flannel/releases/download/v0.28.9/kube-flannel.yml";
const CILIUM_CLI: &str = "quay.io/cilium/cilium-cli:v0.19.7";
const CILIUM_VERSION: &str = "1.19.5";
const ADDRESS_CONTROLLER: &str = "https://raw.githubusercontent.com/kube-vip/kube-vip-cloud-provider/v0.0.12/manifest/kube-vip-cloud-controller.yaml";
const CSI_PLUGIN: &str = "https://raw.githubusercontent.com/sergelogvinov/proxmox-csi-plugin/v0.19.1/docs/deploy/proxmox-csi-plugin-release.yml";

pub(crate) fn flannel(cluster: &Blueprint) -> Addon {
    // Flannel's manifest has one range of Pod addresses written into it.
    let network = json!({ "Network": cluster.network.pods, "Backend": { "Type": "vxlan" } });
    let patch = json!({ "data": { "net-conf.json": network.to_string() } }).to_string();
    let steps = [
        Step::kubectl(cluster, &["apply", "--filename", FLANNEL]),
        Step::kubectl(
            cluster,
            &["patch", "configmap/kube-flannel-cfg", "--namespace=kube-flannel", "--patch", &patch],
        ),
    ];
    job(cluster, "cni", &steps)
}

pub(crate) fn cilium(cluster: &Blueprint) -> Addon {
    // Left to itself Cilium takes its Pod addresses from 10.0.0.0/8, whatever the cluster's range is.
    let command = ["cilium", "install", "--version", CILIUM_VERSION, "--set", "ipam.mode=kubernetes"];
    let install = Step { image: CILIUM_CLI.into(), command: command.map(String::from).into() };
    job(cluster, "cni", &[install])
}

/// kube-vip's controller gives each LoadBalancer Service an address from `range`, and kube-vip announces it.
pub(crate) fn services(cluster: &Blueprint, range: &str) -> [Addon; 2] {
    let key = if range.contains('/') { "cidr-global" } else { "range-global" };
    let config = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": { "name": "kubevip", "namespace": "kube-system" },
        "data": { key: range },
    });
    let install = Step::kubectl(cluster, &["apply", "--filename", ADDRESS_CONTROLLER]);
    [job(cluster, "services", &[install]), Addon::of("services", [config])]
}

/// How the Proxmox CSI plugin reaches Proxmox.
pub(crate) struct Csi<'a> {
    /// Without `/api2/json`.
    pub url: &'a str,
    pub token: &'a str,
    pub secret: &'a str,
    /// In PEM, if no public CA signed the host's certificate.
    pub ca: Option<String>,
    pub storage: &'a str,
}

pub(crate) fn csi(cluster: &Blueprint, access: &Csi<'_>) -> [Addon; 2] {
    const NAMESPACE: &str = "csi-proxmox";
    let config = json!({ "clusters": [{
        "url": format!("{}/api2/json", access.url),
        "insecure": false,
        "token_id": access.token,
        "token_secret": access.secret,
        "region": cluster.proxmox.region,
    }] });
    let mut files = json!({ "config.yaml": config.to_string() });
    let mut steps = vec![Step::kubectl(cluster, &["apply", "--filename", CSI_PLUGIN])];
    if let Some(ca) = &access.ca {
        // The plugin has no setting for a CA, but it mounts this Secret, and Go reads this variable.
        files["ca.crt"] = json!(ca);
        let controller = "deployment/proxmox-csi-plugin-controller";
        let trust = [
            "set",
            "env",
            controller,
            "--namespace",
            NAMESPACE,
            "--containers=proxmox-csi-*",
            "SSL_CERT_FILE=/etc/proxmox/ca.crt",
        ];
        steps.push(Step::kubectl(cluster, &trust));
    }
    let objects: [Value; 3] = [
        json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": NAMESPACE } }),
        json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": { "name": "proxmox-csi-plugin", "namespace": NAMESPACE },
            "stringData": files,
        }),
        json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": { "name": "proxmox", "annotations": { "storageclass.kubernetes.io/is-default-class": "true" } },
            "provisioner": "csi.proxmox.sinextra.dev",
            "parameters": { "storage": access.storage, "csi.storage.k8s.io/fstype": "ext4" },
            "allowVolumeExpansion": true,
            "volumeBindingMode": "WaitForFirstConsumer",
        }),
    ];
    [job(cluster, "csi", &steps), Addon::of("csi", objects)]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(addon: &Addon, kind: &str) -> Value {
        let objects: Vec<Value> = serde_json::from_str(&addon.manifest).unwrap();
        objects.into_iter().find(|object| object["kind"] == kind).unwrap()
    }

    #[test]
    fn an_installer_follows_the_clusters_range_and_proxy_and_is_applied_once() {
        let mut cluster = Blueprint::new("c", "192.0.2.10");
        cluster.network.pods = "172.20.0.0/16".parse().unwrap();
        cluster.downloads.http_proxy = Some("http://proxy.example.com:3128".into());
        let job = find(&flannel(&cluster), "Job");

        assert_eq!(flannel(&cluster).objects(&cluster)[1]["spec"]["strategy"], "ApplyOnce");
        let steps = &job["spec"]["template"]["spec"]["initContainers"];
        assert!(steps[1]["command"].to_string().contains("172.20.0.0/16"), "{steps}");
        assert_eq!(steps[0]["env"][1], json!({ "name": "NO_PROXY", "value": "10.96.0.0/12,192.0.2.10" }));
    }

    #[test]
    fn service_addresses_are_a_range_or_a_cidr() {
        let cluster = Blueprint::new("c", "192.0.2.10");
        for (range, key) in [("192.0.2.40-192.0.2.49", "range-global"), ("192.0.2.40/29", "cidr-global")] {
            assert_eq!(find(&services(&cluster, range)[1], "ConfigMap")["data"], json!({ key: range }));
        }
    }

    #[test]
    fn the_csi_plugin_has_the_nodes_region_and_verifies_proxmox() {
        let mut cluster = Blueprint::new("c", "192.0.2.10");
        cluster.proxmox.region = "attic".into();
        let access = Csi {
            url: "https://pve1:8006",
            token: "a@pve!b",
            secret: "s",
            ca: Some("PEM".into()),
            storage: "tank",
        };
        let [installer, addon] = csi(&cluster, &access);

        let files = &find(&addon, "Secret")["stringData"];
        let config: Value = serde_saphyr::from_str(files["config.yaml"].as_str().unwrap()).unwrap();
        let expected = json!({
            "url": "https://pve1:8006/api2/json", "insecure": false, "token_id": "a@pve!b", "token_secret": "s", "region": "attic",
        });
        assert_eq!((&config["clusters"][0], &files["ca.crt"]), (&expected, &json!("PEM")));
        assert!(find(&installer, "Job").to_string().contains("SSL_CERT_FILE=/etc/proxmox/ca.crt"));
        assert_eq!(find(&addon, "StorageClass")["parameters"]["storage"], "tank");
    }

    #[test]
    fn the_manual_has_each_pinned_version() {
        let page =
            |name| std::fs::read_to_string(format!("{}/docs/{name}.md", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let manual = ["up", "services", "volumes"].map(page).concat();
        let pattern = regex::Regex::new(r"[0-9]+\.[0-9]+\.[0-9]+").unwrap();
        for pinned in [FLANNEL, CILIUM_CLI, CILIUM_VERSION, ADDRESS_CONTROLLER, CSI_PLUGIN] {
            let version = pattern.find(pinned).unwrap();
            assert!(manual.contains(version.as_str()), "{pinned}");
        }
    }
}
