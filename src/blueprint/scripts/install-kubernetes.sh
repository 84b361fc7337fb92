#!/bin/sh
set -eu
version=$(echo "$1" | sed 's/^v//')
image_repository=$2
minor=$(echo "$version" | cut -d. -f2)
kubernetes_apt_mirror=https://pkgs.k8s.io
set -a
# shellcheck source=/dev/null
[ ! -f /etc/capve/downloads.env ] || . /etc/capve/downloads.env
set +a
stable=$kubernetes_apt_mirror/core:/stable:
export DEBIAN_FRONTEND=noninteractive LC_ALL=C
apt_get() { apt-get -qy -o DPkg::Lock::Timeout=300 -o Acquire::Retries=5 "$@"; }
# That timeout does not cover the lock on the package lists.
apt_update() {
  for _ in $(seq 60); do
    output=$(apt_get update 2>&1) && echo "$output" && return
    case $output in *"Could not get lock"*) sleep 5 ;; *) break ;; esac
  done
  echo "$output" >&2
  return 1
}
swapoff -a
[ ! -f /etc/fstab ] || sed -i '/^[^#].*[[:space:]]swap[[:space:]]/s/^/#/' /etc/fstab
printf '%s\n' overlay br_netfilter >/etc/modules-load.d/kubernetes.conf
modprobe -a overlay br_netfilter
printf '%s = 1\n' net.ipv4.ip_forward net.bridge.bridge-nf-call-iptables \
  net.bridge.bridge-nf-call-ip6tables >/etc/sysctl.d/90-kubernetes.conf
systemctl restart systemd-sysctl
mkdir -p /etc/apt/keyrings
key=/etc/apt/keyrings/kubernetes.asc
curl -fsSL --retry 5 --retry-all-errors -o $key "$stable/v1.$minor/deb/Release.key"
# One key signs every repository, but the copy in an older one expires. The newest repository's replaces it.
for later in $(seq $((minor + 1)) $((minor + 12))); do
  curl -fsL --retry 2 -o $key.new "$stable/v1.$later/deb/Release.key" || break
  grep -q 'BEGIN PGP PUBLIC KEY' $key.new || break
  mv $key.new $key
done
rm -f $key.new
echo "deb [signed-by=$key] $stable/v1.$minor/deb/ /" >/etc/apt/sources.list.d/kubernetes.list
apt_update
apt_get install containerd cri-tools "kubelet=$version-*" "kubeadm=$version-*" "kubectl=$version-*"
apt-mark hold kubelet kubeadm kubectl
if [ "$minor" -ge 38 ] && containerd --version | grep -Eq ' v?1[.][0-9]+[.]'; then
  echo "error: Kubernetes $version needs containerd 2, which this image's archive lacks: use a newer IMAGE_URL" >&2
  exit 1
fi
pause=$(kubeadm config images list --kubernetes-version "$version" --image-repository "$image_repository" |
  grep /pause:)
mkdir -p /etc/containerd
cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$pause"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/opt/cni/bin"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
SystemdCgroup = true
END
[ ! -d /etc/containerd/certs.d/_default ] || cat >>/etc/containerd/config.toml <<END
[plugins."io.containerd.grpc.v1.cri".registry]
config_path = "/etc/containerd/certs.d"
END
systemctl restart containerd
systemctl enable kubelet
