//! `make test-up`: from a password and a management cluster without capve to Ready Nodes, and back to nothing.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Result, bail, ensure};
use capve_lab::real::{CLUSTER, KUBE_VIP_IMAGE, Network, RealCluster, RealLab};
use capve_lab::{Home, Object, eventually, output, repository};
use pve_sim::ROOT_PASSWORD;

use crate::service;

const KINDS: &str = "clusters,machinedeployments,machinehealthchecks,kubeadmcontrolplanes,kubeadmconfigtemplates,\
    clusterresourcesets,clusterresourcesetbindings,pveclusters,pvemachinetemplates,secrets";

pub const VERSION: &str = "--kubernetes-version 1.34.3";

/// The home of a user who has an SSH key, and a management cluster without capve.
pub async fn new_user(lab: &RealLab) -> Result<Home> {
    // Cluster API's managers run already, so clusterctl is only to know of them.
    let home = Home::new(&lab.plane, "", None).await?;
    output(home.command("clusterctl", "init --core cluster-api --bootstrap - --control-plane -")).await?;
    // clusterctl tests for cert-manager in this namespace, and would take one that is still going for a lack of it.
    lab.wait_gone("Namespace", "cert-manager-test").await?;
    home.write(".ssh/id_ed25519.pub", "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAILab lab: {{ key }} #1\r\n")?;
    Ok(home)
}

pub fn new_cluster(lab: &RealLab) -> String {
    let (login, endpoint) = (lab.pve.login_flags(), lab.endpoint().ip());
    format!("up {CLUSTER} {login} --endpoint {endpoint} {VERSION} --kube-vip-image {KUBE_VIP_IMAGE}")
}

/// The flags for the lab's own manager and CNI.
pub fn lab_images() -> String {
    format!("--image registry.lab.test/capve:lab --cni http://{}/cni.yaml", Network::GATEWAY)
}

pub async fn run(lab: &RealLab, network: &Network) -> Result<()> {
    let (home, new_cluster) = (new_user(lab).await?, new_cluster(lab));
    let first = format!("{new_cluster} --workers 1 {}", lab_images());
    tokio::try_join!(capve(lab, &home, &first), lab.start_installed_controller())?;
    let (cluster, nodes) = ready_nodes(lab, &home, 2).await?;
    service::create(&cluster, &nodes[0], &nodes[1]).await?;
    service::reach(&cluster, &nodes[0]).await?;
    cluster.kubectl(&["delete", "pods", "--all", "--grace-period=1"]).await?;

    capve(lab, &home, &format!("up {CLUSTER} --workers 2 --worker-memory 5G --control-plane-memory 5G"))
        .await?;
    ready_nodes(lab, &home, 3).await?;
    ensure!(lab.guests_made() == 5, "two machines and their three successors took {} VMs", lab.guests_made());
    ensure!(lab.pve.created_vms().iter().all(|vm| vm.get("memory") == Some("5120")), "a VM has its old size");
    ensure!(lab.list("PveMachineTemplate").await?.len() == 2, "an old template is left");
    capve(lab, &home, &format!("up {CLUSTER}")).await?;
    ensure!(lab.guests_made() == 5, "a run without flags made a machine");
    down(lab, &home).await?;

    let ca = repository().join(".lab/cluster/tls/ca.crt");
    let downloads = format!(
        "--kubernetes-apt-mirror http://{0}/pkgs.k8s.io --registry-mirror http://{0}/registry.k8s.io --extra-ca {1}",
        Network::MIRROR,
        ca.display()
    );
    network.link.switch_off(&["pkgs.k8s.io", "registry.k8s.io"]);
    capve(lab, &home, &format!("{new_cluster} --workers 0 --pod-cidr 172.20.0.0/16 {downloads}")).await?;
    let (cluster, nodes) = ready_nodes(lab, &home, 1).await?;
    ensure!(
        nodes[0]
            .items("/spec/taints")
            .iter()
            .all(|taint| taint["key"] != "node-role.kubernetes.io/control-plane"),
        "the only Node takes no workloads"
    );
    ensure_installer_has_finished(&cluster).await?;
    down(lab, &home).await?;
    lab.ensure_well_behaved()
}

pub async fn capve(lab: &RealLab, home: &Home, arguments: &str) -> Result<()> {
    lab.say(&format!("$ capve {arguments} --yes"));
    let mut capve = tokio::process::Command::from(home.command("capve", arguments));
    capve
        .args(["--yes", "--namespace", lab.namespace()])
        .env("PROXMOX_PASSWORD", ROOT_PASSWORD)
        .kill_on_drop(true);
    let status = capve.args(arguments.starts_with("up").then_some("--timeout=8m")).status().await?;
    ensure!(status.success(), "capve ended with {status}");
    Ok(())
}

/// The Nodes as they are the moment that `capve up` has ended, which must be `count` Ready ones.
async fn ready_nodes<'a>(
    lab: &'a RealLab,
    home: &Home,
    count: usize,
) -> Result<(RealCluster<'a>, Vec<Object>)> {
    let (cluster, file) =
        (RealCluster::attach(lab).await?, home.path().join(format!("{CLUSTER}.kubeconfig")));
    ensure!(fs::read(&file)? == fs::read(cluster.kubeconfig())?, "the kubeconfig is not the cluster's");
    ensure!(fs::metadata(&file)?.permissions().mode() & 0o777 == 0o600, "others can read the kubeconfig");
    let nodes = cluster.list("Node").await?;
    ensure!(
        nodes.len() == count && nodes.iter().all(|node| node.is("Ready")),
        "capve up ended before {count} Nodes were Ready"
    );
    Ok((cluster, nodes))
}

/// The default CNI's installer has set the cluster's range, and has given up its rights.
async fn ensure_installer_has_finished(cluster: &RealCluster<'_>) -> Result<()> {
    let jobs = cluster.in_namespace("kube-system");
    jobs.wait_any("Job", "to be Complete", |job| job.is("Complete")).await?;
    let config = cluster.in_namespace("kube-flannel").get("ConfigMap", "kube-flannel-cfg").await?;
    ensure!(
        config.text("/data/net-conf.json").contains("172.20.0.0/16"),
        "Flannel's range is not the cluster's"
    );
    ensure!(
        cluster.get("ClusterRoleBinding", "capve-install-cni").await.is_err(),
        "the installer is still an administrator"
    );
    Ok(())
}

pub async fn down(lab: &RealLab, home: &Home) -> Result<()> {
    capve(lab, home, &format!("down {CLUSTER} {}", lab.pve.login_flags())).await?;
    lab.pve.ensure_nothing_left()?;
    ensure!(lab.pve.token(&format!("capve-up-{CLUSTER}@pve!capi")).is_none(), "the token is left");
    // The garbage collector takes Cluster API's own Secrets.
    eventually("the namespace to be empty", async || {
        match lab.kubectl(&["get", "--output=name", KINDS]).await? {
            left if left.is_empty() => Ok(()),
            left => bail!("it has {left}"),
        }
    })
    .await
}
