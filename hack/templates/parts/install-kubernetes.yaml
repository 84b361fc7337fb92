# Installs containerd and Kubernetes at first boot on Ubuntu or Debian.
# The script passes through clusterctl and jinja: it may use neither's braces.

#define files
- path: /usr/local/sbin/install-kubernetes
  permissions: "0755"
  content: |
    #!/bin/sh
    set -eu
    version=$(echo "$1" | sed 's/^v//')
    repository=https://pkgs.k8s.io/core:/stable:/v$(echo "$version" | cut -d. -f1,2)/deb
    export DEBIAN_FRONTEND=noninteractive
    apt_get() { apt-get -qy -o DPkg::Lock::Timeout=300 -o Acquire::Retries=5 "$@"; }
    swapoff -a
    printf '%s\n' overlay br_netfilter >/etc/modules-load.d/kubernetes.conf
    modprobe -a overlay br_netfilter
    printf '%s = 1\n' net.ipv4.ip_forward net.bridge.bridge-nf-call-iptables \
      net.bridge.bridge-nf-call-ip6tables >/etc/sysctl.d/90-kubernetes.conf
    systemctl restart systemd-sysctl
    mkdir -p /etc/apt/keyrings
    curl -fsSL --retry 5 --retry-all-errors -o /etc/apt/keyrings/kubernetes.asc "$repository/Release.key"
    echo "deb [signed-by=/etc/apt/keyrings/kubernetes.asc] $repository/ /" >/etc/apt/sources.list.d/kubernetes.list
    apt_get update
    apt_get install containerd "kubelet=$version-*" "kubeadm=$version-*" "kubectl=$version-*"
    apt-mark hold kubelet kubeadm kubectl
    mkdir -p /etc/containerd
    cat >/etc/containerd/config.toml <<END
    version = 2
    [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "/opt/cni/bin"
    [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
    runtime_type = "io.containerd.runc.v2"
    [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
    SystemdCgroup = true
    END
    systemctl restart containerd
    systemctl enable kubelet

#define commands
# Without the exit, cloud-init would go on to kubeadm and report that error instead.
- /usr/local/sbin/install-kubernetes {{ ds.meta_data.kubernetes_version }} || exit 1
