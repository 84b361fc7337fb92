//! What `make release` writes, used as a user would use it.

mod image;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use capve_lab::{Home, Kube, Object, Plane, command, eventually, output, parse_manifests, repository};
use serde_json::{Value, json};
use tempfile::TempDir;

const IMAGE: &str = "registry.example.com:5000/capve:test";
const REQUIRED: [(&str, &str); 2] =
    [("CONTROL_PLANE_ENDPOINT_IP", "192.0.2.10"), ("VM_SSH_KEYS", "ssh-ed25519 AAAA a@b\nssh-rsa BBBB c@d")];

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

    let raw = user.home.write("raw.yaml", &user.clusterctl(&format!("{generate} --raw"), &[]).await?)?;
    let later = format!("generate yaml --from {}", raw.display());
    let variables = [("PROXMOX_SECRET", "12345678"), ("PROXMOX_INSECURE", "true"), ("CAPVE_REPLICAS", "2")];
    let system = user.plane.admin().in_namespace("capve-system");
    for (command, variables, secret, replicas) in [
        (generate, &[][..], "", 1),
        (&later, &[], "", 1),
        (&later, &variables, "12345678", 1),
        (generate, &variables, "12345678", 2),
    ] {
        let file = user.home.write("components.yaml", &user.clusterctl(command, variables).await?)?;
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
        capve::doctor::manifest::parse(&manifests).map_err(|why| anyhow!("doctor fails {flavor}: {why}"))?;
        let mut ours = parse_manifests(&manifests)?;
        ours.retain(|object| object["kind"].as_str().is_some_and(|kind| kind.starts_with("Pve")));
        ensure!(ours.len() >= 2, "{flavor} has {} objects of ours", ours.len());
        let file = user
            .home
            .write("ours.json", &json!({ "apiVersion": "v1", "kind": "List", "items": ours }).to_string())?;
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
    home: Home,
    _release: TempDir,
}

impl User {
    async fn with_bare_cluster() -> Result<Self> {
        let (plane, release) = (Plane::start_bare().await?, TempDir::new()?);
        let providers = output(script("release.sh", release.path())).await?;
        // Cluster API's CRDs stand for its release, which cannot be downloaded here.
        let mut core = String::new();
        for manager in fs::read_dir(repository().join(".lab/capi/manifests"))? {
            for crd in fs::read_dir(manager?.path().join("crds"))? {
                core = core + "---\n" + &fs::read_to_string(crd?.path())?;
            }
        }
        Ok(Self { home: Home::new(&plane, &core, Some(&providers)).await?, plane, _release: release })
    }

    async fn clusterctl(&self, arguments: &str, variables: &[(&str, &str)]) -> Result<String> {
        let mut clusterctl = self.home.command("clusterctl", arguments);
        clusterctl.envs(variables.iter().copied());
        output(clusterctl).await
    }

    async fn kubectl(&self, arguments: &str) -> Result<String> {
        output(self.home.command("kubectl", arguments)).await
    }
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
