//! Real failures of a first control-plane machine, and what capve must say of each.

use serde_json::{Value, json};

pub struct Fault {
    /// The recording's name, and its `truth.cause`.
    pub name: &'static str,
    pub setup: &'static str,
    /// Changes the `kubeadmConfigSpec`.
    pub plant: fn(&mut Value),
    pub cause: &'static str,
    /// Words that the message must have.
    pub evidence: &'static str,
}

pub const FAULTS: [Fault; 6] = [
    Fault {
        name: "image-not-found",
        setup: "imageRepository names a folder that the registry does not have.",
        plant: |config| {
            config["clusterConfiguration"]["imageRepository"] = json!("registry.lab.test/elsewhere")
        },
        cause: "KubeadmImagePullFailed",
        evidence: "registry.lab.test/elsewhere/kube-apiserver",
    },
    Fault {
        name: "wrong-cgroup-driver",
        setup: "The kubelet is given the cgroupfs driver, and containerd keeps systemd's.",
        plant: |config| add_kubelet_flag(config, "cgroup-driver", "cgroupfs"),
        cause: "KubeadmControlPlaneFailed",
        evidence: "expected cgroupsPath",
    },
    Fault {
        name: "disk-full-at-pull",
        setup: "containerd's folder is a file system of 40 MiB, which the first image fills.",
        plant: |config| run_first(config, "mount -t tmpfs -o size=40m tmpfs /var/lib/containerd"),
        cause: "DiskFull",
        evidence: "no space left on device",
    },
    Fault {
        name: "clock-behind",
        setup: "The commands' clock is three years behind. A container cannot set the time, so libfaketime shifts it.",
        plant: |config| {
            let library = "$(echo /usr/lib/*/faketime/libfaketime.so.1)";
            let shift = format!("export FAKETIME=-3y DONT_FAKE_MONOTONIC=1 LD_PRELOAD={library}");
            run_first(config, &format!("apt-get -qq update && apt-get -qqy install libfaketime && {shift}"));
        },
        cause: "DownloadFailed",
        evidence: "not yet valid",
    },
    Fault {
        name: "api-server-flag-unknown",
        setup: "The API server gets --cloud-provider, a flag that it no longer has.",
        plant: |config| {
            let flags = json!([{ "name": "cloud-provider", "value": "external" }]);
            config["clusterConfiguration"]["apiServer"]["extraArgs"] = flags;
        },
        cause: "KubeadmControlPlaneFailed",
        evidence: "kube-apiserver: unknown flag: --cloud-provider",
    },
    Fault {
        name: "kubelet-label-refused",
        setup: "The kubelet is told to give its Node a role label, which it refuses.",
        plant: |config| add_kubelet_flag(config, "node-labels", "node-role.kubernetes.io/worker="),
        cause: "KubeadmKubeletFailed",
        evidence: "labels specified with --node-labels",
    },
];

fn add_kubelet_flag(config: &mut Value, name: &str, value: &str) {
    if let Some(flags) = config["initConfiguration"]["nodeRegistration"]["kubeletExtraArgs"].as_array_mut() {
        flags.retain(|flag| flag["name"] != name);
        flags.push(json!({ "name": name, "value": value }));
    }
}

fn run_first(config: &mut Value, command: &str) {
    if let Some(commands) = config["preKubeadmCommands"].as_array_mut() {
        commands.insert(0, json!(command));
    }
}
