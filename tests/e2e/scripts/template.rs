//! The default template's commands, as `clusterctl` hands them on.

mod downloads;
mod ssh_keys;

use capve_lab::command;

use super::Sandbox;
use crate::substitution::generate;

const INSTALL: &str = "/usr/local/sbin/install-kubernetes";
const KUBE_VIP: &str = "/etc/kubernetes/manifests/kube-vip.yaml";

/// Serves a key from each repository up to 1.38's.
const CURL: &str = r#"
while [ $# -gt 1 ]; do [ "$1" != -o ] || file=$2; shift; done
case $1 in */v1.3[0-8]/deb/Release.key) echo "BEGIN PGP PUBLIC KEY of $1" >"$file" ;; *) exit 22 ;; esac"#;

/// A stock image with the install script at `/run/install`. Of the programs that it calls, only kubeadm is real.
fn stock_image() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("/run/install", &generate("", &[]).file(INSTALL));
    for folder in ["modules-load.d", "sysctl.d", "apt/sources.list.d"] {
        sandbox.write(&format!("/etc/{folder}/.keep"), "");
    }
    for program in ["apt-get", "apt-mark", "modprobe", "sleep", "swapoff", "systemctl"] {
        sandbox.stand_in(program, "");
    }
    sandbox.stand_in("curl", CURL);
    sandbox.stand_in("containerd", "echo containerd github.com/containerd/containerd 1.7.24~ds1");
    sandbox.stand_in("kubeadm", &format!(r#"exec '{}' "$@""#, command("kubeadm").get_program().display()));
    sandbox
}

fn complaint(sandbox: &Sandbox, version: &str) -> String {
    let output = sandbox.run(&format!("/run/install {version} registry.k8s.io"));
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_node_gets_crictl_kubeadms_pause_image_and_no_swap() {
    let sandbox = stock_image();
    sandbox.write("/etc/fstab", "LABEL=root / ext4 defaults 0 1\n/swap.img\tnone\tswap\tsw\t0\t0\n");
    sandbox.output("/run/install v1.34.3 mirror.example/k8s");
    assert!(sandbox.read("/run/calls").contains(" cri-tools kubelet=1.34.3-* "));
    let config = sandbox.read("/etc/containerd/config.toml");
    assert!(config.contains("sandbox_image = \"mirror.example/k8s/pause:3."), "{config}");
    assert_eq!(
        sandbox.read("/etc/fstab"),
        "LABEL=root / ext4 defaults 0 1\n#/swap.img\tnone\tswap\tsw\t0\t0\n"
    );
}

#[test]
fn the_key_is_the_newest_repositorys_and_the_packages_are_not() {
    let sandbox = stock_image();
    sandbox.output("/run/install v1.34.3 registry.k8s.io");
    assert!(sandbox.read("/etc/apt/keyrings/kubernetes.asc").contains("/v1.38/"));
    assert!(sandbox.read("/etc/apt/sources.list.d/kubernetes.list").contains("/v1.34/deb/ /"));
}

#[test]
fn the_update_waits_for_its_lock_and_for_nothing_else() {
    let sandbox = stock_image();
    let locked = "[ $(grep -c update /run/calls) -gt 3 ] || { echo 'E: Could not get lock' >&2; exit 100; }";
    sandbox.stand_in("apt-get", locked);
    sandbox.output("/run/install v1.34.3 registry.k8s.io");

    let sandbox = stock_image();
    sandbox.stand_in("apt-get", "echo 'E: The repository is not signed.' >&2; exit 100");
    assert_eq!(complaint(&sandbox, "v1.34.3"), "E: The repository is not signed.\n");
    assert_eq!(sandbox.read("/run/calls").matches("apt-get").count(), 1);
}

#[test]
fn containerd_1_is_refused_only_for_a_kubernetes_that_refuses_it() {
    let sandbox = stock_image();
    // The real one takes no version far ahead of its own.
    sandbox.stand_in("kubeadm", "echo registry.k8s.io/pause:3.10.2");
    sandbox.output("/run/install v1.37.0 registry.k8s.io");
    assert!(complaint(&sandbox, "v1.38.0").contains("needs containerd 2"));
    sandbox.stand_in("containerd", "echo containerd github.com/containerd/containerd/v2 2.1.9");
    sandbox.output("/run/install v1.38.0 registry.k8s.io");
}

#[test]
fn kube_vip_has_super_admin_conf_only_during_init() {
    let generated = generate("", &[]);
    let control_plane = generated.object("KubeadmControlPlane");
    let last = |list: &str| {
        let commands = control_plane.items(&format!("/spec/kubeadmConfigSpec/{list}"));
        commands.last().unwrap().as_str().unwrap().to_owned()
    };
    let manifest = generated.file(KUBE_VIP);
    assert!(manifest.contains("--prometheusHTTPServer=127.0.0.1:"), "{manifest}");
    let sandbox = Sandbox::new();
    sandbox.write(KUBE_VIP, &manifest);
    sandbox.write("/run/kubeadm/kubeadm.yaml", "kind: InitConfiguration\n");
    sandbox.output(&last("preKubeadmCommands"));
    assert!(sandbox.read(KUBE_VIP).contains("super-admin.conf"));

    assert!(!sandbox.run(&last("postKubeadmCommands")).status.success(), "it hides a failure of kubeadm's");
    sandbox.write("/run/cluster-api/bootstrap-success.complete", "success\n");
    sandbox.output(&last("postKubeadmCommands"));
    assert_eq!(sandbox.read(KUBE_VIP), manifest);
}

#[test]
fn a_flavor_that_clones_keeps_the_version_that_its_users_templates_have() {
    for flavor in ["vm-template", "flatcar"] {
        assert_eq!(generate(flavor, &[]).object("KubeadmControlPlane").text("/spec/version"), "v1.34.3");
    }
}

#[test]
fn a_control_plane_without_workers_serves_load_balancers_only_after_kubeadm() {
    let sandbox = Sandbox::new();
    sandbox.write("/run/serve", include_str!("../../../src/blueprint/scripts/serve-load-balancers.sh"));
    sandbox.stand_in("sleep", "");
    sandbox.stand_in("kubectl", "[ $(grep -c kubectl /run/calls) = 3 ]");
    assert!(!sandbox.run("/run/serve n").status.success(), "it hides a failure of kubeadm's");
    sandbox.write("/run/cluster-api/bootstrap-success.complete", "success\n");
    sandbox.output("/run/serve n");
    assert!(
        sandbox
            .read("/run/calls")
            .ends_with(" node n node.kubernetes.io/exclude-from-external-load-balancers-\n")
    );
}
