//! What `make release` and `make image` write, used as a user would use it.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use capve_lab::{Kube, Object, Plane, command, eventually, output, parse_manifests, repository, scenario};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

const IMAGE: &str = "registry.example.com:5000/capve:test";
const REQUIRED: [(&str, &str); 2] =
    [("CONTROL_PLANE_ENDPOINT_IP", "192.0.2.10"), ("VM_SSH_KEYS", "ssh-ed25519 AAAA a@b\nssh-rsa BBBB c@d")];
/// What the Cluster API Operator appends to the manager's arguments when its `manager` settings are used.
const OPERATOR_FLAGS: [&str; 4] =
    ["--v=4", "--feature-gates=MachinePool=true", "--diagnostics-address=:8443", "--leader-elect=true"];

#[tokio::test]
async fn clusterctl_installs_the_release_and_generates_every_flavor() -> Result<()> {
    let user = User::with_bare_cluster().await?;
    let ca = BASE64_STANDARD.decode(account(&fs::read_to_string(user.plane.kubeconfig())?)?.1)?;
    let ca = String::from_utf8(ca)?;
    let credentials = [
        ("PROXMOX_URL", "pve1.example.com"),
        ("PROXMOX_TOKEN", "capve@pve!capi"),
        ("PROXMOX_SECRET", "12345678\n"),
        ("PROXMOX_CA", &ca),
    ];
    user.clusterctl("init --infrastructure pve --bootstrap - --control-plane -", &credentials).await?;

    let system = user.plane.admin().in_namespace("capve-system");
    let secret = system.get("Secret", "capve-credentials").await?;
    let key = |key: &str| String::from_utf8(BASE64_STANDARD.decode(secret["data"][key].as_str()?).ok()?).ok();
    let installed = capve::proxmox::Credentials::parse(key)?;
    assert_eq!((installed.token.as_str(), installed.trust.roots.len()), ("capve@pve!capi", 1));
    assert!(!installed.trust.insecure);

    the_manager_meets_the_restricted_profile(&system).await?;
    every_flavor_is_accepted(&user).await?;
    templates_change_only_in_a_topology_dry_run(&user).await?;
    the_autoscaler_can_read_sizes(&user).await?;

    user.clusterctl("delete --infrastructure pve", &[]).await?;
    let left = user.kubectl("get -o name clusterroles,clusterrolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings").await?;
    assert!(!left.contains("capve"), "{left}");

    user.clusterctl("init --infrastructure pve --bootstrap - --control-plane -", &[]).await?;
    assert_eq!(system.get("Secret", "capve-credentials").await?["data"]["secret"], "");
    Ok(())
}

/// `docs/gitops.md` commits what `generate provider` prints, with its variables filled in or left for later.
#[tokio::test]
async fn the_printed_components_can_be_applied_without_clusterctl() -> Result<()> {
    let user = User::with_bare_cluster().await?;
    let generate = "generate provider --infrastructure pve";
    let description = user.clusterctl(&format!("{generate} --describe"), &[]).await?;
    assert!(description.contains("CAPVE_REPLICAS") && description.contains(IMAGE), "{description}");

    let raw = user.write("raw.yaml", &user.clusterctl(&format!("{generate} --raw"), &[]).await?)?;
    let later = format!("generate yaml --from {}", raw.display());
    let variables = [("PROXMOX_SECRET", "12345678"), ("PROXMOX_INSECURE", "true"), ("CAPVE_REPLICAS", "2")];
    let system = user.plane.admin().in_namespace("capve-system");
    for (command, variables, secret, replicas) in [
        (generate, &[][..], "", 1),
        (&later, &[], "", 1),
        (&later, &variables, "12345678", 1),
        (generate, &variables, "12345678", 2),
    ] {
        let file = user.write("components.yaml", &user.clusterctl(command, variables).await?)?;
        user.kubectl(&format!("apply --server-side --validate=strict -f {}", file.display())).await?;
        let stored = system.get("Secret", "capve-credentials").await?;
        assert_eq!(stored["data"]["secret"], BASE64_STANDARD.encode(secret), "{command}");
        assert_eq!(
            system.get("Deployment", "capve-manager").await?["spec"]["replicas"],
            replicas,
            "{command}"
        );
    }
    Ok(())
}

async fn the_manager_meets_the_restricted_profile(system: &Kube) -> Result<()> {
    let mut spec = system.get("Deployment", "capve-manager").await?["spec"]["template"]["spec"].clone();
    assert_eq!(spec["containers"][0]["image"], IMAGE);
    let pod = |name, spec: &Value| json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": spec });
    system.create(&pod("as-shipped", &spec)).await?;
    spec["securityContext"] = json!({});
    assert!(format!("{:#}", system.create(&pod("laxer", &spec)).await.unwrap_err()).contains("restricted"));
    Ok(())
}

