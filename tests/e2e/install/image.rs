//! What `make image` writes, run as its Deployment says.

use std::os::unix::fs::PermissionsExt;

use capve_lab::scenario;
use sha2::{Digest, Sha256};

use super::*;

/// What the Cluster API Operator appends to the manager's arguments when its `manager` settings are used.
const OPERATOR_FLAGS: [&str; 4] =
    ["--v=4", "--feature-gates=MachinePool=true", "--diagnostics-address=:8443", "--leader-elect=true"];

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