async fn every_flavor_is_accepted(user: &User) -> Result<()> {
    let others = [
        ("TEMPLATE_NAME", "k8s"),
        ("NODE_IP_RANGES", "[192.0.2.60-192.0.2.69]"),
        ("IP_PREFIX", "24"),
        ("GATEWAY", "192.0.2.1"),
        ("DNS_SERVERS", "[192.0.2.1,192.0.2.2]"),
        ("NODE_IPV6_RANGES", "[2001:db8::60-2001:db8::69]"),
        ("IPV6_PREFIX", "64"),
        ("IPV6_GATEWAY", "2001:db8::1"),
        ("ALLOWED_NODES", "[pve1, pve2]"),
        ("PROXMOX_POOL", "k8s"),
        ("PROXMOX_STORAGE", "local-lvm"),
        ("VLAN", "20"),
    ];
    let mut cases = vec![(String::new(), REQUIRED.to_vec())];
    for file in fs::read_dir(repository().join("templates"))? {
        let name = file?.file_name().to_string_lossy().replace(".yaml", "");
        let flavor = name.strip_prefix("cluster-template-");
        cases.extend(flavor.map(|flavor| (format!("--flavor {flavor}"), [&REQUIRED[..], &others].concat())));
    }
    for (flavor, variables) in cases {
        let generate = format!("generate cluster c --infrastructure pve --target-namespace default {flavor}");
        let manifests = user.clusterctl(&generate, &variables).await?;
        ensure!(!manifests.contains("a@b ssh-rsa"), "{flavor} folds two SSH keys into one");
        let mut ours = parse_manifests(&manifests)?;
        ours.retain(|object| object["kind"].as_str().is_some_and(|kind| kind.starts_with("Pve")));
        ensure!(ours.len() >= 2, "{flavor} has {} objects of ours", ours.len());
        let file = user.write("ours.json", &json!({ "apiVersion": "v1", "kind": "List", "items": ours }))?;
        // Server-side apply is the stricter kind: it refuses a null.
        let apply = format!("apply --server-side --dry-run=server --validate=strict -f {}", file.display());
        user.kubectl(&apply).await.with_context(|| format!("applying the template {flavor}"))?;
    }
    Ok(())
}

async fn templates_change_only_in_a_topology_dry_run(user: &User) -> Result<()> {
    let spec = |vmid: u32| json!({ "template": { "spec": { "source": { "template": { "vmid": vmid } } } } });
    let template = json!({
        "apiVersion": "infrastructure.cluster.x-k8s.io/v1alpha1",
        "kind": "PveMachineTemplate",
        "metadata": { "name": "t" },
        "spec": spec(9000),
    });
    user.plane.admin().create(&template).await?;
    let patch = async |dry_run: &str, patch: Value| {
        user.kubectl(&format!("patch pvemachinetemplate t --type merge --dry-run={dry_run} --patch {patch}"))
            .await
    };
    eventually("the policy to be in force", async || {
        let refusal = patch("server", json!({ "spec": spec(9001) })).await.err().context("an edit passes")?;
        ensure!(refusal.to_string().contains("make a PveMachineTemplate with a new name"), "{refusal}");
        Ok(())
    })
    .await?;
    let annotated = json!({ "annotations": { "topology.cluster.x-k8s.io/dry-run": "" } });
    patch("server", json!({ "metadata": annotated, "spec": spec(9001) })).await?;
    assert!(patch("none", json!({ "metadata": annotated, "spec": spec(9001) })).await.is_err());
    patch("none", json!({ "metadata": { "labels": { "a": "b" } } })).await.map(drop)
}

async fn the_autoscaler_can_read_sizes(user: &User) -> Result<()> {
    let account = "kube-system:cluster-autoscaler";
    user.kubectl(&format!(
        "create clusterrolebinding scaler --clusterrole capve-system-autoscaler --serviceaccount {account}"
    ))
    .await?;
    let read = format!("get pvemachinetemplates,pvemachinepools --as system:serviceaccount:{account}");
    eventually("the autoscaler to be let in", async || user.kubectl(&read).await).await.map(drop)
}

/// Someone with clusterctl, kubectl, a release on disk, and a cluster with nothing in it.
struct User {
    plane: Arc<Plane>,
    home: TempDir,
}

impl User {
    async fn with_bare_cluster() -> Result<Self> {
        let user = Self { plane: Plane::start_bare().await?, home: TempDir::new()? };
        let entry = output(script("release.sh", user.home.path())).await?;
        let core = user.core_provider()?;
        let core = format!("  - {{name: cluster-api, type: CoreProvider, url: {}}}\n", core.display());
        fs::write(user.home.path().join("clusterctl.yaml"), entry + &core)?;
        // clusterctl would download cert-manager, which we do not use, unless it can create these two kinds.
        user.plane.install_crds(vec![cert_manager_crd("Issuer"), cert_manager_crd("Certificate")]).await?;
        Ok(user)
    }

    /// Cluster API's CRDs as a local provider, since its release cannot be downloaded here.
    fn core_provider(&self) -> Result<PathBuf> {
        let lab = repository().join(".lab/capi");
        let version = fs::read_to_string(lab.join("version"))?.trim().to_owned();
        let mut components = "apiVersion: v1\nkind: Namespace\nmetadata: {name: capi-system}\n".to_owned();
        for manager in fs::read_dir(lab.join("manifests"))? {
            for crd in fs::read_dir(manager?.path().join("crds"))? {
                components = components + "---\n" + &fs::read_to_string(crd?.path())?;
            }
        }
        let minor: u32 = version.split('.').nth(1).context("a version has dots")?.parse()?;
        let metadata = json!({
            "apiVersion": "clusterctl.cluster.x-k8s.io/v1alpha3",
            "kind": "Metadata",
            "releaseSeries": [{ "major": 1, "minor": minor, "contract": "v1beta2" }],
        });
        self.write(&format!("cluster-api/{version}/metadata.yaml"), &metadata)?;
        self.write(&format!("cluster-api/{version}/core-components.yaml"), &components)
    }

    fn write(&self, name: &str, content: &impl ToString) -> Result<PathBuf> {
        write(self.home.path().join(name), content.to_string())
    }

    async fn clusterctl(&self, arguments: &str, variables: &[(&str, &str)]) -> Result<String> {
        let mut clusterctl = self.command("clusterctl", arguments);
        clusterctl
            .arg("--config")
            .arg(self.home.path().join("clusterctl.yaml"))
            .envs(variables.iter().copied());
        output(clusterctl).await
    }

    async fn kubectl(&self, arguments: &str) -> Result<String> {
        output(self.command("kubectl", arguments)).await
    }

    fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = command(program);
        command.env("HOME", self.home.path()).env("KUBECONFIG", self.plane.kubeconfig());
        command.args(arguments.split_whitespace());
        command
    }
}

fn cert_manager_crd(kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema =
        json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": { "name": format!("{plural}.cert-manager.io") },
        "spec": {
            "group": "cert-manager.io",
            "scope": "Namespaced",
            "names": { "kind": kind, "plural": plural },
            "versions": [{ "name": "v1", "served": true, "storage": true, "schema": schema }],
        },
    })
}

fn script(name: &str, dist: &Path) -> Command {
    let mut script = Command::new(repository().join("hack/release").join(name));
    script.env("DIST", dist).env("IMAGE", IMAGE);
    script
}

fn write(path: PathBuf, content: impl AsRef<[u8]>) -> Result<PathBuf> {
    fs::create_dir_all(path.parent().context("a file is in a folder")?)?;
    fs::write(&path, content)?;
    Ok(path)
}

/// A kubeconfig's token, and its CA in base64.
fn account(kubeconfig: &str) -> Result<(String, String)> {
    let config = Object(serde_saphyr::from_str(kubeconfig)?);
    let ca = config.text("/clusters/0/cluster/certificate-authority-data");
    Ok((config.text("/users/0/user/token").to_owned(), ca.to_owned()))
}

/// The manager runs as a kubelet would run it: with the Deployment's arguments and a mounted ServiceAccount,
/// as the image's user, with the image's files and no others. It starts from an install without credentials.
#[test]
fn the_image_provisions_a_machine() {
    scenario().own_plane().without_controller().run(async |lab| {
        let dist = TempDir::new()?;
        if let Some(archive) = std::env::var_os("IMAGE_ARCHIVE") {
            fs::copy(archive, dist.path().join("capve-image.tar"))?;
        } else {
            let mut build = script("image.sh", dist.path());
            build.arg(command("capve").get_program());
            output(build).await?;
        }
        let (root, config) = unpack(dist.path()).await?;
        assert_eq!(config.text("/config/User"), "65532:65532");

        let (token, ca) = account(&lab.plane.provider_kubeconfig().await?)?;
        let mount = root.join("var/run/secrets/kubernetes.io/serviceaccount");
        write(mount.join("token"), token)?;
        write(mount.join("ca.crt"), BASE64_STANDARD.decode(ca)?)?;
        write(mount.join("namespace"), "capve-system")?;
        let system = lab.in_namespace("capve-system");
        system.create(&shipped("Secret").await?).await?;

        let deployment = shipped("Deployment").await?;
        let container = Object(deployment["spec"]["template"]["spec"]["containers"][0].clone());
        let arguments = config.items("/config/Entrypoint").iter().chain(container.items("/args"));
        let _manager = tokio::process::Command::new("unshare")
            .args(["--user", "--map-user=65532", "--map-group=65532", "--root"])
            .arg(&root)
            .args(
                arguments
                    .filter_map(Value::as_str)
                    .map(|word| word.replace("$(POD_NAMESPACE)", "capve-system")),
            )
            .args(OPERATOR_FLAGS)
            .env_clear()
            .env("KUBERNETES_SERVICE_HOST", lab.plane.address().ip().to_string())
            .env("KUBERNETES_SERVICE_PORT", lab.plane.address().port().to_string())
            .stdout(fs::File::create(dist.path().join("log"))?)
            .stderr(fs::File::options().append(true).open(dist.path().join("log"))?)
            .kill_on_drop(true)
            .spawn()?;

        let provision = async {
            let cluster = lab.light_cluster("c").await?;
            cluster.spec("PveCluster", json!({ "credentialsRef": null })).create().await?;
            let ready = lab.wait_reason("PveCluster", "c", "CredentialsInvalid").await?.condition("Ready");
            for advice in ["set the PveCluster's credentialsRef", "Secret capve-system/capve-credentials"] {
                ensure!(ready.message.contains(advice), "{ready:?}");
            }
            system.patch("Secret", "capve-credentials", lab.pve.credentials("capve-credentials")).await?;
            lab.machine("c", "m").create().await?;
            lab.wait_running(1).await?;
            probes_pass(&container).await?;
            lab.delete_clusters().await
        };
        provision.await.with_context(|| fs::read_to_string(dist.path().join("log")).unwrap_or_default())
    });
}

/// An object of `manager.yaml`, with no variable set.
async fn shipped(kind: &str) -> Result<Value> {
    let mut clusterctl = command("clusterctl");
    clusterctl.args(["generate", "yaml", "--from"]).arg(repository().join("hack/release/manager.yaml"));
    let objects = parse_manifests(&output(clusterctl).await?)?;
    objects.into_iter().find(|object| object["kind"] == kind).with_context(|| format!("there is no {kind}"))
}

async fn probes_pass(container: &Object) -> Result<()> {
    let client = reqwest::Client::builder().tls_certs_only([]).build()?;
    for probe in [&container["livenessProbe"]["httpGet"], &container["readinessProbe"]["httpGet"]] {
        let port = container.items("/ports").iter().find(|port| port["name"] == probe["port"]);
        let port = &port.context("a probe names no port")?["containerPort"];
        let url = format!("http://127.0.0.1:{port}{}", probe["path"].as_str().unwrap_or_default());
        client.get(url).send().await?.error_for_status()?;
    }
    Ok(())
}

/// Unpacks the image in `dist`, checking each digest on the way, and returns its files and its config.
async fn unpack(dist: &Path) -> Result<(PathBuf, Object)> {
    let untar = async |archive: &Path, folder: &Path| {
        fs::create_dir_all(folder)?;
        let mut tar = Command::new("tar");
        tar.arg("-xpf").arg(archive).arg("-C").arg(folder);
        output(tar).await
    };
    let blob = |descriptor: &Value| {
        let digest = descriptor["digest"].as_str().unwrap_or_default();
        let path = dist.join("blobs").join(digest.replace(':', "/"));
        let bytes = fs::read(&path)?;
        ensure!(descriptor["size"] == bytes.len(), "{path:?} has the wrong size");
        ensure!(
            digest == format!("sha256:{}", hex::encode(Sha256::digest(&bytes))),
            "{path:?} has another digest"
        );
        Ok(path)
    };
    let read = |path: PathBuf| anyhow::Ok(Object(serde_json::from_slice(&fs::read(path)?)?));

    untar(&dist.join("capve-image.tar"), dist).await?;
    let manifest = read(blob(&read(dist.join("index.json"))?["manifests"][0])?)?;
    let root = dist.join("root");
    untar(&blob(&manifest["layers"][0])?, &root).await?;
    // In a user namespace the files count as the user's own, so see that others could run it too.
    assert_eq!(fs::metadata(root.join("capve"))?.permissions().mode() & 0o777, 0o755);
    Ok((root, read(blob(&manifest["config"])?)?))
}
